//! Deletes, in an order that leaves every remaining backup whole wherever it is interrupted.

use std::collections::BTreeSet;
use std::time::Duration;

use jiff::Timestamp;

use crate::retention::{self, ABANDONED, Choice, Holding, Keep, Verdict};
use crate::store::{Entry, Spent, is_temporary};
use crate::{BackupId, Catalog, Damage, Error, IncarnationId, Left, Line, Piece, Repository, Result, layout};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Pruned {
    pub removed: Vec<BackupId>,
    /// The backups that remain in the incarnations that retention may delete from.
    pub kept: Vec<BackupId>,
    /// How many were removed from the incarnations that remain.
    pub segments: u64,
    /// Those that were removed whole.
    pub incarnations: Vec<IncarnationId>,
    /// What has expired, and still takes up space.
    pub left: Left,
}

impl Repository {
    /// Removes what is not needed to restore any instant of the last `window`, or the backups to `keep`, from
    /// `current` and the incarnations whose place it took. The newest usable backup always stays. It is safe beside a
    /// running backup.
    pub async fn prune(
        &self,
        current: &IncarnationId,
        window: Duration,
        keep: &Keep,
        now: Timestamp,
    ) -> Result<Pruned> {
        let cutoff = now.checked_sub(window).unwrap_or(Timestamp::MIN);
        let lives = self.descent(current).await?.lives;
        let owned = self.owned(&lives).await?;
        let (mut descent, mut shared) = (Vec::new(), self.catalogs(lives).await?);
        for catalog in shared.drain(..owned.min(shared.len())).collect::<Vec<_>>() {
            descent.push(self.line(&catalog.incarnation.id).holding(catalog).await?);
        }
        let choose =
            |descent: &[Holding]| Choice::of(descent.iter().map(|holding| &holding.catalog).chain(&shared), keep);
        let (choice, verdicts) = self.judge(&mut descent, choose, cutoff, now).await?;
        // The backup that was meant could be any.
        if let Some(hold) = choice.unmatched.first() {
            tracing::warn!(hold, "removing nothing, since a hold names no backup");
            let kept = descent.iter().flat_map(|holding| holding.catalog.ids()).cloned().collect();
            return Ok(Pruned { kept, ..Pruned::default() });
        }
        let mut pruned = Pruned::default();
        // Oldest first, since each is found through its successor.
        for (Holding { catalog, .. }, mut verdict) in descent.into_iter().zip(verdicts).rev() {
            let line = self.line(&catalog.incarnation.id);
            pruned.left.locked |= line.remove_unlocked(&catalog, &mut verdict).await?;
            // A successor stays for as long as its ancestor does.
            if verdict.everything && !pruned.left.locked {
                let left = unless_locked(line.remove_the_rest(&|_, written| !choice.lacks(written)).await)?;
                pruned.left.add(left.unwrap_or(Left { locked: true, hindrance: None }));
                pruned.incarnations.extend((!pruned.left.locked).then(|| line.id().clone()));
            } else {
                let segments = unless_locked(line.remove_wal(&catalog, &verdict, now).await)?;
                pruned.left.locked |= segments.is_none();
                pruned.segments += segments.unwrap_or(0);
                pruned.left.add(line.remove_expired_versions(&catalog, &verdict, &choice).await?);
            }
            pruned.kept.extend(catalog.ids().filter(|id| !verdict.backups.contains(id)).cloned());
            pruned.removed.extend(verdict.backups);
        }
        // Nobody wants those back, so what keeps them is not worth a word.
        self.shared.store.remove_versions(layout::CHECKS, &|_, _| true).await?;
        Ok(pruned)
    }

