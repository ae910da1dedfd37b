//! Turns the next step of a [change](crate::change) into writes, and into words for the status.

use howdah_crds::names;
use howdah_crds::text::in_words;
use howdah_quorum::{Request, Verb};
use kube::ResourceExt;
use serde_json::{Value, json};

use super::{Event, Extra, Plan, Progress, StallReason, Step, Turn, Write, drift, replace, upgrade, workload};
use crate::change::moves::{self, Misfit};
use crate::change::needs::{self, Need};
use crate::change::pull::{self, Pull};
use crate::change::{Next, Wait, tuning};
use crate::kind::Kind;
use crate::objects::Object;
use crate::objects::job::{PULL, TASK_LABEL};
use crate::objects::pod::{self, AGENT_TURN_LABEL, REPLACED_ANNOTATION, REVISION_LABEL};
use crate::objects::workload::size;
use crate::plan::replace::TURNS;
use crate::snapshot::Instance;
use crate::view::View;

pub fn plan(view: &View, next: &Next, plan: &mut Plan) {
    for instance in view.everyone().filter(|it| it.is_updating_agent()) {
        let has_new_agent = instance.answer.is_some() && !instance.is_swapping_container;
        if has_new_agent || instance.lost_since.is_some() {
            let json = json!({"metadata": {"labels": {AGENT_TURN_LABEL: null}}});
            plan.push(drift::ensure(view.snapshot, &Object { key: instance.pod_key(), json }));
        }
    }
    plan.progress = progress(view, next);
    plan.waits.extend(describe(view, next));
    upgrade::report_aftercare(view, plan);
    pull_images(view, next, plan);
    match next {
        Next::Wait(Wait::Pull(it, Pull::Failing(why))) => {
            plan.stalls.push(StallReason::CannotStart.because(format!("{} {why}", it.name)));
        }
        Next::Done | Next::Wait(_) => {}
        Next::Renew(all) => all.iter().for_each(|(instance, need)| plan.push(renew(view, instance, *need))),
        Next::UpdateAgent(instance) if instance.is_updating_agent() => plan.push(update_agent(view, instance)),
        Next::UpdateAgent(instance) => {
            (plan.in_turn, plan.turn) = (update_agent(view, instance).into_iter().collect(), Turn::AgentUpdate);
        }
        Next::Move(old, misfit) => {
            let note = format!("{} {}, so another instance is built to replace it.", old.name, why(view, *misfit));
            if let Some((claims, set)) = replace::build(view, old, plan) {
                let set = set.announced(Event::normal("Moving", note));
                if *misfit == Misfit::Crowded {
                    plan.in_turn = claims.into_iter().chain([replace::with_turn(set)]).collect();
                    plan.extras.extend(plan.in_turn.iter().map(|step| (step.key.clone(), Extra::Spread)));
                } else {
                    plan.push(claims.into_iter().chain([set]));
                }
            }
        }
        Next::SwitchOver(heir) => plan.push(switch_over(view, heir)),
        Next::Upgrade(step) => upgrade::plan(view, step, plan),
        Next::GiveUpSwitching => plan.stalls.push(StallReason::CannotSwitchOver.because(
            "The primary is still outdated after three elections or two minutes of refusals, so no more switchovers are \
             asked for. See the events and the agents' logs for why the standby did not take over. Any edit of the spec tries again.",
        )),
    }
}

/// A finished Job stays as the proof, until its instance has the images.
fn pull_images(view: &View, next: &Next, plan: &mut Plan) {
    let wanted: Vec<Object> = view.instances.iter().filter_map(|it| pull::job(view, it)).collect();
    for (key, job) in view.snapshot.all_own(Kind::Job) {
        if job["metadata"]["labels"][TASK_LABEL] == PULL && wanted.iter().all(|it| it.key != *key) {
            plan.push(Step::delete(view.snapshot, key.clone()));
        }
    }
    if matches!(next, Next::Wait(Wait::Pull(..))) {
        for job in wanted.into_iter().filter(|job| !view.snapshot.objects.contains_key(&job.key)) {
            plan.extras.insert(job.key.clone(), Extra::Pull);
            plan.push([Step::create(job)]);
        }
    }
}

