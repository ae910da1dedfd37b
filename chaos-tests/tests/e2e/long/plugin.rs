//! The plugin's verbs that stop, rebuild or restore instances, and the doctor's findings about Kubernetes.

use anyhow::{Context, Result, ensure};
use howdah_chaos::backups::{Repository, new_key};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::laptop::Laptop;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, beside_others};

#[test]
fn restart_fence_and_rebuild_lose_no_commit_and_leave_the_spec_alone() {
    beside_others(async |test| {
        let shop = test.cluster(json!({})).await?;
        let laptop = Laptop::new(&shop.namespace).await?;
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let pods = shop.objects(Kind::POD).await?;
        laptop.howdah("restart shop --yes").await?;
        for old in &pods {
            let new = shop.api().get(Kind::POD, old.name()).await?;
            assert!(new.uid() != old.uid() && new.is("Ready"), "{}", old.name());
        }

        let fenced = shop.wait_healthy().await?.leader()?.to_owned();
        let claim = shop.api().get(Kind::CLAIM, &fenced).await?;
        // `script` gives the plugin a terminal to ask on.
        let answer = |word: &str| format!("echo {word} | script -qec 'kubectl howdah fence {fenced}' /dev/null");
        assert!(laptop.run(&answer("n")).await.unwrap_err().to_string().contains("not confirmed"));
        assert_eq!(shop.record().await?.leader()?, fenced);
        laptop.run(&answer("y")).await?;
        assert!(shop.pod(&fenced).await.is_err());
        writer.wait_for_writes().await?;
        laptop.says("status", "Fenced").await?;
        laptop.refuses(&format!("restart {fenced} --yes"), "unfence").await?;
        laptop.howdah("unfence").await?;
        assert!(shop.pod(&fenced).await?.is("Ready"));
        assert_eq!(shop.api().get(Kind::CLAIM, &fenced).await?.uid(), claim.uid());

        laptop.refuses(&format!("rebuild {} --yes", shop.record().await?.leader()?), "is the primary").await?;
        laptop.says(&format!("rebuild shop {fenced} --yes"), "is rebuilt").await?;
        assert_ne!(shop.api().get(Kind::CLAIM, &fenced).await?.uid(), claim.uid());
        assert_eq!(shop.record().await?.voters.len(), 3);
        assert_eq!(shop.resource().await?["metadata"]["generation"], 1);

        laptop.howdah(&format!("fence {fenced} --yes")).await?;
        shop.edit(json!({"instances": 2})).await?;
        shop.wait_for_words("Reconciling", &format!("{fenced} is kept until it is unfenced")).await?;
        laptop.refuses("unfence", "may be removed").await?;
        assert!(shop.api().get(Kind::CLAIM, &fenced).await?["metadata"]["deletionTimestamp"].is_null());
        laptop.says("unfence --yes", "is removed, and its volume deleted").await?;
        assert_eq!(shop.wait_healthy().await?.voters.len(), 2);
        writer.stop().await?.ensure_nothing_lost().await
    });
}

#[test]
fn promote_gets_past_a_refused_failover_between_instances_that_share_a_node() {
    beside_others(async |test| {
        let one_node = json!({"spec": {"nodeSelector": {"kubernetes.io/hostname": "lab-1"}}});
        let shop = test.cluster(json!({"instances": 2, "podTemplate": one_node})).await?;
        let laptop = Laptop::new(&shop.namespace).await?;
        assert!(laptop.finds("SharedNode").await?[0].text("/problem").contains("lab-1 runs shop-1, shop-2"));

        let before = shop.record().await?;
        let (primary, standby) = (before.leader()?, &before.standbys()[0].instance);
        laptop.howdah(&format!("fence {standby} --yes")).await?;
        laptop.howdah("psql -c 'CREATE TABLE doomed ()'").await?;
        laptop.howdah(&format!("fence {primary} --yes")).await?;
        laptop.howdah(&format!("unfence {standby} --wait=false")).await?;
        until("the failover to be refused", PATIENCE_SECONDS, || laptop.says("status", "NoReadQuorum")).await?;
        until("a survivor", PATIENCE_SECONDS, || laptop.refuses("promote --yes", "needs --accept-data-loss")).await?;
        laptop.says("promote --accept-data-loss --yes", &format!("{standby} is the primary. An instance")).await?;
        assert_eq!(laptop.howdah("psql -c \"SELECT to_regclass('doomed') IS NULL\" -- -At").await?, "t");
        laptop.howdah("unfence").await?;
        assert_eq!(shop.wait_healthy().await?.leader()?, standby);
        Ok(())
    });
}

