//! The status, the events that its changes call for, and when to look again.

mod backup;
mod connections;
mod detached;
mod disks;
mod holdings;
pub mod instance;
pub mod pace;
mod ready;
mod replica;
mod returned;
mod slots;
pub mod standing;
mod tolerance;

use howdah_contract::report::ProblemKind;
use howdah_crds::backup_status::Stage;
use howdah_crds::cluster::Durability;
use howdah_crds::status::{ConditionType, InstanceStatus, PostgresClusterStatus};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::{Condition, Time};

use crate::change::{needs, pull, spread, tuning};
use crate::objects::{all_instances_as_text, identity};
use crate::plan::accept::Verdict;
use crate::plan::{Event, Extra, Plan, Progress, Stall, StallReason, replace};
use crate::seat::Seat;
use crate::snapshot::Snapshot;
use crate::version;
use crate::view::{Upgrade, View};

pub use self::pace::{next_look, patience};

const MAX_MESSAGE_BYTES: usize = 4096;
const MOST_FAILED_RESTORES: usize = 50;
const CHANGING: &str = "Changing";
const REPAIRING: &str = "Repairing";
const DEFERRED: &str = "Deferred";
const HIBERNATED: &str = "Hibernated";
const PROVISIONING: &str = "Provisioning";
const REFUSED: &str = "EditRefused";

/// A condition, before it is compared with the last.
#[derive(Clone)]
struct Finding {
    holds: Option<bool>,
    reason: String,
    message: String,
}

impl Finding {
    fn yes(reason: &str, message: impl Into<String>) -> Self {
        Self { holds: Some(true), reason: reason.to_owned(), message: message.into() }
    }

    fn no(reason: &str, message: impl Into<String>) -> Self {
        Self { holds: Some(false), ..Self::yes(reason, message) }
    }

    fn is_true(&self) -> bool {
        self.holds == Some(true)
    }
}

pub fn status(snapshot: &Snapshot, verdict: &Verdict, plan: &Plan) -> PostgresClusterStatus {
    let mut status = snapshot.status.clone();
    status.observed_generation = snapshot.generation;
    status.selector = Some(all_instances_as_text(&snapshot.name));
    status.accepted_spec = verdict.spec.clone();
    status.restore = plan.restore.clone();
    status.failed_restores.extend(plan.failed_restores.iter().cloned());
    status.failed_restores.drain(..status.failed_restores.len().saturating_sub(MOST_FAILED_RESTORES));
    status.provisioned = plan.provisioned.clone();
    if let Some(restore) = plan.restore.as_ref().filter(|restore| restore.stage == Stage::Opening) {
        status.retired_below = Some(restore.boundary);
    }
    if snapshot.deletion.is_some() {
        status.cleanup_started.get_or_insert(seconds(snapshot.now));
    }
    let (backups, [archiving, backed_up]) = backup::report(verdict.view.as_ref(), plan);
    status.backup = backups;
    let mut stalls: Vec<Stall> = verdict.refusal.iter().chain(&plan.stalls).cloned().collect();

    let [ready, healthy, tolerant] = match &verdict.view {
        Some(view) => {
            describe(view, &mut status);
            status.spread_retry_at = spread::retry_at(view, plan.forgone.contains(&Extra::Spread)).map(seconds);
            status.pull_retry_at = pull::retry_at(view, plan.forgone.contains(&Extra::Pull)).map(seconds);
            note_change(view, plan.progress, &mut status);
            stalls.extend(instance_stalls(view, plan.progress));
            let ready = ready::ready(view);
            status.established |= ready.is_true() && view.instances.iter().all(|it| needs::has_current_pod(view, it));
            let healthy = match (healthy(view, &ready, plan), &verdict.refusal) {
                (healthy, Some(refusal)) if healthy.is_true() => Finding::no(REFUSED, &refusal.message),
                (healthy, _) => healthy,
            };
            let healthy = with_oom_kills(view, healthy);
            [ready.clone(), healthy, tolerance::fault_tolerant(view, &ready)]
        }
        None => [(); 3].map(|()| Finding::no("NotStarted", "The spec was refused: see the condition Stalled.")),
    };
    stalls.sort_by_key(|stall| stall.reason);
    stalls.dedup();
    let stalled = match stalls.first() {
        Some(first) => Finding::yes(&format!("{:?}", first.reason), sentences(stalls.iter().map(|it| &it.message))),
        None => Finding::no("NotStalled", ""),
    };
    let none_is_lost = verdict.view.iter().flat_map(View::everyone).all(|it| it.lost_since.is_none());
    let reconciling = if stalled.is_true() {
        Finding::no("Stalled", "See the condition Stalled.")
    } else if (healthy.is_true() || healthy.reason == HIBERNATED) && plan.waits.is_empty() {
        Finding::no("Settled", "")
    } else {
        let is_said = healthy.is_true() || [CHANGING, DEFERRED, HIBERNATED].contains(&healthy.reason.as_str());
        let trouble = (!is_said).then_some(&healthy.message);
        // An edit of a cluster that is well can be what it then waits for, as with a new instance.
        let is_changing = match snapshot.status.condition(ConditionType::Reconciling).map(|it| it.reason.as_str()) {
            Some(CHANGING) => true,
            Some(REPAIRING) => false,
            _ => verdict.spec != snapshot.status.accepted_spec && none_is_lost,
        };
        let reason = match snapshot.deletion {
            Some(_) => "Deleting",
            None if status.restore.is_some() => "Restoring",
            None if !status.established => "Creating",
            None if plan.progress == Progress::Deferred => DEFERRED,
            None if healthy.reason == PROVISIONING => CHANGING,
            None if is_changing || plan.progress != Progress::Done => CHANGING,
            None => REPAIRING,
        };
        Finding::yes(reason, sentences(plan.waits.iter().chain(trouble)))
    };
    status.conditions = [
        (ConditionType::Ready, ready),
        (ConditionType::Healthy, healthy),
        (ConditionType::FaultTolerant, tolerant),
        (ConditionType::SlotsAtRisk, verdict.view.as_ref().map_or(Finding::no("NoneAtRisk", ""), slots::at_risk)),
        (ConditionType::SizeIgnored, disks::size_ignored(verdict.view.as_ref())),
        (ConditionType::DiskLow, disks::low(verdict.view.as_ref())),
        (ConditionType::ConnectionsExhausted, connections::exhausted(verdict.view.as_ref())),
        (ConditionType::Archiving, archiving),
        (ConditionType::BackedUp, backed_up),
        (ConditionType::Reconciling, reconciling),
        (ConditionType::Stalled, stalled),
    ]
    .into_iter()
    .chain(verdict.view.as_ref().and_then(replica::condition).map(|finding| (ConditionType::Replica, finding)))
    .chain(verdict.view.as_ref().and_then(detached::condition).map(|finding| (ConditionType::Detached, finding)))
    .map(|(kind, finding)| condition(snapshot, kind, finding))
    .collect();
    status
}

