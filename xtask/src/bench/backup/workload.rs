//! The steps that Howdah and pgBackRest both go through, and how each is timed.

use std::time::Duration;

use anyhow::{Result, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_lab::machine::{Lab, Stored};
use howdah_lab::moment::Moment;
use howdah_lab::progress::step;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use tokio::time::sleep;

use super::meter::{self, Among};

/// For any one step. It only has to tell slow from never.
pub const PATIENCE_SECONDS: u64 = 1800;
/// What a row takes on disk, with its share of the index.
const ROW_BYTES: u64 = 232;
const ROWS_PER_STATEMENT: u64 = 1_000_000;
/// Nothing reads the table before the backups, since setting its hint bits would double the WAL.
const TABLE: &str = "CREATE TABLE orders (id bigint PRIMARY KEY, customer int, placed timestamptz, note text)
                     WITH (autovacuum_enabled = off, fillfactor = 95)";

/// A PostgreSQL server with a backup tool.
pub trait Tool {
    const NAME: &str;
    /// How its processes' names begin.
    const PROGRAM: &str;
    /// The command whose life is one backup.
    const BACKUP_COMMAND: &str;
    /// What the keys of a backup's objects contain, and those of WAL do not.
    const BACKUP_FOLDER: &str;

    fn namespace(&self) -> &Namespace;
    async fn psql(&self, sql: &str) -> Result<String>;
    async fn set_archiving(&self, on: bool) -> Result<()>;
    async fn back_up(&self, run: usize) -> Result<()>;
    /// Starts what has to be there before a restore, if anything.
    async fn prepare_restore(&self, run: usize) -> Result<()>;
    /// Restores the backup of this run to a new volume, and returns when that took writes.
    async fn restore(&self, run: usize) -> Result<Moment>;
    /// Returns the number of rows that were restored, and frees the volume.
    async fn count_and_discard(&self, run: usize) -> Result<String>;
}

/// Times are in seconds, and memory in MiB.
#[derive(Clone, Debug, Default)]
pub struct Measured {
    pub data_bytes: f64,
    pub drain: Vec<f64>,
    pub wal_bytes: f64,
    pub backups: Vec<f64>,
    /// The objects of the last full backup.
    pub full: Vec<Stored>,
    pub restores: Vec<f64>,
    pub peaks: Vec<(&'static str, Vec<f64>)>,
}

pub fn bytes(objects: &[Stored]) -> f64 {
    objects.iter().map(|object| object.bytes as f64).sum()
}

/// Does `work`, and returns the objects of backups that it added.
pub async fn added<T: Tool, V>(tool: &T, work: impl Future<Output = Result<V>>) -> Result<(V, Vec<Stored>)> {
    let before = tool.namespace().stored().await?;
    let value = work.await?;
    let mut after = tool.namespace().stored().await?;
    after.retain(|object| object.key.contains(T::BACKUP_FOLDER) && before.iter().all(|old| old.key != object.key));
    Ok((value, after))
}

/// All of the tool's pods are on `node`.
pub async fn run<T: Tool>(tool: &T, node: Host, size: u64, runs: usize) -> Result<Measured> {
    let (lab, name, rows) = (&tool.namespace().lab, T::NAME, size / ROW_BYTES);
    let mut measured = Measured::default();

    tool.set_archiving(false).await?;
    let backlog =
        step(&format!("{name}: write {} MiB while archiving is held up", size >> 20), load(tool, rows)).await?;
    measured.data_bytes = tool.psql("SELECT sum(pg_database_size(oid)) FROM pg_database").await?.parse()?;
    let title = format!("{name}: archive {} WAL segments", backlog.len());
    let ((wal, span), lives) =
        step(&title, meter::lives(lab, node, meter::traffic(lab, drain(tool, &backlog)))).await?;
    (measured.drain, measured.wal_bytes) = (vec![span.seconds()], bytes(&wal));
    measured.peaks.push(("archiving", vec![lives.peak(T::PROGRAM, Among::All)?]));

    let mut peaks = Vec::new();
    for run in 1..=runs {
        settle(tool, node).await?;
        let title = format!("{name}: full backup {run} of {runs}");
        let (((), lives), objects) = step(&title, added(tool, meter::lives(lab, node, tool.back_up(run)))).await?;
        measured.backups.push(lives.seconds_of(T::BACKUP_COMMAND)?);
        measured.full = objects;
        peaks.push(lives.peak(T::PROGRAM, Among::New)?);
    }
    measured.peaks.push(("a backup", std::mem::take(&mut peaks)));

    for run in 1..=runs {
        tool.prepare_restore(run).await?;
        settle(tool, node).await?;
        let title = format!("{name}: restore {run} of {runs}");
        let ((ready, span), lives) =
            step(&title, meter::lives(lab, node, meter::traffic(lab, tool.restore(run)))).await?;
        measured.restores.push(ready.since(span.first).as_secs_f64());
        peaks.push(lives.peak(T::PROGRAM, Among::New)?);
        let restored = tool.count_and_discard(run).await?;
        ensure!(restored == rows.to_string(), "{name} restored {restored} rows of {rows}");
    }
    measured.peaks.push(("a restore", peaks));
    Ok(measured)
}

/// Fills the table, the same way every time. Returns the names of the WAL segments that this wrote.
async fn load(tool: &impl Tool, rows: u64) -> Result<Vec<String>> {
    tool.psql(&format!("{TABLE}; SELECT pg_switch_wal()")).await?;
    let first = tool.psql("SELECT pg_walfile_name(pg_current_wal_insert_lsn())").await?;
    for from in (1..=rows).step_by(ROWS_PER_STATEMENT as usize) {
        let to = rows.min(from + ROWS_PER_STATEMENT - 1);
        let note = "format('order %s of customer %s, paid by card, to be left with a neighbour: %s%s', \
                    n, n * 7919 % 100003, md5(n::text), md5((-n)::text))";
        let values = format!("n, n * 7919 % 100003, timestamptz '2026-01-01Z' + n * interval '1s', {note}");
        tool.psql(&format!("INSERT INTO orders SELECT {values} FROM generate_series({from}::bigint, {to}) n")).await?;
    }
    let last = tool.psql("CHECKPOINT; SELECT pg_walfile_name(pg_switch_wal())").await?;
    let names =
        tool.psql(&format!("SELECT name FROM pg_ls_waldir() WHERE name BETWEEN '{first}' AND '{last}'")).await?;
    ensure!(names.contains(&first), "the WAL segment {first} was not kept");
    Ok(names.lines().map(str::to_owned).collect())
}

/// Lets archiving go on, and returns the backlog's objects once all are there.
async fn drain(tool: &impl Tool, backlog: &[String]) -> Result<Vec<Stored>> {
    let stored = async || {
        let mut objects = tool.namespace().stored().await?;
        objects.retain(|object| !object.key.contains("/pieces/"));
        objects.retain(|object| backlog.iter().any(|segment| object.key.contains(segment)));
        anyhow::Ok(objects)
    };
    ensure!(stored().await?.is_empty(), "archiving was not held up");
    sync(&tool.namespace().lab, Host::CONTROL_PLANE).await?;
    tool.set_archiving(true).await?;
    until("the backlog to be archived", PATIENCE_SECONDS, || async {
        // Asking takes CPU from the work, and has no part in timing it.
        sleep(Duration::from_secs(2)).await;
        let objects = stored().await?;
        ensure!(objects.len() == backlog.len(), "{} of {} segments are there", objects.len(), backlog.len());
        Ok(objects)
    })
    .await
}

/// Keeps one step from paying for the writes of the one before.
async fn settle(tool: &impl Tool, node: Host) -> Result<()> {
    tool.psql("CHECKPOINT").await?;
    sync(&tool.namespace().lab, node).await
}

async fn sync(lab: &Lab, host: Host) -> Result<()> {
    lab.exec(host, "sync").deadline(Duration::from_secs(PATIENCE_SECONDS)).done().await
}
