//! `dump`.

use std::io::{self, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::json;
use tokio::time::sleep;

use crate::kubectl::Kubectl;
use crate::output::{Format, bytes, note};
use crate::program::told_to_end;
use crate::psql::{chosen, main_database};
use crate::sql::database_name;
use crate::wait::Meter;
use crate::{remote, subject};

/// The pod adds it to a dump that has succeeded, since a stream that breaks can look like one that has ended.
const WHOLE: &str = "kubectl-howdah has dumped all";
const OPTIONS: &str = "PGOPTIONS=-c role=none -c session_replication_role=replica -c session_preload_libraries= \
    -c idle_session_timeout=0 -c log_min_duration_statement=-1 -c pg_stat_statements.track=none";
/// `pg_dump` writes this format only to a folder. PostgreSQL empties `pgsql_tmp` at every start.
const BY_FOLDER: &str = r#"ask() { psql --no-psqlrc --no-align --tuples-only --command="$1"; }
    base=$(ask 'SHOW data_directory')/base && size=$(ask 'SELECT pg_database_size(current_database()) / 800') || exit
    df -kP "$base" | { read -r _; read -r _ _ _ free _; test "$free" -gt "$size"; } ||
        { echo 'the volume has no room for a dump in this format. Use --format custom, which needs none' >&2; exit 1; }
    folder=$base/pgsql_tmp/pgsql_tmp_howdah_dump_$$
    trap 'rm -rf "$folder"' EXIT && trap exit PIPE && umask 077 && mkdir -p "$folder" &&
    pg_dump --format=directory --no-sync --file="$folder" "$@" && tar -cf - -C "$folder" ."#;
/// The input ends early only if the plugin has gone. A dump that went on would keep its locks.
const WHILE_WANTED: &str = r#"export PGAPPNAME="kubectl howdah dump $$"; exec 3<&0 </dev/null
    { read -r _; psql --no-psqlrc --command="SELECT pg_terminate_backend(pid) FROM pg_stat_activity
        WHERE application_name = '$PGAPPNAME' AND pid <> pg_backend_pid()"; } <&3 >/dev/null 2>&1 &
    (eval "$DUMP"); status=$?; kill $!; wait; exit $status"#;
const POLL: Duration = Duration::from_secs(1);
const LINES_APART: Duration = Duration::from_secs(5);
const ROLL_CALL: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub struct Dump {
    #[command(flatten)]
    subject: subject::Instance,
    /// Where the dump goes. With -, the standard output [default: CLUSTER-DATABASE-TIME.dump]
    #[arg(short, long, alias = "filename")]
    file: Option<PathBuf>,
    /// The database [default: app]
    #[arg(short, long, alias = "database", value_name = "NAME", value_parser = database_name)]
    dbname: Option<String>,
    /// Every database and every role, as pg_dumpall does
    #[arg(long, conflicts_with = "dbname")]
    all: bool,
    /// [default: plain for a --file that ends in .sql, .gz or .zst, directory for one that ends in /, or else custom]
    #[arg(short = 'F', long, value_enum, ignore_case = true)]
    format: Option<Form>,
    /// Read from a standby
    #[arg(long, alias = "replica")]
    standby: bool,
    /// Replace the file if it exists
    #[arg(long)]
    overwrite: bool,
    /// More arguments for pg_dump, such as --schema-only or --table NAME
    #[arg(last = true)]
    arguments: Vec<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Form {
    #[value(alias = "p", alias = "sql")]
    Plain,
    #[value(alias = "c")]
    Custom,
    #[value(alias = "d")]
    Directory,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Packing {
    Bare,
    Gzip,
    Zstd,
}

impl Dump {
    fn shape(&self) -> Result<(Form, Packing)> {
        let name = self.file.as_ref().map(|file| file.to_string_lossy().to_lowercase()).unwrap_or_default();
        let (stem, packing) = match name.rsplit_once('.') {
            Some((stem, "gz")) => (stem, Packing::Gzip),
            Some((stem, "zst" | "zstd")) => (stem, Packing::Zstd),
            Some((_, other @ ("bz2" | "xz" | "lz4" | "zip" | "tgz"))) => {
                bail!("--file cannot be a .{other}. End it in .dump, .sql, .sql.gz or .sql.zst")
            }
            _ => (name.as_str(), Packing::Bare),
        };
        ensure!(!stem.ends_with(".tar"), "--file cannot be a tar file. End it in .dump, .sql, .sql.gz or .sql.zst");
        let form = self.format.unwrap_or(match stem {
            _ if stem.ends_with(['/', '\\']) => Form::Directory,
            _ if stem.ends_with(".dump") => Form::Custom,
            _ if self.all || stem.ends_with(".sql") || packing != Packing::Bare => Form::Plain,
            _ => Form::Custom,
        });
        ensure!(!self.all || form == Form::Plain, "--all writes only plain SQL. End --file in .sql or .sql.gz");
        let is_folder = name != "-" && packing == Packing::Bare;
        ensure!(form != Form::Directory || is_folder, "--format directory needs the name of a new folder in --file");
        let is_ours = |option: &&String| ["-f", "--file", "-F", "--format"].iter().any(|flag| option.starts_with(flag));
        self.arguments.iter().find(is_ours).map_or(Ok((form, packing)), |option| bail!("put {option} before the --"))
    }

    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (form, packing) = self.shape()?;
        let (snapshot, named) = self.subject.find(kubectl).await?;
        let instance = chosen(&snapshot, named.as_deref(), self.standby)?;
        let database = if self.all { "postgres" } else { self.dbname.as_deref().unwrap_or(main_database(&snapshot)) };
        let path = self.file.clone().unwrap_or_else(|| {
            let what = if self.all { "all".to_owned() } else { database.replace(|c: char| !c.is_alphanumeric(), "_") };
            let (time, ending) = (jiff::Timestamp::now().strftime("%Y%m%dT%H%M%SZ"), form.ending());
            format!("{}-{what}-{time}{ending}", snapshot.name).into()
        });
        let target =
            Target::prepare(&path, form, self.overwrite).with_context(|| format!("--file {}", path.display()))?;

        let program = match form {
            Form::Plain if self.all => "pg_dumpall \"$@\"",
            Form::Plain => "pg_dump \"$@\"",
            Form::Custom => "pg_dump --format=custom \"$@\"",
            Form::Directory => BY_FOLDER,
        };
        let dump = remote::watched(kubectl.exec(instance, &["--stdin"]))
            .args(["env", &format!("PGDATABASE={database}"), OPTIONS, &format!("DUMP={program} && printf '{WHOLE}'")])
            .args(["sh", "-c", WHILE_WANTED, "sh", "--lock-wait-timeout=300000"])
            .args(&self.arguments);
        let (received, (reader, writer)) = (Arc::new(AtomicU64::new(0)), io::pipe()?);
        let (stream, scratch) = (Whole { input: reader, held: Vec::new(), count: received.clone() }, target.scratch());
        let (_, saved) = remote::produce(move |_| Ok(save(stream, scratch.as_deref(), form, packing)));
        let work = async {
            let (_open, input) = remote::silence();
            let answer = remote::exchange(&dump, input, Stdio::from(writer)).await.map_err(explained);
            match (answer, saved.await?) {
                (_, Err(error)) if error.kind() != io::ErrorKind::UnexpectedEof => {
                    Err(anyhow!(error).context("cannot write"))
                }
                (answer, saved) => Ok((answer?, saved?).0),
            }
        };
        let answer = tokio::select! {
            biased;
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
            Ok(()) = told_to_end() => Err(anyhow!("interrupted")),
            answer = work => answer,
            error = call_the_roll(kubectl, instance) => Err(error),
            never = show_progress(&received) => match never {},
        };
        let remarks = answer.with_context(|| format!("cannot dump to {}", path.display()))?.remarks;
        remarks.lines().for_each(note);
        let Target::Path { staging, path } = target else { return Ok(()) };
        if let Err(error) = std::fs::rename(staging.path().join(SCRATCH), &path) {
            let kept = staging.keep().join(SCRATCH);
            bail!("the dump is whole in {}, but cannot be moved to {}: {error}", kept.display(), path.display());
        }
        let size = path
            .metadata()
            .ok()
            .filter(|metadata| metadata.is_file())
            .map_or(received.load(Ordering::Relaxed), |metadata| metadata.len());
        let what = if self.all { "every database and role".to_owned() } else { format!("the database {database}") };
        let data = json!({"cluster": snapshot.name, "file": path, "bytes": size});
        format.show(&data, format!("{} has {what} of {}, in {}.", path.display(), snapshot.name, bytes(size)))
    }
}

fn explained(error: anyhow::Error) -> anyhow::Error {
    if !error.to_string().contains("conflict with recovery") {
        return error;
    }
    anyhow!("{error}\nLeave out --standby, or set hot_standby_feedback to on in spec.postgres.parameters")
}

impl Form {
    fn ending(self) -> &'static str {
        match self {
            Self::Plain => ".sql",
            Self::Custom => ".dump",
            Self::Directory => "",
        }
    }
}

const SCRATCH: &str = "dump";

enum Target {
    Output,
    /// The dump is made in a hidden folder beside it, and so has its name only once it is whole.
    Path {
        staging: tempfile::TempDir,
        path: PathBuf,
    },
}

impl Target {
    fn prepare(path: &Path, form: Form, overwrite: bool) -> Result<Self> {
        if path.as_os_str() == "-" {
            ensure!(
                form == Form::Plain || !io::stdout().is_terminal(),
                "an archive is not for a terminal. Redirect it"
            );
            return Ok(Self::Output);
        } else if path.is_dir() {
            // Only one that is empty, and neither a mount point nor `.`, can be removed or replaced.
            let has_made_way = form == Form::Directory && std::fs::remove_dir(path).is_ok();
            ensure!(has_made_way, "it is a folder that exists. Name a file or a new folder in it");
        } else if path.exists() {
            ensure!(path.is_file() && form != Form::Directory, "it exists. Choose another name, or - for the output");
            ensure!(overwrite, "it exists. Choose another name, or give --overwrite");
        }
        let path: PathBuf = path.components().collect();
        let staging = tempfile::Builder::new().prefix(".howdah-dump-").tempdir_in(path.with_file_name("."))?;
        Ok(Self::Path { staging, path })
    }

    fn scratch(&self) -> Option<PathBuf> {
        let Self::Path { staging, .. } = self else { return None };
        Some(staging.path().join(SCRATCH))
    }
}

fn save(mut stream: impl Read, path: Option<&Path>, form: Form, packing: Packing) -> io::Result<()> {
    let Some(path) = path else { return io::copy(&mut stream, &mut io::stdout()).and_then(|_| io::stdout().flush()) };
    if form == Form::Directory {
        tar::Archive::new(&mut stream).unpack(path)?;
        return io::copy(&mut stream, &mut io::sink()).map(drop);
    }
    // Only its owner can read a temporary file.
    let mut file = tempfile::NamedTempFile::new_in(path.with_file_name("."))?.persist(path)?;
    let mut stream = io::BufReader::with_capacity(256 << 10, stream);
    match packing {
        Packing::Bare => io::copy(&mut stream, &mut file).map(drop),
        Packing::Zstd => zstd::stream::copy_encode(stream, &mut file, 0),
        Packing::Gzip => io::copy(&mut flate2::bufread::GzEncoder::new(stream, <_>::default()), &mut file).map(drop),
    }?;
    file.sync_all()
}

/// Holds back the mark at the end, and fails without it.
struct Whole<R> {
    input: R,
    held: Vec<u8>,
    count: Arc<AtomicU64>,
}

impl<R: Read> Read for Whole<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while self.held.len() <= WHOLE.len() && !buffer.is_empty() {
            match self.input.read(buffer)? {
                0 if self.held == WHOLE.as_bytes() => return Ok(0),
                0 => return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the connection broke before its end")),
                size => self.held.extend_from_slice(&buffer[..size]),
            }
        }
        let size = self.held.len().saturating_sub(WHOLE.len()).min(buffer.len());
        buffer[..size].copy_from_slice(&self.held[..size]);
        self.held.drain(..size);
        self.count.fetch_add(size as u64, Ordering::Relaxed);
        Ok(size)
    }
}

