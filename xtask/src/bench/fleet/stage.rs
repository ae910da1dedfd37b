//! Plays Kubernetes' controllers, the kubelets and the first election, for clusters whose pods never run.

use std::net::{Ipv4Addr, Ipv6Addr};

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{PATIENCE_SECONDS, pod_of};
use howdah_chaos::peer::Certificates;
use howdah_contract::report::{Loaded, VolumeUse};
use howdah_lab::api::{Api, Kind, Object};
use howdah_lab::wait::until;
use howdah_proto::{Phase, StatusResponse};
use jiff::Timestamp;
use serde_json::{Value, json};

use super::agents::Agents;

/// The first leads.
pub const INSTANCES: [u8; 3] = [1, 2, 3];
const CLUSTERS_IN_A_NAMESPACE: u16 = 10;
const CLUSTER_LABEL: &str = "howdah.dev/cluster";

pub struct Stage {
    api: Api,
    pub agents: Agents,
}

/// A cluster's namespace and name.
pub fn place(number: u16) -> (String, String) {
    (format!("team-{}", number / CLUSTERS_IN_A_NAMESPACE), format!("shop{number}"))
}

/// The operator calls the first. An EndpointSlice may hold no loopback address, and so has the second.
fn addresses(number: u16, ordinal: u8) -> (Ipv4Addr, Ipv6Addr) {
    let [high, low] = number.to_be_bytes();
    (Ipv4Addr::new(127, 100 + ordinal, high, low), Ipv6Addr::new(0xfd77, 0, 0, 0, 0, 0, ordinal.into(), number))
}

fn member(name: &str, ordinal: u8) -> Value {
    json!({"instance": format!("{name}-{ordinal}"), "id": format!("{ordinal:016x}")})
}

impl Stage {
    pub async fn set(api: &Api, most_clusters: u16) -> Result<Self> {
        for ordinal in INSTANCES {
            let labels = json!({"topology.kubernetes.io/zone": format!("zone-{ordinal}")});
            api.create(Kind::NODE, json!({"metadata": {"name": format!("node-{ordinal}"), "labels": labels}})).await?;
        }
        for number in (0..most_clusters).step_by(CLUSTERS_IN_A_NAMESPACE.into()) {
            api.create(Kind::NAMESPACE, json!({"metadata": {"name": place(number).0}})).await?;
        }
        Ok(Self { api: api.clone(), agents: Agents::new(usize::from(most_clusters) * INSTANCES.len())? })
    }

    /// Returns once the operator calls it `Healthy`.
    pub async fn add_cluster(&self, number: u16) -> Result<()> {
        let (namespace, name) = place(number);
        let api = &self.api.within(&namespace);
        api.create(Kind::CLUSTER, json!({"metadata": {"name": name}, "spec": {"storage": {"size": "10Gi"}}})).await?;
        let mut sets = Vec::new();
        for instance in INSTANCES.map(|ordinal| format!("{name}-{ordinal}")) {
            sets.push(until("a StatefulSet", PATIENCE_SECONDS, || api.get(Kind::STATEFUL_SET, &instance)).await?);
        }
        self.found(api, number, &name).await?;
        for (ordinal, set) in INSTANCES.into_iter().zip(&sets) {
            run_pod(api, set, ordinal, addresses(number, ordinal)).await?;
        }
        for (suffix, ordinals) in
            [("rw", &INSTANCES[..1]), ("ro", &INSTANCES[1..]), ("r", &INSTANCES), ("pods", &INSTANCES)]
        {
            let service = api.get(Kind::SERVICE, &format!("{name}-{suffix}")).await?;
            api.create(Kind::ENDPOINT_SLICE, slice(&service, number, ordinals)).await?;
        }
        until(&format!("{name} to be Healthy"), PATIENCE_SECONDS, || async {
            let cluster = api.get(Kind::CLUSTER, &name).await?;
            ensure!(cluster.is("Healthy") && !cluster.is("Reconciling"), "{}", cluster["status"]);
            Ok(())
        })
        .await
    }

    /// Writes the record, and starts agents that agree with it.
    async fn found(&self, api: &Api, number: u16, name: &str) -> Result<()> {
        let record = json!({
            "format": 1, "serial": 4, "incarnation": format!("a{number:015x}"), "systemId": format!("7{number:018}"),
            "epoch": 1, "timeline": 1, "primary": member(name, INSTANCES[0]),
            "voters": INSTANCES.map(|ordinal| member(name, ordinal)), "copies": 2,
        });
        let metadata = json!({"name": format!("{name}-leadership"), "labels": {CLUSTER_LABEL: name}});
        api.create(Kind::CONFIG_MAP, json!({"metadata": metadata, "data": {"record": record.to_string()}})).await?;

        let map = api.get(Kind::CONFIG_MAP, &format!("{name}-config")).await?;
        let config: Value = serde_json::from_str(map.text("/data/config")).context("cannot read the config")?;
        let answer = |ordinal: u8| StatusResponse {
            instance: member(name, ordinal).text("/instance").to_owned(),
            member_id: member(name, ordinal).text("/id").to_owned(),
            has_data: true,
            record: record.to_string(),
            phase: if ordinal == INSTANCES[0] { Phase::Serving } else { Phase::Streaming }.into(),
            ready: true,
            postgres_version: "18.6".to_owned(),
            loaded: Some(Loaded { revision: config.text("/revision").to_owned(), ..Loaded::default() }),
            data_version: Some(18),
            volumes: vec![VolumeUse { size_bytes: 10 << 30, used_percent: 10, full: false }],
            ..StatusResponse::default()
        };
        let certificates = Certificates::of(api, name).await?;
        INSTANCES.into_iter().try_for_each(|it| self.agents.start(addresses(number, it).0, &certificates, answer(it)))
    }

