//! With Roles alone, the operator cannot read StorageClasses, Namespaces or the CRD. It learns what it needs of them
//! from how the API server answers a dry run.

use std::collections::{BTreeMap, BTreeSet};

use howdah_crds::PostgresCluster;
use howdah_crds::names::TRIAL_ANNOTATION;
use howdah_planner::accept;
use howdah_planner::decide::membership::moves::{self, Misfit};
use howdah_planner::model::pvc::Pvc;
use howdah_planner::model::snapshot::{Deletion, Snapshot};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::api::{Patch, PatchParams, PostParams};
use kube::{Api, ResourceExt};
use serde_json::json;

use super::api::{Error, call};
use super::context::Context;

/// In the refusal of the admission plugin PersistentVolumeClaimResize.
const CANNOT_EXPAND: &str = "must support resize";
/// Ample for every API server to learn that a namespace or the CRD is going.
const SPREADING: SignedDuration = SignedDuration::from_secs(3);

/// Of the classes of the claims that are too small. After any other refusal the real write is tried, and reports it.
pub async fn expandable_classes(context: &Context, snapshot: &Snapshot) -> Result<BTreeSet<String>, Error> {
    let mut small = BTreeMap::new();
    if let Some(view) = &accept(snapshot, &context.environment).view {
        let data = view.instances.all().filter_map(|pvc| Some((pvc.pvc.as_ref()?, view.settings.data_volume())));
        let wal = view.instances.all().filter_map(|instance| instance.wal_pvc.as_ref().zip(view.settings.wal.clone()));
        for (claim, wanted) in data.chain(wal).filter(|(claim, _)| !claim.is_deleted()) {
            if moves::pvc_misfit(view, claim, &wanted) == Some(Misfit::TooSmall) {
                small.extend(claim.class().map(|class| (class.to_owned(), (claim.name_any(), wanted.bytes))));
            }
        }
    }
    let api = Api::<PersistentVolumeClaim>::namespaced(context.client.clone(), &snapshot.namespace);
    let mut expandable = BTreeSet::new();
    for (class, (claim, bytes)) in small {
        let patch = Patch::Merge(json!({"spec": {"resources": {"requests": {"storage": bytes.to_string()}}}}));
        let refuses = match call(api.patch(&claim, &PatchParams::default().dry_run(), &patch)).await {
            Ok(_) => false,
            Err(error) => match error.status().filter(|status| matches!(status.code, 400 | 403 | 422)) {
                Some(status) => status.message.contains(CANNOT_EXPAND),
                None => return Err(error),
            },
        };
        expandable.extend((!refuses).then_some(class));
    }
    Ok(expandable)
}

/// Nothing can be created in a namespace that is going, or under such a CRD. So only a creation that gets as far as
/// finding its name taken shows that the cluster goes alone. After any other refusal the data is kept.
pub async fn deletion(context: &Context, cluster: &PostgresCluster) -> Result<Deletion, Error> {
    let deleted = cluster.metadata.deletion_timestamp.as_ref();
    if deleted.is_some_and(|time| Timestamp::now().duration_since(time.0) < SPREADING) {
        return Err(Error::TooEarly);
    }
    let api = Api::namespaced(context.client.clone(), &cluster.namespace().unwrap_or_default());
    let mut twin = PostgresCluster::new(&cluster.name_any(), cluster.spec.clone());
    // A policy may demand some of these.
    twin.metadata.labels = cluster.metadata.labels.clone();
    twin.metadata.annotations = cluster.metadata.annotations.clone();
    twin.annotations_mut().insert(TRIAL_ANNOTATION.to_owned(), "true".to_owned());
    let Err(error) = call(api.create(&PostParams { dry_run: true, field_manager: None }, &twin)).await else {
        return Err(Error::TooEarly);
    };
    match error.status() {
        Some(status) if status.is_already_exists() => Ok(Deletion::Alone),
        Some(status) if matches!(status.code, 400 | 403 | 405 | 422) => {
            tracing::warn!("spec.onDelete is not carried out, since more than the cluster may be going: {error}");
            Ok(Deletion::Wholesale)
        }
        _ => Err(error),
    }
}
