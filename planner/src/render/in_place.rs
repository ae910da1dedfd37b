//! The writes and the words for the stages of a restore in place. A step ends once it has nothing left to write.

use howdah_contract::pod::RECORD_KEY;
use howdah_crds::backup_status::{InPlaceStatus, LastCommits, Stage};
use howdah_crds::restore::RestorePhase;
use serde_json::json;

use super::object::Object;
use super::plan::{Plan, Step};
use super::record::leadership_map;
use super::words::holding_up_flush;
use super::{config, patch, restores, set_aside};
use crate::decide::final_flush::FlushObstacle;
use crate::decide::restores::in_place::{
    ACCEPT_LOSS_ANNOTATION, Action, CALLED_OFF, FORMER_KEY, InPlaceStep, RESTORE_KEY, UNFOUNDED_KEY,
};
use crate::decide::shared::Shared;
use crate::model::labels::SET_ASIDE_LABEL;
use crate::model::request::Restore;
use crate::model::snapshot::Snapshot;
use crate::model::view::View;

const STOPPING: &str = "The instances are stopping.";

pub fn render(view: &View, Action { current, restore, step }: Action, shared: &Shared, plan: &mut Plan) {
    let snapshot = view.snapshot;
    let say =
        |message: &str| restore.as_ref().and_then(|restore| restore.request.enter(RestorePhase::Restoring, message));
    let config = |final_flush| patch::ensure(snapshot, &config::config_map(view, shared, final_flush));
    let copy_at = |stage| json!(InPlaceStatus { stage, ..current.clone() }).to_string();
    match step {
        InPlaceStep::AwaitLastCommits { obstacle, offers_loss, trial_flush } => {
            plan.push_background(say(&awaiting(snapshot, current, obstacle, offers_loss)));
            plan.waits.push(format!("The restore {} waits for the last commits to be archived.", current.name));
            if let Some(primary) = trial_flush {
                plan.push_after_flush(primary, Vec::from_iter(config(Some(&current.uid))));
            }
        }
        InPlaceStep::Stop(keys) => {
            plan.push_background(say(STOPPING));
            plan.push_each(keys.into_iter().filter_map(|key| Step::delete(snapshot, key)));
        }
        InPlaceStep::Switch { former, next } => {
            plan.push_background(say(STOPPING));
            let entries = entries(view, [Some(former), Some("true"), Some(&copy_at(Stage::Restoring))])
                .with_entry(RECORD_KEY, ());
            // The configuration is in place before any new instance starts.
            let steps: Vec<Step> =
                config(shared.final_flush).into_iter().chain(patch::ensure_quietly(snapshot, &entries)).collect();
            if steps.is_empty() {
                plan.memory.restore = Some(next);
            }
            plan.push(steps);
        }
        InPlaceStep::Restoring => {
            let advice = "To go back to the old volumes, delete this PostgresRestore.";
            plan.push_background(say(&format!("{} {advice}", restores::progress(snapshot))));
        }
        InPlaceStep::AwaitReady => {
            plan.push_background(say(&format!("The data is restored. {}", restores::progress(snapshot))))
        }
        InPlaceStep::Open { old_pvcs, expiry } => {
            let mark = |pvc| patch::ensure_quietly(snapshot, &set_aside::marked(pvc, &current.old_incarnation, expiry));
            let verdict =
                |restore: &Restore| restores::succeed(restore, &success(snapshot, current, restore), snapshot.now);
            conclude(view, old_pvcs.into_iter().filter_map(mark).collect(), restore.as_ref(), verdict, plan);
        }
        InPlaceStep::PutRecordBack { record } => {
            let entries =
                entries(view, [None, Some("true"), Some(&copy_at(Stage::Returning))]).with_entry(RECORD_KEY, record);
            plan.push(patch::ensure_quietly(snapshot, &entries));
        }
        InPlaceStep::Discard(instances) => {
            let discard =
                |(set, pvcs)| Step::delete(snapshot, set).into_iter().chain(Step::reclaim(snapshot, &pvcs, None));
            let steps = instances.into_iter().flat_map(discard).chain(config(shared.final_flush)).collect();
            let why = current.failure.as_deref().unwrap_or(CALLED_OFF).trim_end_matches('.');
            let message = format!("{why}. The cluster starts again on its old volumes.");
            conclude(view, steps, restore.as_ref(), |restore| restores::fail(restore, &message, snapshot.now), plan);
        }
    }
}

fn entries(view: &View, [former, unfounded, restore]: [Option<&str>; 3]) -> Object {
    leadership_map(view, None)
        .with_entry(FORMER_KEY, former)
        .with_entry(UNFOUNDED_KEY, unfounded)
        .with_entry(RESTORE_KEY, restore)
}

/// Each follows in a later reconcile: `steps`, clearing the entries, the verdict, and forgetting the restore.
fn conclude(
    view: &View,
    steps: Vec<Step>,
    restore: Option<&Restore>,
    verdict: impl FnOnce(&Restore) -> Option<Step>,
    plan: &mut Plan,
) {
    let clearing =
        view.snapshot.record_map().and_then(|_| patch::ensure_quietly(view.snapshot, &entries(view, [None; 3])));
    if !steps.is_empty() {
        plan.push_each(steps);
    } else if clearing.is_some() {
        plan.push(clearing);
    } else if let Some(restore) = restore {
        plan.push_background(verdict(restore));
    } else {
        plan.memory.restore = None;
    }
}

fn awaiting(
    snapshot: &Snapshot,
    current: &InPlaceStatus,
    obstacle: Option<FlushObstacle>,
    offers_loss: bool,
) -> String {
    let mut sentences = vec!["The cluster archives its last commits, and then stops.".to_owned()];
    sentences.extend(obstacle.map(holding_up_flush));
    if offers_loss {
        sentences.push(format!(
            "To restore without them, and keep the old volumes: `kubectl -n {} annotate pgrestore {} \
             {ACCEPT_LOSS_ANNOTATION}=true`.",
            snapshot.namespace, current.name
        ));
    }
    sentences.join(" ")
}

fn success(snapshot: &Snapshot, current: &InPlaceStatus, restore: &Restore) -> String {
    let label = format!("{SET_ASIDE_LABEL}={}", current.old_incarnation);
    let mut message = format!(
        "The cluster is Ready, as the incarnation {}. Its old volumes have the label {label}.",
        current.new_incarnation
    );
    if !current.may_delete_old_volumes() {
        message += &format!(
            " They may hold commits that the repository lacks, and are kept until you run `kubectl -n {} delete \
             pvc -l {label}`.",
            snapshot.namespace
        );
    }
    if current.last_commits != LastCommits::Archived {
        message += &restores::caveat(restore);
    }
    message
}
