//! The operator's decisions. It has no client, clock or random source: a [`Snapshot`] brings all three.
//!
//! It flows one way, and each module uses only those before it:
//!
//! | Module | Makes |
//! | --- | --- |
//! | [`model`] | Typed facts about a cluster |
//! | [`template`] | Pod templates, from the spec |
//! | [`decide`] | What is to happen, as enums |
//! | [`render`] | The writes that carry that out |
//! | [`status`] | Conditions and events |
//!
//! A reconcile calls [`accept`], then [`plan`], makes the writes, and ends with [`status::status`].

pub mod decide;
pub mod model;
pub mod render;
pub mod status;
pub mod template;

use crate::decide::cleanup;
use crate::decide::memory::Memory;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;
use crate::render::plan::Plan;

pub use decide::accept::accept;

/// `view` is None while no spec has been accepted.
pub fn plan(snapshot: &Snapshot, view: Option<&View>) -> Plan {
    if let Some(view) = view {
        return render::render(view, decide::decide(view));
    }
    let mut plan = Plan::default();
    if !snapshot.status.established {
        let absence = format!("The spec of the cluster {} was refused: see its condition Stalled.", snapshot.name);
        plan = render::without_cluster(&snapshot.objects, &snapshot.name, &absence, snapshot.now);
    }
    (plan.memory, plan.finalizer) = (Memory::carried_over(snapshot), cleanup::finalizer(snapshot, None));
    plan
}