fn with_oom_kills(view: &View, mut healthy: Finding) -> Finding {
    for kill in view.everyone().filter_map(|it| instance::recent_oom_kill(view, it)) {
        healthy.message = sentences([&healthy.message, &kill]);
    }
    healthy
}

fn note_change(view: &View, progress: Progress, status: &mut PostgresClusterStatus) {
    let snapshot = view.snapshot;
    let all_work = view.instances.iter().all(|instance| view.works(instance));
    let former =
        version::in_status(snapshot).filter(|old| snapshot.status.established && Some(*old) < view.major_version());
    status.former_images.extend(former.map(|version| version.to_string()).zip(snapshot.status.image.clone()));
    let parameters = Some(&view.spec.postgres.parameters).filter(|it| !it.is_empty());
    status.former_parameters.extend(former.zip(parameters).map(|(version, it)| (version.to_string(), it.clone())));
    let is_rolled_out = all_work && view.instances.iter().all(|it| needs::has_current_pod(view, it));
    if !snapshot.status.established || former.is_some() || is_rolled_out {
        status.image = Some(view.running_image().to_owned());
    }
    if status.agent_image.is_none() || all_work && !view.instances.iter().any(|it| needs::has_old_agent(view, it)) {
        status.agent_image = Some(view.agent_image().to_owned());
    }
    let is_same_change = snapshot.status.observed_generation == snapshot.generation && former.is_none();
    let first = status.switchover_epoch.filter(|_| is_same_change);
    status.switchover_epoch = match progress {
        Progress::Switching => first.or(status.epoch),
        Progress::Changing => first,
        Progress::Done | Progress::UpdatingAgents | Progress::Deferred => None,
    };
    let asking = status.switchover_since.take().filter(|_| is_same_change && snapshot.status.epoch == status.epoch);
    status.switchover_since = (progress == Progress::Switching).then(|| asking.unwrap_or(seconds(snapshot.now)));
    let since = status.hibernating_since.take().unwrap_or(seconds(snapshot.now));
    status.hibernating_since = view.hibernates().then_some(since);
}

