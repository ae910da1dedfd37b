//! Volumes that come back under another PVC: bound anew, or made from a snapshot.
//!
//! Nothing tells the two apart, and a snapshot may lack WAL that its original acknowledged. So such a volume is a new
//! member, and no read quorum counts it. Where that leaves none, an election among *all* the volumes keeps whatever
//! any of them holds.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{Durable, Instance, Member, MemberId, Record, Repair, Serial, Timeline};

/// Far more writes than the record has in the life of a snapshot.
const SERIAL_LEAP: u64 = 1_000_000;
const TIMELINE_LEAP: u32 = 32;

/// Marks data that has come back, until it votes or has been compared with a primary's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Returned {
    /// The member that it was, if it remembers.
    pub former: Option<MemberId>,
}

/// An instance whose data is whole.
#[derive(Clone, Copy, Debug)]
pub struct Holder<'a> {
    pub instance: &'a Instance,
    pub id: MemberId,
    pub returned: Option<Returned>,
}

impl Durable {
    /// What is still true of a volume that is found under another PVC.
    pub fn come_back(self) -> Self {
        Self {
            returned: self.returned.or(Some(Returned { former: self.id })),
            // Whether it needs a rewind depends on who leads by now.
            repair: self.repair.filter(|repair| *repair == Repair::Clone),
            record: self.record,
            followed_source_after: self.followed_source_after,
            ..Self::default()
        }
    }
}

impl Record {
    /// The voter that a holder is, or is a copy of. A snapshot may be older than its instance's last change of id.
    pub fn voter_behind(&self, holder: &Holder) -> Option<&Member> {
        let voters = || self.voter_set.voters.iter();
        let with_id = |id| voters().find(|voter| voter.id == id);
        with_id(holder.id).or_else(|| {
            let former = holder.returned?.former;
            former.and_then(with_id).or_else(|| voters().find(|voter| voter.instance == *holder.instance))
        })
    }

    /// Whether volumes have come back that, were they as their voters left them, would hold every acknowledged commit.
    pub fn is_covered_by(&self, holders: &[Holder]) -> bool {
        let voters: BTreeSet<&Member> = holders.iter().filter_map(|holder| self.voter_behind(holder)).collect();
        holders.iter().any(|holder| holder.returned.is_some())
            && (voters.len() >= self.voter_set.read_quorum()
                || self.primary.as_ref().is_some_and(|primary| voters.contains(primary)))
    }

    /// The cluster may have lived on after the snapshots were taken. This passes over the serials and the timelines
    /// that it used then, which a later volume or the repository may still have.
    pub(crate) fn leaping(self, random: MemberId) -> Self {
        // A replica's timeline is its source's.
        let leap =
            if self.replica.is_some() { 0 } else { TIMELINE_LEAP + (random.0 % u64::from(TIMELINE_LEAP)) as u32 };
        Self {
            serial: Serial(self.serial.0.saturating_add(SERIAL_LEAP)),
            timeline: Timeline(self.timeline.0.saturating_add(leap)),
            ..self
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::VoterSet;

    /// `a` leads `b` and `c`, whose ids are 1 to 3. A holder is its instance, its id, and the id that it came back from.
    #[test]
    fn copies_stand_for_the_voters_that_they_were_taken_from() {
        let member = |(name, id): (&str, u64)| Member { instance: name.into(), id: MemberId(id) };
        let voter_set = VoterSet::new([("a", 1), ("b", 2), ("c", 3)].map(member).into(), 2);
        let record =
            Record::new("i".into(), "a".into()).founded(member(("a", 1)), "7".into()).with_voter_set(voter_set);
        let cases = [
            (vec![("b", 8, Some(2)), ("c", 9, Some(3))], true),
            (vec![("b", 8, Some(2)), ("c", 3, None)], true),
            (vec![("b", 8, Some(66)), ("c", 9, Some(77))], true),
            (vec![("x", 8, Some(1))], true),
            (vec![("a", 8, Some(2))], false),
            (vec![("b", 8, Some(2)), ("c", 9, Some(2))], false),
            (vec![("b", 8, Some(2)), ("c", 9, None)], false),
            (vec![("b", 2, None), ("c", 3, None)], false),
        ];
        for (volumes, expected) in cases {
            let names: Vec<Instance> = volumes.iter().map(|(name, ..)| (*name).into()).collect();
            let holders = volumes.iter().zip(&names).map(|(&(_, id, former), instance)| Holder {
                instance,
                id: MemberId(id),
                returned: former.map(|former| Returned { former: Some(MemberId(former)) }),
            });
            assert_eq!(record.is_covered_by(&holders.collect::<Vec<_>>()), expected, "{volumes:?}");
        }
    }
}
