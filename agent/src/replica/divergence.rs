//! Whether a standby leader's WAL leads to its source's.

use std::collections::BTreeMap;

use howdah_archive::Lineage;
use howdah_quorum::{Lsn, Position, Repair, Timeline};

use super::branch::{Signatures, signatures};

/// Where each timeline of a lineage ends, the oldest first.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Timelines {
    pub history: Vec<Position>,
    pub end: Position,
    pub signatures: Signatures,
}

impl Timelines {
    /// `history` is the text of the newest timeline's file.
    pub fn of(lineage: &Lineage, history: &str, end: Lsn) -> Self {
        let at = |timeline: howdah_archive::Timeline, lsn| Position { timeline: Timeline(timeline.0), lsn };
        let left = |(timeline, _)| Some(at(timeline, Lsn(lineage.left_at(timeline)?.0)));
        let end = at(lineage.head(), end);
        Self {
            history: lineage.timelines().filter_map(left).collect(),
            end,
            signatures: signatures(end.timeline, history),
        }
    }

    /// Whether both have a timeline of one id, which began elsewhere in each or by another promotion. PostgreSQL and
    /// `pg_rewind` would take the two for one.
    pub fn has_namesake_in(&self, other: &Self) -> bool {
        let beginnings = |timelines: &Self| {
            timelines.ends().skip(1).map(|end| end.timeline).zip(timelines.history.clone()).collect()
        };
        let (ours, theirs): (BTreeMap<_, _>, BTreeMap<_, _>) = (beginnings(self), beginnings(other));
        ours.iter()
            .any(|(id, our)| theirs.get(id).is_some_and(|their| their != our || self.is_signed_unlike(other, *id)))
    }

    fn is_signed_unlike(&self, other: &Self, timeline: Timeline) -> bool {
        self.signatures.get(&timeline).zip(other.signatures.get(&timeline)).is_some_and(|(our, their)| our != their)
    }

    /// The last position that both have, given the timeline on which they forked.
    pub fn fork_from(&self, other: &Self, timeline: Timeline) -> Position {
        let ends = self.ends().chain(other.ends()).filter(|end| end.timeline == timeline);
        ends.min().unwrap_or(Position { timeline, lsn: Lsn(0) })
    }

    fn ends(&self) -> impl Iterator<Item = Position> + '_ {
        self.history.iter().copied().chain([self.end])
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Divergence {
    /// The source has all that the standby leader has.
    Follows,
    /// The standby leader has all that the source has, and more.
    Ahead,
    /// Each has WAL that the other lacks, from somewhere on this timeline.
    Forked(Timeline),
}

pub fn divergence(ours: &Timelines, theirs: &Timelines) -> Divergence {
    let mut common = Timeline(0);
    for (index, (our, their)) in ours.ends().zip(theirs.ends()).enumerate() {
        if our.timeline != their.timeline || ours.is_signed_unlike(theirs, our.timeline) {
            break;
        } else if index == ours.history.len() && our.lsn <= their.lsn {
            return Divergence::Follows;
        } else if index == theirs.history.len() && their.lsn <= our.lsn {
            return Divergence::Ahead;
        }
        common = our.timeline;
        if our.lsn != their.lsn {
            break;
        }
    }
    Divergence::Forked(common)
}

/// Why following a source that has forked takes the user's consent, if it does. `own` is the cluster's last timeline as
/// a primary. `is_dispensable` says that the standby leader has no commit beyond the fork that the source ever
/// acknowledged.
pub fn objection(
    ours: &Timelines,
    theirs: &Timelines,
    fork: Timeline,
    own: Timeline,
    is_dispensable: bool,
) -> Option<&'static str> {
    if fork <= own {
        Some("this cluster wrote WAL as a primary that its source lacks")
    } else if theirs.end.timeline < ours.end.timeline {
        Some("the source has gone back to an earlier timeline")
    } else {
        (!is_dispensable)
            .then_some("the source has lost WAL that it once sent here, as in a restore or a forced election")
    }
}

pub fn repair(ours: &Timelines, theirs: &Timelines) -> Repair {
    if ours.has_namesake_in(theirs) { Repair::Clone } else { Repair::Rewind }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn timelines(text: &str) -> Timelines {
        let position = |word: &str| {
            let (timeline, lsn) = word.split_once('@').unwrap();
            Position { timeline: Timeline(timeline.parse().unwrap()), lsn: Lsn(lsn.parse().unwrap()) }
        };
        let mut history: Vec<_> = text.split(' ').map(position).collect();
        Timelines { end: history.pop().unwrap(), history, signatures: Signatures::new() }
    }

    #[test]
    fn two_histories_fork_where_they_first_differ() {
        let forked = |timeline| Divergence::Forked(Timeline(timeline));
        for (ours, theirs, expected) in [
            ("1@5", "1@5", Divergence::Follows),
            ("1@5", "1@5 3@9", Divergence::Follows),
            ("1@5 3@7", "1@5 3@8 4@9", Divergence::Follows),
            ("1@6", "1@5", Divergence::Ahead),
            ("1@5 2@9", "1@5", Divergence::Ahead),
            ("1@6", "1@5 2@9", forked(1)),
            ("1@5 2@9", "1@6", forked(1)),
            ("1@5 2@7", "1@5 3@9", forked(1)),
            ("1@5 2@7", "1@4 2@9", forked(1)),
            ("1@5 2@8", "1@5 2@7 3@9", forked(2)),
            ("2@5", "1@5", forked(0)),
        ] {
            assert_eq!(divergence(&timelines(ours), &timelines(theirs)), expected, "{ours} under {theirs}");
        }
    }

    #[test]
    fn only_what_was_received_and_never_acknowledged_is_discarded_unasked() {
        for (ours, theirs, own, is_dispensable, expected) in [
            ("1@6", "1@5 2@9", 0, true, Some(Repair::Rewind)),
            ("1@6", "1@5 2@9", 0, false, None),
            ("1@6", "1@5 2@9", 1, true, None),
            ("1@5 2@9", "1@6", 0, true, None),
            ("1@5 2@7", "1@4 2@9", 0, true, Some(Repair::Clone)),
            ("1@5 2@7", "1@4 2@6 3@9", 0, true, Some(Repair::Clone)),
        ] {
            let (ours, theirs) = (timelines(ours), timelines(theirs));
            let is_free = objection(&ours, &theirs, Timeline(1), Timeline(own), is_dispensable).is_none();
            assert_eq!(is_free.then(|| repair(&ours, &theirs)), expected, "{ours:?} under {theirs:?}");
        }
    }

    #[test]
    fn two_promotions_at_one_place_under_one_id_are_a_fork() {
        let signed =
            |text, word: &str| Timelines { signatures: [(Timeline(9), word.to_owned())].into(), ..timelines(text) };
        let ours = signed("1@5 9@7", "west");
        for theirs in [signed("1@5 9@8", "north"), signed("1@5 9@7 10@9", "north")] {
            assert_eq!(
                (divergence(&ours, &theirs), repair(&ours, &theirs)),
                (Divergence::Forked(Timeline(1)), Repair::Clone)
            );
        }
        for theirs in [signed("1@5 9@8", "west"), timelines("1@5 9@8")] {
            assert_eq!((divergence(&ours, &theirs), ours.has_namesake_in(&theirs)), (Divergence::Follows, false));
        }
    }
}
