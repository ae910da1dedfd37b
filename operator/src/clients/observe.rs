//! Takes a snapshot, in the order that the plan's safety depends on: objects, then agents, then the record.

use std::collections::{BTreeMap, BTreeSet};

use futures::future::try_join_all;
use howdah_crds::cluster::MAX_INSTANCES;
use howdah_crds::network_spec::{Route, Services};
use howdah_crds::status::PostgresClusterStatus;
use howdah_crds::{PostgresCluster, PostgresClusterSpec, names};
use howdah_planner::model::index::{self, Index};
use howdah_planner::model::instance::Instance;
use howdah_planner::model::instances;
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::model::labels::{FINALIZER, Permit, RESTORE_ANNOTATION};
use howdah_planner::model::naming::{self, instance_keys};
use howdah_planner::model::obstacle::awaits_kubelet;
use howdah_planner::model::platform::{self, Platform};
use howdah_planner::model::pvc::Pvc;
use howdah_planner::model::snapshot::{Loss, Snapshot};
use howdah_planner::model::stored::Stored;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::{Event, Namespace, Node, PersistentVolumeClaim};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use kube::api::ListParams;
use kube::{Api, ResourceExt};
use serde::Deserialize;
use serde_json::{Value, json};

use super::api::{Error, call, read};
use super::context::Context;
use super::{agents, backups, trials};
use crate::options::Scope;
use crate::queue::ClusterId;
use crate::random::SystemRandom;

/// How long Kubernetes gets to make a pod or bind a claim before its events are searched for the reason.
const GRACE: SignedDuration = SignedDuration::from_secs(3);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Freshness {
    Consistent,
    /// Only what no watch covers is read. It can show that there is nothing to do, and no plan from it is carried out.
    Cached,
}

pub async fn snapshot(
    context: &Context,
    id: &ClusterId,
    cluster: &PostgresCluster,
    freshness: Freshness,
) -> Result<Snapshot, Error> {
    let [accepted, _] = services(cluster.status.as_ref().unwrap_or(&Default::default()), &cluster.spec);
    let slices = context.cache.slices(id, &accepted.name(&id.name, Route::ReadWrite));
    let mut snapshot = Snapshot {
        now: Timestamp::now(),
        random: &SystemRandom,
        name: cluster.name_any(),
        namespace: cluster.namespace().unwrap_or_default(),
        uid: cluster.uid().unwrap_or_default(),
        generation: cluster.metadata.generation,
        spec: cluster.spec.clone(),
        status: cluster.status.clone().unwrap_or_default(),
        objects: BTreeMap::new(),
        answers: BTreeMap::new(),
        warnings: BTreeMap::new(),
        endpoints: addresses(&slices),
        slices: slices.iter().map(ResourceExt::name_any).collect(),
        named_addresses: addresses(&context.cache.slices(id, &names::pods_service(&id.name))),
        zones: context.cache.zones(),
        lost_nodes: BTreeMap::new(),
        replacement_permits_taken: context.cache.permits_taken(Permit::Replacement),
        agent_permits_taken: context.cache.permits_taken(Permit::AgentUpdate),
        cordoned_nodes: context.cache.cordoned_nodes(),
        expandable_classes: context.cache.expandable_classes(),
        platform: platform(context, id, cluster).await?,
        sees_backups: false,
        names_with_volumes: BTreeSet::new(),
        made_by: cluster.annotations().get(RESTORE_ANNOTATION).cloned(),
        has_finalizer: cluster.finalizers().iter().any(|finalizer| finalizer == FINALIZER),
        deletion: None,
    };
    if cluster.metadata.deletion_timestamp.is_some() {
        snapshot.deletion = Some(backups::deletion(context, cluster).await?);
    }
    snapshot.objects = objects(context, id, &snapshot, freshness).await?;
    let instances = instances::candidates(&snapshot);
    let warnings = try_join_all(instances.iter().map(|instance| warning(context, &snapshot, instance)));
    let cached_record = context.cache.get(&snapshot.namespace, &snapshot.record_key());
    let epoch =
        cached_record.as_ref().and_then(|map| Stored(map).record()).and_then(Result::ok).map(|record| record.epoch);
    let (answers, warnings) = tokio::join!(agents::ask_all(&snapshot, &instances, epoch), warnings);
    snapshot.answers = answers;
    snapshot.warnings = warnings?.into_iter().flatten().collect();
    let is_consistent = freshness == Freshness::Consistent;
    // A Node that may not be read is never taken for lost.
    if is_consistent && context.scope == Scope::Everywhere {
        snapshot.lost_nodes = lost_nodes(context, &instances::candidates(&snapshot)).await?;
    }
    let key = snapshot.record_key();
    let record = if is_consistent { read(&context.client, &snapshot.namespace, &key).await? } else { cached_record };
    snapshot.objects.extend(record.map(|record| (key, record)));
    backups::observe(context, id, &mut snapshot).await?;
    if is_consistent && context.scope != Scope::Everywhere {
        snapshot.expandable_classes = trials::expandable_classes(context, &snapshot).await?;
    }
    Ok(snapshot)
}

fn addresses(slices: &[EndpointSlice]) -> Option<BTreeSet<String>> {
    let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
    (!slices.is_empty()).then(|| endpoints.flat_map(|endpoint| endpoint.addresses.clone()).collect())
}

async fn platform(context: &Context, id: &ClusterId, cluster: &PostgresCluster) -> Result<Platform, Error> {
    let mut assigned_user = None;
    if cluster.status.as_ref().is_none_or(|status| status.system_id.is_none() || status.run_as_user.is_none()) {
        let namespace = call(Api::<Namespace>::all(context.client.clone()).get_metadata(&id.namespace)).await?;
        assigned_user = platform::assigned_user(namespace.annotations());
    }
    Ok(Platform { nodes: context.cache.nodes(), limits: context.cache.limits(&id.namespace), assigned_user })
}

