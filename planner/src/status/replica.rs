//! How a cluster stands with the source that `spec.replicaOf` names.

use super::finding::{Finding, sentences};
use crate::model::reason::Reason;
use crate::model::view::View;

/// It changes only once the new state serves, so that it can be waited for.
pub fn condition(view: &View) -> Option<Finding> {
    let is_named = view.settings.replica.is_some() || view.leadership.is_replica();
    is_named.then(|| match (view.leadership.is_replica(), view.instances.primary_serves()) {
        (true, true) => Finding::yes(Reason::Following, "The cluster takes no writes, and passes on all that it has."),
        (false, true) if view.settings.follows() => Finding::no(Reason::Demoting, "The cluster still takes writes."),
        (false, true) => Finding::no(Reason::Promoted, "The cluster takes writes, and spec.replicaOf can be removed."),
        (_, false) => Finding::unknown(Reason::Waiting, "No instance serves: see the condition Ready."),
    })
}

/// Why a cluster whose instances are all well is not healthy.
pub fn shortfall(view: &View) -> Option<Finding> {
    let trouble = view.instances.primary().and_then(|leader| leader.answer?.source_trouble.as_ref());
    match (view.leadership.is_replica(), &view.settings.replica, trouble) {
        (false, ..) => {
            view.settings.follows().then(|| Finding::no(Reason::Changing, "The primary is to stop taking writes."))
        }
        (true, None, _) => Some(Finding::no(
            Reason::NotFollowing,
            "The data is a replica's, and there is no spec.replicaOf. Name its source there, or set promote: true.",
        )),
        (true, Some(_), Some(trouble)) => Some(Finding::no(Reason::NotFollowing, sentences([trouble]))),
        (true, Some(replica), None) => replica.promote.then(|| {
            Finding::no(Reason::Changing, "The promotion waits for the source's last WAL to reach every voter.")
        }),
    }
}
