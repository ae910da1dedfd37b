//! Asks for a full backup when the primary finds that one is needed, or a drill has failed.

use howdah_contract::report::Want;
use howdah_crds::backup::BackupPhase;
use jiff::SignedDuration;

use super::drills;
use crate::model::kind::{Key, Kind};
use crate::model::request::Backup;
use crate::model::view::View;

const FIRST_WAIT: SignedDuration = SignedDuration::from_secs(15);
const LONGEST_WAIT: SignedDuration = SignedDuration::from_hours(1);
const FAILURES_KEPT: usize = 3;

pub struct WantedBackup {
    pub key: Key,
    pub want: Want,
}

pub fn decide(view: &View, backups: &[Backup]) -> Option<WantedBackup> {
    let snapshot = view.snapshot;
    // No backup is good until its WAL has been archived.
    let known = view.archive().filter(|archive| archive.failure.is_empty())?.backups.as_ref()?;
    let want = known.want.clone().or_else(|| drills::want(view, backups))?;
    let is_recent =
        |backup: &Backup, wait| backup.ended().is_none_or(|ended| snapshot.now.duration_since(ended) < wait);
    // Any backup will do, and the primary may not have heard of one that has just ended.
    if snapshot.restoring().is_some() || backups.iter().any(|backup| is_recent(backup, FIRST_WAIT)) {
        return None;
    }
    let stem = format!("{}-{}-", view.name(), want.token);
    let attempts =
        backups.iter().filter_map(|backup| Some((backup.name().strip_prefix(&stem)?.parse::<u16>().ok()?, backup)));
    let attempt = match attempts.max_by_key(|(attempt, _)| *attempt) {
        Some((attempt, last)) => {
            let wait = (FIRST_WAIT * (1 << attempt.saturating_sub(1).min(8))).min(LONGEST_WAIT);
            if is_recent(last, wait) { return None } else { attempt.checked_add(1)? }
        }
        None => 1,
    };
    Some(WantedBackup { key: Kind::PostgresBackup.named(format!("{stem}{attempt}")), want })
}

/// Deleting a PostgresBackup leaves its backup in the repository.
pub fn spent(view: &View, backups: &[Backup]) -> Vec<Key> {
    let Some(settings) = &view.settings.backup else { return Vec::new() };
    let (snapshot, mut failures, mut spent) = (view.snapshot, 0, Vec::new());
    let window = snapshot.status.backup.as_ref().and_then(|status| status.restorable_from.as_ref());
    for backup in backups.iter().rev().filter(|backup| backup.wanted_for().is_some()) {
        let Some(ended) = backup.ended() else { continue };
        let is_old =
            snapshot.now.duration_since(ended).unsigned_abs() > settings.retention + LONGEST_WAIT.unsigned_abs();
        let is_spent = if backup.status.phase == BackupPhase::Failed {
            failures += 1;
            is_old || failures > FAILURES_KEPT
        } else {
            is_old && window.is_some_and(|from| from.0 > ended)
        };
        spent.extend(is_spent.then(|| backup.request.key.clone()));
    }
    spent
}