async fn show_progress(received: &AtomicU64) -> std::convert::Infallible {
    let mut meter = Meter::new("the dump").every(LINES_APART);
    loop {
        sleep(POLL).await;
        meter.show(format!("{} has come.", bytes(received.load(Ordering::Relaxed))));
    }
}

/// A dump from a node that has died would only fall silent.
async fn call_the_roll(kubectl: &Kubectl, instance: &str) -> anyhow::Error {
    let mut has_missed = false;
    loop {
        sleep(ROLL_CALL).await;
        match kubectl.exec(instance, &[]).args(["true"]).output().await {
            Err(error) if has_missed => return error.context(format!("{instance} does not answer")),
            answer => has_missed = answer.is_err(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::parsed;

    #[test]
    fn the_files_name_tells_the_format() {
        for (line, expected) in [
            ("", Some((Form::Custom, Packing::Bare))),
            ("-f shop.SQL", Some((Form::Plain, Packing::Bare))),
            ("-f shop.sql.gz", Some((Form::Plain, Packing::Gzip))),
            ("-f shop.dump.zst", Some((Form::Custom, Packing::Zstd))),
            ("-f shop/", Some((Form::Directory, Packing::Bare))),
            ("-f shop.sql -Fc", Some((Form::Custom, Packing::Bare))),
            ("--all -f everything", Some((Form::Plain, Packing::Bare))),
            ("--all -f shop.dump", None),
            ("-f shop.sql.xz", None),
            ("-f - -Fd", None),
            ("-- --file=x", None),
        ] {
            assert_eq!(parsed::<Dump>(line).shape().ok(), expected, "{line}");
        }
    }

    #[test]
    fn a_stream_without_its_mark_is_no_dump() {
        let read = |text: String| {
            io::read_to_string(Whole { input: text.as_bytes(), held: Vec::new(), count: Arc::default() }).ok()
        };
        assert_eq!(read(format!("a{WHOLE}b{WHOLE}")), Some(format!("a{WHOLE}b")));
        assert_eq!([read(String::new()), read("a".repeat(100))], [None, None]);
    }
}
