//! Where the new version's data is built, and the private servers that work on it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use howdah_contract::config::AgentConfig;
use howdah_contract::pod::POSTGRES_PORT;
use howdah_proto::RunRequest;
use howdah_quorum::{Access, Epoch, ReplicationMode, Settings, Shutdown, SyncSetting};
use tokio::task::spawn_blocking;
use tokio::time::{sleep, timeout};

use super::runners;
use crate::local::Postgres;
use crate::postgres::check::{Version, image_version};
use crate::postgres::{DEADLINE, args, conf, datadir, sql};
use crate::problem::{self, BadSpec};
use crate::runner::client::Runner;
use crate::runner::{RunnerKind, forward};
use crate::{Layout, files};

const FOLDER: &str = "upgrade";
const START_DEADLINE: Duration = Duration::from_secs(120);
const LONGEST_COMPLAINT: usize = 700;

/// A private server has no network, and little memory, since another may be serving beside it. Before 17.6, it also
/// refuses to limit its slots.
const PRIVATE: [(&str, &str); 8] = [
    ("listen_addresses", ""),
    ("ssl", "off"),
    ("huge_pages", "off"),
    ("shared_buffers", "64MB"),
    ("autovacuum", "off"),
    ("max_slot_wal_keep_size", "-1"),
    ("lc_messages", "C"),
    // A statement may hold a password.
    ("log_min_error_statement", "panic"),
];

/// Its data directory is the new version's, and its sockets are apart from those of the server in use.
pub fn layout(instance: &Layout) -> Layout {
    Layout {
        volume: instance.volume.join(FOLDER),
        run: instance.run.join(FOLDER),
        wal_volume: None,
        ..instance.clone()
    }
}

/// It works outside the volume's lane, since the old version's WAL may take long to remove.
pub async fn clear(instance: &Layout, next: Option<&Runner>) -> Result<()> {
    if let Some(next) = next {
        runners::empty(next).await?;
    }
    let Layout { volume, run, .. } = layout(instance);
    spawn_blocking(move || files::remove(&volume).and_then(|()| files::remove(&run))).await?
}

pub struct Staging<'a> {
    pub postgres: &'a Postgres,
    pub next: &'a Runner,
    pub layout: Arc<Layout>,
    pub config: Arc<AgentConfig>,
    pub old: Version,
    pub new: Version,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// The old server runs, and nothing is changed.
    Check,
    Link,
}

impl<'a> Staging<'a> {
    /// An empty one.
    pub async fn open(postgres: &'a Postgres, next: &'a Runner) -> Result<Self> {
        timeout(DEADLINE, next.until(|_| true)).await.context("the container postgres does not run")??;
        clear(&postgres.layout, Some(next)).await?;
        let ((config, old), new) = (postgres.config()?, timeout(DEADLINE, image_version(next)).await??);
        let wanted = postgres.pod.upgrade_to.unwrap_or_default();
        ensure!(
            new.major == wanted,
            BadSpec(format!(
                "spec.image: the image has PostgreSQL {}, and spec.postgres.version is {wanted}. Use an image of {wanted}",
                new.major
            ))
        );
        let layout = Arc::new(layout(&postgres.layout));
        let folders = [layout.volume.clone(), layout.run.join("old")];
        postgres.volume.with(move |_| Ok(folders.iter().try_for_each(fs::create_dir_all)?)).await?;
        files::replace(&layout.hba_conf(), conf::hba_conf(&config, Access::Closed))?;
        Ok(Self { postgres, next, layout, config, old, new })
    }

    /// Returns the option for a private server on the data of `layout`, with the spec's parameters.
    fn configure(&self, layout: &Layout, major: u32) -> Result<String> {
        let replication_mode = ReplicationMode::Lead { epoch: Epoch(0), sync: SyncSetting::default() };
        let settings = Settings { access: Access::Closed, replication_mode, hasty: false };
        let layout = Layout { run: self.layout.run.clone(), ..layout.clone() };
        let mut text = conf::postgresql_conf(&self.postgres.pod, &layout, &self.config, major, &settings);
        text.extend(PRIVATE.map(|(name, value)| conf::line(name, value)));
        // The new data's WAL jumps about.
        text.extend((major == self.new.major && major >= 17).then(|| conf::line("summarize_wal", "off")));
        let file = self.layout.run.join(format!("{major}.conf"));
        files::replace(&file, text)?;
        Ok(format!("--config-file={}", file.display()))
    }

