//! Backups from the day on which they are added, and without the operator.

use anyhow::{Context, Result, ensure};
use howdah_chaos::backups::{BackupType, Repository, new_key};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::laptop::Laptop;
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_chaos::workload::{Style, Writer};
use howdah_lab::api::{Kind, Object};
use howdah_lab::moment::Moment;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::faults::starts;
use crate::harness::{ahead_of_others, spec};

/// Waits until a field of `status.backup` is there, and returns all of that.
async fn wait_for_status(cluster: &Cluster, pointer: &str) -> Result<Value> {
    until(&format!("status.backup to have {pointer}"), PATIENCE_SECONDS, || async {
        let status = cluster.resource().await?["status"]["backup"].take();
        ensure!(status.pointer(pointer).is_some(), "it is {status}");
        Ok(status)
    })
    .await
}

#[test]
fn a_running_cluster_gets_encrypted_backups_that_restore_to_seconds_ago() {
    ahead_of_others(async |test| {
        let shop = test.cluster(json!({"instances": 2})).await?;
        let (namespace, record, started) = (&shop.namespace, shop.record().await?, starts(&shop).await?);
        shop.wait_for("BackedUp", false).await?;
        let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;

        let key = new_key().await?;
        let mut repository = Repository::over_tls(namespace)?.encrypted(&key).install(namespace).await?;
        let authority = repository["caSecret"].take();
        repository["checksum"] = "SHA256".into();
        let edit = |repository| json!({"spec": {"backup": {"repository": repository}}});
        shop.api().patch(Kind::CLUSTER, "shop", edit(repository)).await?;
        shop.wait_for_words("Archiving", "caSecret").await?;
        shop.api().patch(Kind::CLUSTER, "shop", edit(json!({"caSecret": authority}))).await?;

        let full = shop.first_backup().await?;
        let incremental = shop.back_up("later", BackupType::Incremental, PATIENCE_SECONDS).await?;
        assert_eq!((full.text("/type"), incremental.text("/type")), ("Full", "Incremental"), "{incremental}");
        assert_eq!(incremental.text("/instance"), record.standbys()[0].instance);
        assert!(incremental["storedBytes"].as_u64() < full["storedBytes"].as_u64(), "{incremental} after {full}");
        assert!(["/size", "/duration"].iter().all(|field| !incremental.text(field).is_empty()), "{incremental}");
        shop.wait_for("Archiving", true).await?;
        shop.wait_for("BackedUp", true).await?;
        let status = wait_for_status(&shop, "/restorableFrom").await?;
        assert_eq!(status.items("/schedules").iter().filter(|it| it["nextRun"].is_string()).count(), 2, "{status}");

        let part = shop.parts_of(&incremental).await?.pop().context("the backup has no part")?;
        for key in [part, shop.wait_for_object("/wal/0").await?] {
            assert_eq!(test.lab.first_line_of(&key).await?, "age-encryption.org/v1", "{key}");
        }
        let jobs = namespace.kubectl().words("logs --all-containers --tail -1 --selector howdah.dev/cluster=shop");
        let told =
            jobs.output().await? + &namespace.kubectl().words("get events,pgc,pgbackup,jobs -o json").output().await?;
        for secret in [key.lines().last().context("the key is empty")?, &test.lab.s3_keys()?.secret] {
            assert!(!told.contains(secret), "a log, an event or a status has a secret");
        }

        let tried = Laptop::new(namespace).await?.json("test-repository shop").await?;
        assert_eq!(tried.items("/findings").len(), 7, "{tried}");

        shop.api().delete(Kind::BACKUP, "later").await?;
        restore_to_seconds_ago(&shop, writer, &incremental).await?;
        assert_eq!(starts(&shop).await?, started);
        Ok(())
    });
}

