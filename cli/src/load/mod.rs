//! `load`.
//!
//! Each database of a dump is loaded into a draft, and one transaction then gives all drafts their names. So a failure
//! at any point leaves only drafts, which are dropped.

mod advice;
mod archive;
mod catalog;
mod control;
mod draft;
mod foreign;
mod input;
mod lexer;
mod omissions;
mod rewrite;
mod roles;
mod script;
mod session;
mod statement;
mod summary;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout};

use self::archive::Archive;
use self::catalog::Catalog;
use self::control::{Control, Pulse};
use self::draft::{Draft, Mode};
use self::input::{Form, Gauge, Input};
use self::rewrite::Rewriter;
use self::session::Pod;
use self::summary::Summary;
use crate::consent::Consent;
use crate::kubectl::Kubectl;
use crate::output::{Format, bytes, note};
use crate::psql::{main_database, running};
use crate::remote::BadInput;
use crate::snapshot::Snapshot;
use crate::sql::{database_name, ident};
use crate::subject;
use crate::wait::Meter;

const PULSE: Duration = Duration::from_secs(1);
/// Between lines of progress, where there is no terminal.
const LINES_APART: Duration = Duration::from_secs(5);
/// Long enough for a failover.
const CLEARING_UP: Duration = Duration::from_mins(2);
const USUAL_JOBS: usize = 4;

#[derive(clap::Args)]
pub struct Load {
    #[command(flatten)]
    subject: subject::Cluster,
    /// What pg_dump or pg_dumpall wrote, in any format, compressed or not. With -, the standard input
    #[arg(short, long, alias = "filename")]
    file: PathBuf,
    /// The database, which is created if need be [default: those that the dump creates, or else app]
    #[arg(short, long, alias = "database", value_name = "NAME", value_parser = database_name)]
    dbname: Option<String>,
    /// Drop what the database holds, once the load has succeeded
    #[arg(long, alias = "clean")]
    replace: bool,
    /// Load beside what the database holds, in one transaction
    #[arg(long, conflicts_with = "replace")]
    add: bool,
    /// How many tables and indexes of an archive are loaded at once [default: the primary's cores, up to 4]
    #[arg(short, long, value_name = "COUNT", value_parser = clap::value_parser!(u8).range(1..=32))]
    jobs: Option<u8>,
    /// Give the databases that the dump creates the cluster's encoding and locale
    #[arg(long)]
    default_locale: bool,
    #[command(flatten)]
    roles: roles::Ownership,
    #[command(flatten)]
    omissions: omissions::Exclusions,
    #[command(flatten)]
    consent: Consent,
}

fn primarys_pod(kubectl: &Kubectl, snapshot: &Snapshot) -> Result<Pod> {
    let major = snapshot.status.postgres_version.and_then(|draft| draft.try_into().ok()).unwrap_or(0);
    Ok(Pod::new(kubectl, running(snapshot, None)?, major))
}

impl Load {
    fn mode(&self) -> Mode {
        match (self.replace, self.add) {
            (true, _) => Mode::Replace,
            (_, true) => Mode::Add,
            _ => Mode::Fill,
        }
    }

    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let input = input::open(&self.file).with_context(|| format!("cannot load --file {}", self.file.display()))?;
        let snapshot = self.subject.find(kubectl).await?;
        let (cluster, pod) = (&snapshot.name, primarys_pod(kubectl, &snapshot)?);
        let is_replica = snapshot.record.as_ref().is_some_and(|record| record.replica.is_some());
        ensure!(!is_replica, "{cluster} is a replica, and takes no writes. Load into the cluster that it follows");
        let database = self.dbname.as_deref().unwrap_or(main_database(&snapshot));
        let is_howdahs = database == "postgres" && !self.add || foreign::is_no_users_database(database);
        ensure!(!is_howdahs, "the database {database} is not for applications. Give another in --dbname");
        if self.replace {
            let others = if input.form == Form::Script { ", and in each database that the dump creates," } else { "" };
            let consequence = format!("Once the load has succeeded, all that is now in {database}{others} is dropped.");
            self.consent.ask(&snapshot, &consequence)?;
        }

