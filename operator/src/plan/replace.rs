//! Rebuilds an instance whose node stays lost, under a new name and on a new volume, and removes those that the
//! cluster can do without.
//!
//! The old instance and the new share a [seat](crate::seat), and agents are told only of the one that holds it.
//! Whichever votes first stays, and only then is the other removed. Until then every step can be taken back, and each
//! follows from stored objects alone.

use howdah_crds::status::ConditionType;
use jiff::{SignedDuration, Timestamp};
use serde_json::json;

use super::restore::set_aside;
use super::{Event, Plan, StallReason, Step, Write, claims, drift, workload};
use crate::change::moves;
use crate::objects::workload::TURN_LABEL;
use crate::objects::{Object, instance_keys, pod};
use crate::seat::Seat;
use crate::snapshot::Instance;
use crate::view::View;

/// How many replacements may be under way in all clusters together, and how many updates of an agent.
pub const TURNS: usize = 3;
/// How long a replacement that cannot clone keeps its turn.
const PATIENCE: SignedDuration = SignedDuration::from_mins(2);

pub fn plan(view: &View, plan: &mut Plan) {
    for holder in &view.instances {
        let seat = Seat::of(holder.ordinal);
        let rivals: Vec<&Instance> = view.rivals.iter().filter(|rival| Seat::of(rival.ordinal) == seat).collect();
        if rivals.is_empty() {
            plan.push(set_turn(view, holder, false));
            begin(view, holder, plan);
        }
        for rival in rivals {
            if view.founded().is_none() {
                workload::keep(view, rival, plan);
            } else if moves::is_successor(view, rival) {
                workload::keep(view, rival, plan);
                plan.waits.push(succession(holder, rival));
            } else if view.lists(holder) {
                finish(view, holder, rival, plan);
            } else if holder.ordinal < rival.ordinal {
                prepare(view, holder, rival, plan);
            } else {
                workload::keep(view, rival, plan);
                carry_on(view, rival, holder, plan);
            }
        }
    }
    for surplus in view.rivals.iter().filter(|rival| view.holder_of(rival).is_none()) {
        scale_down(view, surplus, plan);
    }
}

fn succession(old: &Instance, new: &Instance) -> String {
    format!("{} is replacing {}, whose volume is kept until {0} votes.", new.name, old.name)
}

fn scale_down(view: &View, surplus: &Instance, plan: &mut Plan) {
    let name = &surplus.name;
    let note = format!("{name} and its claim are deleted, because spec.instances is {}.", view.settings.instances);
    let event = Event::normal("ScaledDown", note);
    if !surplus.is_provisioned() && !view.lists(surplus) {
        plan.push(deletion(view, surplus, event));
    } else if moves::may_leave(view, surplus) && !view.lists(surplus) {
        remove(view, surplus, event, plan);
    } else {
        plan.waits.push(format!("{name} is removed once the instances that stay work, and it no longer votes."));
        workload::keep(view, surplus, plan);
    }
}

/// When a lost instance is to be replaced.
fn due(view: &View, instance: &Instance) -> Option<Timestamp> {
    instance.lost_since?.checked_add(view.settings.replace_after?).ok()
}

fn can_be_copied(view: &View) -> bool {
    view.primary_admits_clients() || view.primary_stands_alone()
}

/// Why a lost instance's replacement may not start now.
fn hindrance(view: &View, old: &Instance, plan: &Plan) -> Option<String> {
    let name = &old.name;
    Some(match due(view, old) {
        _ if old.is_fenced => format!("{name} is not replaced while it is fenced."),
        None => format!("{name} waits for its node, because spec.failover.replaceAfter is never."),
        Some(_) if view.lists(old) => format!(
            "{name} is not replaced while the leadership record lists it as a voter, because an election may need its \
             volume."
        ),
        Some(due) if view.snapshot.now < due => format!("{name} will be replaced at {due:.0} if its node stays lost."),
        Some(_) if !can_be_copied(view) => {
            format!("{name} is not replaced while there is no primary to copy.")
        }
        Some(_) if !plan.in_turn.is_empty() || view.everyone().any(Instance::has_turn) => {
            format!("{name} waits for this cluster's other replacement.")
        }
        Some(_) if view.snapshot.turns_taken >= TURNS => format!(
            "{name} waits for its turn, because {TURNS} replacements are under way: see \
             `kubectl get statefulsets -A -l {TURN_LABEL}`."
        ),
        Some(_) => return None,
    })
}

