//! Turns decisions into writes, and into the sentences that say what the operator waits for.
//!
//! Objects are built from Kubernetes' types, and [`patch`] finds what must be written to make them so. What follows only
//! from that difference is settled here too: when a certificate is renewed, a pooler's pod retired or a Service nudged.

mod access;
mod backups;
mod cleanup;
mod config;
mod in_place;
mod jobs;
mod network;
mod object;
pub mod patch;
pub mod plan;
mod pooler;
mod record;
mod replacement;
mod request;
mod restores;
mod rollout;
pub mod secrets;
mod services;
mod set_aside;
mod upgrade;
pub mod words;
mod workload;

use std::collections::{BTreeMap, BTreeSet};

use howdah_crds::names::CLUSTER_LABEL;
use howdah_crds::text::in_words;
use jiff::Timestamp;
use serde_json::Value;

use self::plan::Plan;
use crate::decide::shared::Shared;
use crate::decide::stall::{Stall, StallReason};
use crate::decide::{Decisions, Upkeep};
use crate::model::kind::{Key, Kind};
use crate::model::view::View;

pub fn render(view: &View, decisions: Decisions) -> Plan {
    let Decisions { cleanup, in_place, upkeep, shared, backups, restores, finalizer, progress, readiness, memory } =
        decisions;
    let mut plan = Plan { finalizer, progress, readiness: Some(readiness), memory, ..Plan::default() };
    if let Some(cleanup) = cleanup {
        cleanup::render(view, cleanup, &mut plan);
    }
    if let Some(action) = in_place {
        in_place::render(view, action, &shared, &mut plan);
    }
    render_upkeep(view, upkeep, &shared, &mut plan);
    if let Some(backups) = backups {
        backups::render(view, backups, &mut plan);
    }
    restores.into_iter().for_each(|action| restores::render(view, action, &mut plan));
    plan
}

/// For the backups and restores among `objects`, when the cluster `name` cannot serve them. `absence` says why.
pub fn without_cluster(objects: &BTreeMap<Key, Value>, name: &str, absence: &str, now: Timestamp) -> Plan {
    let mut plan = Plan::default();
    backups::without_cluster(objects, absence, now, &mut plan);
    restores::without_cluster(objects, name, absence, now, &mut plan);
    plan
}

fn render_upkeep(view: &View, upkeep: Upkeep, shared: &Shared, plan: &mut Plan) {
    match upkeep {
        Upkeep::None => {}
        Upkeep::NamesTaken(keys) => plan.stalls.push(names_taken(view, &keys)),
        Upkeep::AsItIs(workloads) => {
            render_shared(view, shared, plan);
            workloads.iter().for_each(|workload| workload::keep(view, workload, plan));
        }
        Upkeep::Hibernating(hibernation, set_aside) => {
            render_shared(view, shared, plan);
            workload::hibernate(view, &hibernation, plan);
            set_aside::render(view, &set_aside, plan);
        }
        Upkeep::Full(full) => {
            render_shared(view, shared, plan);
            rollout::render(view, &full.rollout, plan);
            for workload in &full.workloads {
                workload::keep(view, workload, plan);
                workload::report_growth(workload, plan);
            }
            full.deleted_pvcs.iter().for_each(|deleted| workload::release(view, deleted, plan));
            full.replacements.iter().for_each(|action| replacement::render(view, action, plan));
            set_aside::render(view, &full.set_aside, plan);
        }
    }
}

fn render_shared(view: &View, shared: &Shared, plan: &mut Plan) {
    let snapshot = view.snapshot;
    services::route(view, plan);
    record::render(view, shared, plan);
    secrets::render(view, shared.hibernates, plan);
    network::render(view, shared.hibernates, plan);
    let mut objects = services::others(view);
    objects.push(config::config_map(view, shared, shared.final_flush));
    objects.extend(access::for_agents(view));
    for object in objects.iter().filter(|object| !snapshot.is_foreign(&object.key)) {
        plan.push(patch::ensure(snapshot, object));
    }
    plan.push(config::disruption_budget(view, shared.min_available));
}

/// Only a person knows whose data a PVC has, so none is to be deleted.
fn names_taken(view: &View, keys: &[Key]) -> Stall {
    let pvcs: BTreeSet<&str> =
        keys.iter().filter(|key| key.kind == Kind::PersistentVolumeClaim).map(|key| &*key.name).collect();
    let remedy = match pvcs.is_empty() {
        true => "Delete what is in the way, or give the cluster another name.".to_owned(),
        false => format!(
            "To start from the data in the claims, run `kubectl -n {} label --overwrite pvc {} {CLUSTER_LABEL}={}`. \
             If it is not this cluster's, give the cluster another name.",
            view.snapshot.namespace,
            Vec::from_iter(pvcs).join(" "),
            view.name()
        ),
    };
    StallReason::NameTaken.because(format!(
        "Howdah needs the name of {}, which it did not make, and changes nothing meanwhile. {remedy}",
        in_words(keys)
    ))
}