        let mut control = Control::open(&pod).await?;
        let loaded = tokio::select! {
            biased;
            _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
            loaded = self.fill(&pod, &mut control, database, input) => loaded,
        };
        // The transaction that makes it count may have committed, unless PostgreSQL has said otherwise.
        let (error, may_count) = match loaded {
            Err(error) => (error, self.add),
            Ok(done) => match self.put_in_place(&mut control, &done).await {
                Err(error) => (error, true),
                Ok(displaced) => {
                    let mut summary = Summary::new(cluster, &done);
                    let tidied = async {
                        summary.set_aside = drop_if_empty(&pod, &mut control, displaced).await?;
                        control.close().await
                    };
                    if let Err(error) = tidied.await {
                        note(format!(
                            "The load has succeeded, but the database that it displaced may be left: {error:#}"
                        ));
                    }
                    return format.show(&summary, &summary);
                }
            },
        };
        drop(control);
        let left = clear_up(kubectl, &snapshot).await.err();
        bail!(self.account(&error, may_count, left))
    }

    async fn fill(&self, pod: &Pod, control: &mut Control, database: &str, input: Input) -> Result<Rewriter> {
        let Input { form, bytes: dump, gauge } = input;
        let catalog = Catalog::read(control, pod, database, form == Form::Script && !self.add).await?;
        ensure!(
            !self.add || catalog.databases.contains_key(database),
            "there is no database {database}. Leave out --add"
        );
        let jobs = self.jobs.map_or(USUAL_JOBS.min(control.cores).min(catalog.jobs).max(1), usize::from);
        let options = rewrite::Options {
            mode: self.mode(),
            database: database.to_owned(),
            is_chosen: self.dbname.is_some(),
            default_locale: self.default_locale,
            is_confirmed: self.consent.yes,
            roles: self.roles,
            omissions: self.omissions.clone(),
        };
        let rewriter = Rewriter::new(options, catalog);
        if form != Form::Script {
            rewriter.check_first()?;
            let (size, free) = (gauge.size.unwrap_or(0), control.pulse().await?.disk.free_bytes);
            let (needed, has) = (bytes(size), bytes(free));
            ensure!(
                size < free,
                "the archive alone takes {needed}, and the volume has {has} free. Raise spec.storage.size"
            );
        }
        if let Some(sql) = rewriter.preparation() {
            control.run(&sql).await?;
        }
        let (scratch, ended) = (control.scratch.clone(), Notify::new());
        let work = async {
            let mut done = match form {
                Form::Script => script::load(pod, dump, rewriter).await?,
                Form::Custom | Form::Tar => Archive { pod, scratch: &scratch, jobs }.load(form, dump, rewriter).await?,
            };
            if !self.add {
                settle(pod, &mut done).await?;
            }
            ended.notify_one();
            Ok(done)
        };
        Ok(tokio::try_join!(work, watch(control, &gauge, &ended))?.0)
    }

    /// Returns the new names of the databases that were empty when the load began.
    async fn put_in_place(&self, control: &mut Control, done: &Rewriter) -> Result<Vec<String>> {
        if self.add {
            return Ok(Vec::new());
        }
        let now = jiff::Timestamp::now().as_second();
        let aside = |draft: &Draft| match self.replace {
            true => format!("howdah_load_old_{}", draft.number),
            false => format!("before_load_{now}_{}", draft.number),
        };
        let swap = draft::swap(&done.wanted().cloned().collect::<Vec<_>>(), aside, &done.last_words());
        let displaced = format!("SELECT datname FROM pg_database WHERE datname ~ '^before_load_{now}_\\d+$';");
        Ok(control.run(&format!("{swap} {displaced}")).await?.lines().map(str::to_owned).collect())
    }

    fn account(&self, error: &anyhow::Error, may_count: bool, left: Option<anyhow::Error>) -> String {
        let said = format!("{error:#}");
        let is_certain = !may_count || error.is::<BadInput>() || said.contains("ERROR:") || said.contains("--add");
        let outcome = match is_certain {
            true => "Nothing was loaded.",
            false => "Either all was loaded or nothing. Look before you load it again.",
        };
        let left = left.map(|error| format!(" The next load drops what is left as howdah_load_*, since: {error:#}"));
        let cause = if error.is::<BadInput>() { said } else { advice::explain(&said, self.mode()) };
        format!("cannot load {}: {cause}\n{outcome}{}", self.file.display(), left.unwrap_or_default())
    }
}

async fn settle(pod: &Pod, done: &mut Rewriter) -> Result<()> {
    let names: Vec<String> = done.drafts.iter().map(Draft::working_name).collect();
    done.settle(&catalog::contents(pod, names.iter().map(String::as_str)).await?)?;
    for draft in done.wanted().filter(|extension| extension.heritage(&done.catalog).is_some()) {
        catalog::inherit(pod, &draft.name, &draft.working_name()).await?;
    }
    Ok(())
}

/// Shows progress until the load has ended. It fails if the primary is gone, or before other databases run out of room.
async fn watch(control: &mut Control, gauge: &Gauge, ended: &Notify) -> Result<()> {
    let mut meter = Meter::new("the load").every(LINES_APART);
    while timeout(PULSE, ended.notified()).await.is_err() {
        let Pulse { disk, bytes: loaded, statement } = control.pulse().await?;
        let free = bytes(disk.free_bytes);
        ensure!(!disk.is_nearly_full(), "the volume has only {free} left. Raise spec.storage.size");
        let sent = match gauge.size {
            Some(size) => format!("{}% of the dump", (100 * gauge.read() / size.max(1)).min(100)),
            None => bytes(gauge.read()),
        };
        let loaded = if loaded > 0 { format!(", and {} loaded", bytes(loaded)) } else { String::new() };
        meter.show(format!("{sent} is sent{loaded}. {statement}").trim_end().to_owned());
    }
    Ok(())
}

/// Returns those that someone has written to meanwhile.
async fn drop_if_empty(pod: &Pod, control: &mut Control, displaced: Vec<String>) -> Result<Vec<String>> {
    if displaced.is_empty() {
        return Ok(displaced);
    }
    let mut kept = Vec::new();
    for (name, contents) in displaced.iter().zip(catalog::contents(pod, displaced.iter().map(String::as_str)).await?) {
        if contents.example.is_some() {
            kept.push(name.clone());
        } else {
            control.run(&format!("DROP DATABASE {} WITH (FORCE);", ident(name))).await?;
        }
    }
    Ok(kept)
}

/// On whichever instance leads by now.
async fn clear_up(kubectl: &Kubectl, snapshot: &Snapshot) -> Result<()> {
    let began = Instant::now();
    let attempts = async {
        loop {
            match async { control::sweep(&primarys_pod(kubectl, &snapshot.again(kubectl).await?)?).await }.await {
                Err(_) if began.elapsed() < CLEARING_UP => sleep(PULSE).await,
                outcome => return outcome,
            }
        }
    };
    tokio::select! {
        _ = tokio::signal::ctrl_c() => bail!("interrupted"),
        outcome = attempts => outcome,
    }
}
