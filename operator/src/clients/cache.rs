//! Watches clusters, backups, restores and the objects with a cluster's label. Of Nodes and StorageClasses it keeps
//! only a few facts.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::stream::{self, LocalBoxStream};
use futures::{Stream, StreamExt};
use howdah_crds::PostgresCluster;
use howdah_crds::names::{self, CLUSTER_LABEL};
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::model::labels::Permit;
use howdah_planner::model::platform::NodeFacts;
use k8s_openapi::api::core::v1::{LimitRange, LimitRangeItem, Node};
use k8s_openapi::api::discovery::v1::EndpointSlice;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Client, Resource, ResourceExt};
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::api::api;
use super::store::{Facts, Packed, Store, Wakes};
use crate::counters::COUNTERS;
use crate::options::Scope;
use crate::queue::{ClusterId, backoff};

/// The server ends each watch after this long, so that one on a dead connection stands out by its silence.
const WATCH_SECONDS: u32 = 45;
pub const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 5);
/// Every kind is listed at once, and a page of each is in memory.
const PAGE_SIZE: u32 = 100;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Table {
    Nodes,
    ExpandableClasses,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Source {
    Objects(Kind),
    Names(Table),
}

impl Source {
    /// Only backups and restores have to wait for the others.
    fn is_essential(&self) -> bool {
        !matches!(self, Self::Objects(kind) if Kind::FOR_BACKUPS.contains(kind))
    }
}

/// Snapshots share it.
type Names<T> = Arc<BTreeMap<String, T>>;

#[derive(Default)]
struct State {
    store: Store,
    nodes: Names<NodeFacts>,
    expandable_classes: Names<()>,
    /// For each [part](Scope::parts), what has never been listed. A namespace that cannot be read holds up no other.
    unlisted: BTreeMap<Option<String>, BTreeSet<Source>>,
}

impl State {
    fn unlisted(&self, namespace: &str) -> impl Iterator<Item = &Source> {
        self.unlisted.get(&None).or_else(|| self.unlisted.get(&Some(namespace.to_owned()))).into_iter().flatten()
    }

    /// No cluster is woken before all that it needs has been listed.
    fn filter(&self, mut wakes: Wakes) -> Wakes {
        wakes.retain(|(cluster, _)| !self.unlisted(&cluster.namespace).any(Source::is_essential));
        wakes
    }

    fn listed(&mut self, part: Option<&str>, source: Source) -> Wakes {
        let Some(left) = self.unlisted.get_mut(&part.map(str::to_owned)) else { return Wakes::new() };
        let is_milestone = left.remove(&source) && (source.is_essential() || left.is_empty());
        if is_milestone && !left.iter().any(Source::is_essential) { self.store.roll_call(part) } else { Wakes::new() }
    }
}

#[derive(Clone, Default)]
pub struct Cache(Rc<RefCell<State>>);

impl Cache {
    /// The cache is kept up only while the stream is polled.
    pub fn watch(client: &Client, scope: &Scope) -> (Self, impl Stream<Item = Wakes> + Unpin + use<>) {
        let (cache, mut watches) = (Self::default(), Vec::new());
        let all = everything();
        // People make these, and need not label them. A slice has the labels of its Service.
        let unlabelled = [Kind::PostgresCluster, Kind::PostgresBackup, Kind::PostgresRestore, Kind::LimitRange];
        let kinds = Kind::BASIC.into_iter().chain(Kind::FOR_BACKUPS).chain([
            Kind::PostgresCluster,
            Kind::EndpointSlice,
            Kind::LimitRange,
        ]);
        for (part, kind) in scope.parts().into_iter().flat_map(|part| kinds.clone().map(move |kind| (part, kind))) {
            let config = if unlabelled.contains(&kind) { all.clone() } else { all.clone().labels(CLUSTER_LABEL) };
            watches.push(cache.keep_objects(api(client, part, kind), config, part.map(str::to_owned), kind));
        }
        if *scope == Scope::Everywhere {
            let expands = |class: StorageClass| (class.allow_volume_expansion == Some(true)).then_some(());
            let cordon = |node: &NodeFacts| node.is_cordoned;
            watches.extend([
                cache.keep_names(
                    client,
                    &all,
                    Table::Nodes,
                    |store| &mut store.nodes,
                    |node: Node| Some(NodeFacts::of(node)),
                    cordon,
                ),
                cache.keep_names(
                    client,
                    &all,
                    Table::ExpandableClasses,
                    |store| &mut store.expandable_classes,
                    expands,
                    |_| false,
                ),
            ]);
        }
        (cache, stream::select_all(watches))
    }

    fn keep_objects(
        &self,
        api: Api<Packed>,
        config: watcher::Config,
        part: Option<String>,
        kind: Kind,
    ) -> LocalBoxStream<'static, Wakes> {
        self.follow(api, config, part.clone(), Source::Objects(kind), move |state, event| match event {
            Event::Init => {
                state.store.begin_listing(part.as_deref(), kind);
                Wakes::new()
            }
            Event::Apply(object) | Event::InitApply(object) => state.store.put(kind, object),
            Event::Delete(it) => state.store.remove(&it.namespace().unwrap_or_default(), &kind.named(it.name_any())),
            Event::InitDone => state.store.end_listing(part.as_deref(), kind),
        })
    }

    /// The clusters on a node are woken when `is_marked` changes for it.
    fn keep_names<K: Watchable + Resource<DynamicType = ()>, T: Clone + PartialEq + 'static>(
        &self,
        client: &Client,
        config: &watcher::Config,
        table: Table,
        names: fn(&mut State) -> &mut Names<T>,
        value: fn(K) -> Option<T>,
        is_marked: fn(&T) -> bool,
    ) -> LocalBoxStream<'static, Wakes> {
        let mut listing = BTreeMap::new();
        self.follow(Api::<K>::all(client.clone()), config.clone(), None, Source::Names(table), move |state, event| {
            let names = names(state);
            let differ = |old: Option<&T>, new: Option<&T>| old.is_some_and(is_marked) != new.is_some_and(is_marked);
            let mut set = |name: String, value: Option<T>| {
                let changed = differ(names.get(&name), value.as_ref()).then(|| name.clone());
                if names.get(&name) != value.as_ref() {
                    let names = Arc::make_mut(names);
                    names.remove(&name);
                    names.extend(value.map(|value| (name, value)));
                }
                Vec::from_iter(changed)
            };
            let changed = match event {
                Event::Apply(object) => set(object.name_any(), value(object)),
                Event::Delete(object) => set(object.name_any(), None),
                Event::Init => {
                    listing.clear();
                    Vec::new()
                }
                Event::InitApply(object) => {
                    let name = object.name_any();
                    listing.extend(value(object).map(|value| (name, value)));
                    Vec::new()
                }
                Event::InitDone => {
                    let old = std::mem::replace(names, std::mem::take(&mut listing).into());
                    old.keys()
                        .chain(names.keys())
                        .filter(|name| differ(old.get(*name), names.get(*name)))
                        .cloned()
                        .collect()
                }
            };
            changed.iter().flat_map(|node| state.store.tenants(node)).collect()
        })
    }

    fn follow<K: Watchable>(
        &self,
        api: Api<K>,
        config: watcher::Config,
        part: Option<String>,
        source: Source,
        mut apply: impl FnMut(&mut State, Event<K>) -> Wakes + 'static,
    ) -> LocalBoxStream<'static, Wakes> {
        let cache = self.clone();
        cache.0.borrow_mut().unlisted.entry(part.clone()).or_default().insert(source);
        let wakes = persistent(api, config).map(move |event| {
            let (mut state, is_whole) = (cache.0.borrow_mut(), matches!(event, Event::InitDone));
            let wakes = apply(&mut state, event);
            let mut wakes = state.filter(wakes);
            if is_whole {
                wakes.extend(state.listed(part.as_deref(), source));
            }
            wakes
        });
        wakes.boxed_local()
    }

    /// How many watches have yet to list their kind for the first time.
    pub fn unlisted(&self) -> usize {
        self.0.borrow().unlisted.values().map(BTreeSet::len).sum()
    }

    /// Whether the kinds that only backups need have been listed too.
    pub fn has_backups(&self, namespace: &str) -> bool {
        self.0.borrow().unlisted(namespace).next().is_none()
    }

    pub fn size(&self) -> (usize, usize) {
        self.0.borrow().store.size()
    }

    pub fn get(&self, namespace: &str, key: &Key) -> Option<Value> {
        self.0.borrow().store.get(namespace, key)?.parse().ok()
    }

    pub fn has(&self, cluster: &ClusterId) -> bool {
        self.0.borrow().store.get(&cluster.namespace, &Kind::PostgresCluster.named(&cluster.name)).is_some()
    }

    pub fn cluster(&self, cluster: &ClusterId) -> Option<PostgresCluster> {
        self.0.borrow().store.get(&cluster.namespace, &Kind::PostgresCluster.named(&cluster.name))?.parse().ok()
    }

    /// Adds a cluster's backups and restores, and those of its objects whose names depend on its spec or on chance.
    pub fn add_others(&self, cluster: &ClusterId, objects: &mut BTreeMap<Key, Value>) {
        use Kind::*;
        let drills = ConfigMap.named(names::drills(&cluster.name));
        for (key, entry) in self.0.borrow().store.of(cluster) {
            let is_wanted = match key.kind {
                ServiceAccount | Role | RoleBinding | Secret | Deployment | NetworkPolicy => true,
                Pod => matches!(entry.facts, Facts::OfTask | Facts::OfPooler),
                kind => Kind::FOR_BACKUPS.contains(&kind) || *key == drills,
            };
            if is_wanted && !objects.contains_key(key) {
                objects.extend(entry.parse().map(|object| (key.clone(), object)));
            }
        }
    }

    pub fn services(&self, cluster: &ClusterId) -> Vec<Key> {
        self.0.borrow().store.of(cluster).map(|(key, _)| key).filter(|key| key.kind == Kind::Service).cloned().collect()
    }

    /// The instances of a cluster that have any object.
    pub fn ordinals(&self, cluster: &ClusterId) -> BTreeSet<usize> {
        let (state, kinds) = (self.0.borrow(), [Kind::PersistentVolumeClaim, Kind::StatefulSet, Kind::Pod]);
        let ordinals = state.store.of(cluster).filter_map(|(key, entry)| match &entry.facts {
            Facts::OfInstance(instance) if kinds.contains(&key.kind) => names::ordinal(&cluster.name, instance),
            _ => None,
        });
        ordinals.collect()
    }

    pub fn slices(&self, cluster: &ClusterId, service: &str) -> Vec<EndpointSlice> {
        let (state, facts) = (self.0.borrow(), Facts::Slice { service: service.to_owned() });
        let slices = state.store.of(cluster).filter(|(_, entry)| entry.facts == facts);
        slices.filter_map(|(_, entry)| entry.parse().ok()).collect()
    }

    pub fn permits_taken(&self, permit: Permit) -> usize {
        self.0.borrow().store.permits_taken(permit)
    }

    pub fn nodes(&self) -> Names<NodeFacts> {
        self.0.borrow().nodes.clone()
    }

    pub fn cordoned_nodes(&self) -> BTreeSet<String> {
        self.nodes().iter().filter(|(_, node)| node.is_cordoned).map(|(name, _)| name.clone()).collect()
    }

    pub fn expandable_classes(&self) -> BTreeSet<String> {
        self.0.borrow().expandable_classes.keys().cloned().collect()
    }

    pub fn zones(&self) -> BTreeMap<String, String> {
        self.nodes().iter().filter_map(|(name, node)| Some((name.clone(), node.zone()?.clone()))).collect()
    }

    pub fn limits(&self, namespace: &str) -> Vec<LimitRangeItem> {
        let state = self.0.borrow();
        let specs =
            state.store.of_kind(namespace, Kind::LimitRange).filter_map(|range| range.parse::<LimitRange>().ok()?.spec);
        specs.flat_map(|spec| spec.limits).collect()
    }
}

