//! Which pods each Service's clients must be parted from.
//!
//! Anyone who can make a Service can give it Howdah's labels. So only its cluster IPs count, which the API server gives to
//! no other, and only the EndpointSlices and the annotations of its own namespace.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use howdah_contract::pod::{EPOCH_ANNOTATION, silent_addresses};
use howdah_crds::names::{self, CLUSTER_LABEL, INSTANCE_LABEL};
use kube::ResourceExt;
use kube::api::DynamicObject;
use kube::runtime::watcher::Event;
use serde_json::Value;

use crate::sweep::Gone;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// A namespace and a name.
type Name = (String, String);

struct Service {
    cluster: String,
    addresses: Vec<IpAddr>,
    /// On the one for writers: the pod that it selects, and the cluster's silent pods.
    primary: Option<(String, BTreeSet<IpAddr>)>,
}

struct Slice {
    service: Name,
    /// The pods that take connections.
    ready: Vec<(IpAddr, String)>,
}

#[derive(Default)]
pub struct Routes {
    services: Table<Service>,
    slices: Table<Slice>,
}

impl Routes {
    /// Returns whether anything may have changed.
    pub fn note_service(&mut self, event: Event<DynamicObject>) -> bool {
        self.services.note(event, |service| {
            let (spec, notes) = (&service.data["spec"], service.annotations());
            let primary = || (names::pod(text(&spec["selector"][INSTANCE_LABEL])), silent_addresses(notes));
            Some(Service {
                cluster: service.labels().get(CLUSTER_LABEL)?.clone(),
                addresses: addresses(&spec["clusterIPs"]).collect(),
                primary: notes.contains_key(EPOCH_ANNOTATION).then(primary),
            })
        })
    }

    pub fn note_slice(&mut self, event: Event<DynamicObject>) -> bool {
        self.slices.note(event, |slice| {
            let service = (slice.namespace()?, slice.labels().get(SERVICE_LABEL)?.clone());
            let ready = items(&slice.data["endpoints"]).filter(|endpoint| endpoint["conditions"]["ready"] != false);
            let ready = ready.flat_map(|endpoint| {
                addresses(&endpoint["addresses"]).map(|ip| (ip, text(&endpoint["targetRef"]["name"]).to_owned()))
            });
            Some(Slice { service, ready: ready.collect() })
        })
    }

    /// By a Service's address. One that leads nowhere has no entry, since nothing would answer its clients.
    pub fn gone(&self) -> Vec<(IpAddr, Gone)> {
        let mut ready = BTreeMap::<&Name, Vec<&(IpAddr, String)>>::new();
        self.slices.rows.values().for_each(|slice| ready.entry(&slice.service).or_default().extend(&slice.ready));
        let services = || self.services.rows.iter();
        let silent: BTreeMap<_, _> = services()
            .filter_map(|((namespace, _), it)| Some(((namespace, &it.cluster), &it.primary.as_ref()?.1)))
            .collect();
        let gone = |name: &Name, service: &Service, front: IpAddr| {
            let pods: Vec<_> = ready.get(name)?.iter().filter(|(pod, _)| pod.is_ipv4() == front.is_ipv4()).collect();
            let (first, _) = pods.first()?;
            // Endpoints that disagree with the selector are stale, and must not cost the real primary its clients.
            if let Some((primary, _)) = &service.primary {
                return pods.iter().all(|(ip, pod)| ip == first && pod == primary).then_some(Gone::AllBut(*first));
            }
            let silent = silent.get(&(&name.0, &service.cluster))?.iter();
            let left: BTreeSet<IpAddr> = silent.filter(|ip| pods.iter().all(|(pod, _)| pod != *ip)).copied().collect();
            (!left.is_empty()).then_some(Gone::These(left))
        };
        let fronts = services().flat_map(|(name, it)| it.addresses.iter().map(move |front| (name, it, *front)));
        fronts.filter_map(|(name, service, front)| Some((front, gone(name, service, front)?))).collect()
    }
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn addresses(list: &Value) -> impl Iterator<Item = IpAddr> {
    items(list).filter_map(|address| text(address).parse().ok())
}

/// What is needed of each object of a kind.
struct Table<T> {
    rows: BTreeMap<Name, T>,
    /// The list that is being read, which replaces the rows once it is whole.
    listed: BTreeMap<Name, T>,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Self { rows: BTreeMap::new(), listed: BTreeMap::new() }
    }
}

impl<T> Table<T> {
    /// Returns whether the rows may have changed.
    fn note<K: ResourceExt>(&mut self, event: Event<K>, row: impl Fn(&K) -> Option<T>) -> bool {
        let is_listing = matches!(event, Event::Init | Event::InitApply(_));
        let name = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        match event {
            Event::Init => self.listed.clear(),
            Event::InitApply(object) => self.listed.extend(row(&object).map(|row| (name(&object), row))),
            Event::InitDone => self.rows = std::mem::take(&mut self.listed),
            Event::Apply(object) => {
                self.rows.remove(&name(&object));
                self.rows.extend(row(&object).map(|row| (name(&object), row)));
            }
            Event::Delete(object) => drop(self.rows.remove(&name(&object))),
        }
        !is_listing
    }
}

#[cfg(test)]
mod tests {
    use howdah_contract::pod::SILENT_ANNOTATION;
    use serde_json::json;

    use super::*;

