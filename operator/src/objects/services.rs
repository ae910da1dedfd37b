//! The Services.

use howdah_contract::pod::POSTGRES_PORT;
use howdah_crds::names::{self, ROLE_LABEL};
use howdah_crds::network_spec::{Route, Service};
use howdah_crds::status::Role;
use serde_json::{Value, json};

use super::{Object, all_instances, pooler};
use crate::kind::Kind;
use crate::view::View;

/// All but the one for writers, which agents write too.
pub fn all(view: &View) -> Vec<Object> {
    let name = view.name();
    let mut standbys = all_instances(name);
    standbys[ROLE_LABEL] = json!(Role::Standby);
    let headless = json!({"selector": all_instances(name), "clusterIP": "None", "publishNotReadyAddresses": true});
    let ready = |route, selector| routed(view, route, json!({"selector": selector, "publishNotReadyAddresses": false}));
    let mut all = vec![
        service(view, names::pods_service(name), &Service::default(), headless),
        ready(Route::ReadOnly, standbys),
        ready(Route::Read, all_instances(name)),
    ];
    all.extend(view.settings.pooler.iter().map(|_| ready(Route::Pooler, pooler::selector(name))));
    all
}

/// Without its selector and epoch. An agent's restart makes the pod unready, and must cut no client off.
pub fn read_write(view: &View) -> Object {
    routed(view, Route::ReadWrite, json!({"publishNotReadyAddresses": true}))
}

fn routed(view: &View, route: Route, spec: Value) -> Object {
    service(view, view.service(route), view.settings.services.of(route), spec)
}

fn service(view: &View, name: String, given: &Service, mut spec: Value) -> Object {
    spec["type"] = json!(given.kind.unwrap_or_default());
    spec["loadBalancerSourceRanges"] = json!(Some(&given.load_balancer_source_ranges).filter(|it| !it.is_empty()));
    spec["ports"] =
        json!([{"name": "postgres", "protocol": "TCP", "port": POSTGRES_PORT, "targetPort": POSTGRES_PORT}]);
    let service = Object::owned(view.snapshot, Kind::Service.named(name), json!({"spec": spec}));
    service.with_given(view.snapshot, &given.annotations)
}
