//! Plans a restore from one incarnation.

use std::ops::RangeInclusive;

use jiff::Timestamp;
use tokio::sync::Mutex;

use super::{Goal, Plan, Stop, Target};
use crate::wal::{Quarry, Search, Tail};
use crate::{BackupId, Catalog, Damage, Error, IncarnationId, Line, Lsn, Manifest, Result, Segment};

/// Why the target is not in this incarnation. It may be in another.
#[derive(Debug, thiserror::Error)]
pub enum Miss {
    #[error(
        "incarnation {incarnation} has no backup. Wait for its first{}",
        .ancestor.as_ref().map(|id| format!(", or set incarnation to {id}, which it was restored from")).unwrap_or_default()
    )]
    NoBackup { incarnation: IncarnationId, ancestor: Option<IncarnationId> },
    #[error("there is no backup {name:?}. Name one that succeeded and is within the retention, such as {known:?}")]
    NoSuchBackup { name: String, known: Vec<String> },
    #[error("fromBackup {0} does not lead to the target. Leave it out, or name a backup that ends before the target")]
    Elsewhere(BackupId),
    #[error("{target} is before the oldest backup, which ends at {earliest}. Choose that or a later target")]
    TooEarly { target: String, earliest: String },
    #[error(
        "{target} is after the end of the archive, which reaches {latest}. Choose an earlier target, or leave it out \
         to restore the latest commit"
    )]
    TooLate { target: String, latest: String },
    #[error("{what} is not in the WAL that follows a usable backup. {advice}")]
    NotFound { what: String, advice: &'static str },
}

/// Beyond any that is stored.
const LAST: Segment = Segment(u64::MAX);

type Found<T> = Result<Result<T, Miss>>;

struct Route {
    backup: Manifest,
    last_segment: Segment,
    stop: Stop,
}

struct Planner<'a> {
    line: Line,
    catalog: Catalog,
    goal: &'a Goal,
    /// The one that was read last.
    tail: Mutex<Option<Tail>>,
}

/// Goes round the damage that was `found`, and that which has been noted. A good copy may have been put back since,
/// so a segment with a note is read again, and a backup with one is the last resort.
pub async fn plan(line: Line, goal: &Goal, found: &[Damage]) -> Found<Plan> {
    let (mut catalog, noted) = line.catalog_and_notes().await?;
    found.iter().for_each(|damage| catalog.condemn(damage));
    let mut suspects = Vec::new();
    for damage in noted {
        match damage {
            Damage::Backup(_) => suspects.push(damage),
            Damage::Segment(name) => match line.verify_segment(name).await {
                Err(error) if error.is_transient() => return Err(error),
                Err(_) => catalog.condemn(&damage),
                Ok(()) => {}
            },
        }
    }
    let mut wary = Planner { line: line.clone(), catalog: catalog.clone(), goal, tail: Mutex::default() };
    suspects.iter().for_each(|damage| wary.catalog.condemn(damage));
    match wary.plan().await {
        Err(error) if error.is_transient() => Err(error),
        Ok(Err(_)) | Err(_) if !suspects.is_empty() => {
            Planner { line, catalog, goal, tail: Mutex::default() }.plan().await
        }
        outcome => outcome,
    }
}