#[test]
fn a_dropped_table_comes_back_in_a_copy_and_in_place() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let (laptop, shop) = (Laptop::new(&namespace).await?, namespace.cluster("shop"));
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let (url, endpoint) = (repository.text("/url"), repository.text("/endpoint"));
        let backups = format!("--backup-url {url} --backup-endpoint {endpoint} --backup-secret bucket");
        laptop.howdah(&format!("create shop --instances 1 --size 1Gi {backups}")).await?;
        laptop.says("backup --name first", "The backup first stored").await?;
        until("a window", PATIENCE_SECONDS, || laptop.says("backups", " UTC to now")).await?;
        laptop
            .run("echo \"CREATE TABLE words AS SELECT 'kept';\" >seed.sql; kubectl howdah psql -U app -f seed.sql")
            .await?;
        let instant = jiff::Timestamp::now();
        assert_eq!(laptop.json("backup --type incremental").await?["status"]["type"], "Incremental");
        laptop.howdah("psql -c 'DROP TABLE words'").await?;

        laptop.refuses("restore --to '3 days ago'", "the restore failed").await?;
        // The incremental backup took some seconds, which leaves room for the plugin's own start.
        let ago = jiff::Timestamp::now().duration_since(instant).as_millis();
        laptop.says(&format!("restore --to '{ago} milliseconds ago'"), "shop-restored is ready").await?;
        assert_eq!(laptop.howdah("psql shop-restored -c 'TABLE words' -- -At").await?, "kept");
        laptop.refuses("psql", "name a cluster: shop, shop-restored").await?;

        laptop.refuses(&format!("restore shop --to {instant} --in-place"), "Add --yes").await?;
        laptop.howdah(&format!("restore shop --to {instant} --in-place --yes")).await?;
        assert_eq!(shop.app_psql("TABLE words").await?, "kept");
        laptop.run("kubectl delete pgbackup first").await?;
        until("the earlier window", PATIENCE_SECONDS, || laptop.says("backups shop", ", of the incarnation ")).await?;
        laptop.says("backups shop | grep ^first", "Only in the repository").await
    });
}

#[test]
fn the_doctor_sees_what_a_deleted_namespace_would_take_and_a_cluster_sleeps_and_wakes() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let laptop = Laptop::new(&namespace).await?;
        let repository = Repository::plain(&namespace)?.encrypted(&new_key().await?).install(&namespace).await?;
        let variable = json!({"name": "postgres", "env": [{"name": "TOKEN", "value": "hush-variable"}]});
        let spec = json!({
            "instances": 1, "storage": {"size": "1Gi"}, "backup": {"repository": repository},
            "podTemplate": {"spec": {"containers": [variable]}},
        });
        let shop = namespace.apply_cluster("shop", spec).await?;
        shop.wait_for("BackedUp", true).await?;
        assert!(laptop.finds("Backups").await?.is_empty());
        for check in ["BackupKey", "Volumes"] {
            let finding = laptop.finds(check).await?.pop().with_context(|| format!("no finding of {check}"))?;
            let (_, command) = finding.text("/remedy").split_once(": ").context("it has no command")?;
            laptop.run(command).await?;
            let left = laptop.finds(check).await;
            // Or the volume would outlast the test.
            laptop.run(&command.replace("Retain", "Delete")).await?;
            ensure!(left?.is_empty(), "{command} did not help");
        }
        assert!(laptop.clean_report(&shop).await?.contains("name: TOKEN"));

        let script = "kubectl howdah logs --follow >log & logs=$!
            kubectl howdah status --watch >pictures & trap \"kill $logs $!\" EXIT
            shows() { until grep -q \"$1\" $2; do sleep 0.2; done; }
            shows 'is healthy' pictures && kubectl howdah hibernate --yes && shows hibernates pictures &&
            ! kubectl get pod shop-1-0 && kubectl howdah wake &&
            kubectl howdah psql -c \"DO 'BEGIN RAISE LOG ''good morning''; END'\" && shows 'good morning' log";
        laptop.run(&format!("{{ {script}; }} 2>&1 </dev/null")).await?;
        assert_eq!(laptop.run("sort log | uniq --repeated | grep -c postgres || true").await?, "0");

        let keys = json!({"AWS_ACCESS_KEY_ID": "wrong", "AWS_SECRET_ACCESS_KEY": "wrong"});
        namespace.create_secret("wrong", &keys).await?;
        shop.edit(json!({"backup": {"repository": {"credentialsSecret": "wrong"}}})).await?;
        until("the doctor to see that archiving fails", PATIENCE_SECONDS, || async {
            laptop.howdah("psql -c 'SELECT pg_current_xact_id()' -c 'SELECT pg_switch_wal()'").await?;
            let findings = laptop.finds("Backups").await?;
            ensure!(findings.iter().any(|it| it.text("/problem").starts_with("WAL does not reach")), "{findings:?}");
            Ok(())
        })
        .await?;
        Ok(())
    });
}

