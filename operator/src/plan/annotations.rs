//! Clears away the requests on the record's ConfigMap that cannot act, and says why in an event.

use std::cmp::Ordering;

use howdah_crds::names;
use howdah_crds::text::in_words;
use howdah_quorum::{REFUSAL_ANNOTATION, Record, Refusal, Request, Verb};
use serde_json::json;

use super::{Event, Step, drift};
use crate::objects::Object;
use crate::view::View;

/// Of a user's text in an event.
const MOST_CHARACTERS: usize = 300;

/// One at a time, since each is a write of the record's ConfigMap.
pub fn step(view: &View) -> Option<Step> {
    let (record, key) = (view.founded()?, view.snapshot.record_key());
    let annotations = &view.snapshot.own(&key)?["metadata"]["annotations"];
    let text = |name: &str| Some(annotations[name].as_str()?.chars().take(MOST_CHARACTERS).collect::<String>());
    let refused = text(REFUSAL_ANNOTATION).map(|why| (REFUSAL_ANNOTATION, Event::warning("RequestRefused", why)));
    let void = |verb: Verb| Some((verb.annotation(), judge(view, record, verb, &text(verb.annotation())?)?));
    let (name, event) = refused.or_else(|| Verb::ALL.into_iter().find_map(void))?;
    let json = json!({"metadata": {"annotations": {name: null}}});
    drift::ensure(view.snapshot, &Object { key, json }).map(|step| step.announced(event))
}

fn judge(view: &View, record: &Record, verb: Verb, text: &str) -> Option<Event> {
    let (subject, epoch) = (format!("{}={text}", verb.annotation()), record.epoch);
    let refuse = |why: String| Some(Event::warning("RequestRefused", format!("{subject} is refused, because {why}.")));
    let Ok(request) = text.parse::<Request>() else {
        return refuse(format!("it is not INSTANCE@EPOCH. The present epoch is {epoch}"));
    };
    let named = names::instance_meant(view.name(), &request.instance.0);
    match request.epoch.cmp(&epoch) {
        Ordering::Greater => refuse(Refusal::FutureEpoch.to_string()),
        Ordering::Equal if view.everyone().any(|instance| instance.name == named) => None,
        Ordering::Equal => refuse(format!("the instances are {}", in_words(view.everyone().map(|it| &it.name)))),
        // The write would be in the way of the election's.
        Ordering::Less if !view.primary_admits_clients() => None,
        Ordering::Less => Some(Event::normal(
            "RequestEnded",
            format!(
                "{subject} is removed, because that epoch is over. {} leads in epoch {epoch}.",
                view.primary()?.name
            ),
        )),
    }
}