    fn service(namespace: &str, name: &str, annotations: Value, spec: Value) -> Event<DynamicObject> {
        let metadata = json!({"namespace": namespace, "name": name, "labels": {CLUSTER_LABEL: "shop"}, "annotations": annotations});
        Event::Apply(serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap())
    }

    fn writers(namespace: &str, silent: &str, mut spec: Value) -> Event<DynamicObject> {
        spec["selector"] = json!({INSTANCE_LABEL: "shop-1"});
        service(namespace, "shop-rw", json!({EPOCH_ANNOTATION: "1", SILENT_ANNOTATION: silent}), spec)
    }

    /// A pod with a `!` is not ready, and one with a `?` is not `shop-1-0`. The name's last letter tells slices apart.
    fn slice(namespace: &str, name: &str, pods: &[&str]) -> DynamicObject {
        let metadata = json!({"namespace": namespace, "name": name, "labels": {SERVICE_LABEL: name[..name.len() - 1]}});
        let endpoint = |pod: &&str| {
            let name = if pod.ends_with('?') { "shop-2-0" } else { "shop-1-0" };
            let (address, ready) = (pod.trim_end_matches(['!', '?']), !pod.ends_with('!'));
            json!({"addresses": [address], "conditions": {"ready": ready}, "targetRef": {"name": name}})
        };
        let endpoints: Value = pods.iter().map(endpoint).collect();
        serde_json::from_value(json!({"metadata": metadata, "endpoints": endpoints})).unwrap()
    }

    fn shop(silent: &str) -> Routes {
        let mut routes = Routes::default();
        routes.note_service(writers("sales", silent, json!({"clusterIPs": ["10.96.0.5", "fd00::5"]})));
        routes.note_service(service("sales", "shop-ro", json!({}), json!({"clusterIPs": ["10.96.0.6"]})));
        routes.note_slice(Event::Apply(slice("sales", "shop-rwa", &["10.244.1.2"])));
        routes
    }

    fn shown(routes: &Routes) -> Vec<String> {
        routes.gone().iter().map(|(service, gone)| format!("{service} {gone:?}")).collect()
    }

    #[test]
    fn writers_are_parted_from_all_but_the_one_pod_that_their_service_selects_and_leads_to() {
        let cases: [(&[&str], &[&str], &[&str]); 6] = [
            (&["10.244.2.2"], &[], &["10.96.0.5 AllBut(10.244.2.2)"]),
            (&[], &[], &[]),
            (&["10.244.2.2?"], &[], &[]),
            (&["10.244.1.2"], &["10.244.2.2"], &[]),
            (&["10.244.1.2"], &["10.244.1.2"], &["10.96.0.5 AllBut(10.244.1.2)"]),
            (&["10.244.1.2"], &["fd01::2"], &["10.96.0.5 AllBut(10.244.1.2)", "fd00::5 AllBut(fd01::2)"]),
        ];
        for (first, second, expected) in cases {
            let mut routes = shop("");
            routes.note_slice(Event::Apply(slice("sales", "shop-rwa", first)));
            routes.note_slice(Event::Apply(slice("sales", "shop-rwb", second)));
            assert_eq!(shown(&routes), expected);
        }
    }

    #[test]
    fn readers_are_parted_only_from_a_silent_pod_that_is_not_ready_while_another_is() {
        let cases: [(&str, &[&str], bool); 5] = [
            ("10.244.2.2", &["10.244.2.2!", "10.244.3.2"], true),
            ("10.244.2.2", &["10.244.3.2"], true),
            ("", &["10.244.2.2!", "10.244.3.2"], false),
            ("10.244.2.2", &["10.244.2.2", "10.244.3.2"], false),
            ("10.244.2.2", &["10.244.2.2!"], false),
        ];
        for (silent, pods, is_parted) in cases {
            let mut routes = shop(silent);
            routes.note_slice(Event::Apply(slice("sales", "shop-roa", pods)));
            assert_eq!(shown(&routes).contains(&"10.96.0.6 These({10.244.2.2})".to_owned()), is_parted, "{pods:?}");
        }
    }

    #[test]
    fn another_namespace_can_name_neither_the_address_nor_the_pods_of_a_service() {
        let mut routes = shop("");
        routes.note_slice(Event::Apply(slice("sales", "shop-roa", &["10.244.2.2!", "10.244.3.2"])));
        let spec = json!({"clusterIPs": ["10.96.0.9"], "externalIPs": ["10.96.0.5"], "loadBalancerIP": "10.96.0.5"});
        routes.note_service(writers("other", "10.244.2.2", spec));
        routes.note_slice(Event::Apply(slice("other", "shop-rwa", &["10.244.3.3"])));
        assert_eq!(shown(&routes), ["10.96.0.9 AllBut(10.244.3.3)", "10.96.0.5 AllBut(10.244.1.2)"]);
    }

    #[test]
    fn a_new_list_counts_only_once_it_is_whole() {
        let mut routes = shop("");
        routes.note_slice(Event::Init);
        assert!(!routes.note_slice(Event::InitApply(slice("sales", "shop-rwb", &["10.244.2.2"]))));
        assert_eq!(shown(&routes), ["10.96.0.5 AllBut(10.244.1.2)"]);
        assert!(routes.note_slice(Event::InitDone));
        assert_eq!(shown(&routes), ["10.96.0.5 AllBut(10.244.2.2)"]);
    }
}
