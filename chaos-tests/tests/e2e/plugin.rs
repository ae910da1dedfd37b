//! `kubectl howdah`, typed into a shell.

use anyhow::{Context, ensure};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::laptop::Laptop;
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::beside_others;

#[test]
fn a_developer_creates_inspects_and_switches_over_a_cluster() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let (laptop, shop) = (Laptop::new(&namespace).await?, namespace.cluster("shop"));
        laptop.refuses("create shop --size 1GB", "--size must be").await?;
        laptop.says("create shop --instances 2 --size 1Gi --memory 512Mi", "the Secret shop-app").await?;
        let edit = json!({
            "metadata": {"annotations": {"example.com/token": "hush-annotation"}},
            "spec": {"postgres": {"parameters": {"work_mem": "9MB", "app.jwt": "hush-parameter"}}},
        });
        namespace.api.patch(Kind::CLUSTER, "shop", edit).await?;
        assert_eq!(laptop.howdah("psql -U app -Atc 'SELECT user, current_database()'").await?, "app|app");
        let endless = "{ echo 'SELECT nothing;'; yes 'SELECT 1;'; } | kubectl howdah psql -f - 2>&1; echo status $?";
        let said = laptop.run(&format!("set +o pipefail; {endless}")).await?;
        assert!(said.contains("column \"nothing\" does not exist") && said.ends_with("status 3"), "{said}");
        laptop.refuses("psql shop -c \"ALTER ROLE nobody PASSWORD 'hush-statement'\"", "does not exist").await?;
        laptop.says("logs shop -c postgres", "role \"nobody\" does not exist").await?;

        let before = shop.record().await?;
        let candidate = &before.standbys()[0].instance;
        let status = laptop.json("status shop").await?;
        let standby =
            status.items("/instances").iter().find(|it| it["name"] == **candidate).context("it has no standby")?;
        assert!(standby["lag"]["bytes"].is_u64() && standby["disk"]["usedBytes"].as_u64() > Some(0), "{status:#}");
        until("the settings to show where they came from", PATIENCE_SECONDS, || async {
            let settings = laptop.howdah("status --settings | tr -s ' '").await?;
            let lines = [
                "shared_buffers 128MB tuned from memory",
                "work_mem 9MB spec.postgres.parameters",
                "ssl on set by Howdah",
            ];
            ensure!(lines.iter().all(|line| settings.lines().any(|it| it == *line)), "{settings}");
            Ok(())
        })
        .await?;
        assert!(laptop.run("kubectl __complete howdah fence shop ''").await?.contains(candidate));
        assert_eq!(laptop.finds("Backups").await?[0]["severity"], "Critical");
        let bundle = laptop.clean_report(&shop).await?;
        assert!(["work_mem: 9MB", "ready to accept connections", "42704"].iter().all(|it| bundle.contains(it)));

        laptop.refuses(&format!("rebuild {candidate}"), "Add --yes").await?;
        let advice = format!("kubectl howdah -n {} switchover shop", namespace.name);
        laptop.refuses(&format!("promote shop --accept-data-loss --yes -n {}", namespace.name), &advice).await?;
        laptop.says("switchover shop", &format!("{candidate} is the primary.")).await?;
        assert_eq!(shop.record().await?.leader()?, candidate);
        assert_eq!(shop.resource().await?["metadata"]["generation"], 2);
        Ok(())
    });
}
