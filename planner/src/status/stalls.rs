//! The condition Stalled.

use howdah_contract::report::{Problem, ProblemKind};

use super::finding::{Finding, sentences};
use super::instance;
use crate::decide::accept::Verdict;
use crate::decide::change::rollout::Progress;
use crate::decide::stall::{Stall, StallReason};
use crate::model::images::Upgrade;
use crate::model::instance::Instance;
use crate::model::obstacle::Obstacle;
use crate::model::reason::Reason;
use crate::model::view::View;
use crate::render::plan::Plan;
use crate::render::words;

pub fn finding(verdict: &Verdict, plan: &Plan) -> Finding {
    let mut stalls: Vec<Stall> = verdict.refusal.iter().chain(&plan.stalls).cloned().collect();
    stalls.extend(verdict.view.iter().flat_map(|view| of_instances(view, plan.progress)));
    stalls.sort_by_key(|stall| stall.reason);
    stalls.dedup();
    match stalls.first() {
        Some(gravest) => Finding::stalled(gravest.reason, sentences(stalls.iter().map(|stall| &stall.message))),
        None => Finding::no(Reason::NotStalled, ""),
    }
}

fn of_instances(view: &View, progress: Progress) -> Vec<Stall> {
    let mut stalls = Vec::new();
    for instance in view.instances.all() {
        stalls.extend(instance::stranded(view, instance).map(|message| StallReason::Unschedulable.because(message)));
        stalls
            .extend(instance::lasting_setback(view, instance).map(|message| StallReason::CannotStart.because(message)));
        stalls.extend(instance.problem().and_then(|problem| match problem.kind() {
            ProblemKind::BadSpec => Some(StallReason::InvalidSpec.because(refusal(view, problem))),
            ProblemKind::ForeignData => {
                Some(StallReason::ForeignData.because(format!("{}: {}", instance.name, problem.message)))
            }
            ProblemKind::Retrying | ProblemKind::FailedVolume | ProblemKind::Unspecified => None,
        }));
    }
    let is_updating =
        view.instances.all().any(Instance::is_updating_agent) || view.images.proven != view.settings.image;
    if !view.snapshot.status.established || progress != Progress::Done || is_updating {
        let obstacle = |instance: &Instance| {
            Some(format!("{} {}", instance.name, words::obstacle(instance, &Obstacle::of(instance)?)))
        };
        stalls.extend(view.instances.all().find_map(obstacle).map(|message| StallReason::CannotStart.because(message)));
    }
    stalls
}

/// The agent does not know that a parameter may be meant for the next version.
fn refusal(view: &View, problem: &Problem) -> String {
    match &view.images.upgrade {
        Some(Upgrade { from, to, .. })
            if problem.field().is_some_and(|path| path.starts_with("spec.postgres.parameters")) =>
        {
            format!(
                "{}. PostgreSQL {from} still runs, so set what only {to} takes once the upgrade is done.",
                problem.message
            )
        }
        _ => problem.message.clone(),
    }
}
