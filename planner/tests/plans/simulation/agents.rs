//! What agents and clients do, as far as the operator depends on it. The protocol has a simulator of its own.

use howdah_contract::report::{Archive, Backups, FinalFlush, Problem, ProblemKind};
use howdah_contract::repository::{Bootstrap, Target};
use howdah_crds::status::Phase;
use howdah_planner::model::answer::Answer;
use howdah_planner::model::kind::Kind::{ConfigMap, PostgresRestore};
use howdah_quorum::{Member, MemberId, Record, VoterSet, quorum_copies};
use serde_json::json;

use super::people::ACCEPT_LOSS;
use super::{Commits, Milestone, Simulation, Violation};
use crate::world::{empty_answer, member};

impl Simulation {
    pub(super) fn act_as_agents(&mut self) {
        let config = self.world.snapshot.config();
        for n in self.running() {
            if config.is_some() && (self.agents[&n].config.is_none() || self.chance(0.7)) {
                let agent = self.agents.get_mut(&n).unwrap();
                agent.has_flushed &=
                    agent.config.as_ref().map(|it| &it.final_flush) == config.as_ref().map(|it| &it.final_flush);
                agent.config.clone_from(&config);
            }
        }
        self.spread_record();
        if let Some(record) = self.world.record() {
            match self.primary() {
                None if record.founder.is_some() => self.found(&record),
                None => self.elect(&record),
                Some(primary) => self.lead(primary, &record),
            }
        }
        let Some(primary) = self.primary().filter(|primary| self.can_commit(*primary)) else { return };
        if self.final_flush(primary).is_some() {
            let has_flushed = self.chance(0.7) && self.flush() || self.agents_lie;
            self.agents.get_mut(&primary).unwrap().has_flushed |= has_flushed;
        } else {
            if self.chance(0.2) {
                self.flush();
            }
            self.commit(primary);
        }
    }

    /// Returns whether the archive has every commit so far.
    pub(super) fn flush(&mut self) -> bool {
        let Some(primary) = self.primary().filter(|it| self.bucket_is_up && self.can_commit(*it)) else { return false };
        let commits = self.commits(primary);
        self.archive.entry(self.record_of(primary).incarnation.0.clone()).or_default().extend(commits);
        true
    }

    fn running(&self) -> Vec<u64> {
        self.agents.keys().copied().collect()
    }

    fn commits(&self, n: u64) -> Commits {
        self.volumes[&n].commits.clone().unwrap_or_default()
    }

    fn record_of(&self, n: u64) -> &Record {
        self.volumes[&n].record.as_ref().unwrap()
    }

    fn member(&self, n: u64) -> Option<Member> {
        Some(Member { id: self.volumes[&n].member?, ..member(n) })
    }

    fn final_flush(&self, n: u64) -> Option<&String> {
        self.agents[&n].config.as_ref()?.final_flush.as_ref()
    }

    /// Its data is of another incarnation than the record.
    fn is_foreign(&self, n: u64) -> bool {
        let (volume, stored) = (&self.volumes[&n], self.world.record());
        let differs = |(own, stored): (&Record, Record)| own.incarnation != stored.incarnation;
        volume.commits.is_some() && volume.record.as_ref().zip(stored).is_some_and(differs)
    }

    fn spread_record(&mut self) {
        let Some(record) = self.world.record() else { return };
        for n in self.running().into_iter().filter(|n| !self.is_foreign(*n)).collect::<Vec<_>>() {
            self.volumes.get_mut(&n).unwrap().record = Some(record.clone());
        }
    }

    fn publish(&mut self, record: &Record) {
        self.world.edit(ConfigMap, "shop-leadership", json!({"data": {"record": record.to_json()}}));
        self.spread_record();
    }

    /// It goes by its own copy of the record, and so serves on when the ConfigMap is deleted.
    fn primary(&self) -> Option<u64> {
        self.running().into_iter().rfind(|n| {
            let (record, me) = (self.volumes[n].record.as_ref(), self.member(*n));
            let leads = me.is_some() && record.is_some_and(|record| record.primary == me);
            leads && self.agents[n].config.is_some() && !self.is_foreign(*n)
        })
    }

    /// The running voters of this record's epoch.
    fn voters(&self, record: &Record) -> Vec<u64> {
        let votes = |n: &u64| self.member(*n).is_some_and(|it| record.voter_set.voters.contains(&it));
        self.running().into_iter().filter(|n| votes(n) && self.record_of(*n).epoch == record.epoch).collect()
    }

    fn can_commit(&self, primary: u64) -> bool {
        self.voters(self.record_of(primary)).len() >= self.record_of(primary).voter_set.copies
    }

    fn commit(&mut self, primary: u64) {
        let (commit, record) = (self.unique(), self.record_of(primary).clone());
        let mut standbys = self.voters(&record);
        standbys.retain(|n| *n != primary);
        while standbys.len() >= record.voter_set.copies {
            let slow = self.pick(&standbys);
            standbys.retain(|n| Some(*n) != slow);
        }
        self.volumes.get_mut(&primary).unwrap().commits.get_or_insert_default().insert(commit);
        standbys.into_iter().for_each(|standby| self.replicate(primary, standby));
        self.owed.insert(commit);
        self.check();
    }

    fn replicate(&mut self, from: u64, to: u64) {
        self.fill(to, self.commits(from));
    }

    fn fill(&mut self, n: u64, commits: Commits) {
        let id = MemberId(self.unique());
        let volume = self.volumes.get_mut(&n).unwrap();
        volume.commits = Some(commits);
        volume.member.get_or_insert(id);
    }

