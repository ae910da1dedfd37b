//! Repairs `NAME-rw`, which the primary's agent normally moves.
//!
//! The Service in the snapshot was read before the record, and the patch is conditional on that read. So it cannot
//! undo a move by a primary that the record did not yet name.

use std::collections::BTreeSet;

use howdah_contract::pod::EPOCH_ANNOTATION;
use howdah_crds::names::{INSTANCE_LABEL, NO_INSTANCE};
use howdah_crds::status::ConditionType;
use howdah_quorum::Epoch;
use jiff::{SignedDuration, Timestamp};

use super::{Event, Step, drift};
use crate::objects::{Object, one_instance, pod, services};
use crate::snapshot::Instance;
use crate::view::View;

/// The reason of `Ready` while `NAME-rw` does not lead to a primary that serves.
pub const ROUTING: &str = "Routing";
const NUDGE_ANNOTATION: &str = "howdah.dev/nudged";
const PATIENCE: SignedDuration = SignedDuration::from_secs(4);

pub fn step(view: &View) -> Option<Step> {
    let mut service = services::read_write(view);
    let (instance, epoch) = match (view.primary(), &view.record) {
        (Some(primary), Some(record)) => (primary.name.as_str(), record.epoch),
        _ => (NO_INSTANCE, Epoch(0)),
    };
    if view.primary_admits_clients() || selected(view).is_none() {
        service.json["spec"]["selector"] = one_instance(view.name(), instance);
        service = service.annotated(EPOCH_ANNOTATION, epoch.to_string());
    }
    drift::ensure(view.snapshot, &service).or_else(|| nudge(view, service))
}

/// After a restart of the API server, Kubernetes can put off a Service's endpoints for up to 1000 s. Any edit of the
/// Service ends that wait. In an ordinary failover an edit would only cost a turn of kube-proxy, so this holds back.
fn nudge(view: &View, service: Object) -> Option<Step> {
    let ready = view.snapshot.status.condition(ConditionType::Ready).filter(|ready| ready.reason == ROUTING)?;
    remind(view, service, view.snapshot.since(Some(&ready.last_transition_time))).filter(|_| !is_followed(view))
}

/// The same befalls the other Services. Two new pods then cannot find each other, and readers are sent to old ones.
pub fn nudge_others(view: &View) -> Vec<Step> {
    let is_unnamed = |it: &&Instance| it.answer.is_some() && !is_among(it, &view.snapshot.named_addresses);
    let ages = view.everyone().filter(is_unnamed).filter_map(|it| {
        let agent = it.containers().find(|status| status.name == pod::AGENT)?;
        Some(view.snapshot.since(agent.state.as_ref()?.running.as_ref()?.started_at.as_ref()))
    });
    let Some(waited) = ages.min() else { return Vec::new() };
    services::all(view).into_iter().filter_map(|service| remind(view, service, waited)).collect()
}

/// False only if `NAME-pods` is known to lack a pod that runs.
pub fn all_are_named(view: &View) -> bool {
    view.everyone().all(|it| it.answer.is_none() || is_among(it, &view.snapshot.named_addresses))
}

/// Ever less often.
fn remind(view: &View, service: Object, waited: SignedDuration) -> Option<Step> {
    let snapshot = view.snapshot;
    let last = snapshot.own(&service.key)?["metadata"]["annotations"][NUDGE_ANNOTATION].as_str();
    let is_recent = |last: Timestamp| snapshot.now.duration_since(last).abs() < PATIENCE.max(waited / 4);
    if waited < PATIENCE || last.and_then(|last| last.parse().ok()).is_some_and(is_recent) {
        return None;
    }
    let note = format!("Kubernetes has not updated the endpoints of {}, and is reminded.", service.key);
    let step = drift::ensure(snapshot, &service.annotated(NUDGE_ANNOTATION, format!("{:.0}", snapshot.now)))?;
    Some(step.announced(Event::warning("StaleEndpoints", note)))
}

/// False only if the endpoints of `NAME-rw` are known, and lack the primary's pod.
pub fn is_followed(view: &View) -> bool {
    view.primary().is_none_or(|primary| is_among(primary, &view.snapshot.endpoints))
}

/// True also where either is not known.
fn is_among(instance: &Instance, endpoints: &Option<BTreeSet<String>>) -> bool {
    let status = instance.pod.as_ref().and_then(|pod| pod.status.as_ref());
    let (Some(ips), Some(endpoints)) = (status.and_then(|it| it.pod_ips.as_ref()), endpoints) else {
        return true;
    };
    ips.iter().any(|it| endpoints.contains(&it.ip))
}

/// The instance that `NAME-rw` names, unless it is missing or its selector is mangled.
pub fn selected<'a>(view: &View<'a>) -> Option<&'a str> {
    let selector = &view.snapshot.own(&view.read_write_key())?["spec"]["selector"];
    let name = selector[INSTANCE_LABEL].as_str()?;
    let known = name == NO_INSTANCE || view.everyone().any(|instance| instance.name == name);
    (known && *selector == one_instance(view.name(), name)).then_some(name)
}
