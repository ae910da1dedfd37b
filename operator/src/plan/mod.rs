//! Decides what to write. A cluster that is as it should be gets an empty plan.

pub mod accept;
mod annotations;
pub mod backup;
mod claims;
pub mod departure;
pub mod drift;
mod hibernation;
pub mod jobs;
mod network;
mod pooler;
mod provision;
mod record;
pub mod replace;
pub mod request;
mod restore;
mod rollout;
pub mod route;
mod upgrade;
mod volumes;
pub mod workload;

use std::collections::BTreeMap;

use departure::Finalizer;
use howdah_crds::backup_status::InPlaceStatus;
use howdah_crds::text::in_words;
use jiff::Timestamp;
use request::Request;
use serde_json::Value;

use crate::change::needs::Need;
use crate::change::{self, Next, moves};
use crate::kind::{Key, Kind};
use crate::objects::merge::drop_nulls;
use crate::objects::pod::AGENT_TURN_LABEL;
use crate::objects::workload::TURN_LABEL;
use crate::objects::{self, Object, shared};
use crate::snapshot::Snapshot;
use crate::view::View;

#[derive(Clone, Default)]
pub struct Plan {
    /// A chain stops at its first write that fails. The other chains go on.
    pub chains: Vec<Vec<Step>>,
    /// A chain that takes one of the fleet's turns. It runs only if one is still free.
    pub in_turn: Vec<Step>,
    pub turn: Turn,
    pub progress: Progress,
    /// The instances that are to get a new pod or image now.
    renewing: Vec<String>,
    pub stalls: Vec<Stall>,
    /// What the operator is waiting for, where that may come by itself.
    pub waits: Vec<String>,
    /// What the spec asks for beside the instances, and is not so yet.
    pub unmet: Vec<String>,
    /// The next `status.provisioned`.
    pub provisioned: Option<String>,
    pub errands: Vec<Errand>,
    /// What keeps backups from running. It is no stall, since the cluster itself is well.
    pub hindrances: Vec<String>,
    /// The next `status.restore`.
    pub restore: Option<InPlaceStatus>,
    /// To be added to `status.failedRestores`.
    pub failed_restores: Vec<String>,
    /// The objects whose refusal is no stall, and what each is for.
    extras: BTreeMap<Key, Extra>,
    /// What the cluster does without for now, since Kubernetes has refused it.
    pub forgone: Vec<Extra>,
    /// It is changed after everything else.
    pub finalizer: Option<Finalizer>,
}

/// What nobody has asked for, and a quota or a policy may forbid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    Spread,
    Pull,
}

/// What only a few clusters may do at once.
#[derive(Clone, Copy, Default)]
pub enum Turn {
    #[default]
    Replacement,
    AgentUpdate,
}

impl Turn {
    /// A turn is this label on an object of this kind, and so outlasts the operator.
    pub fn mark(self) -> (Kind, &'static str) {
        match self {
            Self::Replacement => (Kind::StatefulSet, TURN_LABEL),
            Self::AgentUpdate => (Kind::Pod, AGENT_TURN_LABEL),
        }
    }
}

/// How far the cluster is from its spec.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    #[default]
    Done,
    UpdatingAgents,
    /// Until the maintenance window.
    Deferred,
    Changing,
    Switching,
}

/// A chain for backups or restores. It runs beside the cluster's own, and its failure affects no other.
#[derive(Clone)]
pub struct Errand {
    /// The address of a primary that must first archive all that it has committed.
    pub flush: Option<String>,
    pub steps: Vec<Step>,
    /// Who is told of a refusal. With nobody, it is a hindrance.
    pub request: Option<Request>,
}

#[derive(Clone)]
pub struct Step {
    pub key: Key,
    pub write: Write,
    /// To be published once the write has succeeded.
    pub event: Option<Event>,
}

