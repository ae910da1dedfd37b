//! The writes and the words for the next step of a change.

use howdah_crds::names;
use howdah_crds::text::in_words;
use howdah_quorum::Verb;
use k8s_openapi::api::batch::v1::{self as batch, JobSpec};
use k8s_openapi::api::core::v1::Pod;

use super::object::Object;
use super::plan::{Event, Plan, Step};
use super::workload::{self, current_revision};
use super::{patch, upgrade, words};
use crate::decide::change::needs::Need;
use crate::decide::change::next::{Next, Wait, is_switchover_asked};
use crate::decide::change::pull::Pull;
use crate::decide::change::rollout::Rollout;
use crate::decide::membership::moves::Misfit;
use crate::decide::memory::Extra;
use crate::decide::stall::StallReason;
use crate::decide::workload::Workload;
use crate::model::instance::Instance;
use crate::model::kind::Kind;
use crate::model::labels::{
    AGENT_IMAGE_ANNOTATION, AGENT_PERMIT_LABEL, IMAGE_ANNOTATION, Permit, REPLACED_ANNOTATION, REPLACED_AT_ANNOTATION,
    REVISION_LABEL, TASK_LABEL, container, task,
};
use crate::model::obstacle::Obstacle;
use crate::model::pvc::quantity;
use crate::model::view::View;
use crate::template::parts;
use crate::template::pull_pod::{PullJob, pull_labels};

pub fn render(view: &View, rollout: &Rollout, plan: &mut Plan) {
    let next = &rollout.next;
    let permit_returned = |instance: &&Instance| Object::edit(instance.pod_key()).labelled(AGENT_PERMIT_LABEL, ());
    plan.push_each(
        rollout.updated_agents.iter().filter_map(|instance| patch::ensure(view.snapshot, &permit_returned(instance))),
    );
    plan.waits.extend(describe(view, rollout));
    upgrade::report_post_upgrade(view, plan);
    pull_images(view, rollout, plan);
    let workload = |instance| crate::decide::workload::decide(view, instance, next);
    match next {
        Next::Wait(Wait::Pull(instance, Pull::Failing(pod))) => {
            plan.stalls.extend(pull_failure(instance, pod).map(|failure| StallReason::CannotStart.because(failure)));
        }
        Next::Done | Next::Wait(_) => {}
        Next::Renew(all) => plan.push_each(all.iter().filter_map(|(instance, need)| renew(view, &workload(instance), *need))),
        Next::UpdateAgent(instance) if next.takes_permit() => {
            (plan.with_permit, plan.permit) = (Vec::from_iter(update_agent(view, &workload(instance))), Permit::AgentUpdate);
        }
        Next::UpdateAgent(instance) => plan.push(update_agent(view, &workload(instance))),
        Next::Move(old, misfit) => {
            let note = format!("{} {}, so another instance is built to replace it.", old.name, why(view, *misfit));
            let steps = workload::build(view, old, next.takes_permit(), |_| Event::normal("Moving", note), plan);
            if next.takes_permit() {
                plan.extras.extend(steps.iter().map(|step| (step.key.clone(), Extra::Spread)));
                plan.with_permit = steps;
            } else {
                plan.push(steps);
            }
        }
        Next::SwitchOver(_) if is_switchover_asked(view) => {}
        Next::SwitchOver(candidate) => plan.push(switch_over(view, candidate)),
        Next::Upgrade(step) => upgrade::render(view, step, plan),
        Next::GiveUpSwitching => plan.stalls.push(StallReason::CannotSwitchOver.because(
            "The primary is still outdated after three elections or two minutes of refusals, so no more switchovers are \
             asked for. See the events and the agents' logs for why the standby did not take over. Any edit of the spec tries again.",
        )),
    }
}

