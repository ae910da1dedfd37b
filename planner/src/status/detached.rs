//! The condition Detached, which a cluster has only while something of its source's is switched off in it.

use howdah_crds::status::ConditionType;

use super::finding::{Finding, sentences};
use crate::model::reason::Reason;
use crate::model::view::View;

/// While no primary has looked, the last report stands.
pub fn condition(view: &View) -> Option<Finding> {
    let message = match view.instances.primary().and_then(|primary| primary.answer?.detached.as_ref()) {
        Some(detached) => sentences(detached),
        None => view.snapshot.status.condition(ConditionType::Detached)?.message.clone(),
    };
    (!message.is_empty()).then(|| Finding::yes(Reason::Copy, message))
}