impl Planner<'_> {
    /// A backup that turns out to have lost a part is passed over for an older one. A damaged segment at the end of
    /// the route may lie beyond the target.
    async fn plan(mut self) -> Found<Plan> {
        let route = 'routes: loop {
            let route = match (self.route().await, self.pinned_objection()) {
                (Ok(Ok(route)), _) => route,
                (Err(error), _) if error.is_transient() => return Err(error),
                (_, Some(objection)) | (Err(objection), _) => return Err(objection),
                (Ok(Err(miss)), None) => return Ok(Err(miss)),
            };
            if !self.line.audit(&mut self.catalog, &route.backup.id).await? {
                continue;
            }
            // Keys can have changed between the backup and the target.
            for segment in [route.backup.start.lsn.segment(), route.last_segment.min(self.catalog.reach(&route.backup))]
            {
                let name = self.catalog.lineage.name_of(segment);
                match self.line.verify_segment(name).await {
                    Err(Error::Damaged { .. }) if self.catalog.wal.contains(segment) => {
                        self.catalog.condemn(&Damage::Segment(name));
                        continue 'routes;
                    }
                    outcome => outcome?,
                }
            }
            break route;
        };
        let uncombined = match self.uncombined(&route).await {
            Err(error) if error.is_transient() => return Err(error),
            other => other.ok().flatten(),
        };
        let tail = self.tail.lock().await.take();
        let uncombined = uncombined.map(|route| self.along(route, tail.clone()).into());
        Ok(Ok(Plan { uncombined, ..self.along(route, tail) }))
    }

    async fn tail(&self, backup: &Manifest) -> Result<Tail> {
        let mut last = self.tail.lock().await;
        match last.as_ref().filter(|tail| tail.name.segment == self.catalog.reach(backup).next()) {
            Some(tail) => Ok(tail.clone()),
            None => Ok(last.insert(self.line.tail(&self.catalog, backup).await?).clone()),
        }
    }

    async fn uncombined(&self, route: &Route) -> Result<Option<Route>> {
        let reaches = |full: &&Manifest| {
            self.catalog.flaw(full).is_none() && self.catalog.reach(full) == self.catalog.reach(&route.backup)
        };
        let Some(full) = self.catalog.ancestry(&route.backup).skip(1).last().filter(reaches) else { return Ok(None) };
        match route.stop {
            Stop::Consistent => self.replaying_to(full, route.backup.end.lsn).await,
            stop => Ok(Some(Route { backup: full.clone(), last_segment: route.last_segment, stop })),
        }
    }

    fn along(&self, Route { backup, last_segment, stop }: Route, tail: Option<Tail>) -> Plan {
        let (incarnation, lineage) = (self.catalog.incarnation.clone(), self.catalog.lineage.clone());
        let chain: Vec<Manifest> = self.catalog.chain(&backup).into_iter().flatten().cloned().collect();
        let scratch = chain.iter().filter(|_| chain.len() > 1).map(|link| link.data_bytes);
        let needed_bytes = scratch.fold(backup.restored_bytes, u64::saturating_add);
        let tail = tail.filter(|tail| tail.name.segment == last_segment);
        Plan { incarnation, chain, lineage, last_segment, tail, stop, needed_bytes, uncombined: None }
    }

    async fn route(&self) -> Found<Route> {
        if let Some(id) = &self.goal.backup
            && self.catalog.ids().all(|known| known != id)
        {
            return Ok(Err(self.no_such(id.as_str())));
        }
        if let Target::Backup(name) = &self.goal.target {
            return self.to_backup(name.trim()).await;
        }
        let backups: Vec<&Manifest> = self.catalog.usable().filter(|manifest| self.allows(&manifest.id)).collect();
        let (Some(oldest), Some(newest)) = (backups.first(), backups.last()) else { return self.none_usable() };
        match &self.goal.target {
            Target::Latest | Target::Backup(_) => self.to_end(newest).await.map(Ok),
            Target::Time(at) => match backups.iter().rfind(|manifest| manifest.finished <= *at) {
                Some(backup) => self.to_time(backup, *at).await,
                None => self.too_early(at, oldest.finished, |manifest| manifest.finished <= *at),
            },
            Target::Lsn(at) => match backups.iter().rfind(|manifest| manifest.end.lsn <= *at) {
                Some(backup) => self.to_lsn(backup, *at).await,
                None => self.too_early(at, oldest.end.lsn, |manifest| manifest.end.lsn <= *at),
            },
            Target::Xid(xid) => {
                let found = self.to_record(&backups, Quarry::Xid(*xid), self.goal.inclusive).await?;
                let advice = "Check that it has ended, that it changed something, and that it is within the retention";
                Ok(found.ok_or_else(|| Miss::NotFound { what: format!("the end of transaction {xid}"), advice }))
            }
            Target::RestorePoint(name) => {
                let found = self.to_record(&backups, Quarry::RestorePoint(name.clone()), true).await?;
                let advice = "Check its spelling, and that it is within the retention";
                Ok(found.ok_or_else(|| Miss::NotFound { what: format!("restore point {name:?}"), advice }))
            }
        }
    }

    /// Earlier backups stand in for one that was asked for and is broken.
    fn allows(&self, id: &BackupId) -> bool {
        self.goal.backup.as_ref().is_none_or(|pinned| pinned == id || (id < pinned && self.catalog.is_broken(pinned)))
    }

    fn pinned_objection(&self) -> Option<Error> {
        self.catalog.objection(self.goal.backup.as_ref().filter(|pinned| self.catalog.is_broken(pinned))?)
    }

    fn none_usable(&self) -> Found<Route> {
        let incarnation = &self.catalog.incarnation;
        let ancestor = incarnation.origin.restored_from.as_ref().map(|from| from.incarnation.clone());
        match self.goal.backup.as_ref().or(self.catalog.newest()).and_then(|id| self.catalog.objection(id)) {
            Some(objection) => Err(objection),
            None => Ok(Err(Miss::NoBackup { incarnation: incarnation.id.clone(), ancestor })),
        }
    }

    /// If a backup is early enough, what is wrong with it is the real reason.
    fn too_early(
        &self,
        target: impl ToString,
        earliest: impl ToString,
        fits: impl Fn(&Manifest) -> bool,
    ) -> Found<Route> {
        let flawed = self.catalog.manifests.iter().rfind(|manifest| self.allows(&manifest.id) && fits(manifest));
        match flawed.and_then(|manifest| self.catalog.objection(&manifest.id)) {
            Some(objection) => Err(objection),
            None => Ok(Err(match self.goal.backup.clone() {
                Some(pinned) => Miss::Elsewhere(pinned),
                None => Miss::TooEarly { target: target.to_string(), earliest: earliest.to_string() },
            })),
        }
    }

    async fn to_end(&self, backup: &Manifest) -> Result<Route> {
        let tail = self.tail(backup).await?;
        if !self.is_gapless(backup, &tail) {
            return Err(self.gap("the latest commit", backup).await?);
        }
        let last_record = tail.search(Search::new(Quarry::Nothing, Lsn(0), self.catalog.incarnation.major)).last_record;
        Ok(Route { backup: backup.clone(), last_segment: tail.reach(), stop: Stop::End(last_record) })
    }

    /// Whether replay from this backup gets to the end of the archive.
    fn is_gapless(&self, backup: &Manifest, tail: &Tail) -> bool {
        self.catalog.reaches_end(backup) && tail.fault.is_none()
    }

    async fn to_backup(&self, name: &str) -> Found<Route> {
        let by_id = self.catalog.ids().find(|id| id.as_str() == name);
        let by_name = self
            .catalog
            .manifests
            .iter()
            .rfind(|manifest| manifest.name == name && self.allows(&manifest.id))
            .map(|manifest| &manifest.id);
        let named = by_id.or(by_name).or(self
            .catalog
            .manifests
            .iter()
            .rfind(|manifest| manifest.name == name)
            .map(|manifest| &manifest.id));
        let broken = named.filter(|id| self.catalog.is_broken(id));
        if let Some(route) = self.round(broken.and_then(|id| self.catalog.manifest(id))).await? {
            return Ok(Ok(route));
        }
        let id = by_id.or(by_name).filter(|id| self.allows(id));
        if let Some(objection) = id.and_then(|id| self.catalog.objection(id)) {
            return Err(objection);
        }
        let route = id.and_then(|id| self.catalog.manifest(id)).map(|backup| Route {
            backup: backup.clone(),
            last_segment: backup.end.lsn.last_segment().max(backup.start.lsn.segment()),
            stop: Stop::Consistent,
        });
        let exists = by_id.is_some() || self.catalog.manifests.iter().any(|manifest| manifest.name == name);
        let elsewhere = self.goal.backup.clone().filter(|_| exists).map(Miss::Elsewhere);
        Ok(route.ok_or_else(|| elsewhere.unwrap_or_else(|| self.no_such(name))))
    }

    /// The way to the end of a broken backup from an earlier one.
    async fn round(&self, broken: Option<&Manifest>) -> Result<Option<Route>> {
        let Some(broken) = broken.filter(|span| self.catalog.covers(span.start, span.end)) else { return Ok(None) };
        let earlier =
            self.catalog.usable().rfind(|manifest| manifest.end.lsn <= broken.end.lsn && self.allows(&manifest.id));
        match earlier {
            Some(earlier) => self.replaying_to(earlier, broken.end.lsn).await,
            None => Ok(None),
        }
    }

    /// Stops before the first record from `at` on.
    async fn replaying_to(&self, backup: &Manifest, at: Lsn) -> Result<Option<Route>> {
        let next = self.scan(backup, at.segment()..=LAST, Quarry::AnyRecord, at).await?.found;
        let stop = Stop::Lsn { at, inclusive: false };
        Ok(next.map(|(_, last_segment)| Route { backup: backup.clone(), last_segment, stop }))
    }

    fn no_such(&self, name: &str) -> Miss {
        let known = self.catalog.usable().rev().take(5).map(|manifest| manifest.id.to_string()).collect();
        Miss::NoSuchBackup { name: name.to_owned(), known }
    }

    /// PostgreSQL stops at a time only when it meets a transaction that ended after it.
    async fn to_time(&self, backup: &Manifest, at: Timestamp) -> Found<Route> {
        let tail = self.tail(backup).await?;
        let whole = self.is_gapless(backup, &tail);
        let marked = self.catalog.progress.and_then(|progress| progress.time).filter(|_| whole);
        if marked < Some(at) {
            let last_end = self.line.last_end(&self.catalog, backup, &tail).await?;
            if last_end <= Some(at) && !whole {
                return Err(self.gap(&at.to_string(), backup).await?);
            } else if last_end <= Some(at) {
                let latest = last_end.max(marked).map_or(format!("backup {}", backup.id), |time| time.to_string());
                return Ok(Err(Miss::TooLate { target: at.to_string(), latest }));
            }
        }
        let stop = Stop::Time { at, inclusive: self.goal.inclusive };
        Ok(Ok(Route { backup: backup.clone(), last_segment: tail.reach(), stop }))
    }

    async fn to_lsn(&self, backup: &Manifest, at: Lsn) -> Found<Route> {
        let tail = self.tail(backup).await?;
        if let Some((_, last_segment)) = self.scan(backup, at.segment()..=LAST, Quarry::AnyRecord, at).await?.found {
            let stop = Stop::Lsn { at, inclusive: self.goal.inclusive };
            Ok(Ok(Route { backup: backup.clone(), last_segment, stop }))
        } else if self.is_gapless(backup, &tail) || Some(at) >= self.catalog.end() {
            let end = self.catalog.end().map_or(tail.end(), |end| end.max(tail.end()));
            Ok(Err(Miss::TooLate { target: at.to_string(), latest: format!("the last record before {}", at.min(end)) }))
        } else {
            Err(self.gap(&at.to_string(), backup).await?)
        }
    }

    /// Searches what follows the newest backup first, and then the stretch between each backup and the next.
    async fn to_record(&self, backups: &[&Manifest], quarry: Quarry, inclusive: bool) -> Result<Option<Route>> {
        let mut limit = LAST;
        for backup in backups.iter().rev() {
            let run = backup.start.lsn.segment()..=limit;
            if let Some((at, last_segment)) = self.scan(backup, run, quarry.clone(), backup.end.lsn).await?.found {
                return Ok(Some(Route { backup: (*backup).clone(), last_segment, stop: Stop::Lsn { at, inclusive } }));
            }
            limit = backup.end.lsn.segment().next();
        }
        Ok(None)
    }

    /// Those of the segments that replay from this backup can reach.
    async fn scan(&self, backup: &Manifest, run: RangeInclusive<Segment>, quarry: Quarry, from: Lsn) -> Result<Search> {
        let search = Search::new(quarry, from, self.catalog.incarnation.major);
        self.line.scan(&self.catalog.lineage, run, &self.tail(backup).await?, search).await
    }

    async fn gap(&self, target: &str, backup: &Manifest) -> Result<Error> {
        // A later backup that would have done says more than the gap does.
        let later = self
            .catalog
            .manifests
            .iter()
            .rfind(|manifest| manifest.end.lsn > backup.end.lsn && self.allows(&manifest.id));
        let later =
            later.filter(|_| self.goal.target == Target::Latest).filter(|manifest| self.catalog.reaches_end(manifest));
        if let Some(objection) = later.and_then(|manifest| self.catalog.objection(&manifest.id)) {
            return Ok(objection);
        }
        let tail = self.tail(backup).await?;
        let missing = tail.name;
        let before = match self.line.last_end(&self.catalog, backup, &tail).await? {
            Some(time) => format!("a time before {time}"),
            None => format!("backup {}", backup.id),
        };
        let after = self.catalog.usable().find(|manifest| manifest.start.lsn.segment() > missing.segment);
        let after = after.map(|manifest| format!(", or a time from {} on", manifest.finished)).unwrap_or_default();
        let fate = match tail.fault {
            Some(locked @ Error::WrongKey { .. }) => return Ok(locked),
            Some(Error::Damaged { .. }) => "damaged",
            _ if self.catalog.damaged_wal.contains(missing.segment) => "damaged",
            Some(_) if !tail.is_empty() => "incomplete",
            _ => "missing",
        };
        Ok(Error::Impossible(format!(
            "the archive has a gap between backup {} and {target}: WAL segment {missing} is {fate}. Set the target \
             to {before}{after}",
            backup.id
        )))
    }
}
