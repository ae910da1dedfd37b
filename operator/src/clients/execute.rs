//! Makes one attempt at each write of a plan.

use anyhow::Context as _;
use futures::future::{join_all, try_join_all};
use howdah_crds::PostgresCluster;
use howdah_crds::names::CLUSTER_LABEL;
use howdah_planner::decide::cleanup::Finalizer;
use howdah_planner::decide::stall::{Stall, StallReason};
use howdah_planner::model::kind::{Key, Kind};
use howdah_planner::model::labels::{FINALIZER, Permit, STAMP_ANNOTATION};
use howdah_planner::model::naming::fingerprint;
use howdah_planner::model::snapshot::Snapshot;
use howdah_planner::render::patch::stamp;
use howdah_planner::render::plan::{BackgroundWrites, Event, Plan, Step, Write};
use k8s_openapi::api::core::v1::ObjectReference;
use kube::api::{DeleteParams, DynamicObject, ListParams, Patch, PatchParams, PostParams, Preconditions};
use kube::runtime::events::{self, EventType};
use kube::{Api, Resource, ResourceExt};
use serde_json::{Value, json};

use super::agents;
use super::api::{Error, api, call};
use super::context::Context;
use super::failure::Failure;

const FIELD_MANAGER: &str = "howdah-operator";
const MAX_NOTE_BYTES: usize = 1024;

#[derive(Default)]
pub struct Outcome {
    /// Some write found that the snapshot no longer holds.
    pub stale: bool,
    pub refusals: Vec<(Key, Stall)>,
    /// Writes that hung or met an error. The next may well succeed, so only a dead letter's make a stall.
    pub failures: Vec<Failure>,
}

impl Outcome {
    fn add(&mut self, other: Self) {
        self.stale |= other.stale;
        self.refusals.extend(other.refusals);
        self.failures.extend(other.failures);
    }
}

/// Pods come last, so that a new one does not back off for want of its account or its Secrets.
pub async fn plan(context: &Context, cluster: &PostgresCluster, plan: &Plan) -> Result<Outcome, Error> {
    let (last, first): (Vec<_>, Vec<_>) =
        plan.chains.iter().partition(|chain| chain.iter().any(|step| step.key.kind == Kind::StatefulSet));
    let mut outcome = Outcome::default();
    for stage in [first, last] {
        for one in try_join_all(stage.into_iter().map(|steps| chain(context, cluster, steps))).await? {
            outcome.add(one);
        }
    }
    if !plan.with_permit.is_empty() {
        outcome.add(with_permit(context, cluster, plan.permit, &plan.with_permit).await?);
    }
    Ok(outcome)
}

/// The refusals and failures are those that no PostgresBackup or PostgresRestore has been told of.
pub async fn background(context: &Context, cluster: &PostgresCluster, snapshot: &Snapshot, plan: &Plan) -> Outcome {
    let mut outcome = Outcome::default();
    for one in join_all(plan.background.iter().map(|writes| in_background(context, cluster, snapshot, writes))).await {
        match one {
            Ok(one) => outcome.add(one),
            Err(error) => tracing::warn!("will try again: {error:#}"),
        }
    }
    outcome
}

async fn in_background(
    context: &Context,
    cluster: &PostgresCluster,
    snapshot: &Snapshot,
    writes: &BackgroundWrites,
) -> anyhow::Result<Outcome> {
    if let Some(address) = &writes.flush {
        agents::flush(snapshot, address).await.context("the primary has not archived its WAL")?;
    }
    let outcome = chain(context, cluster, &writes.steps).await?;
    let refusal = outcome.refusals.first().map(|(_, it)| it.message.clone());
    Ok(match writes.request.as_ref().zip(refusal.or_else(|| outcome.failures.first().map(Failure::summary))) {
        Some((request, message)) => chain(context, cluster, request.say(&message).as_slice()).await?,
        None => outcome,
    })
}

pub async fn finalizer(context: &Context, cluster: &PostgresCluster, change: Finalizer) -> Result<(), Error> {
    let mut finalizers: Vec<&str> =
        cluster.finalizers().iter().map(String::as_str).filter(|finalizer| *finalizer != FINALIZER).collect();
    finalizers.extend((change == Finalizer::Add).then_some(FINALIZER));
    let patch = json!({"metadata": {"resourceVersion": cluster.resource_version(), "finalizers": finalizers}});
    let step = Step { key: Kind::PostgresCluster.named(cluster.name_any()), write: Write::Patch(patch), event: None };
    write(context, &cluster.namespace().unwrap_or_default(), &step).await
}

