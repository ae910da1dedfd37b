//! The cache's contents, and which clusters each change to them concerns.
//!
//! Objects are kept as JSON text, which takes a tenth of the memory of a tree, and are indexed by cluster, so that a
//! pass costs the same in a fleet of any size.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use howdah_crds::names::{self, CLUSTER_LABEL, INSTANCE_LABEL, RETRY_ANNOTATION, WANTED_LABEL};
use howdah_crds::status::PostgresClusterStatus;
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::model::labels::{COMPONENT_LABEL, Permit, TASK_LABEL, is_pooler};
use howdah_planner::status::left_alone;
use kube::api::{ApiResource, DynamicObject, ObjectMeta};
use kube::core::DynamicResourceScope;
use kube::{Resource, ResourceExt};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;

use crate::queue::{Cause, ClusterId};

const SERVICE_LABEL: &str = "kubernetes.io/service-name";

pub type Wakes = Vec<(ClusterId, Cause)>;

/// An object on its way from a watch. One that Howdah cannot make sense of holds up no other.
#[derive(Clone, Deserialize)]
#[serde(try_from = "DynamicObject")]
pub struct Packed {
    metadata: ObjectMeta,
    json: Box<str>,
}

impl TryFrom<DynamicObject> for Packed {
    type Error = serde_json::Error;

    fn try_from(mut object: DynamicObject) -> serde_json::Result<Self> {
        object.metadata.managed_fields = None;
        Ok(Self { json: serde_json::to_string(&object)?.as_str().into(), metadata: object.metadata })
    }
}

/// It may be a Secret.
impl fmt::Debug for Packed {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name_any())
    }
}

impl Resource for Packed {
    type DynamicType = ApiResource;
    type Scope = DynamicResourceScope;

    fn kind(resource: &ApiResource) -> Cow<'_, str> {
        resource.kind.as_str().into()
    }

    fn group(resource: &ApiResource) -> Cow<'_, str> {
        resource.group.as_str().into()
    }

    fn version(resource: &ApiResource) -> Cow<'_, str> {
        resource.version.as_str().into()
    }

    fn plural(resource: &ApiResource) -> Cow<'_, str> {
        resource.plural.as_str().into()
    }

    fn meta(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn meta_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

pub struct Entry {
    json: Box<str>,
    version: Box<str>,
    clusters: Box<[String]>,
    pub facts: Facts,
    /// A new listing has begun, and has not come to this object.
    is_doubted: bool,
}

/// What must be known of an object without parsing it.
#[derive(PartialEq, Eq)]
pub enum Facts {
    /// `intent` is a digest of all that people say to the operator through the resource.
    Cluster {
        intent: u64,
        at_first_sight: Cause,
    },
    Slice {
        service: String,
    },
    OfInstance(String),
    OfTask,
    OfPooler,
    Other,
}

impl Entry {
    fn new(kind: Kind, object: Packed) -> Self {
        let label = |name: &str| object.labels().get(name).cloned();
        let body = || serde_json::from_str::<Value>(&object.json).unwrap_or_default();
        let clusters = match kind {
            Kind::PostgresCluster => [object.name_any()].into(),
            Kind::PostgresBackup | Kind::PostgresRestore => {
                let spec = &body()["spec"];
                ["cluster", "into"].into_iter().filter_map(|field| spec[field].as_str().map(str::to_owned)).collect()
            }
            _ => label(CLUSTER_LABEL).into_iter().collect(),
        };
        let facts = match kind {
            Kind::PostgresCluster => cluster_facts(&object, &body()["status"]),
            Kind::EndpointSlice => Facts::Slice { service: label(SERVICE_LABEL).unwrap_or_default() },
            _ if label(TASK_LABEL).is_some() => Facts::OfTask,
            Kind::Pod if is_pooler(label(COMPONENT_LABEL).as_deref()) => Facts::OfPooler,
            _ => label(INSTANCE_LABEL).map_or(Facts::Other, Facts::OfInstance),
        };
        let version = object.resource_version().unwrap_or_default().into();
        Self { json: object.json, version, clusters, facts, is_doubted: false }
    }

    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        serde_json::from_str(&self.json)
    }

    fn wakes(&self, namespace: &str, key: &Key) -> Wakes {
        let cause = |cluster: &str| match &self.facts {
            // The Service for writers has no usual name to go by if the spec sets one.
            Facts::Slice { service } => {
                let is_other =
                    ["ro", "r", "pods", "pooler"].iter().any(|suffix| *service == format!("{cluster}-{suffix}"));
                (!is_other).then_some(Cause::Changed)
            }
            _ if *key == Kind::ConfigMap.named(names::leadership(cluster)) => Some(Cause::RecordChanged),
            _ => Some(Cause::Changed),
        };
        self.clusters.iter().filter_map(|name| Some((id(namespace, name), cause(name)?))).collect()
    }
}