/// Those of the spec in force, and of the one that may take its place.
fn services(status: &PostgresClusterStatus, spec: &PostgresClusterSpec) -> [Services; 2] {
    [Services::deserialize(&status.accepted_spec["services"]).unwrap_or_default(), spec.services.clone()]
}

/// Everything but the record. The cache can lag, and lacks what has no label, so it is not trusted to say that an
/// object which matters is absent.
async fn objects(
    context: &Context,
    id: &ClusterId,
    snapshot: &Snapshot,
    freshness: Freshness,
) -> Result<BTreeMap<Key, Value>, Error> {
    let (name, status) = (&snapshot.name, &snapshot.status);
    let accepted = status.accepted_spec["instances"].as_i64().unwrap_or(0);
    let may_accept = json!(snapshot.spec) != status.accepted_spec;
    let instances = if may_accept { accepted.max(snapshot.spec.instances.into()) } else { accepted };
    let instances = usize::try_from(instances).unwrap_or(0).min(MAX_INSTANCES);

    let mut ordinals = context.cache.ordinals(id);
    ordinals.extend(status.instances.iter().filter_map(|instance| names::ordinal(name, &instance.name)));
    if may_accept && (!status.established || accepted == 0) {
        let claims = Api::<PersistentVolumeClaim>::namespaced(context.client.clone(), &snapshot.namespace);
        let claims = call(claims.list_metadata(&ListParams::default())).await?;
        let own = claims.iter().filter(|claim| snapshot.owns(Stored(&json!({"metadata": claim.metadata}))));
        ordinals.extend(own.filter_map(|claim| names::ordinal(name, &claim.name_any())));
    }
    let floor = index::floor(snapshot);
    let taken: BTreeSet<Index> = ordinals.range(floor..).map(|ordinal| Index::of(*ordinal)).collect();
    let vacant = (floor + 1..=floor + MAX_INSTANCES).filter(|first| !taken.contains(&Index::of(*first)));
    ordinals.extend(vacant.take(instances.saturating_sub(taken.len())));

    let services = services(status, &snapshot.spec);
    let all_keys = |instances| services.iter().flat_map(move |services| naming::keys(name, instances, services));
    let mut needed: Vec<Key> = all_keys(instances).collect();
    needed.extend(ordinals.iter().flat_map(|ordinal| instance_keys(name, *ordinal)));
    let mut wanted: BTreeSet<Key> = all_keys(MAX_INSTANCES).chain(needed.clone()).collect();
    wanted.extend(context.cache.services(id));
    wanted.remove(&snapshot.record_key());
    wanted.extend(
        ordinals
            .iter()
            .map(|ordinal| Kind::PersistentVolumeClaim.named(names::wal_claim(&names::instance(name, *ordinal)))),
    );
    let found = try_join_all(wanted.into_iter().map(async |key| {
        let object = match context.cache.get(&snapshot.namespace, &key) {
            None if freshness == Freshness::Consistent && needed.contains(&key) => {
                read(&context.client, &snapshot.namespace, &key).await?
            }
            cached => cached,
        };
        Ok::<_, Error>(object.map(|object| (key, object)))
    }));
    Ok(found.await?.into_iter().flatten().collect())
}

/// Nodes are large and change often, so only those under an instance that is silent are read.
async fn lost_nodes(context: &Context, instances: &[Instance<'_>]) -> Result<BTreeMap<String, Loss>, Error> {
    let api = Api::<Node>::all(context.client.clone());
    let silent = instances.iter().filter(|instance| instance.answer.is_none());
    let nodes: BTreeSet<String> = silent.filter_map(|instance| instance.last_node.clone()).collect();
    let losses =
        try_join_all(nodes.into_iter().map(async |name| {
            Ok::<_, Error>(Loss::of(call(api.get_opt(&name)).await?.as_ref()).map(|loss| (name, loss)))
        }));
    Ok(losses.await?.into_iter().flatten().collect())
}

/// A pod that is refused, or a volume that cannot be provisioned, attached or mounted, leaves no trace but an event.
async fn warning(
    context: &Context,
    snapshot: &Snapshot,
    instance: &Instance<'_>,
) -> Result<Option<(String, String)>, Error> {
    let unbound = instance.pvc.iter().chain(&instance.wal_pvc).find(|claim| !claim.is_provisioned());
    let subject = match (&instance.pod, &instance.set, unbound) {
        (None, Some(set), _) if !snapshot.spec.hibernate => &set.metadata,
        (Some(_), _, Some(claim)) => &claim.metadata,
        (Some(pod), _, None) if awaits_kubelet(instance) => &pod.metadata,
        _ => return Ok(None),
    };
    if snapshot.since(subject.creation_timestamp.as_ref()) < GRACE {
        return Ok(None);
    }
    let api = Api::<Event>::namespaced(context.client.clone(), &snapshot.namespace);
    let about = format!("involvedObject.uid={},type=Warning", subject.uid.as_deref().unwrap_or_default());
    let events = call(api.list(&ListParams::default().fields(&about))).await?;
    // The pod has a node by now. The kubelet's time-outs only follow from a failure to attach.
    let causes = events.into_iter().filter(|event| event.reason.as_deref() != Some("FailedScheduling"));
    let is_time_out =
        |event: &Event| event.message.as_ref().is_some_and(|message| message.starts_with("Unable to attach or mount"));
    let newest = causes.max_by_key(|event| (!is_time_out(event), event.last_timestamp.clone()));
    Ok(newest.and_then(|event| Some((instance.name.clone(), event.message?))))
}