fn pull_images(view: &View, rollout: &Rollout, plan: &mut Plan) {
    let snapshot = view.snapshot;
    for (key, job) in snapshot.all_own(Kind::Job) {
        if job.label(TASK_LABEL) == Some(task::PULL) && rollout.pulls.iter().all(|wanted| wanted.key != *key) {
            plan.push(Step::delete(snapshot, key.clone()));
        }
    }
    if !matches!(rollout.next, Next::Wait(Wait::Pull(..))) {
        return;
    }
    for PullJob { key, template } in rollout.pulls.iter().filter(|job| snapshot.get(&job.key).is_none()) {
        let spec = JobSpec { backoff_limit: Some(0), template: template.clone(), ..JobSpec::default() };
        let job = Object::owned(snapshot, key.clone(), batch::Job { spec: Some(spec), ..batch::Job::default() });
        plan.extras.insert(key.clone(), Extra::Pull);
        plan.push([Step::create(job.with_labels(pull_labels(view.name())))]);
    }
}

fn pull_failure(instance: &Instance, pod: &Pod) -> Option<String> {
    Some(match Obstacle::of_pull(pod)? {
        Obstacle::Refused { message, .. } => format!("{} cannot pull an image: {message}", instance.name),
        other => format!("{} {}", instance.name, words::obstacle(instance, &other)),
    })
}

fn describe(view: &View, rollout: &Rollout) -> Option<String> {
    Some(match &rollout.next {
        Next::Done | Next::GiveUpSwitching | Next::Upgrade(_) => return None,
        Next::Wait(wait) => describe_wait(view, wait, &rollout.outdated)?,
        Next::Renew(all) => {
            all.iter().map(|(instance, need)| renewal(view, instance, *need)).collect::<Vec<_>>().join(" ")
        }
        Next::UpdateAgent(instance) => agent_update(view, instance),
        Next::Move(old, misfit) => format!("{} {}, and is replaced.", old.name, why(view, *misfit)),
        Next::SwitchOver(candidate) => format!("{} takes over as the primary.", candidate.name),
    })
}

fn describe_wait(view: &View, wait: &Wait, outdated: &[&Instance]) -> Option<String> {
    Some(match wait {
        Wait::ExtraInstance => return None,
        Wait::Instance(_) | Wait::Primary if !view.instances.extra.is_empty() => return None,
        Wait::Instance(instance) => format!("The change goes on once {} works with it.", instance.name),
        Wait::Primary => "The change goes on once the primary has its clients and its copies.".to_owned(),
        Wait::Proxy(instance) => format!("The switchover follows once the Services have taken in {}.", instance.name),
        Wait::Tuning(instance) => format!("{} has yet to load the parameters and hba rules.", instance.name),
        Wait::Pull(instance, Pull::UnderWay) => format!(
            "The node of {} pulls the new images first: see `kubectl describe pods -l {TASK_LABEL}={}`.",
            instance.name,
            task::PULL
        ),
        Wait::Pull(instance, Pull::Failing(pod)) => format!("{}.", pull_failure(instance, pod)?),
        Wait::Window(opening) => {
            let what = match (outdated, &view.images.upgrade) {
                ([], None) => "The switchover".to_owned(),
                ([], Some(upgrade)) => format!("The upgrade to PostgreSQL {}", upgrade.to),
                _ => format!("The restart of {}", in_words(outdated.iter().map(|instance| &instance.name))),
            };
            format!("{what} waits for spec.maintenanceWindow, which opens at {opening:.0}.")
        }
        Wait::AgentPermit => format!(
            "The agents wait for a permit, because {} are being updated: see `kubectl get pods -A -l {AGENT_PERMIT_LABEL}`.",
            Permit::COUNT
        ),
    })
}

fn renewal(view: &View, instance: &Instance, need: Need) -> String {
    let name = &instance.name;
    match need {
        Need::Pod if view.images.upgrade.is_some() => {
            format!("{name} gets a new pod, with both versions of PostgreSQL.")
        }
        Need::Pod => {
            format!("{name} gets a new pod, because {} was made for an earlier spec or identity.", names::pod(name))
        }
        Need::Image => format!("{name} restarts with the image {}.", view.settings.image),
        Need::Restart => format!("{name} restarts for {}.", in_words(instance.pending_restart())),
    }
}

