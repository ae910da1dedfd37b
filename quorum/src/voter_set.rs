//! How a primary moves the voter set and PostgreSQL's sync setting, so that the voter set's guarantee holds at every instant.

use std::collections::BTreeSet;

use crate::{Durability, Member, MemberId, Policy, SyncSetting, VoterSet};

/// Who can hold commits now, as the primary sees it.
#[derive(Clone, Debug)]
pub(crate) struct Attendance {
    /// The primary, the voters that are not away, and the other members that have caught up.
    pub present: BTreeSet<Member>,
    /// Those of them that have not been heard from yet, or whose volume or link is failing.
    pub doubtful: BTreeSet<Member>,
    /// A voter cannot repair itself until it is removed.
    pub release_asked: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Change {
    /// The new voter set follows from the old one, so the record goes first.
    Weaken(VoterSet),
    /// The voter set holds under the new setting as it did under the old.
    Sync(SyncSetting),
    /// The new voter set's guarantee holds once the setting is in force everywhere and its voters have flushed past that point.
    Strengthen(VoterSet),
}

/// The setting with which a primary enters its term.
pub(crate) fn first_sync(primary: &Member, voter_set: &VoterSet, policy: &Policy) -> SyncSetting {
    sync_for(primary, voter_set, policy, usize::MAX)
}

/// The voters in the primary's zone that must not count, if every commit is to reach another. Until a voter in
/// another zone answers there are none, so that commits go on.
pub(crate) fn surplus(
    primary: &Member,
    voter_set: &VoterSet,
    policy: &Policy,
    answers: impl Fn(&Member) -> bool,
) -> BTreeSet<MemberId> {
    let zone = |member: &Member| policy.zones.get(&member.instance);
    let is_remote = |member: &&Member| zone(member).zip(zone(primary)).is_some_and(|(theirs, own)| theirs != own);
    let standbys = voter_set.voters.iter().filter(|voter| *voter != primary);
    let (remote, mut near): (Vec<&Member>, Vec<&Member>) = standbys.partition(is_remote);
    if voter_set.copies < 2 || !remote.into_iter().any(&answers) {
        return BTreeSet::new();
    }
    near.sort_by_key(|member| !answers(member));
    near.into_iter().skip(voter_set.copies - 2).map(|member| member.id).collect()
}

/// `Strict` never waits for fewer standbys than it `had`, unless the cluster shrinks.
fn sync_for(primary: &Member, voter_set: &VoterSet, policy: &Policy, had: usize) -> SyncSetting {
    let floor = match policy.durability {
        Durability::Strict => had.min(policy.copies() - 1),
        Durability::Available | Durability::Async { .. } => 0,
    };
    let count = voter_set.copies.saturating_sub(1).max(floor);
    let standbys = voter_set.counted().filter(|voter| count > 0 && *voter != primary).cloned().collect();
    SyncSetting { standbys, count }
}

fn goal(primary: &Member, voter_set: &VoterSet, policy: &Policy, attendance: &Attendance) -> VoterSet {
    let Attendance { present, doubtful, release_asked } = attendance;
    let kept = voter_set.copies.min(policy.copies());
    if policy.durability == Durability::Strict && present.len() < kept && !release_asked {
        // Commits wait. Whichever voter comes back first ends the wait, so none is removed.
        VoterSet::new(voter_set.voters.union(present).cloned().collect(), kept)
    } else {
        let all = VoterSet::new(present.clone(), present.len().min(policy.copies()));
        VoterSet { uncounted: surplus(primary, &all, policy, |member| !doubtful.contains(member)), ..all }
    }
}

pub(crate) fn next_change(
    primary: &Member,
    voter_set: &VoterSet,
    sync: &SyncSetting,
    policy: &Policy,
    attendance: &Attendance,
) -> Option<Change> {
    let goal = goal(primary, voter_set, policy, attendance);
    let counts = |id: &MemberId| voter_set.counted().chain(goal.counted()).any(|voter| voter.id == *id);
    let weaker = VoterSet {
        voters: voter_set.voters.union(&goal.voters).cloned().collect(),
        copies: voter_set.copies.min(goal.copies),
        uncounted: voter_set.uncounted.union(&goal.uncounted).copied().filter(|id| !counts(id)).collect(),
    };
    let wanted = sync_for(primary, &goal, policy, sync.count);
    if goal.copies == 1 && goal != *voter_set {
        // The primary holds every acknowledged commit, so one copy can be claimed of any voters that include it.
        Some(Change::Weaken(goal))
    } else if weaker != *voter_set {
        Some(Change::Weaken(weaker))
    } else if wanted != *sync {
        Some(Change::Sync(wanted))
    } else {
        (goal != *voter_set).then_some(Change::Strengthen(goal))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use proptest::prelude::*;

    use super::*;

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
        voter_set: VoterSet,
        sync: SyncSetting,
    }

    impl Cluster {
        fn new(policy: Policy, voters: &str, copies: usize) -> Self {
            let primary = members("a").pop_first().unwrap();
            let voter_set = VoterSet::new(members(voters), copies);
            Self { sync: first_sync(&primary, &voter_set, &policy), primary, policy, voter_set }
        }

        fn step(&mut self, present: &str, release_asked: bool) -> Option<String> {
            let attendance = Attendance { present: members(present), doubtful: [].into(), release_asked };
            let (verb, voter_set) =
                match next_change(&self.primary, &self.voter_set, &self.sync, &self.policy, &attendance)? {
                    Change::Sync(sync) => {
                        self.sync = sync;
                        return Some(format!("sync {} of {}", self.sync.count, names(&self.sync.standbys)));
                    }
                    Change::Weaken(voter_set) => ("weaken", voter_set),
                    Change::Strengthen(voter_set) => ("strengthen", voter_set),
                };
            self.voter_set = voter_set;
            Some(format!("{verb} {} of {}", self.voter_set.copies, names(&self.counted())))
        }

        fn settle(&mut self, present: &str, release_asked: bool) -> Vec<String> {
            std::iter::from_fn(|| self.step(present, release_asked)).take(10).collect()
        }

        fn counted(&self) -> BTreeSet<Member> {
            self.voter_set.counted().cloned().collect()
        }

        /// Each character is the zone of an instance.
        fn in_zones(mut self, zones: &str) -> Self {
            let zones = zones.chars().map(|zone| zone.to_string().as_str().into());
            self.policy.zones = self.policy.instances.iter().cloned().zip(zones).collect();
            self
        }

        /// The fewest voters that hold a commit acknowledged now.
        fn enforced(&self) -> usize {
            1 + self.sync.count.saturating_sub(self.sync.standbys.difference(&self.counted()).count())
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

    #[test]
    fn voters_in_the_primarys_zone_count_only_while_no_other_zone_has_one() {
        let mut cluster = Cluster::new(policy("abc", Durability::Strict), "abc", 2).in_zones("112");
        assert_eq!(cluster.settle("abc", false), ["sync 1 of c", "strengthen 2 of ac"]);
        assert_eq!(cluster.settle("ab", false), ["weaken 2 of abc", "sync 1 of b", "strengthen 2 of ab"]);
        let mut five = Cluster::new(policy("abcde", Durability::Strict), "abcde", 3).in_zones("11223");
        assert!(five.settle("abcde", false).is_empty());
    }

    proptest! {
        #[test]
        fn the_setting_always_enforces_the_voter_set_and_the_changes_end(
            size in 1..=5usize,
            strict: bool,
            zones in "[123]{5}|",
            rounds in prop::collection::vec((0..16u8, any::<bool>(), 0..4usize), 1..30),
        ) {
            let all = &"abcde"[..size];
            let durability = if strict { Durability::Strict } else { Durability::Available };
            let mut cluster = Cluster::new(policy(all, durability), "a", 1).in_zones(&zones);
            for (mask, release_asked, steps) in rounds {
                let present: String = all.chars().enumerate().filter(|(i, _)| (mask << 1 | 1) >> i & 1 == 1).map(|(_, c)| c).collect();
                for _ in 0..steps {
                    cluster.step(&present, release_asked);
                    prop_assert!(cluster.enforced() >= cluster.voter_set.copies);
                    prop_assert!(cluster.voter_set.voters.contains(&cluster.primary));
                    prop_assert!(!strict || cluster.sync.count + 1 == cluster.policy.copies());
                }
            }
            prop_assert!(cluster.settle(all, false).len() <= 3);
            prop_assert_eq!((&cluster.voter_set.voters, cluster.voter_set.copies), (&members(all), cluster.policy.copies()));
            let zone = |member: &Member| cluster.policy.zones.get(&member.instance);
            let near = |members: &BTreeSet<Member>| members.iter().filter(|it| zone(it) == zone(&cluster.primary)).count();
            prop_assert!(near(&members(all)) == size || near(&cluster.counted()) < cluster.voter_set.copies);
        }
    }
}
