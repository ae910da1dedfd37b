//! A copy takes nothing from its source, and a cluster that takes its source's place carries on.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, ensure};
use howdah_archive::Writer;
use howdah_contract::config::{AgentConfig, Identity};
use howdah_contract::job::Task;
use howdah_contract::pod::secret;
use howdah_contract::replica::ReplicaConfig;
use howdah_contract::report::ProblemKind;
use howdah_contract::repository::{Bootstrap, CloneConfig, Goal, Target};
use howdah_crds::backup::BackupType;
use howdah_proto::FlushRequest;
use howdah_quorum::Record;
use serde_json::json;

use super::copies::{founder, goal, repository_of, restore_config};
use crate::harness::backups::{archived, repository};
use crate::harness::{Cluster, PASSWORDS, eventually, postgres_bin, provision};

/// The table is as pg_cron has it, which the tests' PostgreSQL lacks.
const CONTENTS: &str = "
    CREATE TABLE orders (id int PRIMARY KEY); CREATE ROLE reporter LOGIN PASSWORD 'production';
    CREATE SCHEMA cron; CREATE TABLE cron.job (jobid bigint, active boolean); INSERT INTO cron.job VALUES (1, true), (2, false)";
const STATE: &str = "
    SELECT concat_ws(' ', subenabled, subslotname, (SELECT array_agg(active ORDER BY jobid) FROM cron.job),
                     (SELECT rolcanlogin FROM pg_roles WHERE rolname = 'reporter'))
    FROM pg_subscription";
const AS_THE_SOURCE: &str = "t feed {t,f} t";
const ORDERS: &str = "SELECT count(*) FROM orders";

fn named(name: &str) -> impl FnOnce(&mut AgentConfig) {
    move |config| {
        let uid = format!("{:x}", rand::random::<u64>());
        config.identity = Some(Identity { name: name.to_owned(), uid, hibernates: false });
        config.archive.iter_mut().for_each(|archive| archive.cluster = name.to_owned());
    }
}

/// A publisher, and a cluster that subscribes to it and has a backup, whose id comes last.
async fn production() -> (Cluster, Cluster, String) {
    let logical =
        |config: &mut AgentConfig| drop(config.tuning.parameters.insert("wal_level".into(), "logical".into()));
    let own = |config: &mut AgentConfig| {
        archived(config);
        named("production/db")(config);
    };
    let (publisher, source) = tokio::join!(Cluster::running(1, logical), Cluster::running(1, own));
    let publish = "CREATE TABLE orders (id int PRIMARY KEY); CREATE PUBLICATION orders FOR TABLE orders;
                   CREATE ROLE feeder LOGIN SUPERUSER PASSWORD 'x'";
    publisher[0].sql(publish).await.unwrap();
    source[0].sql(CONTENTS).await.unwrap();
    let to = format!("host={} dbname=app user=feeder password=x sslmode=require", publisher[0].ip);
    let subscribe = format!("CREATE SUBSCRIPTION feed CONNECTION '{to}' PUBLICATION orders WITH (copy_data = false)");
    source[0].sql(&subscribe).await.unwrap();
    let backup = source.backup(BackupType::Full).await.id.unwrap();
    (publisher, source, backup)
}

/// Disables the source's subscription, which leaves its slot free for anyone, and publishes 100 rows.
async fn owe_rows(publisher: &Cluster, source: &Cluster) {
    source[0].sql("ALTER SUBSCRIPTION feed DISABLE").await.unwrap();
    publisher.answers(0, "SELECT active FROM pg_replication_slots WHERE slot_name = 'feed'", "f").await;
    publisher[0].sql("INSERT INTO orders SELECT generate_series(1, 100)").await.unwrap();
}

async fn detached(cluster: &Cluster, test: impl Fn(&str) -> bool) -> String {
    eventually("a word on what is detached", async || {
        let text = cluster[0].status().await?.detached.context("it has not looked")?.sentences.join(". ");
        ensure!(test(&text), text);
        Ok(text)
    })
    .await
}

fn share_repository(cluster: &Cluster, source: &Cluster) {
    let own = cluster.repository_folder();
    fs::remove_dir(&own).and_then(|()| symlink(source.repository_folder(), own)).unwrap();
}

/// A new agent does at once what the old one would do next time, such as saying that its cluster runs.
fn hurry(cluster: &mut Cluster) {
    cluster[0].kill_agent();
    cluster[0].start_agent();
}

