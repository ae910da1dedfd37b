//! Gives a volume to each claim that the scheduler placed on this node, grows it on request, and removes the released ones.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use k8s_openapi::api::core::v1::{PersistentVolume, PersistentVolumeClaim};
use kube::api::{DeleteParams, Patch, PatchParams, PostParams};
use kube::runtime::reflector::{self, Store};
use kube::runtime::watcher;
use kube::{Api, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::json;
use tokio::time::sleep;

use super::{KUBECONFIG, volumes};
use crate::api::{self, call};
use crate::topology::Host;

const PROVISIONER: &str = "lab.howdah.dev/loop";
const NODE_LABEL: &str = "lab.howdah.dev/node";
const SHARED_CLASS: &str = "shared";
const PASS_INTERVAL: Duration = Duration::from_millis(200);

pub async fn run(node: Host) -> Result<()> {
    let client = api::client(Path::new(KUBECONFIG)).await?;
    let api = Api::<PersistentVolume>::all(client.clone());
    let claims = mirror(Api::<PersistentVolumeClaim>::all(client.clone()), watcher::Config::default());
    let ours = mirror(api.clone(), watcher::Config::default().labels(&format!("{NODE_LABEL}={node}")));
    loop {
        let mut outcomes = Vec::new();
        for claim in claims.state().iter().filter(|claim| waits_for(node, claim)) {
            let name = format!("pvc-{}", claim.uid().unwrap_or_default());
            if ours.get(&reflector::ObjectRef::new(&name)).is_none() {
                outcomes.push(provision(&api, node, claim, &name).await);
            }
        }
        for claim in claims.state() {
            let is_ours = |(volume, _): &(&str, &str)| ours.get(&reflector::ObjectRef::new(volume)).is_some();
            if let Some((volume, size)) = growth(&claim).filter(is_ours) {
                outcomes.push(grow(&client, &claim, volume, size).await);
            }
        }
        for volume in ours.state().iter().filter(|volume| is_released(volume)) {
            outcomes.push(reclaim(&api, &volume.name_any()).await);
        }
        for error in outcomes.into_iter().filter_map(Result::err) {
            eprintln!("volumes: {error:#}");
            sleep(Duration::from_secs(1)).await;
        }
        sleep(PASS_INTERVAL).await;
    }
}

/// Keeps a copy of the objects, through outages of the API.
fn mirror<K>(api: Api<K>, config: watcher::Config) -> Store<K>
where
    K: Resource<DynamicType = ()> + Clone + DeserializeOwned + std::fmt::Debug + Send + Sync + 'static,
{
    let (store, writer) = reflector::store();
    // A watch that a partition broke is noticed only when it times out.
    let events = reflector::reflector(writer, watcher(api, config.timeout(20)));
    tokio::spawn(events.for_each(|event| sleep(Duration::from_secs(event.is_err().into()))));
    store
}

fn waits_for(node: Host, claim: &PersistentVolumeClaim) -> bool {
    let annotation = |name: &str| claim.annotations().get(&format!("volume.kubernetes.io/{name}")).cloned();
    annotation("selected-node") == Some(node.to_string())
        && annotation("storage-provisioner").as_deref() == Some(PROVISIONER)
        && claim.spec.as_ref().is_some_and(|spec| spec.volume_name.is_none())
        && claim.metadata.deletion_timestamp.is_none()
}

fn is_released(volume: &PersistentVolume) -> bool {
    volume.status.as_ref().and_then(|status| status.phase.as_deref()) == Some("Released")
        && volume.spec.as_ref().and_then(|spec| spec.persistent_volume_reclaim_policy.as_deref()) == Some("Delete")
        && volume.metadata.deletion_timestamp.is_none()
}

async fn provision(api: &Api<PersistentVolume>, node: Host, claim: &PersistentVolumeClaim, name: &str) -> Result<()> {
    let spec = claim.spec.as_ref().context("a claim has no spec")?;
    let class = spec.storage_class_name.as_deref().unwrap_or_default();
    let size = spec.resources.as_ref().and_then(|resources| resources.requests.as_ref()?.get("storage"));
    let size = &size.context("a claim has no size")?.0;
    let mut volume = json!({
        "metadata": {
            "name": name,
            "labels": {NODE_LABEL: node.to_string()},
            "annotations": {"pv.kubernetes.io/provisioned-by": PROVISIONER},
        },
        "spec": {
            "accessModes": spec.access_modes,
            "capacity": {"storage": size},
            "claimRef": {"namespace": claim.namespace(), "name": claim.name_any(), "uid": claim.uid()},
            "persistentVolumeReclaimPolicy": "Delete",
            "storageClassName": class,
        },
    });
    if class == SHARED_CLASS {
        volume["spec"]["hostPath"] = json!({"path": volumes::provide_shared(name)?, "type": "Directory"});
    } else {
        volumes::provide(name, class, bytes(size).with_context(|| format!("cannot read the size {size:?}"))?).await?;
        let here = json!({"key": "kubernetes.io/hostname", "operator": "In", "values": [node.to_string()]});
        volume["spec"]["local"] = json!({"path": volumes::mount_point(name)});
        volume["spec"]["nodeAffinity"] = json!({"required": {"nodeSelectorTerms": [{"matchExpressions": [here]}]}});
    }
    call(api.create(&PostParams::default(), &serde_json::from_value(volume)?)).await.map(drop)
}

/// The volume of a claim that asks for more than it has, and how much.
fn growth(claim: &PersistentVolumeClaim) -> Option<(&str, &str)> {
    let spec = claim.spec.as_ref()?;
    let wanted = &spec.resources.as_ref()?.requests.as_ref()?.get("storage")?.0;
    let held = &claim.status.as_ref()?.capacity.as_ref()?.get("storage")?.0;
    (bytes(wanted) > bytes(held)).then_some((spec.volume_name.as_deref()?, wanted))
}

async fn grow(client: &kube::Client, claim: &PersistentVolumeClaim, volume: &str, size: &str) -> Result<()> {
    volumes::grow_xfs(volume, bytes(size).unwrap_or_default()).await?;
    let (params, capacity) = (PatchParams::default(), json!({"capacity": {"storage": size}}));
    let volumes = Api::<PersistentVolume>::all(client.clone());
    call(volumes.patch(volume, &params, &Patch::Merge(json!({"spec": capacity})))).await?;
    let claims = Api::<PersistentVolumeClaim>::namespaced(client.clone(), &claim.namespace().unwrap_or_default());
    call(claims.patch_status(&claim.name_any(), &params, &Patch::Merge(json!({"status": capacity})))).await.map(drop)
}

async fn reclaim(api: &Api<PersistentVolume>, name: &str) -> Result<()> {
    volumes::remove(name).await?;
    call(api.delete(name, &DeleteParams::default())).await.map(drop)
}

/// Reads a quantity in the form in which the API server stores it: a whole number and a suffix.
fn bytes(quantity: &str) -> Option<u64> {
    let (digits, suffix) = quantity.split_at(quantity.find(|c: char| !c.is_ascii_digit()).unwrap_or(quantity.len()));
    let number: u64 = digits.parse().ok()?;
    let power = |suffixes: [&str; 6]| suffixes.into_iter().zip(1..).find(|(name, _)| *name == suffix).map(|(_, n)| n);
    let unit = match suffix {
        "" => 1,
        "m" => return Some(number.div_ceil(1000)),
        _ => (power(["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]).map(|power| 1024u64.pow(power)))
            .or_else(|| power(["k", "M", "G", "T", "P", "E"]).map(|power| 1000u64.pow(power)))
            .or_else(|| 10u64.checked_pow(suffix.strip_prefix(['e', 'E'])?.parse().ok()?))?,
    };
    number.checked_mul(unit)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_every_stored_form() {
        let cases = [
            ("512", 512),
            ("1536Mi", 1536 << 20),
            ("10Gi", 10 << 30),
            ("2G", 2_000_000_000),
            ("1e3", 1000),
            ("1500m", 2),
        ];
        for (quantity, expected) in cases {
            assert_eq!(bytes(quantity), Some(expected), "{quantity}");
        }
        for quantity in ["", "Gi", "1GB", "-1Gi", "99Ei"] {
            assert_eq!(bytes(quantity), None, "{quantity}");
        }
    }
}