fn cluster_facts(object: &Packed, status: &Value) -> Facts {
    let (metadata, notes, mut hasher) = (&object.metadata, object.annotations(), DefaultHasher::new());
    (&metadata.uid, metadata.generation, metadata.deletion_timestamp.is_some()).hash(&mut hasher);
    (names::is_paused(notes), notes.get(RETRY_ANNOTATION)).hash(&mut hasher);
    let status = PostgresClusterStatus::deserialize(status).unwrap_or_default();
    let at_first_sight = match left_alone::is_dead_letter(&status, metadata.generation) {
        true => Cause::ListedAsDead,
        false if status.observed_generation == metadata.generation => Cause::Listed,
        false => Cause::Asked,
    };
    Facts::Cluster { intent: hasher.finish(), at_first_sight }
}

fn id(namespace: &str, name: &str) -> ClusterId {
    ClusterId { namespace: namespace.to_owned(), name: name.to_owned() }
}

#[derive(Default)]
struct Namespace {
    objects: BTreeMap<Key, Entry>,
    by_cluster: BTreeMap<String, BTreeSet<Key>>,
}

#[derive(Default)]
pub struct Store {
    namespaces: BTreeMap<String, Namespace>,
    permits: BTreeSet<(String, Key)>,
}

impl Store {
    pub fn put(&mut self, kind: Kind, object: Packed) -> Wakes {
        let (namespace, key) = (object.namespace().unwrap_or_default(), kind.named(object.name_any()));
        let known = self.namespaces.get_mut(&namespace).and_then(|held| held.objects.get_mut(&key));
        if let Some(known) = known.filter(|known| Some(&*known.version) == object.metadata.resource_version.as_deref())
        {
            known.is_doubted = false;
            return Wakes::new();
        }
        let old = self.take(&namespace, &key);
        let is_permit = |(of, label): (Kind, &str)| of == kind && object.labels().contains_key(label);
        if [Permit::Replacement, Permit::AgentUpdate].map(Permit::mark).into_iter().any(is_permit) {
            self.permits.insert((namespace.clone(), key.clone()));
        }
        let is_request = matches!(kind, Kind::PostgresBackup | Kind::PostgresRestore)
            && old.is_none()
            && !object.labels().contains_key(WANTED_LABEL);
        let new = Entry::new(kind, object);
        let is_unanswered = is_request && new.parse::<Value>().is_ok_and(|request| request["status"].is_null());
        let intent = |entry: &Entry| if let Facts::Cluster { intent, .. } = entry.facts { Some(intent) } else { None };
        let mut wakes = new.wakes(&namespace, &key);
        if is_unanswered || intent(&new) != old.as_ref().and_then(intent) {
            wakes.iter_mut().for_each(|(_, cause)| *cause = Cause::Asked);
        }
        wakes.extend(
            old.filter(|old| old.clusters != new.clusters).iter().flat_map(|entry| entry.wakes(&namespace, &key)),
        );
        let here = self.namespaces.entry(namespace).or_default();
        for cluster in &new.clusters {
            here.by_cluster.entry(cluster.clone()).or_default().insert(key.clone());
        }
        here.objects.insert(key, new);
        wakes
    }

    pub fn remove(&mut self, namespace: &str, key: &Key) -> Wakes {
        let mut wakes = self.take(namespace, key).map(|old| old.wakes(namespace, key)).unwrap_or_default();
        // Otherwise a dead letter would not be forgotten.
        if key.kind == Kind::PostgresCluster {
            wakes.iter_mut().for_each(|(_, cause)| *cause = Cause::Asked);
        }
        wakes
    }

    fn take(&mut self, namespace: &str, key: &Key) -> Option<Entry> {
        let here = self.namespaces.get_mut(namespace)?;
        let old = here.objects.remove(key)?;
        for cluster in &old.clusters {
            if here.by_cluster.get_mut(cluster).is_some_and(|keys| keys.remove(key) && keys.is_empty()) {
                here.by_cluster.remove(cluster);
            }
        }
        if here.objects.is_empty() {
            self.namespaces.remove(namespace);
        }
        self.permits.remove(&(namespace.to_owned(), key.clone()));
        Some(old)
    }

