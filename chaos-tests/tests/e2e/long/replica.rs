//! `replicaOf` between two API servers, as the manual has it.

use std::time::Instant;

use anyhow::Result;
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::Style;
use howdah_lab::api::Kind;
use howdah_lab::topology::Family;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{alone, spec};

fn fields(namespace: &Namespace, replica_of: Value) -> Value {
    spec(json!({
        "services": {"rw": {"type": "NodePort"}},
        "tls": {"extraHosts": [namespace.lab.site().nodes()[0].address()]},
        "instances": 2,
        "roles": [
            {"name": "app", "passwordSecret": "password"},
            {"name": "replicator", "replication": true, "memberOf": ["howdah_replication"], "passwordSecret": "password"},
        ],
        "postgres": {"hba": ["hostssl replication replicator all scram-sha-256"], "parameters": {"wal_keep_size": "128MB"}},
        "replicaOf": replica_of,
    }))
}

/// Gives the other side a Secret of the cluster's name, which leads to it through a node's port.
async fn introduce(cluster: &Cluster, to: &Namespace) -> Result<()> {
    let service = cluster.api().get(Kind::SERVICE, &cluster.named("rw")).await?;
    let outside = format!("{}:{}", cluster.lab().site().nodes()[0].address(), service["spec"]["ports"][0]["nodePort"]);
    let secret = cluster.secret_of("replicator").await?;
    let uri = secret["uri"].replace(&format!("{}.{}:5432", cluster.named("rw"), cluster.namespace.name), &outside);
    to.create_secret(&cluster.name, &json!({"uri": uri, "ca.crt": secret["ca.crt"]})).await
}

#[test]
fn clusters_under_two_api_servers_follow_each_other_and_swap_roles_with_no_loss_and_no_copy() {
    alone(async |test| {
        let (here, there) = (test.namespace().await?, test.annex(Family::Ipv4).await?);
        let repository = Repository::plain(&here)?;
        for namespace in [&here, &there] {
            namespace.create_secret("password", &json!({"password": "shared by both"})).await?;
            repository.install(namespace).await?;
        }
        let mut first = fields(&here, Value::Null);
        first["backup"] = json!({"repository": repository.block});
        let east = here.apply_cluster("east", first).await?;
        east.wait_changed().await?;
        let writer = east.database("rw").await?.start_writing(Style::Reconnecting).await?;
        east.first_backup().await?;

        // This one knows only the archive.
        let cold = spec(json!({"instances": 1, "replicaOf": {"repository": repository.block}}));
        let cold = there.apply_cluster("cold", cold).await?;
        cold.wait_for("Ready", true).await?;
        east.app_psql("CREATE TABLE archived AS SELECT 1; SELECT pg_switch_wal()").await?;
        until("a table to come through the archive", PATIENCE_SECONDS, || cold.app_psql("TABLE archived")).await?;
        cold.edit(json!({"replicaOf": {"promote": true}})).await?;
        cold.database("rw").await?.query_patiently("CREATE TABLE own AS SELECT 1").await?;
        cold.discard().await?;

        introduce(&east, &there).await?;
        let both = json!({"connectionSecret": "east", "repository": repository.block});
        let west = there.apply_cluster("west", fields(&there, both)).await?;
        west.wait_for("Replica", true).await?;
        west.wait_for("Healthy", true).await?;
        introduce(&west, &here).await?;

        // A rollout moves the leader, and promotes nobody.
        west.edit(json!({"postgres": {"parameters": {"shared_buffers": "64MB"}}})).await?;
        west.wait_changed().await?;
        assert_eq!(west.ask_all("SELECT pg_is_in_recovery(), current_setting('shared_buffers')").await?, ["t|64MB"; 2]);
        west.edit(json!({"replicaOf": null})).await?;
        west.wait_for_words("Stalled", "only promote: true promotes").await?;
        west.edit(json!({"replicaOf": {"connectionSecret": "east"}})).await?;
        west.wait_for("Stalled", false).await?;

        // A copy would come with new files, and a rewind leaves this one alone.
        let inodes = async || {
            let stat = "stat --format '%i %w' $PGDATA/global/1262";
            tokio::try_join!(east.shell("east-1", stat), east.shell("east-2", stat))
        };
        let (before, began) = (inodes().await?, Instant::now());
        east.edit(json!({"replicaOf": {"connectionSecret": "west"}})).await?;
        east.wait_for("Replica", true).await?;
        west.edit(json!({"replicaOf": {"promote": true}})).await?;
        west.wait_for("Replica", false).await?;
        let database = west.database("rw").await?;
        database.query_patiently("CREATE TABLE after_the_swap AS SELECT 1").await?;
        println!("the swap took {:.1?}", began.elapsed());

        let ledger = writer.end().await?;
        let stored = database.query(&ledger.query()).await?.lines().map(str::parse).collect::<Result<_, _>>()?;
        assert_eq!(ledger.history.missing_from(&stored), [0; 0]);
        east.database("rw").await?.query_patiently("TABLE after_the_swap").await?;
        west.edit(json!({"replicaOf": null})).await?;
        tokio::try_join!(east.wait_changed(), west.wait_changed())?;
        assert_eq!(inodes().await?, before);
        Ok(())
    });
}