    fn found(&mut self, record: &Record) {
        let is_founder = |n: &u64| record.founder == Some(member(*n).instance) && !self.is_foreign(*n);
        let Some(n) = self.running().into_iter().find(is_founder) else { return };
        let Some(config) = self.agents[&n].config.clone().filter(|_| !self.agents[&n].has_failed) else { return };
        if let Some(founder) = self.member(n) {
            self.tell(format!("shop-{n} founds {}", record.incarnation));
            return self.publish(&record.founded(founder, "7001".into()));
        }
        let Bootstrap::Restore(source) = config.bootstrap else { return self.fill(n, Commits::new()) };
        let old = source.succeeds.unwrap();
        let archived = self.archive.get(&old).cloned().unwrap_or_default();
        if self.chance(0.15) {
            self.agents.get_mut(&n).unwrap().has_failed = true;
        } else if self.bucket_is_up && source.goal.target == Target::Latest {
            self.check_latest(&old, &archived);
            self.fill(n, archived);
        } else if self.bucket_is_up {
            self.reached.insert(Milestone::RestoredToPoint);
            self.fill(n, archived.iter().copied().take(archived.len() / 2).collect());
        }
    }

    fn check_latest(&mut self, old: &str, restored: &Commits) {
        let snapshot = &self.world.snapshot;
        let restore =
            snapshot.status.restore.as_ref().and_then(|it| snapshot.objects.get(&PostgresRestore.named(&it.name)));
        let may_lack = restore.is_none_or(|it| it["metadata"]["annotations"][ACCEPT_LOSS] == "true")
            || self.story.iter().any(|event| event.ends_with("may do without commits"));
        let old_volumes =
            self.volumes.values().filter(|it| it.record.as_ref().is_some_and(|it| it.incarnation.0 == old));
        let held: Commits = old_volumes.flat_map(|volume| &volume.commits).flatten().copied().collect();
        if (&held & &self.owed).is_subset(restored) {
            self.reached.insert(Milestone::RestoredToLatest);
        } else if !may_lack {
            self.violate(Violation::RestoreLacksCommits);
        }
    }

    fn elect(&mut self, record: &Record) {
        let voters = self.voters(record);
        let best = voters.iter().copied().max_by_key(|n| self.commits(*n).len());
        if let Some(winner) = best
            && voters.len() >= record.voter_set.read_quorum()
        {
            self.promote(winner, record);
        }
    }

    fn promote(&mut self, winner: u64, record: &Record) {
        self.tell(format!("shop-{winner} is elected"));
        self.publish(&record.opened().won_by(self.member(winner).unwrap()));
    }

    fn lead(&mut self, primary: u64, record: &Record) {
        let config = self.agents[&primary].config.clone().unwrap();
        let stays = |n: &u64| {
            let name = format!("shop-{n}");
            *n == primary || config.instances.contains_key(&name) && !config.leaving.contains(&name)
        };
        let mut followers: Vec<u64> = self.running().into_iter().filter(|n| stays(n) && !self.is_foreign(*n)).collect();
        followers.retain(|n| self.volumes[n].commits.is_some() || rand::Rng::random_bool(&mut self.rng, 0.6));
        let request = &self.world.get(ConfigMap, "shop-leadership")["metadata"]["annotations"]["howdah.dev/switchover"];
        let candidate = self.voters(record).into_iter().find(|n| *request == format!("shop-{n}@{}", record.epoch));
        if let Some(candidate) = candidate {
            self.replicate(primary, candidate);
            return self.promote(candidate, record);
        }
        let copies = quorum_copies(config.quorum_size.unwrap()).min(followers.len());
        if (followers != self.voters(record)
            || (followers.len(), copies) != (record.voter_set.voters.len(), record.voter_set.copies))
            && self.chance(0.6)
        {
            followers.iter().for_each(|n| self.replicate(primary, *n));
            let voters = followers.iter().filter_map(|n| self.member(*n)).collect();
            self.tell(format!("{followers:?} vote"));
            self.publish(&record.with_voter_set(VoterSet::new(voters, copies)));
        }
    }

    pub(super) fn answer(&self, n: u64) -> Option<Answer> {
        let (agent, volume) = (self.agents.get(&n).filter(|agent| agent.config.is_some())?, &self.volumes[&n]);
        let phase = match self.primary() {
            _ if volume.commits.is_none() || self.is_foreign(n) => Phase::Waiting,
            Some(primary) if primary == n && self.can_commit(n) => Phase::Serving,
            Some(primary) if primary == n => Phase::Blocked,
            Some(primary) if self.voters(self.record_of(primary)).contains(&n) => Phase::Streaming,
            _ => Phase::Detached,
        };
        let problem = |kind: ProblemKind| Problem { kind: kind.into(), message: format!("{kind:?}") };
        let backups = Some(Backups { restorable_from_micros: Some(0), count: 1, ..Backups::default() });
        Some(Answer {
            member: volume.member,
            has_data: volume.commits.is_some(),
            final_flush: self.final_flush(n).map(|id| FinalFlush { id: id.clone(), done: agent.has_flushed }),
            record: volume.record.clone(),
            phase,
            ready: matches!(phase, Phase::Serving | Phase::Blocked | Phase::Streaming),
            problem: (self.is_foreign(n).then(|| problem(ProblemKind::ForeignData)))
                .or(agent.has_failed.then(|| problem(ProblemKind::BadSpec))),
            postgres_version: Some("18.1".into()),
            archive: (phase == Phase::Serving).then(|| Archive { backups, ..Archive::default() }),
            ..empty_answer()
        })
    }
}
