//! A primary's changes to the voter set and the sync setting, with reloads that lag and swaps that land late.

use crate::cluster::{Cluster, Step};
use crate::product::{self, Change};
use crate::rule::Rule;
use crate::state::{Host, Ids, Quorum, Run, State};

impl Cluster {
    /// A deposed primary has no such steps: see [`Cluster::depose`].
    pub fn voter_set_steps(&self, state: &State, steps: &mut Vec<Step>) {
        steps.extend(state.abandoned.map(|_| Step::AbandonedSwapLands));
        let Some((host, term, run)) = state.primaries().find(|(_, term, _)| state.is_current(term)) else { return };
        let primary = host.id;
        steps.extend(
            run.counted.without(term.sync.of).iter().map(|standby| Step::WalsenderReloads { primary, standby }),
        );
        if term.sync.count > 0 && !run.commits_wait {
            steps.push(Step::CheckpointerReloads(primary));
        }

        let changes = |sync| product::changes(self.spec(), primary, state.record.voter_set, sync, run.senders);
        let swap = |voter_set| [Step::Swap(voter_set), Step::AbandonSwap(voter_set)];
        let proven = |change: &Change, mark: Option<u8>| match *change {
            Change::Strengthen(voter_set) if self.is_proven(state, run, voter_set, mark?) => Some(voter_set),
            _ => None,
        };
        for change in changes(term.sync).iter() {
            match *change {
                Change::Weaken(voter_set) => {
                    steps.extend(swap(voter_set));
                    if !self.keeps(Rule::RecordFirst) && self.may_set_sync(state) {
                        steps.push(Step::SetSync {
                            primary,
                            sync: product::first_sync(self.spec(), primary, voter_set),
                        });
                    }
                }
                Change::Sync(sync) if self.may_set_sync(state) => {
                    steps.push(Step::SetSync { primary, sync });
                    if !self.keeps(Rule::SettingFirst) {
                        let end = Some(host.wal.len());
                        steps.extend(changes(sync).iter().filter_map(|next| proven(next, end)).flat_map(swap));
                    }
                }
                Change::Sync(_) => steps.push(Step::Swap(state.record.voter_set)),
                Change::Strengthen(_) => steps.extend(proven(change, run.barrier).into_iter().flat_map(swap)),
            }
        }
    }

    fn may_set_sync(&self, state: &State) -> bool {
        state.abandoned.is_none() || !self.keeps(Rule::ConfirmSwap)
    }

    /// Notes the end of the WAL as soon as the sync setting is in force everywhere.
    pub fn place_barrier(&self, state: &mut State) {
        let record = state.record;
        let Some(Host { wal, term: Some(term), .. }) = record.primary.map(|id| state.host_mut(id)) else { return };
        let Some(run) = &mut term.run else { return };
        // The product waits for the checkpointer only where the setting may have been empty.
        let awaited = record.voter_set.count == 1;
        let checkpointer = !awaited || run.commits_wait || !self.keeps(Rule::CheckpointerReloads);
        let walsenders = run.counted.without(term.sync.of).is_empty() || !self.keeps(Rule::WalsendersReload);
        if checkpointer && walsenders && term.sync.count > 0 {
            run.barrier.get_or_insert(wal.len());
        }
    }

    fn is_proven(&self, state: &State, run: &Run, voter_set: Quorum, mark: u8) -> bool {
        let holders = match self.without {
            Some(Rule::Barrier) => voter_set.count,
            Some(Rule::BarrierOnTimeline) => {
                voter_set.of.iter().filter(|id| state.wal_of(*id).len() >= mark).count() as u8
            }
            _ => run.passed(voter_set.of, mark) + 1,
        };
        holders >= voter_set.count
    }

    /// None of a deposed primary's swaps succeeds, but it can still change its sync setting under the voter set that it
    /// knows. So from now on it releases every commit that any of those settings would.
    pub fn depose(&self, state: &mut State) {
        let (voter_set, may_set_sync) = (state.record.voter_set, self.may_set_sync(state));
        let Some(host) = state.record.primary.map(|id| state.host_mut(id)) else { return };
        let Some(term) = host.term else { return };
        let mut settings = vec![term.sync];
        let mut expanded = 0;
        while let Some(&sync) = settings.get(expanded).filter(|_| may_set_sync) {
            expanded += 1;
            for change in product::changes(self.spec(), host.id, voter_set, sync, Ids::default()).iter() {
                match *change {
                    Change::Sync(next) if !settings.contains(&next) => settings.push(next),
                    _ => {}
                }
            }
        }
        let loosest = |a: Quorum, b: Quorum| Quorum { count: a.count.min(b.count), of: a.of.or(b.of) };
        host.set_sync(settings.into_iter().fold(term.sync, loosest));
    }
}

impl Host {
    /// Whatever releases more commits is loaded at once, and whatever releases fewer by a later step.
    pub fn set_sync(&mut self, sync: Quorum) -> Option<()> {
        self.term.as_mut()?.sync = sync;
        let run = self.run_mut()?;
        run.commits_wait &= sync.count > 0;
        run.counted = run.counted.or(run.senders.and(sync.of));
        run.barrier = None;
        Some(())
    }
}
