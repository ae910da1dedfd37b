//! Keeps the instances on different nodes and in different zones, wherever there is room for that.
//!
//! The scheduler weighs a preference against free room, and a volume then stays where it was made. So an instance's
//! first pod insists on its own place for a while, and a standby that had to share one is moved when another is free.

use std::collections::BTreeSet;

use howdah_crds::cluster::Spread;
use howdah_crds::status::{Phase, Role};
use jiff::SignedDuration;
use k8s_openapi::api::core::v1::PodSpec;
use serde::Deserialize;

use crate::model::index::Index;
use crate::model::instance::Instance;
use crate::model::instances::Instances;
use crate::model::labels::STRICT_ANNOTATION;
use crate::model::platform::NodeFacts;
use crate::model::view::View;
use crate::template::instance_pod::Strictness;

/// How long a first pod waits for a place of its own, and one that is made only to get such a place.
const PATIENCE: SignedDuration = SignedDuration::from_secs(20);
const MOVE_PATIENCE: SignedDuration = SignedDuration::from_mins(1);
/// How long the latter may then take to start.
const STARTING: SignedDuration = SignedDuration::from_mins(10);
/// A node that has just come back may go again.
const STEADY: SignedDuration = SignedDuration::from_mins(2);

/// It is chosen when the StatefulSet is made, and lasts until the instance works or finds no such place.
pub fn strictness(view: &View, instance: &Instance) -> Strictness {
    if instance.set.is_none() {
        return first_strictness(view, instance);
    }
    let is_moving_in =
        view.instances.current_for(instance).is_some_and(|old| is_moving_to(old, instance) && is_crowded(view, old));
    if instance.works() || has_found_no_node(view, instance, PATIENCE) && !is_moving_in {
        return Strictness::default();
    }
    let words = instance.template_annotations().and_then(|all| all.get(STRICT_ANNOTATION));
    words.map(|words| Strictness::from_annotation(words)).unwrap_or_default()
}

fn first_strictness(view: &View, instance: &Instance) -> Strictness {
    let (nodes, placement) = (usable_nodes(view, SignedDuration::MIN), view.settings.placement);
    let zones: BTreeSet<_> = nodes.iter().filter_map(|(_, node)| node.zone()).collect();
    let is_free = !instance.is_provisioned() && view.settings.instances > 1;
    // A move away from a shared node need not wait for room in the best zone.
    let is_for_node = view.instances.current_for(instance).is_some_and(|old| gain(view, old) == Some(Gain::Node));
    Strictness {
        nodes: is_free && placement.nodes == Spread::Preferred && nodes.len() > 1,
        zones: is_free && placement.zones == Spread::Preferred && zones.len() > 1 && !is_for_node,
    }
}

fn has_found_no_node(view: &View, instance: &Instance, patience: SignedDuration) -> bool {
    instance.unscheduled().is_some_and(|refusal| view.snapshot.since(refusal.last_transition_time.as_ref()) >= patience)
}

/// Those that would take an instance, and have been ready for so long.
fn usable_nodes<'a>(view: &View<'a>, ready_for: SignedDuration) -> Vec<(&'a String, &'a NodeFacts)> {
    let pod = PodSpec::deserialize(&view.settings.pod_template["spec"]).unwrap_or_default();
    let is_steady =
        |node: &NodeFacts| node.ready_since.is_some_and(|since| view.snapshot.now.duration_since(since) >= ready_for);
    view.snapshot.platform.nodes.iter().filter(|(_, node)| node.admits(&pod) && is_steady(node)).collect()
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Gain {
    Node,
    Zone,
}

/// How many instances of other indexes are on a node, and in its zone. What `spec.placement` ignores counts as none.
fn company(view: &View, instance: &Instance, node: &str) -> (usize, Option<usize>) {
    let zone = |node: &str| view.snapshot.platform.nodes.get(node)?.zone();
    let others = view.instances.current.iter().filter(|other| Index::of(other.ordinal) != Index::of(instance.ordinal));
    let their_nodes = others.filter_map(|other| other.last_node.as_deref());
    let placement = view.settings.placement;
    let on_node = their_nodes.clone().filter(|theirs| placement.nodes != Spread::Off && *theirs == node).count();
    let here = if placement.zones == Spread::Off { None } else { zone(node) };
    (on_node, here.map(|here| their_nodes.filter(|theirs| zone(theirs) == Some(here)).count()))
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
    Index::of(new.ordinal) == Index::of(old.ordinal) && new.ordinal > old.ordinal && new.has_permit()
}

/// Whether it is being moved to a better place, or is to be now.
pub fn is_crowded(view: &View, instance: &Instance) -> bool {
    let (snapshot, status, Instances { current, extra }) = (view.snapshot, &view.snapshot.status, &view.instances);
    let is_current = current.iter().any(|current| current.name == instance.name);
    let is_put_off = snapshot.ahead(status.spread_retry_at.as_ref()).is_some();
    // It is never urgent, and leaves the fleet's other permits to instances that are lost.
    let may_begin = || {
        let is_calm = extra.is_empty() && current.iter().all(Instance::works) && status.established;
        let is_busy =
            snapshot.replacement_permits_taken > 0 || view.images.upgrade.is_some() || status.restore.is_some();
        is_calm && view.window_closed_until().is_none() && !is_busy && instance.role == Some(Role::Standby)
    };
    let is_due = || extra.iter().any(|extra| is_moving_to(instance, extra)) || may_begin();
    is_current && !is_put_off && gain(view, instance).is_some() && is_due()
}

/// Whether a move to a better place has found none, and is to be called off.
pub fn has_failed(view: &View) -> bool {
    view.instances.extra.iter().any(|new| {
        let old = view.instances.current_for(new).filter(|old| is_moving_to(old, new) && old.lost_since.is_none());
        let age = view.snapshot.since(new.set.as_ref().and_then(|set| set.metadata.creation_timestamp.as_ref()));
        old.filter(|old| is_crowded(view, old)).is_some_and(|old| {
            has_found_no_node(view, new, MOVE_PATIENCE)
                || new.node().is_some_and(|node| gain_on(view, old, node).is_none())
                || new.phase() == Phase::Pending && age >= STARTING
        })
    })
}