/// A repair makes a change wait too, and is no change itself.
fn progress(view: &View, next: &Next) -> Progress {
    let differs = |it: &Instance| needs::need(view, it).is_some() || moves::misfit(view, it).is_some();
    let shrinks = view.rivals.iter().any(|rival| view.holder_of(rival).is_none());
    match next {
        Next::Done => Progress::Done,
        Next::Wait(Wait::Window(_)) => Progress::Deferred,
        Next::SwitchOver(_) | Next::GiveUpSwitching => Progress::Switching,
        Next::Upgrade(_) => Progress::Changing,
        _ if view.upgrade().is_some() => Progress::Changing,
        _ if shrinks || view.everyone().any(differs) || !tuning::fallbacks(view).is_empty() => Progress::Changing,
        _ if view.everyone().any(|it| needs::has_old_agent(view, it)) => Progress::UpdatingAgents,
        _ => Progress::Done,
    }
}

fn describe(view: &View, next: &Next) -> Option<String> {
    Some(match next {
        Next::Done | Next::GiveUpSwitching | Next::Upgrade(_) | Next::Wait(Wait::Rival) => return None,
        Next::Wait(Wait::Instance(_) | Wait::Primary) if !view.rivals.is_empty() => return None,
        Next::Wait(Wait::Instance(it)) => format!("The change goes on once {} works with it.", it.name),
        Next::Wait(Wait::Primary) => "The change goes on once the primary has its clients and its copies.".to_owned(),
        Next::Wait(Wait::Proxy(it)) => format!("The switchover follows once the Services have taken in {}.", it.name),
        Next::Wait(Wait::Tuning(it)) => format!("{} has yet to load the parameters and hba rules.", it.name),
        Next::Wait(Wait::Pull(it, Pull::UnderWay)) => format!(
            "The node of {} pulls the new images first: see `kubectl describe pods -l {TASK_LABEL}={PULL}`.",
            it.name
        ),
        Next::Wait(Wait::Pull(it, Pull::Failing(why))) => format!("{} {why}.", it.name),
        Next::Wait(Wait::Window(opening)) => {
            let outdated = view.instances.iter().filter(|it| needs::need(view, it).is_some()).map(|it| &it.name);
            let what = Some(in_words(outdated)).filter(|it| !it.is_empty()).map(|it| format!("The restart of {it}"));
            let what = what.or(view.upgrade().map(|it| format!("The upgrade to PostgreSQL {}", it.to)));
            let what = what.unwrap_or_else(|| "The switchover".to_owned());
            format!("{what} waits for spec.maintenanceWindow, which opens at {opening:.0}.")
        }
        Next::Wait(Wait::AgentTurn) => format!(
            "The agents wait for their turn, because {TURNS} are being updated: see `kubectl get pods -A -l {AGENT_TURN_LABEL}`."
        ),
        Next::Renew(all) => all.iter().map(|(it, need)| renewal(view, it, *need)).collect::<Vec<_>>().join(" "),
        Next::UpdateAgent(it) => agent_update(view, it),
        Next::Move(old, misfit) => format!("{} {}, and is replaced.", old.name, why(view, *misfit)),
        Next::SwitchOver(heir) => format!("{} takes over as the primary.", heir.name),
    })
}

fn renewal(view: &View, instance: &Instance, need: Need) -> String {
    let name = &instance.name;
    match need {
        Need::Pod if view.upgrade().is_some() => format!("{name} gets a new pod, with both versions of PostgreSQL."),
        Need::Pod => {
            format!("{name} gets a new pod, because {} was made for an earlier spec or identity.", names::pod(name))
        }
        Need::Image => format!("{name} restarts with the image {}.", view.settings.image),
        Need::Restart => format!("{name} restarts for {}.", in_words(instance.pending_restart())),
    }
}

fn agent_update(view: &View, instance: &Instance) -> String {
    format!("The agent of {} is updated to {}.", instance.name, view.agent_image())
}

