//! One run for one cluster: a poll, a cached check or a reconcile.

use howdah_crds::PostgresCluster;
use howdah_crds::names::is_paused;
use howdah_crds::status::PostgresClusterStatus;
use howdah_planner::accept;
use howdah_planner::model::kind::Kind;
use howdah_planner::model::labels::FINALIZER;
use howdah_planner::model::snapshot::{Deletion, Snapshot};
use howdah_planner::model::view::View;
use howdah_planner::render::plan::Plan;
use howdah_planner::status::requeue::{self, Requeue};
use howdah_planner::status::{self, events, left_alone};
use jiff::Timestamp;
use kube::api::DynamicObject;
use kube::{Api, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::json;

use crate::clients::api::{Error, api, call};
use crate::clients::context::Context;
use crate::clients::failure::Failure;
use crate::clients::observe::{self, Freshness};
use crate::clients::{agents, backups, execute, tokens};
use crate::queue::{ClusterId, Outcome, Task, Ticket};

pub async fn run(context: &Context, ticket: &Ticket) -> Outcome {
    match attempt(context, ticket).await {
        Ok(outcome) => outcome,
        Err(error) if error.is_stale() => Outcome::Postponed,
        Err(error) if error.is_outage() => {
            tracing::warn!("will try again: {error}");
            Outcome::Postponed
        }
        Err(error) if ticket.is_last_chance => {
            tracing::error!("keeps failing, and will be tried only rarely: {error}");
            if let Err(error) = mark_dead(context, &ticket.cluster, &error).await {
                tracing::warn!("cannot say so in the status: {error}");
            }
            Outcome::Failed
        }
        Err(error) => {
            tracing::warn!("will try again: {error}");
            Outcome::Failed
        }
    }
}

async fn attempt(context: &Context, ticket: &Ticket) -> Result<Outcome, Error> {
    let id = &ticket.cluster;
    let sighting = || context.sightings.borrow().get(id).cloned();
    if ticket.task == Task::Poll && agents::says_the_same(&context.cache, id, sighting()).await {
        return Ok(Outcome::Unchanged);
    }
    context.sightings.borrow_mut().remove(id);
    if !context.cache.has(id) {
        return backups::without_cluster(context, id).await;
    }
    if ticket.task < Task::Reconcile
        && let Some(outcome) = cached_check(context, id).await?
    {
        return Ok(outcome);
    }
    reconcile(context, ticket).await
}

/// None unless the cluster is at rest, and there is nothing to write. Whatever the cache lags behind wakes it again.
async fn cached_check(context: &Context, id: &ClusterId) -> Result<Option<Outcome>, Error> {
    let is_quiet = |cluster: &PostgresCluster| {
        let is_left_alone = cluster.metadata.deletion_timestamp.is_none() && !is_paused(cluster.annotations());
        is_left_alone && cluster.status.as_ref().is_some_and(requeue::is_at_rest)
    };
    let Some(cluster) = context.cache.cluster(id).filter(is_quiet) else { return Ok(None) };
    let snapshot = observe::snapshot(context, id, &cluster, Freshness::Cached).await?;
    tokens::supply(context, &snapshot).await;
    let verdict = accept(&snapshot, &context.environment);
    let plan = howdah_planner::plan(&snapshot, verdict.view.as_ref());
    let (Some(view), true) = (&verdict.view, plan.is_empty()) else { return Ok(None) };
    let status = status::status(&snapshot, &verdict, &plan);
    Ok((status == snapshot.status).then(|| conclude(context, id, view, &plan, &status)))
}

async fn reconcile(context: &Context, ticket: &Ticket) -> Result<Outcome, Error> {
    let id = &ticket.cluster;
    let api = Api::<PostgresCluster>::namespaced(context.client.clone(), &id.namespace);
    // Not from the cache: the status holds the accepted spec, and whether there ever was data.
    let is_ours = |cluster: &PostgresCluster| {
        cluster.metadata.deletion_timestamp.is_none()
            || cluster.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
    };
    let Some(mut cluster) = call(api.get_opt(&id.name)).await?.filter(is_ours) else { return Ok(Outcome::Gone) };
    if is_held(context, &cluster).await? {
        let status = left_alone::paused(cluster.status.clone().unwrap_or_default(), Timestamp::now());
        write_status(context, &api, &mut cluster, status).await?;
        let requeue = if cluster.metadata.deletion_timestamp.is_some() { Requeue::Held } else { Requeue::Paused };
        return Ok(Outcome::Done { requeue, is_busy: false });
    }
    let snapshot = observe::snapshot(context, id, &cluster, Freshness::Consistent).await?;
    tokens::supply(context, &snapshot).await;
    let verdict = accept(&snapshot, &context.environment);
    let mut plan = howdah_planner::plan(&snapshot, verdict.view.as_ref());
    if verdict.spec != snapshot.status.accepted_spec {
        // Nothing is made from a spec, or a default image, before it is on record.
        write_status(context, &api, &mut cluster, status::status(&snapshot, &verdict, &plan)).await?;
    }
    let (outcome, background) =
        tokio::join!(execute::plan(context, &cluster, &plan), execute::background(context, &cluster, &snapshot, &plan));
    let mut outcome = outcome?;
    outcome.refusals.retain(|(key, _)| !plan.forgo(key, snapshot.now));
    outcome.failures.retain(|failure| !(failure.is_lasting() && plan.forgo(&failure.key, snapshot.now)));
    if !outcome.failures.is_empty() {
        plan.finalizer = None;
    }
    let has_failed = !outcome.refusals.is_empty() || !outcome.failures.is_empty();
    plan.stalls.extend(outcome.refusals.into_iter().map(|(_, stall)| stall));
    if has_failed && ticket.is_last_chance {
        plan.stalls.extend([left_alone::giving_up()].into_iter().chain(outcome.failures.iter().map(Failure::stall)));
    }
    plan.hindrances.extend(background.refusals.into_iter().map(|(_, refusal)| refusal.message));
    plan.hindrances.extend(background.failures.iter().filter(|failure| failure.is_lasting()).map(Failure::summary));
    let status = status::status(&snapshot, &verdict, &plan);
    write_status(context, &api, &mut cluster, status.clone()).await?;
    if let Some(change) = plan.finalizer {
        execute::finalizer(context, &cluster, change).await?;
        if let Some(warning) = &plan.last_warning {
            execute::publish(context, &cluster.object_ref(&()), warning).await;
        }
    }
    Ok(match &verdict.view {
        _ if has_failed => Outcome::Failed,
        _ if outcome.stale || background.stale => Outcome::Postponed,
        Some(view) => conclude(context, id, view, &plan, &status),
        None => done(&snapshot, None, &plan, &status),
    })
}

/// A pause holds back what `spec.onDelete` asks for, and no deletion in which the operator only has to let go.
async fn is_held(context: &Context, cluster: &PostgresCluster) -> Result<bool, Error> {
    let is_deleted = cluster.metadata.deletion_timestamp.is_some();
    Ok(is_paused(cluster.annotations())
        && (!is_deleted
            || matches!(backups::deletion(context, cluster).await?, Deletion::Alone | Deletion::Foreground)))
}

fn conclude(context: &Context, id: &ClusterId, view: &View, plan: &Plan, status: &PostgresClusterStatus) -> Outcome {
    context.sightings.borrow_mut().insert(id.clone(), agents::Sighting::of(view));
    done(view.snapshot, Some(view), plan, status)
}

async fn write_status(
    context: &Context,
    api: &Api<PostgresCluster>,
    cluster: &mut PostgresCluster,
    status: PostgresClusterStatus,
) -> Result<(), Error> {
    let before = cluster.status.replace(status.clone()).unwrap_or_default();
    if before != status {
        let name = cluster.name_any();
        let written = call(api.replace_status(&name, &execute::signed(), cluster)).await;
        *cluster = written.map_err(|error| Error::Write(Kind::PostgresCluster.named(name), error.into()))?;
        for event in events::events(&before, &status) {
            execute::publish(context, &cluster.object_ref(&()), &event).await;
        }
    }
    Ok(())
}

/// The spec is not parsed, since that may be what fails. The event comes first, since the status may be.
async fn mark_dead(context: &Context, id: &ClusterId, error: &Error) -> Result<(), Error> {
    let api = api::<DynamicObject>(&context.client, Some(&id.namespace), Kind::PostgresCluster);
    let Some(mut cluster) = call(api.get_opt(&id.name)).await? else { return Ok(()) };
    let stored = cluster.data.get("status").map(PostgresClusterStatus::deserialize).transpose();
    let before = stored.map_err(kube::Error::SerdeError)?.unwrap_or_default();
    let after =
        left_alone::dead_letter(before.clone(), &error.to_string(), cluster.metadata.generation, Timestamp::now());
    if before != after {
        for event in events::events(&before, &after) {
            execute::publish(context, &cluster.object_ref(&Kind::PostgresCluster.resource()), &event).await;
        }
        cluster.data["status"] = json!(after);
        call(api.replace_status(&id.name, &execute::signed(), &cluster)).await?;
    }
    Ok(())
}

fn done(snapshot: &Snapshot, view: Option<&View>, plan: &Plan, status: &PostgresClusterStatus) -> Outcome {
    Outcome::Done {
        requeue: requeue::after(snapshot, view, plan, status),
        is_busy: requeue::is_under_way(snapshot, plan, status),
    }
}
