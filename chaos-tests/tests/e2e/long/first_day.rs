//! The demo on a Kubernetes that has no Howdah, and a newcomer's commands when something strikes.

use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_lab::machine::images::Image;
use howdah_lab::machine::{Cache, checkout};
use howdah_lab::process::Run;
use howdah_lab::topology::Family;
use howdah_lab::wait::until;
use serde_json::json;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::first_day::laptop_for;
use crate::harness::{alone, beside_others};

const DATABASES: &str = "SELECT string_agg(datname, ' ' ORDER BY datname) FROM pg_database";
const UNTOUCHED: &str = "app postgres template0 template1";
/// A dump that never ends, at a megabyte a second.
const TRICKLE: &str = "{ echo 'CREATE TABLE t (a text); COPY t FROM stdin;'; while seq 20000; do sleep 0.1; done; }";

async fn wait_for_databases(shop: &Cluster, are: impl Fn(&str) -> bool) -> Result<()> {
    until("the databases to change", PATIENCE_SECONDS, || async {
        let found = shop.app_psql(DATABASES).await?;
        ensure!(are(&found), "there are {found}");
        Ok(())
    })
    .await
}

#[test]
fn the_demo_builds_installs_fails_over_and_leaves_nothing_on_a_single_node() {
    alone(async |test| {
        let (annex, cache) = (test.lab.open_bare_annex(Family::Ipv4).await?, Cache::locate()?);
        Image::Rust.provide(&cache).await?;
        let path = format!("{}:{}", cache.tools().join("bin").display(), std::env::var("PATH")?);
        let demo = |flags| {
            let demo = Run::new(checkout().join("demo")).env("PATH", &path).env("KUBECONFIG", annex.kubeconfig());
            let images = ["--build-image", Image::Rust.name(), "--postgres-image", Image::Postgres.name()];
            demo.args(images).words(flags).deadline(Duration::from_mins(30))
        };
        let kinds = "namespaces,crd,clusterroles,clusterrolebindings,validatingadmissionpolicies,persistentvolumes";
        let inventory = || annex.kubectl().args(["get", "--output=name", kinds]).output();
        let before = inventory().await?;
        ensure!(format!("{:#}", demo("").output().await.unwrap_err()).contains("Add --yes"));
        assert_eq!(inventory().await?, before);
        for _again in 0..2 {
            let shown = demo("--yes").output().await?;
            println!("{shown}");
            ensure!(shown.matches("Writes stopped for").count() == 2 && shown.contains("commits lost: 0."));
        }
        demo("--remove --yes").done().await?;
        until("the volumes to go", PATIENCE_SECONDS, || async {
            let now = inventory().await?;
            ensure!(now == before, "{now}");
            Ok(())
        })
        .await?;
        let images =
            annex.exec(annex.site().control_plane(), "ctr --namespace k8s.io images list --quiet").output().await?;
        ensure!(!images.contains("howdah-demo"), "{images}");
        Ok(())
    });
}

#[test]
fn a_dead_node_ends_a_load_with_nothing_left_and_connect_follows_the_new_primary() {
    alone(async |test| {
        let shop = test.cluster(json!({})).await?;
        let laptop = laptop_for(&shop).await?;
        let mut connect =
            laptop.script("exec kubectl howdah connect").spawn(Stdio::null(), Stdio::piped(), Stdio::null())?;
        let mut printed = BufReader::new(connect.stdout.take().context("there is no pipe")?).lines();
        let uri = printed.next_line().await?.context("it printed no URI")?;
        let psql = |sql| laptop.script("pg/psql -At \"$URI\"").env("URI", &uri).input(sql).output();
        let old = shop.record().await?.leader()?.to_owned();
        assert_eq!(psql("SHOW cluster_name").await?, old);

        let load = laptop.script(&format!("{TRICKLE} | kubectl howdah load -f -")).output();
        let strike = async {
            wait_for_databases(&shop, |found| found.contains("howdah_load")).await?;
            until("the query", 60, || async {
                ensure!(
                    shop.app_psql("SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'").await? == "1"
                );
                Ok(())
            })
            .await?;
            test.lab.power_off(&[shop.node_of(&old).await?]).await?;
            // It is held until there is a primary again.
            psql("SHOW cluster_name").await
        };
        let (loaded, slept, new) = tokio::join!(load, psql("SELECT pg_sleep(3600)"), strike);
        assert_eq!(new?, shop.record().await?.leader()?);
        let (loaded, slept) = (format!("{:#}", loaded.unwrap_err()), format!("{:#}", slept.unwrap_err()));
        ensure!(
            loaded.ends_with("Nothing was loaded.") && slept.contains("connection to server was lost"),
            "{loaded} {slept}"
        );
        assert_eq!(shop.app_psql(DATABASES).await?, UNTOUCHED);
        Run::line("kill").arg(connect.id().context("connect has ended")?.to_string()).done().await?;
        connect.wait().await?;
        Ok(())
    });
}

#[test]
fn a_load_that_is_killed_or_too_large_leaves_the_cluster_as_it_was() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"storage": {"size": "512Mi"}})).await?;
        let laptop = laptop_for(&shop).await?;
        let load = laptop.script(&format!("exec kubectl howdah load -f - < <({TRICKLE})"));
        let mut load = load.spawn(Stdio::null(), Stdio::null(), Stdio::null())?;
        wait_for_databases(&shop, |found| found.contains("howdah_load")).await?;
        load.kill().await?;
        wait_for_databases(&shop, |found| found == UNTOUCHED).await?;

        let flood =
            "{ echo 'CREATE TABLE t (a text); COPY t FROM stdin;'; yes $(seq -s, 300); } | kubectl howdah load -f -";
        let said = format!("{:#}", laptop.run(flood).await.unwrap_err());
        ensure!(said.contains("spec.storage.size") && said.ends_with("Nothing was loaded."), "{said}");
        assert_eq!(shop.app_psql(DATABASES).await?, UNTOUCHED);
        shop.wait_healthy().await?;
        shop.database("rw").await?.query_patiently("CREATE TABLE written ()").await.map(drop)
    });
}
