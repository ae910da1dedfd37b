//! Every major version of PostgreSQL that is claimed, through the life of a cluster.

use anyhow::{Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::workload::Style;
use howdah_lab::machine::Process;
use howdah_lab::machine::images::Image;
use serde_json::json;

use crate::harness::{Test, beside_others, spec};

const VERSION: &str = "SELECT current_setting('server_version_num')::int / 10000";
const IMAGES: [(u32, Image); 5] = [
    (14, Image::Postgres14),
    (15, Image::Postgres15),
    (16, Image::Postgres16),
    (17, Image::EarlierMajor),
    (18, Image::Postgres),
];

async fn lives(test: &Test, major: u32) -> Result<()> {
    let mut steps = IMAGES.into_iter().skip_while(|(version, _)| *version < major).take(2);
    for (_, image) in steps.clone() {
        test.lab.provide(image).await?;
    }
    let namespace = test.namespace().await?;
    let repository = Repository::plain(&namespace)?.install(&namespace).await?;
    let image = steps.next().map(|(_, image)| image.name());
    let fields = json!({"image": image, "postgres": {"version": major}, "backup": {"repository": repository}});
    let shop = namespace.apply_cluster("shop", spec(fields)).await?;
    shop.first_backup().await?;
    let before = shop.wait_changed().await?;
    assert_eq!(shop.ask_all(VERSION).await?, vec![major.to_string(); 3]);

    let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
    shop.kill(before.leader()?, "postgres", Process::Child).await?;
    let ledger = writer.stop().await?;
    ensure!(shop.wait_healthy().await?.epoch > before.epoch, "there was no election");
    ledger.ensure_nothing_lost().await?;

    namespace
        .restore("latest", json!({"cluster": "shop", "into": "copy", "overrides": {"instances": 1}}))
        .await?
        .success()?;
    let rows = shop.app_psql(&ledger.query()).await?;
    assert_eq!(namespace.cluster("copy").app_psql(&ledger.query()).await?, rows);

    let Some((next, image)) = steps.next() else { return Ok(()) };
    shop.edit(json!({"image": image.name(), "postgres": {"version": next}})).await?;
    shop.wait_for_upgrade().await?;
    shop.wait_changed().await?;
    assert_eq!(shop.ask_all(VERSION).await?, vec![next.to_string(); 3]);
    assert_eq!(shop.app_psql(&ledger.query()).await?, rows);
    shop.ensure_instances_agree(&ledger.query()).await
}

macro_rules! versions {
    ($($name:ident: $major:literal),*) => {$(
        #[test]
        fn $name() {
            beside_others(async |test| lives(test, $major).await);
        }
    )*};
}

versions!(postgres_14: 14, postgres_15: 15, postgres_16: 16, postgres_17: 17, postgres_18: 18);
