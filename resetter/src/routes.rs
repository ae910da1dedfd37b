//! Where each cluster's `NAME-rw` leads.
//!
//! Anyone who can make a Service can give it Howdah's labels. So only its cluster IPs count, which the API server gives to
//! no other, and only the EndpointSlices of its own namespace.

use std::collections::BTreeMap;
use std::net::IpAddr;

use howdah_contract::pod::EPOCH_ANNOTATION;
use k8s_openapi::api::core::v1::Service;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::ResourceExt;
use kube::runtime::watcher::Event;

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

/// A namespace and a name.
type Name = (String, String);

#[derive(Default)]
pub struct Routes {
    services: Table<Vec<IpAddr>>,
    /// Each slice's Service, and the addresses that take connections.
    slices: Table<(Name, Vec<IpAddr>)>,
}

impl Routes {
    pub fn note_service(&mut self, event: Event<Service>) {
        self.services.note(event, |service| {
            // Only the Service for writers has an epoch.
            service.annotations().get(EPOCH_ANNOTATION)?;
            Some(addresses(service.spec.as_ref()?.cluster_ips.iter().flatten()))
        });
    }

    pub fn note_slice(&mut self, event: Event<EndpointSlice>) {
        self.slices.note(event, |slice| {
            let service = (slice.namespace()?, slice.labels().get(SERVICE_LABEL)?.clone());
            let ready = slice.endpoints.iter().filter(|endpoint| {
                endpoint.conditions.as_ref().and_then(|conditions| conditions.ready).unwrap_or(true)
            });
            Some((service, addresses(ready.flat_map(|endpoint| &endpoint.addresses))))
        });
    }

    /// The address of each Service that leads to just one pod, and that pod's.
    pub fn primaries(&self) -> Vec<(IpAddr, IpAddr)> {
        let mut backends = BTreeMap::<&Name, Vec<IpAddr>>::new();
        for (service, addresses) in
            self.slices.rows.values().filter(|(service, _)| self.services.rows.contains_key(service))
        {
            backends.entry(service).or_default().extend(addresses);
        }
        let mut primaries = Vec::new();
        for (name, fronts) in &self.services.rows {
            for front in fronts {
                let mut pods = backends.get(name).into_iter().flatten().filter(|pod| pod.is_ipv4() == front.is_ipv4());
                if let Some(first) = pods.next()
                    && pods.all(|pod| pod == first)
                {
                    primaries.push((*front, *first));
                }
            }
        }
        primaries
    }
}

fn addresses<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.filter_map(|text| text.parse().ok()).collect()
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
    fn note<K: ResourceExt>(&mut self, event: Event<K>, row: impl Fn(&K) -> Option<T>) {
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
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    fn service(namespace: &str, annotations: Value, spec: Value) -> Service {
        let metadata = json!({"namespace": namespace, "name": "shop-rw", "annotations": annotations});
        serde_json::from_value(json!({"metadata": metadata, "spec": spec})).unwrap()
    }

    fn writers(namespace: &str, spec: Value) -> Service {
        service(namespace, json!({EPOCH_ANNOTATION: "1"}), spec)
    }

    fn slice(namespace: &str, name: &str, pods: &[&str]) -> EndpointSlice {
        let metadata = json!({"namespace": namespace, "name": name, "labels": {SERVICE_LABEL: "shop-rw"}});
        let endpoints: Value = pods.iter().map(|pod| json!({"addresses": [pod]})).collect();
        serde_json::from_value(json!({"metadata": metadata, "addressType": "IPv4", "endpoints": endpoints})).unwrap()
    }

    fn shop() -> Routes {
        let mut routes = Routes::default();
        routes.note_service(Event::Apply(writers("sales", json!({"clusterIPs": ["10.96.0.5", "fd00::5"]}))));
        routes.note_slice(Event::Apply(slice("sales", "a", &["10.244.1.2"])));
        routes
    }

    fn shown(routes: &Routes) -> Vec<String> {
        routes.primaries().iter().map(|(service, pod)| format!("{service} {pod}")).collect()
    }

    #[test]
    fn a_service_has_a_primary_while_it_leads_to_one_pod_of_its_family() {
        let cases: [(&[&str], &[&str], &[&str]); 5] = [
            (&["10.244.2.2"], &[], &["10.96.0.5 10.244.2.2"]),
            (&[], &[], &[]),
            (&["10.244.1.2"], &["10.244.2.2"], &[]),
            (&["10.244.1.2"], &["10.244.1.2"], &["10.96.0.5 10.244.1.2"]),
            (&["10.244.1.2"], &["fd01::2"], &["10.96.0.5 10.244.1.2", "fd00::5 fd01::2"]),
        ];
        for (first, second, expected) in cases {
            let mut routes = shop();
            routes.note_slice(Event::Apply(slice("sales", "a", first)));
            routes.note_slice(Event::Apply(slice("sales", "b", second)));
            assert_eq!(shown(&routes), expected);
        }
    }

    #[test]
    fn another_namespace_can_name_neither_the_address_nor_the_endpoints_of_a_service() {
        let mut routes = shop();
        let spec = json!({"clusterIPs": ["10.96.0.9"], "externalIPs": ["10.96.0.5"], "loadBalancerIP": "10.96.0.5"});
        routes.note_service(Event::Apply(writers("other", spec)));
        routes.note_slice(Event::Apply(slice("other", "a", &["10.244.3.3"])));
        assert_eq!(shown(&routes), ["10.96.0.9 10.244.3.3", "10.96.0.5 10.244.1.2"]);
    }

    #[test]
    fn a_service_for_readers_is_left_alone() {
        let mut routes = shop();
        routes.note_service(Event::Apply(service("sales", json!({}), json!({"clusterIPs": ["10.96.0.5"]}))));
        assert!(shown(&routes).is_empty());
    }

    #[test]
    fn a_new_list_counts_only_once_it_is_whole() {
        let mut routes = shop();
        routes.note_slice(Event::Init);
        routes.note_slice(Event::InitApply(slice("sales", "b", &["10.244.2.2"])));
        assert_eq!(shown(&routes), ["10.96.0.5 10.244.1.2"]);
        routes.note_slice(Event::InitDone);
        assert_eq!(shown(&routes), ["10.96.0.5 10.244.2.2"]);
    }
}