    /// A listing says nothing of what has gone. It is taken in piece by piece, so that nothing is held twice.
    pub fn begin_listing(&mut self, part: Option<&str>, kind: Kind) {
        let covered = self.namespaces.iter_mut().filter(|(name, _)| part.is_none_or(|part| part == *name));
        let objects = covered.flat_map(|(_, here)| &mut here.objects);
        objects.filter(|(key, _)| key.kind == kind).for_each(|(_, entry)| entry.is_doubted = true);
    }

    pub fn end_listing(&mut self, part: Option<&str>, kind: Kind) -> Wakes {
        let gone = self.all(part).filter(|(_, key, entry)| key.kind == kind && entry.is_doubted);
        let gone: Vec<_> = gone.map(|(namespace, key, _)| (namespace.to_owned(), key.clone())).collect();
        gone.iter().flat_map(|(namespace, key)| self.remove(namespace, key)).collect()
    }

    /// Every cluster, and every name of one that a backup or a restore waits for.
    pub fn roll_call(&self, part: Option<&str>) -> Wakes {
        let wakes = |(namespace, key, entry): (&str, &Key, &Entry)| match (key.kind, &entry.facts) {
            (_, Facts::Cluster { at_first_sight, .. }) => vec![(id(namespace, &key.name), *at_first_sight)],
            (Kind::PostgresBackup | Kind::PostgresRestore, _) => {
                entry.clusters.iter().map(|name| (id(namespace, name), Cause::Listed)).collect()
            }
            _ => Wakes::new(),
        };
        self.all(part).flat_map(wakes).collect()
    }

