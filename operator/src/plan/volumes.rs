//! Lets go of claims that someone has deleted.
//!
//! Kubernetes keeps a deleted claim while a pod on a node uses it, so deleting that pod is what destroys the data.
//! The pod that replaces it cannot be scheduled, and so holds nothing, until the new claim exists.

use howdah_crds::names;
use howdah_crds::status::Role;

use super::{Event, Plan, StallReason, Step};
use crate::snapshot::Instance;
use crate::view::View;

pub fn release(view: &View, plan: &mut Plan) {
    let holds = |it: &&Instance| it.claim_is_deleted() && it.node().is_some() && !it.pod_is_deleted();
    let mut held: Vec<&Instance> = view.instances.iter().filter(holds).collect();
    held.sort_by_key(|instance| (view.role(instance) == Some(Role::Primary), view.streams(instance)));

    // One at a time, because each decision counts on all the others staying.
    if let Some(instance) = held.iter().find(|instance| can_go(view, instance)) {
        let note = format!("The claim {} was deleted, so its pod is replaced and gets a new volume.", instance.name);
        let step = Step::delete(view.snapshot, instance.pod_key());
        return plan.push(step.map(|step| step.announced(Event::warning("ReleasingVolume", note))));
    }
    for instance in held {
        let (name, pod) = (&instance.name, names::pod(&instance.name));
        if instance.answer.is_some_and(|it| !it.has_data) || others(view, instance).any(|other| other.has_data()) {
            plan.waits.push(format!(
                "The claim {name} was deleted. The pod {pod} keeps it until the other instances can do without it."
            ));
        } else {
            plan.stalls.push(StallReason::LastCopy.because(format!(
                "The claim {name} was deleted, and may hold the last copy of the data. It lasts only as long as the \
                 pod {pod}. Bring another instance back, or dump the data and set the PersistentVolume's reclaim \
                 policy to Retain. Deleting the pod gives the data up."
            )));
        }
    }
}

fn others<'a, 'b>(view: &'b View<'a>, instance: &'b Instance) -> impl Iterator<Item = &'b Instance<'a>> {
    view.everyone().filter(|other| other.name != instance.name)
}

fn can_go(view: &View, instance: &Instance) -> bool {
    let Some(record) = view.founded() else {
        let founds = view.record.as_ref().and_then(|it| it.founder.as_ref()).is_some_and(|it| it.0 == instance.name);
        return instance.answer.is_some_and(|answer| !answer.has_data) && !founds;
    };
    if instance.answer.is_some_and(|answer| !answer.has_data) && !view.is_voter(instance) {
        return true;
    }
    let lasts = |other: &&Instance| !other.claim_is_deleted() && view.is_voter(other) && other.has_data();
    let heirs = || others(view, instance).filter(lasts);
    let primary_stays = view.primary_is_up() && view.primary().is_some_and(|primary| !primary.pod_is_deleted());
    if view.role(instance) == Some(Role::Primary) && view.primary_is_up() {
        heirs().filter(|heir| view.streams(heir) && !heir.pod_is_deleted()).count() >= record.claim.read_quorum()
    } else if view.role(instance) == Some(Role::Standby) && primary_stays {
        // The primary has every commit. A standby that commits rely on waits for the others to be back.
        let mut standbys = others(view, instance).filter(|other| view.role(other) == Some(Role::Standby));
        !view.streams(instance) || standbys.all(|it| view.streams(it) && view.is_voter(it) && !it.pod_is_deleted())
    } else {
        heirs().count() >= record.claim.read_quorum()
    }
}
