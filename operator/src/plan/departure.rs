//! Carries out `spec.onDelete`. Only a cluster that asks for a Delete has the finalizer, and it is let go in time
//! whatever fails. Where the backups stay, the volumes go only after their [final flush](crate::final_flush).

use howdah_contract::job::Task;
use howdah_crds::backup::BackupPhase;
use howdah_crds::backup_spec::{Fate, OnDelete};
use howdah_crds::backup_status::Stage;
use howdah_crds::names;
use howdah_crds::status::Phase;
use howdah_crds::text::in_words;
use jiff::SignedDuration;
use serde_json::{Value, json};

use super::jobs::Job;
use super::request::Backup;
use super::restore::set_aside;
use super::{Event, Plan, Step, backup, drift, has_its_names, keep_as_it_is, replace};
use crate::final_flush;
use crate::kind::{Key, Kind};
use crate::objects::job::{self, PURGE, TASK_LABEL};
use crate::objects::{Object, access, fingerprint};
use crate::snapshot::{Deletion, Snapshot};
use crate::view::View;

pub const FINALIZER: &str = "howdah.dev/on-delete";
const DEADLINE: SignedDuration = SignedDuration::from_mins(15);
/// How long a purge waits for those who write to the repository to stop.
const STOPPING: SignedDuration = SignedDuration::from_mins(2);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Finalizer {
    Add,
    /// With a word on what is left.
    Remove(Option<Event>),
}

/// A Retain counts even as part of an edit that was refused.
pub fn deletes(view: &View, what: fn(&OnDelete) -> Fate) -> bool {
    [&view.settings.on_delete, &view.snapshot.spec.on_delete].into_iter().all(|it| what(it) == Fate::Delete)
}

/// The change for a cluster that stays, or that goes with nothing to wait for.
pub fn finalizer(snapshot: &Snapshot, view: Option<&View>) -> Option<Finalizer> {
    let asked = view.is_some_and(|view| deletes(view, |it| it.volumes) || deletes(view, |it| it.backups));
    match (asked && snapshot.deletion.is_none(), snapshot.has_finalizer) {
        (true, false) => Some(Finalizer::Add),
        (false, true) => Some(Finalizer::Remove(None)),
        (true, true) | (false, false) => None,
    }
}

pub fn plan(view: &View, plan: &mut Plan) {
    let snapshot = view.snapshot;
    // Kubernetes takes its own finalizer off once it has orphaned them.
    let has_orphans = snapshot.all_own(Kind::StatefulSet).any(|(_, set)| !snapshot.is_controller_of(set));
    if !matches!(snapshot.deletion, Some(Deletion::Alone | Deletion::Foreground))
        || has_orphans
        || !snapshot.has_finalizer
    {
        return;
    }
    let elapsed = snapshot.since(snapshot.status.cleanup_started.as_ref());
    // A restore that has changed nothing yet is dropped. Any other has volumes of two incarnations.
    plan.restore.take_if(|restore| restore.awaits_last_commits());
    let is_midway = snapshot.status.restore.as_ref().is_some_and(|restore| restore.stage != Stage::Opening);
    let lacks_commits = final_flush::leaves_only_backups(view) && (is_midway || final_flush::outcome(view).is_none());
    let can_flush = view.restoring().is_none_or(|restore| restore.stage == Stage::Opening);
    if lacks_commits && can_flush && elapsed < DEADLINE {
        return await_final_flush(view, plan);
    }
    let key = Kind::Job.named(format!("{}-purge-{:.8}", view.name(), fingerprint(json!(snapshot.uid))));
    let (job, purging) = (Job::find(snapshot, &key), to_purge(view));
    let has_ended = job.as_ref().is_some_and(|job| job.end().is_some());
    if let Some(incarnation) = purging.clone().filter(|_| !has_ended && elapsed < DEADLINE) {
        plan.finalizer = None;
        plan.waits.push("The backups are being deleted, as spec.onDelete asks.".to_owned());
        plan.waits.extend(job.as_ref().and_then(Job::obstacle));
        if snapshot.sees_backups {
            let is_quiet = stop_writers(snapshot, plan) || elapsed >= STOPPING;
            let start = job::job(view, key, Task::Purge { incarnation }, None).filter(|_| is_quiet && job.is_none());
            let rights = rights(view).into_iter().filter_map(|object| drift::ensure(snapshot, &object));
            plan.run(rights.map(|step| Step { event: None, ..step }).chain(start.map(Step::create)));
        }
        return;
    }

    let purged = job.as_ref().is_some_and(Job::succeeded);
    let mut keys: Vec<Key> = rights(view).into_iter().map(|object| object.key).collect();
    // Left running, it would delete the backups of a cluster that adopts the volumes.
    keys.extend(
        job.as_ref().filter(|job| job.end().is_none() || job.stuck().is_some() && !purged).map(|it| it.key.clone()),
    );
    if purged {
        let records = Backup::all(&snapshot.objects).into_iter().filter(|it| it.status.phase == BackupPhase::Succeeded);
        keys.extend(records.map(|backup| backup.request.key));
    }
    let mut left = Vec::new();
    if deletes(view, |it| it.volumes) {
        let (doomed, kept) = sort_claims(view, lacks_commits || is_cut_off(view));
        let secrets = [names::password_secret, names::ca_secret].map(|name| Kind::Secret.named(name(view.name())));
        keys.extend(secrets.into_iter().filter(|_| doomed.is_empty() && kept.is_empty()));
        keys.extend(doomed);
        left.extend((!kept.is_empty()).then(|| {
            format!(
                "The claims {} are kept, because they may hold commits that the backups lack. To give those up: \
                 `kubectl -n {} delete pvc,secret -l {}={}`.",
                in_words(kept.iter().map(|key| &key.name)),
                snapshot.namespace,
                names::CLUSTER_LABEL,
                view.name()
            )
        }));
    }
    let steps: Vec<Step> = keys.into_iter().filter_map(|key| Step::delete(snapshot, key)).collect();
    if purging.is_some() && !purged {
        let why = job.and_then(|job| job.end()).unwrap_or_else(|| "The purge did not finish in time.".to_owned());
        left.push(format!("Backups may be left in the repository. {why}"));
    }
    if !steps.is_empty() {
        left.push(format!("{} may be left.", in_words(steps.iter().map(|step| &step.key))));
    }
    let warning = (!left.is_empty()).then(|| Event::warning("CleanupIncomplete", left.join(" ")));
    plan.finalizer = (steps.is_empty() || elapsed >= DEADLINE).then_some(Finalizer::Remove(warning));
    steps.into_iter().for_each(|step| plan.run([step]));
}

