//! Backups that fix themselves, and say what is so meanwhile.

use anyhow::{Context, Result, ensure};
use howdah_chaos::backups::{BackupType, Repository};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_lab::api::{Kind, Object};
use howdah_lab::bucket::BucketFault;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{Test, ahead_of_others, alone, spec};

async fn backed_up(test: &Test, mut fields: Value) -> Result<Cluster> {
    let namespace = test.namespace().await?;
    fields["instances"] = 1.into();
    fields["backup"] = json!({"repository": Repository::plain(&namespace)?.install(&namespace).await?});
    let shop = namespace.apply_cluster("shop", spec(fields)).await?;
    shop.first_backup().await?;
    Ok(shop)
}

#[test]
fn a_damaged_backup_is_gone_round_and_replaced_and_a_drill_leaves_no_volume() {
    ahead_of_others(async |test| {
        let parameters = json!({"shared_preload_libraries": "auto_explain"});
        let shop = backed_up(test, json!({"postgres": {"parameters": parameters}})).await?;
        shop.app_psql("CREATE TABLE words AS SELECT 'kept' AS word").await?;
        let damaged = shop.back_up("damaged", BackupType::Full, PATIENCE_SECONDS).await?;
        test.lab.damage_object(shop.parts_of(&damaged).await?.first().context("it has no part")?).await?;

        let restored = shop.namespace.restore("undo", json!({"cluster": "shop", "into": "copy"})).await?.success()?;
        assert_eq!(restored["plan"]["backup"], damaged["id"]);
        assert_eq!(shop.namespace.cluster("copy").app_psql("SELECT word FROM words").await?, "kept");

        shop.drill(PATIENCE_SECONDS).await?.failure(&["is damaged"])?;
        shop.wait_for_event("DrillRepeated").await?;
        let drill = until("a drill to pass", PATIENCE_SECONDS, || async {
            let drill = shop.resource().await?["status"]["backup"]["lastDrill"].take();
            ensure!(drill["result"] == "Passed", "the last is {drill}");
            Ok(drill)
        })
        .await?;
        shop.wait_for("BackedUp", true).await?;
        let note = format!("{}.damaged", shop.folder_of(&damaged));
        assert!(shop.namespace.stored().await?.iter().any(|object| object.key == note));

        // The lab's provisioner knows no Retain. Such a volume is also found when it is too late to see its claim.
        let claims = shop.api().list(Kind::CLAIM, "").await?;
        let claim = claims.iter().find(|it| it.name().starts_with(drill.text("/job"))).context("it has no claim")?;
        let (volumes, volume) = (shop.api().everywhere(), claim.text("/spec/volumeName"));
        volumes.patch(Kind::VOLUME, volume, json!({"spec": {"persistentVolumeReclaimPolicy": "Retain"}})).await?;
        shop.namespace.kubectl().words("delete job").arg(drill.text("/job")).done().await?;
        until("the volume to go", PATIENCE_SECONDS, || volumes.ensure_absent(Kind::VOLUME, volume)).await
    });
}

#[test]
fn a_bucket_that_is_too_slow_is_named_with_the_window_that_is_left() {
    alone(async |test| {
        let shop = backed_up(test, json!({})).await?;
        let noise = "CREATE TABLE noise AS SELECT sha512(n::text::bytea) b FROM generate_series(1, 250000) n";
        shop.app_psql(noise).await?;
        shop.app_psql("CREATE TABLE one AS SELECT string_agg(b, '') b FROM noise").await?;
        shop.wait_for("BackedUp", true).await?;
        test.lab.afflict_bucket(BucketFault::Slow).await?;

        // Each round writes 64 MB that do not compress, and has PostgreSQL remove what its slot may not keep.
        let round = "SELECT pg_logical_emit_message(false, 'noise', b) FROM one, generate_series(1, 4); CHECKPOINT";
        let resource = until("a gap in the archive", PATIENCE_SECONDS, || async {
            shop.app_psql(round).await?;
            let resource = shop.resource().await?;
            let archiving = resource.condition("Archiving").context("there is no such condition")?.text("/message");
            assert!(resource.is("Archiving") || archiving.contains("too slow"), "{archiving}");
            ensure!(!resource.is("BackedUp") && !resource.is("Archiving"), "{}", resource["status"]["conditions"]);
            Ok(resource)
        })
        .await?;
        let (from, to) =
            (resource.text("/status/backup/restorableFrom"), resource.text("/status/backup/restorableUntil"));
        assert!(!from.is_empty() && from <= to, "{}", resource["status"]);

        test.lab.relieve_bucket().await?;
        let restore = json!({"cluster": "shop", "into": "copy", "target": {"time": to}});
        shop.namespace.restore("last", restore).await?.success()?;
        shop.wait_for("BackedUp", true).await.map(drop)
    });
}