fn describe(view: &View, status: &mut PostgresClusterStatus) {
    status.durability = Some(view.settings.durability);
    status.run_as_user = Some(identity::default_user(view));
    status.logical_wal = tuning::raises_wal_level(view);
    status.postgres_version = view.major_version().and_then(|version| version.try_into().ok());
    if let Some(restore) = view.snapshot.status.restore.as_ref().filter(|it| it.stage != Stage::Opening) {
        (status.primary, status.incarnation) = (None, Some(restore.old_incarnation.clone()));
    }
    if let Some(record) = &view.record {
        status.primary = view.primary().map(|primary| primary.name.clone());
        status.epoch = record.epoch.0.try_into().ok();
        status.forced_epoch = record.forced.and_then(|epoch| epoch.0.try_into().ok());
        status.incarnation = Some(record.archived_as().to_string());
        status.system_id = record.system_id.as_ref().map(ToString::to_string).or(status.system_id.take());
    }
    let instances = || view.instances.iter();
    status.replicas = instances().map(|it| i32::from(it.pod.is_some())).sum();
    status.ready_instances = instances().map(|it| i32::from(it.answer.is_some_and(|answer| answer.ready))).sum();
    let mut everyone: Vec<_> = view.everyone().collect();
    everyone.sort_by_key(|instance| (Seat::of(instance.ordinal), instance.ordinal));
    status.instances = everyone
        .iter()
        .map(|instance| InstanceStatus {
            name: instance.name.clone(),
            role: view.role(instance),
            phase: instance.phase(),
            voter: view.is_voter(instance),
            node: instance.last_node.clone(),
            lost_since: instance.lost_since.map(Time),
            passed_over: replace::is_passed_over(view, instance),
            oom_killed_at: instance::last_oom_kill(instance).map(|(time, _)| time.clone()),
            replaces: everyone
                .iter()
                .find(|it| Seat::of(it.ordinal) == Seat::of(instance.ordinal) && it.ordinal < instance.ordinal)
                .map(|it| it.name.clone()),
            postgres_version: instance.answer.and_then(|answer| answer.postgres_version.clone()),
            pending_restart: instance.pending_restart().to_vec(),
            progress: instance.answer.and_then(|answer| answer.progress.clone()),
        })
        .collect();
}

fn instance_stalls(view: &View, progress: Progress) -> Vec<Stall> {
    let mut stalls = Vec::new();
    for instance in view.everyone() {
        stalls.extend(instance::stranded(view, instance).map(|message| StallReason::Unschedulable.because(message)));
        stalls.extend(instance::lasting_setback(view, instance).map(|it| StallReason::CannotStart.because(it)));
        if let Some(problem) = instance.answer.and_then(|answer| answer.problem.as_ref()) {
            stalls.extend(match problem.kind() {
                ProblemKind::BadSpec => {
                    Some(StallReason::InvalidSpec.because(refusal_in_words(view, &problem.message)))
                }
                ProblemKind::ForeignData => {
                    Some(StallReason::ForeignData.because(format!("{}: {}", instance.name, problem.message)))
                }
                ProblemKind::Retrying | ProblemKind::FailedVolume | ProblemKind::Unspecified => None,
            });
        }
    }
    let is_updating = view.everyone().any(|it| it.is_updating_agent()) || view.proven_image() != view.settings.image;
    if !view.snapshot.status.established || progress != Progress::Done || is_updating {
        let obstacle = view.everyone().find_map(|it| Some(format!("{} {}", it.name, instance::obstacle(it)?)));
        stalls.extend(obstacle.map(|message| StallReason::CannotStart.because(message)));
    }
    stalls
}

/// The agent does not know that the parameter may be meant for the next version.
fn refusal_in_words(view: &View, refusal: &str) -> String {
    match view.upgrade().filter(|_| refusal.starts_with("spec.postgres.parameters")) {
        Some(Upgrade { from, to, .. }) => {
            format!("{refusal}. PostgreSQL {from} still runs, so set what only {to} takes once the upgrade is done.")
        }
        None => refusal.to_owned(),
    }
}

fn healthy(view: &View, ready: &Finding, plan: &Plan) -> Finding {
    let troubles: Vec<String> = view.everyone().filter_map(|it| instance::trouble(view, it)).collect();
    let (copies, voters) = view.record.as_ref().map_or((0, 0), |it| (it.claim.copies, it.claim.voters.len()));
    let full = view.full_copies();
    if view.hibernates() {
        Finding::no(HIBERNATED, "spec.hibernate is true.")
    } else if !troubles.is_empty() {
        Finding::no("InstancesNotReady", sentences(&troubles))
    } else if !ready.is_true() {
        Finding::no("NotReady", &ready.message)
    } else if let Some(shortfall) = replica::shortfall(view) {
        shortfall
    } else if plan.progress >= Progress::Deferred {
        let message =
            if plan.waits.is_empty() { "The spec is not met yet.".to_owned() } else { sentences(&plan.waits) };
        Finding::no(if plan.progress == Progress::Deferred { DEFERRED } else { CHANGING }, message)
    } else if copies < full || voters != view.instances.len() {
        let message = format!("The record claims {copies} copies on {voters} voters, and the primary is adjusting it.");
        Finding::no("TooFewCopies", message)
    } else if !plan.unmet.is_empty() {
        Finding::no(PROVISIONING, sentences(&plan.unmet))
    } else if view.settings.durability == Durability::Async {
        Finding::yes("AllInstancesReady", "Every instance is up. Durability is Async, so a failover can lose commits.")
    } else {
        Finding::yes("AllInstancesReady", format!("Every instance is up, and each commit is on at least {copies}."))
    }
}

