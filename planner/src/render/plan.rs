//! The writes of one reconcile, and what the status is to say of them.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde_json::Value;

use super::object::Object;
use crate::decide::change::rollout::Progress;
use crate::decide::cleanup::Finalizer;
use crate::decide::memory::{Extra, Memory};
use crate::decide::readiness::Readiness;
use crate::decide::reclaim::Reclaim;
use crate::decide::stall::Stall;
use crate::model::kind::{Key, Kind};
use crate::model::labels::Permit;
use crate::model::request::Request;
use crate::model::snapshot::Snapshot;
use crate::template::merge;

/// A cluster that is as it should be gets a plan with no write.
#[derive(Clone, Default)]
pub struct Plan {
    /// A chain stops at its first write that fails. The other chains go on.
    pub chains: Vec<Vec<Step>>,
    /// A chain that takes one of the fleet's permits. It runs only if one is still free.
    pub with_permit: Vec<Step>,
    pub permit: Permit,
    pub background: Vec<BackgroundWrites>,
    /// It is changed after everything else.
    pub finalizer: Option<Finalizer>,
    /// To be published once the finalizer is removed: what a deleted cluster leaves behind.
    pub last_warning: Option<Event>,
    /// The objects whose refusal is no stall, and what each is for.
    pub(super) extras: BTreeMap<Key, Extra>,

    pub progress: Progress,
    /// None while no spec is in force.
    pub readiness: Option<Readiness>,
    pub memory: Memory,
    pub stalls: Vec<Stall>,
    /// What the operator is waiting for, where that may come by itself.
    pub waits: Vec<String>,
    /// What the spec asks for beside the instances, and is not so yet.
    pub unmet: Vec<String>,
    /// The primary has yet to say how the roles and databases are, though clients need not wait for that.
    pub awaits_provisioning: bool,
    /// What keeps backups from running. It is no stall, since the cluster itself is well.
    pub hindrances: Vec<String>,
}

/// A chain for backups or restores. It runs beside the cluster's own, and its failure affects no other.
#[derive(Clone)]
pub struct BackgroundWrites {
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

impl Step {
    pub(super) fn new(key: Key, write: Write) -> Self {
        Self { key, write, event: None }
    }

    pub(super) fn create(Object { key, mut json }: Object) -> Self {
        merge::drop_nulls(&mut json);
        Self::new(key, Write::Create(json))
    }

    /// Deletes the object in the snapshot, and not a later one of its name. A PVC takes a [`Reclaim`], and gets no step here.
    pub(super) fn delete(snapshot: &Snapshot, key: Key) -> Option<Self> {
        if key.kind == Kind::PersistentVolumeClaim { None } else { Self::delete_any(snapshot, key) }
    }

    /// `event` is published with the last step.
    pub(super) fn reclaim(snapshot: &Snapshot, reclaim: &Reclaim, event: Option<Event>) -> Vec<Self> {
        let step = |key: &Key| {
            let event = if Some(key) == reclaim.keys().last() { event.clone() } else { None };
            Some(Self { event, ..Self::delete_any(snapshot, key.clone())? })
        };
        reclaim.keys().iter().filter_map(step).collect()
    }

    /// A PVC must not even have changed, since it may have been bound.
    fn delete_any(snapshot: &Snapshot, key: Key) -> Option<Self> {
        let live = snapshot.own(&key).filter(|live| !live.is_deleted())?;
        let resource_version =
            if key.kind == Kind::PersistentVolumeClaim { live.version().map(str::to_owned) } else { None };
        Some(Self::new(key, Write::Delete { uid: live.uid().map(str::to_owned), resource_version }))
    }

    pub(super) fn announced(self, event: Event) -> Self {
        Self { event: Some(event), ..self }
    }

    pub(super) fn unannounced(self) -> Self {
        Self { event: None, ..self }
    }
}

impl Plan {
    /// It has no write.
    pub fn is_empty(&self) -> bool {
        self.chains.is_empty() && self.with_permit.is_empty() && self.background.is_empty() && self.finalizer.is_none()
    }

    /// Kubernetes has refused this object. Returns whether the cluster does without it.
    pub fn forgo(&mut self, key: &Key, now: Timestamp) -> bool {
        self.extras.get(key).inspect(|extra| self.memory.put_off(**extra, now)).is_some()
    }

    pub(super) fn push(&mut self, chain: impl IntoIterator<Item = Step>) {
        let chain: Vec<Step> = chain.into_iter().collect();
        if !chain.is_empty() {
            self.chains.push(chain);
        }
    }

    /// Each is a chain of its own.
    pub(super) fn push_each(&mut self, steps: impl IntoIterator<Item = Step>) {
        self.chains.extend(steps.into_iter().map(|step| vec![step]));
    }

    pub(super) fn push_background(&mut self, chain: impl IntoIterator<Item = Step>) {
        let steps: Vec<Step> = chain.into_iter().collect();
        if !steps.is_empty() {
            self.background.push(BackgroundWrites { flush: None, steps, request: None });
        }
    }

    /// If one of the steps fails, the request's message says so.
    pub(super) fn push_for(&mut self, request: &Request, chain: impl IntoIterator<Item = Step>) {
        self.background.push(BackgroundWrites {
            flush: None,
            steps: chain.into_iter().collect(),
            request: Some(request.clone()),
        });
    }

    pub(super) fn push_after_flush(&mut self, primary: &str, steps: Vec<Step>) {
        self.background.push(BackgroundWrites { flush: Some(primary.to_owned()), steps, request: None });
    }

    pub(super) fn fall_short(&mut self, stall: Stall) {
        self.unmet.push(stall.message.clone());
        self.stalls.push(stall);
    }

    pub(super) fn touches(&self, key: &Key) -> bool {
        self.chains.iter().flatten().any(|step| step.key == *key)
    }
}
