//! The resetter on other networks, and where it cannot run.

use anyhow::ensure;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::laptop::Laptop;
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_lab::api::Object;
use howdah_lab::machine::OPERATOR_NAMESPACE;
use howdah_lab::topology::{Family, Host};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, spec};
use crate::resetter::Sleeper;

#[test]
fn it_works_with_ipv6_and_nftables_and_in_named_namespaces() {
    alone(async |test| {
        let (image, namespace) = (test.lab.installed_image().await?, test.annex(Family::Ipv6).await?);
        namespace.lab.install_with(&["--namespaces", &namespace.name], &image).await?;
        let shop = namespace.apply_cluster("shop", spec(json!({}))).await?;
        let primary = shop.wait_healthy().await?.leader()?.to_owned();
        namespace.lab.wait_for_resetters().await?;
        let client = Sleeper::start(&shop, Host::ANNEX, "uri", &primary).await?;
        // The annex has one node, so only the pod falls silent.
        let address = shop.pod(&primary).await?.text("/status/podIP").to_owned();
        let rules = format!(
            "add table ip6 silence\nadd chain ip6 silence pod {{ type filter hook forward priority filter; }}\n\
             add rule ip6 silence pod ip6 saddr {address} drop\nadd rule ip6 silence pod ip6 daddr {address} drop\n"
        );
        namespace.lab.exec(Host::ANNEX, "nft --file -").input(rules).done().await?;
        assert_ne!(client.wait_for_reset().await?, primary);
        Ok(())
    });
}

#[test]
fn where_its_pods_are_refused_the_doctor_says_so_and_failover_works() {
    alone(async |test| {
        let (lab, shop) = (&test.lab, test.shop().await?);
        let laptop = Laptop::new(&shop.namespace).await?;
        assert!(laptop.finds("Resetter").await?.is_empty());
        lab.installed_with(&[], async || {
            let system = |line: &str| lab.kubectl().args(["--namespace", OPERATOR_NAMESPACE]).words(line).done();
            let restricted = "pod-security.kubernetes.io/enforce=restricted";
            system(&format!("label --overwrite namespace {OPERATOR_NAMESPACE} {restricted}")).await?;
            system("delete pods --all").await?;
            lab.start_operator().await?;
            until("the doctor to miss the resetter", PATIENCE_SECONDS, || async {
                let found = json!(laptop.finds("Resetter").await?).to_string();
                ensure!(found.contains("runs on 0 of 3 nodes") && found.contains("privileged"), "{found}");
                Ok(())
            })
            .await?;
            lose_primary(&shop, PrimaryFault::NodePoweredOff).await.map(drop)
        })
        .await
    });
}
