//! The Services.

use howdah_contract::pod::{EPOCH_ANNOTATION, POSTGRES_PORT, SLICES_ANNOTATION};
use howdah_crds::names::{self, NO_INSTANCE, ROLE_LABEL};
use howdah_crds::network_spec::{self, Route};
use howdah_crds::status::ConditionType;
use howdah_quorum::Epoch;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Service, ServicePort, ServiceSpec};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::object::Object;
use super::patch;
use super::plan::{Event, Plan, Step};
use crate::model::instance::Instance;
use crate::model::kind::Kind;
use crate::model::labels::{self, Labels, container};
use crate::model::reason::Reason;
use crate::model::routing;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

const NUDGE_ANNOTATION: &str = "howdah.dev/nudged";
const PATIENCE: SignedDuration = SignedDuration::from_secs(4);

/// All but the one for writers.
pub fn others(view: &View) -> Vec<Object> {
    let name = view.name();
    let mut standbys = labels::select_instances(name);
    standbys.insert(ROLE_LABEL.to_owned(), "standby".to_owned());
    let headless =
        ServiceSpec { cluster_ip: Some("None".to_owned()), ..selecting(Some(labels::select_instances(name)), true) };
    let ready = |route, selector| routed(view, route, selecting(Some(selector), false));
    let mut all = vec![
        service(view, names::pods_service(name), &network_spec::Service::default(), headless),
        ready(Route::ReadOnly, standbys),
        ready(Route::Read, labels::select_instances(name)),
    ];
    all.extend(view.settings.pooler.iter().map(|_| ready(Route::Pooler, labels::select_poolers(name))));
    all
}

/// Repairs `NAME-rw`, which the primary's agent normally moves.
///
/// The Service in the snapshot was read before the record, and the patch is conditional on that read. So it cannot
/// undo a move by a primary that the record did not yet name.
pub fn route(view: &View, plan: &mut Plan) {
    let (instance, epoch) = match view.instances.primary().zip(view.leadership.epoch()) {
        Some((primary, epoch)) => (primary.name.as_str(), epoch),
        None => (NO_INSTANCE, Epoch(0)),
    };
    // An agent's restart makes the pod unready, and must cut no client off.
    let slices = Some(Vec::from_iter(view.snapshot.slices.iter().cloned()).join(",")).filter(|names| !names.is_empty());
    let read_write =
        |selector| routed(view, Route::ReadWrite, selecting(selector, true)).annotated(SLICES_ANNOTATION, &slices);
    let service = match view.instances.primary_admits_clients() || routing::selected(view).is_none() {
        true => read_write(Some(labels::select_instance(view.name(), instance)))
            .annotated(EPOCH_ANNOTATION, epoch.to_string()),
        false => read_write(None),
    };
    plan.push(patch::ensure(view.snapshot, &service).or_else(|| nudge_read_write(view, service)));
    // The same befalls the other Services. Two new pods then cannot find each other, and readers are sent to old ones.
    let started =
        routing::unnamed(view).filter(|instance| instance.runs(container::AGENT)).map(Instance::agent_started_at);
    if let Some(waited) = started.map(|time| view.snapshot.since(time)).min() {
        plan.push_each(others(view).into_iter().filter_map(|service| nudge(view.snapshot, service, waited)));
    }
}

/// After a restart of the API server, Kubernetes can put off a Service's endpoints for up to 1000 s. Any edit of the
/// Service ends that wait, should the primary's agent have failed to write them. In an ordinary failover an edit would only cost a round of kube-proxy, so this holds back.
fn nudge_read_write(view: &View, service: Object) -> Option<Step> {
    let (snapshot, status) = (view.snapshot, &view.snapshot.status);
    if Reason::of(status, ConditionType::Ready) != Some(Reason::Routing) || routing::has_primarys_endpoint(view) {
        return None;
    }
    nudge(snapshot, service, snapshot.since(Some(&status.condition(ConditionType::Ready)?.last_transition_time)))
}

/// Ever less often.
fn nudge(snapshot: &Snapshot, service: Object, waited: SignedDuration) -> Option<Step> {
    let last = snapshot.own(&service.key)?.annotation(NUDGE_ANNOTATION);
    let is_recent = |last: Timestamp| snapshot.now.duration_since(last).abs() < PATIENCE.max(waited / 4);
    if waited < PATIENCE || last.and_then(|last| last.parse().ok()).is_some_and(is_recent) {
        return None;
    }
    let note = format!("Kubernetes has not updated the endpoints of {}, and is reminded.", service.key);
    let nudged = service.annotated(NUDGE_ANNOTATION, format!("{:.0}", snapshot.now));
    patch::ensure_with(snapshot, &nudged, Event::warning("StaleEndpoints", note))
}

fn selecting(selector: Option<Labels>, includes_unready: bool) -> ServiceSpec {
    ServiceSpec { selector, publish_not_ready_addresses: Some(includes_unready), ..ServiceSpec::default() }
}

fn routed(view: &View, route: Route, spec: ServiceSpec) -> Object {
    service(view, view.service(route), view.settings.services.of(route), spec)
}

fn service(view: &View, name: String, given: &network_spec::Service, spec: ServiceSpec) -> Object {
    let port = ServicePort {
        name: Some("postgres".to_owned()),
        protocol: Some("TCP".to_owned()),
        port: POSTGRES_PORT.into(),
        target_port: Some(IntOrString::Int(POSTGRES_PORT.into())),
        ..ServicePort::default()
    };
    let service = Service { spec: Some(ServiceSpec { ports: Some(vec![port]), ..spec }), ..Service::default() };
    let ranges = &given.load_balancer_source_ranges;
    Object::owned(view.snapshot, Kind::Service.named(name), service)
        .with(&["spec", "type"], given.kind.unwrap_or_default())
        .with(&["spec", "loadBalancerSourceRanges"], (!ranges.is_empty()).then_some(ranges))
        .with_given(view.snapshot, &given.annotations)
}