fn begin(view: &View, old: &Instance, plan: &mut Plan) {
    let (Some(node), Some(since)) = (&old.last_node, old.lost_since) else { return };
    if let Some(hindrance) = hindrance(view, old, plan) {
        return plan.waits.push(hindrance);
    }
    let Some((claims, set)) = build(view, old, plan) else { return };
    let note = format!(
        "{} lost its node {node} at {since:.0}, so {} is built to replace it. The old volume is kept until then.",
        old.name, set.key.name
    );
    plan.in_turn = claims.into_iter().chain([with_turn(set).announced(Event::warning("Replacing", note))]).collect();
}

pub(super) fn with_turn(mut set: Step) -> Step {
    if let Write::Create(object) = &mut set.write {
        object["metadata"]["labels"][TURN_LABEL] = "true".into();
    }
    set
}

/// Makes the claims and the StatefulSet of the next instance for this one's seat.
pub(super) fn build(view: &View, old: &Instance, plan: &mut Plan) -> Option<(Vec<Step>, Step)> {
    let new = view.snapshot.instance(Seat::of(old.ordinal).next(view.snapshot));
    let mut keys = instance_keys(view.name(), new.ordinal).to_vec();
    keys.extend(view.has_wal_volume(&new).then(|| new.wal_claim_key()));
    if let Some(key) = keys.iter().find(|key| view.snapshot.objects.contains_key(key)) {
        plan.stalls.push(StallReason::NameTaken.because(format!(
            "Howdah needs the name of {key}, which it did not make, to replace {}. Delete it.",
            old.name
        )));
        return None;
    }
    let claims = claims::steps(view, &new).into_iter().map(|step| Step { event: None, ..step });
    Some((claims.collect(), workload::stateful_set(view, &new)?))
}

/// The old instance still holds the seat, so it can simply rejoin if its node comes back.
fn prepare(view: &View, old: &Instance, new: &Instance, plan: &mut Plan) {
    let overdue = due(view, new).is_some_and(|due| due <= view.snapshot.now);
    let why = if !new.is_provisioned() && due(view, old).is_none() {
        Some(format!("{} is no longer to be replaced", old.name))
    } else {
        (overdue && can_be_copied(view)).then(|| "its own node stayed lost".to_owned())
    };
    if let Some(why) = why {
        return remove(view, new, withdrawn(new, &why), plan);
    }
    workload::keep(view, new, plan);
    if new.has_turn() {
        carry_on(view, old, new, plan);
    } else if old.lost_since.is_none() {
        plan.waits.push(format!("{} is removed once {} votes again.", new.name, old.name));
    } else if !is_running(new) {
        plan.waits.push(format!("{} replaces {} once its pod runs.", new.name, old.name));
    } else if let Some(hindrance) = hindrance(view, old, plan) {
        plan.waits.push(hindrance);
    } else {
        let event = Event::normal("ReplacementResumed", format!("{} goes on to replace {}.", new.name, old.name));
        plan.in_turn.extend(set_turn(view, new, true).map(|step| step.announced(event)));
    }
}

fn is_running(instance: &Instance) -> bool {
    instance.lost_since.is_none() && (instance.answer.is_some() || instance.runs(pod::AGENT))
}

/// The new instance has a turn. One that cannot use it gives it back, and the seat with it.
fn carry_on(view: &View, old: &Instance, new: &Instance, plan: &mut Plan) {
    plan.waits.push(succession(old, new));
    let snapshot = view.snapshot;
    let made = new.pod.as_ref().map(|pod| &pod.metadata).or(new.set.as_ref().map(|set| &set.metadata));
    let age = snapshot.since(made.and_then(|metadata| metadata.creation_timestamp.as_ref()));
    let unready = snapshot.status.condition(ConditionType::Ready).filter(|ready| ready.status != "True");
    let outage = snapshot.since(unready.map(|ready| &ready.last_transition_time));
    let why = if new.lost_since.is_some() {
        "its own node is lost"
    } else if !is_running(new) && (old.answer.is_some() || age >= PATIENCE) {
        "its pod does not run"
    } else if !view.primary_is_up()
        && !can_be_copied(view)
        && !new.has_data()
        && (old.answer.is_some() || outage >= PATIENCE)
    {
        "there is no primary to copy"
    } else if old.answer.is_some() && !new.has_data() && new.answer.is_some_and(|it| it.problem.is_some()) {
        "its clone fails, and the old instance is back"
    } else {
        return;
    };
    let event = Event::warning("ReplacementPaused", format!("{} gives up its turn, because {why}.", new.name));
    plan.push(set_turn(view, new, false).map(|step| step.announced(event)));
}

