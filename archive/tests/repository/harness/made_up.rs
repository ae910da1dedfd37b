//! Segments and backups that have the shape of real ones. Segment N is written in hour N.

use std::os::unix::fs::FileExt;

use howdah_archive::*;
use jiff::Timestamp;
use rand::rngs::SmallRng;
use rand::{RngCore, SeedableRng};
use tempfile::NamedTempFile;

pub const SYSTEM_ID: u64 = 7_000_000_000_000_000_001;

pub fn at(hour: u64) -> Timestamp {
    Timestamp::from_second(1_767_225_600 + 3600 * hour as i64).unwrap()
}

pub fn id(text: &str) -> IncarnationId {
    text.parse().unwrap()
}

pub fn name(timeline: u32, segment: u64) -> SegmentName {
    SegmentName { timeline: Timeline(timeline), segment: Segment(segment) }
}

pub fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}

pub async fn line(repository: &Repository, name: &str, born: u64, succeeds: Option<&str>) -> Line {
    let succeeds = succeeds.map(id);
    let restored_from = succeeds.clone().map(|incarnation| RestoredFrom { incarnation, lsn: Segment(born).start() });
    let (line, origin) = (repository.line(&id(name)), Origin { restored_from, succeeds, presumed: false });
    let cluster = "shop/orders".to_owned();
    let incarnation = Incarnation { id: id(name), cluster, system_id: SYSTEM_ID, major: 18, created: at(born), origin };
    line.describe(incarnation).await.unwrap();
    line
}

/// One page, with a commit half way through the segment's hour and then `filling`.
pub fn segment(name: SegmentName, filling: &[u8]) -> NamedTempFile {
    let committed = at(name.segment.0).as_microsecond() + 1_800_000_000 - 946_684_800_000_000;
    let page: &[&[u8]] = &[
        &0xD118_u16.to_ne_bytes(),
        &2_u16.to_ne_bytes(),
        &name.timeline.0.to_ne_bytes(),
        &name.segment.start().0.to_ne_bytes(),
        &[0; 8],
        &SYSTEM_ID.to_ne_bytes(),
        &(SEGMENT_BYTES as u32).to_ne_bytes(),
        &8192_u32.to_ne_bytes(),
        &34_u32.to_ne_bytes(),
        &(1000 + name.segment.0 as u32).to_ne_bytes(),
        &[0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 255, 8],
        &committed.to_ne_bytes(),
        &[0; 14],
        filling,
    ];
    let file = NamedTempFile::new().unwrap();
    file.as_file().set_len(SEGMENT_BYTES).unwrap();
    file.as_file().write_all_at(&page.concat(), 0).unwrap();
    file
}

/// Stores these segments, and a progress that reaches the last.
pub async fn archive(line: &Line, timeline: u32, segments: impl IntoIterator<Item = u64>) {
    let mut last = 0;
    for number in segments {
        line.put_segment(name(timeline, number), segment(name(timeline, number), &[]).path()).await.unwrap();
        last = number;
    }
    let progress = Progress { timeline: Timeline(timeline), through: Segment(last).end(), time: Some(at(last)) };
    line.put_progress(progress).await.unwrap();
}

/// Deletes the spent pieces of these segments.
pub async fn sweep(line: &Line, lineage: &Lineage, segments: std::ops::Range<u64>) {
    for segment in segments.map(Segment) {
        let stored = line.list_pieces(lineage, segment).await.unwrap().into_iter().collect();
        line.delete_pieces(&line.spent_pieces(lineage, &stored).await.unwrap()).await.unwrap();
    }
}

/// The entries of a base backup within one segment. A name that ends in `/` is a folder.
pub fn contents(within: SegmentName, parent: Option<&Manifest>, data: &[(&str, Vec<u8>)]) -> Vec<(String, Vec<u8>)> {
    let (start, end) = (Lsn(within.segment.start().0 + 40), Lsn(within.segment.start().0 + 80));
    let timeline = within.timeline;
    let mut label = format!("START WAL LOCATION: {start} (file {within})\nSTART TIMELINE: {timeline}\n");
    label.extend(parent.map(|parent| format!("INCREMENTAL FROM LSN: {}\n", parent.start.lsn)));
    let manifest = format!(
        r#"{{"Files": [], "WAL-Ranges": [{{"Timeline": {timeline}, "Start-LSN": "{start}", "End-LSN": "{end}"}}]}}"#
    );
    let first = [("backup_label", label.into_bytes()), ("global/", Vec::new())];
    let last = [("global/pg_control", SYSTEM_ID.to_ne_bytes().to_vec()), ("backup_manifest", manifest.into_bytes())];
    first.iter().chain(data).chain(&last).map(|(path, bytes)| (path.to_string(), bytes.clone())).collect()
}

pub fn tar(contents: &[(String, Vec<u8>)]) -> Vec<u8> {
    let mut builder = tar::Builder::new(Vec::new());
    for (path, bytes) in contents {
        let mut header = tar::Header::new_ustar();
        header.as_old_mut().name[..path.len()].copy_from_slice(path.as_bytes());
        header.set_entry_type(if path.ends_with('/') { tar::EntryType::Directory } else { tar::EntryType::Regular });
        header.set_mode(0o700);
        header.set_size(bytes.len() as u64);
        header.set_cksum();
        builder.append(&header, &bytes[..]).unwrap();
    }
    builder.into_inner().unwrap()
}

pub fn facts(hour: u64, parent: Option<&Manifest>) -> Facts {
    let (name, instance) = (format!("at-{hour}"), "orders-2".to_owned());
    Facts { name, instance, parent: parent.map(|parent| parent.id.clone()), started: at(hour), finished: at(hour) }
}

pub async fn draft(line: &Line, hour: u64, stream: &[u8]) -> Result<Draft> {
    let id = format!("{}-00beef", at(hour).strftime("%Y%m%d-%H%M%S")).parse().unwrap();
    line.write_backup(&id, stream, |_| {}).await
}

pub async fn backup(line: &Line, timeline: u32, hour: u64, parent: Option<&Manifest>) -> Manifest {
    let draft = draft(line, hour, &tar(&contents(name(timeline, hour), parent, &[]))).await.unwrap();
    line.commit(draft, facts(hour, parent)).await.unwrap()
}
