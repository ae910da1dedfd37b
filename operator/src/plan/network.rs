//! The pooler, the NetworkPolicy, and the Services that the spec no longer names.

use howdah_crds::names;
use howdah_crds::network_spec::Route;
use serde_json::json;

use super::{Event, Plan, StallReason, Step, Write, drift};
use crate::kind::{Key, Kind};
use crate::objects::pod::SPEC_ANNOTATION;
use crate::objects::{Object, policy, pooler, services};
use crate::view::View;

fn pooler_key(view: &View) -> Key {
    Kind::Deployment.named(names::pooler(view.name()))
}

/// The objects that only some specs have.
pub fn lookups(view: &View) -> Vec<Key> {
    let pooler =
        view.settings.pooler.iter().flat_map(|_| [pooler_key(view), Kind::Service.named(view.service(Route::Pooler))]);
    pooler.chain(view.settings.network_policy.iter().map(|_| Kind::NetworkPolicy.named(view.name()))).collect()
}

pub fn plan(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let mut wanted: Vec<Key> = services::all(view).into_iter().map(|service| service.key).collect();
    wanted.extend(lookups(view).into_iter().chain([view.read_write_key()]));
    let own =
        [Kind::Service, Kind::Deployment, Kind::NetworkPolicy].into_iter().flat_map(|kind| snapshot.all_own(kind));
    // People give the cluster's label to Services of their own too.
    for (key, _) in own.filter(|(key, object)| !wanted.contains(key) && is_made_here(view, object)) {
        let event = Event::normal("Deleted", format!("Deleted {key}, which the spec no longer has."));
        plan.push(Step::delete(snapshot, key.clone()).map(|step| step.announced(event)));
    }
    for key in lookups(view).into_iter().filter(|key| snapshot.is_foreign(key)) {
        let message = format!("Howdah needs the name of {key}, which it did not make. Delete what is in the way.");
        plan.fall_short(StallReason::NameTaken.because(message));
    }
    let is_free = |object: &Object| !snapshot.is_foreign(&object.key);
    plan.push(policy::policy(view).filter(is_free).and_then(|policy| drift::ensure_spec(snapshot, policy)));
    let deployment = view.settings.pooler.as_ref().and_then(|settings| pooler::deployment(view, settings).ok());
    if let Some(deployment) = deployment.filter(is_free) {
        plan.unmet.extend(pooler_lack(view, &deployment));
        plan.push(deploy(view, deployment));
    }
}

fn is_made_here(view: &View, object: &serde_json::Value) -> bool {
    view.snapshot.is_controller_of(object) && object["metadata"]["annotations"][names::CLUSTER_LABEL] == view.name()
}

/// The template is written only when the spec has changed, since that replaces the pods.
fn deploy(view: &View, mut wanted: Object) -> Option<Step> {
    let Some(live) = view.snapshot.own(&wanted.key) else { return drift::ensure(view.snapshot, &wanted) };
    let digest = |object: &serde_json::Value| object["metadata"]["annotations"][SPEC_ANNOTATION].clone();
    let (is_current, template) = (digest(live) == digest(&wanted.json), wanted.json["spec"]["template"].take());
    wanted.json["spec"] = json!({"replicas": wanted.json["spec"]["replicas"]});
    let mut step = drift::ensure(view.snapshot, &wanted)?;
    if let Write::Patch(patch) = &mut step.write
        && !is_current
    {
        patch["spec"]["template"] = drift::exactly(&template, &live["spec"]["template"]);
    }
    Some(step)
}

fn pooler_lack(view: &View, wanted: &Object) -> Option<String> {
    let count = wanted.json["spec"]["replicas"].as_i64().unwrap_or(0);
    let is_met = view.snapshot.own(&wanted.key).is_some_and(|live| {
        let has = |field: &str| live["status"][field].as_i64().unwrap_or(0) == count;
        live["status"]["observedGeneration"] == live["metadata"]["generation"]
            && ["replicas", "updatedReplicas", "readyReplicas"].into_iter().all(has)
    });
    (!is_met)
        .then(|| format!("The pooler's pods are not all ready: see `kubectl describe deployment {}`.", wanted.key.name))
}
