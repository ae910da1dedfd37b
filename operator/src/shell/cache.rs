//! Watches clusters, backups, restores and the objects with a cluster's label, and says which cluster each change concerns.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::hash::Hash;
use std::time::Duration;

use futures::stream::{self, BoxStream};
use futures::{FutureExt, Stream, StreamExt};
use howdah_crds::PostgresCluster;
use howdah_crds::names::{self, CLUSTER_LABEL, INSTANCE_LABEL};
use k8s_openapi::api::core::v1::Node;
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{DynamicObject, PartialObjectMeta};
use kube::runtime::reflector::{ObjectRef, Store, store::Writer};
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::kind::{Key, Kind};
use crate::objects::job::TASK_LABEL;
use crate::objects::pod::ZONE_LABEL;
use crate::plan::Turn;

/// The server ends each watch after this long, so that one on a dead connection stands out by its silence.
const WATCH_SECONDS: u32 = 15;
pub const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);

type Changes = BoxStream<'static, ObjectRef<PostgresCluster>>;

pub struct Cache {
    pub clusters: Store<PostgresCluster>,
    objects: BTreeMap<Kind, Store<DynamicObject>>,
    nodes: Store<PartialObjectMeta<Node>>,
    cordoned: Store<PartialObjectMeta<Node>>,
    classes: Store<StorageClass>,
    slices: Store<EndpointSlice>,
}

impl Cache {
    /// The cache is kept up only while the stream is polled.
    pub fn watch(client: &Client) -> (Self, impl Stream<Item = ObjectRef<PostgresCluster>> + use<>) {
        let all = watcher::Config::default().timeout(WATCH_SECONDS);
        let (clusters, cluster_changes) =
            reflect(Api::<PostgresCluster>::all(client.clone()), (), all.clone(), |it| vec![ObjectRef::from_obj(it)]);
        let (nodes, node_changes) =
            reflect(Api::all(client.clone()), (), all.clone().labels(ZONE_LABEL), |_| Vec::new());
        // A slice has the labels of its Service.
        let (slices, slice_changes) = reflect(Api::all(client.clone()), (), all.clone().labels(CLUSTER_LABEL), |it| {
            references(it, routed_cluster(it))
        });
        let (classes, class_changes) = reflect(Api::all(client.clone()), (), all.clone(), |_| Vec::new());
        let mut changes = vec![cluster_changes, node_changes, slice_changes, class_changes];
        let mut objects = BTreeMap::new();
        for kind in Kind::BASIC.into_iter().chain(Kind::FOR_BACKUPS) {
            let api = Api::<DynamicObject>::all_with(client.clone(), &kind.resource());
            let (store, stream) = if is_request(kind) {
                reflect(api, kind.resource(), all.clone(), |it| references(it, named_clusters(it)))
            } else {
                let labelled = all.clone().labels(CLUSTER_LABEL);
                reflect(api, kind.resource(), labelled, |it| references(it, labelled_cluster(it)))
            };
            objects.insert(kind, store);
            changes.push(stream);
        }
        let (pods, unschedulable) = (objects.get(&Kind::Pod).cloned(), all.fields("spec.unschedulable=true"));
        let tenants = move |node: &PartialObjectMeta<Node>| {
            let here = pods.iter().flat_map(Store::state).filter(|it| it.data["spec"]["nodeName"] == node.name_any());
            here.flat_map(|pod| references(&*pod, labelled_cluster(&*pod))).collect()
        };
        let (cordoned, cordons) = reflect(Api::all(client.clone()), (), unschedulable, tenants);
        changes.push(cordons);
        (Self { clusters, objects, nodes, cordoned, classes, slices }, stream::select_all(changes))
    }

    /// Waits for the first listing of the kinds that every cluster needs.
    pub async fn filled(&self) {
        // An error means that the watches are gone, and the operator with them.
        let _ = self.nodes.wait_until_ready().await;
        let _ = self.cordoned.wait_until_ready().await;
        let _ = self.classes.wait_until_ready().await;
        for store in Kind::BASIC.iter().filter_map(|kind| self.objects.get(kind)) {
            let _ = store.wait_until_ready().await;
        }
    }

    /// Whether the other kinds have been listed too.
    pub fn has_backups(&self) -> bool {
        let mut stores = Kind::FOR_BACKUPS.iter().filter_map(|kind| self.objects.get(kind));
        stores.all(|store| store.wait_until_ready().now_or_never().is_some())
    }

    /// A cluster's backups and restores, and those of its objects whose names depend on its spec or on chance.
    pub fn others(&self, namespace: &str, cluster: &str) -> Vec<(Key, Value)> {
        let named = [Kind::ServiceAccount, Kind::Role, Kind::RoleBinding, Kind::Pod];
        let named = named.into_iter().chain([Kind::Secret, Kind::Deployment, Kind::NetworkPolicy]);
        let mut found = Vec::new();
        for kind in Kind::FOR_BACKUPS.into_iter().chain(named) {
            for object in self.objects.get(&kind).into_iter().flat_map(Store::state) {
                let concerns = if is_request(kind) {
                    named_clusters(&object).any(|name| name == cluster)
                } else {
                    labelled_cluster(&*object) == Some(cluster)
                        && (kind != Kind::Pod || object.labels().contains_key(TASK_LABEL))
                };
                if concerns && object.metadata.namespace.as_deref() == Some(namespace) {
                    found.push((kind.named(object.name_any()), json!(*object)));
                }
            }
        }
        let drills = Kind::ConfigMap.named(names::drills(cluster));
        found.extend(self.get(namespace, &drills).map(|object| (drills, object)));
        found
    }

