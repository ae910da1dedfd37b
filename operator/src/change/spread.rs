//! Keeps the instances on different nodes and in different zones, wherever there is room for that.
//!
//! The scheduler weighs a preference against free room, and a volume then stays where it was made. So an instance's
//! first pod insists on its own place for a while, and a standby that had to share one is moved when another is free.

use std::collections::BTreeSet;

use howdah_crds::cluster::Spread;
use howdah_crds::status::{Phase, Role};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;

use super::needs::template_annotations;
use crate::platform::NodeFacts;
use crate::report::instance::unscheduled;
use crate::seat::Seat;
use crate::snapshot::Instance;
use crate::view::View;

/// On a pod: the preferences of `spec.placement` that were demands for it.
pub const STRICT_ANNOTATION: &str = "howdah.dev/strict-placement";
/// How long a first pod waits for a place of its own, and one that is made only to get such a place.
const PATIENCE: SignedDuration = SignedDuration::from_secs(20);
const MOVE_PATIENCE: SignedDuration = SignedDuration::from_mins(1);
/// How long the latter may then take to start.
const STARTING: SignedDuration = SignedDuration::from_mins(10);
/// A node that has just come back may go again.
const STEADY: SignedDuration = SignedDuration::from_mins(2);
const RETRY: SignedDuration = SignedDuration::from_hours(6);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Strictness {
    pub nodes: bool,
    pub zones: bool,
}

impl Strictness {
    pub fn annotation(self) -> Option<String> {
        let words: Vec<&str> = self.nodes.then_some("nodes").into_iter().chain(self.zones.then_some("zones")).collect();
        (!words.is_empty()).then(|| words.join(","))
    }
}

/// It is chosen when the StatefulSet is made, and lasts until the instance works or finds no such place.
pub fn strictness(view: &View, instance: &Instance) -> Strictness {
    if instance.set.is_none() {
        return first_strictness(view, instance);
    }
    let is_moving_in = view.holder_of(instance).is_some_and(|old| is_moving_to(old, instance) && is_crowded(view, old));
    let is_over = view.works(instance) || has_found_no_node(view, instance, PATIENCE) && !is_moving_in;
    let words = template_annotations(instance).and_then(|all| all.get(STRICT_ANNOTATION)).filter(|_| !is_over);
    words.map(|it| Strictness { nodes: it.contains("nodes"), zones: it.contains("zones") }).unwrap_or_default()
}

fn first_strictness(view: &View, instance: &Instance) -> Strictness {
    let (nodes, placement) = (usable_nodes(view, SignedDuration::MIN), view.settings.placement);
    let zones: BTreeSet<_> = nodes.iter().filter_map(|(_, node)| node.zone()).collect();
    let is_free = !instance.is_provisioned() && view.settings.instances > 1;
    // A move away from a shared node need not wait for room in the best zone.
    let is_for_node = view.holder_of(instance).is_some_and(|old| gain(view, old) == Some(Gain::Node));
    Strictness {
        nodes: is_free && placement.nodes == Spread::Preferred && nodes.len() > 1,
        zones: is_free && placement.zones == Spread::Preferred && zones.len() > 1 && !is_for_node,
    }
}

fn has_found_no_node(view: &View, instance: &Instance, patience: SignedDuration) -> bool {
    unscheduled(instance).is_some_and(|it| view.snapshot.since(it.last_transition_time.as_ref()) >= patience)
}

