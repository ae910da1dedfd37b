//! A condition, before it is compared with the last.

use howdah_crds::status::{ConditionType, PostgresClusterStatus};
use jiff::Timestamp;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;

use crate::decide::stall::StallReason;
use crate::model::reason::Reason;
use crate::model::snapshot::seconds;

const MAX_MESSAGE_BYTES: usize = 4096;

#[derive(Clone)]
pub struct Finding {
    holds: Option<bool>,
    reason: String,
    pub message: String,
}

impl Finding {
    pub fn yes(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: Some(true), reason: reason.to_string(), message: message.into() }
    }

    pub fn no(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: Some(false), ..Self::yes(reason, message) }
    }

    pub fn unknown(reason: Reason, message: impl Into<String>) -> Self {
        Self { holds: None, ..Self::yes(reason, message) }
    }

    pub fn stalled(reason: StallReason, message: String) -> Self {
        Self { holds: Some(true), reason: format!("{reason:?}"), message }
    }

    /// What the status said last, unless that was Unknown.
    pub fn last(status: &PostgresClusterStatus, kind: ConditionType) -> Option<Self> {
        let last = status.condition(kind).filter(|last| last.status != "Unknown")?;
        Some(Self { holds: Some(last.status == "True"), reason: last.reason.clone(), message: last.message.clone() })
    }

    pub fn is_true(&self) -> bool {
        self.holds == Some(true)
    }

    pub fn has_reason(&self, reason: Reason) -> bool {
        self.reason == reason.to_string()
    }

    pub fn condition(
        mut self,
        kind: ConditionType,
        before: &PostgresClusterStatus,
        generation: Option<i64>,
        now: Timestamp,
    ) -> Condition {
        let status = self.holds.map_or("Unknown", |holds| if holds { "True" } else { "False" });
        let unchanged = before.condition(kind).filter(|before| before.status == status);
        self.message.truncate(self.message.floor_char_boundary(MAX_MESSAGE_BYTES));
        Condition {
            type_: kind.as_str().to_owned(),
            status: status.to_owned(),
            reason: self.reason,
            message: self.message,
            observed_generation: generation,
            last_transition_time: unchanged.map_or(seconds(now), |before| before.last_transition_time.clone()),
        }
    }
}

pub fn sentences<'a>(parts: impl IntoIterator<Item = &'a String>) -> String {
    let stopped = |part: &String| format!("{}.", part.trim_end().trim_end_matches('.'));
    parts.into_iter().map(stopped).collect::<Vec<_>>().join(" ")
}
