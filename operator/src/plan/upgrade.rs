//! Turns a [step of a major upgrade](Step) into a write of the record, or into words for the status.

use howdah_contract::report::{ProblemKind, UpgradeChoreStage};
use howdah_quorum::{Upgrade, UpgradeStage};

use super::{Event, Plan, StallReason, drift, record};
use crate::change::upgrade::{self, Step};
use crate::objects::shared::leadership;
use crate::view::View;

pub fn plan(view: &View, step: &Step, plan: &mut Plan) {
    let (from, to) = (view.major_version().unwrap_or_default(), view.settings.version.unwrap_or_default());
    let mut stall = |why: &str, advice: &str| {
        let message = format!("The cluster stays on PostgreSQL {from}. {}. {advice}", why.trim_end_matches('.'));
        plan.stalls.push(StallReason::CannotUpgrade.because(message));
    };
    let wait = match step {
        Step::Refused(why) => {
            return stall(why, "The upgrade goes on once that is put right, or you can revert the edit.");
        }
        Step::GivenUp(why) => {
            return stall(
                &format!("The upgrade failed on {why}"),
                "Revert the edit, or try again with any other edit of the spec.",
            );
        }
        Step::CallOff(why) => {
            let (event, record) = (Event::warning("UpgradeCalledOff", format!("{why}.")), view.record.as_ref());
            let write =
                record.and_then(|it| drift::ensure(view.snapshot, &leadership(view, Some(&it.abandoned(why, false)))));
            plan.push(write.map(|step| step.announced(event)));
            format!("The upgrade is called off: {why}.")
        }
        Step::Checking(None) => format!("The primary checks that PostgreSQL {to} can take the data."),
        Step::Checking(Some(why)) => format!("The check for PostgreSQL {to} is tried again: {why}"),
        Step::AwaitArchive => "The upgrade waits until WAL is archived: see the condition Archiving.".to_owned(),
        Step::AwaitSpec => {
            "The upgrade waits until the spec is accepted as it is written, and no restore runs.".to_owned()
        }
        Step::Finishing => format!("PostgreSQL {from} serves. Its extensions and statistics are being updated."),
        Step::Begin(_) | Step::UnderWay => format!("The data is being upgraded to PostgreSQL {to}. Other edits wait."),
    };
    plan.waits.push(wait);
    let setback = upgrade::setback(view).filter(|_| view.upgrade().is_some());
    let setback = setback.map(|(_, why, _)| format!("The last attempt was taken back: {why}."));
    plan.waits.extend(setback.clone());
    let (Step::Begin(attempt), Some(current)) = (step, &view.record) else { return };
    let stage = UpgradeStage::UnderWay { next: record::new_incarnation() };
    let begun = current.upgrading(Upgrade { version: to, order: upgrade::order(view), attempt: *attempt, stage });
    let note = format!("The upgrade from PostgreSQL {from} to {to} begins. {}", setback.unwrap_or_default());
    let event = Event::normal("Upgrading", note.trim_end().to_owned());
    plan.push(drift::ensure(view.snapshot, &leadership(view, Some(&begun))).map(|step| step.announced(event)));
}

/// What has failed since the upgrade holds up no other change.
pub fn report_aftercare(view: &View, plan: &mut Plan) {
    let chore = upgrade::chore(view).filter(|chore| chore.stage() == UpgradeChoreStage::Finishing);
    match chore.and_then(|chore| chore.problem.as_ref()) {
        Some(it) if it.kind() == ProblemKind::BadSpec => {
            plan.stalls.push(StallReason::CannotUpgrade.because(&it.message))
        }
        Some(it) => plan.waits.push(format!("Updating extensions and statistics is tried again: {}", it.message)),
        None => {}
    }
}
