//! Containers that run out of memory. On cgroup v2 the kernel then kills every process in one, and on v1 only the largest.

use anyhow::{Context, Result, ensure};
use howdah_chaos::backups::{BackupType, Repository};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::bucket::BucketFault;
use howdah_lab::machine::Process;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, spec};

/// It takes the slow bucket some seconds.
const BALLAST: &str = "CREATE TABLE ballast AS SELECT sha512(int4send(n)) FROM generate_series(1, 600000) n";
const DIGEST: &str = "SELECT count(*), sum(hashtext(sha512::text)) FROM ballast";

/// Returns whether that has ended the container.
async fn exhaust(cluster: &Cluster, pod: &str, container: &str) -> Result<bool> {
    let (node, pid) = cluster.lab().find_process(&cluster.namespace.name, pod, container, Process::First).await?;
    let script = r#"
        v1=$(sed -n 's/^[0-9]*:memory://p' /proc/$0/cgroup) v2=$(sed -n 's/^0:://p' /proc/$0/cgroup)
        if [ -n "$v1" ]; then group=/sys/fs/cgroup/memory$v1; else group=/sys/fs/cgroup$v2; echo whole; fi
        ! sh -c 'echo $$ >$0/cgroup.procs && exec dd if=/dev/zero of=/dev/null bs=1G count=1 iflag=fullblock' "$group""#;
    let said = cluster.lab().exec(node, "sh -c").args([script, &pid.to_string()]).output().await;
    Ok(said.context("the container has taken 1 GiB")? == "whole")
}

#[test]
fn a_query_a_backup_and_a_restore_run_out_of_memory_and_nothing_is_lost() {
    alone(async |test| {
        let namespace = test.namespace().await?;
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let fields =
            json!({"instances": 2, "resources": {"limits": {"memory": "256Mi"}}, "backup": {"repository": repository}});
        let shop = namespace.apply_cluster("shop", spec(fields)).await?;
        shop.first_backup().await?;
        let before = shop.wait_changed().await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;

        let greedy = |count| {
            format!("SELECT pg_sleep(600), array_agg(repeat(n::text, 100000)) FROM generate_series(1001, {count}) n")
        };
        let refusal = format!("{:#}", shop.psql(before.leader()?, &greedy(3000)).await.unwrap_err());
        ensure!(refusal.contains("ERROR:  out of memory") && shop.record().await? == before, "{refusal}");
        let together = (0..8).map(|_| async { shop.psql(before.leader()?, &greedy(1100)).await });
        let crash = format!("{:#}", futures::future::try_join_all(together).await.unwrap_err());
        until("an election", PATIENCE_SECONDS, || async {
            ensure!(shop.record().await?.epoch > before.epoch, "{crash}");
            Ok(())
        })
        .await?;
        shop.wait_healthy().await?;
        writer.stop().await?.ensure_nothing_lost().await?;

        shop.app_psql(BALLAST).await?;
        test.lab.afflict_bucket(BucketFault::Slow).await?;
        shop.request_backup("starved", BackupType::Full).await?;
        let pod = until("the backup to run", PATIENCE_SECONDS, || async {
            let status = shop.api().get(Kind::BACKUP, "starved").await?["status"].take();
            ensure!(status["phase"] == "Running" && status["instance"].is_string(), "{status}");
            let pods =
                shop.api().list(Kind::POD, &format!("batch.kubernetes.io/job-name={}", status.text("/job"))).await?;
            pods.into_iter().find(|pod| pod["status"]["phase"] == "Running").context("no pod of it runs")
        });
        let pod = pod.await?;
        exhaust(&shop, pod.name(), pod.text("/spec/containers/0/name")).await?;
        namespace.verdict(Kind::BACKUP, "starved", 2 * PATIENCE_SECONDS).await?.success()?;

        let copy = namespace.cluster("copy");
        let restore =
            json!({"cluster": "shop", "fromBackup": "starved", "into": "copy", "overrides": {"instances": 1}});
        let strike = async {
            until("the restore to unpack", PATIENCE_SECONDS, || async {
                ensure!(
                    !copy.shell("copy-1", "ls -d /var/lib/howdah/*/base").await?.contains("pgdata/"),
                    "it has ended"
                );
                Ok(())
            })
            .await?;
            let has_ended = exhaust(&copy, "copy-1-0", "postgres").await?;
            test.lab.relieve_bucket().await.map(|()| has_ended)
        };
        let (verdict, has_ended) = tokio::try_join!(namespace.restore("starved", restore), strike)?;
        verdict.success()?;
        assert_eq!(copy.app_psql(DIGEST).await?, shop.app_psql(DIGEST).await?);
        let restarts = copy.pod("copy-1").await?["status"]["containerStatuses"][0]["restartCount"].take();
        ensure!(!has_ended || restarts != 0, "the restore's container was not killed");
        Ok(())
    });
}
