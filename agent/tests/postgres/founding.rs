//! A cluster's first minutes, bad specs, and who may connect.

use std::path::Path;
use std::process::Command;

use anyhow::Context;
use howdah_contract::pod::secret;
use howdah_contract::report::ProblemKind;
use howdah_proto::Phase;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::harness::{Cluster, eventually, old_postgres_bin, postgres_bin, secrets};

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn strict_admits_no_client_until_a_standby_has_the_data_and_initdb_runs_once() {
    let mut cluster = Cluster::new(3, |_| {});
    cluster[0].start();
    cluster.phase(0, Phase::Opening).await;
    let refusal = cluster[0].connect("app").await.unwrap_err();
    assert!(format!("{refusal:#}").contains("pg_hba.conf"), "{refusal:#}");

    cluster[1].start();
    cluster.phase(0, Phase::Serving).await;
    cluster[2].start();
    cluster.healthy().await;
    assert_eq!([0, 1, 2].map(|n| cluster[n].logged(r#"action="initdb""#)), [1, 0, 0]);
    cluster.answers(0, "SELECT count(*) FROM pg_stat_replication WHERE sync_state = 'quorum'", "2").await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_network_admits_the_application_over_tls_and_nobody_else() {
    let cluster = Cluster::running(1, |_| {}).await;
    let logs_in = |user: &str, password: &str, sslmode: &str| {
        let target = format!("host={} dbname=app user={user} sslmode={sslmode}", cluster[0].ip);
        let mut psql = Command::new(postgres_bin().join("psql"));
        psql.env_clear().env("PGPASSWORD", password).args([&target, "-wc", "SELECT"]).output().unwrap().status.success()
    };
    assert!(logs_in("app", secrets::PASSWORD, "require"));
    assert!(!logs_in("app", secrets::PASSWORD, "disable"));
    assert!(!logs_in("app", "wrong", "require"));
    cluster[0].sql("ALTER ROLE postgres PASSWORD 'set'").await.unwrap();
    assert!(!logs_in("postgres", "set", "require"));
    assert_eq!(cluster[0].logged("SCRAM-SHA-256$") + cluster[0].logged(secrets::PASSWORD), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn an_agent_answers_only_to_its_own_clusters_peer_certificate_and_follows_a_renewal() {
    let cluster = Cluster::running(2, |_| {}).await;
    let (own, other) = (&cluster[0].layout.secrets, &cluster.dir.path().join("other"));
    secrets::issue(other);
    let showing = |dir, cert, key| secrets::anonymous(own).identity(secrets::identity(dir, cert, key));
    assert!(cluster[0].status_with(showing(own, secret::PEER_CERT, secret::PEER_KEY)).await.is_ok());
    assert!(cluster[0].status_with(showing(other, secret::PEER_CERT, secret::PEER_KEY)).await.is_err());
    assert!(cluster[0].status_with(showing(own, secret::SERVER_CERT, secret::SERVER_KEY)).await.is_err());
    assert!(cluster[0].status_with(secrets::anonymous(own)).await.is_err());

    secrets::issue(own);
    cluster.healthy().await;
    cluster[0].sql("SELECT pg_terminate_backend(pid, 5000) FROM pg_stat_replication").await.unwrap();
    cluster.assert_nothing_lost().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_standby_takes_no_other_certificate_under_the_users_root_for_its_primarys() {
    let mut cluster = Cluster::new(2, |_| {});
    let mut root = CertificateParams::default();
    root.distinguished_name.push(DnType::CommonName, "A public CA");
    root.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
    let root = CertifiedIssuer::self_signed(root, KeyPair::generate().unwrap()).unwrap();
    let issue = |name: &str, folder: &Path, [cert, key]: [&str; 2]| {
        let pair = KeyPair::generate().unwrap();
        let signed = CertificateParams::new([name.to_owned()]).unwrap().signed_by(&pair, &root).unwrap();
        std::fs::write(folder.join(cert), signed.pem()).unwrap();
        std::fs::write(folder.join(key), pair.serialize_pem()).unwrap();
    };
    let mounted = cluster[0].layout.secrets.clone();
    issue("db.example.com", &mounted, [secret::USER_CERT, secret::USER_KEY]);
    let roots = format!("{}db.example.com\n{}", secret::NAME_PREFIX, root.pem());
    std::fs::write(mounted.join(secret::USER_CA), roots).unwrap();
    cluster[0].start();
    cluster[1].start();
    cluster.healthy().await;

    cluster[0].kill_agent();
    let sessions = "SELECT sessions FROM pg_stat_database WHERE datname = 'postgres'";
    let before = cluster[0].sql(sessions).await.unwrap();
    // These are the standby's probes.
    cluster.answers(0, &format!("SELECT ({sessions}) >= {before} + 4"), "t").await;

    issue("stranger.example.com", &cluster[0].layout.run, [secret::SERVER_CERT, secret::SERVER_KEY]);
    eventually("the standby to refuse it", async || {
        cluster[0].sql("SELECT pg_reload_conf(), pg_terminate_backend(pid) FROM pg_stat_replication").await?;
        (cluster[1].logged("does not match host name") > 0).then_some(()).context("not logged")
    })
    .await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn each_kind_of_bad_spec_is_named_and_correcting_it_is_enough() {
    let mut cluster = Cluster::new(1, |config| {
        config.tuning.parameters.insert("wrok_mem".to_owned(), "1MB".to_owned());
        config.tuning.parameters.insert("shared_preload_libraries".to_owned(), "absent".to_owned());
        config.tuning.parameters.insert("my.text".to_owned(), "it's \\ # ü".to_owned());
        config.initdb = vec!["--locale=xx_XX".to_owned()];
        config.tuning.hba = vec!["hostssl all all 10.0.0.0/8 md5".to_owned(), "host all all all guess".to_owned()];
    });
    cluster[0].start();
    let config = &cluster.register.config;
    let is_bad_spec = async |text| assert_eq!(cluster.problem(0, text).await.kind(), ProblemKind::BadSpec);

    is_bad_spec(r#"spec.postgres.parameters: unrecognized configuration parameter "wrok_mem""#).await;
    config.send_modify(|config| drop(config.tuning.parameters.remove("wrok_mem")));
    is_bad_spec("spec.postgres.initdb: initdb failed").await;
    config.send_modify(|config| config.initdb.clear());
    is_bad_spec(r#"could not access file "absent""#).await;
    config.send_modify(|config| drop(config.tuning.parameters.remove("shared_preload_libraries")));
    is_bad_spec(r#"spec.postgres.hba[1]: invalid authentication method "guess""#).await;
    config.send_modify(|config| config.tuning.hba.truncate(1));

    cluster.healthy().await;
    assert_eq!(cluster[0].sql("SHOW my.text").await.unwrap(), "it's \\ # ü");
    assert_eq!(cluster[0].status().await.unwrap().problem, None);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_twin_pod_waits_for_the_volume() {
    let cluster = Cluster::running(1, |_| {}).await;
    let run = cluster.dir.path().join("twin");
    std::fs::create_dir(&run).unwrap();
    let mut twin = cluster[0].spawn_runner(&run);
    let waits = async || (cluster[0].logged("waiting for another process") > 0).then_some(()).context("not logged");
    eventually("the twin to wait", waits).await;
    let listens = run.join("runner.sock").exists();
    twin.kill().and_then(|()| twin.wait()).unwrap();
    assert!(!listens);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn initdb_runs_without_huge_pages_and_keeps_its_usual_choices() {
    for bin in [postgres_bin(), old_postgres_bin()] {
        let cluster = Cluster::running_from(&bin, 1, |_| {}).await;
        let made_by_initdb = "SELECT string_agg(DISTINCT name || '=' || setting, ' ') FROM pg_file_settings
                              WHERE sourcefile LIKE '%/pgdata/%' AND name = ANY ('{huge_pages, shared_buffers, lc_time}')";
        assert_eq!(
            cluster[0].sql(made_by_initdb).await.unwrap(),
            "huge_pages=off lc_time=C.UTF-8 shared_buffers=128MB"
        );
    }
}
