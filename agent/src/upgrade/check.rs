//! Finds whether the new version can take the data, while the old one serves.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use howdah_contract::report::UpgradeTaskStage::{Checked, Checking};
use tokio::time::{sleep, timeout};

use super::Upgrader;
use super::staging::{self, Mode, Staging};
use crate::config::Configuration;
use crate::postgres::libraries::{self, Libraries};
use crate::postgres::{args, check, sql};
use crate::problem::{self, BadSpec};
use crate::restore::copy::run_initdb;
use crate::runner::client::{Runner, last_lines};
use crate::{Layout, files, restore};

const DEADLINE: Duration = Duration::from_secs(3600);
/// What a check has refused may be put right in SQL, with no edit of the spec.
const PAUSE: Duration = Duration::from_secs(15);
/// For an empty cluster, its WAL and the bundle. Each database's catalogue takes about twice its size more.
const LEAST_ROOM: u64 = 96 << 20;

const CATALOGUE_BYTES: &str = "
    SELECT sum(pg_total_relation_size(oid))::bigint FROM pg_class
    WHERE relnamespace = 'pg_catalog'::regnamespace AND relkind = 'r' AND relname <> 'pg_largeobject'";

/// The options with which initdb makes the like of this cluster. Later versions have more columns, and other names.
const INITDB_OPTIONS: &str = "
    SELECT option FROM pg_database db, to_jsonb(db) fields, coalesce(fields ->> 'datlocale', fields ->> 'daticulocale') locale,
        unnest(ARRAY['--encoding=' || pg_encoding_to_char(encoding), '--lc-collate=' || datcollate, '--lc-ctype=' || datctype,
            CASE fields ->> 'datlocprovider' WHEN 'i' THEN '--locale-provider=icu' WHEN 'b' THEN '--locale-provider=builtin' END,
            CASE fields ->> 'datlocprovider' WHEN 'i' THEN '--icu-locale=' WHEN 'b' THEN '--builtin-locale=' END || locale,
            '--icu-rules=' || (fields ->> 'daticurules'),
            CASE WHEN current_setting('data_checksums')::bool THEN '--data-checksums' END]) option
    WHERE datname = 'template0' AND option IS NOT NULL";

/// Each query lists what stands in the way.
const OBSTACLES: [(&str, &str, &str); 3] = [
    (
        "SELECT slot_name::text FROM pg_replication_slots WHERE slot_type = 'logical' ORDER BY 1 LIMIT 5",
        "the logical replication slots",
        "Let their consumers catch up, drop them, and create them again afterwards. Mark those of the spec absent",
    ),
    (
        "SELECT spcname::text FROM pg_tablespace WHERE oid >= 16384 ORDER BY 1 LIMIT 5",
        "the tablespaces",
        "Move what they hold to pg_default, and drop them",
    ),
    (
        "SELECT gid FROM pg_prepared_xacts WHERE prepared < now() - interval '10s' ORDER BY 1 LIMIT 5",
        "the prepared transactions",
        "Commit them or roll them back",
    ),
];

/// For as long as this instance is the primary. The upgrade itself checks again, and does not rehearse.
pub async fn keep(upgrader: &Upgrader, next: &Runner) -> Result<Infallible> {
    let postgres = &*upgrader.postgres;
    let (mut configuration, mut lives) = (postgres.configuration.clone(), next.lives());
    let inputs =
        |now: &Configuration| now.good.as_ref().ok().map(|(now, _)| (now.tuning.clone(), now.allow_collation_change));
    upgrader.tell(Checking, None);
    loop {
        lives.mark_unchanged();
        let (checked, began) = (inputs(&configuration.borrow()), tokio::time::Instant::now());
        let verdict = async {
            let staging = Staging::open(postgres, next).await?;
            staging.check().await?;
            timeout(DEADLINE, staging.rehearse()).await.context("copying the schema took too long")?
        }
        .await;
        let verdict = verdict.and(staging::clear(&postgres.layout, Some(next)).await);
        upgrader.tell(if verdict.is_ok() { Checked } else { Checking }, verdict.as_ref().err());
        tokio::select! {
            changed = async { configuration.wait_for(|now| inputs(now) != checked).await.map(drop) } => changed?,
            changed = lives.changed() => changed?,
            () = sleep(PAUSE.max(began.elapsed())), if verdict.is_err() => continue,
        }
        upgrader.tell(Checking, None);
    }
}

fn refusal(why: String) -> BadSpec {
    BadSpec(format!("spec.postgres.version: {why}"))
}