/// The instances are started for it if need be, as when the cluster hibernates or Kubernetes has taken them first.
fn await_final_flush(view: &View, plan: &mut Plan) {
    plan.finalizer = None;
    plan.waits.push("The last commits are archived, and then the volumes are deleted.".to_owned());
    plan.waits.extend(final_flush::obstacle(view).map(|obstacle| {
        format!("{obstacle} To finish now and keep the volumes, set spec.onDelete.volumes to Retain.")
    }));
    // Whatever is made in the foreground is deleted again.
    if view.snapshot.deletion == Some(Deletion::Alone) && has_its_names(view, plan) {
        keep_as_it_is(view, plan);
        if view.snapshot.sees_backups {
            backup::plan(view, plan);
        }
    }
}

/// A replica archives nothing. Unless it is seen to follow its source, it may have commits that nothing else does.
fn is_cut_off(view: &View) -> bool {
    let relay = view.primary().and_then(|relay| relay.answer).filter(|_| view.is_replica() && view.settings.follows());
    let follows = relay.is_some_and(|it| it.phase == Phase::Serving && it.source_trouble.is_none());
    keeps_backups(view) && view.takes_no_writes() && view.has_been_founded() && !follows
}

pub fn keeps_backups(view: &View) -> bool {
    view.settings.backup.is_some() && !deletes(view, |it| it.backups)
}

/// The claims that are yet to be deleted, and those that stay for the sake of their commits.
fn sort_claims(view: &View, lacks_commits: bool) -> (Vec<Key>, Vec<Key>) {
    let (snapshot, keeps_backups) = (view.snapshot, keeps_backups(view));
    let ordinal = |key: &Key| names::claim_ordinal(view.name(), &key.name);
    let live =
        snapshot.all_own(Kind::PersistentVolumeClaim).filter(|(_, it)| it["metadata"]["deletionTimestamp"].is_null());
    let has_more = |it| set_aside::is_kept(snapshot, it) || replace::is_passed_over(view, &snapshot.instance(it));
    let claims = live.map(|(key, _)| key.clone()).filter(|key| ordinal(key).is_some());
    claims.partition(|key| !lacks_commits && !ordinal(key).is_some_and(|it| keeps_backups && has_more(it)))
}

/// A cluster that never had data has no backups of its own, whatever its repository holds.
fn to_purge(view: &View) -> Option<String> {
    let asked = deletes(view, |it| it.backups) && view.settings.backup.is_some() && view.has_been_founded();
    let unfounded = view.snapshot.status.restore.as_ref().filter(|_| view.founded().is_none());
    unfounded.map(|restore| restore.old_incarnation.clone()).or_else(|| view.incarnation()).filter(|_| asked)
}

/// The Jobs' account and Role, without an owner: a deletion in the foreground takes whatever the cluster owns.
fn rights(view: &View) -> Vec<Object> {
    let mut objects = view.settings.backup.as_ref().map(|backup| access::for_jobs(view, backup)).unwrap_or_default();
    objects.retain(|object| !view.snapshot.is_foreign(&object.key));
    for object in &mut objects {
        object.json["metadata"]["ownerReferences"] = Value::Null;
    }
    objects
}

/// Returns whether all have stopped.
fn stop_writers(snapshot: &Snapshot, plan: &mut Plan) -> bool {
    let own = |kind| snapshot.all_own(kind).filter(|(_, object)| object["metadata"]["labels"][TASK_LABEL] != PURGE);
    let workloads = [Kind::CronJob, Kind::StatefulSet].into_iter().flat_map(own);
    let mut keys: Vec<Key> =
        workloads.filter(|(_, object)| snapshot.is_controller_of(object)).map(|(key, _)| key.clone()).collect();
    keys.extend(Job::all(snapshot).filter(|job| job.label(TASK_LABEL) != Some(PURGE)).map(|job| job.key));
    let has_ended = |pod: &Value| matches!(pod["status"]["phase"].as_str(), Some("Succeeded" | "Failed"));
    let is_quiet =
        keys.is_empty() && own(Kind::Pod).all(|(_, pod)| has_ended(pod) || crate::objects::pooler::is_its_pod(pod));
    keys.into_iter().for_each(|key| plan.run(Step::delete(snapshot, key)));
    is_quiet
}