    pub async fn ensure_healthy(&self, size: u16) -> Result<()> {
        let mut healthy = 0;
        for number in (0..size).step_by(CLUSTERS_IN_A_NAMESPACE.into()) {
            let clusters = self.api.within(&place(number).0).list(Kind::CLUSTER, "").await?;
            healthy += clusters.iter().filter(|cluster| cluster.is("Healthy")).count();
        }
        ensure!(healthy == usize::from(size), "only {healthy} of {size} clusters are Healthy");
        Ok(())
    }
}

/// The objects get the fields that real ones have, since the operator keeps those in memory too.
async fn run_pod(api: &Api, set: &Value, ordinal: u8, (address, second): (Ipv4Addr, Ipv6Addr)) -> Result<()> {
    let (instance, pod_name, now) = (set.name(), pod_of(set.name()), format!("{:.0}", Timestamp::now()));
    let (node, revision) = (format!("node-{ordinal}"), format!("{instance}-5d8f7c6b9d"));
    let notes = json!({
        "pv.kubernetes.io/bind-completed": "yes", "pv.kubernetes.io/bound-by-controller": "yes",
        "volume.kubernetes.io/selected-node": node, "volume.kubernetes.io/storage-provisioner": "disk.csi.example",
    });
    let bound = json!({"metadata": {"annotations": notes}, "spec": {"volumeName": format!("pvc-{}", set.uid())}});
    api.patch(Kind::CLAIM, instance, bound).await?;
    let volume = json!({"phase": "Bound", "accessModes": ["ReadWriteOnce"], "capacity": {"storage": "10Gi"}});
    api.patch_status(Kind::CLAIM, instance, volume).await?;
    let observed = json!({
        "observedGeneration": set["metadata"]["generation"], "currentRevision": revision, "updateRevision": revision,
        "replicas": 1, "readyReplicas": 1, "availableReplicas": 1, "currentReplicas": 1, "updatedReplicas": 1,
    });
    api.patch_status(Kind::STATEFUL_SET, instance, observed).await?;

    let mut pod = set["spec"]["template"].clone();
    let metadata = &mut pod["metadata"];
    (metadata["name"], metadata["ownerReferences"]) = (json!(pod_name), owned_by(set));
    metadata["labels"]["controller-revision-hash"] = revision.into();
    metadata["labels"]["statefulset.kubernetes.io/pod-name"] = json!(pod_name);
    (pod["spec"]["nodeName"], pod["spec"]["hostname"]) = (node.into(), json!(pod_name));
    let pod = api.create(Kind::POD, pod).await?;

    let containers = |list: &str| -> Value {
        let status = |container: &Value| {
            let id = format!("containerd://{:064x}", rand::random::<u128>());
            let ended =
                json!({"containerID": id, "exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now});
            let runs = list == "/spec/containers" || container["restartPolicy"] == "Always";
            let mount = |it: &Value| json!({"name": it["name"], "mountPath": it["mountPath"]});
            json!({
                "name": container["name"], "image": container["image"], "imageID": format!("sha256:{:064x}", 1),
                "containerID": id, "ready": true, "started": runs, "restartCount": 0,
                "state": if runs { json!({"running": {"startedAt": now}}) } else { json!({"terminated": ended}) },
                "resources": container["resources"], "allocatedResources": container["resources"]["requests"],
                "user": {"linux": {"uid": 999, "gid": 999, "supplementalGroups": [999]}},
                "volumeMounts": container.items("/volumeMounts").iter().map(mount).collect::<Value>(),
            })
        };
        pod.items(list).iter().map(status).collect()
    };
    let conditions = ["PodReadyToStartContainers", "Initialized", "Ready", "ContainersReady", "PodScheduled"];
    let status = json!({
        "phase": "Running", "startTime": now, "podIP": address, "podIPs": [{"ip": address}, {"ip": second}],
        "conditions": conditions.map(|it| json!({"type": it, "status": "True", "lastTransitionTime": now})),
        "initContainerStatuses": containers("/spec/initContainers"), "containerStatuses": containers("/spec/containers"),
    });
    api.patch_status(Kind::POD, &pod_name, status).await
}

fn slice(service: &Value, number: u16, ordinals: &[u8]) -> Value {
    let mut labels = service["metadata"]["labels"].clone();
    labels["kubernetes.io/service-name"] = service.name().into();
    let endpoint = |ordinal: &u8| {
        let (namespace, name) = place(number);
        json!({
            "addresses": [addresses(number, *ordinal).1], "conditions": {"ready": true, "serving": true},
            "nodeName": format!("node-{ordinal}"), "zone": format!("zone-{ordinal}"),
            "targetRef": {"kind": "Pod", "namespace": namespace, "name": pod_of(&format!("{name}-{ordinal}"))},
        })
    };
    json!({
        "metadata": {"name": service.name(), "labels": labels, "ownerReferences": owned_by(service)},
        "addressType": "IPv6",
        "endpoints": ordinals.iter().map(endpoint).collect::<Value>(),
        "ports": [{"name": "postgres", "port": 5432}],
    })
}

fn owned_by(owner: &Value) -> Value {
    json!([{"apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid()}])
}
