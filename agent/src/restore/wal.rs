//! Serves a plan's WAL to [`crate::runner::fetch`], and downloads a few segments ahead.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result};
use howdah_archive::{Error, Line, Lineage, Plan, SEGMENT_BYTES, Segment, SegmentName, Tail};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::progress::{Progress, Stage, percent};
use super::{Site, free_bytes};
use crate::Layout;
use crate::postgres::datadir;
use crate::runner::fetch::Answer;
use crate::storage::volume::Volume;

/// Each download holds a segment in memory.
const MOST_AHEAD: u64 = 4;
/// With the pauses between them, about five minutes. Giving up costs the whole restore.
const ATTEMPTS: u32 = 14;
const REQUEST_DEADLINE: Duration = Duration::from_secs(10);

/// Dropping it ends the service and its downloads.
pub struct Supply {
    account: Arc<Mutex<Account>>,
    _service: JoinSet<()>,
}

struct Account {
    furthest: Segment,
    exhausted: bool,
    failure: Option<anyhow::Error>,
}

fn lock(account: &Mutex<Account>) -> MutexGuard<'_, Account> {
    account.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Supply {
    pub async fn open(site: &Site, line: &Line, plan: &Plan) -> Result<Self> {
        let listener = UnixListener::bind(site.wal_socket()).context("cannot listen for restore_command")?;
        let first = plan.first_segment();
        let account = Account { furthest: first, exhausted: false, failure: None };
        let account = Arc::new(Mutex::new(account));
        let mut service = Service {
            line: line.clone(),
            lineage: plan.lineage.clone(),
            first,
            last: plan.last_segment,
            tail: plan.tail.clone(),
            depth: (site.free_bytes().await? / SEGMENT_BYTES / 8).clamp(1, MOST_AHEAD),
            spool: site.new_scratch().await?,
            downloads: 0,
            ahead: VecDeque::new(),
            volume: site.volume.clone(),
            progress: site.progress.clone(),
            account: account.clone(),
        };
        service.look_ahead(first);
        let mut task = JoinSet::new();
        task.spawn(service.run(listener));
        Ok(Self { account, _service: task })
    }

    /// Whether PostgreSQL has read to the end of the last segment, and asked for the next.
    pub fn was_exhausted(&self) -> bool {
        lock(&self.account).exhausted
    }

    /// The latest segment that PostgreSQL has been given.
    pub fn furthest(&self) -> Segment {
        lock(&self.account).furthest
    }

    /// Why a request was left unanswered, which ends recovery.
    pub fn take_failure(&self) -> Option<anyhow::Error> {
        lock(&self.account).failure.take()
    }
}

struct Service {
    line: Line,
    lineage: Lineage,
    first: Segment,
    last: Segment,
    tail: Option<Tail>,
    depth: u64,
    spool: PathBuf,
    downloads: u64,
    /// Consecutive segments.
    ahead: VecDeque<Download>,
    volume: Volume,
    progress: Progress,
    account: Arc<Mutex<Account>>,
}

struct Download {
    segment: Segment,
    path: PathBuf,
    task: JoinSet<Result<(), Error>>,
}

impl Service {
    /// PostgreSQL asks for one file at a time.
    async fn run(mut self, listener: UnixListener) {
        loop {
            let served = match listener.accept().await {
                Ok((stream, _)) => self.serve(stream).await,
                // Without the socket, the next request fails, where it would have waited for ever.
                Err(error) => return lock(&self.account).failure = Some(error.into()),
            };
            if let Err(error) = served {
                tracing::warn!("cannot answer restore_command: {error:#}");
            }
        }
    }

    async fn serve(&mut self, mut stream: UnixStream) -> Result<()> {
        let mut name = String::new();
        timeout(REQUEST_DEADLINE, BufReader::new((&mut stream).take(128)).read_line(&mut name)).await??;
        match self.answer(name.trim_end()).await {
            Ok(answer) => stream.write_all(&serde_json::to_vec(&answer)?).await?,
            // It is noted while the stream is open, and so before postgres exits.
            Err(error) => lock(&self.account).failure = Some(error),
        }
        Ok(())
    }

