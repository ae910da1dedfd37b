//! The writes by which an agent changes where Services lead, ahead of Kubernetes.
//!
//! The objects stay JSON, since the code of their types would take a megabyte in every pod.

use std::net::IpAddr;

use anyhow::Result;
use futures::future::try_join_all;
use howdah_contract::pod::POSTGRES_PORT;
use k8s_openapi::api::core::v1::Pod;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::{ApiResource, DynamicObject, Patch, PatchParams};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};

use crate::control::Endpoints;

/// On a condition that an agent has set.
const REASON: &str = "Unreachable";

pub fn pods(client: &Client, namespace: &str) -> Api<DynamicObject> {
    Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<Pod>(&()))
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn addresses(pod: &DynamicObject) -> impl Iterator<Item = IpAddr> {
    items(&pod.data["status"]["podIPs"]).filter_map(|entry| entry["ip"].as_str()?.parse().ok())
}

pub struct Slices(Api<DynamicObject>, Vec<DynamicObject>);

impl Slices {
    /// `names` has commas.
    pub async fn read(client: &Client, namespace: &str, names: &str) -> Result<Self> {
        let api = Api::namespaced_with(client.clone(), namespace, &ApiResource::erase::<EndpointSlice>(&()));
        let found = try_join_all(names.split_terminator(',').take(8).map(|name| api.get_opt(name))).await?;
        Ok(Self(api, found.into_iter().flatten().collect()))
    }

    pub async fn lead_to(self, pod: &DynamicObject) -> Result<Endpoints> {
        let mut found = Endpoints::Right;
        for (slice, patch) in self.1.iter().filter_map(|slice| Some((slice, correction(slice, pod)?))) {
            let written = self.0.patch(&slice.name_any(), &PatchParams::default(), &Patch::Merge(patch)).await;
            // Another writer has come first, and the next look will show what it wrote.
            found = super::unless_conflict(written)?.map_or(Endpoints::Elsewhere, |_| Endpoints::Written);
        }
        Ok(found)
    }
}

/// The patch that makes the pod a slice's only endpoint, unless it is.
fn correction(slice: &DynamicObject, pod: &DynamicObject) -> Option<Value> {
    let address = addresses(pod).find(|ip| slice.data["addressType"] == if ip.is_ipv4() { "IPv4" } else { "IPv6" })?;
    let present: Vec<&Value> = items(&slice.data["endpoints"]).flat_map(|it| items(&it["addresses"])).collect();
    let endpoint = json!({
        "addresses": [address],
        "conditions": {"ready": true, "serving": true, "terminating": false},
        "nodeName": pod.data["spec"]["nodeName"],
        "targetRef": {"kind": "Pod", "namespace": pod.namespace(), "name": pod.name_any(), "uid": pod.uid()},
    });
    // A slice with no endpoints has no ports either.
    let ports = json!([{"name": "postgres", "protocol": "TCP", "port": POSTGRES_PORT}]);
    (present != [&json!(address)]).then(
        || json!({"metadata": {"resourceVersion": slice.resource_version()}, "endpoints": [endpoint], "ports": ports}),
    )
}

/// Does what Kubernetes does for the pods of a node that it has lost. A kubelet that lives undoes it within ten seconds.
pub async fn mark(pods: &Api<DynamicObject>, name: &str, address: IpAddr, is_back: bool) -> Result<()> {
    let pod = match pods.get_status(name).await {
        // A pod that has gone is soon taken out of the Role too.
        Err(kube::Error::Api(status)) if matches!(status.code, 403 | 404) => return Ok(()),
        pod => pod?,
    };
    if let Some(patch) = marking(&pod, address, is_back) {
        pods.patch_status(name, &PatchParams::default(), &Patch::Strategic(patch)).await?;
    }
    Ok(())
}

fn marking(pod: &DynamicObject, address: IpAddr, is_back: bool) -> Option<Value> {
    let ready = items(&pod.data["status"]["conditions"]).find(|condition| condition["type"] == "Ready")?;
    let is_due = if is_back { ready["reason"] == REASON } else { ready["status"] == "True" };
    let condition = json!({
        "type": "Ready",
        "status": if is_back { "True" } else { "False" },
        "reason": (!is_back).then_some(REASON),
        "message": (!is_back).then_some("It does not answer the other pods of its PostgresCluster."),
        "lastTransitionTime": format!("{:.0}", jiff::Timestamp::now()),
    });
    (is_due && addresses(pod).any(|own| own == address)).then(
        || json!({"metadata": {"resourceVersion": pod.resource_version()}, "status": {"conditions": [condition]}}),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    fn pod(ready: Value) -> DynamicObject {
        let status = json!({"podIPs": [{"ip": "10.0.0.2"}, {"ip": "fd00::2"}], "conditions": [ready]});
        serde_json::from_value(json!({"metadata": {"name": "shop-2-0"}, "status": status})).unwrap()
    }

    #[test]
    fn a_slice_gets_the_pods_address_of_its_family_unless_it_has_just_that() {
        let written = |family: &str, present: &[&str]| {
            let endpoints: Value = present.iter().map(|address| json!({"addresses": [address]})).collect();
            let slice = json!({"metadata": {}, "addressType": family, "endpoints": endpoints});
            let patch = correction(&serde_json::from_value(slice).unwrap(), &pod(Value::Null))?;
            Some(patch["endpoints"][0]["addresses"].clone())
        };
        assert_eq!(written("IPv4", &["10.0.0.2"]), None);
        assert_eq!(written("IPv4", &["10.0.0.1", "10.0.0.2"]), Some(json!(["10.0.0.2"])));
        assert_eq!(written("IPv6", &[]), Some(json!(["fd00::2"])));
    }

    #[test]
    fn only_a_ready_pod_of_that_address_is_marked_and_only_a_mark_is_undone() {
        let cases = [
            (("True", ""), 2, false, Some("False")),
            (("True", ""), 9, false, None),
            (("False", "ContainersNotReady"), 2, false, None),
            (("False", "ContainersNotReady"), 2, true, None),
            (("False", REASON), 2, true, Some("True")),
        ];
        for ((status, reason), host, is_back, expected) in cases {
            let pod = pod(json!({"type": "Ready", "status": status, "reason": reason}));
            let patch = marking(&pod, [10, 0, 0, host].into(), is_back);
            assert_eq!(patch.as_ref().and_then(|patch| patch["status"]["conditions"][0]["status"].as_str()), expected);
        }
    }
}
