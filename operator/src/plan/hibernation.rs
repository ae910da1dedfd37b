//! Stops all instances, once the repository has their last commits.

use howdah_crds::status::Phase;
use jiff::SignedDuration;

use super::{Errand, Plan, Step, claims, replace, workload};
use crate::view::View;

/// How long the primary gets to archive. What it does not is archived when the cluster wakes.
const FLUSHING: SignedDuration = SignedDuration::from_mins(1);

pub fn plan(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let in_time = snapshot.since(snapshot.status.hibernating_since.as_ref()) < FLUSHING;
    let archives = view.settings.backup.is_some() && view.primary_phase() == Some(Phase::Serving) && in_time;
    let flush = view.primary().filter(|_| archives).and_then(|primary| primary.address()).map(str::to_owned);
    view.everyone().for_each(|instance| plan.push(claims::steps(view, instance)));
    let steps: Vec<Step> = view.everyone().filter_map(|instance| workload::stateful_set(view, instance)).collect();
    if steps.is_empty() {
        view.everyone().for_each(|instance| plan.push(replace::set_turn(view, instance, false)));
    }
    if flush.is_some() && !steps.is_empty() {
        plan.waits.push("The primary archives its last commits, and then the instances stop.".to_owned());
        plan.errands.push(Errand { flush, steps, request: None });
    } else {
        steps.into_iter().for_each(|step| plan.push([step]));
        plan.waits.extend(view.everyone().any(|it| it.pod.is_some()).then(|| "The instances are stopping.".to_owned()));
    }
}
