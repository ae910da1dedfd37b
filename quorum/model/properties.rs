//! What must hold in every state, and what must happen in some, or the first would prove little.

use stateright::Property;

use crate::cluster::{Cluster, Step};
use crate::state::{Host, Id, Run, State, Term};

pub const NOTHING_LOST: &str = "no acknowledged commit is lost";
pub const VOTER_SET_HOLDS: &str = "the voter set's guarantee holds";
pub const ONE_WRITER: &str = "at most one primary can acknowledge a new commit";
pub const NO_DAMAGE: &str = "no standby streams onto diverged data";

pub const SUCCEEDED: &str = "a successor serves the commit of a deposed primary that still runs";
pub const WRITTEN_AFTER: &str = "a successor acknowledges a commit while a deposed primary still runs";
pub const SECOND_FAILOVER: &str = "a commit survives two promotions";
pub const STALE_WINNER: &str = "a winner is deposed before its promotion";
pub const RECLONED: &str = "a member votes again under a new id";
pub const REWOUND: &str = "a diverged member is released to rewind";
pub const LOST_VOTER: &str = "an answer outlives the volume that gave it";
pub const LATE_WALSENDER: &str = "a walsender counts a standby that the setting has dropped";
pub const LATE_CHECKPOINTER: &str = "commits do not wait, although the setting says so";

pub fn all() -> Vec<Property<Cluster>> {
    vec![
        Property::always(NOTHING_LOST, |_, state: &State| {
            !state.forked && state.primaries().all(|(host, term, _)| !state.is_current(term) || holds(state, host.id))
        }),
        Property::always(VOTER_SET_HOLDS, |_, state: &State| {
            let (voter_set, primary) = (state.record.voter_set, state.record.primary);
            let holders = voter_set.of.iter().filter(|voter| holds(state, *voter)).count();
            holders >= voter_set.count.into() && primary.is_none_or(|primary| holds(state, primary))
        }),
        // A deposed primary may still answer for a commit that was flushed before its standbys disconnected. Its
        // successor has that one.
        Property::always(ONE_WRITER, |_, state: &State| {
            let open = state.primaries().map(|(_, _, run)| run).filter(|run| run.access_open);
            open.filter(|run| !run.commits_wait || !run.counted.and(run.receivers).is_empty()).count() <= 1
        }),
        Property::always(NO_DAMAGE, |_, state: &State| {
            state
                .primaries()
                .all(|(host, _, run)| run.receivers.iter().all(|id| host.wal.starts_with(state.wal_of(id))))
        }),
        Property::sometimes(SUCCEEDED, |_, state: &State| {
            deposed(state).any(|(_, epoch)| has_commit(state, |it| it == epoch))
                && state.primaries().any(|(_, term, run)| state.is_current(term) && run.access_open)
        }),
        Property::sometimes(WRITTEN_AFTER, |_, state: &State| {
            deposed(state).any(|(_, epoch)| has_commit(state, |it| it > epoch))
        }),
        Property::sometimes("a voter that holds a commit is removed", |_, state: &State| {
            deposed(state).any(|(id, epoch)| has_commit(state, |it| it == epoch) && !state.record.voter_set.of.has(id))
        }),
        Property::sometimes("a swap is still on its way after a restart", |_, state: &State| {
            let restarted = |(host, term, run): (&Host, &Term, &Run)| {
                !run.access_open && host.wal.entries().any(|entry| entry.commit && entry.epoch == term.epoch)
            };
            state.abandoned.is_some() && state.primaries().filter(|(_, term, _)| state.is_current(term)).any(restarted)
        }),
        Property::sometimes(STALE_WINNER, |_, state: &State| {
            state.hosts.iter().filter_map(|host| host.term).any(|term| term.run.is_none() && !state.is_current(&term))
        }),
        Property::sometimes(SECOND_FAILOVER, |_, state: &State| {
            has_commit(state, |epoch| epoch == 1)
                && state.primaries().any(|(host, _, run)| run.access_open && host.wal.history().count() > 1)
        }),
        Property::sometimes(RECLONED, |_, state: &State| {
            state.record.voter_set.count > 1 && state.record.voter_set.of.iter().any(|voter| !voter.is_first())
        }),
        Property::sometimes(REWOUND, |cluster: &Cluster, state: &State| {
            let mut steps = Vec::new();
            if state.new_ids() < cluster.bounds.new_ids {
                cluster.replication_steps(state, &mut steps);
            }
            steps.iter().any(|step| matches!(step, Step::Rewind { .. }))
        }),
        Property::sometimes(LOST_VOTER, |_, state: &State| {
            state.hosts.iter().any(|host| host.answer.is_some_and(|(id, _)| id != host.id))
        }),
        Property::sometimes(LATE_WALSENDER, |_, state: &State| {
            state.primaries().any(|(_, term, run)| !run.counted.without(term.sync.of).is_empty())
        }),
        Property::sometimes(LATE_CHECKPOINTER, |_, state: &State| {
            state.primaries().any(|(_, term, run)| term.sync.count > 0 && !run.commits_wait)
        }),
    ]
}

/// The primaries that still run in an epoch that is over, with that epoch.
fn deposed(state: &State) -> impl Iterator<Item = (Id, u8)> {
    state.primaries().filter(|(_, term, _)| !state.is_current(term)).map(|(host, term, _)| (host.id, term.epoch))
}

fn holds(state: &State, member: Id) -> bool {
    state.wal_of(member).starts_with(state.acknowledged)
}

/// Whether a commit of such an epoch has been acknowledged.
fn has_commit(state: &State, epoch: impl Fn(u8) -> bool) -> bool {
    state.acknowledged.entries().any(|entry| entry.commit && epoch(entry.epoch))
}
