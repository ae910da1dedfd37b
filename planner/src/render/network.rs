//! The NetworkPolicy, the pooler, and the Services that the spec no longer names.

use howdah_contract::operator;
use howdah_contract::pod::{AGENT_PORT, METRICS_PORT, POSTGRES_PORT, PROBE_PORT};
use howdah_crds::names::CLUSTER_LABEL;
use k8s_openapi::api::networking::v1::{
    NetworkPolicy, NetworkPolicyIngressRule, NetworkPolicyPeer, NetworkPolicyPort, NetworkPolicySpec,
};
use k8s_openapi::apimachinery::pkg::util::intstr::IntOrString;

use super::object::Object;
use super::plan::{Event, Plan, Step};
use super::{patch, pooler, services};
use crate::decide::lookups;
use crate::decide::stall::StallReason;
use crate::model::kind::{Key, Kind};
use crate::model::labels::{self, COMPONENT_LABEL, MANAGER_LABEL, component};
use crate::model::routing;
use crate::model::stored::Stored;
use crate::model::view::View;
use crate::template::parts::texts;

pub fn render(view: &View, hibernates: bool, plan: &mut Plan) {
    let (snapshot, optional) = (view.snapshot, lookups::for_network(view));
    let mut wanted: Vec<Key> = services::others(view).into_iter().map(|service| service.key).collect();
    wanted.extend(optional.iter().cloned().chain([routing::read_write_key(view)]));
    let own =
        [Kind::Service, Kind::Deployment, Kind::NetworkPolicy].into_iter().flat_map(|kind| snapshot.all_own(kind));
    // People give the cluster's label to Services of their own too.
    let is_made_here =
        |object: &Stored| object.has_owner(&snapshot.uid) && object.annotation(CLUSTER_LABEL) == Some(view.name());
    for (key, _) in own.filter(|(key, object)| !wanted.contains(key) && is_made_here(object)) {
        let event = Event::normal("Deleted", format!("Deleted {key}, which the spec no longer has."));
        plan.push(Step::delete(snapshot, key.clone()).map(|step| step.announced(event)));
    }
    for key in optional.into_iter().filter(|key| snapshot.is_foreign(key)) {
        let message = format!("Howdah needs the name of {key}, which it did not make. Delete what is in the way.");
        plan.fall_short(StallReason::NameTaken.because(message));
    }
    let policy = policy(view).filter(|policy| !snapshot.is_foreign(&policy.key));
    plan.push(policy.and_then(|policy| patch::ensure_spec(snapshot, policy, None)));
    pooler::render(view, hibernates, plan);
}

/// Who may connect to a cluster's pods. It leaves their own connections alone, and the kubelet's probes need no rule,
/// since a pod can always be reached from its node.
fn policy(view: &View) -> Option<Object> {
    let given = view.settings.network_policy.as_ref()?;
    let selector = |pairs: &[(&str, &str)]| labels::selector(labels::from_pairs(pairs.iter().copied()));
    let pods = |pairs: &[(&str, &str)]| NetworkPolicyPeer {
        pod_selector: Some(selector(pairs)),
        ..NetworkPolicyPeer::default()
    };
    let own = pods(&[(CLUSTER_LABEL, view.name())]);
    // Another cluster in the namespace may be a clone in the making.
    let clones = pods(&[(MANAGER_LABEL, "howdah"), (COMPONENT_LABEL, component::DATABASE)]);
    let namespace = view.environment.namespace.as_ref().map(|name| selector(&[("kubernetes.io/metadata.name", name)]));
    let operator =
        NetworkPolicyPeer { namespace_selector: Some(namespace.unwrap_or_default()), ..pods(&operator::POD_LABELS) };
    let rule = |port: u16, from: Vec<NetworkPolicyPeer>| {
        let port = NetworkPolicyPort {
            protocol: Some("TCP".to_owned()),
            port: Some(IntOrString::Int(port.into())),
            end_port: None,
        };
        NetworkPolicyIngressRule { ports: Some(vec![port]), from: (!from.is_empty()).then_some(from) }
    };
    let clients: Vec<_> = [own.clone(), clones].into_iter().chain(given.clients.clone()).collect();
    let spec = NetworkPolicySpec {
        pod_selector: Some(selector(&[(CLUSTER_LABEL, view.name())])),
        policy_types: texts(["Ingress"]),
        ingress: Some(vec![
            rule(POSTGRES_PORT, clients.clone()),
            rule(AGENT_PORT, vec![own, operator]),
            rule(METRICS_PORT, given.scrapers.clone()),
            // A load balancer that may be a client may ask which instance leads.
            rule(PROBE_PORT, clients),
        ]),
        egress: None,
    };
    let policy = NetworkPolicy { spec: Some(spec), ..NetworkPolicy::default() };
    Some(Object::owned(view.snapshot, Kind::NetworkPolicy.named(view.name()), policy))
}