    pub fn services(&self, namespace: &str, cluster: &str) -> impl Iterator<Item = Key> {
        let all = self.objects.get(&Kind::Service).into_iter().flat_map(Store::state);
        all.filter(move |it| {
            it.metadata.namespace.as_deref() == Some(namespace) && labelled_cluster(&**it) == Some(cluster)
        })
        .map(|it| Kind::Service.named(it.name_any()))
    }

    pub fn get(&self, namespace: &str, key: &Key) -> Option<Value> {
        let reference = ObjectRef::new_with(&key.name, key.kind.resource()).within(namespace);
        self.objects.get(&key.kind)?.get(&reference).map(|object| json!(*object))
    }

    /// The instances of a cluster that have any object.
    pub fn ordinals(&self, namespace: &str, cluster: &str) -> BTreeSet<usize> {
        let kinds = [Kind::PersistentVolumeClaim, Kind::StatefulSet, Kind::Pod];
        let objects = kinds.iter().filter_map(|kind| self.objects.get(kind)).flat_map(Store::state);
        let here = objects.filter(|object| object.metadata.namespace.as_deref() == Some(namespace));
        here.filter_map(|object| names::ordinal(cluster, object.labels().get(INSTANCE_LABEL)?)).collect()
    }

    pub fn endpoints(&self, namespace: &str, service: &str) -> Option<BTreeSet<String>> {
        let mut slices = self.slices.state();
        slices.retain(|it| it.metadata.namespace.as_deref() == Some(namespace) && service_of(it) == Some(service));
        let endpoints = slices.iter().flat_map(|slice| &slice.endpoints);
        (!slices.is_empty()).then(|| endpoints.flat_map(|endpoint| endpoint.addresses.clone()).collect())
    }

    pub fn turns_taken(&self, turn: Turn) -> usize {
        let (kind, label) = turn.mark();
        self.objects.get(&kind).into_iter().flat_map(Store::state).filter(|it| it.labels().contains_key(label)).count()
    }

    pub fn cordoned_nodes(&self) -> BTreeSet<String> {
        self.cordoned.state().iter().map(|node| node.name_any()).collect()
    }

    pub fn expandable_classes(&self) -> BTreeSet<String> {
        let classes = self.classes.state();
        classes.iter().filter(|it| it.allow_volume_expansion == Some(true)).map(|class| class.name_any()).collect()
    }

    pub fn zones(&self) -> BTreeMap<String, String> {
        let nodes = self.nodes.state();
        nodes.iter().filter_map(|node| Some((node.name_any(), node.labels().get(ZONE_LABEL)?.clone()))).collect()
    }
}

/// People make these, and need not label them.
fn is_request(kind: Kind) -> bool {
    matches!(kind, Kind::PostgresBackup | Kind::PostgresRestore)
}

fn named_clusters(request: &DynamicObject) -> impl Iterator<Item = &str> {
    ["cluster", "into"].into_iter().filter_map(|field| request.data["spec"][field].as_str())
}

fn labelled_cluster(object: &impl Resource) -> Option<&str> {
    object.labels().get(CLUSTER_LABEL).map(String::as_str)
}

fn service_of(slice: &EndpointSlice) -> Option<&str> {
    slice.labels().get("kubernetes.io/service-name").map(String::as_str)
}

/// The cluster whose Service for writers has this slice. That Service has no usual name to go by if the spec sets one.
fn routed_cluster(slice: &EndpointSlice) -> Option<&str> {
    let service = service_of(slice)?;
    let is_other = |cluster: &str| ["ro", "r", "pods", "pooler"].iter().any(|it| service == format!("{cluster}-{it}"));
    labelled_cluster(slice).filter(|cluster| !is_other(cluster))
}

fn references<'a>(
    object: &impl Resource,
    clusters: impl IntoIterator<Item = &'a str>,
) -> Vec<ObjectRef<PostgresCluster>> {
    let namespace = object.namespace().unwrap_or_default();
    clusters.into_iter().map(|cluster| ObjectRef::new(cluster).within(&namespace)).collect()
}

fn reflect<K>(
    api: Api<K>,
    kind: K::DynamicType,
    config: watcher::Config,
    concerns: impl Fn(&K) -> Vec<ObjectRef<PostgresCluster>> + Send + 'static,
) -> (Store<K>, Changes)
where
    K: Resource + Clone + Debug + DeserializeOwned + Send + Sync + 'static,
    K::DynamicType: Clone + Eq + Hash + Send + Sync,
{
    let plural = K::plural(&kind).into_owned();
    let mut writer = Writer::new(kind);
    let store = writer.as_reader();
    let events = watcher::watcher(api, config).filter_map(move |event| {
        let event = event.inspect_err(|error| tracing::warn!(watch = plural, "will try again: {error}")).ok();
        async {
            if event.is_none() {
                tokio::time::sleep(super::RETRY.mul_f64(1.0 + rand::random::<f64>())).await;
            }
            event
        }
    });
    let changes = events.flat_map(move |event| {
        let event = event.modify(|object| object.meta_mut().managed_fields = None);
        let listed = |writer: &Writer<K>| writer.as_reader().state();
        let before = if matches!(event, Event::InitDone) { listed(&writer) } else { Vec::new() };
        writer.apply_watcher_event(&event);
        stream::iter(match &event {
            Event::Apply(object) | Event::Delete(object) => concerns(object),
            // A listing enters the store only once it is whole, and says nothing of what has gone.
            Event::InitDone => before.iter().chain(&listed(&writer)).flat_map(|object| concerns(object)).collect(),
            Event::Init | Event::InitApply(_) => Vec::new(),
        })
    });
    (store, changes.boxed())
}
