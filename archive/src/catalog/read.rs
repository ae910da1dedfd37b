//! Reads a catalogue from the store.

use std::collections::{BTreeMap, BTreeSet};

use futures::{StreamExt, stream};
use jiff::Timestamp;

use crate::line::READS_AT_ONCE;
use crate::store::Entry;
use crate::wal::{Quarry, Search, Tail};
use crate::{
    BackupId, Catalog, Damage, Error, Line, Lineage, Lsn, Manifest, Progress, Result, Segment, Segments, Timeline,
    Window, layout,
};

/// How far back from the end of the WAL its last commit is looked for.
const LAST_SEGMENTS: usize = 64;

pub(crate) struct BackupIds {
    pub committed: BTreeSet<BackupId>,
    pub drafts: Vec<BackupId>,
    pub noted: Vec<Damage>,
}

#[derive(Default)]
struct Listed {
    segments: BTreeMap<Timeline, Segments>,
    histories: BTreeSet<Timeline>,
    bytes: u64,
}

impl Line {
    pub(crate) async fn backup_ids(&self) -> Result<BackupIds> {
        let listed = self.store().children(&self.layout().backups()).await?;
        let committed: BTreeSet<_> =
            listed.objects.iter().filter_map(|entry| layout::manifest_of(&entry.name)).collect();
        let drafts = listed.folders.iter().filter_map(|name| name.parse().ok()).filter(|id| !committed.contains(id));
        let noted = listed.objects.iter().filter_map(|entry| layout::damage_of(&entry.name)).collect();
        Ok(BackupIds { drafts: drafts.collect(), committed, noted })
    }

    /// It lists the WAL and reads every manifest, but does not look at parts: see [`Self::audit`].
    pub async fn catalog(&self) -> Result<Catalog> {
        let (mut catalog, noted) = self.catalog_and_notes().await?;
        noted.iter().for_each(|damage| catalog.condemn(damage));
        Ok(catalog)
    }

    /// The damage that has been noted is not yet counted in this one.
    pub(crate) async fn catalog_and_notes(&self) -> Result<(Catalog, Vec<Damage>)> {
        let incarnation = self.incarnation().await?;
        // Against the order of writing, so that nothing read here refers to something newer than what is read next.
        let BackupIds { committed, drafts, noted } = self.backup_ids().await?;
        let (mut manifests, mut broken) = (Vec::<Manifest>::new(), BTreeMap::new());
        let reads = stream::iter(committed).map(|id| async { (self.read(&self.layout().manifest(&id)).await, id) });
        let mut reads = reads.buffered(READS_AT_ONCE);
        while let Some((read, id)) = reads.next().await {
            match read {
                Ok(manifest) => manifests.extend::<Option<Manifest>>(manifest),
                Err(error @ Error::Damaged { .. }) => drop(broken.insert(id, error)),
                Err(error) => return Err(error),
            }
        }
        manifests.sort_by_key(|manifest| (manifest.end.lsn, manifest.finished));
        let progresses = self.progress().await?;
        let note = |listed: &mut Listed, entry: Entry| {
            if let Some(name) = layout::segment_of(&entry.name) {
                listed.segments.entry(name.timeline).or_default().insert(name.segment);
                listed.bytes += entry.bytes;
            }
            listed.histories.extend(Timeline::from_history_name(&entry.name));
        };
        let listed = self.store().fold(&self.layout().wal(), note).await?;
        let lineage = self.adopted(progresses.last().copied(), &listed).await?;
        let mut wal = Segments::default();
        for (timeline, segments) in &listed.segments {
            segments
                .iter()
                .filter(|segment| lineage.name_of(*segment).timeline == *timeline)
                .for_each(|segment| wal.insert(segment));
        }
        let on_lineage =
            || progresses.iter().rev().filter(|progress| lineage.contains(progress.timeline, progress.through));
        let time = on_lineage().find_map(|progress| progress.time);
        let mut progress = on_lineage().next().map(|newest| Progress { time, ..*newest });
        // A timeline without a progress object of its own reaches at least as far as its newest segment.
        if let Some((progress, last)) =
            progress.as_mut().filter(|progress| progress.timeline != lineage.head()).zip(wal.last())
        {
            progress.through = progress.through.max(last.end());
        }
        let (keys, recipients, wal_bytes) = (self.shared.keys.names(), self.shared.keys.recipients(), listed.bytes);
        let damaged_wal = Segments::default();
        let catalog = Catalog {
            incarnation,
            lineage,
            progress,
            wal,
            damaged_wal,
            manifests,
            broken,
            drafts,
            keys,
            recipients,
            wal_bytes,
        };
        Ok((catalog, noted))
    }

