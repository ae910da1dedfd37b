//! What the status says when the operator leaves a cluster alone: because it is paused, or keeps failing.

use std::time::Duration;

use howdah_crds::names::{PAUSED_ANNOTATION, RETRY_ANNOTATION};
use howdah_crds::status::{ConditionType, PostgresClusterStatus};
use jiff::Timestamp;

use super::finding::{Finding, sentences};
use crate::decide::stall::{Stall, StallReason};
use crate::model::reason::Reason;

/// How often a dead letter is tried.
pub const DEAD_LETTER_RETRY: Duration = Duration::from_mins(10);

/// No edit has been answered, so the generations stay as they are.
pub fn paused(mut status: PostgresClusterStatus, now: Timestamp) -> PostgresClusterStatus {
    let message = format!(
        "The operator changes nothing, and the rest of this status goes stale, until the annotation \
         {PAUSED_ANNOTATION} is removed."
    );
    set(&mut status, ConditionType::Reconciling, Finding::no(Reason::Paused, message), now);
    status
}

pub fn giving_up() -> Stall {
    StallReason::KeepsFailing.because(format!(
        "The operator keeps failing on this cluster, and now tries it only every {} to {} minutes. To have it try at \
         once, edit the spec or give the annotation {RETRY_ANNOTATION} a new value.",
        DEAD_LETTER_RETRY.as_secs() / 120,
        DEAD_LETTER_RETRY.as_secs() / 60,
    ))
}

/// For a cluster whose reconciles do not get as far as a status.
pub fn dead_letter(
    mut status: PostgresClusterStatus,
    error: &str,
    generation: Option<i64>,
    now: Timestamp,
) -> PostgresClusterStatus {
    // Otherwise Argo CD and Flux would wait for ever.
    status.observed_generation = generation;
    status.dead_letter = true;
    let Stall { reason, message } = giving_up();
    let message = sentences([&message, &format!("The last error: {error}")]);
    set(&mut status, ConditionType::Stalled, Finding::stalled(reason, message), now);
    set(&mut status, ConditionType::Reconciling, Finding::no(Reason::Stalled, "See the condition Stalled."), now);
    status
}

/// An operator has given up on this generation of the spec.
pub fn is_dead_letter(status: &PostgresClusterStatus, generation: Option<i64>) -> bool {
    status.dead_letter && status.observed_generation == generation
}

fn set(status: &mut PostgresClusterStatus, kind: ConditionType, finding: Finding, now: Timestamp) {
    let condition = finding.condition(kind, status, status.observed_generation, now);
    match status.conditions.iter_mut().find(|before| before.type_ == kind.as_str()) {
        Some(before) => *before = condition,
        None => status.conditions.push(condition),
    }
}
