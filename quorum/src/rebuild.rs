//! What the operator does when the record is missing, or is not the newest that a member has seen.

use std::collections::BTreeMap;

use crate::{Incarnation, Instance, Record, Serial};

/// A rebuilt record jumps over any write that was still on its way to the members when the old one was lost.
const SERIAL_GAP: u64 = 1000;

/// What is known of one instance's volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum VolumeReport {
    /// The volume may hold anything: its agent did not answer.
    Silent,
    /// The PVC is bound to no volume yet, and names none to copy.
    Unprovisioned,
    Answered {
        has_data: bool,
        /// As in [`crate::Durable`].
        returned: bool,
        record: Option<Box<Record>>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
#[expect(clippy::large_enum_variant, reason = "it is moved once, and never stored")]
pub enum Rebuild {
    Keep,
    Write(Record),
    /// These instances must answer first.
    Await(Vec<Instance>),
    /// These instances hold data that cannot be placed in one history. A person must choose.
    Conflict(Vec<Instance>),
}

/// `stored` must come from a consistent read made *after* the reports were taken, and a write must be
/// conditional on that read. `unused` names the incarnation if the cluster turns out to be new.
pub fn rebuild(stored: Option<&Record>, volumes: &BTreeMap<Instance, VolumeReport>, unused: Incarnation) -> Rebuild {
    let those = |test: &dyn Fn(&VolumeReport) -> bool| -> Vec<Instance> {
        volumes.iter().filter(|(_, report)| test(report)).map(|(instance, _)| instance.clone()).collect()
    };
    let copies = || {
        volumes.values().filter_map(|report| match report {
            VolumeReport::Answered { has_data, record, .. } => Some((*has_data, record.as_deref()?)),
            VolumeReport::Silent | VolumeReport::Unprovisioned => None,
        })
    };
    let lineage = copies().max_by_key(|(has_data, record)| (*has_data, record.serial)).map(|(_, record)| record);
    let kin = |record: &&Record| lineage.is_some_and(|lineage| lineage.incarnation == record.incarnation);
    let newest = copies().map(|(_, record)| record).filter(kin).max_by_key(|record| record.serial);

    let silent = those(&|report| *report == VolumeReport::Silent);
    let holders = those(&|report| matches!(report, VolumeReport::Answered { has_data: true, .. }));
    let returned = those(&|report| matches!(report, VolumeReport::Answered { has_data: true, returned: true, .. }));
    // The record is of data that no volume has, and all that they do have was brought back.
    let is_displaced = |stored: &Record| {
        let is_its_own = |(has_data, record): (bool, &Record)| has_data && record.incarnation == stored.incarnation;
        silent.is_empty() && !returned.is_empty() && returned == holders && !copies().any(is_its_own)
    };
    let stands = |stored: &Record, newest: &Record| match kin(&stored) {
        // The agent of an earlier release may have dropped a field from its copy.
        true => stored.serial > newest.serial || stored.serial == newest.serial && copies().any(|(_, it)| it == stored),
        false => !is_displaced(stored),
    };
    if stored.is_some_and(|stored| newest.is_none_or(|newest| stands(stored, newest))) {
        return Rebuild::Keep;
    }
    if !silent.is_empty() {
        return Rebuild::Await(silent);
    }
    match newest {
        Some(_) if copies().any(|(has_data, record)| has_data && !kin(&record)) => Rebuild::Conflict(holders),
        Some(newest) => Rebuild::Write(rebuilt(newest)),
        None if !holders.is_empty() => Rebuild::Conflict(holders),
        None => match those(&|report| matches!(report, VolumeReport::Answered { .. })).first() {
            Some(founder) => Rebuild::Write(Record::new(unused, founder.clone())),
            None => Rebuild::Await(volumes.keys().cloned().collect()),
        },
    }
}

fn rebuilt(newest: &Record) -> Record {
    let mut record = newest.clone();
    if record.election_is_open() {
        // The lost record may have named a winner, whose epoch and timeline must not be given out again.
        record = record.opened();
        record.timeline = record.timeline.next();
    }
    record.serial = Serial(newest.serial.0.saturating_add(SERIAL_GAP));
    record
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Epoch, Member, MemberId, Timeline};

    const EMPTY: VolumeReport = VolumeReport::Answered { has_data: false, returned: false, record: None };

    fn founded(incarnation: &str) -> Record {
        let founder = Member { instance: "a".into(), id: MemberId(1) };
        Record::new(incarnation.into(), "a".into()).founded(founder, "7".into())
    }

    fn holding(record: &Record) -> VolumeReport {
        VolumeReport::Answered { has_data: true, returned: false, record: Some(record.clone().into()) }
    }

    fn decide(stored: Option<&Record>, volumes: [VolumeReport; 3]) -> Rebuild {
        rebuild(stored, &["a", "b", "c"].map(Instance::from).into_iter().zip(volumes).collect(), "new".into())
    }

    #[test]
    fn initdb_is_allowed_only_when_every_volume_is_known_to_be_empty() {
        let first = Record::new("new".into(), "b".into());
        assert_eq!(decide(None, [VolumeReport::Unprovisioned, EMPTY, EMPTY]), Rebuild::Write(first));
        assert_eq!(decide(None, [VolumeReport::Silent, EMPTY, EMPTY]), Rebuild::Await(vec!["a".into()]));
        let stranger = VolumeReport::Answered { has_data: true, returned: false, record: None };
        assert_eq!(decide(None, [EMPTY, stranger, EMPTY]), Rebuild::Conflict(vec!["b".into()]));
        assert_eq!(decide(Some(&founded("old")), [EMPTY, EMPTY, EMPTY]), Rebuild::Keep);
    }

    #[test]
    fn a_record_at_least_as_new_as_every_copy_is_kept() {
        let (old, new) = (founded("old"), founded("old").opened());
        assert_eq!(decide(Some(&new), [holding(&old), holding(&new), VolumeReport::Silent]), Rebuild::Keep);
    }

    #[test]
    fn a_lost_stale_or_edited_record_is_rebuilt_from_the_newest_copy_once_all_have_answered() {
        let old = founded("old");
        let new = old.with_voter_set(old.voter_set.clone());
        let mut edited = new.clone();
        edited.primary = None;
        let mut expected = new.clone();
        expected.serial = Serial(1003);
        for stored in [None, Some(&old), Some(&edited)] {
            assert_eq!(decide(stored, [holding(&new), holding(&old), EMPTY]), Rebuild::Write(expected.clone()));
            assert_eq!(
                decide(stored, [holding(&new), holding(&old), VolumeReport::Silent]),
                Rebuild::Await(vec!["c".into()])
            );
        }
    }

    #[test]
    fn a_lost_election_skips_the_epoch_and_timeline_that_it_may_have_given_out() {
        let Rebuild::Write(record) = decide(None, [holding(&founded("old").opened()), EMPTY, EMPTY]) else { panic!() };
        assert_eq!((record.epoch, record.timeline, record.primary), (Epoch(3), Timeline(2), None));
    }

    #[test]
    fn a_record_that_no_volume_belongs_to_gives_way_only_to_volumes_that_were_brought_back() {
        let (stored, theirs) = (founded("stored"), founded("theirs"));
        let back = || VolumeReport::Answered { has_data: true, returned: true, record: Some(theirs.clone().into()) };
        let Rebuild::Write(record) = decide(Some(&stored), [back(), back(), EMPTY]) else { panic!() };
        assert_eq!(record.incarnation, theirs.incarnation);
        for other in [VolumeReport::Silent, holding(&stored), holding(&theirs)] {
            assert_eq!(decide(Some(&stored), [back(), back(), other]), Rebuild::Keep);
        }
    }

    #[test]
    fn volumes_of_two_clusters_are_left_alone() {
        let volumes = [holding(&founded("old")), holding(&founded("other")), EMPTY];
        assert_eq!(decide(None, volumes), Rebuild::Conflict(vec!["a".into(), "b".into()]));
    }
}