#[test]
fn without_the_operator_a_switchover_and_a_restart_work_and_status_outlasts_a_dead_node() {
    alone(async |test| {
        let shop = test.cluster(json!({"postgres": {"parameters": {"wal_level": "logical"}}})).await?;
        let laptop = Laptop::new(&shop.namespace).await?;
        let before = shop.record().await?;
        let candidate = &before.standbys()[1].instance;
        test.lab.scale_operator(0).await?;
        let unaided = async {
            shop.psql(before.leader()?, "SELECT pg_create_logical_replication_slot('feed', 'pgoutput')").await?;
            laptop.refuses(&format!("switchover {candidate}"), "would be lost: feed.").await?;
            shop.psql(before.leader()?, "SELECT pg_drop_replication_slot('feed')").await?;
            laptop.says(&format!("switchover {candidate}"), &format!("{candidate} is the primary.")).await?;
            laptop.says("status", "does not run, so states may be out of date").await?;
            shop.wait_replicating().await?;
            laptop.says(&format!("restart {} --yes", before.leader()?), "Restarted").await
        };
        unaided.await.and(test.lab.start_operator().await)?;

        let lost = &before.standbys()[0].instance;
        test.lab.power_off(&[shop.node_of(lost).await?]).await?;
        let status = laptop.json("status shop").await?;
        assert_eq!(status["primary"], **candidate);
        let notes = status["notes"].to_string();
        assert!(notes.contains(&format!("The disk of {lost} is unknown")), "{notes}");
        Ok(())
    });
}

/// The commands of the manual's section with this heading.
fn manuals_commands(heading: &str) -> Result<String> {
    let page = std::fs::read_to_string(howdah_lab::machine::checkout().join("docs/tasks/restoring.md"))?;
    let block = page.split_once(heading).and_then(|(_, rest)| rest.split_once("```sh\n")?.1.split_once("```"));
    Ok(block.with_context(|| format!("the manual has no commands under {heading}"))?.0.to_owned())
}

#[test]
fn deleted_rows_come_back_as_the_manual_says_and_so_does_a_deleted_cluster() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let laptop = Laptop::new(&namespace).await?;
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let spec = json!({"instances": 1, "storage": {"size": "1Gi"}, "backup": {"repository": repository}});
        let shop = namespace.apply_cluster("shop", spec.clone()).await?;
        shop.wait_for("BackedUp", true).await?;
        let table = "CREATE TABLE orders (id int GENERATED ALWAYS AS IDENTITY PRIMARY KEY, note text);
                     INSERT INTO orders (note) VALUES ('a'), (E'b\\n'), ('c')";
        shop.app_psql(table).await?;
        let before = jiff::Timestamp::now().to_string();
        shop.app_psql(
            "DELETE FROM orders WHERE id < 3; UPDATE orders SET note = 'C'; INSERT INTO orders (note) VALUES ('d')",
        )
        .await?;
        let commands = manuals_commands("## Get deleted rows back")?.replace("10 minutes ago", &before);
        laptop.run(&format!("set -e; {commands}")).await?;
        let rows = "INSERT INTO orders (note) VALUES ('e'); SELECT string_agg(id || note, ' ' ORDER BY id) FROM orders";
        assert_eq!(shop.app_psql(rows).await?, "1a 2b\n 3C 4d 5e");

        laptop.run("kubectl delete pgc shop --cascade=foreground && kubectl delete pgbackup --all").await?;
        for line in ["status", "status shop", "psql shop-1"] {
            laptop.refuses(line, "shop has been deleted, and its data is kept in the claims shop-1.").await?;
        }
        namespace.apply_cluster("shop", spec).await?.wait_healthy().await?;
        assert_eq!(laptop.howdah("psql -Atc 'SELECT count(*) FROM orders'").await?, "5");
        until("the old backup", PATIENCE_SECONDS, || laptop.says("backups", "Only in the repository")).await?;

        // As Argo CD applies a manifest that has the field.
        let manifest = json!({
            "apiVersion": "howdah.dev/v1", "kind": "PostgresCluster", "metadata": {"name": "shop"}, "spec": {"hibernate": false},
        });
        laptop
            .run(&format!("echo '{manifest}' | kubectl apply --server-side --field-manager argocd-controller -f -"))
            .await?;
        laptop.refuses("hibernate --yes", "Argo CD would undo this").await
    });
}