impl Staging<'_> {
    /// Leaves an empty cluster of the new version, ready for `pg_upgrade`.
    pub async fn check(&self) -> Result<()> {
        let work = async {
            let libc = self.new.libc;
            self.postgres.volume.with(move |layout| libraries::check_libc(layout, libc)).await?;
            self.check_obstacles().await?;
            self.check_room().await?;
            check::tuning(self.next, &self.layout, &self.config.tuning).await.map_err(|error| {
                match error.downcast() {
                    Ok(BadSpec(why)) => {
                        BadSpec(format!("{why}, which PostgreSQL {} does not take", self.new.major)).into()
                    }
                    Err(error) => error,
                }
            })?;
            self.initdb().await?;
            self.trial(self.check_image()).await?;
            self.pg_upgrade(Mode::Check).await
        };
        timeout(DEADLINE, work).await.context("the check took too long")?
    }

    /// Copies the schema into the checked cluster as `pg_upgrade` will, which its own check does not try.
    async fn rehearse(&self) -> Result<()> {
        let script = self.layout.volume.join("schema.sql");
        let run = async |program: &str, server: &Layout, mut args: Vec<String>| {
            args.extend(args!["--host", server.run.display(), "--username=postgres", "--file", script.display()]);
            let output = self.next.run_with(program, args, "", &[("PGOPTIONS", sql::OPTIONS)]).await;
            output.map_err(|status| anyhow!("cannot run {program}: {}", status.message()))
        };
        let mut options = args!["--binary-upgrade", "--schema-only", "--quote-all-identifiers", "--no-role-passwords"];
        options.extend(args!["--no-sync", "--lock-wait-timeout=5000"]);
        let dumped = run("pg_dumpall", &self.postgres.layout, options).await?;
        ensure!(dumped.success, "pg_dumpall failed: {}", last_lines(&dumped.stderr));
        let options =
            args!["--no-psqlrc", "--quiet", "--output=/dev/null", "--set=ON_ERROR_STOP=1", "--dbname=postgres"];
        let restored = self.trial(run("psql", &self.layout, options)).await?;
        // The lines after it quote the statement, which may hold a password.
        match restored.stderr.lines().find_map(|line| line.split_once("ERROR:")) {
            _ if restored.success => Ok(()),
            Some((_, error)) if !error.contains(problem::FULL) => bail!(refusal(format!(
                "PostgreSQL {0} does not take the schema: {1}. Change what uses that, or use the newest release of {0}",
                self.new.major,
                error.trim()
            ))),
            _ => bail!("the schema could not be copied"),
        }
    }

    async fn check_obstacles(&self) -> Result<()> {
        let client = sql::connect(&self.postgres.layout).await?;
        for (query, what, remedy) in OBSTACLES {
            let names = sql::column(&client, query).await?;
            ensure!(names.is_empty(), refusal(format!("an upgrade cannot carry over {what} {names:?}. {remedy}")));
        }
        Ok(())
    }

    /// The server in use must not be the one to find the volume full.
    pub async fn check_room(&self) -> Result<()> {
        let (layout, mut needed) = (&self.postgres.layout, LEAST_ROOM);
        for database in sql::databases(layout).await? {
            let row = sql::connect_with(layout, &database, &[]).await?.query_one(CATALOGUE_BYTES, &[]).await?;
            needed += 2 * row.try_get::<_, i64>(0)?.unsigned_abs();
        }
        let needed = needed.next_multiple_of(16 << 20);
        ensure!(
            restore::free_bytes(&self.postgres.volume).await? >= needed,
            BadSpec(format!(
                "spec.storage.size: the upgrade needs {}Mi of free space on each volume. Raise it",
                needed >> 20
            ))
        );
        Ok(())
    }

    async fn initdb(&self) -> Result<()> {
        let mut options = sql::column(&sql::connect(&self.postgres.layout).await?, INITDB_OPTIONS).await?;
        if self.new.major >= 18 && !options.iter().any(|option| option == "--data-checksums") {
            options.extend(args!["--no-data-checksums"]);
        }
        let data = self.layout.data();
        if let Err(error) = run_initdb(self.next, self.new.major, &self.layout.run, &data, options).await {
            let text = error.to_string();
            ensure!(
                !["locale", "ICU"].iter().any(|word| text.contains(word)),
                BadSpec(format!("spec.image: {text}. Use an image that has the data's locale"))
            );
            return Err(error);
        }
        // It holds the first initdb's choices, such as the time zone and the style of dates.
        let name = "postgresql.conf";
        self.postgres
            .volume
            .with(move |old| files::replace(&data.join(name), std::fs::read(old.data().join(name))?))
            .await
    }

    /// With both versions running. `pg_upgrade` misses an extension that has no library, and looks at no collation.
    async fn check_image(&self) -> Result<()> {
        let (old, new) = (&self.postgres.layout, sql::connect(&self.layout).await?);
        let available: BTreeSet<String> =
            sql::column(&new, "SELECT name::text FROM pg_available_extensions").await?.into_iter().collect();
        for database in sql::databases(old).await? {
            let client = sql::connect_with(old, &database, &[]).await?;
            let installed = sql::column(&client, "SELECT extname::text FROM pg_extension ORDER BY 1").await?;
            if let Some(missing) = installed.iter().find(|name| !available.contains(*name)) {
                bail!(BadSpec(format!(
                    "spec.image: the image lacks the extension {missing:?} of the database {database:?}. Use an image \
                     that has it, or drop the extension"
                )));
            }
        }
        match self.postgres.volume.with(Libraries::recorded).await? {
            Some(recorded) if !self.config.allow_collation_change => {
                Libraries::running(&self.layout, self.new.libc).await?.check_order(&recorded, old).await
            }
            _ => Ok(()),
        }
    }
}