    /// Nothing is removed on the strength of a backup that has lost a part.
    async fn judge(
        &self,
        descent: &mut [Holding],
        choose: impl Fn(&[Holding]) -> Choice,
        cutoff: Timestamp,
        now: Timestamp,
    ) -> Result<(Choice, Vec<Verdict>)> {
        let mut audited = BTreeSet::new();
        loop {
            let choice = choose(descent);
            let verdicts = retention::decide(descent, &choice, cutoff, now);
            let harmless = descent.iter().zip(&verdicts).all(|(holding, verdict)| {
                let no_wal = verdict.wal_before.zip(holding.catalog.wal.first()).is_none_or(|(to, from)| to <= from);
                verdict.backups.is_empty() && !verdict.everything && no_wal
            });
            let mut sound = true;
            for (Holding { catalog, .. }, verdict) in descent.iter_mut().zip(&verdicts).filter(|_| !harmless) {
                for id in &verdict.relies_on {
                    if audited.insert(id.clone()) {
                        sound &= self.line(&catalog.incarnation.id).audit(catalog, id).await?;
                    }
                }
            }
            if sound {
                return Ok((choice, verdicts));
            }
        }
    }

    /// Removes `current` and the incarnations whose place it is sure to have taken, and names them. It can be repeated.
    pub async fn purge(&self, current: &IncarnationId) -> Result<Vec<IncarnationId>> {
        let ids: Vec<IncarnationId> = match self.owned_incarnations(current).await {
            Ok(lives) => {
                let sure = 1 + lives.iter().take_while(|life| !life.incarnation.origin.presumed).count();
                lives.into_iter().take(sure).rev().map(|life| life.incarnation.id).collect()
            }
            Err(Error::Missing { .. } | Error::Damaged { .. }) => vec![current.clone()],
            Err(error) => return Err(error),
        };
        let mut is_locked = false;
        for id in &ids {
            let line = self.line(id);
            let listed = line.backup_ids().await?;
            let newest_first: Vec<BackupId> = listed.committed.into_iter().rev().collect();
            line.remove_backups(&newest_first, &listed.drafts).await?;
            is_locked |= line.remove_the_rest(&|_, _| true).await?.locked;
        }
        self.shared.store.remove_versions(layout::CHECKS, &|_, _| true).await?;
        if is_locked {
            let remedy = "the bucket's lock still protects versions of the backups. Delete them when it has run out";
            return Err(Error::Locked(remedy.to_owned()));
        }
        Ok(ids)
    }
}

impl Line {
    async fn holding(&self, catalog: Catalog) -> Result<Holding> {
        let mut drafts = Vec::new();
        for id in &catalog.drafts {
            let newest = |newest: &mut Option<Timestamp>, entry: Entry| *newest = Some(entry.modified).max(*newest);
            let written = self.store().fold(&self.layout().parts(id), newest).await?;
            // Some stores go on showing a folder that has been emptied.
            drafts.extend(written.map(|written| (id.clone(), written)));
        }
        Ok(Holding { catalog, drafts })
    }

    async fn remove_backups(&self, backups: &[BackupId], drafts: &[BackupId]) -> Result<()> {
        for id in backups {
            self.store().delete(vec![self.layout().manifest(id)]).await?;
            self.store().clear(&self.layout().parts(id)).await?;
        }
        for id in drafts {
            self.discard(id).await?;
        }
        Ok(())
    }

    /// Takes out of the verdict the backups that a write-once bucket still protects, with all that they need, and
    /// tells whether there are any.
    async fn remove_unlocked(&self, catalog: &Catalog, verdict: &mut Verdict) -> Result<bool> {
        let (mut spared, mut is_locked) = (BTreeSet::new(), false);
        for id in std::mem::take(&mut verdict.backups) {
            if spared.contains(&id) {
                continue;
            } else if unless_locked(self.remove_backups(std::slice::from_ref(&id), &[]).await)?.is_some() {
                verdict.backups.push(id);
                continue;
            }
            is_locked = true;
            for link in catalog.manifest(&id).into_iter().flat_map(|manifest| catalog.ancestry(manifest)) {
                spared.insert(link.id.clone());
                verdict.wal_before = verdict.wal_before.min(Some(link.start.lsn.segment()));
            }
        }
        Ok(unless_locked(self.remove_backups(&[], &verdict.drafts).await)?.is_none() || is_locked)
    }

