//! The events that a change of the status calls for.

use howdah_crds::status::{ConditionType, InstanceStatus, PostgresClusterStatus};

use super::requeue::all_are_well;
use crate::model::reason::Reason;
use crate::render::plan::Event;

pub fn events(before: &PostgresClusterStatus, after: &PostgresClusterStatus) -> Vec<Event> {
    let mut events = Vec::from_iter(pause(before, after));
    events.extend(elections(before, after));
    events.extend(after.instances.iter().filter_map(|instance| lost_node(before, instance)));
    events.extend(after.instances.iter().filter_map(|instance| oom_kill(before, instance)));
    if let Some(restore) = &after.restore
        && before.restore.as_ref().is_none_or(|old| old.stage != restore.stage)
    {
        events.push(Event::normal(
            "Restoring",
            format!("The restore {} is at the stage {:?}.", restore.name, restore.stage),
        ));
    }
    events.extend(transitions(before, after));
    events.extend(warnings(before, after));
    events
}

fn message(status: &PostgresClusterStatus, kind: ConditionType) -> String {
    status.condition(kind).map(|condition| condition.message.clone()).unwrap_or_default()
}

fn pause(before: &PostgresClusterStatus, after: &PostgresClusterStatus) -> Option<Event> {
    match [before, after].map(|status| Reason::of(status, ConditionType::Reconciling) == Some(Reason::Paused)) {
        [false, true] => Some(Event::warning("Paused", message(after, ConditionType::Reconciling))),
        [true, false] => Some(Event::normal("Resumed", "The operator sees to the cluster again.".to_owned())),
        [false, false] | [true, true] => None,
    }
}

fn elections(before: &PostgresClusterStatus, after: &PostgresClusterStatus) -> Vec<Event> {
    let mut events = Vec::new();
    if let (Some(primary), true) = (&after.primary, after.primary != before.primary) {
        events.push(Event::normal("NewPrimary", format!("{primary} is the primary.")));
    }
    if let (Some(epoch), true) = (after.forced_epoch, after.forced_epoch != before.forced_epoch) {
        events.push(if Reason::of(before, ConditionType::Ready) == Some(Reason::VolumesReturned) {
            let note =
                format!("The volumes that came back hold the election of epoch {epoch}, which the furthest wins.");
            Event::normal("VolumesReturned", note)
        } else {
            let note = format!(
                "The election of epoch {epoch} was forced, and may have lost acknowledged commits. An instance that \
                 has them keeps their WAL in the folder given-up of its volume."
            );
            Event::warning("ForcedElection", note)
        });
    }
    events
}

fn lost_node(before: &PostgresClusterStatus, instance: &InstanceStatus) -> Option<Event> {
    let was_lost = before.instances.iter().any(|old| old.name == instance.name && old.lost_since.is_some());
    let note = || format!("{} has lost its node {}.", instance.name, instance.node.as_deref().unwrap_or_default());
    (instance.lost_since.is_some() && !was_lost).then(|| Event::warning("NodeLost", note()))
}

fn oom_kill(before: &PostgresClusterStatus, instance: &InstanceStatus) -> Option<Event> {
    let was_known =
        before.instances.iter().any(|old| old.name == instance.name && old.oom_killed_at == instance.oom_killed_at);
    let note = || format!("{} ran out of memory: the condition Healthy has the remedy.", instance.name);
    (instance.oom_killed_at.is_some() && !was_known).then(|| Event::warning("OOMKilled", note()))
}

/// Of the conditions that are true while all is well.
fn transitions(before: &PostgresClusterStatus, after: &PostgresClusterStatus) -> Vec<Event> {
    let is_planned = matches!(Reason::of(after, ConditionType::Reconciling), Some(Reason::Changing | Reason::Deferred));
    let event = |kind: ConditionType| match (before.is(kind), after.is(kind)) {
        (false, true) => Some(Event::normal(kind.as_str(), message(after, kind))),
        (true, false) if kind == ConditionType::Healthy && (is_planned || all_are_well(after)) => None,
        (true, false) => Some(Event::warning(&format!("Not{}", kind.as_str()), message(after, kind))),
        (false, false) | (true, true) => None,
    };
    let kinds = [ConditionType::Ready, ConditionType::Healthy, ConditionType::Archiving, ConditionType::BackedUp];
    kinds.into_iter().filter_map(event).collect()
}

/// Of those that are false while all is well.
fn warnings(before: &PostgresClusterStatus, after: &PostgresClusterStatus) -> Vec<Event> {
    let warning = |status: &PostgresClusterStatus, kind| {
        let condition = status.condition(kind).filter(|condition| condition.status == "True")?;
        let reason = if kind == ConditionType::Stalled { &condition.reason } else { kind.as_str() };
        Some(Event::warning(reason, condition.message.clone()))
    };
    let kinds = [
        ConditionType::SlotsAtRisk,
        ConditionType::SizeIgnored,
        ConditionType::DiskLow,
        ConditionType::ConnectionsExhausted,
        ConditionType::Stalled,
    ];
    kinds
        .into_iter()
        .filter_map(|kind| warning(after, kind).filter(|event| warning(before, kind).as_ref() != Some(event)))
        .collect()
}
