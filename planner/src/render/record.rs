//! The writes to the ConfigMap `NAME-leadership`.

use howdah_contract::pod::RECORD_KEY;
use howdah_contract::repository::Bootstrap;
use howdah_crds::names;
use howdah_crds::text::in_words;
use howdah_quorum::Record;
use k8s_openapi::api::core::v1::ConfigMap;

use super::object::Object;
use super::patch;
use super::plan::{Event, Plan, Step};
use crate::decide::annotations::{Void, VoidRequest};
use crate::decide::record::RecordAction;
use crate::decide::restores::in_place::UNFOUNDED_KEY;
use crate::decide::shared::Shared;
use crate::decide::stall::{Stall, StallReason};
use crate::model::bootstrap;
use crate::model::view::View;

/// With no record, the one that is there stays.
pub fn leadership_map(view: &View, record: Option<&Record>) -> Object {
    let map = Object::owned(view.snapshot, view.snapshot.record_key(), ConfigMap::default());
    match record {
        Some(record) => map.with_entry(RECORD_KEY, record.to_json()).with_entry(UNFOUNDED_KEY, ()),
        None => map,
    }
}

pub fn write(view: &View, record: &Record, event: Event) -> Option<Step> {
    patch::ensure_with(view.snapshot, &leadership_map(view, Some(record)), event)
}

pub fn render(view: &View, shared: &Shared, plan: &mut Plan) {
    plan.push(shared.void_request.as_ref().and_then(|void| clear(view, void)));
    match &shared.record {
        RecordAction::Keep => {}
        RecordAction::LeaveNewer => {
            return plan.stalls.push(StallReason::NewerRecord.because(
                "The leadership record was written by a newer release of Howdah, and is left alone. Upgrade the operator.",
            ));
        }
        RecordAction::Found(record) => return plan.push(write(view, record, founding(view, record))),
        RecordAction::Adopt(record) => {
            let note = "The kept volumes hold data, so spec.bootstrap and spec.postgres.initdb have no effect.";
            return plan.push(write(view, record, Event::normal("Adopted", note.to_owned())));
        }
        RecordAction::Rebuild(record) => {
            let note = format!("Rebuilt {} from the instances' copies.", names::leadership(view.name()));
            return plan.push(write(view, record, Event::warning("RecordRebuilt", note)));
        }
        RecordAction::Await(instances) => {
            plan.waits.push(format!("Waiting to hear whether there is data on {}.", in_words(instances)));
        }
        RecordAction::Conflict(instances) => plan.stalls.push(StallReason::ConflictingData.because(format!(
            "The data on {} cannot be placed in one cluster's history, and is left untouched. Delete the \
             PersistentVolumeClaims, and the pods, of those that do not belong.",
            in_words(instances)
        ))),
        RecordAction::DataLost => plan.stalls.push(data_lost(view)),
    }
    if view.snapshot.get(&view.snapshot.record_key()).is_some() {
        plan.push(patch::ensure(view.snapshot, &leadership_map(view, None)));
    }
}

fn founding(view: &View, record: &Record) -> Event {
    let how = match bootstrap::method(view) {
        Bootstrap::InitdbIfNew | Bootstrap::Initdb => "runs initdb",
        Bootstrap::Restore(_) => "restores from the repository",
        Bootstrap::Clone(_) => "copies the other cluster",
        Bootstrap::Import(_) => "imports from the other server",
        Bootstrap::Replica => "copies the source",
    };
    Event::normal("Founding", format!("All volumes are empty, so {} {how}.", in_words(&record.founder)))
}

fn data_lost(view: &View) -> Stall {
    let remedy = match (&view.settings.backup, &view.leadership.incarnation) {
        (Some(_), Some(incarnation)) => format!(
            "create a PostgresRestore with the spec {{cluster: {}, inPlace: {{incarnation: \"{incarnation}\"}}}}",
            view.name()
        ),
        _ => "delete the cluster and its PersistentVolumeClaims and create it again".to_owned(),
    };
    StallReason::DataLost.because(format!(
        "The cluster's data is gone from every volume, and Howdah will not put an empty database in its \
         place. Bring a volume back, or {remedy}."
    ))
}

fn clear(view: &View, VoidRequest { annotation, text, why }: &VoidRequest) -> Option<Step> {
    let (subject, epoch) = (format!("{annotation}={text}"), view.leadership.epoch()?);
    let refused = |why: String| Event::warning("RequestRefused", format!("{subject} is refused, because {why}."));
    let event = match why {
        Void::Refused => Event::warning("RequestRefused", text.clone()),
        Void::Malformed => refused(format!("it is not INSTANCE@EPOCH. The present epoch is {epoch}")),
        Void::FutureEpoch => refused(howdah_quorum::Refusal::FutureEpoch.to_string()),
        Void::UnknownInstance => {
            refused(format!("the instances are {}", in_words(view.instances.all().map(|instance| &instance.name))))
        }
        Void::PastEpoch => {
            let primary = &view.instances.primary()?.name;
            Event::normal(
                "RequestEnded",
                format!("{subject} is removed, because that epoch is over. {primary} leads in epoch {epoch}."),
            )
        }
    };
    patch::ensure_with(view.snapshot, &Object::edit(view.snapshot.record_key()).annotated(annotation, ()), event)
}