    async fn answer(&mut self, name: &str) -> Result<Answer> {
        // The history files that count are in `pg_wal`, and any other would move the new timeline.
        if name.ends_with(".history") {
            return Ok(Answer::Absent);
        }
        let name: SegmentName = name.parse()?;
        if name.segment > self.last {
            lock(&self.account).exhausted = true;
            return Ok(Answer::Absent);
        } else if name != self.lineage.name_of(name.segment) {
            return Ok(Answer::Absent);
        }
        self.await_room().await?;
        self.look_ahead(name.segment);
        let mut download = self.ahead.pop_front().context("no download was started")?;
        download.task.join_next().await.context("no download was started")???;
        self.copy_for_ancestors(name.segment, &download.path).await?;
        let mut account = lock(&self.account);
        account.furthest = account.furthest.max(name.segment);
        let from_first = |segment: Segment| segment.0.saturating_sub(self.first.0);
        self.progress.reach(Stage::Replaying(percent(from_first(name.segment), from_first(self.last.next()))));
        Ok(Answer::Take(download.path))
    }

    /// PostgreSQL reads a prepared transaction back from the file of the timeline that replay is on. Where a later one
    /// begins in the same segment, only the later file is stored, and it starts with the same bytes.
    async fn copy_for_ancestors(&self, segment: Segment, file: &Path) -> Result<()> {
        for timeline in self.lineage.left_in(segment) {
            let (file, name) = (file.to_owned(), SegmentName { timeline, segment }.to_string());
            let copy = move |layout: &Layout| {
                let copy = datadir::draft(layout).join("pg_wal").join(name);
                // A restartpoint may be reading an earlier copy.
                Ok(copy.exists() || std::fs::copy(file, copy).map(|_| true)?)
            };
            self.volume.with(copy).await?;
        }
        Ok(())
    }

    /// Replay can outrun the restartpoint that is about to free its WAL.
    async fn await_room(&self) -> Result<()> {
        for _ in 0..50 {
            if free_bytes(&self.volume).await? >= 2 * SEGMENT_BYTES {
                break;
            }
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// PostgreSQL goes back as well as on: from a checkpoint to where its redo starts, and to its last record.
    fn look_ahead(&mut self, from: Segment) {
        while let Some(passed) = self.ahead.pop_front_if(|download| download.segment != from) {
            drop(passed.task);
            let _may_not_exist_yet = std::fs::remove_file(passed.path);
        }
        let wanted = from.0 + self.ahead.len() as u64..(from.0 + self.depth).min(self.last.0 + 1);
        for segment in wanted.map(Segment) {
            self.downloads += 1;
            let path = self.spool.join(self.downloads.to_string());
            let (line, name, to) = (self.line.clone(), self.lineage.name_of(segment), path.clone());
            let mut task = JoinSet::new();
            match self.tail.clone().filter(|tail| tail.name == name) {
                Some(tail) => task.spawn_blocking(move || tail.write_new(&to)),
                None => task.spawn(async move { download(&line, name, &to).await }),
            };
            self.ahead.push_back(Download { segment, path, task });
        }
    }
}

async fn download(line: &Line, name: SegmentName, path: &Path) -> Result<(), Error> {
    let mut failures = 0;
    loop {
        match line.get_segment(name, path).await {
            Ok(true) => return Ok(()),
            Ok(false) => return Err(Error::Missing { object: format!("WAL segment {name}") }),
            Err(error) if error.is_transient() && failures < ATTEMPTS => tracing::warn!(%name, "trying again: {error}"),
            Err(error) => return Err(error),
        }
        sleep(Duration::from_secs((1 << failures).min(30))).await;
        failures += 1;
    }
}
