//! When a major upgrade may begin. By then each pod has both versions, and from then on it is the agents' work.

use howdah_contract::report::{Problem, ProblemKind, UpgradeTask, UpgradeTaskStage};
use howdah_crds::status::ConditionType;
use howdah_quorum::{Incarnation, Record, UpgradeStage};
use serde_json::json;

use crate::model::instance::Instance;
use crate::model::labels::container;
use crate::model::naming::fingerprint;
use crate::model::view::View;

/// Each may be an outage.
const MOST_ATTEMPTS: u32 = 3;

pub enum UpgradeStep {
    /// With what holds the check up.
    Checking(Option<String>),
    Refused(String),
    AwaitArchive,
    /// The spec as written may be an attempt to call the upgrade off.
    AwaitSpec,
    /// With the record that begins it.
    Begin(Box<Record>),
    UnderWay,
    /// With the reason, which goes into the record.
    CallOff(String),
    GivenUp(String),
    Finishing,
}

/// Any edit of the spec makes a new one.
fn order(view: &View) -> String {
    fingerprint((&view.snapshot.uid, view.snapshot.generation))
}

fn primarys_task<'a>(view: &View<'a>) -> Option<&'a UpgradeTask> {
    view.instances.primary()?.answer?.upgrade_task.as_ref()
}

/// A switchover would make the statistics start over.
pub fn is_finishing(view: &View) -> bool {
    primarys_task(view).is_some_and(|task| task.stage() == UpgradeTaskStage::Finishing && task.problem.is_none())
}

/// What has failed since the upgrade. It holds up no other change.
pub fn post_upgrade_problem<'a>(view: &View<'a>) -> Option<&'a Problem> {
    primarys_task(view).filter(|task| task.stage() == UpgradeTaskStage::Finishing)?.problem.as_ref()
}

/// The number of the last attempt for this order, why it failed, and whether another would.
pub fn setback<'v>(view: &'v View) -> Option<(u32, &'v str, bool)> {
    let last = view.leadership.record.as_ref()?.upgrade.as_ref().filter(|last| last.order == order(view))?;
    let UpgradeStage::Abandoned { why, lasting } = &last.stage else { return None };
    Some((last.attempt, why, *lasting))
}

/// The agents end an attempt themselves, but none may be left to do so.
pub fn under_way(view: &View) -> UpgradeStep {
    let version = view.leadership.record.as_ref().and_then(|record| Some(record.upgrade.as_ref()?.version));
    let is_gone = |primary: &&Instance| {
        primary.answer.is_none() && (primary.lost_since.is_some() || !primary.runs(container::AGENT))
    };
    match view.instances.primary().filter(is_gone) {
        Some(primary) => UpgradeStep::CallOff(format!("{}: its agent stopped", primary.name)),
        None if view.snapshot.spec.postgres.major_version() != version => {
            UpgradeStep::CallOff("spec.postgres.version was edited".to_owned())
        }
        None => UpgradeStep::UnderWay,
    }
}

/// For a cluster that is otherwise as it should be.
pub fn next_step(view: &View) -> Option<UpgradeStep> {
    let (version, snapshot, status) = (view.images.upgrade.as_ref()?.to, view.snapshot, &view.snapshot.status);
    let (attempts, why, lasting) = setback(view).unwrap_or_default();
    if lasting || attempts >= MOST_ATTEMPTS {
        return Some(UpgradeStep::GivenUp(why.to_owned()));
    }
    let (stage, problem) = primarys_task(view).map(|task| (task.stage(), task.problem.as_ref())).unwrap_or_default();
    Some(match problem {
        Some(problem) if problem.kind() == ProblemKind::BadSpec => UpgradeStep::Refused(problem.message.clone()),
        _ if stage != UpgradeTaskStage::Checked => {
            UpgradeStep::Checking(problem.map(|problem| problem.message.clone()))
        }
        _ if view.settings.backup.is_some() && !status.is(ConditionType::Archiving) => UpgradeStep::AwaitArchive,
        _ if json!(snapshot.spec) != status.accepted_spec || status.restore.is_some() || !status.established => {
            UpgradeStep::AwaitSpec
        }
        _ => {
            let stage = UpgradeStage::UnderWay { next: Incarnation::numbered(snapshot.random.number()) };
            let upgrade = howdah_quorum::Upgrade { version, order: order(view), attempt: attempts + 1, stage };
            UpgradeStep::Begin(view.leadership.record.as_ref()?.upgrading(upgrade).into())
        }
    })
}
