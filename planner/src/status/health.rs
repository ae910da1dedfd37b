//! The conditions Healthy and Reconciling.

use howdah_crds::durability::Durability;
use howdah_crds::status::ConditionType;

use super::finding::{Finding, sentences};
use super::{instance, replica};
use crate::decide::accept::Verdict;
use crate::decide::change::rollout::Progress;
use crate::decide::stall::Stall;
use crate::model::reason::Reason;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;
use crate::render::plan::Plan;

/// `refusal` is why the spec as written is not in force.
pub fn healthy(view: &View, ready: &Finding, refusal: Option<&Stall>, plan: &Plan) -> Finding {
    let mut finding = match (of_spec_in_force(view, ready, plan), refusal) {
        (healthy, Some(refusal)) if healthy.is_true() => Finding::no(Reason::EditRefused, &refusal.message),
        (healthy, _) => healthy,
    };
    for kill in view.instances.all().filter_map(|instance| instance::recent_oom_kill(view, instance)) {
        finding.message = sentences([&finding.message, &kill]);
    }
    finding
}

fn of_spec_in_force(view: &View, ready: &Finding, plan: &Plan) -> Finding {
    let troubles: Vec<String> = view.instances.all().filter_map(|instance| instance::trouble(view, instance)).collect();
    let (copies, voters) = (view.leadership.copies(), view.leadership.voters().count());
    if plan.memory.hibernating_since.is_some() {
        Finding::no(Reason::Hibernated, "spec.hibernate is true.")
    } else if !troubles.is_empty() {
        Finding::no(Reason::InstancesNotReady, sentences(&troubles))
    } else if !ready.is_true() {
        Finding::no(Reason::NotReady, &ready.message)
    } else if let Some(shortfall) = replica::shortfall(view) {
        shortfall
    } else if plan.progress >= Progress::Deferred {
        let message =
            if plan.waits.is_empty() { "The spec is not met yet.".to_owned() } else { sentences(&plan.waits) };
        Finding::no(if plan.progress == Progress::Deferred { Reason::Deferred } else { Reason::Changing }, message)
    } else if copies < view.full_copies() || voters != view.instances.current.len() {
        let message =
            format!("The record guarantees {copies} copies on {voters} voters, and the primary is adjusting it.");
        Finding::no(Reason::TooFewCopies, message)
    } else if !plan.unmet.is_empty() {
        Finding::no(Reason::Provisioning, sentences(&plan.unmet))
    } else if view.settings.durability == Durability::Async {
        Finding::yes(
            Reason::AllInstancesReady,
            "Every instance is up. Durability is Async, so a failover can lose commits.",
        )
    } else {
        Finding::yes(
            Reason::AllInstancesReady,
            format!("Every instance is up, and each commit is on at least {copies}."),
        )
    }
}

pub fn reconciling(
    snapshot: &Snapshot,
    verdict: &Verdict,
    plan: &Plan,
    healthy: &Finding,
    stalled: &Finding,
) -> Finding {
    if stalled.is_true() {
        return Finding::no(Reason::Stalled, "See the condition Stalled.");
    }
    let is_well = healthy.is_true() || healthy.has_reason(Reason::Hibernated);
    if is_well && plan.waits.is_empty() {
        return Finding::no(Reason::Settled, "");
    }
    let is_said = is_well || healthy.has_reason(Reason::Changing) || healthy.has_reason(Reason::Deferred);
    let none_is_lost =
        verdict.view.iter().flat_map(|view| view.instances.all()).all(|instance| instance.lost_since.is_none());
    // An edit of a cluster that is well can be what it then waits for, as with a new instance.
    let is_changing = match Reason::of(&snapshot.status, ConditionType::Reconciling) {
        Some(Reason::Changing) => true,
        Some(Reason::Repairing) => false,
        _ => verdict.spec != snapshot.status.accepted_spec && none_is_lost,
    };
    let reason = match snapshot.deletion {
        Some(_) => Reason::Deleting,
        None if plan.memory.restore.is_some() => Reason::Restoring,
        None if !plan.memory.established => Reason::Creating,
        None if plan.progress == Progress::Deferred => Reason::Deferred,
        None if is_changing || plan.progress != Progress::Done || healthy.has_reason(Reason::Provisioning) => {
            Reason::Changing
        }
        None => Reason::Repairing,
    };
    Finding::yes(reason, sentences(plan.waits.iter().chain((!is_said).then_some(&healthy.message))))
}
