//! Logical replication slots. The agent's own tests follow a consumer through failovers.

use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_lab::api::Object;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::beside_others;

#[test]
fn only_the_slot_that_a_failover_would_lose_is_reported() {
    beside_others(async |test| {
        let cluster =
            test.cluster(json!({"instances": 2, "postgres": {"parameters": {"wal_level": "logical"}}})).await?;
        let record = cluster.record().await?;
        let create = "SELECT pg_create_logical_replication_slot('kept', 'pgoutput', failover => true);
                      SELECT pg_create_logical_replication_slot('plain', 'pgoutput')";
        cluster.psql(record.leader()?, create).await?;
        until("the standby's copy to count", PATIENCE_SECONDS, || async {
            let consume =
                "SELECT pg_log_standby_snapshot(); SELECT pg_replication_slot_advance('kept', pg_current_wal_lsn())";
            cluster.psql(record.leader()?, consume).await?;
            let resource = cluster.resource().await?;
            let message = resource.condition("SlotsAtRisk").map_or("", |it| it.text("/message"));
            anyhow::ensure!(message.contains("The slot plain") && !message.contains("The slot kept"), "{message:?}");
            Ok(())
        })
        .await
    });
}