fn why(view: &View, misfit: Misfit) -> String {
    let (wanted, class) = (size(view.settings.volume_bytes), view.settings.class_name.as_deref().unwrap_or_default());
    match misfit {
        Misfit::Class => format!("has a volume of another class than {class}"),
        Misfit::TooLarge => format!("has a volume larger than {wanted}"),
        Misfit::TooSmall => format!("has a volume that its class cannot expand to {wanted}"),
        Misfit::Wal => "does not keep its WAL as spec.storage.wal asks".to_owned(),
        Misfit::Drained => "is on a cordoned node, and commits cannot do without it".to_owned(),
        Misfit::Crowded => "shares its node or zone while another is free".to_owned(),
    }
}

/// A restart is the agent's work, once its configuration names it. A pod waits for its StatefulSet, which
/// [`workload`] updates first.
fn renew(view: &View, instance: &Instance, need: Need) -> Option<Step> {
    let revision = workload::revision(view, instance).filter(|_| !instance.claim_is_deleted())?;
    let image = &view.settings.image;
    let step = match need {
        Need::Pod => Step::delete(view.snapshot, instance.pod_key())?,
        Need::Image => {
            let marks = json!({"labels": {REVISION_LABEL: revision}, "annotations": {pod::IMAGE_ANNOTATION: image}});
            swap(
                view,
                instance,
                pod::POSTGRES,
                marks,
                json!({"containers": [{"name": pod::POSTGRES, "image": image}]}),
            )?
        }
        Need::Restart => return None,
    };
    let reason = if need == Need::Pod { "ReplacingPod" } else { "ChangingImage" };
    Some(step.announced(Event::normal(reason, renewal(view, instance, need))))
}

/// `install` changes too, since it runs again when its node does, and the old image may be gone by then.
fn update_agent(view: &View, instance: &Instance) -> Option<Step> {
    let image = view.agent_image();
    let mut marks = json!({"labels": {AGENT_TURN_LABEL: "true"}, "annotations": {pod::AGENT_IMAGE_ANNOTATION: image}});
    if needs::has_current_pod(view, instance) {
        marks["labels"][REVISION_LABEL] = workload::revision(view, instance)?.into();
    }
    let containers = [pod::INSTALL, pod::AGENT].map(|name| json!({"name": name, "image": image}));
    let step = swap(view, instance, pod::AGENT, marks, json!({"initContainers": containers}))?;
    Some(step.announced(Event::normal("UpdatingAgent", agent_update(view, instance))))
}

/// Has the kubelet restart one container with another image.
fn swap(view: &View, instance: &Instance, container: &str, mut metadata: Value, spec: Value) -> Option<Step> {
    let running = instance.containers().find(|status| status.name == container);
    metadata["annotations"][REPLACED_ANNOTATION] = json!(running.and_then(|status| status.container_id.as_ref()));
    metadata["annotations"][pod::REPLACED_AT_ANNOTATION] = format!("{:.0}", view.snapshot.now).into();
    metadata["resourceVersion"] = instance.pod.as_ref()?.resource_version().into();
    Some(Step::new(instance.pod_key(), Write::Strategic(json!({"metadata": metadata, "spec": spec}))))
}

/// A request that is there already, perhaps a person's, comes first.
fn switch_over(view: &View, heir: &Instance) -> Option<Step> {
    let (key, verb, epoch) = (view.snapshot.record_key(), Verb::Switchover.annotation(), view.record.as_ref()?.epoch);
    if !view.snapshot.own(&key)?["metadata"]["annotations"][verb].is_null() {
        return None;
    }
    let request = Request { instance: heir.name.as_str().into(), epoch }.to_string();
    let step =
        drift::ensure(view.snapshot, &Object { key, json: json!({"metadata": {"annotations": {verb: request}}}) })?;
    Some(
        step.announced(Event::normal(
            "SwitchingOver",
            format!("{} takes over, since the primary is outdated.", heir.name),
        )),
    )
}