/// The API keeps no fractions, and a status that differs from the stored one would be written at every pass.
fn seconds(time: Timestamp) -> Time {
    Time(Timestamp::from_second(time.as_second()).unwrap_or(time))
}

fn sentences<'a>(parts: impl IntoIterator<Item = &'a String>) -> String {
    let stopped = |part: &String| format!("{}.", part.trim_end().trim_end_matches('.'));
    parts.into_iter().map(stopped).collect::<Vec<_>>().join(" ")
}

fn condition(snapshot: &Snapshot, kind: ConditionType, mut finding: Finding) -> Condition {
    let status = finding.holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
    let unchanged = snapshot.status.condition(kind).filter(|before| before.status == status);
    finding.message.truncate(finding.message.floor_char_boundary(MAX_MESSAGE_BYTES));
    Condition {
        type_: kind.as_str().to_owned(),
        status: status.to_owned(),
        reason: finding.reason,
        message: finding.message,
        observed_generation: snapshot.generation,
        last_transition_time: unchanged.map_or(Time(snapshot.now), |before| before.last_transition_time.clone()),
    }
}

pub fn events(before: &PostgresClusterStatus, after: &PostgresClusterStatus) -> Vec<Event> {
    let mut events = Vec::from_iter(standing::pause_event(before, after));
    if let Some(primary) = after.primary.as_ref().filter(|_| after.primary != before.primary) {
        events.push(Event::normal("NewPrimary", format!("{primary} is the primary.")));
    }
    if let Some(epoch) = after.forced_epoch.filter(|_| after.forced_epoch != before.forced_epoch) {
        events.push(if before.condition(ConditionType::Ready).is_some_and(|it| it.reason == returned::RETURNED) {
            let note =
                format!("The volumes that came back hold the election of epoch {epoch}, which the furthest wins.");
            Event::normal(returned::RETURNED, note)
        } else {
            let note = format!(
                "The election of epoch {epoch} was forced, and may have lost acknowledged commits. An instance that \
                 has them keeps their WAL in the folder given-up of its volume."
            );
            Event::warning("ForcedElection", note)
        });
    }
    for instance in after.instances.iter().filter(|it| it.lost_since.is_some()) {
        if !before.instances.iter().any(|it| it.name == instance.name && it.lost_since.is_some()) {
            let node = instance.node.as_deref().unwrap_or_default();
            events.push(Event::warning("NodeLost", format!("{} has lost its node {node}.", instance.name)));
        }
    }
    for instance in after.instances.iter().filter(|it| it.oom_killed_at.is_some()) {
        if !before.instances.iter().any(|it| it.name == instance.name && it.oom_killed_at == instance.oom_killed_at) {
            let note = format!("{} ran out of memory: the condition Healthy has the remedy.", instance.name);
            events.push(Event::warning("OOMKilled", note));
        }
    }
    if let Some(restore) =
        after.restore.as_ref().filter(|it| before.restore.as_ref().is_none_or(|old| old.stage != it.stage))
    {
        let note = format!("The restore {} is at the stage {:?}.", restore.name, restore.stage);
        events.push(Event::normal("Restoring", note));
    }
    let reconciling = after.condition(ConditionType::Reconciling);
    let is_planned = reconciling.is_some_and(|it| [CHANGING, DEFERRED].contains(&it.reason.as_str()));
    for kind in [ConditionType::Ready, ConditionType::Healthy, ConditionType::Archiving, ConditionType::BackedUp] {
        let note = after.condition(kind).map(|condition| condition.message.clone()).unwrap_or_default();
        match (before.is(kind), after.is(kind)) {
            (false, true) => events.push(Event::normal(kind.as_str(), note)),
            (true, false) if kind == ConditionType::Healthy && (is_planned || pace::all_are_well(after)) => {}
            (true, false) => events.push(Event::warning(&format!("Not{}", kind.as_str()), note)),
            (false, false) | (true, true) => {}
        }
    }
    for kind in [
        ConditionType::SlotsAtRisk,
        ConditionType::SizeIgnored,
        ConditionType::DiskLow,
        ConditionType::ConnectionsExhausted,
        ConditionType::Stalled,
    ] {
        let warning = |status: &PostgresClusterStatus| {
            let condition = status.condition(kind).filter(|_| status.is(kind))?;
            let reason = if kind == ConditionType::Stalled { &condition.reason } else { kind.as_str() };
            Some(Event::warning(reason, condition.message.clone()))
        };
        events.extend(warning(after).filter(|event| warning(before).as_ref() != Some(event)));
    }
    events
}
