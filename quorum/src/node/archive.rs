//! What WAL may go into an archive, and when a standby may take WAL from one.

use std::collections::BTreeSet;

use super::Node;
use crate::{Lsn, Member, Position, Server};

impl Node {
    /// On a primary that admits clients: how far its WAL has the copies that a commit needs. Every later primary
    /// holds the records before this point, unless an election is forced.
    pub fn secured(&self) -> Option<Position> {
        let (Server::Primary(primary), true) = (self.server()?, self.is_serving()) else { return None };
        let (voter_set, sync) =
            (&self.record().filter(|record| record.replica.is_none())?.voter_set, &self.stored.term.as_ref()?.sync);
        let on = |members: &BTreeSet<Member>, standbys: usize| {
            let mut flushed: Vec<Lsn> = self.senders_of(primary, members).map(|sender| sender.flushed).collect();
            flushed.sort_by(|a, b| b.cmp(a));
            standbys.checked_sub(1).map_or(Some(primary.flushed), |nth| flushed.get(nth).copied())
        };
        // The sync setting runs ahead of the voter set while that is being made stronger.
        let counted = voter_set.counted().cloned().collect();
        let lsn = on(&counted, voter_set.copies.saturating_sub(1))?.min(on(&sync.standbys, sync.count)?);
        Some(Position { timeline: primary.timeline, lsn })
    }

    /// On a standby that follows this epoch's primary and does not stream: how far it has replayed, and the timeline
    /// that it is heading for.
    pub fn starving_at(&self) -> Option<Position> {
        let (Server::Standby(standby), record) = (self.server()?, self.record()?) else { return None };
        let follows = self.follows_now(standby) && self.stored.follows == Some(record.epoch);
        let starves = follows && self.follow.need.is_none() && !self.follow.streams_steadily(self.now);
        starves.then_some(Position { timeline: record.timeline, lsn: standby.replayed })
    }
}
