//! Backups, restores and WAL archiving, beside pgBackRest's.

mod howdah;
mod meter;
mod pgbackrest;
mod workload;

use anyhow::Result;
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::Lab;
use howdah_lab::machine::images::Image;

use self::howdah::{Howdah, Incremental};
use self::pgbackrest::Pgbackrest;
use self::workload::{Measured, bytes};
use super::in_namespace;
use super::verdict::{Findings, Target, Unit, median};

const MIB: f64 = (1 << 20) as f64;
/// 1.25 times as fast.
const TIME_PERCENT: f64 = 80.0;
const SIZE_PERCENT: f64 = 105.0;
const INCREMENTAL_PERCENT: f64 = 3.0;
const MEMORY_MEBIBYTES: f64 = 128.0;
const HUGE_DATABASE_BYTES: f64 = (10u64 << 40) as f64;
/// The most that S3 takes in one PUT.
const OBJECT_MEBIBYTES: f64 = 5.0 * 1024.0;

pub struct Plan {
    /// Of the data, in bytes. The figures of each are held against those of the first.
    pub sizes: Vec<u64>,
    pub runs: usize,
    pub alone: bool,
}

/// The figures at one size.
struct Round {
    size: u64,
    ours: Measured,
    incremental: Incremental,
    theirs: Option<Measured>,
}

/// A quarter of a volume may hold unarchived WAL, and the backlog is as large as the data. Volumes are sparse.
fn volume_size(data: u64) -> String {
    format!("{}Gi", (8 * data).div_ceil(1 << 30) + 1)
}

pub async fn run(lab: &Lab, plan: &Plan) -> Result<Findings> {
    lab.provide(Image::Pgbackrest).await?;
    // One meter then sees all of Howdah's processes.
    let node = lab.operators_node().await?;
    let (mut rounds, mut version) = (Vec::new(), None);
    for &size in &plan.sizes {
        let namespace = Namespace::create(lab, "bench").await?;
        let (ours, incremental, settings) = in_namespace(&namespace, async {
            let howdah = Howdah::create(&namespace, node, size).await?;
            let ours = workload::run(&howdah, node, size, plan.runs).await?;
            Ok((ours, howdah.incremental().await?, howdah.settings().await?))
        })
        .await?;
        let mut theirs = None;
        if !plan.alone {
            let namespace = Namespace::create(lab, "bench").await?;
            let measure = async {
                let rival = Pgbackrest::create(&namespace, node, size, &settings).await?;
                version = Some(rival.version().await?);
                workload::run(&rival, node, size, plan.runs).await
            };
            theirs = Some(in_namespace(&namespace, measure).await?);
        }
        rounds.push(Round { size, ours, incremental, theirs });
    }
    let mut findings = judge(&rounds);
    let cores = std::thread::available_parallelism()?;
    findings.notes.extend(version.map(|it| format!("Beside {it}, with zstd level 3, {cores} cores, and S3 over TLS.")));
    Ok(findings)
}