async fn restore_to_seconds_ago(shop: &Cluster, writer: Writer, newest: &Value) -> Result<()> {
    let namespace = &shop.namespace;
    let before = Moment::now();
    let time = shop.app_psql("SET TimeZone = 'Asia/Kolkata'; SELECT clock_timestamp()").await?;
    let stop = before..Moment::now();
    let ledger = writer.stop().await?;
    assert_eq!(ledger.history.errors().next(), None);

    let restore = |into: &str, time: &str| json!({"cluster": "shop", "into": into, "target": {"time": time}});
    let (restored, refused) = tokio::try_join!(
        namespace.restore("undo", restore("copy", &time)),
        namespace.restore("too-early", restore("never", "2020-01-01T00:00:00Z")),
    )?;
    assert_eq!(restored.success()?["plan"]["backup"], newest["id"]);
    let rows = ledger.ensure_restored(&namespace.cluster("copy"), stop).await?;
    assert!((1..ledger.history.acknowledged()).contains(&rows), "{rows} rows of {}", ledger.history);
    let copy = namespace.cluster("copy").database("rw").await?;
    copy.query_patiently("INSERT INTO ledger SELECT 0, txid_current()").await?;

    refused.failure(&["2020-01-01"])?;
    let ambiguous = match namespace.restore("no-zone", restore("never", "2026-12-24 17:59:00")).await {
        Ok(verdict) => verdict.failure(&[])?,
        Err(refusal) => refusal.to_string(),
    };
    assert!(ambiguous.contains("target.time") && ambiguous.contains("zone"), "{ambiguous}");
    namespace.api.ensure_absent(Kind::CLUSTER, "never").await
}

#[test]
fn failover_schedules_retention_and_drills_need_no_operator() {
    ahead_of_others(async |test| {
        let namespace = test.namespace().await?;
        // No run comes of itself while the test lasts.
        let cron =
            format!("0 0 1 {} *", (Moment::now().timestamp()?.to_zoned(jiff::tz::TimeZone::UTC).month() + 5) % 12 + 1);
        let backup = json!({
            "repository": Repository::plain(&namespace)?.install(&namespace).await?,
            "schedules": [{"name": "rare", "cron": cron, "timeZone": "Europe/Berlin"}],
            "verify": {"cron": cron, "className": "xfs"},
            "retention": "1s",
        });
        let cluster = namespace.apply_cluster("orders", spec(json!({"instances": 1, "backup": backup}))).await?;
        let first = cluster.first_backup().await?;
        let status = wait_for_status(&cluster, "/schedules/0/nextRun").await?;
        let cron_job = status.text("/schedules/0/cronJob");
        let stored = namespace.api.get(Kind::CRON_JOB, cron_job).await?;
        assert_eq!((stored.text("/spec/schedule"), stored.text("/spec/timeZone")), (cron.as_str(), "Europe/Berlin"));
        let oldest_segment = cluster.wait_for_object("/wal/0").await?;

        let hold = json!({"spec": {"backup": {"keep": {"held": ["Audit "]}}}});
        cluster.api().patch(Kind::CLUSTER, "orders", hold).await?;
        cluster.wait_for_words("BackedUp", "keep.held names \"audit\"").await?;
        let held = cluster.back_up("audit", BackupType::Full, PATIENCE_SECONDS).await?;
        assert_eq!(wait_for_status(&cluster, "/stored/0/keptAs").await?["stored"][0]["keptAs"], json!(["Held"]));

        let backups = async {
            let mut newest = Value::Null;
            // The second is what makes the very first one older than the window.
            for _ in 0..2 {
                let job = namespace.trigger(cron_job).await?;
                newest = namespace.verdict(Kind::BACKUP, &job, PATIENCE_SECONDS).await?.success()?;
                ensure!(namespace.job_succeeds(&job, PATIENCE_SECONDS).await?, "{job} failed after its backup");
            }
            let left = namespace.stored().await?;
            let is_old = |key: &str| key.starts_with(&cluster.folder_of(&first)) || key == oldest_segment;
            ensure!(!left.iter().any(|object| is_old(&object.key)), "the retention left {left:?}");
            ensure!(!cluster.parts_of(&held).await?.is_empty(), "the held backup is gone");
            ensure!(cluster.drill(PATIENCE_SECONDS).await?.success()? == newest["id"], "another backup was drilled");
            Ok(newest)
        };
        let shop = test.outlast_others().await?;
        let failovers = async {
            lose_primary(&shop, PrimaryFault::PostgresKilled).await?;
            lose_primary(&shop, PrimaryFault::PodDeleted).await
        };
        test.lab.scale_operator(0).await?;
        let outcome = tokio::try_join!(backups, failovers);
        test.lab.start_operator().await?;
        let (newest, _) = outcome?;

        let drill = wait_for_status(&cluster, "/lastGoodDrill/restoreTime").await?["lastGoodDrill"].take();
        assert_eq!((drill.text("/result"), &drill["backup"]), ("Passed", &newest["id"]));
        cluster.wait_for("BackedUp", true).await?;
        let restore = json!({"cluster": "orders", "into": "audited", "target": {"backup": "audit"}});
        assert_eq!(namespace.restore("audit", restore).await?.success()?["plan"]["backup"], held["id"]);
        shop.wait_healthy().await.map(drop)
    });
}