/// Every write is conditional on what was seen, so a stale snapshot or a second operator can do no harm.
#[derive(Clone)]
pub enum Write {
    Create(Value),
    /// A merge patch that holds its precondition.
    Patch(Value),
    /// The same, for the status of a PostgresBackup or a PostgresRestore.
    Status(Value),
    /// A strategic merge patch that holds its precondition.
    Strategic(Value),
    /// Replaces a StatefulSet or a CronJob, and stamps it with this digest of its spec.
    Reset {
        object: Value,
        digest: String,
    },
    Delete {
        uid: Option<String>,
        resource_version: Option<String>,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Event {
    pub warning: bool,
    pub reason: String,
    pub note: String,
}

impl Event {
    pub fn normal(reason: &str, note: String) -> Self {
        Self { warning: false, reason: reason.to_owned(), note }
    }

    pub fn warning(reason: &str, note: String) -> Self {
        Self { warning: true, ..Self::normal(reason, note) }
    }
}

/// Something that only a person can put right.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stall {
    pub reason: StallReason,
    pub message: String,
}

/// The gravest comes first, and gives the condition its reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum StallReason {
    DataLost,
    LastCopy,
    ConflictingData,
    ForeignData,
    NewerRecord,
    NameTaken,
    InvalidSpec,
    EditNotApplied,
    KeepsFailing,
    WriteRefused,
    CannotStart,
    Unschedulable,
    CannotSwitchOver,
    CannotUpgrade,
}

impl StallReason {
    pub fn because(self, message: impl Into<String>) -> Stall {
        Stall { reason: self, message: message.into() }
    }
}

impl Step {
    fn new(key: Key, write: Write) -> Self {
        Self { key, write, event: None }
    }

    fn create(Object { key, mut json }: Object) -> Self {
        drop_nulls(&mut json);
        Self::new(key, Write::Create(json))
    }

    /// Deletes the object in the snapshot, and not a later one of its name. A claim must not even have changed, since
    /// it may have been bound.
    fn delete(snapshot: &Snapshot, key: Key) -> Option<Self> {
        let metadata = &snapshot.own(&key)?["metadata"];
        let text = |field: &str| metadata[field].as_str().map(str::to_owned);
        let resource_version = text("resourceVersion").filter(|_| key.kind == Kind::PersistentVolumeClaim);
        let write = Write::Delete { uid: text("uid"), resource_version };
        metadata["deletionTimestamp"].is_null().then(|| Self::new(key, write))
    }

    fn announced(self, event: Event) -> Self {
        Self { event: Some(event), ..self }
    }
}

impl Plan {
    /// It has no write.
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.in_turn.is_empty() && self.errands.is_empty() && self.finalizer.is_none()
    }

    /// Kubernetes has refused this object. Returns whether the cluster does without it.
    pub fn forgo(&mut self, key: &Key) -> bool {
        let extra = self.extras.get(key).copied();
        self.forgone.extend(extra);
        extra.is_some()
    }

    fn push(&mut self, chain: impl IntoIterator<Item = Step>) {
        let chain: Vec<Step> = chain.into_iter().collect();
        if !chain.is_empty() {
            self.chains.push(chain);
        }
    }

    fn run(&mut self, errand: impl IntoIterator<Item = Step>) {
        let steps: Vec<Step> = errand.into_iter().collect();
        if !steps.is_empty() {
            self.errands.push(Errand { flush: None, steps, request: None });
        }
    }

    fn fall_short(&mut self, stall: Stall) {
        self.unmet.push(stall.message.clone());
        self.stalls.push(stall);
    }

    fn touches(&self, key: &Key) -> bool {
        self.chains.iter().flatten().any(|step| step.key == *key)
    }
}

/// `view` is None while no spec has been accepted.
pub fn plan(snapshot: &Snapshot, view: Option<&View>) -> Plan {
    let mut plan = Plan::default();
    if view.is_none() && !snapshot.status.established {
        let absence = format!("The spec of the cluster {} was refused: see its condition Stalled.", snapshot.name);
        plan = without_cluster(&snapshot.objects, &snapshot.name, &absence, snapshot.now);
    }
    (plan.restore, plan.finalizer) = (snapshot.status.restore.clone(), departure::finalizer(snapshot, view));
    plan.provisioned = snapshot.status.provisioned.clone();
    match view {
        Some(view) if snapshot.deletion.is_some() => departure::plan(view, &mut plan),
        Some(view) => {
            match restore::in_place::plan(view, &mut plan) {
                Upkeep::None => {}
                _ if !has_its_names(view, &mut plan) => return plan,
                Upkeep::AsItIs => keep_as_it_is(view, &mut plan),
                Upkeep::Full => keep(view, &mut plan),
            }
            if snapshot.sees_backups {
                backup::plan(view, &mut plan);
                restore::plan(view, &mut plan);
            }
        }
        None => {}
    }
    plan
}