/// The record lists `winner`.
fn finish(view: &View, winner: &Instance, loser: &Instance, plan: &mut Plan) {
    if loser.is_fenced || !moves::may_leave(view, loser) {
        let works = format!("{} works under a primary", winner.name);
        plan.push(set_turn(view, winner, false));
        spare(view, loser, if loser.is_fenced { UNFENCED } else { &works }, plan);
    } else if view.lists(loser) {
        plan.waits.push(format!("{} is removed once it no longer votes.", loser.name));
        workload::keep(view, loser, plan);
    } else if loser.ordinal < winner.ordinal {
        let mut note = format!("{} votes, so {} and its claim are deleted.", winner.name, loser.name);
        if loser.lost_since.is_some() {
            note += " They linger until their node comes back or is deleted.";
        }
        remove(view, loser, Event::normal("Replaced", note), plan);
    } else {
        remove(view, loser, withdrawn(loser, &format!("{} keeps its place", winner.name)), plan);
    }
}

const UNFENCED: &str = "it is unfenced, and then deleted with its volume";

/// That may last, so it holds no turn meanwhile.
fn spare(view: &View, instance: &Instance, until: &str, plan: &mut Plan) {
    plan.waits.push(format!("{} is kept until {until}.", instance.name));
    plan.push(set_turn(view, instance, false));
    workload::keep(view, instance, plan);
}

fn withdrawn(new: &Instance, why: &str) -> Event {
    Event::normal("ReplacementWithdrawn", format!("{} and its claim are deleted, because {why}.", new.name))
}

/// Deletes an instance that is no voter, once agents have been told to ignore it, so that it cannot become one.
fn remove(view: &View, instance: &Instance, event: Event, plan: &mut Plan) {
    if instance.is_fenced {
        return spare(view, instance, UNFENCED, plan);
    }
    plan.waits.push(format!("{} is being removed.", instance.name));
    if view.snapshot.config().is_some_and(|config| !config.instances.contains_key(&instance.name)) {
        plan.push(deletion(view, instance, event));
    }
}

/// The next `status.instances[].passedOver`.
pub fn is_passed_over(view: &View, instance: &Instance) -> bool {
    let status = &view.snapshot.status;
    let forced = view.record.as_ref().and_then(|record| record.forced?.0.try_into().ok());
    let was = status.instances.iter().any(|it| it.name == instance.name && it.passed_over);
    let is_news = forced.is_some() && forced != status.forced_epoch && instance.is_provisioned();
    (was || is_news) && !view.lists(instance) && !view.streams(instance)
}

fn deletion(view: &View, instance: &Instance, event: Event) -> impl Iterator<Item = Step> {
    let (wal, claim) = if is_passed_over(view, instance) && !instance.claim_is_deleted() {
        (None, set_aside::passed_over(view, instance))
    } else {
        let claim = Step::delete(view.snapshot, instance.claim_key()).map(|step| step.announced(event));
        (Step::delete(view.snapshot, instance.wal_claim_key()), claim)
    };
    Step::delete(view.snapshot, instance.set_key()).into_iter().chain(wal).chain(claim)
}

pub(super) fn set_turn(view: &View, instance: &Instance, held: bool) -> Option<Step> {
    instance.set.as_ref()?;
    let json = json!({"metadata": {"labels": {TURN_LABEL: held.then_some("true")}}});
    let step = drift::ensure(view.snapshot, &Object { key: instance.set_key(), json })?;
    Some(Step { event: None, ..step })
}
