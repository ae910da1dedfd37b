//! Keeps the pooler's Deployment, and replaces its pods without ending a connection.
//!
//! Kubernetes stops the old pods once the new ones count as available. So during a rollout none does, and the old
//! ReplicaSet goes on looking after its pods. Once the new ones are ready, the old are retired: they are taken from
//! their ReplicaSet and leave the Service, and are deleted when their last client has left.

use howdah_contract::network::PoolerSettings;
use howdah_crds::names;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::apps::v1::{
    Deployment, DeploymentSpec, DeploymentStatus, DeploymentStrategy, RollingUpdateDeployment,
};
use k8s_openapi::api::core::v1::{PodStatus, PodTemplateSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::object::Object;
use super::patch;
use super::plan::{Event, Plan, Step};
use crate::model::instance::Instance;
use crate::model::kind::{Key, Kind};
use crate::model::labels::{
    self, AGENT_IMAGE_ANNOTATION, BUILD_ANNOTATION, COMPONENT_LABEL, REPLICA_SET_LABEL, RETIRED_ANNOTATION,
    SPEC_ANNOTATION, component, is_pooler,
};
use crate::model::naming::fingerprint;
use crate::model::snapshot::Snapshot;
use crate::model::stored::Stored;
use crate::model::view::View;
use crate::template::pooler_pod;

/// An old pod may have a fault that the new ones lack.
const LONGEST_RETIREMENT: SignedDuration = SignedDuration::from_hours(24);
/// As `minReadySeconds`, which must be less than `progressDeadlineSeconds`.
const NEVER: i32 = i32::MAX - 1;

struct PoolerPod<'a> {
    key: &'a Key,
    build: Option<&'a str>,
    retired_at: Option<Timestamp>,
    is_ready: bool,
}

fn pods(snapshot: &Snapshot) -> Vec<PoolerPod<'_>> {
    let poolers =
        snapshot.all_own(Kind::Pod).filter(|(_, pod)| is_pooler(pod.label(COMPONENT_LABEL)) && !pod.is_deleted());
    let pods = poolers.map(|(key, pod)| {
        let conditions = pod.parse_part::<PodStatus>("status").conditions.unwrap_or_default();
        PoolerPod {
            key,
            build: pod.annotation(BUILD_ANNOTATION),
            retired_at: pod.annotation(RETIRED_ANNOTATION).and_then(|time| time.parse().ok()),
            is_ready: conditions.iter().any(|condition| condition.type_ == "Ready" && condition.status == "True"),
        }
    });
    pods.collect()
}

struct Wanted {
    key: Key,
    replicas: i32,
    template: PodTemplateSpec,
    /// A digest of what the spec says of the template, and one of all of it.
    spec_digest: String,
    build: String,
}

impl Wanted {
    fn new(view: &View, settings: &PoolerSettings, hibernates: bool) -> Option<Self> {
        let key = Kind::Deployment.named(names::pooler(view.name()));
        let mut template = pooler_pod::template(view, settings).ok()?;
        let build = fingerprint(&template);
        template
            .metadata
            .get_or_insert_default()
            .annotations
            .get_or_insert_default()
            .insert(BUILD_ANNOTATION.to_owned(), build.clone());
        let replicas = if hibernates { 0 } else { settings.instances };
        let spec_digest = pooler_pod::spec_fingerprint(view, settings);
        (!view.snapshot.is_foreign(&key)).then_some(Self { key, replicas, template, spec_digest, build })
    }

    /// With neither a selector nor a template.
    fn deployment(&self, view: &View, build: Option<&str>) -> Object {
        let surge = RollingUpdateDeployment {
            max_surge: Some(IntOrString::String("100%".to_owned())),
            max_unavailable: Some(IntOrString::Int(0)),
        };
        Object::owned(view.snapshot, self.key.clone(), Deployment::default())
            .with_labels(labels::of_component(view.name(), component::POOLER))
            .annotated(SPEC_ANNOTATION, &self.spec_digest)
            .annotated(BUILD_ANNOTATION, build)
            .with(&["spec", "replicas"], self.replicas)
            .with(
                &["spec", "strategy"],
                DeploymentStrategy { type_: Some("RollingUpdate".to_owned()), rolling_update: Some(surge) },
            )
    }

