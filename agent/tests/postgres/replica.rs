//! Clusters that follow another. Each has a register of its own, as it would have an API server.

use std::process::{Child, Command, Stdio};

use anyhow::{Context, ensure};
use howdah_contract::config::AgentConfig;
use howdah_contract::replica::ReplicaConfig;
use howdah_contract::repository::{Bootstrap, Goal, Location, RepositoryConfig, RestoreConfig, Target};
use howdah_crds::backup::BackupType;
use howdah_quorum::{Record, Timeline};
use rustix::process::{Pid, Signal, kill_process};

use crate::harness::backups::archived;
use crate::harness::{Cluster, eventually, old_postgres_bin, postgres_bin};

const ROWS: &str = "SELECT string_agg(v::text, ',' ORDER BY v) FROM t";
const ROLE: &str = "CREATE ROLE replicator LOGIN REPLICATION PASSWORD 'p:w\\' IN ROLE howdah_replication";

fn admits_replicas(config: &mut AgentConfig) {
    config.tuning.hba.push("hostssl replication replicator all scram-sha-256".to_owned());
    config.tuning.parameters.insert("wal_keep_size".to_owned(), "256MB".to_owned());
    config.volume_bytes = 1 << 30;
}

fn streaming() -> ReplicaConfig {
    ReplicaConfig { connection_secret: Some("source".to_owned()), ..ReplicaConfig::default() }
}

fn new_replica(size: usize, replica: ReplicaConfig) -> Cluster {
    let cluster = Cluster::new(size, |config| {
        admits_replicas(config);
        (config.bootstrap, config.replica) = (Bootstrap::Replica, Some(replica));
    });
    cluster.register.record.send_replace(Record::new("second".into(), "db-0".into()));
    cluster
}

fn set(cluster: &Cluster, replica: ReplicaConfig) {
    cluster.register.config.send_modify(|config| config.replica = Some(replica));
}

fn point(cluster: &Cluster, source: &Cluster, instances: &[usize], query: &str) {
    let hosts: Vec<_> = instances.iter().map(|n| source[*n].ip.to_string()).collect();
    let uri = format!("postgresql://replicator:p%3Aw%5C@{}/postgres?{query}", hosts.join(","));
    cluster.register.secrets.lock().unwrap().insert("source".to_owned(), [("uri".to_owned(), uri.into_bytes())].into());
}

/// Waits until these instances of the replica have just the rows that the source has.
async fn catches_up(replica: &Cluster, instances: &[usize], source: &Cluster) {
    let rows = source[source.write().await].sql(ROWS).await.unwrap();
    for n in instances {
        replica.answers(*n, ROWS, &rows).await;
    }
}

async fn knows_its_source(replica: &Cluster) {
    let noted = replica[0].layout.volume.join("source-continuity");
    eventually("the source's continuity", async || Ok(std::fs::read(&noted)?)).await;
}

/// Of one instance each, which streams.
async fn two_replicas_of(source: &Cluster) -> [Cluster; 2] {
    let mut replicas = [(); 2].map(|()| new_replica(1, streaming()));
    for replica in &mut replicas {
        point(replica, source, &[0], "");
        replica[0].start();
    }
    for replica in &replicas {
        knows_its_source(replica).await;
    }
    replicas
}

async fn promote(cluster: &Cluster, replica: ReplicaConfig) -> usize {
    set(cluster, ReplicaConfig { promote: true, ..replica });
    cluster.record_where(|record| record.replica.is_none()).await;
    cluster.healthy().await
}

async fn demote(cluster: &Cluster) -> usize {
    set(cluster, streaming());
    cluster.record_where(|record| record.replica.is_some()).await;
    cluster.healthy().await
}

async fn complains(cluster: &Cluster, n: usize, words: &str) {
    eventually(words, async || {
        let trouble = cluster[n].status().await?.source_trouble;
        trouble.contains(words).then_some(()).context(trouble)
    })
    .await;
}

