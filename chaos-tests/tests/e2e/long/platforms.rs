//! Kubernetes clusters that differ from the lab's: in their addresses, their domain, or a service mesh.

use std::collections::BTreeMap;
use std::net::Ipv6Addr;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use howdah_chaos::backups::{BackupType, Repository};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Lab;
use howdah_lab::machine::images::Image;
use howdah_lab::topology::{Family, Host};
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::{alone, spec};
use crate::restores::WORDS;

const PROXY_DELAY: Duration = Duration::from_secs(5);
const FIRST_WORD: &str = "CREATE TABLE words AS SELECT 'kept' AS word";

#[test]
fn a_cluster_works_with_ipv6_alone_and_under_another_domain() {
    alone(async |test| {
        let namespace = test.annex(Family::Ipv6).await?;
        namespace.lab.provide(Image::Pgbouncer).await?;
        let size = json!({"requests": {"storage": "1Gi"}});
        let claim = json!({"storageClassName": "shared", "accessModes": ["ReadWriteMany"], "resources": size});
        namespace.api.create(Kind::CLAIM, json!({"metadata": {"name": "backups"}, "spec": claim})).await?;
        let fields = json!({"pooler": {"instances": 1}, "backup": {"repository": {"volumeClaim": "backups"}}});
        let shop = namespace.apply_cluster("shop", spec(fields)).await?;
        let primary = shop.wait_healthy().await?.leader()?.to_owned();
        let pod = shop.pod(&primary).await?;
        let [address] = pod.items("/status/podIPs") else { panic!("{}", pod["status"]) };
        address.text("/ip").parse::<Ipv6Addr>()?;

        let host = format!("shop-rw.{}.svc.corp.example", namespace.name);
        assert!(shop.secret().await?["fqdn-uri"].contains(&format!("@{host}:")));
        let mut database = shop.database("rw").await?;
        database.login.host = host;
        database.query_patiently(FIRST_WORD).await?;
        assert_eq!(shop.database("pooler").await?.query_patiently(WORDS).await?, "kept");
        shop.first_backup().await?;

        let writer = database.start_writing(Style::Reconnecting).await?;
        shop.replace_pod(&primary).await?;
        assert_ne!(shop.wait_healthy().await?.leader()?, primary);
        writer.stop().await?.ensure_nothing_lost().await?;
        assert_eq!(shop.database("pooler").await?.query_patiently(WORDS).await?, "kept");

        let clone = spec(json!({"instances": 1, "bootstrap": {"clone": {"cluster": "shop"}}}));
        let clone = namespace.apply_cluster("staging", clone).await?;
        clone.wait_healthy().await?;
        assert_eq!(clone.app_psql(WORDS).await?, "kept");
        Ok(())
    });
}

async fn on_every_node(lab: &Lab, script: impl Fn(Host) -> String) -> Result<()> {
    for node in Host::NODES {
        lab.exec(node, "nft --file -").input(script(node)).done().await?;
    }
    Ok(())
}

/// Does to pods what a proxy that is injected as an ordinary container does: no connection of theirs succeeds until
/// some time after their init containers. Pods of other namespaces are let through at once. Returns only if it fails.
async fn hold_back_the_network(namespace: &Namespace) -> Result<()> {
    let lab = &namespace.lab;
    on_every_node(lab, |node| {
        let held = format!("ip saddr {} ip saddr != @proxied ct state new", node.pod_subnet());
        format!("flush set ip faults proxied\nadd rule ip faults mesh {held} meta l4proto tcp reject with tcp reset\n")
    })
    .await?;
    let mut started = BTreeMap::new();
    let mut proxied = Vec::new();
    loop {
        for pod in lab.api.list(Kind::POD, "").await? {
            let (address, is_other) = (pod.text("/status/podIP"), pod["metadata"]["namespace"] != *namespace.name);
            if address.is_empty() || !pod.is("Initialized") || proxied.iter().any(|uid| uid == pod.uid()) {
                continue;
            }
            if is_other || started.entry(pod.uid().to_owned()).or_insert_with(Instant::now).elapsed() > PROXY_DELAY {
                on_every_node(lab, |_| format!("add element ip faults proxied {{ {address} }}\n")).await?;
                proxied.push(pod.uid().to_owned());
            }
        }
        tokio::time::sleep(Duration::from_millis(500)).await;
    }
}

#[test]
fn a_proxy_that_starts_late_and_never_ends_holds_up_no_cluster_backup_or_restore() {
    alone(async |test| {
        let namespace = test.namespace().await?;
        test.lab.provide(Image::Pgbouncer).await?;
        let story = async {
            let marked = json!({"annotations": {"sidecar.istio.io/inject": "true"}});
            let proxy = Namespace::application_pod(json!({"name": "proxy", "command": ["sleep", "infinity"]}));
            let with_proxy = json!({"spec": {"containers": proxy["spec"]["containers"]}});
            let repository = Repository::plain(&namespace)?.install(&namespace).await?;
            let fields = json!({
                "instances": 2, "podTemplate": {"metadata": marked}, "pooler": {"instances": 1},
                "backup": {"repository": repository, "podTemplate": with_proxy},
            });
            let shop = namespace.apply_cluster("shop", spec(fields)).await?;
            shop.wait_healthy().await?;
            shop.database("pooler").await?.query_patiently(FIRST_WORD).await?;
            shop.first_backup().await?;
            shop.back_up("second", BackupType::Incremental, 2 * PATIENCE_SECONDS).await?;
            namespace.restore("copy", json!({"cluster": "shop", "into": "copy"})).await?.success()?;
            assert_eq!(namespace.cluster("copy").database("rw").await?.query_patiently(WORDS).await?, "kept");

            let pods = shop.objects(Kind::POD).await?;
            for component in ["database", "pooler", "backup"] {
                assert!(pods.iter().any(|pod| pod["metadata"]["labels"]["app.kubernetes.io/component"] == component));
            }
            for pod in &pods {
                assert_eq!(pod["metadata"]["annotations"]["sidecar.istio.io/inject"], "true", "{}", pod.name());
            }
            until("the Jobs to end", 2 * PATIENCE_SECONDS, || async {
                let jobs = shop.objects(Kind::JOB).await?;
                ensure!(jobs.iter().all(|job| job.is("Complete")), "{:?}", jobs.iter().map(Object::name));
                Ok(())
            })
            .await?;
            assert!(shop.good_backups().await?.len() >= 2);
            anyhow::Ok(())
        };
        tokio::select! {
            outcome = story => outcome,
            failure = hold_back_the_network(&namespace) => failure,
        }
    });
}

#[test]
fn a_namespace_goes_while_no_operator_runs_and_leaves_its_backups() {
    alone(async |test| {
        let (lab, namespace) = (&test.lab, test.namespace().await?);
        let backup = json!({"repository": Repository::plain(&namespace)?.install(&namespace).await?});
        let shop = namespace.apply_cluster("shop", spec(json!({"instances": 1, "backup": backup}))).await?;
        let backup = shop.first_backup().await?;
        lab.scale_operator(0).await?;
        let outcome = namespace.recreate().await;
        lab.start_operator().await.and(outcome)?;
        assert!(!shop.parts_of(&backup).await?.is_empty());
        Ok(())
    });
}