    /// Does `work` while the new version runs. In binary upgrade mode it starts no worker and no vacuum, and so leaves
    /// alone the files that it shares with the old version.
    pub async fn trial<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let options = args!["-b", "-D", self.layout.data().display(), self.configure(&self.layout, self.new.major)?];
        self.next.start(options, None).await?;
        let started = async {
            while !datadir::is_accepting(&self.layout) {
                let state = self.next.current().await?;
                if state.postgres_pid.is_none() {
                    // Its last words may still be on their way.
                    sleep(Duration::from_millis(200)).await;
                    let (what, failure) =
                        (format!("{} does not start", self.new.major), self.next.current().await?.failure);
                    return Err(
                        problem::blame(&what, &failure).map_or(anyhow!("postgres {what}: {failure}"), Into::into)
                    );
                }
                sleep(Duration::from_millis(10)).await;
            }
            Ok(())
        };
        timeout(START_DEADLINE, started).await.context("the new version took too long to start")??;
        let result = work.await;
        self.next.stop(Shutdown::Clean).await.and(result)
    }

    fn old_programs(&self, mode: Mode) -> Result<PathBuf> {
        let (folder, socket) = (self.layout.run.join("old"), RunnerKind::Old.socket(&self.postgres.layout));
        for program in forward::PROGRAMS {
            files::replace(&folder.join(program), forward::script(&socket, mode == Mode::Link, program))?;
            fs::set_permissions(folder.join(program), Permissions::from_mode(0o700))?;
        }
        Ok(folder)
    }

    pub async fn pg_upgrade(&self, mode: Mode) -> Result<()> {
        let (old, new) = (&*self.postgres.layout, &*self.layout);
        let mut args =
            args!["--link", "--no-sync", "--jobs=2", "--username=postgres", "--socketdir", new.run.display()];
        args.extend(args!["--old-bindir", self.old_programs(mode)?.display(), "--old-port", POSTGRES_PORT]);
        args.extend(args![
            "--old-datadir",
            old.data().display(),
            "--old-options",
            self.configure(old, self.old.major)?
        ]);
        args.extend(args![
            "--new-datadir",
            new.data().display(),
            "--new-options",
            self.configure(new, self.new.major)?
        ]);
        args.extend((mode == Mode::Check).then(|| "--check".to_owned()));
        let request = RunRequest {
            program: "pg_upgrade".to_owned(),
            args,
            env: [("PGOPTIONS".to_owned(), sql::OPTIONS.to_owned())].into(),
            directory: new.volume.display().to_string(),
            ..RunRequest::default()
        };
        let output = self
            .next
            .run_request(request)
            .await
            .map_err(|error| anyhow!("cannot run pg_upgrade: {}", error.message()))?;
        if output.success {
            return Ok(());
        }
        let (text, root) = (format!("{}\n{}", output.stdout, output.stderr), new.volume.clone());
        match spawn_blocking(move || complaint(&text, |path| excerpt(&root, path))).await? {
            Complaint::Lasting(why) => bail!(BadSpec(format!("spec.postgres.version: pg_upgrade refuses: {why}"))),
            Complaint::Passing(why) => bail!("pg_upgrade failed: {why}"),
        }
    }
}

#[derive(Debug, PartialEq)]
enum Complaint {
    /// About what the databases hold.
    Lasting(String),
    Passing(String),
}

fn excerpt(root: &Path, path: &str) -> Option<String> {
    use std::io::{Read, Seek, SeekFrom};
    let mut file = fs::File::open(Some(Path::new(path)).filter(|path| path.starts_with(root))?).ok()?;
    // A list is read from its start, and a log from its end.
    let skipped = if path.ends_with(".log") { file.metadata().ok()?.len().saturating_sub(16 << 10) } else { 0 };
    let mut bytes = Vec::new();
    file.seek(SeekFrom::Start(skipped)).and_then(|_| file.take(16 << 10).read_to_end(&mut bytes)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// `pg_upgrade` leaves the details in a file. Of a log only the error is kept, since statements may hold passwords.
fn complaint(output: &str, read: impl Fn(&str) -> Option<String>) -> Complaint {
    let lines: Vec<&str> = output.lines().map(str::trim).collect();
    let passed = lines.iter().rposition(|line| line.ends_with(" ok")).map_or(0, |last| last + 1);
    let words =
        lines[passed..].iter().filter(|line| !line.starts_with("Failure,")).flat_map(|line| line.split_whitespace());
    let (mut told, mut error, mut is_listed) = (Vec::new(), None, false);
    for word in words {
        let path = word.trim_matches(['"', '.']);
        match read(path) {
            Some(log) if path.ends_with(".log") => {
                let found = |line: &str| Some(line[line.find("ERROR:").or(line.find("FATAL:"))?..].to_owned());
                error = error.or(log.lines().find_map(found));
                told.push("its log".to_owned());
            }
            Some(list) => {
                is_listed = true;
                told.extend(list.split_whitespace().take(40).map(str::to_owned));
            }
            None => told.push(word.to_owned()),
        }
    }
    let is_lasting =
        is_listed || error.as_ref().is_some_and(|error| error.starts_with("ERROR:") && !error.contains(problem::FULL));
    let text = error.unwrap_or(told.join(" ").replace(" in the file:", ":"));
    let text = text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(LONGEST_COMPLAINT).collect();
    if is_lasting { Complaint::Lasting(text) } else { Complaint::Passing(text) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_complaint_has_the_list_or_the_error_and_never_a_statement() {
        let read = |path: &str| match path {
            "/w/list.txt" => Some("In database: app\n  public.t.c\n".to_owned()),
            "/w/a.log" => Some("x\npsql: ERROR:  no such role\nALTER ROLE r PASSWORD 'secret'\n".to_owned()),
            "/w/b.log" => Some("FATAL:  terminating connection".to_owned()),
            _ => None,
        };
        let lasting = |text: &str| Complaint::Lasting(text.to_owned());
        let listed = "Checking a   ok\nChecking b   fatal\n\nA list is in the file:\n  /w/list.txt\nFailure, exiting\n";
        assert_eq!(complaint(listed, read), lasting("Checking b fatal A list is: In database: app public.t.c"));
        assert_eq!(complaint("Consult \"/w/a.log\" for it", read), lasting("ERROR: no such role"));
        assert_eq!(
            complaint("Consult \"/w/b.log\"", read),
            Complaint::Passing("FATAL: terminating connection".to_owned())
        );
    }
}
