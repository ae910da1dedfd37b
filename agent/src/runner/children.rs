//! The runner's processes. One reaper waits for all of them, as a container's first process must.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use howdah_proto::{RunRequest, RunResponse, RunnerState, StartRequest};
use nix::sys::signal::{SIGHUP, SigSet, SigmaskHow};
use rustix::process::{self, Pid, Resource, Rlimit, Signal, WaitOptions, WaitStatus};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::pipe;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{oneshot, watch};
use tonic::Status;

use super::{fetch, log};

const KEPT_OUTPUT: usize = 64 << 10;

#[derive(Clone)]
pub struct Children {
    table: Arc<Mutex<Table>>,
    state: watch::Sender<RunnerState>,
    /// This program, which children run through its descriptor. The file may be replaced, and on an emulated processor
    /// `/proc/PID/exe` is the emulator.
    program: Arc<File>,
}

#[derive(Default)]
struct Table {
    postgres: Option<Pid>,
    programs: HashMap<Pid, Program>,
    stopping: bool,
    /// The last fatal error of this run of postgres that did not merely end a session.
    fatal: Option<String>,
    failure: String,
}

struct Program {
    exited: oneshot::Sender<WaitStatus>,
    starts_postgres: bool,
}

impl Children {
    /// Makes this process the parent of every orphan below it, and starts reaping.
    pub fn adopt() -> io::Result<Self> {
        process::set_child_subreaper(Some(process::getpid()))?;
        let mut exits = signal(SignalKind::child())?;
        let program = Arc::new(File::open("/proc/self/exe")?);
        let children = Self { table: Arc::default(), state: watch::Sender::default(), program };
        let reaper = children.clone();
        tokio::spawn(async move {
            while exits.recv().await.is_some() {
                reaper.update(Table::reap);
            }
        });
        Ok(children)
    }

    fn table(&self) -> MutexGuard<'_, Table> {
        self.table.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn update<T>(&self, change: impl FnOnce(&mut Table) -> T) -> T {
        let mut table = self.table();
        let result = change(&mut table);
        let state = RunnerState {
            postgres_pid: table.postgres.map(|pid| pid.as_raw_pid().unsigned_abs()),
            stopping: table.stopping,
            programs: u32::try_from(table.programs.len()).unwrap_or(u32::MAX),
            failure: table.failure.clone(),
        };
        self.state.send_if_modified(|old| std::mem::replace(old, state.clone()) != state);
        result
    }

    pub fn state(&self) -> RunnerState {
        self.state.borrow().clone()
    }

    pub fn watch(&self) -> watch::Receiver<RunnerState> {
        self.state.subscribe()
    }

    pub fn is_watched(&self) -> bool {
        !self.state.is_closed()
    }

    pub async fn unwatched(&self) {
        self.state.closed().await;
    }

    pub async fn postgres_gone(&self) {
        let _sender_is_ours = self.watch().wait_for(|state| state.postgres_pid.is_none()).await.map(drop);
    }

    pub fn postgres_is_busy(&self) -> bool {
        let Some(postgres) = self.table().postgres else { return false };
        processes().any(|found| found.runnable && (found.pid == postgres || found.parent == Some(postgres)))
    }

    pub fn announce_stop(&self) {
        self.update(|table| table.stopping = true);
    }

    pub fn signal(&self, signal: Signal) {
        if let Some(pid) = self.table().postgres {
            let _already_exited = process::kill_process(pid, signal);
        }
    }

    pub fn start(&self, postgres: &Path, request: &StartRequest) -> Result<(), Status> {
        self.update(|table| {
            if table.postgres.is_some() || !table.strays().is_empty() {
                return Err(Status::failed_precondition("a process of the last postgres has not ended yet"));
            }
            let (output, writer) = io::pipe()?;
            let mut command = Command::new(postgres);
            command
                .args(&request.args)
                .stdin(Stdio::null())
                .stdout(writer.try_clone()?)
                .stderr(writer)
                .process_group(0);
            // A reload would kill a postgres that has no handler for it yet. Blocked, it waits until there is one.
            let mask = SigSet::from(SIGHUP).thread_swap_mask(SigmaskHow::SIG_BLOCK).map_err(io::Error::from)?;
            let spawned = command.spawn().map(|child| table.postgres = Some(Pid::from_child(&child)));
            spawned.and(mask.thread_set_mask().map_err(io::Error::from))?;
            if let Some(bytes) = request.process_memory_bytes {
                // It counts no shared memory, and each backend inherits it.
                let limit = Rlimit { current: Some(bytes), maximum: Some(bytes) };
                let _exited_or_has_less = process::prlimit(table.postgres, Resource::Data, limit);
            }
            table.fatal = None;
            let children = self.clone();
            // On a thread, because the container's log may block.
            std::thread::spawn(move || log::forward(output, |fatal| children.update(|table| table.note_fatal(fatal))));
            Ok(())
        })
    }