    /// A new build of Howdah comes after the agents', so the fleet's permits pace it too.
    fn outdates(&self, view: &View, live: Stored) -> bool {
        let mut with_pods = view.instances.all().filter(|instance| instance.pod.is_some());
        let has_new_agent =
            |instance: &Instance| instance.pod_annotation(AGENT_IMAGE_ANNOTATION) == Some(&view.images.agent);
        live.annotation(SPEC_ANNOTATION) != Some(&self.spec_digest)
            || live.annotation(BUILD_ANNOTATION) != Some(&self.build) && with_pods.all(has_new_agent)
    }

    fn is_met_by(&self, live: Stored) -> bool {
        let status: DeploymentStatus = live.parse_part("status");
        let counts = [status.replicas, status.updated_replicas, status.ready_replicas];
        let is_rolling = live.parse_part::<DeploymentSpec>("spec").min_ready_seconds == Some(NEVER);
        status.observed_generation == live.generation()
            && counts.iter().all(|count| count.unwrap_or(0) == self.replicas)
            && !is_rolling
    }
}

pub fn render(view: &View, hibernates: bool, plan: &mut Plan) {
    let (snapshot, pods) = (view.snapshot, pods(view.snapshot));
    let wanted = match view.settings.pooler.as_ref().map(|settings| Wanted::new(view, settings, hibernates)) {
        Some(None) => return,
        wanted => wanted.flatten(),
    };
    let has_ended = |pod: &&PoolerPod| {
        let is_over = |time| snapshot.now.duration_since(time) > LONGEST_RETIREMENT;
        pod.retired_at.is_some_and(|time| !pod.is_ready || wanted.is_none() || hibernates || is_over(time))
    };
    plan.push_each(pods.iter().filter(has_ended).filter_map(|pod| Step::delete(snapshot, pod.key.clone())));
    let Some(wanted) = wanted else { return };

    let live = snapshot.own(&wanted.key);
    let is_outdated = live.is_some_and(|live| wanted.outdates(view, live));
    if is_outdated || !live.is_some_and(|live| wanted.is_met_by(live)) {
        plan.unmet.push(format!(
            "The pooler's pods are not all ready: see `kubectl describe deployment {}`.",
            wanted.key.name
        ));
    }
    let Some(live) = live else {
        let deployment = wanted.deployment(view, Some(&wanted.build)).with(&["spec", "template"], &wanted.template);
        let selector = labels::selector(labels::select_poolers(view.name()));
        return plan.push(patch::ensure(snapshot, &deployment.with(&["spec", "selector"], selector)));
    };

    let build = if is_outdated { Some(&*wanted.build) } else { live.annotation(BUILD_ANNOTATION) };
    let serving = pods.iter().filter(|pod| pod.is_ready && pod.retired_at.is_none() && !hibernates);
    let (new, old): (Vec<_>, Vec<_>) = serving.partition(|pod| !is_outdated && pod.build == build);
    let awaits_new = new.len() < old.len().min(wanted.replicas.try_into().unwrap_or(0));
    let mut deployment = wanted.deployment(view, build).with(&["spec", "minReadySeconds"], awaits_new.then_some(NEVER));
    let mut steps = Vec::new();
    if awaits_new {
        deployment = deployment.with(&["spec", "progressDeadlineSeconds"], i32::MAX);
    } else {
        steps.extend(old.iter().filter_map(|pod| retire(snapshot, pod.key)));
    }
    steps.extend(match is_outdated {
        true => patch::ensure_template(snapshot, &deployment, &wanted.template),
        false => patch::ensure(snapshot, &deployment),
    });
    plan.push(steps);
}

fn retire(snapshot: &Snapshot, pod: &Key) -> Option<Step> {
    let retired = Object::edit(pod.clone())
        .labelled(REPLICA_SET_LABEL, ())
        .labelled(COMPONENT_LABEL, component::RETIRED_POOLER)
        .annotated(RETIRED_ANNOTATION, snapshot.now)
        .owned_by_cluster(snapshot);
    let note = format!("{pod} takes no new clients, and ends with its last or in a day.");
    patch::ensure_with(snapshot, &retired, Event::normal("Retired", note))
}