/// For the backups and restores among `objects`, when the cluster `name` cannot serve them.
pub fn without_cluster(objects: &BTreeMap<Key, Value>, name: &str, absence: &str, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    backup::without_cluster(objects, absence, now, &mut plan);
    restore::without_cluster(objects, name, absence, now, &mut plan);
    plan
}

/// The objects whose names follow from the spec or from other objects, and which a snapshot must hold if they exist.
pub fn lookups(view: &View) -> Vec<Key> {
    let mut keys = vec![Kind::ServiceAccount.named(view.account())];
    keys.extend(view.source_key().into_iter().chain(view.restore_claim_key()));
    keys.extend(moves::successors_due(view).flat_map(|ordinal| objects::instance_keys(view.name(), ordinal)));
    // The cache lacks a stranger's claim.
    let ordinals = view.everyone().map(|it| it.ordinal).chain(moves::successors_due(view));
    let instances = ordinals.map(|ordinal| view.snapshot.instance(ordinal));
    keys.extend(instances.filter(|it| view.has_wal_volume(it)).map(|it| it.wal_claim_key()));
    [keys, provision::lookups(view), network::lookups(view)].concat()
}

/// The same for what only backups and restores need.
pub fn backup_lookups(view: &View) -> Vec<Key> {
    [backup::lookups(view), restore::lookups(view)].concat()
}

fn has_its_names(view: &View, plan: &mut Plan) -> bool {
    let mut taken = objects::keys(view.name(), view.settings.instances, &view.settings.services);
    taken.extend(view.everyone().flat_map(|instance| objects::instance_keys(view.name(), instance.ordinal)));
    taken.extend(view.everyone().filter(|it| view.has_wal_volume(it)).map(|it| it.wal_claim_key()));
    taken.retain(|key| view.snapshot.is_foreign(key));
    if !taken.is_empty() {
        let remedy = claims::adoption(view, &taken)
            .unwrap_or_else(|| "Delete what is in the way, or give the cluster another name.".to_owned());
        plan.stalls.push(StallReason::NameTaken.because(format!(
            "Howdah needs the name of {}, which it did not make, and changes nothing meanwhile. {remedy}",
            in_words(&taken)
        )));
    }
    taken.is_empty()
}

/// How much of the usual plan applies beside a restore.
#[derive(Clone, Copy)]
enum Upkeep {
    None,
    AsItIs,
    Full,
}

/// Keeps the instances that there are running, for their final flush. None is added, removed or changed.
fn keep_as_it_is(view: &View, plan: &mut Plan) {
    keep_shared(view, plan);
    view.everyone().for_each(|instance| workload::keep(view, instance, plan));
}

fn keep_shared(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let ensure = |object: &Object| drift::ensure(snapshot, object);
    plan.push(route::step(view));
    route::nudge_others(view).into_iter().for_each(|step| plan.push([step]));
    plan.push(annotations::step(view));
    record::plan(view, plan);
    provision::plan(view, plan);
    network::plan(view, plan);
    for object in shared::all(view).iter().filter(|object| !snapshot.is_foreign(&object.key)) {
        plan.push(ensure(object));
    }
    if view.settings.instances == 1 {
        plan.push(Step::delete(snapshot, Kind::PodDisruptionBudget.named(view.name())));
    }
}

fn keep(view: &View, plan: &mut Plan) {
    keep_shared(view, plan);
    if view.hibernates() {
        hibernation::plan(view, plan);
    } else {
        let next = change::next(view);
        if let Next::Renew(all) = &next {
            plan.renewing =
                all.iter().filter(|(_, need)| *need != Need::Restart).map(|(it, _)| it.name.clone()).collect();
        }
        rollout::plan(view, &next, plan);
        workload::plan(view, plan);
        volumes::release(view, plan);
        replace::plan(view, plan);
    }
    restore::set_aside::plan(view, plan);
}