    /// The clusters with a pod on this node.
    pub fn tenants(&self, node: &str) -> Wakes {
        let field = format!(r#""nodeName":"{node}""#);
        let pods = self.all(None).filter(|(_, key, entry)| key.kind == Kind::Pod && entry.json.contains(&field));
        pods.flat_map(|(namespace, key, entry)| entry.wakes(namespace, key)).collect()
    }

    fn all(&self, part: Option<&str>) -> impl Iterator<Item = (&str, &Key, &Entry)> {
        let covered = self.namespaces.iter().filter(move |(name, _)| part.is_none_or(|part| part == *name));
        covered.flat_map(|(name, here)| here.objects.iter().map(move |(key, entry)| (name.as_str(), key, entry)))
    }

    pub fn get(&self, namespace: &str, key: &Key) -> Option<&Entry> {
        self.namespaces.get(namespace)?.objects.get(key)
    }

    pub fn of(&self, cluster: &ClusterId) -> impl Iterator<Item = (&Key, &Entry)> {
        let here = self.namespaces.get(&cluster.namespace);
        let keys = here.and_then(|here| here.by_cluster.get(&cluster.name));
        keys.into_iter().flatten().filter_map(move |key| here?.objects.get_key_value(key))
    }

    /// Whichever cluster they belong to, if any.
    pub fn of_kind(&self, namespace: &str, kind: Kind) -> impl Iterator<Item = &Entry> {
        let from =
            self.namespaces.get(namespace).into_iter().flat_map(move |here| here.objects.range(kind.named("")..));
        from.take_while(move |(key, _)| key.kind == kind).map(|(_, entry)| entry)
    }

    pub fn permits_taken(&self, permit: Permit) -> usize {
        self.permits.iter().filter(|(_, key)| key.kind == permit.mark().0).count()
    }

    /// How many objects there are, and the bytes of their text.
    pub fn size(&self) -> (usize, usize) {
        self.all(None).fold((0, 0), |(count, bytes), (_, _, entry)| (count + 1, bytes + entry.json.len()))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use howdah_planner::template::merge::patch;

    fn object(name: &str, version: u32, fields: Value) -> Packed {
        let mut json =
            json!({"metadata": {"namespace": "sales", "name": name, "resourceVersion": version.to_string()}});
        patch(&mut json, &fields);
        serde_json::from_value(json).unwrap()
    }

    fn of(cluster: &str) -> Value {
        json!({"metadata": {"labels": {CLUSTER_LABEL: cluster}}})
    }

    fn told(wakes: Wakes) -> String {
        wakes.iter().map(|(id, cause)| format!("{} {cause:?}", id.name)).collect::<Vec<_>>().join(", ")
    }

    #[test]
    fn only_what_people_do_to_a_cluster_counts_as_asking() {
        let (mut store, mut fields) = (Store::default(), json!({}));
        let notes = |notes| json!({"metadata": {"annotations": notes}});
        let edits = [
            (json!({"metadata": {"generation": 1}, "spec": "of any shape"}), "Asked"),
            (json!({"status": {"primary": "shop-1"}}), "Changed"),
            (notes(json!({"other": "a", "howdah.dev/paused": "false"})), "Changed"),
            (json!({"metadata": {"generation": 2}}), "Asked"),
            (notes(json!({"howdah.dev/retry": "1"})), "Asked"),
            (notes(json!({"howdah.dev/retry": "2"})), "Asked"),
            (notes(json!({"howdah.dev/paused": "true"})), "Asked"),
        ];
        for (version, (edit, cause)) in (1..).zip(edits) {
            patch(&mut fields, &edit);
            let wakes = store.put(Kind::PostgresCluster, object("shop", version, fields.clone()));
            assert_eq!(told(wakes), format!("shop {cause}"), "{edit}");
        }
        assert_eq!(told(store.remove("sales", &Kind::PostgresCluster.named("shop"))), "shop Asked");
        assert!(store.namespaces.is_empty());
    }

    #[test]
    fn a_persons_new_backup_or_restore_counts_as_asking() {
        let mut store = Store::default();
        for (kind, name, version, mut fields, cause) in [
            (Kind::PostgresRestore, "undo", 1, json!({}), "Asked"),
            (Kind::PostgresRestore, "undo", 2, json!({}), "Changed"),
            (Kind::PostgresBackup, "mine", 1, json!({}), "Asked"),
            (Kind::PostgresBackup, "old", 1, json!({"status": {"phase": "Failed"}}), "Changed"),
            (Kind::PostgresBackup, "first", 1, json!({"metadata": {"labels": {WANTED_LABEL: "a"}}}), "Changed"),
        ] {
            fields["spec"]["cluster"] = "shop".into();
            assert_eq!(told(store.put(kind, object(name, version, fields))), format!("shop {cause}"), "{name}");
        }
    }

    #[test]
    fn a_new_listing_wakes_only_the_clusters_whose_objects_changed_or_went() {
        let mut store = Store::default();
        for name in ["same", "edited", "gone"] {
            store.put(Kind::Secret, object(name, 1, of(name)));
        }
        store.put(Kind::Service, object("other", 1, of("other")));
        store.begin_listing(Some("sales"), Kind::Secret);
        assert_eq!(told(store.put(Kind::Secret, object("same", 1, of("same")))), "");
        assert_eq!(told(store.put(Kind::Secret, object("edited", 2, of("new")))), "new Changed, edited Changed");
        assert_eq!(told(store.end_listing(Some("elsewhere"), Kind::Secret)), "");
        assert_eq!(told(store.end_listing(Some("sales"), Kind::Secret)), "gone Changed");
        let counts = ["same", "edited", "new", "gone", "other"].map(|name| store.of(&id("sales", name)).count());
        assert_eq!(counts, [1, 0, 1, 0, 1]);
    }

    #[test]
    fn turns_nodes_records_and_requests_lead_to_their_clusters() {
        let (mut store, mut pod) = (Store::default(), of("shop"));
        pod["spec"]["nodeName"] = "node-10".into();
        let mut with_permit = pod.clone();
        with_permit["metadata"]["labels"][Permit::AgentUpdate.mark().1] = "true".into();
        store.put(Kind::Pod, object("shop-1-0", 1, with_permit));
        assert_eq!([Permit::AgentUpdate, Permit::Replacement].map(|permit| store.permits_taken(permit)), [1, 0]);
        store.put(Kind::Pod, object("shop-1-0", 2, pod));
        assert_eq!(store.permits_taken(Permit::AgentUpdate), 0);
        assert_eq!(["node-1", "node-10"].map(|node| told(store.tenants(node))), ["", "shop Changed"]);
        assert_eq!(told(store.put(Kind::ConfigMap, object("shop-leadership", 1, of("shop")))), "shop RecordChanged");
        store.put(Kind::PostgresRestore, object("undo", 1, json!({"spec": {"cluster": "shop", "into": "copy"}})));
        assert_eq!(told(store.roll_call(None)), "shop Listed, copy Listed");
    }
}
