//! How a primary moves the claim and PostgreSQL's sync setting, so that the claim is true at every instant.

use std::collections::BTreeSet;

use crate::{Claim, Durability, Member, Policy, SyncSetting};

/// Who can hold commits now, as the primary sees it.
#[derive(Clone, Debug)]
pub(crate) struct Attendance {
    /// The primary, the voters that are not away, and the other members that have caught up.
    pub present: BTreeSet<Member>,
    /// A voter cannot repair itself until it is removed.
    pub release_asked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The new claim follows from the old one, so the record goes first.
    Weaken(Claim),
    /// The claim holds under the new setting as it did under the old.
    Sync(SyncSetting),
    /// The new claim becomes true once the setting is in force everywhere and its voters have flushed past that point.
    Strengthen(Claim),
}

/// The setting with which a primary enters its term.
pub(crate) fn first_sync(primary: &Member, claim: &Claim, policy: &Policy) -> SyncSetting {
    sync_for(primary, claim, policy, usize::MAX)
}

/// `Strict` never waits for fewer standbys than it `had`, unless the cluster shrinks.
fn sync_for(primary: &Member, claim: &Claim, policy: &Policy, had: usize) -> SyncSetting {
    let floor = match policy.durability {
        Durability::Strict => had.min(policy.copies() - 1),
        Durability::Available | Durability::Async { .. } => 0,
    };
    let count = claim.copies.saturating_sub(1).max(floor);
    let standbys = claim.voters.iter().filter(|voter| count > 0 && *voter != primary).cloned().collect();
    SyncSetting { standbys, count }
}

fn goal(claim: &Claim, policy: &Policy, attendance: &Attendance) -> Claim {
    let Attendance { present, release_asked } = attendance;
    let kept = claim.copies.min(policy.copies());
    if policy.durability == Durability::Strict && present.len() < kept && !release_asked {
        // Commits wait. Whichever voter comes back first ends the wait, so none is removed.
        Claim { voters: claim.voters.union(present).cloned().collect(), copies: kept }
    } else {
        Claim { voters: present.clone(), copies: present.len().min(policy.copies()) }
    }
}

pub(crate) fn next_change(
    primary: &Member,
    claim: &Claim,
    sync: &SyncSetting,
    policy: &Policy,
    attendance: &Attendance,
) -> Option<Change> {
    let goal = goal(claim, policy, attendance);
    let weaker =
        Claim { voters: claim.voters.union(&goal.voters).cloned().collect(), copies: claim.copies.min(goal.copies) };
    let wanted = sync_for(primary, &goal, policy, sync.count);
    if goal.copies == 1 && goal != *claim {
        // The primary holds every acknowledged commit, so one copy can be claimed of any voters that include it.
        Some(Change::Weaken(goal))
    } else if weaker != *claim {
        Some(Change::Weaken(weaker))
    } else if wanted != *sync {
        Some(Change::Sync(wanted))
    } else {
        (goal != *claim).then_some(Change::Strengthen(goal))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;
    use crate::MemberId;

    fn members(names: &str) -> BTreeSet<Member> {
        names
            .chars()
            .map(|name| Member { instance: name.to_string().as_str().into(), id: MemberId(name.into()) })
            .collect()
    }

    fn names(members: &BTreeSet<Member>) -> String {
        members.iter().map(|member| member.instance.0.as_str()).collect()
    }

    fn policy(instances: &str, durability: Durability) -> Policy {
        let instances = members(instances).into_iter().map(|member| member.instance).collect();
        Policy::new(instances, durability, Duration::from_secs(3))
    }

    /// A cluster whose primary is `a`.
    struct Cluster {
        primary: Member,
        policy: Policy,
        claim: Claim,
        sync: SyncSetting,
    }

    impl Cluster {
        fn new(policy: Policy, voters: &str, copies: usize) -> Self {
            let primary = members("a").pop_first().unwrap();
            let claim = Claim { voters: members(voters), copies };
            Self { sync: first_sync(&primary, &claim, &policy), primary, policy, claim }
        }

        fn step(&mut self, present: &str, release_asked: bool) -> Option<String> {
            let attendance = Attendance { present: members(present), release_asked };
            let (verb, claim) = match next_change(&self.primary, &self.claim, &self.sync, &self.policy, &attendance)? {
                Change::Sync(sync) => {
                    self.sync = sync;
                    return Some(format!("sync {} of {}", self.sync.count, names(&self.sync.standbys)));
                }
                Change::Weaken(claim) => ("weaken", claim),
                Change::Strengthen(claim) => ("strengthen", claim),
            };
            self.claim = claim;
            Some(format!("{verb} {} of {}", self.claim.copies, names(&self.claim.voters)))
        }

        fn settle(&mut self, present: &str, release_asked: bool) -> Vec<String> {
            std::iter::from_fn(|| self.step(present, release_asked)).take(10).collect()
        }

        /// The fewest voters that hold a commit acknowledged now.
        fn enforced(&self) -> usize {
            1 + self.sync.count.saturating_sub(self.sync.standbys.difference(&self.claim.voters).count())
        }
    }

    #[test]
    fn a_voter_enters_the_record_before_the_setting_and_leaves_it_after() {
        let mut cluster = Cluster::new(policy("abc", Durability::Strict), "a", 1);
        assert_eq!(cluster.settle("abc", false), ["weaken 1 of abc", "sync 1 of bc", "strengthen 2 of abc"]);
        assert_eq!(cluster.settle("ab", false), ["sync 1 of b", "strengthen 2 of ab"]);
        assert_eq!(cluster.settle("abc", false), ["weaken 2 of abc", "sync 1 of bc"]);
    }

    #[test]
    fn strict_waits_where_available_drops_to_one_copy() {
        assert!(Cluster::new(policy("abc", Durability::Strict), "abc", 2).settle("a", false).is_empty());
        let mut cluster = Cluster::new(policy("ab", Durability::Available), "ab", 2);
        assert_eq!(cluster.settle("a", false), ["weaken 1 of a", "sync 0 of "]);
    }

    #[test]
    fn strict_releases_its_only_standby_for_repair_and_still_makes_commits_wait() {
        let mut cluster = Cluster::new(policy("ab", Durability::Strict), "ab", 2);
        assert_eq!(cluster.settle("a", true), ["weaken 1 of a", "sync 1 of "]);
    }

    proptest! {
        #[test]
        fn the_setting_always_enforces_the_claim_and_the_changes_end(
            size in 1..=5usize,
            strict: bool,
            rounds in prop::collection::vec((0..16u8, any::<bool>(), 0..4usize), 1..30),
        ) {
            let all = &"abcde"[..size];
            let durability = if strict { Durability::Strict } else { Durability::Available };
            let mut cluster = Cluster::new(policy(all, durability), "a", 1);
            for (mask, release_asked, steps) in rounds {
                let present: String = all.chars().enumerate().filter(|(i, _)| (mask << 1 | 1) >> i & 1 == 1).map(|(_, c)| c).collect();
                for _ in 0..steps {
                    cluster.step(&present, release_asked);
                    prop_assert!(cluster.enforced() >= cluster.claim.copies);
                    prop_assert!(cluster.claim.voters.contains(&cluster.primary));
                    prop_assert!(!strict || cluster.sync.count + 1 == cluster.policy.copies());
                }
            }
            prop_assert!(cluster.settle(all, false).len() <= 3);
            prop_assert_eq!(cluster.claim, Claim { voters: members(all), copies: cluster.policy.copies() });
        }
    }
}
