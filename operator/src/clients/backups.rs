//! Adds to a snapshot the objects that the spec names, and what backups, restores and deletion need.
//!
//! An object that cannot be read is never taken for absent. If only backups need it, nothing is decided about them, and
//! otherwise the pass fails.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use howdah_crds::PostgresCluster;
use howdah_crds::names::CLUSTER_LABEL;
use howdah_planner::decide::lookups;
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::model::snapshot::{Deletion, Snapshot};
use howdah_planner::{accept, render};
use jiff::Timestamp;
use k8s_openapi::api::core::v1::{Namespace, PersistentVolumeClaim};
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::api::ListParams;
use kube::{Api, CustomResourceExt, ResourceExt};

use super::api::{Error, call, read};
use super::context::Context;
use super::{execute, trials};
use crate::options::Scope;
use crate::queue::{ClusterId, Outcome};

pub async fn observe(context: &Context, cluster: &ClusterId, snapshot: &mut Snapshot) -> Result<(), Error> {
    let is_filled = context.cache.has_backups(&cluster.namespace);
    context.cache.add_others(cluster, &mut snapshot.objects);
    let keys = accept(snapshot, &context.environment)
        .view
        .map(|view| (lookups::for_cluster(&view), lookups::for_backups(&view)));
    let (for_cluster, for_backups) = keys.unwrap_or_default();
    look_up(context, snapshot, for_cluster).await?;
    let outcome = look_up(context, snapshot, for_backups).await;
    snapshot.sees_backups =
        is_filled && outcome.inspect_err(|error| tracing::warn!("cannot see to backups: {error}")).is_ok();
    Ok(())
}

async fn look_up(context: &Context, snapshot: &mut Snapshot, keys: Vec<Key>) -> Result<(), Error> {
    let mut keys = BTreeSet::from_iter(keys);
    keys.retain(|key| !snapshot.objects.contains_key(key));
    let namespace = snapshot.namespace.clone();
    let claims = Api::<PersistentVolumeClaim>::namespaced(context.client.clone(), &namespace);
    // Claims first: those of a cluster that a restore has just made must not be seen without that cluster.
    for key in keys.iter().filter(|key| key.kind == Kind::PostgresCluster) {
        let its_own = ListParams::default().labels(&format!("{CLUSTER_LABEL}={}", key.name));
        if !call(claims.list_metadata(&its_own)).await?.items.is_empty() {
            snapshot.names_with_volumes.insert(key.name.clone());
        }
    }
    let found =
        try_join_all(keys.into_iter().map(async |key| {
            Ok::<_, Error>(read(&context.client, &namespace, &key).await?.map(|object| (key, object)))
        }));
    snapshot.objects.extend(found.await?.into_iter().flatten());
    Ok(())
}

pub async fn deletion(context: &Context, cluster: &PostgresCluster) -> Result<Deletion, Error> {
    if cluster.finalizers().iter().any(|finalizer| finalizer == "orphan") {
        return Ok(Deletion::Orphaning);
    }
    let is_in_foreground = cluster.finalizers().iter().any(|finalizer| finalizer == "foregroundDeletion");
    Ok(match extent(context, cluster).await? {
        Deletion::Alone if is_in_foreground => Deletion::Foreground,
        other => other,
    })
}

/// A namespace and a CRD are marked before anything in them is deleted.
async fn extent(context: &Context, cluster: &PostgresCluster) -> Result<Deletion, Error> {
    if context.scope != Scope::Everywhere {
        return trials::deletion(context, cluster).await;
    }
    let namespace = cluster.namespace().unwrap_or_default();
    let namespace = call(Api::<Namespace>::all(context.client.clone()).get_metadata(&namespace)).await?;
    let crds = Api::<CustomResourceDefinition>::all(context.client.clone());
    let crd = call(crds.get_metadata(PostgresCluster::crd_name())).await?;
    let is_wholesale = namespace.metadata.deletion_timestamp.or(crd.metadata.deletion_timestamp).is_some();
    Ok(if is_wholesale { Deletion::Wholesale } else { Deletion::Alone })
}

/// Answers the backups and restores of a cluster that does not exist, and so gets no pass.
pub async fn without_cluster(context: &Context, cluster: &ClusterId) -> Result<Outcome, Error> {
    let (ClusterId { namespace, name }, mut objects) = (cluster, BTreeMap::new());
    context.cache.add_others(cluster, &mut objects);
    let absence = format!("There is no PostgresCluster {name} in this namespace.");
    let plan = render::without_cluster(&objects, name, &absence, Timestamp::now());
    if !plan.background.is_empty()
        && read(&context.client, namespace, &Kind::PostgresCluster.named(name)).await?.is_none()
    {
        for step in plan.background.iter().flat_map(|writes| &writes.steps) {
            execute::write(context, namespace, step).await?;
        }
    }
    Ok(Outcome::Gone)
}
