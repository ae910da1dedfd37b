//! One turn of one cluster: a glance, a review or a pass.

use howdah_crds::PostgresCluster;
use howdah_crds::names::is_paused;
use howdah_crds::status::PostgresClusterStatus;
use jiff::Timestamp;
use kube::api::DynamicObject;
use kube::{Api, Resource, ResourceExt};
use serde::Deserialize;
use serde_json::json;

use super::failure::Failure;
use super::observe::{self, Freshness};
use super::{Context, Error, agents, api, backups, call, execute, tokens};
use crate::agenda::look::{self, Look};
use crate::agenda::{ClusterId, Outcome, Task, Ticket};
use crate::kind::Kind;
use crate::plan::accept::accept;
use crate::plan::departure::FINALIZER;
use crate::plan::{Plan, plan};
use crate::report::{self, pace, standing};
use crate::snapshot::Deletion;
use crate::view::View;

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
    if ticket.task == Task::Glance && agents::says_the_same(context, id).await {
        return Ok(Outcome::Unchanged);
    }
    context.sightings.borrow_mut().remove(id);
    if !context.cache.has(id) {
        return backups::without_cluster(context, id).await;
    }
    if ticket.task < Task::Pass
        && let Some(outcome) = review(context, id).await?
    {
        return Ok(outcome);
    }
    pass(context, ticket).await
}

/// None unless the cluster is at rest, and there is nothing to write. Whatever the cache lags behind wakes it again.
async fn review(context: &Context, id: &ClusterId) -> Result<Option<Outcome>, Error> {
    let is_quiet = |it: &PostgresCluster| {
        let is_left_alone = it.metadata.deletion_timestamp.is_none() && !is_paused(it.annotations());
        is_left_alone && it.status.as_ref().is_some_and(pace::is_at_rest)
    };
    let Some(cluster) = context.cache.cluster(id).filter(is_quiet) else { return Ok(None) };
    let snapshot = observe::snapshot(context, id, &cluster, Freshness::Cached).await?;
    tokens::supply(context, &snapshot).await;
    let verdict = accept(&snapshot, &context.environment);
    let plan = plan(&snapshot, verdict.view.as_ref());
    let Some(view) = verdict.view.as_ref().filter(|_| plan.is_empty()) else { return Ok(None) };
    let status = report::status(&snapshot, &verdict, &plan);
    Ok((status == snapshot.status).then(|| conclude(context, id, view, &plan, &status)))
}

async fn pass(context: &Context, ticket: &Ticket) -> Result<Outcome, Error> {
    let id = &ticket.cluster;
    let api = Api::<PostgresCluster>::namespaced(context.client.clone(), &id.namespace);
    // Not from the cache: the status holds the accepted spec, and whether there ever was data.
    let is_ours = |it: &PostgresCluster| {
        it.metadata.deletion_timestamp.is_none() || it.finalizers().iter().any(|finalizer| finalizer == FINALIZER)
    };
    let Some(mut cluster) = call(api.get_opt(&id.name)).await?.filter(is_ours) else { return Ok(Outcome::Gone) };
    if is_held(context, &cluster).await? {
        let status = standing::paused(cluster.status.clone().unwrap_or_default(), Timestamp::now());
        write_status(context, &api, &mut cluster, status).await?;
        let look = if cluster.metadata.deletion_timestamp.is_some() { Look::Held } else { Look::Paused };
        return Ok(Outcome::Done { look, is_busy: false });
    }
    let snapshot = observe::snapshot(context, id, &cluster, Freshness::Consistent).await?;
    tokens::supply(context, &snapshot).await;
    let verdict = accept(&snapshot, &context.environment);
    let mut plan = plan(&snapshot, verdict.view.as_ref());
    if verdict.spec != snapshot.status.accepted_spec {
        // Nothing is made from a spec, or a default image, before it is on record.
        write_status(context, &api, &mut cluster, report::status(&snapshot, &verdict, &plan)).await?;
    }
    let (outcome, errands) =
        tokio::join!(execute::plan(context, &cluster, &plan), execute::errands(context, &cluster, &snapshot, &plan));
    let mut outcome = outcome?;
    outcome.refusals.retain(|(key, _)| !plan.forgo(key));
    outcome.failures.retain(|failure| !(failure.is_lasting() && plan.forgo(&failure.key)));
    plan.finalizer.take_if(|_| !outcome.failures.is_empty());
    let has_failed = !outcome.refusals.is_empty() || !outcome.failures.is_empty();
    plan.stalls.extend(outcome.refusals.into_iter().map(|(_, stall)| stall));
    if has_failed && ticket.is_last_chance {
        plan.stalls.extend([standing::giving_up()].into_iter().chain(outcome.failures.iter().map(Failure::stall)));
    }
    plan.hindrances.extend(errands.refusals.into_iter().map(|(_, refusal)| refusal.message));
    plan.hindrances.extend(errands.failures.iter().filter(|it| it.is_lasting()).map(Failure::summary));
    let status = report::status(&snapshot, &verdict, &plan);
    write_status(context, &api, &mut cluster, status.clone()).await?;
    if let Some(change) = &plan.finalizer {
        execute::finalizer(context, &cluster, change).await?;
    }
    Ok(match &verdict.view {
        _ if has_failed => Outcome::Failed,
        _ if outcome.stale || errands.stale => Outcome::Postponed,
        Some(view) => conclude(context, id, view, &plan, &status),
        None => look::after(&snapshot, None, &plan, &status),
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
    look::after(view.snapshot, Some(view), plan, status)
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
        for event in report::events(&before, &status) {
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
        standing::dead_letter(before.clone(), &error.to_string(), cluster.metadata.generation, Timestamp::now());
    if before != after {
        for event in report::events(&before, &after) {
            execute::publish(context, &cluster.object_ref(&Kind::PostgresCluster.resource()), &event).await;
        }
        cluster.data["status"] = json!(after);
        call(api.replace_status(&id.name, &execute::signed(), &cluster)).await?;
    }
    Ok(())
}