fn agent_update(view: &View, instance: &Instance) -> String {
    format!("The agent of {} is updated to {}.", instance.name, view.images.agent)
}

fn why(view: &View, misfit: Misfit) -> String {
    let (wanted, class) =
        (quantity(view.settings.volume_bytes), view.settings.class_name.as_deref().unwrap_or_default());
    match misfit {
        Misfit::Class => format!("has a volume of another class than {class}"),
        Misfit::TooLarge => format!("has a volume larger than {wanted}"),
        Misfit::TooSmall => format!("has a volume that its class cannot expand to {wanted}"),
        Misfit::Wal => "does not keep its WAL as spec.storage.wal asks".to_owned(),
        Misfit::Drained => "is on a cordoned node, and commits cannot do without it".to_owned(),
        Misfit::Crowded => "shares its node or zone while another is free".to_owned(),
    }
}

/// A restart is the agent's work, once its configuration names it. A pod waits for its StatefulSet, which is updated first.
fn renew(view: &View, workload: &Workload, need: Need) -> Option<Step> {
    let (instance, image) = (workload.instance, &view.settings.image);
    // Its pod is all that keeps the data.
    if instance.pvc_is_deleted() {
        return None;
    }
    let revision = current_revision(view, workload)?;
    let (step, reason) = match need {
        Need::Pod => (Step::delete(view.snapshot, instance.pod_key())?, "ReplacingPod"),
        Need::Image => {
            let marks = swap_marks(view, instance, container::POSTGRES)
                .labelled(REVISION_LABEL, revision)
                .annotated(IMAGE_ANNOTATION, image);
            let containers = [parts::container(container::POSTGRES, image, None)];
            (patch::swap_images(instance.pod.as_ref()?, marks, "containers", &containers), "ChangingImage")
        }
        Need::Restart => return None,
    };
    Some(step.announced(Event::normal(reason, renewal(view, instance, need))))
}

/// `install` changes too, since it runs again when its node does, and the old image may be gone by then.
fn update_agent(view: &View, workload: &Workload) -> Option<Step> {
    let (instance, image) = (workload.instance, &view.images.agent);
    let mut marks = swap_marks(view, instance, container::AGENT)
        .labelled(AGENT_PERMIT_LABEL, "true")
        .annotated(AGENT_IMAGE_ANNOTATION, image);
    if workload.has_current_pod {
        marks = marks.labelled(REVISION_LABEL, current_revision(view, workload)?);
    }
    let containers = [container::INSTALL, container::AGENT].map(|name| parts::container(name, image, None));
    let step = patch::swap_images(instance.pod.as_ref()?, marks, "initContainers", &containers);
    Some(step.announced(Event::normal("UpdatingAgent", agent_update(view, instance))))
}

/// They tell later whether the kubelet has restarted the container.
fn swap_marks(view: &View, instance: &Instance, container: &str) -> Object {
    let running = instance.containers().find(|status| status.name == container);
    Object::edit(instance.pod_key())
        .annotated(REPLACED_ANNOTATION, running.and_then(|status| status.container_id.as_ref()))
        .annotated(REPLACED_AT_ANNOTATION, format!("{:.0}", view.snapshot.now))
}

fn switch_over(view: &View, candidate: &Instance) -> Option<Step> {
    let request = howdah_quorum::Request { instance: candidate.name.as_str().into(), epoch: view.leadership.epoch()? };
    let map = Object::edit(view.snapshot.record_key()).annotated(Verb::Switchover.annotation(), request.to_string());
    let note = format!("{} takes over, since the primary is outdated.", candidate.name);
    patch::ensure_with(view.snapshot, &map, Event::normal("SwitchingOver", note))
}