    /// Only of what is older than the window, and of no tier. Any other object that somebody has deleted can be put back.
    async fn remove_expired_versions(&self, catalog: &Catalog, verdict: &Verdict, choice: &Choice) -> Result<Left> {
        let Some(oldest) = window_begun(catalog, verdict) else { return Ok(Left::default()) };
        let spent = |name: &str, written: Timestamp| match name.split(['/', '.']).collect::<Vec<_>>()[..] {
            ["progress" | "writer", ..] => written < oldest,
            // Until a segment was whole, the bucket as it was then has only these.
            ["pieces", stem, ..] => {
                stem.parse().is_ok_and(|piece: Piece| Some(piece.name.segment) < verdict.wal_before)
            }
            ["wal" | "backups", stem, ..] => {
                stem.parse().is_ok_and(|id| has_expired(&id, verdict, oldest)) && !choice.lacks(written)
            }
            _ => false,
        };
        self.store().remove_versions(self.id().as_str(), &spent).await
    }

    /// Also removes what writers to a folder left behind when they were killed.
    async fn remove_wal(&self, catalog: &Catalog, verdict: &Verdict, now: Timestamp) -> Result<u64> {
        let is_litter = |entry: &Entry| is_temporary(&entry.name) && now.duration_since(entry.modified) >= ABANDONED;
        for folder in [self.layout().progresses(), self.layout().backups()] {
            let litter = self.store().children(&folder).await?.objects.into_iter().filter(is_litter);
            self.store().delete(litter.map(|entry| format!("{folder}/{}", entry.name)).collect()).await?;
        }
        let Some((first_kept, oldest)) = verdict.wal_before.zip(window_begun(catalog, verdict)) else { return Ok(0) };
        let is_old = |entry: &Entry| layout::segment_of(&entry.name).is_some_and(|name| verdict.removes(name.segment));
        let count = self.store().delete_where(&self.layout().wal(), |entry| is_old(entry) || is_litter(entry)).await?;
        let is_old = |entry: &Entry| layout::piece_of(&entry.name).is_some_and(|piece| piece.name.segment < first_kept);
        self.store().delete_where(&self.layout().pieces(), |entry| is_old(entry) || is_litter(entry)).await?;
        self.thin_out_progress(first_kept.start()).await?;
        unless_locked(self.thin_out_writers(oldest).await)?;
        let listed = self.backup_ids().await?;
        let notes = listed.noted.iter().filter(|damage| has_expired(damage, verdict, oldest));
        let notes = notes.map(|damage| self.layout().damage(damage)).collect();
        self.store().delete(notes).await.map(|()| count)
    }

    /// The description goes last, and history files outlast what refers to them, so a catalogue can still be read.
    /// It stays while versions are locked, so that they are found again.
    async fn remove_the_rest(&self, spent: Spent<'_>) -> Result<Left> {
        let (store, layout) = (self.store(), self.layout());
        store.clear(&layout.backups()).await?;
        store.delete_where(&layout.wal(), |entry| layout::segment_of(&entry.name).is_some()).await?;
        store.clear(&layout.pieces()).await?;
        store.clear(&layout.progresses()).await?;
        store.clear(&layout.wal()).await?;
        store.clear(&layout.later_writers()).await?;
        let left = store.remove_versions(self.id().as_str(), spent).await?;
        if left.locked {
            return Ok(left);
        }
        store.delete(vec![layout.writer()]).await?;
        store.delete(vec![layout.incarnation()]).await?;
        store.remove_if_empty(self.id().as_str()).await?;
        store.remove_versions(self.id().as_str(), spent).await
    }
}

/// When the oldest backup began that stays for the window. None if no WAL expires.
fn window_begun(catalog: &Catalog, verdict: &Verdict) -> Option<Timestamp> {
    let kept = || catalog.ids().filter(|id| !verdict.backups.contains(id) && !verdict.tiered.contains(id));
    let parents = kept().filter_map(|id| catalog.manifest(id)?.parent.as_ref());
    verdict.wal_before.map(|_| kept().chain(parents).map(BackupId::begun).min().unwrap_or(Timestamp::MAX))
}

fn has_expired(object: &Damage, verdict: &Verdict, window_begun: Timestamp) -> bool {
    match object {
        Damage::Backup(id) => id.begun() < window_begun && !verdict.tiered.contains(id),
        Damage::Segment(name) => verdict.removes(name.segment),
    }
}

fn unless_locked<T>(outcome: Result<T>) -> Result<Option<T>> {
    match outcome {
        Err(Error::Locked(_)) => Ok(None),
        outcome => outcome.map(Some),
    }
}