    /// The lineage of the newest progress, or of later WAL that continues all of it: its progress object
    /// has been lost or is yet to be written, and to ignore it would pass old data off as the latest.
    async fn adopted(&self, progress: Option<Progress>, listed: &Listed) -> Result<Lineage> {
        let (known, through) =
            progress.map_or((Timeline::FIRST, Lsn(0)), |progress| (progress.timeline, progress.through));
        for timeline in listed.histories.iter().rev().filter(|timeline| **timeline > known) {
            if !listed.segments.contains_key(timeline) && !self.has_pieces_on(*timeline).await? {
                continue;
            }
            match self.lineage(*timeline).await {
                Ok(lineage) if progress.is_none() || lineage.contains(known, through) => return Ok(lineage),
                Ok(_) | Err(Error::Missing { .. }) => {}
                Err(error) => return Err(error),
            }
        }
        self.lineage(known).await
    }

    /// From the stored history of `timeline`.
    pub async fn lineage(&self, timeline: Timeline) -> Result<Lineage> {
        if timeline == Timeline::FIRST {
            return Ok(Lineage::root(timeline));
        }
        let object = self.layout().history(timeline);
        let history = self.get_history(timeline).await?.ok_or_else(|| Error::missing(&object))?;
        Lineage::parse(timeline, &history).map_err(|_| Error::damaged(&object, "it is not a timeline's history"))
    }

    /// Lists the parts of a backup and of its ancestors, and tells whether all are there, in the right size.
    /// If not, the catalogue no longer counts it as usable.
    pub async fn audit(&self, catalog: &mut Catalog, id: &BackupId) -> Result<bool> {
        let Some(manifest) = catalog.manifest(id) else { return Ok(false) };
        let chain: Vec<Manifest> = catalog.ancestry(manifest).cloned().collect();
        for link in chain {
            if let Some(fault) = self.fault_in_parts(&link).await? {
                tracing::warn!(%fault, "a backup cannot be used");
                catalog.broken.insert(link.id, fault);
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Lists the parts of every backup.
    pub(crate) async fn audit_all(&self, catalog: &mut Catalog) -> Result<()> {
        for manifest in &catalog.manifests {
            if let Some(fault) = self.fault_in_parts(manifest).await? {
                catalog.broken.insert(manifest.id.clone(), fault);
            }
        }
        Ok(())
    }

    /// What follows the last whole segment that replay from this backup can reach.
    pub(crate) async fn tail(&self, catalog: &Catalog, backup: &Manifest) -> Result<Tail> {
        let name = catalog.lineage.name_of(catalog.reach(backup).next());
        if catalog.damaged_wal.contains(name.segment) {
            return Ok(Tail::empty(name, 0));
        }
        self.tail_or_whole(name, catalog.progress.map_or(Lsn(0), |progress| progress.through)).await
    }

    /// When the last transaction ended that replay from this backup can reach.
    pub(crate) async fn last_end(
        &self,
        catalog: &Catalog,
        backup: &Manifest,
        tail: &Tail,
    ) -> Result<Option<Timestamp>> {
        for number in (backup.end.lsn.segment().0..=tail.reach().0).rev().take(LAST_SEGMENTS) {
            let search = Search::new(Quarry::Nothing, backup.end.lsn, catalog.incarnation.major);
            let search = self.scan(&catalog.lineage, Segment(number)..=Segment(number), tail, search).await?;
            if search.latest_end.is_some() {
                return Ok(search.latest_end);
            }
        }
        Ok(None)
    }

    /// What can still be restored if no backup reaches the end of the archive.
    pub(crate) async fn severed_window(&self, catalog: &Catalog) -> Result<Option<Window>> {
        let Some(newest) = catalog.usable().next_back().filter(|_| catalog.window().is_none()) else { return Ok(None) };
        let last_end = match async { self.last_end(catalog, newest, &self.tail(catalog, newest).await?).await }.await {
            Err(error) if error.is_transient() => return Err(error),
            read => read.ok().flatten(),
        };
        let same_run = catalog.usable().filter(|manifest| catalog.reach(manifest) == catalog.reach(newest));
        let from = same_run.map(|manifest| manifest.finished).fold(newest.finished, Timestamp::min);
        Ok(Some(Window { from, until: last_end.max(Some(newest.finished)) }))
    }
}