/// Passes run side by side and the cache lags, so the turns are counted again, from a consistent read.
async fn with_permit(
    context: &Context,
    cluster: &PostgresCluster,
    permit: Permit,
    steps: &[Step],
) -> Result<Outcome, Error> {
    let (_alone, (kind, label)) = (context.permits.lock().await, permit.mark());
    let marked = ListParams::default().labels(&format!("{CLUSTER_LABEL},{label}"));
    let lists = context.scope.parts().into_iter().map(async |part| {
        match call(api::<DynamicObject>(&context.client, part, kind).list_metadata(&marked)).await {
            // A named namespace may be gone, and its Role with it.
            Err(error) if part.is_some() && error.status().is_some_and(|status| status.is_forbidden()) => {
                Ok(Vec::new())
            }
            outcome => outcome.map(|list| list.items),
        }
    });
    let taken = try_join_all(lists).await?.concat();
    let ours = taken.iter().any(|permit| {
        permit.namespace() == cluster.namespace()
            && permit.labels().get(CLUSTER_LABEL) == cluster.metadata.name.as_ref()
    });
    if ours || taken.len() >= Permit::COUNT {
        return Ok(Outcome { stale: true, ..Outcome::default() });
    }
    chain(context, cluster, steps).await
}

async fn chain(context: &Context, cluster: &PostgresCluster, steps: &[Step]) -> Result<Outcome, Error> {
    for step in steps {
        if let Err(error) = write(context, &cluster.namespace().unwrap_or_default(), step).await {
            return match error.status() {
                _ if error.is_stale() => Ok(Outcome { stale: true, ..Outcome::default() }),
                Some(status) if matches!(status.code, 400 | 403 | 413 | 422) => {
                    let message = format!("Kubernetes refused {}: {}", step.key, status.message);
                    tracing::warn!("{message}");
                    let refusals = vec![(step.key.clone(), StallReason::WriteRefused.because(message))];
                    Ok(Outcome { refusals, ..Outcome::default() })
                }
                _ if error.is_outage() => Err(error),
                _ => {
                    tracing::warn!("will try again: {error}");
                    Ok(Outcome { failures: vec![Failure::new(&step.key, &error)], ..Outcome::default() })
                }
            };
        }
        if let Some(event) = &step.event {
            publish(context, &cluster.object_ref(&()), event).await;
        }
    }
    Ok(Outcome::default())
}

/// Names the operator in an object's `managedFields`.
pub fn signed() -> PostParams {
    PostParams { field_manager: Some(FIELD_MANAGER.to_owned()), ..PostParams::default() }
}

pub async fn write(context: &Context, namespace: &str, step: &Step) -> Result<(), Error> {
    send(context, namespace, step).await.map_err(|error| Error::Write(step.key.clone(), error.into()))
}

async fn send(context: &Context, namespace: &str, step: &Step) -> Result<(), Error> {
    let api = Api::<DynamicObject>::namespaced_with(context.client.clone(), namespace, &step.key.kind.resource());
    let name = &step.key.name;
    let params = signed();
    let patch = PatchParams { field_manager: params.field_manager.clone(), ..PatchParams::default() };
    let typed = |json: &Value| serde_json::from_value(json.clone()).map_err(kube::Error::SerdeError);
    let done = match &step.write {
        Write::Create(object) => call(api.create(&params, &typed(object)?)).await.map(|_| "created")?,
        Write::Patch(changes) => call(api.patch(name, &patch, &Patch::Merge(changes))).await.map(|_| "patched")?,
        Write::Strategic(changes) => {
            call(api.patch(name, &patch, &Patch::Strategic(changes))).await.map(|_| "patched")?
        }
        Write::Status(changes) => {
            call(api.patch_status(name, &patch, &Patch::Merge(changes))).await.map(|_| "updated the status of")?
        }
        Write::Reset { object, digest } => {
            // The generation that is expected, so that a second write is seldom needed.
            let (mut object, expected) = (object.clone(), object["metadata"]["generation"].as_i64().unwrap_or(0) + 1);
            object["metadata"]["annotations"][STAMP_ANNOTATION] = stamp(digest, expected).into();
            let written = call(api.replace(name, &params, &typed(&object)?)).await?.metadata;
            if written.generation != Some(expected) {
                let stamped = json!({"metadata": {
                    "resourceVersion": written.resource_version,
                    "annotations": {STAMP_ANNOTATION: stamp(digest, written.generation.unwrap_or(0))},
                }});
                call(api.patch(name, &patch, &Patch::Merge(stamped))).await?;
            }
            "replaced"
        }
        Write::Delete { uid, resource_version } => {
            let seen = Preconditions { uid: uid.clone(), resource_version: resource_version.clone() };
            call(api.delete(name, &DeleteParams::background().preconditions(seen))).await.map(|_| "deleted")?
        }
    };
    tracing::info!("{done} {}", step.key);
    Ok(())
}

/// An event that cannot be published is only logged.
pub async fn publish(context: &Context, cluster: &ObjectReference, event: &Event) {
    tracing::info!(reason = event.reason, "{}", event.note);
    let published = events::Event {
        type_: if event.warning { EventType::Warning } else { EventType::Normal },
        reason: event.reason.clone(),
        note: event.note.get(..event.note.floor_char_boundary(MAX_NOTE_BYTES)).map(str::to_owned),
        // The recorder folds events that differ only in their notes into the first of them.
        action: format!("Reconcile-{}", fingerprint(&event.note)),
        secondary: None,
    };
    if let Err(error) = call(context.recorder.publish(&published, cluster)).await {
        tracing::warn!("cannot publish an event: {error}");
    }
}
