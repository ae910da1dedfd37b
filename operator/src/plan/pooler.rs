//! Keeps the pooler's Deployment, and replaces its pods without ending a connection.
//!
//! Kubernetes stops the old pods once the new ones count as available. So during a rollout none does, and the old
//! ReplicaSet goes on looking after its pods. Once the new ones are ready, the old are retired: they are taken from
//! their ReplicaSet and leave the Service, and are deleted when their last client has left.

use jiff::{SignedDuration, Timestamp};
use serde_json::{Value, json};

use super::{Event, Plan, Step, Write, drift};
use crate::kind::{Key, Kind};
use crate::objects::pod::{AGENT_IMAGE_ANNOTATION, SPEC_ANNOTATION};
use crate::objects::pooler::{self, BUILD_ANNOTATION, REPLICA_SET_LABEL, RETIRED_ANNOTATION};
use crate::objects::{COMPONENT_LABEL, Object};
use crate::view::View;

/// An old pod may have a fault that the new ones mend.
const LONGEST_RETIREMENT: SignedDuration = SignedDuration::from_hours(24);
/// As `minReadySeconds`, which must be less than `progressDeadlineSeconds`.
const NEVER: i32 = i32::MAX - 1;

struct Pod<'a> {
    key: &'a Key,
    build: &'a Value,
    retired_at: Option<Timestamp>,
    is_ready: bool,
}

fn pods<'a>(view: &View<'a>) -> Vec<Pod<'a>> {
    let snapshot = view.snapshot;
    let read = |(key, pod): (&'a Key, &'a Value)| {
        let annotations = &pod["metadata"]["annotations"];
        let retired_at = annotations[RETIRED_ANNOTATION].as_str().and_then(|at| at.parse().ok());
        let mut conditions = pod["status"]["conditions"].as_array().into_iter().flatten();
        let is_ready = conditions.any(|it| it["type"] == "Ready" && it["status"] == "True");
        let stays = pooler::is_its_pod(pod) && pod["metadata"]["deletionTimestamp"].is_null();
        stays.then_some(Pod { key, build: &annotations[BUILD_ANNOTATION], retired_at, is_ready })
    };
    snapshot.all_own(Kind::Pod).filter_map(read).collect()
}

/// `wanted` is None while the spec has no pooler.
pub fn plan(view: &View, wanted: Option<Object>, plan: &mut Plan) {
    let (snapshot, pods) = (view.snapshot, pods(view));
    let has_ended = |pod: &&Pod| {
        let is_over = |at| snapshot.now.duration_since(at) > LONGEST_RETIREMENT;
        pod.retired_at.is_some_and(|at| !pod.is_ready || wanted.is_none() || view.hibernates() || is_over(at))
    };
    pods.iter().filter(has_ended).for_each(|pod| plan.push(Step::delete(snapshot, pod.key.clone())));
    let Some(mut wanted) = wanted else { return };

    let live = snapshot.own(&wanted.key);
    let is_outdated = live.is_some_and(|live| is_outdated(view, live, &wanted.json));
    let is_rolling = live.is_some_and(|live| live["spec"]["minReadySeconds"] == NEVER);
    if is_outdated || is_rolling || !live.is_some_and(|live| is_ready(live, &wanted.json)) {
        let name = &wanted.key.name;
        plan.unmet.push(format!("The pooler's pods are not all ready: see `kubectl describe deployment {name}`."));
    }
    let Some(live) = live else { return plan.push(drift::ensure(snapshot, &wanted)) };

    let (template, replicas) = (wanted.json["spec"]["template"].take(), wanted.json["spec"]["replicas"].take());
    let wanted_count = replicas.as_u64().unwrap_or(0) as usize;
    let build = &live["metadata"]["annotations"][BUILD_ANNOTATION];
    let serving = pods.iter().filter(|pod| pod.is_ready && pod.retired_at.is_none() && !view.hibernates());
    let (new, old): (Vec<_>, Vec<_>) = serving.partition(|pod| !is_outdated && pod.build == build);
    let awaits_new = new.len() < old.len().min(wanted_count);
    let retired = json!({
        "labels": {REPLICA_SET_LABEL: null, COMPONENT_LABEL: pooler::RETIRED},
        "annotations": {RETIRED_ANNOTATION: snapshot.now},
        "ownerReferences": wanted.json["metadata"]["ownerReferences"],
    });
    let retirements = old.iter().filter(|_| !awaits_new).filter_map(|pod| retire(view, pod, &retired));

    wanted.json["spec"] = json!({
        "replicas": replicas,
        "strategy": wanted.json["spec"]["strategy"],
        "minReadySeconds": awaits_new.then_some(NEVER),
    });
    if awaits_new {
        wanted.json["spec"]["progressDeadlineSeconds"] = i32::MAX.into();
    }
    if !is_outdated {
        wanted = wanted.annotated(BUILD_ANNOTATION, build.clone());
    }
    let mut step = drift::ensure(snapshot, &wanted);
    if let Some(Step { write: Write::Patch(patch), .. }) = step.as_mut().filter(|_| is_outdated) {
        patch["spec"]["template"] = drift::exactly(&template, &live["spec"]["template"]);
    }
    plan.push(retirements.chain(step));
}

fn retire(view: &View, pod: &Pod, metadata: &Value) -> Option<Step> {
    let note = format!("{} takes no new clients, and ends with its last or in a day.", pod.key);
    let step = drift::ensure(view.snapshot, &Object { key: pod.key.clone(), json: json!({"metadata": metadata}) })?;
    Some(step.announced(Event::normal("Retired", note)))
}

/// A new build of Howdah comes after the agents', so the fleet's turns pace it too.
fn is_outdated(view: &View, live: &Value, wanted: &Value) -> bool {
    let differs = |name| live["metadata"]["annotations"][name] != wanted["metadata"]["annotations"][name];
    let mut instances = view.everyone().filter_map(|instance| view.snapshot.own(&instance.pod_key()));
    let has_new_agent = |pod: &Value| pod["metadata"]["annotations"][AGENT_IMAGE_ANNOTATION] == *view.agent_image();
    differs(SPEC_ANNOTATION) || differs(BUILD_ANNOTATION) && instances.all(has_new_agent)
}

fn is_ready(live: &Value, wanted: &Value) -> bool {
    let has = |field: &str| live["status"][field].as_i64().unwrap_or(0) == wanted["spec"]["replicas"];
    live["status"]["observedGeneration"] == live["metadata"]["generation"]
        && ["replicas", "updatedReplicas", "readyReplicas"].into_iter().all(has)
}
