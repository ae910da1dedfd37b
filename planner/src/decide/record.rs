//! Whether the leadership record must be created or rebuilt.

use howdah_quorum::{Incarnation, Rebuild, Record, RecordError, VolumeReport, rebuild};

use crate::model::instance::Instance;
use crate::model::view::View;

pub enum RecordAction {
    Keep,
    /// A newer release of Howdah wrote it.
    LeaveNewer,
    /// All volumes are empty, and the record names the instance that gets the first data.
    Found(Box<Record>),
    /// The volumes of an earlier cluster of this name hold data.
    Adopt(Box<Record>),
    Rebuild(Box<Record>),
    /// These instances must first say whether they have data.
    Await(Vec<howdah_quorum::Instance>),
    /// These hold data that cannot be placed in one history.
    Conflict(Vec<howdah_quorum::Instance>),
    /// The cluster has had data, and no volume has it.
    DataLost,
}

pub fn decide(view: &View) -> RecordAction {
    let snapshot = view.snapshot;
    let has_newer = |instance: &Instance| instance.answer.is_some_and(|answer| answer.record_is_newer);
    if matches!(snapshot.record(), Some(Err(RecordError::Newer(_)))) || view.instances.all().any(has_newer) {
        return RecordAction::LeaveNewer;
    }
    let volumes =
        view.instances.all().map(|instance| (instance.name.as_str().into(), volume_report(instance))).collect();
    let unused = match snapshot.refounding() {
        Some(restore) => Incarnation(restore.new_incarnation.clone()),
        None => Incarnation::numbered(snapshot.random.number()),
    };
    // The status was read before the agents were asked, so the data that it speaks of was there for them to find.
    let had_data = snapshot.status.system_id.is_some() && snapshot.refounding().is_none();
    let is_empty =
        |report: &VolumeReport| !matches!(report, VolumeReport::Silent | VolumeReport::Answered { has_data: true, .. });
    match rebuild(view.leadership.record.as_ref(), &volumes, unused) {
        _ if had_data && volumes.values().all(is_empty) => RecordAction::DataLost,
        Rebuild::Write(record) => match (record.founder.is_some(), had_data) {
            (true, true) => RecordAction::DataLost,
            (true, false) => RecordAction::Found(record.into()),
            (false, false) => RecordAction::Adopt(record.into()),
            (false, true) => RecordAction::Rebuild(record.into()),
        },
        Rebuild::Keep => RecordAction::Keep,
        Rebuild::Await(instances) => RecordAction::Await(instances),
        Rebuild::Conflict(instances) => RecordAction::Conflict(instances),
    }
}

fn volume_report(instance: &Instance) -> VolumeReport {
    match instance.answer {
        Some(answer) => VolumeReport::Answered {
            has_data: answer.has_data,
            returned: answer.returned.is_some(),
            record: answer.record.clone().map(Box::new),
        },
        None if instance.is_provisioned() => VolumeReport::Silent,
        None => VolumeReport::Unprovisioned,
    }
}
