//! Certificates that last for minutes, and the user's own.

use anyhow::{Result, ensure};
use howdah_chaos::cluster::{Cluster, PATIENCE_SECONDS};
use howdah_chaos::workload::Style;
use howdah_lab::api::Kind;
use howdah_lab::wait::until;
use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use serde_json::json;

use crate::harness::ahead_of_others;

const LIFETIME_SECONDS: u64 = 8 * 60;

/// With what the application's Secret says now.
async fn connect(shop: &Cluster) -> Result<()> {
    for service in ["rw", "ro", "pooler"] {
        shop.database(service).await?.query("SELECT").await?;
    }
    Ok(())
}

#[test]
fn the_certificates_and_then_their_ca_are_renewed_and_no_connection_is_dropped_or_refused() {
    ahead_of_others(async |test| {
        let tls = json!({"lifetime": "8m", "caLifetime": "16m"});
        let shop = test.cluster(json!({"instances": 2, "tls": tls, "pooler": {"instances": 1}})).await?;
        until("the Services", PATIENCE_SECONDS, || connect(&shop)).await?;
        let mut writers = Vec::new();
        for service in ["rw", "pooler"] {
            writers.push(shop.database(service).await?.start_writing(Style::OneSession).await?);
        }
        let first = shop.database("rw").await?;
        test.stand_up();
        until("the first CA to be dropped", 2 * LIFETIME_SECONDS, || async {
            let connected = connect(&shop).await;
            ensure!(connected.is_err() || !shop.secret().await?["ca.crt"].contains(&first.login.authority));
            Ok(connected)
        })
        .await??;
        assert!(first.query("SELECT").await.is_err());
        shop.edit(json!({"instances": 3})).await?;
        shop.wait_changed().await?;
        for writer in writers {
            assert_eq!(writer.stop().await?.history.errors().next(), None);
        }
        shop.switch_over("shop-3").await?;
        shop.wait_healthy().await?;
        until("the Services", PATIENCE_SECONDS, || connect(&shop)).await
    });
}

#[test]
fn certificates_that_have_expired_are_replaced_with_no_restart() {
    ahead_of_others(async |test| {
        let shop = test.cluster(json!({"instances": 2, "tls": {"lifetime": "8m"}})).await?;
        let (database, started) = (shop.database("rw").await?, shop.ask_all(crate::changes::STARTED).await?);
        // The operator writes nothing for a cluster while a stranger has one of its names.
        let disown = json!({"metadata": {"labels": null, "annotations": null, "ownerReferences": null}});
        shop.api().patch(Kind::SERVICE, "shop-r", disown).await?;
        shop.wait_for_words("Stalled", "shop-r").await?;
        test.stand_up();
        until("the certificate to expire", LIFETIME_SECONDS + PATIENCE_SECONDS, || async {
            let refusal = database.query("SELECT").await.err().map(|error| error.to_string());
            ensure!(refusal.as_ref().is_some_and(|refusal| refusal.contains("expired")), "{refusal:?}");
            Ok(())
        })
        .await?;
        shop.api().delete(Kind::SERVICE, "shop-r").await?;
        database.query_patiently("SELECT").await?;
        shop.wait_healthy().await?;
        assert_eq!(shop.ask_all(crate::changes::STARTED).await?, started);
        shop.switch_over("shop-2").await?;
        shop.wait_healthy().await.map(drop)
    });
}

#[test]
fn the_users_certificate_may_come_late_and_be_renewed() {
    ahead_of_others(async |test| {
        let mut params = CertificateParams::new([])?;
        params.distinguished_name.push(DnType::CommonName, "Own CA");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate()?)?;
        let namespace = test.namespace().await?;
        let issue = |services: &[&str]| {
            let names: Vec<_> = services.iter().map(|it| format!("shop-{it}.{}.svc", namespace.name)).collect();
            let key = KeyPair::generate()?;
            let certificate = CertificateParams::new(names)?.signed_by(&key, &issuer)?;
            anyhow::Ok(json!({"tls.crt": certificate.pem(), "tls.key": key.serialize_pem(), "ca.crt": issuer.pem()}))
        };
        let spec = json!({"instances": 2, "storage": {"size": "1Gi"}, "tls": {"serverSecret": "own"}, "pooler": {"instances": 1}});
        let shop = namespace.apply_cluster("shop", spec).await?;
        shop.wait_for_words("Healthy", "waits for a Secret own").await?;
        let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;
        let trusting_own = async |service| {
            let mut database = shop.database(service).await?;
            database.login.authority = issuer.pem();
            until("the user's certificate", 3 * PATIENCE_SECONDS, || database.query("SELECT")).await
        };

        namespace.create_secret("own", &issue(&["rw"])?).await?;
        trusting_own("rw").await?;
        namespace.api.patch(Kind::SECRET, "own", json!({"stringData": issue(&["rw", "ro", "pooler"])?})).await?;
        let written = namespace.api.get(Kind::SECRET, "own").await?;
        for service in ["ro", "pooler"] {
            trusting_own(service).await?;
        }
        assert_eq!(writer.stop().await?.history.errors().next(), None);
        shop.switch_over("shop-2").await?;
        shop.wait_healthy().await?;
        until("the Services", PATIENCE_SECONDS, || connect(&shop)).await?;
        assert_eq!(namespace.api.get(Kind::SECRET, "own").await?, written);
        Ok(())
    });
}
