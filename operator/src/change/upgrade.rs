//! When a major upgrade may begin. By then each pod has both versions, and from then on it is the agents' work.

use howdah_contract::report::{ProblemKind, UpgradeChore, UpgradeChoreStage};
use howdah_crds::status::ConditionType;
use howdah_quorum::UpgradeStage;
use serde_json::json;

use crate::objects::{fingerprint, pod};
use crate::snapshot::Instance;
use crate::view::View;

/// Each may be an outage.
const MOST_ATTEMPTS: u32 = 3;

pub enum Step {
    /// With what holds the check up.
    Checking(Option<String>),
    Refused(String),
    AwaitArchive,
    /// The spec as written may be an attempt to call the upgrade off.
    AwaitSpec,
    /// With the number of the attempt.
    Begin(u32),
    UnderWay,
    CallOff(String),
    GivenUp(String),
    Finishing,
}

/// Any edit of the spec makes a new one.
pub fn order(view: &View) -> String {
    fingerprint(json!([view.snapshot.uid, view.snapshot.generation]))
}

pub fn chore<'a>(view: &View<'a>) -> Option<&'a UpgradeChore> {
    view.primary()?.answer?.upgrade_chore.as_ref()
}

/// A switchover would make the statistics start over.
pub fn is_finishing(view: &View) -> bool {
    chore(view).is_some_and(|chore| chore.stage() == UpgradeChoreStage::Finishing && chore.problem.is_none())
}

/// The number of the last attempt for this order, why it failed, and whether another would.
pub fn setback<'v>(view: &'v View) -> Option<(u32, &'v str, bool)> {
    let last = view.record.as_ref()?.upgrade.as_ref().filter(|last| last.order == order(view))?;
    let UpgradeStage::Abandoned { why, lasting } = &last.stage else { return None };
    Some((last.attempt, why, *lasting))
}

/// The agents end an attempt themselves, but none may be left to do so.
pub fn under_way(view: &View) -> Step {
    let version = view.record.as_ref().and_then(|record| Some(record.upgrade.as_ref()?.version));
    let is_gone = |it: &&Instance| it.answer.is_none() && (it.lost_since.is_some() || !it.runs(pod::AGENT));
    match view.primary().filter(is_gone) {
        Some(primary) => Step::CallOff(format!("{}: its agent stopped", primary.name)),
        None if view.snapshot.spec.postgres.major_version() != version => {
            Step::CallOff("spec.postgres.version was edited".to_owned())
        }
        None => Step::UnderWay,
    }
}

/// For a cluster that is otherwise as it should be.
pub fn next(view: &View) -> Option<Step> {
    view.upgrade()?;
    let (snapshot, status) = (view.snapshot, &view.snapshot.status);
    let (attempts, why, lasting) = setback(view).unwrap_or_default();
    if lasting || attempts >= MOST_ATTEMPTS {
        return Some(Step::GivenUp(why.to_owned()));
    }
    let (stage, problem) = chore(view).map(|chore| (chore.stage(), chore.problem.as_ref())).unwrap_or_default();
    Some(match problem {
        Some(problem) if problem.kind() == ProblemKind::BadSpec => Step::Refused(problem.message.clone()),
        _ if stage != UpgradeChoreStage::Checked => Step::Checking(problem.map(|it| it.message.clone())),
        _ if view.settings.backup.is_some() && !status.is(ConditionType::Archiving) => Step::AwaitArchive,
        _ if json!(snapshot.spec) != status.accepted_spec || status.restore.is_some() || !status.established => {
            Step::AwaitSpec
        }
        _ => Step::Begin(attempts + 1),
    })
}