    pub async fn run(&self, program: &Path, request: RunRequest) -> io::Result<RunResponse> {
        let (exited, status) = oneshot::channel();
        let mut command = Command::new(program);
        command.args(request.args).envs(request.env).process_group(0);
        if !request.directory.is_empty() {
            command.current_dir(request.directory);
        }
        command.env(fetch::RUNNER_VARIABLE, format!("/proc/{}/fd/{}", std::process::id(), self.program.as_raw_fd()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
        let mut child = self.update(|table| {
            command.spawn().inspect(|child| {
                table
                    .programs
                    .insert(Pid::from_child(child), Program { exited, starts_postgres: request.starts_postgres });
            })
        })?;
        let _guard = KillOnDrop { children: self, pid: Pid::from_child(&child) };
        let stdin = child.stdin.take().map(OwnedFd::from);
        let feed = async {
            if let Some(mut stdin) = stdin.and_then(|fd| pipe::Sender::from_owned_fd(fd).ok()) {
                let _need_not_read_it = stdin.write_all(&request.stdin).await;
            }
        };
        let (stdout, stderr) = (tail(child.stdout.take().map(Into::into)), tail(child.stderr.take().map(Into::into)));
        let ((), stdout, stderr, status) = tokio::join!(feed, stdout, stderr, status);
        Ok(RunResponse {
            success: status.is_ok_and(|status| status.exit_status() == Some(0)),
            stdout: stdout?,
            stderr: stderr?,
        })
    }
}

struct KillOnDrop<'a> {
    children: &'a Children,
    pid: Pid,
}

impl Drop for KillOnDrop<'_> {
    fn drop(&mut self) {
        if self.children.table().programs.contains_key(&self.pid) {
            let _already_exited = process::kill_process_group(self.pid, Signal::KILL);
        }
    }
}

async fn tail(fd: Option<OwnedFd>) -> io::Result<String> {
    let mut pipe = pipe::Receiver::from_owned_fd(fd.ok_or(io::ErrorKind::BrokenPipe)?)?;
    let mut kept = Vec::new();
    while pipe.read_buf(&mut kept).await? > 0 {
        kept.drain(..kept.len().saturating_sub(KEPT_OUTPUT));
    }
    Ok(String::from_utf8_lossy(&kept).into_owned())
}

impl Table {
    fn reap(&mut self) {
        let ran = self.postgres;
        while let Ok(Some((pid, status))) = process::wait(WaitOptions::NOHANG) {
            if let Some(Program { exited, starts_postgres }) = self.programs.remove(&pid) {
                if starts_postgres && self.postgres.is_none() {
                    self.postgres = self.strays().pop();
                }
                let _caller_left = exited.send(status);
            } else if self.postgres == Some(pid) {
                self.postgres = None;
                self.failure = match (status.exit_status(), status.terminating_signal()) {
                    (Some(0), _) => String::new(),
                    (_, Some(signal)) => format!("killed by signal {signal}"),
                    (code, None) => self.fatal.take().unwrap_or_else(|| format!("exit code {}", code.unwrap_or(-1))),
                };
                tracing::info!(failure = self.failure, "postgres exited");
            }
        }
        // A backend outlives a killed postmaster for as long as its query runs. pg_upgrade's servers are orphans too,
        // and end with it.
        if self.postgres.is_none() && (ran.is_some() || self.programs.is_empty()) {
            for stray in self.strays() {
                let _already_exited = process::kill_process(stray, Signal::KILL);
            }
        }
    }

    /// The log may be read to its end only after postgres has been reaped.
    fn note_fatal(&mut self, fatal: String) {
        let unexplained =
            self.failure.starts_with("exit code") || (!self.failure.is_empty() && fatal.starts_with(&self.failure));
        if self.postgres.is_none() && unexplained {
            self.failure = fatal;
        } else {
            self.fatal = Some(fatal);
        }
    }

    /// The orphans that this process has inherited.
    fn strays(&self) -> Vec<Pid> {
        let strays = processes().filter(|found| found.parent == Some(process::getpid()));
        strays.map(|found| found.pid).filter(|pid| !self.programs.contains_key(pid)).collect()
    }
}

struct Process {
    pid: Pid,
    parent: Option<Pid>,
    runnable: bool,
}

fn processes() -> impl Iterator<Item = Process> {
    let read = |entry: io::Result<std::fs::DirEntry>| {
        let entry = entry.ok()?;
        let pid = Pid::from_raw(entry.file_name().to_str()?.parse().ok()?)?;
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        let mut fields = stat.rsplit_once(')')?.1.split_whitespace();
        let runnable = fields.next()? == "R";
        Some(Process { pid, parent: Pid::from_raw(fields.next()?.parse().ok()?), runnable })
    };
    std::fs::read_dir("/proc").into_iter().flatten().filter_map(read)
}
