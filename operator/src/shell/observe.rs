//! Takes a snapshot, in the order that the plan's safety depends on: objects, then agents, then the record.

use std::collections::BTreeMap;

use futures::future::try_join_all;
use howdah_crds::PostgresCluster;
use howdah_crds::cluster::MAX_INSTANCES;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::Event;
use kube::api::{DynamicObject, ListParams};
use kube::{Api, ResourceExt};
use serde_json::{Value, json};

use super::{Context, Error, agents, call};
use crate::kind::{Key, Kind};
use crate::objects::keys;
use crate::snapshot::{Instance, Snapshot};

/// How long Kubernetes gets to make a pod or bind a claim before its events are searched for the reason.
const GRACE: SignedDuration = SignedDuration::from_secs(3);

pub async fn snapshot(context: &Context, cluster: &PostgresCluster) -> Result<Snapshot, Error> {
    let mut snapshot = Snapshot {
        now: Timestamp::now(),
        name: cluster.name_any(),
        namespace: cluster.namespace().unwrap_or_default(),
        uid: cluster.uid().unwrap_or_default(),
        generation: cluster.metadata.generation,
        spec: cluster.spec.clone(),
        status: cluster.status.clone().unwrap_or_default(),
        objects: BTreeMap::new(),
        answers: BTreeMap::new(),
        warnings: BTreeMap::new(),
        zones: context.cache.zones(),
    };
    snapshot.objects = objects(context, &snapshot).await?;
    let instances: Vec<Instance> = (1..=MAX_INSTANCES).map(|ordinal| snapshot.instance(ordinal)).collect();
    let warnings = try_join_all(instances.iter().map(|instance| warning(context, &snapshot, instance)));
    let (answers, warnings) = tokio::join!(agents::ask_all(&snapshot, &instances), warnings);
    snapshot.answers = answers;
    snapshot.warnings = warnings?.into_iter().flatten().collect();
    let key = snapshot.record_key();
    if let Some(record) = read(context, &snapshot.namespace, &key).await? {
        snapshot.objects.insert(key, record);
    }
    Ok(snapshot)
}

/// Everything but the record. The cache can lag, and lacks what has no label, so it is not trusted to say that an
/// object which matters is absent.
async fn objects(context: &Context, snapshot: &Snapshot) -> Result<BTreeMap<Key, Value>, Error> {
    let status = &snapshot.status;
    let accepted = status.accepted_spec["instances"].as_i64().unwrap_or(0);
    let may_accept = (!status.established || accepted == 0) && json!(snapshot.spec) != status.accepted_spec;
    let instances = if may_accept { accepted.max(snapshot.spec.instances.into()) } else { accepted };
    let needed = keys(&snapshot.name, usize::try_from(instances).unwrap_or(0));
    let wanted = keys(&snapshot.name, MAX_INSTANCES).into_iter().filter(|key| *key != snapshot.record_key());
    let found = try_join_all(wanted.map(async |key| {
        let matters = needed.contains(&key) || may_accept && key.kind == Kind::PersistentVolumeClaim;
        let object = match context.cache.get(&snapshot.namespace, &key) {
            None if matters => read(context, &snapshot.namespace, &key).await?,
            cached => cached,
        };
        Ok::<_, Error>(object.map(|object| (key, object)))
    }));
    Ok(found.await?.into_iter().flatten().collect())
}

async fn read(context: &Context, namespace: &str, key: &Key) -> Result<Option<Value>, Error> {
    let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), namespace, &key.kind.resource());
    Ok(call(api.get_opt(&key.name)).await?.map(|object| json!(object)))
}

/// A pod that is refused, or a volume that cannot be provisioned, leaves no trace but an event.
async fn warning(
    context: &Context,
    snapshot: &Snapshot,
    instance: &Instance<'_>,
) -> Result<Option<(String, String)>, Error> {
    let subject = match (&instance.pod, &instance.set, &instance.claim) {
        (None, Some(set), _) => &set.metadata,
        (Some(_), _, Some(claim)) if !instance.is_provisioned() => &claim.metadata,
        _ => return Ok(None),
    };
    if snapshot.since(subject.creation_timestamp.as_ref()) < GRACE {
        return Ok(None);
    }
    let api = Api::<Event>::namespaced(context.client.clone(), &snapshot.namespace);
    let about = format!("involvedObject.uid={},type=Warning", subject.uid.as_deref().unwrap_or_default());
    let events = call(api.list(&ListParams::default().fields(&about))).await?;
    let newest = events.into_iter().max_by_key(|event| event.last_timestamp.clone());
    Ok(newest.and_then(|event| Some((instance.name.clone(), event.message?))))
}
