//! What a person asks for through annotations on the record.

use howdah_chaos::workload::Style;

use crate::harness::alone;

/// Other tests could starve the standby for so long that the election passes it over.
#[test]
fn a_switchover_goes_to_the_standby_that_is_named() {
    alone(async |test| {
        let shop = test.shop().await?;
        let candidate = shop.record().await?.standbys()[1].instance.clone();
        let epoch = shop.resource().await?["status"]["epoch"].clone();
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let annotate = shop.namespace.kubectl().words("annotate --overwrite configmap shop-leadership");
        annotate.arg(format!("howdah.dev/switchover={candidate}@{epoch}")).done().await?;
        writer.wait_for_error().await?;
        writer.wait_for_writes().await?;
        assert_eq!(shop.wait_healthy().await?.leader()?, candidate);
        writer.stop().await?.ensure_nothing_lost().await
    });
}
