//! Where the Services lead.

use std::collections::BTreeSet;

use howdah_contract::network;
use howdah_contract::pod::POSTGRES_PORT;
use howdah_crds::names::{INSTANCE_LABEL, NO_INSTANCE};
use howdah_crds::network_spec::{Route, ServiceType};
use k8s_openapi::api::core::v1::{ServiceSpec, ServiceStatus};

use super::instance::Instance;
use super::kind::{Key, Kind};
use super::labels;
use super::view::View;

pub fn read_write_key(view: &View) -> Key {
    Kind::Service.named(view.service(Route::ReadWrite))
}

/// The instance that `NAME-rw` names, unless it is missing or its selector is mangled.
pub fn selected(view: &View) -> Option<String> {
    let selector = view.snapshot.own(&read_write_key(view))?.selector()?;
    let name = selector.get(INSTANCE_LABEL)?;
    let is_known = name == NO_INSTANCE || view.instances.all().any(|instance| instance.name == *name);
    (is_known && selector == labels::select_instance(view.name(), name)).then(|| name.clone())
}

pub fn selects_primary(view: &View) -> bool {
    view.instances.primary().is_some_and(|primary| selected(view).as_ref() == Some(&primary.name))
}

/// False only if the endpoints of `NAME-rw` are known, and lack the primary's pod.
pub fn has_primarys_endpoint(view: &View) -> bool {
    view.instances.primary().is_none_or(|primary| is_among(primary, &view.snapshot.endpoints))
}

pub fn leads_to_primary(view: &View) -> bool {
    selects_primary(view) && has_primarys_endpoint(view)
}

/// The instances that run, and that `NAME-pods` is known to lack.
pub fn unnamed<'v>(view: &'v View) -> impl Iterator<Item = &'v Instance<'v>> {
    view.instances
        .all()
        .filter(|instance| instance.answer.is_some() && !is_among(instance, &view.snapshot.named_addresses))
}

/// True also where either is not known.
fn is_among(instance: &Instance, endpoints: &Option<BTreeSet<String>>) -> bool {
    let addresses = instance.pod.as_ref().and_then(|pod| pod.status.as_ref()?.pod_ips.as_ref());
    let (Some(addresses), Some(endpoints)) = (addresses, endpoints) else { return true };
    addresses.iter().any(|address| endpoints.contains(&address.ip))
}

/// The host and port by which clients outside Kubernetes reach a Service, once they are known.
pub fn external(view: &View, route: Route) -> Option<(String, u16)> {
    let given = view.settings.services.of(route);
    let live = view.snapshot.own(&Kind::Service.named(view.service(route)));
    let assigned = || {
        let status: ServiceStatus =
            live.filter(|_| given.kind == Some(ServiceType::LoadBalancer))?.parse_part("status");
        let ingress = status.load_balancer?.ingress?.into_iter().next()?;
        network::host(&ingress.hostname.or(ingress.ip)?)
    };
    let port = match given.kind {
        Some(ServiceType::NodePort) => {
            live?.parse_part::<ServiceSpec>("spec").ports?.first()?.node_port?.try_into().ok()?
        }
        _ => POSTGRES_PORT,
    };
    Some((given.external_host.as_deref().and_then(network::external_host).or_else(assigned)?, port))
}
