//! Deleting the install manifest, and what the databases do without an operator.

use std::collections::BTreeSet;

use anyhow::{Context, ensure};
use howdah_chaos::cluster::{PATIENCE_SECONDS, pod_of};
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::{OPERATOR_LABELS, checkout};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::alone;

const POLICY: &str = "validatingadmissionpolicy/howdah-protected validatingadmissionpolicybinding/howdah-protected";

#[test]
fn deleting_the_manifest_deletes_no_database_and_readers_go_on_reaching_the_standbys() {
    alone(async |test| {
        let (lab, shop) = (&test.lab, test.cluster(json!({})).await?);
        let (image, old) = (lab.installed_image().await?, shop.record().await?.leader()?.to_owned());
        let writer = shop.database("rw").await?.start_writing(Style::Reconnecting).await?;
        let deserted = async {
            // Whoever is refused tries again.
            for _ in 0..2 {
                let delete =
                    lab.kubectl().words("delete --ignore-not-found -f").arg(checkout().join("deploy/howdah.yaml"));
                let refusal = format!("{:#}", delete.done().await.err().context("everything was deleted")?);
                ensure!(refusal.contains("PostgreSQL clusters would be deleted"), "{refusal}");
                until("the operator to go", PATIENCE_SECONDS, || async {
                    ensure!(lab.api.list(Kind::POD, OPERATOR_LABELS).await?.is_empty());
                    Ok(())
                })
                .await?;
            }
            ensure!(shop.resource().await?.text("/metadata/deletionTimestamp").is_empty());

            shop.replace_pod(&old).await?;
            until("shop-ro to lead to the standbys", PATIENCE_SECONDS, || async {
                let record = shop.record().await?;
                let standbys: BTreeSet<_> = record.standbys().iter().map(|it| pod_of(&it.instance)).collect();
                let slices = shop.api().list(Kind::ENDPOINT_SLICE, "kubernetes.io/service-name=shop-ro").await?;
                let endpoints = slices.iter().flat_map(|slice| slice.items("/endpoints"));
                let pods: BTreeSet<_> = endpoints.map(|it| it.text("/targetRef/name").to_owned()).collect();
                ensure!(pods == standbys && pods.contains(&pod_of(&old)), "it leads to {pods:?}");
                Ok(())
            })
            .await?;
            writer.wait_for_writes().await
        };
        let outcome = deserted.await;
        let release = lab.kubectl().words(&format!("patch {POLICY} --type merge -p"));
        let released = release.arg(json!({"metadata": {"finalizers": null}}).to_string()).done().await;
        lab.install(&image).await.and(outcome).and(released)?;
        shop.wait_healthy().await?;
        writer.stop().await?.ensure_nothing_lost().await
    });
}
