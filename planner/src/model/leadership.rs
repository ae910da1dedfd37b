//! What the leadership record says of the data or, where the record is lost, what the status remembers of it.

use howdah_quorum::{Epoch, Member, Record};

use super::answer::Answer;
use super::snapshot::Snapshot;

pub struct Leadership {
    /// None if it is missing or cannot be read.
    pub record: Option<Record>,
    /// The cluster has had data, whatever has become of it.
    pub has_been_founded: bool,
    pub incarnation: Option<String>,
    /// That of the data, also of data which is yet to be restored or cloned.
    pub major_version: Option<u32>,
}

impl Leadership {
    pub fn new(snapshot: &Snapshot, record: Option<Record>) -> Self {
        let (known, status) = (record.as_ref(), &snapshot.status);
        Self {
            has_been_founded: known.is_some_and(|record| record.system_id.is_some()) || status.system_id.is_some(),
            incarnation: known.map(|record| record.archived_as().to_string()).or(status.incarnation.clone()),
            major_version: data_version(snapshot, known),
            record,
        }
    }

    /// The record, once the founder has its data.
    pub fn founded(&self) -> Option<&Record> {
        self.record.as_ref().filter(|record| record.system_id.is_some())
    }

    pub fn epoch(&self) -> Option<Epoch> {
        self.record.as_ref().map(|record| record.epoch)
    }

    pub fn founder(&self) -> Option<&str> {
        Some(&self.record.as_ref()?.founder.as_ref()?.0)
    }

    /// On how many voters each commit is known to be.
    pub fn copies(&self) -> usize {
        self.record.as_ref().map_or(0, |record| record.voter_set.copies)
    }

    pub fn voters(&self) -> impl Iterator<Item = &Member> {
        self.record.iter().flat_map(|record| &record.voter_set.voters)
    }

    /// Whether the cluster follows another, as its agents have recorded.
    pub fn is_replica(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.replica.is_some())
    }

    /// The agents are at it, and nothing else is to change.
    pub fn is_upgrading(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.upgrading_into().is_some())
    }

    pub fn upgraded_to(&self) -> Option<u32> {
        self.record.as_ref()?.upgraded_to()
    }
}

pub fn version_in_status(snapshot: &Snapshot) -> Option<u32> {
    snapshot.status.postgres_version.and_then(|version| version.try_into().ok())
}

/// The version that `status.image` has, once the cluster has been Ready.
pub fn established_version(snapshot: &Snapshot) -> Option<u32> {
    if snapshot.status.established { version_in_status(snapshot) } else { None }
}

fn data_version(snapshot: &Snapshot, record: Option<&Record>) -> Option<u32> {
    let known = record.and_then(Record::upgraded_to).max(established_version(snapshot));
    let of = |answer: &Answer| answer.data_version.or(if answer.has_data { answer.major_version() } else { None });
    let primary = record.and_then(|record| snapshot.answers.get(&record.primary.as_ref()?.instance.0));
    let told = || primary.and_then(of).or(snapshot.answers.values().filter_map(of).max());
    known.or_else(told).or(version_in_status(snapshot))
}