/// Those that would take an instance, and have been ready for so long.
fn usable_nodes<'a>(view: &View<'a>, ready_for: SignedDuration) -> Vec<(&'a String, &'a NodeFacts)> {
    let pod = PodSpec::deserialize(&view.settings.pod_template["spec"]).unwrap_or_default();
    let is_steady =
        |node: &NodeFacts| node.ready_since.is_some_and(|it| view.snapshot.now.duration_since(it) >= ready_for);
    view.snapshot.platform.nodes.iter().filter(|(_, node)| node.admits(&pod) && is_steady(node)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Gain {
    Node,
    Zone,
}

/// How many of the other seats are on a node, and in its zone. What `spec.placement` ignores counts as none.
fn company(view: &View, instance: &Instance, node: &str) -> (usize, Option<usize>) {
    let zone = |node: &str| view.snapshot.platform.nodes.get(node)?.zone();
    let others = view.instances.iter().filter(|it| Seat::of(it.ordinal) != Seat::of(instance.ordinal));
    let others = others.filter_map(|it| it.last_node.as_deref());
    let placement = view.settings.placement;
    let on_node = others.clone().filter(|it| placement.nodes != Spread::Off && *it == node).count();
    let in_zone = zone(node).filter(|_| placement.zones != Spread::Off);
    (on_node, in_zone.map(|here| others.filter(|it| zone(it) == Some(here)).count()))
}

/// Each gain leaves fewer instances sharing a node, or none more and the zones more even. So moves come to an end.
fn gain_on(view: &View, instance: &Instance, node: &str) -> Option<Gain> {
    let (here, there) = (company(view, instance, instance.last_node.as_ref()?), company(view, instance, node));
    match there {
        (1.., _) => None,
        (0, Some(fewer)) if here.1.is_some_and(|more| fewer < more) => Some(Gain::Zone),
        (0, _) => (here.0 > 0).then_some(Gain::Node),
    }
}

fn gain(view: &View, instance: &Instance) -> Option<Gain> {
    if matches!(company(view, instance, instance.last_node.as_ref()?), (0, None | Some(0))) {
        return None;
    }
    usable_nodes(view, STEADY).into_iter().filter_map(|(name, _)| gain_on(view, instance, name)).max()
}

fn is_moving_to(old: &Instance, new: &Instance) -> bool {
    Seat::of(new.ordinal) == Seat::of(old.ordinal) && new.ordinal > old.ordinal && new.has_turn()
}

/// Whether it is being moved to a better place, or is to be now.
pub fn is_crowded(view: &View, instance: &Instance) -> bool {
    let (snapshot, status) = (view.snapshot, &view.snapshot.status);
    let is_holder = view.instances.iter().any(|it| it.name == instance.name);
    let is_put_off = snapshot.ahead(status.spread_retry_at.as_ref()).is_some();
    // It is never urgent, and leaves the fleet's other turns to instances that are lost.
    let may_begin = || {
        let is_calm = view.rivals.is_empty() && view.instances.iter().all(|it| view.works(it)) && status.established;
        let is_timely = view.settings.window.as_ref().is_none_or(|it| it.closed_until(snapshot.now).is_none());
        let is_busy = snapshot.turns_taken > 0 || view.upgrade().is_some() || status.restore.is_some();
        is_calm && is_timely && !is_busy && view.role(instance) == Some(Role::Standby)
    };
    let is_due = || view.rivals.iter().any(|rival| is_moving_to(instance, rival)) || may_begin();
    is_holder && !is_put_off && gain(view, instance).is_some() && is_due()
}

/// The next `status.spreadRetryAt`. Setting it calls a move off.
pub fn retry_at(view: &View, is_refused: bool) -> Option<Timestamp> {
    let has_failed = |new: &Instance| {
        let old = view.holder_of(new).filter(|old| is_moving_to(old, new) && old.lost_since.is_none());
        let age = view.snapshot.since(new.set.as_ref().and_then(|set| set.metadata.creation_timestamp.as_ref()));
        old.filter(|old| is_crowded(view, old)).is_some_and(|old| {
            has_found_no_node(view, new, MOVE_PATIENCE)
                || new.node().is_some_and(|node| gain_on(view, old, node).is_none())
                || new.phase() == Phase::Pending && age >= STARTING
        })
    };
    let snapshot = view.snapshot;
    let is_off = is_refused || view.rivals.iter().any(has_failed);
    snapshot.ahead(snapshot.status.spread_retry_at.as_ref()).or(is_off.then(|| snapshot.now + RETRY))
}
