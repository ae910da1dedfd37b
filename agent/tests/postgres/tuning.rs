//! Edits of parameters and hba rules on a cluster that serves, and images that do not fit its data.

use std::fs;

use anyhow::{Context, ensure};
use howdah_contract::config::Tuning;
use howdah_contract::report::{Loaded, Problem, ProblemKind};
use howdah_contract::tuning::Allowance;
use howdah_proto::Phase;

use crate::harness::{Cluster, eventually, major, old_postgres_bin, postgres_bin};

const STARTED: &str = "SELECT pg_postmaster_start_time()";

/// Does as the operator would: the last tuning becomes the fallback. Returns the new revision.
fn edit(cluster: &Cluster, parameters: &[(&str, &str)], hba: &[&str]) -> String {
    let revision = format!("{parameters:?}{hba:?}");
    cluster.register.config.send_modify(|config| {
        let oldest = config.fallbacks.pop().unwrap_or_else(|| config.tuning.clone());
        let mut tuning = Tuning { revision: revision.clone(), ..oldest.clone() };
        tuning.parameters.extend(parameters.iter().map(|(name, value)| (name.to_string(), value.to_string())));
        tuning.hba = hba.iter().map(|rule| rule.to_string()).collect();
        (config.tuning, config.fallbacks, config.restart) = (tuning, vec![oldest], None);
    });
    revision
}

fn let_restart(cluster: &Cluster, n: usize) {
    let request = format!("db-{n}@{}", cluster.record().epoch);
    cluster.register.config.send_modify(|config| config.restart = Some(request));
}