/// The manifest with `ifEmpty`, applied under this name.
fn from_git(source: &Cluster, name: &str, backup: &str) -> Cluster {
    let mut cluster = Cluster::new(1, |config| {
        archived(config);
        named(name)(config);
        let mut restore = restore_config(repository(), goal(Target::Backup(backup.to_owned())));
        restore.initialize_if_empty = true;
        config.bootstrap = Bootstrap::Restore(restore);
    });
    cluster.register.record.send_replace(Record::new("second".into(), "db-0".into()));
    share_repository(&cluster, source);
    cluster[0].start();
    cluster
}

/// The incarnations in the repository. Its folder of checks is hidden.
fn incarnations(source: &Cluster) -> Vec<String> {
    let names =
        fs::read_dir(source.repository_folder()).unwrap().map(|it| it.unwrap().file_name().into_string().unwrap());
    names.filter(|name| !name.starts_with('.')).collect()
}

fn logs_in(cluster: &Cluster, user: &str, password: &str) -> bool {
    let target = format!("host={} dbname=app user={user} sslmode=require", cluster[0].ip);
    let mut psql = Command::new(postgres_bin().join("psql"));
    psql.env_clear().env("PGPASSWORD", password).args([&target, "-wc", "SELECT"]).output().unwrap().status.success()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_restore_or_a_clone_is_detached_from_a_live_source_and_a_successor_carries_on() {
    let (publisher, mut source, backup) = production().await;
    let from = CloneConfig { host: source[0].ip.to_string(), certificate_secret: "theirs".to_owned() };
    let mut clone = Cluster::new(1, |config| config.bootstrap = Bootstrap::Clone(from));
    let read = |name: &str| (name.to_owned(), fs::read(source[0].layout.secrets.join(name)).unwrap());
    let certificates = [secret::CA_CERT, secret::PEER_CERT, secret::PEER_KEY].map(read).into();
    clone.register.secrets.lock().unwrap().insert("theirs".to_owned(), certificates);
    clone[0].start();
    clone.healthy().await;

    owe_rows(&publisher, &source).await;
    let mut copy = founder(&source, 1, goal(Target::Backup(backup.clone())));
    copy.register.config.send_modify(named("staging/db"));
    copy[0].start();
    copy.healthy().await;
    for cluster in [&clone, &copy] {
        assert_eq!(cluster[0].sql(STATE).await.unwrap(), "f {f,f} f");
        assert!(!logs_in(cluster, "reporter", "production"));
    }
    clone[0].sql("DROP SUBSCRIPTION feed").await.unwrap();
    drop(clone);
    source[0].sql("ALTER SUBSCRIPTION feed ENABLE").await.unwrap();
    source.answers(0, ORDERS, "100").await;
    assert_eq!(copy[0].sql(ORDERS).await.unwrap(), "0");

    let advice = detached(&copy, |text| text.contains("locked: reporter.")).await;
    let staging = from_git(&source, "staging/db", &backup);
    assert_eq!(staging.problem(0, "whether the cluster production/db").await.kind(), ProblemKind::Retrying);
    hurry(&mut source);
    assert_eq!(staging.problem(0, "belongs to the cluster production/db").await.kind(), ProblemKind::BadSpec);
    assert!(!staging[0].layout.data().exists() && incarnations(&source) == ["first"]);
    staging.register.config.send_modify(|config| config.bootstrap = Bootstrap::Initdb);
    staging.archive_where(|archive| archive.failure.contains("belongs to the cluster production/db")).await;
    assert_eq!(incarnations(&source), ["first"]);
    drop(staging);

    // Each statement that the status gives is run as it stands, once the source is gone.
    source.terminate().await;
    publisher[0].sql("INSERT INTO orders VALUES (101)").await.unwrap();
    for statement in advice.split('`').skip(1).step_by(2).take(2) {
        copy[0].sql(statement).await.unwrap();
    }
    let passwords = [("reporter".to_owned(), b"staging".to_vec())];
    copy.register.secrets.lock().unwrap().get_mut(PASSWORDS).unwrap().extend(passwords);
    copy.register.config.send_modify(|config| config.provision = provision(json!({"roles": [{"name": "reporter"}]})));
    copy.answers(0, STATE, AS_THE_SOURCE).await;
    copy.answers(0, "SELECT max(id) FROM orders", "101").await;
    assert!(logs_in(&copy, "reporter", "staging") && !logs_in(&copy, "reporter", "production"));
    hurry(&mut copy);
    detached(&copy, str::is_empty).await;
    drop(copy);

    let successor = from_git(&source, "production/db", &backup);
    publisher[0].sql("INSERT INTO orders VALUES (102)").await.unwrap();
    successor.answers(0, "SELECT max(id) FROM orders", "102").await;
    successor.healthy().await;
    assert_eq!(successor[0].sql(STATE).await.unwrap(), AS_THE_SOURCE);
    assert!(logs_in(&successor, "reporter", "production"));
    successor.flush().await;
    detached(&successor, str::is_empty).await;
}

/// A cluster that is not started, on copies of the volume, the record, the configuration and the certificates.
fn copy_of(source: &Cluster, snapshot: &Path, record: &Record, name: &str) -> Cluster {
    let cluster = Cluster::new(1, |config| {
        archived(config);
        named(name)(config);
    });
    share_repository(&cluster, source);
    let layout = &cluster[0].layout;
    for (from, to) in [(snapshot, &layout.volume), (&source[0].layout.secrets, &layout.secrets)] {
        fs::remove_dir_all(to).unwrap();
        assert!(Command::new("cp").arg("-a").args([from, to]).status().unwrap().success());
    }
    let path = layout.volume.join("member.json");
    let mut member: serde_json::Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    (member["volumeUid"], member["podUid"]) = ("former".into(), "former".into());
    fs::write(path, member.to_string()).unwrap();
    cluster.register.record.send_replace(record.clone());
    cluster
}

/// The backups and the WAL of the source's incarnation.
fn stored(source: &Cluster) -> BTreeMap<PathBuf, u64> {
    let folders = ["backups", "wal"].map(|name| source.repository_folder().join("first").join(name));
    let entries = folders.into_iter().flat_map(|folder| fs::read_dir(folder).unwrap()).map(Result::unwrap);
    entries.map(|entry| (entry.path(), entry.metadata().unwrap().len())).collect()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn copied_volumes_touch_nothing_of_a_live_original_and_carry_on_for_a_dead_one() {
    let (publisher, mut source, _) = production().await;
    let (snapshot, record) = (source.dir.path().join("snapshot"), source.record());
    source[0].crash();
    assert!(Command::new("cp").arg("-a").args([&source[0].layout.volume, &snapshot]).status().unwrap().success());
    source[0].start();
    source.write().await;
    owe_rows(&publisher, &source).await;
    source.flush().await;
    let before = stored(&source);

    // It has the original's very name, as in another Kubernetes cluster, and is deleted before it has ever run.
    let mut copy = copy_of(&source, &snapshot, &record, "production/db");
    let refusal = copy.job(Task::Purge { incarnation: "first".to_owned() }).run().await.unwrap_err();
    assert!(refusal.to_string().contains("another PostgresCluster"), "{refusal:#}");
    copy[0].start();
    detached(&copy, |text| text.contains("whether the cluster production/db")).await;
    assert!(copy[0].agent().await.unwrap().flush(FlushRequest {}).await.is_err());
    hurry(&mut source);
    detached(&copy, |text| text.contains("ALTER SUBSCRIPTION feed") && text.contains("jobid IN (1)")).await;
    assert_eq!(copy[0].sql(STATE).await.unwrap(), "f {f,f} t");
    copy.write().await;
    copy.archive_where(|archive| archive.failure.contains("runs in another Kubernetes cluster")).await;
    let forked = copy.record().archived_as().0.clone();
    copy.job(Task::Purge { incarnation: forked.clone() }).run().await.unwrap();
    let after = stored(&source);
    assert!(before.iter().all(|(path, size)| after.get(path) == Some(size)) && incarnations(&source) == ["first"]);
    source[0].sql("ALTER SUBSCRIPTION feed ENABLE").await.unwrap();
    source.answers(0, ORDERS, "100").await;
    assert_eq!(copy[0].sql(ORDERS).await.unwrap(), "0");

    // With a repository of its own, it is backed up like any other.
    let own = copy.repository_folder();
    fs::remove_file(&own).and_then(|()| fs::create_dir(own)).unwrap();
    hurry(&mut copy);
    copy.flush().await;
    copy.backup(BackupType::Full).await;
    assert_eq!(incarnations(&copy), [forked]);
    drop(copy);

    // The original burns, with no last word. Its archive has commits that the snapshot lacks.
    source[0].crash();
    let (line, before) = (source.line(), stored(&source));
    let writer = line.writer().await.unwrap().unwrap();
    line.put_writer(&Writer { at: writer.at - jiff::SignedDuration::from_mins(2), ..writer }).await.unwrap();
    publisher[0].sql("INSERT INTO orders VALUES (101)").await.unwrap();
    let mut successor = copy_of(&source, &snapshot, &record, "production/db");
    successor[0].start();
    successor.answers(0, "SELECT max(id) FROM orders", "101").await;
    assert_eq!(successor[0].sql(STATE).await.unwrap(), AS_THE_SOURCE);
    successor.write().await;
    successor.backup(BackupType::Full).await;
    let origin = successor.catalog().await.incarnation.origin;
    assert_eq!((origin.succeeds.unwrap().as_str(), origin.presumed), ("first", true));
    assert_eq!(stored(&source), before);
    detached(&successor, str::is_empty).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn with_no_repository_the_publisher_says_whether_the_original_of_copied_volumes_lives() {
    let (publisher, mut source, _) = production().await;
    source.register.config.send_modify(|config| config.archive = None);
    let cached = source[0].layout.volume.join("config.json");
    eventually("the edit", async || {
        (!fs::read_to_string(&cached)?.contains("\"archive\"")).then_some(()).context("no")
    })
    .await;
    let (snapshot, record) = (source.dir.path().join("snapshot"), source.record());
    source[0].crash();
    assert!(Command::new("cp").arg("-a").args([&source[0].layout.volume, &snapshot]).status().unwrap().success());
    source[0].start();
    publisher[0].sql("INSERT INTO orders VALUES (1)").await.unwrap();
    source.answers(0, ORDERS, "1").await;

    let mut copy = copy_of(&source, &snapshot, &record, "production/db");
    copy.register.config.send_modify(|config| config.archive = None);
    copy[0].start();
    detached(&copy, |text| text.contains("the slot feed is in use")).await;
    publisher[0].sql("ALTER ROLE feeder NOLOGIN").await.unwrap();
    source[0].crash();
    detached(&copy, |text| text.contains("the publisher cannot be asked")).await;
    publisher[0].sql("ALTER ROLE feeder LOGIN; INSERT INTO orders VALUES (2)").await.unwrap();
    copy.answers(0, "SELECT max(id) FROM orders", "2").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn neither_a_promoted_replica_nor_a_restore_in_place_takes_the_slot_of_a_source_that_its_repository_shows_alive()
{
    let (publisher, mut source, backup) = production().await;
    let mut replica = founder(&source, 1, Goal::default());
    let following = ReplicaConfig { repository: Some(repository_of(&source)), ..ReplicaConfig::default() };
    replica.register.config.send_modify(|config| {
        named("rehearsal/db")(config);
        (config.bootstrap, config.replica) = (Bootstrap::Replica, Some(following.clone()));
    });
    replica[0].start();
    replica.healthy().await;
    owe_rows(&publisher, &source).await;
    source.flush().await;
    replica.register.config.send_modify(|config| config.replica = Some(ReplicaConfig { promote: true, ..following }));
    eventually("a doubt about the source", async || {
        let trouble = replica[0].status().await?.source_trouble;
        trouble.contains("whether the cluster production/db").then_some(()).context(trouble)
    })
    .await;

    // It has an incarnation of its own, and is to be filled from production's.
    let mut staging = founder(&source, 1, Goal::default());
    staging.register.config.send_modify(|config| {
        named("staging/db")(config);
        let goal = Goal { incarnation: Some("first".to_owned()), ..goal(Target::Backup(backup)) };
        let mut restore = restore_config(repository_of(&source), goal);
        restore.succeeds = Some("own".to_owned());
        config.bootstrap = Bootstrap::Restore(restore);
    });
    staging[0].start();
    staging.problem(0, "whether the cluster production/db").await;

    hurry(&mut source);
    for cluster in [&replica, &staging] {
        detached(cluster, |text| text.contains("ALTER SUBSCRIPTION feed")).await;
        cluster[0].sql("DROP SUBSCRIPTION feed").await.unwrap();
    }
    source[0].sql("ALTER SUBSCRIPTION feed ENABLE").await.unwrap();
    source.answers(0, ORDERS, "100").await;
}
