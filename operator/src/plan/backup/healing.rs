//! A failed drill is followed by a full backup, and that by another drill.

use howdah_contract::job::{Drill, DrillOutcome, LAST_DRILL_KEY, LAST_GOOD_DRILL_KEY, Task};
use howdah_contract::report::Want;
use howdah_crds::backup::{BackupPhase, BackupType};
use howdah_crds::names::{self, WANTED_LABEL};
use jiff::SignedDuration;
use kube::ResourceExt;
use serde_json::json;

use super::drills::recorded;
use crate::kind::Kind;
use crate::objects::fingerprint;
use crate::objects::job::{self, TASK_LABEL, VERIFY};
use crate::plan::jobs::Job;
use crate::plan::request::Backup;
use crate::plan::{Event, Step};
use crate::view::View;

const TOKEN_STEM: &str = "drill";
/// A drill that fails this soon after such a backup has a cause that another would not cure.
const RESPITE: SignedDuration = SignedDuration::from_hours(24);

/// The last drill, if it has failed and no other is under way.
fn failed(view: &View) -> Option<Drill> {
    let is_on = view.settings.backup.as_ref().is_some_and(|backup| !backup.drills.suspend);
    let is_running = Job::all(view.snapshot).any(|job| job.label(TASK_LABEL) == Some(VERIFY) && job.end().is_none());
    let last = recorded(view, LAST_DRILL_KEY).filter(|_| is_on && !is_running)?;
    matches!(last.outcome, DrillOutcome::Failed { .. }).then_some(last)
}

fn occasion(drill: &Drill) -> String {
    format!("{:.7}", fingerprint(json!([drill.job, drill.started])))
}

fn is_followed_by_full_backup(drill: &Drill, backups: &[Backup]) -> bool {
    backups.iter().map(|backup| &backup.status).any(|status| {
        let is_later = status.started.as_ref().is_some_and(|time| time.0 > drill.started);
        is_later && status.phase == BackupPhase::Succeeded && status.kind == Some(BackupType::Full)
    })
}

pub(super) fn want(view: &View, backups: &[Backup]) -> Option<Want> {
    let drill = failed(view).filter(|drill| !is_followed_by_full_backup(drill, backups))?;
    let last_good = recorded(view, LAST_GOOD_DRILL_KEY).map(|drill| drill.started);
    let was_in_vain = |backup: &Backup| {
        let is_for_drill = backup.object.labels().get(WANTED_LABEL).is_some_and(|it| it.starts_with(TOKEN_STEM));
        let ended = backup.ended().filter(|_| is_for_drill && backup.status.phase == BackupPhase::Succeeded);
        ended > last_good && ended.is_some_and(|ended| drill.started.duration_since(ended) < RESPITE)
    };
    let (token, reason) = (format!("{TOKEN_STEM}{}", occasion(&drill)), format!("the drill {} failed", drill.job));
    (!backups.iter().any(was_in_vain)).then_some(Want { token, reason })
}

pub(super) fn drill_again(view: &View, backups: &[Backup]) -> Option<Step> {
    let snapshot = view.snapshot;
    let drill = failed(view).filter(|drill| is_followed_by_full_backup(drill, backups))?;
    let key = Kind::Job.named(format!("{}-{}", names::drill_cron_job(view.name()), occasion(&drill)));
    if view.archive().is_none() || snapshot.status.restore.is_some() || snapshot.objects.contains_key(&key) {
        return None;
    }
    let note = format!("Started the drill {}, because a full backup has followed the one that failed.", key.name);
    let cluster = json!({"metadata": {"name": snapshot.name, "uid": snapshot.uid}});
    let job = job::job(view, key, Task::Verify, Some((Kind::PostgresCluster, &cluster)))?;
    Some(Step::create(job).announced(Event::normal("DrillRepeated", note)))
}
