//! The writes of the record, and the words, for a step of a major upgrade.

use howdah_contract::report::ProblemKind;

use super::plan::{Event, Plan};
use super::record;
use crate::decide::change::upgrade::{UpgradeStep, post_upgrade_problem, setback};
use crate::decide::stall::StallReason;
use crate::model::view::View;

pub fn render(view: &View, step: &UpgradeStep, plan: &mut Plan) {
    let (from, to) = (view.leadership.major_version.unwrap_or_default(), view.settings.version.unwrap_or_default());
    let mut stall = |why: &str, advice: &str| {
        let message = format!("The cluster stays on PostgreSQL {from}. {}. {advice}", why.trim_end_matches('.'));
        plan.stalls.push(StallReason::CannotUpgrade.because(message));
    };
    let wait = match step {
        UpgradeStep::Refused(why) => {
            return stall(why, "The upgrade goes on once that is put right, or you can revert the edit.");
        }
        UpgradeStep::GivenUp(why) => {
            return stall(
                &format!("The upgrade failed on {why}"),
                "Revert the edit, or try again with any other edit of the spec.",
            );
        }
        UpgradeStep::CallOff(why) => {
            let abandoned = view.leadership.record.as_ref().map(|record| record.abandoned(why, false));
            plan.push(abandoned.and_then(|abandoned| {
                record::write(view, &abandoned, Event::warning("UpgradeCalledOff", format!("{why}.")))
            }));
            format!("The upgrade is called off: {why}.")
        }
        UpgradeStep::Checking(None) => format!("The primary checks that PostgreSQL {to} can take the data."),
        UpgradeStep::Checking(Some(why)) => format!("The check for PostgreSQL {to} is tried again: {why}"),
        UpgradeStep::AwaitArchive => "The upgrade waits until WAL is archived: see the condition Archiving.".to_owned(),
        UpgradeStep::AwaitSpec => {
            "The upgrade waits until the spec is accepted as it is written, and no restore runs.".to_owned()
        }
        UpgradeStep::Finishing => format!("PostgreSQL {from} serves. Its extensions and statistics are being updated."),
        UpgradeStep::Begin(_) | UpgradeStep::UnderWay => {
            format!("The data is being upgraded to PostgreSQL {to}. Other edits wait.")
        }
    };
    plan.waits.push(wait);
    let last = view.images.upgrade.as_ref().and(setback(view));
    let last = last.map(|(_, why, _)| format!("The last attempt was taken back: {why}."));
    plan.waits.extend(last.clone());
    if let UpgradeStep::Begin(begun) = step {
        let note = format!("The upgrade from PostgreSQL {from} to {to} begins. {}", last.unwrap_or_default());
        plan.push(record::write(view, begun, Event::normal("Upgrading", note.trim_end().to_owned())));
    }
}

pub fn report_post_upgrade(view: &View, plan: &mut Plan) {
    match post_upgrade_problem(view) {
        Some(problem) if problem.kind() == ProblemKind::BadSpec => {
            plan.stalls.push(StallReason::CannotUpgrade.because(&problem.message))
        }
        Some(problem) => {
            plan.waits.push(format!("Updating extensions and statistics is tried again: {}", problem.message))
        }
        None => {}
    }
}
