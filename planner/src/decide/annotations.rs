//! Finds the requests on the record's ConfigMap that cannot act, so that they can be cleared away.

use std::cmp::Ordering;

use howdah_crds::names;
use howdah_quorum::{Epoch, REFUSAL_ANNOTATION, Request, Verb};

use crate::model::view::View;

/// Of a user's text in an event.
const MOST_CHARACTERS: usize = 300;

pub struct VoidRequest {
    pub annotation: &'static str,
    pub text: String,
    pub why: Void,
}

pub enum Void {
    /// The text is an agent's refusal.
    Refused,
    Malformed,
    FutureEpoch,
    UnknownInstance,
    PastEpoch,
}

/// One at a time, since each is a write of the record's ConfigMap.
pub fn void_request(view: &View) -> Option<VoidRequest> {
    let (record, map) = (view.leadership.founded()?, view.snapshot.record_map()?);
    let text = |name: &str| Some(map.annotation(name)?.chars().take(MOST_CHARACTERS).collect::<String>());
    let refused =
        text(REFUSAL_ANNOTATION).map(|text| VoidRequest { annotation: REFUSAL_ANNOTATION, text, why: Void::Refused });
    let void = |verb: Verb| {
        let text = text(verb.annotation())?;
        Some(VoidRequest { annotation: verb.annotation(), why: judge(view, record.epoch, &text)?, text })
    };
    refused.or_else(|| Verb::ALL.into_iter().find_map(void))
}

fn judge(view: &View, epoch: Epoch, text: &str) -> Option<Void> {
    let Ok(request) = text.parse::<Request>() else { return Some(Void::Malformed) };
    let named = names::instance_meant(view.name(), &request.instance.0);
    match request.epoch.cmp(&epoch) {
        Ordering::Greater => Some(Void::FutureEpoch),
        Ordering::Equal => view.instances.all().all(|instance| instance.name != named).then_some(Void::UnknownInstance),
        // Before then, the write would be in the way of the election's.
        Ordering::Less => view.instances.primary_admits_clients().then_some(Void::PastEpoch),
    }
}