fn repairs(cluster: &Cluster, size: usize) -> usize {
    (0..size)
        .flat_map(|n| ["action=\"clone", "action=\"rewind", "action=\"resync"].map(|it| cluster[n].logged(it)))
        .sum()
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn two_clusters_swap_roles_with_no_loss_and_no_copy_and_a_fork_takes_consent() {
    let one = Cluster::running(2, admits_replicas).await;
    one[0].sql(ROLE).await.unwrap();
    let mut two = new_replica(2, streaming());
    point(&two, &one, &[0, 1], "");
    (0..2).for_each(|n| two[n].start());
    assert_eq!(two.healthy().await, 0);
    catches_up(&two, &[0, 1], &one).await;
    assert!(two[0].sql("INSERT INTO t VALUES (0)").await.is_err());

    two[0].crash();
    catches_up(&two, &[1], &one).await;
    two[0].start();
    assert_eq!(two.healthy().await, 1);
    catches_up(&two, &[0, 1], &one).await;

    let before = [repairs(&one, 2), repairs(&two, 2)];
    assert_eq!(before, [1, 1], "each standby was cloned once");
    let rows = one[one.write().await].sql(ROWS).await.unwrap();
    point(&one, &two, &[1], "");
    demote(&one).await;
    assert_eq!(promote(&two, streaming()).await, 1);
    assert_eq!(two[1].sql(ROWS).await.unwrap(), rows);
    catches_up(&one, &[0, 1], &two).await;
    let leader = one.healthy().await;
    assert_eq!([repairs(&one, 2), repairs(&two, 2)], before);

    // Both take writes, and then one is told to follow the other.
    promote(&one, streaming()).await;
    one[leader].sql("INSERT INTO t VALUES (-7)").await.unwrap();
    two.write().await;
    let leader = demote(&one).await;
    complains(&one, leader, "allowRewind").await;
    set(&one, ReplicaConfig { promote: true, ..streaming() });
    complains(&one, leader, "To promote without them").await;
    assert_eq!(one[leader].sql("SELECT count(*) FROM t WHERE v = -7").await.unwrap(), "1");
    set(&one, ReplicaConfig { allow_rewind: true, ..streaming() });
    catches_up(&one, &[leader], &two).await;
    assert_eq!(one[leader].logged("p:w"), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_replica_gives_up_what_its_sources_failover_discarded() {
    let mut source = Cluster::running(3, admits_replicas).await;
    source[0].sql(ROLE).await.unwrap();
    let mut replica = new_replica(2, streaming());
    point(&replica, &source, &[0, 1, 2], "target_session_attrs=primary");
    (0..2).for_each(|n| replica[n].start());
    replica.healthy().await;

    knows_its_source(&replica).await;
    source[1].crash();
    source[2].crash();
    let commit = source.begin_doomed_commit(0).await;
    replica.answers(1, "SELECT count(*) FROM t WHERE v = -1", "1").await;
    source[0].crash();
    assert!(!commit.await.unwrap());
    source[1].start();
    source[2].start();
    catches_up(&replica, &[0, 1], &source).await;
    assert_eq!(replica.healthy().await, 0);
    assert_eq!((replica[0].logged("source: Rewind"), replica[0].logged("source: Clone")), (1, 0));
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_replica_follows_an_archive_across_a_failover_and_drains_it_to_be_promoted() {
    let mut source = Cluster::running_from(&old_postgres_bin(), 2, archived).await;
    source.backup(BackupType::Full).await;
    let repository = Some(RepositoryConfig::at(Location::VolumeClaim("source".to_owned())));
    let config = ReplicaConfig { repository, ..ReplicaConfig::default() };
    let mut replica = new_replica(2, config.clone());
    std::os::unix::fs::symlink(source.repository_folder(), replica[0].layout.claims.join("source")).unwrap();
    for n in 0..2 {
        replica[n].bin = old_postgres_bin();
        replica[n].start();
    }
    replica.healthy().await;

    // Its standby gets each piece from the leader, and then the rest of the segment.
    for is_flushed in [false, false, true, false] {
        let rows = source[source.write().await].sql(ROWS).await.unwrap();
        if is_flushed {
            source.flush().await;
        }
        replica.answers(1, ROWS, &rows).await;
    }
    source[0].crash();
    let rows = source[source.write().await].sql(ROWS).await.unwrap();
    replica.answers(1, ROWS, &rows).await;
    assert_eq!(replica.record_where(|record| record.timeline == source.record().timeline).await.epoch.0, 1);

    let rows = source[source.write().await].sql(ROWS).await.unwrap();
    source.shipped(1).await;
    source[1].crash();
    let primary = promote(&replica, config.clone()).await;
    assert_eq!(replica[primary].sql(ROWS).await.unwrap(), rows);
    assert!(replica.record().timeline > source.record().timeline.next(), "the source's next election takes that id");
    replica.write().await;

    // A promoted cluster that is made again, and has backups of its own.
    let mut again = new_replica(1, ReplicaConfig { promote: true, ..config.clone() });
    again.register.config.send_modify(|own| {
        archived(own);
        own.archive.as_mut().unwrap().repository = config.repository.unwrap();
    });
    std::os::unix::fs::symlink(source.repository_folder(), again[0].layout.claims.join("source")).unwrap();
    again[0].start();
    again.problem(0, "is not promoted from a copy of its source").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_replica_keeps_the_commits_that_its_restored_source_lacks_until_it_is_told_otherwise() {
    let both = |config: &mut AgentConfig| {
        admits_replicas(config);
        archived(config);
    };
    let mut source = Cluster::running(1, both).await;
    source[0].sql(ROLE).await.unwrap();
    let replicas = two_replicas_of(&source).await;
    let backup = source.backup(BackupType::Full).await.id.unwrap();
    for replica in &replicas {
        catches_up(replica, &[0], &source).await;
    }
    let rows = source[0].sql(ROWS).await.unwrap();
    replicas[0].answers(0, ROWS, &rows).await;
    source[0].crash();

    let goal = Goal { target: Target::Backup(backup), ..Goal::default() };
    let repository = RepositoryConfig::at(Location::VolumeClaim("source".to_owned()));
    let restore =
        RestoreConfig { repository, goal, as_of: None, initialize_if_empty: false, succeeds: Some("first".to_owned()) };
    let mut restored = Cluster::new(1, admits_replicas);
    restored.register.config.send_modify(|config| config.bootstrap = Bootstrap::Restore(restore.into()));
    restored.register.record.send_replace(Record::new("third".into(), "db-0".into()));
    std::os::unix::fs::symlink(source.repository_folder(), restored[0].layout.claims.join("source")).unwrap();
    restored[0].start();
    restored.healthy().await;
    let moved = ReplicaConfig { connection_secret: Some("restored".to_owned()), ..streaming() };
    for replica in &replicas {
        point(replica, &restored, &[0], "");
        let secret = replica.register.secrets.lock().unwrap()["source"].clone();
        replica.register.secrets.lock().unwrap().insert("restored".to_owned(), secret);
        set(replica, moved.clone());
    }
    for replica in &replicas {
        for words in ["as in a restore", " commits in the WAL from 0/", "with a last commit at 2", "allowRewind"] {
            complains(replica, 0, words).await;
        }
        assert_eq!((&replica[0].sql(ROWS).await.unwrap(), repairs(replica, 1)), (&rows, 0));
    }
    let [keeper, follower] = &replicas;
    set(follower, ReplicaConfig { allow_rewind: true, ..moved });
    promote(keeper, ReplicaConfig::default()).await;
    assert_eq!(keeper[0].sql(ROWS).await.unwrap(), rows);
    keeper.write().await;
    catches_up(follower, &[0], &restored).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn two_replicas_that_are_promoted_onto_one_timeline_id_never_mix() {
    let mut source = Cluster::running(1, admits_replicas).await;
    source[0].sql(ROLE).await.unwrap();
    let replicas = two_replicas_of(&source).await;
    // A stop ends the replicas' streams before its last checkpoint, and a demoted source writes no more.
    demote(&source).await;
    let replayed = "SELECT pg_last_wal_replay_lsn()";
    for replica in &replicas {
        replica.answers(0, replayed, &source[0].sql(replayed).await.unwrap()).await;
    }
    source.terminate().await;
    // Each leaps from its last own timeline, by as much as its member's id says.
    for replica in &replicas {
        replica.register.record.send_modify(|record| {
            let own = Timeline(32 - (record.primary.as_ref().unwrap().id.0 % 32) as u32);
            *record = record.with_voter_set(record.voter_set.clone());
            record.replica.as_mut().unwrap().own = own;
        });
        promote(replica, ReplicaConfig::default()).await;
    }
    let [west, north] = &replicas;
    let history = |it: &Cluster| std::fs::read_to_string(it[0].layout.data().join("pg_wal/00000028.history")).unwrap();
    assert_eq!(history(west).lines().last(), history(north).lines().last());
    west[0].sql("INSERT INTO t VALUES (-7)").await.unwrap();
    north[0].sql("INSERT INTO t SELECT generate_series(-9000, -8000)").await.unwrap();

    let streams = west[0].logged("started streaming WAL");
    point(west, north, &[0], "");
    demote(west).await;
    complains(west, 0, "wrote WAL as a primary").await;
    assert_eq!(west[0].sql("SELECT string_agg(v::text, ',') FROM t WHERE v < 0").await.unwrap(), "-7");
    assert_eq!(west[0].logged("started streaming WAL"), streams);
    set(west, ReplicaConfig { allow_rewind: true, ..streaming() });
    catches_up(west, &[0], north).await;
    assert_eq!((west[0].logged("source: Rewind"), west[0].logged("source: Clone")), (0, 1));
}

struct Stranger(Child);

impl Drop for Stranger {
    fn drop(&mut self) {
        let _ended_already = kill_process(Pid::from_child(&self.0), Signal::QUIT);
        let _status = self.0.wait();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_server_that_howdah_did_not_make_is_taken_over() {
    // Only its address and its folders are used.
    let place = Cluster::new(1, |_| {});
    let (data, run) = (place[0].layout.data(), &place[0].layout.run);
    std::fs::create_dir(run).unwrap();
    let initdb =
        Command::new(postgres_bin().join("initdb")).args(["-NU", "postgres", "-A", "trust"]).arg(&data).output();
    assert!(initdb.unwrap().status.success());
    let (ip, socket) = (place[0].ip, run.display());
    std::fs::write(run.join("own.conf"), format!("listen_addresses = '{ip}'\nunix_socket_directories = '{socket}'\n"))
        .unwrap();
    std::fs::write(data.join("postgresql.conf"), format!("include '{socket}/own.conf'\nmax_connections = 120\n"))
        .unwrap();
    let hba = "local all all trust\nhost all,replication replicator 127.0.0.0/8 scram-sha-256\n";
    std::fs::write(data.join("pg_hba.conf"), hba).unwrap();
    let server = Command::new(postgres_bin().join("postgres")).arg("-D").arg(&data).stderr(Stdio::null()).spawn();
    let stranger = Stranger(server.unwrap());
    let create =
        async || Ok(place[0].connect_to("postgres", "postgres").await?.batch_execute("CREATE DATABASE app").await?);
    eventually("the server", create).await;
    place[0].sql("CREATE ROLE replicator LOGIN REPLICATION PASSWORD 'p:w\\'; CREATE TABLE t (v bigint)").await.unwrap();

    let mut cluster = new_replica(2, streaming());
    point(&cluster, &place, &[0], "");
    (0..2).for_each(|n| cluster[n].start());
    cluster.problem(0, "CREATE ROLE howdah_replication LOGIN REPLICATION").await;
    place[0].sql("CREATE ROLE howdah_replication LOGIN REPLICATION").await.unwrap();
    cluster.healthy().await;
    // Its publisher is a socket that does not exist.
    let subscribe =
        format!("CREATE SUBSCRIPTION feed CONNECTION 'host={socket}/none' PUBLICATION p WITH (connect = false)");
    for statement in [&subscribe, "ALTER SUBSCRIPTION feed ENABLE"] {
        place[0].sql(statement).await.unwrap();
    }
    place[0].sql("INSERT INTO t SELECT generate_series(1, 100000)").await.unwrap();
    let primary = promote(&cluster, streaming()).await;
    cluster.answers(1 - primary, "SELECT concat(subenabled, subslotname) FROM pg_subscription", "f").await;
    assert_eq!(cluster[0].logged("apply worker") + cluster[1].logged("apply worker"), 0);
    drop(stranger);
    std::fs::remove_file(run.join("own.conf")).unwrap();
    cluster[primary].crash();
    eventually("the other to take writes", async || {
        let count = cluster[1 - primary].sql("INSERT INTO t VALUES (0); SELECT count(*) FROM t WHERE v > 0").await?;
        ensure!(count == "100000", count);
        Ok(())
    })
    .await;
}
