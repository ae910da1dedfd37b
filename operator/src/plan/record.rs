//! Creates or rebuilds the leadership record, when [`mend`] says so.

use howdah_contract::repository::Bootstrap;
use howdah_crds::names;
use howdah_crds::text::in_words;
use howdah_quorum::{Incarnation, Mend, RecordError, Testimony, mend};

use super::{Event, Plan, StallReason, drift};
use crate::objects::shared::leadership;
use crate::snapshot::Instance;
use crate::view::View;

pub fn plan(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let newer = |instance: &Instance| instance.answer.is_some_and(|answer| answer.record_is_newer);
    if matches!(snapshot.record(), Some(Err(RecordError::Newer(_)))) || view.everyone().any(newer) {
        return plan.stalls.push(StallReason::NewerRecord.because(
            "The leadership record was written by a newer release of Howdah, and is left alone. Upgrade the operator.",
        ));
    }
    let volumes = view.everyone().map(|instance| (instance.name.as_str().into(), testimony(instance))).collect();
    let unused = view.refounding().map_or_else(new_incarnation, |it| Incarnation(it.new_incarnation.clone()));
    let verdict = mend(view.record.as_ref(), &volumes, unused);

    // The status was read before the agents were asked, so the data that it speaks of was there for them to find.
    let had_data = snapshot.status.system_id.is_some() && view.refounding().is_none();
    let empty =
        |testimony: &Testimony| !matches!(testimony, Testimony::Silent | Testimony::Answered { has_data: true, .. });
    let would_found = matches!(&verdict, Mend::Write(record) if record.founder.is_some());
    let lost = had_data && (would_found || volumes.values().all(empty));
    let name = names::leadership(view.name());
    match verdict {
        _ if lost => {
            let restore = match (&view.settings.backup, view.incarnation()) {
                (Some(_), Some(incarnation)) => format!(
                    "create a PostgresRestore with the spec {{cluster: {}, inPlace: {{incarnation: \"{incarnation}\"}}}}",
                    view.name()
                ),
                _ => "delete the cluster and its PersistentVolumeClaims and create it again".to_owned(),
            };
            plan.stalls.push(StallReason::DataLost.because(format!(
                "The cluster's data is gone from every volume, and Howdah will not put an empty database in its \
                 place. Bring a volume back, or {restore}."
            )));
        }
        Mend::Keep => {}
        Mend::Write(record) => {
            let event = match &record.founder {
                Some(founder) => {
                    let how = match view.bootstrap() {
                        Bootstrap::InitdbIfNew | Bootstrap::Initdb => "runs initdb",
                        Bootstrap::Restore(_) => "restores from the repository",
                        Bootstrap::Clone(_) => "copies the other cluster",
                        Bootstrap::Import(_) => "imports from the other server",
                        Bootstrap::Replica => "copies the source",
                    };
                    Event::normal("Founding", format!("All volumes are empty, so {founder} {how}."))
                }
                None if !had_data => Event::normal(
                    "Adopted",
                    "The kept volumes hold data, so spec.bootstrap and spec.postgres.initdb have no effect.".to_owned(),
                ),
                None => Event::warning("RecordRebuilt", format!("Rebuilt {name} from the instances' copies.")),
            };
            return plan
                .push(drift::ensure(snapshot, &leadership(view, Some(&record))).map(|step| step.announced(event)));
        }
        Mend::Await(instances) => {
            plan.waits.push(format!("Waiting to hear whether there is data on {}.", in_words(instances)));
        }
        Mend::Conflict(instances) => plan.stalls.push(StallReason::ConflictingData.because(format!(
            "The data on {} cannot be placed in one cluster's history, and is left untouched. Delete the \
             PersistentVolumeClaims, and the pods, of those that do not belong.",
            in_words(instances)
        ))),
    }
    if snapshot.objects.contains_key(&snapshot.record_key()) {
        plan.push(drift::ensure(snapshot, &leadership(view, None)));
    }
}

pub fn new_incarnation() -> Incarnation {
    Incarnation::numbered(rand::random())
}

fn testimony(instance: &Instance) -> Testimony {
    match instance.answer {
        Some(answer) => Testimony::Answered {
            has_data: answer.has_data,
            returned: answer.returned.is_some(),
            record: answer.record.clone().map(Box::new),
        },
        None if instance.is_provisioned() => Testimony::Silent,
        None => Testimony::Unprovisioned,
    }
}
