//! Images that the nodes must pull, from a registry that wants a login, stalls and goes away.

use anyhow::ensure;
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::machine::registry::USER;
use howdah_lab::topology::registry;
use howdah_lab::wait::until;
use serde_json::json;

use crate::changes::STARTED;
use crate::harness::{alone, spec};

const PASSWORD: &str = "of-the-registry";

#[test]
fn a_private_image_is_pulled_and_a_registry_that_stalls_or_is_gone_stops_no_database() {
    alone(async |test| {
        let (store, namespace) = (test.lab.open_registry(Some(PASSWORD)).await?, test.namespace().await?);
        // The nodes remember every name.
        let name = |tag| format!("{}/postgres:{tag}", namespace.name);
        let first = store.publish(Image::Postgres.name(), &name("first")).await?;
        let second = store.publish(Image::Postgres.name(), &name("second")).await?;
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let shop = namespace
            .apply_cluster("shop", spec(json!({"image": first, "backup": {"repository": repository}})))
            .await?;
        shop.wait_for_words("Stalled", &format!("cannot pull the image {first}")).await?;

        let login = format!("--docker-server {} --docker-username {USER} --docker-password {PASSWORD}", registry::NAME);
        namespace.kubectl().words("create secret docker-registry login").words(&login).done().await?;
        shop.edit(json!({"podTemplate": {"spec": {"imagePullSecrets": [{"name": "login"}]}}})).await?;
        shop.wait_changed().await?;
        shop.first_backup().await?;
        shop.drill(PATIENCE_SECONDS).await?.success()?;

        let (writer, started) =
            (shop.database("rw").await?.start_writing(Style::Reconnecting).await?, shop.ask_all(STARTED).await?);
        store.stall().await?;
        shop.edit(json!({"image": second})).await?;
        until("a node to pull", PATIENCE_SECONDS, || async {
            let events = shop.api().list(Kind::EVENT, "").await?;
            ensure!(events.iter().any(|it| it["reason"] == "Pulling" && it.text("/message").contains(&second)));
            Ok(())
        })
        .await?;
        writer.wait_for_writes().await?;
        assert_eq!(shop.ask_all(STARTED).await?, started);
        store.resume().await?;
        let primary = shop.wait_changed().await?.leader()?.to_owned();
        assert_eq!(shop.pod(&primary).await?["spec"]["containers"][0]["image"], second);

        store.stop().await?;
        shop.replace_pod(&primary).await?;
        ensure!(shop.wait_healthy().await?.leader()? != primary, "{primary} still leads");
        writer.stop().await?.ensure_nothing_lost().await
    });
}