pub fn everything() -> watcher::Config {
    watcher::Config::default().timeout(WATCH_SECONDS).page_size(PAGE_SIZE)
}

pub trait Watchable: Resource + Clone + Debug + DeserializeOwned + Send + 'static {}

impl<K: Resource + Clone + Debug + DeserializeOwned + Send + 'static> Watchable for K {}

/// A watch that waits out its errors.
pub fn persistent<K: Watchable>(api: Api<K>, config: watcher::Config) -> impl Stream<Item = Event<K>> {
    let (path, mut failures, mut last) = (api.resource_url().to_owned(), 0_u32, Instant::now());
    watcher::watcher(api, config).filter_map(move |event| {
        let event = event.map_err(|error| {
            // A quiet watch gives no sign of having recovered.
            failures = if last.elapsed() > SILENCE { 1 } else { failures.saturating_add(1) };
            last = Instant::now();
            COUNTERS.watch_errors.inc();
            tracing::warn!(watch = path, "will try again: {error}");
            let is_refused = matches!(&error, watcher::Error::InitialListFailed(kube::Error::Api(status))
                | watcher::Error::WatchStartFailed(kube::Error::Api(status)) if matches!(status.code, 403 | 404));
            (if is_refused { backoff::PATIENT } else { backoff::BRIEF }).wait(failures, rand::random())
        });
        async move {
            if let Err(wait) = &event {
                tokio::time::sleep(*wait).await;
            }
            event.ok()
        }
    })
}