async fn loads(cluster: &Cluster, n: usize, revision: &str, pending: &[&str], primary_first: bool) {
    let pending = pending.iter().map(|name| name.to_string()).collect();
    let expected = Some(Loaded { revision: revision.to_owned(), pending, primary_first });
    eventually("the parameters to be loaded", async || {
        let status = cluster[n].status().await?;
        ensure!(status.loaded == expected && status.ready, "{status:?}");
        Ok(())
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_lowered_limit_reaches_the_primary_first_and_a_raised_one_restarts_a_standby_that_it_outruns() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let cluster = Cluster::running_from(&bin, 2, |_| {}).await;
        let lower = edit(&cluster, &[("max_connections", "50"), ("shared_buffers", "24MB"), ("work_mem", "9MB")], &[]);
        loads(&cluster, 0, &lower, &["max_connections", "shared_buffers"], true).await;
        loads(&cluster, 1, &lower, &["shared_buffers"], true).await;
        cluster.answers(0, "SHOW work_mem", "9MB").await;

        let_restart(&cluster, 1);
        loads(&cluster, 1, &lower, &[], true).await;
        assert_eq!(cluster[1].sql("SHOW max_connections").await.unwrap(), "100");
        assert_eq!(cluster.healthy().await, 0);
        let_restart(&cluster, 0);
        loads(&cluster, 0, &lower, &[], false).await;
        loads(&cluster, 1, &lower, &["max_connections"], false).await;
        let_restart(&cluster, 1);
        cluster.answers(1, "SHOW max_connections", "50").await;
        assert_eq!(cluster.assert_nothing_lost().await, 0);

        let higher = edit(&cluster, &[("max_connections", "120"), ("shared_buffers", "24576kB")], &[]);
        loads(&cluster, 0, &higher, &["max_connections"], false).await;
        let_restart(&cluster, 0);
        cluster.answers(1, "SHOW max_connections", "120").await;
        cluster.assert_nothing_lost().await;
        assert_eq!(cluster[1].logged(r#"action="clone"#) + cluster[1].logged(r#"action="rewind"#), 1);
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn what_postgres_refuses_is_reported_and_the_earlier_settings_serve_on() {
    let mut cluster = Cluster::running(1, |_| {}).await;
    let (started, client) = (cluster[0].sql(STARTED).await.unwrap(), cluster[0].connect("app").await.unwrap());
    let refuses = async |cluster: &Cluster, words: &'static str| {
        let is_told = |it: &Problem| it.message.contains(words) && it.message.ends_with("are in force");
        let told = async || cluster[0].status().await?.problem.filter(is_told).context(words);
        assert_eq!(eventually("the refusal", told).await.kind(), ProblemKind::BadSpec);
        loads(cluster, 0, "", &[], false).await;
        cluster.write().await;
    };
    edit(&cluster, &[("session_preload_libraries", "no such")], &[]);
    refuses(&cluster, r#"could not access file "no such""#).await;
    edit(&cluster, &[], &["host all all all guess"]);
    refuses(&cluster, "spec.postgres.hba[0]").await;
    edit(&cluster, &[("wrok_mem", "1MB")], &[]);
    refuses(&cluster, "wrok_mem").await;
    assert_eq!(cluster[0].sql(STARTED).await.unwrap(), started);
    client.batch_execute("SELECT").await.unwrap();

    // A new pod has only what the API tells it.
    cluster[0].terminate().await;
    fs::remove_file(cluster[0].layout.volume.join("config.json")).unwrap();
    cluster[0].start();
    refuses(&cluster, "wrok_mem").await;

    for (name, value, words) in
        [("shared_preload_libraries", "absent", r#""absent""#), ("shared_buffers", "7TB", "shared memory")]
    {
        loads(&cluster, 0, &edit(&cluster, &[(name, value)], &[]), &[name], false).await;
        let_restart(&cluster, 0);
        refuses(&cluster, words).await;
    }
    let started = cluster[0].sql(STARTED).await.unwrap();
    cluster[0].kill_agent();
    cluster[0].start_agent();
    refuses(&cluster, "shared memory").await;

    loads(&cluster, 0, &edit(&cluster, &[], &[]), &[], false).await;
    assert_eq!(cluster[0].status().await.unwrap().problem, None);
    assert_eq!(cluster[0].sql(STARTED).await.unwrap(), started);
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn an_instance_that_is_leaving_stops_voting_and_no_commit_waits_for_it() {
    let mut cluster = Cluster::running(2, |_| {}).await;
    cluster
        .register
        .config
        .send_modify(|config| (config.leaving, config.quorum_size) = (["db-1".to_owned()].into(), Some(1)));
    cluster.record_where(|record| record.voter_set.voters.len() == 1).await;
    cluster.answers(0, "SHOW synchronous_standby_names", "").await;
    cluster[1].crash();
    cluster.write().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_stopping_primary_hands_over_to_a_node_that_is_not_cordoned() {
    let mut cluster = Cluster::running(3, |config| config.cordoned = ["db-1".to_owned()].into()).await;
    cluster[0].terminate().await;
    assert_eq!(cluster.write().await, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn an_image_that_sorts_otherwise_or_is_of_another_kind_is_refused_with_the_data_untouched() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let (file, id) = (cluster[2].layout.data().join("howdah-libraries.json"), cluster.id(2).await);
    let pretend = async |cluster: &mut Cluster, field: &str, value: &str| {
        cluster[2].terminate().await;
        let mut recorded: serde_json::Value = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
        recorded[field].as_str().context(field.to_owned()).unwrap();
        recorded[field] = value.into();
        fs::write(&file, recorded.to_string()).unwrap();
        cluster[2].start();
    };
    pretend(&mut cluster, "icuVersion", "1.0").await;
    cluster.healthy().await;

    cluster[0].sql(r#"CREATE TABLE words (word text COLLATE "de-x-icu" PRIMARY KEY)"#).await.unwrap();
    cluster.assert_nothing_lost().await;
    pretend(&mut cluster, "icuVersion", "1.0").await;
    let problem = cluster.problem(2, r#"the database "app" was indexed with 1.0"#).await;
    assert_eq!(problem.kind(), ProblemKind::BadSpec);
    cluster.record_where(|record| record.voter_set.voters.len() == 2).await;
    cluster.phase(2, Phase::Waiting).await;
    cluster.register.config.send_modify(|config| config.allow_collation_change = true);
    cluster.healthy().await;

    pretend(&mut cluster, "libc", "musl").await;
    cluster.problem(2, "made with musl").await;
    pretend(&mut cluster, "libc", "glibc").await;
    cluster.healthy().await;
    cluster[2].terminate().await;
    cluster[2].bin = old_postgres_bin();
    cluster[2].start();
    cluster.problem(2, &format!("the data is of PostgreSQL {}, and the image has 14", major(&postgres_bin()))).await;
    cluster[2].terminate().await;
    cluster[2].bin = postgres_bin();
    cluster[2].start();
    cluster.assert_nothing_lost().await;
    assert_eq!(cluster.id(2).await, id);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn an_instance_is_tuned_for_its_pod_and_the_spec_wins() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let mut cluster = Cluster::new(1, |config| {
            config.tuning.parameters.insert("shared_preload_libraries".to_owned(), "auto_explain".to_owned());
        });
        cluster[0].bin = bin;
        cluster[0].allowance = Allowance {
            memory_bytes: Some(4 << 30),
            millicores: Some(6000),
            cpu_is_limited: true,
            ..Allowance::default()
        };
        cluster[0].start();
        let names = "shared_buffers work_mem max_parallel_workers data_checksums shared_preload_libraries";
        let shown = format!("SELECT string_agg(current_setting(it), ' ') FROM string_to_table('{names}', ' ') it");
        cluster.answers(0, &shown, "16MB 10MB 6 on auto_explain,pg_stat_statements").await;
        let counted = async || {
            let client = cluster[0].connect_to("postgres", "postgres").await?;
            Ok(client
                .query_one("SELECT FROM pg_stat_statements WHERE query LIKE '%string_to_table%' LIMIT 1", &[])
                .await?)
        };
        eventually("the statement to be counted", counted).await;
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_query_that_would_pass_the_memory_limit_fails_alone() {
    let mut cluster = Cluster::new(1, |_| {});
    cluster[0].allowance =
        Allowance { memory_bytes: Some(256 << 20), memory_limit_bytes: Some(256 << 20), ..Allowance::default() };
    cluster[0].start();
    cluster.answers(0, "SELECT 'up'", "up").await;
    let connect = async || cluster[0].connect_to("postgres", "postgres").await.unwrap();
    let (greedy, bystander) = (connect().await, connect().await);
    let hoard = |mebibytes: u32| {
        format!(
            "SELECT cardinality(array_agg(repeat(n::text || 'x', 1 << 18))) FROM generate_series(100, 99 + {mebibytes}) n"
        )
    };
    let error = greedy.simple_query(&hoard(400)).await.unwrap_err();
    assert_eq!(error.code(), Some(&tokio_postgres::error::SqlState::OUT_OF_MEMORY), "{error:?}");
    for session in [greedy, bystander] {
        session.simple_query(&hoard(20)).await.unwrap();
    }
}