fn times(measured: &Measured) -> [(&'static str, &Vec<f64>); 3] {
    [("Full backup", &measured.backups), ("Restore", &measured.restores), ("WAL backlog", &measured.drain)]
}

fn sizes(measured: &Measured) -> [(&'static str, f64); 2] {
    [("Size of a full backup", bytes(&measured.full)), ("Size of the WAL", measured.wal_bytes)]
}

/// One median as a percentage of another. With nothing to compare, there is no run, which misses any target.
fn percent(part: &[f64], whole: &[f64]) -> Vec<f64> {
    median(part).zip(median(whole)).map(|(part, whole)| 100.0 * part / whole).into_iter().collect()
}

fn judge(rounds: &[Round]) -> Findings {
    let mut findings = Findings::default();
    for (index, Round { size, ours, incremental, theirs }) in rounds.iter().enumerate() {
        let first = rounds[..index].first();
        let mut add = |name: &str, unit, runs: Vec<f64>, limit: Option<f64>| {
            findings.add(format!("{:>5} MiB: {name}", size >> 20), unit, runs, limit.map(Target::Always));
        };
        add("Data", Unit::Mebibytes, vec![ours.data_bytes / MIB], None);
        for (row, (name, seconds)) in times(ours).into_iter().enumerate() {
            add(name, Unit::Seconds, seconds.clone(), None);
            if let Some(theirs) = theirs {
                let (_, rivals) = times(theirs)[row];
                add("  pgBackRest", Unit::Seconds, rivals.clone(), None);
                add(&format!("  {name}, of pgBackRest's"), Unit::Percent, percent(seconds, rivals), Some(TIME_PERCENT));
            }
            if let Some(first) = first {
                let scaled: Vec<_> = seconds.iter().map(|it| it * first.size as f64 / *size as f64).collect();
                let name = format!("  {name} for each byte, of that at {} MiB", first.size >> 20);
                add(&name, Unit::Percent, percent(&scaled, times(&first.ours)[row].1), Some(100.0));
            }
        }
        for (row, (name, stored)) in sizes(ours).into_iter().enumerate() {
            add(name, Unit::Mebibytes, vec![stored / MIB], None);
            if let Some(theirs) = theirs {
                let share = percent(&[stored], &[sizes(theirs)[row].1]);
                add(&format!("  {name}, of pgBackRest's"), Unit::Percent, share, Some(SIZE_PERCENT));
            }
        }
        let share = percent(&[incremental.bytes], &[bytes(&ours.full)]);
        add("Incremental after 1% of pages, of a full one", Unit::Percent, share, Some(INCREMENTAL_PERCENT));
        for (during, peaks) in ours.peaks.iter().chain(&incremental.peaks) {
            add(&format!("Memory of {during}"), Unit::Mebibytes, peaks.clone(), Some(MEMORY_MEBIBYTES));
            for (_, peaks) in theirs.iter().flat_map(|it| &it.peaks).filter(|(step, _)| step == during) {
                add("  pgBackRest", Unit::Mebibytes, peaks.clone(), None);
            }
        }
        if let Some(first) = first {
            let largest = largest_object(&first.ours, ours);
            add("Largest object, extrapolated to 10 TiB", Unit::Mebibytes, vec![largest / MIB], Some(OBJECT_MEBIBYTES));
        }
    }
    findings
}

/// Carries the growth of a backup's manifest, and of its largest other object, on in a straight line.
fn largest_object(small: &Measured, large: &Measured) -> f64 {
    let extrapolate = |manifest: bool| {
        let largest = |measured: &Measured| {
            let objects = measured.full.iter().filter(|object| object.key.ends_with(".json") == manifest);
            objects.map(|object| object.bytes).max().unwrap_or_default() as f64
        };
        // Parts of equal size compress a little differently, which is no growth.
        let grows = manifest || largest(large) >= 2.0 * largest(small);
        let growth = if grows { (largest(large) - largest(small)).max(0.0) } else { 0.0 };
        largest(large) + growth / (large.data_bytes - small.data_bytes) * (HUGE_DATABASE_BYTES - large.data_bytes)
    };
    extrapolate(true).max(extrapolate(false))
}

#[cfg(test)]
mod tests {
    use super::*;
    use howdah_lab::machine::Stored;

    fn measured(size: u64, seconds: f64, part: u64) -> Measured {
        let object = |key: &str, bytes| Stored { key: key.to_owned(), bytes };
        let mut full = vec![object("b/0.zst", part); (size / 4 / part) as usize];
        full.push(object("b.json", size >> 16));
        Measured {
            data_bytes: size as f64,
            drain: vec![seconds],
            wal_bytes: size as f64,
            backups: vec![seconds],
            full,
            restores: vec![seconds],
            peaks: vec![("a backup", vec![100.0])],
        }
    }

    fn rounds() -> Vec<Round> {
        let round = |size, seconds| Round {
            size,
            ours: measured(size, seconds, 4 << 20),
            incremental: Incremental { bytes: size as f64 / 200.0, peaks: Vec::new() },
            theirs: Some(measured(size, 1.3 * seconds, 4 << 20)),
        };
        vec![round(512 << 20, 2.0), round(5120 << 20, 19.0)]
    }

    #[test]
    fn each_target_can_be_missed() {
        judge(&rounds()).judge().unwrap();
        type Spoil = fn(&mut Round);
        let cases: [(Spoil, &str); 6] = [
            (|round| round.ours.restores = vec![19.9], "Restore, of pgBackRest's"),
            (|round| round.ours.drain = vec![21.0], "WAL backlog for each byte"),
            (|round| round.ours.wal_bytes *= 1.06, "Size of the WAL, of pgBackRest's"),
            (|round| round.incremental.bytes *= 2.0, "Incremental"),
            (|round| round.ours.peaks[0].1.push(129.0), "Memory of a backup"),
            (|round| round.ours = measured(round.size, 19.0, 40 << 20), "Largest object"),
        ];
        for (spoil, expected) in cases {
            let mut rounds = rounds();
            spoil(&mut rounds[1]);
            let missed = judge(&rounds).judge().unwrap_err().to_string();
            assert!(missed.contains(expected), "{missed}");
        }
    }
}
