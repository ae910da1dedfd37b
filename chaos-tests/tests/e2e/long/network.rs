//! The NetworkPolicy, which the lab does not enforce, against the connections that pods really make; and Services.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_chaos::scenario::{PrimaryFault, lose_primary};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::Lab;
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{beside_others, spec};

/// Every packet for a pod is forwarded by its node, but those of the node itself, which a policy cannot keep out.
const RECORDER: &str = "
    table ip connections
    delete table ip connections
    table ip connections {
      set seen { type ipv4_addr . ipv4_addr . inet_service; flags dynamic; size 65535; }
      chain forward {
        type filter hook forward priority filter
        tcp flags & (syn | ack) == syn add @seen { ip saddr . ip daddr . tcp dport }
      }
    }";

/// From, to and port.
async fn connections(lab: &Lab) -> Result<Vec<Value>> {
    let mut all = Vec::new();
    for node in Host::NODES {
        let set: Value =
            serde_json::from_str(&lab.exec(node, "nft --json list set ip connections seen").output().await?)?;
        all.extend(set.items("/nftables/1/set/elem").iter().map(|element| element["concat"].clone()));
        lab.exec(node, "nft delete table ip connections").done().await?;
    }
    Ok(all)
}

fn selects(selector: &Value, labels: &Value) -> bool {
    assert!(selector["matchExpressions"].is_null(), "{selector}");
    selector["matchLabels"].as_object().into_iter().flatten().all(|(name, value)| labels[name] == *value)
}

fn admits(policy: &Value, pod: &Value, port: &Value) -> bool {
    let (labels, namespace) = (&pod["metadata"]["labels"], &pod["metadata"]["namespace"]);
    let is_pod = |peer: &Value| {
        let is_there = match peer.get("namespaceSelector") {
            Some(selector) => selects(selector, &json!({"kubernetes.io/metadata.name": namespace})),
            None => *namespace == policy["metadata"]["namespace"],
        };
        peer["ipBlock"].is_null() && is_there && selects(&peer["podSelector"], labels)
    };
    let rules = policy.items("/spec/ingress").iter();
    let mut rules = rules.filter(|rule| rule.items("/ports").iter().any(|it| it["port"] == *port));
    rules.any(|rule| rule.items("/from").is_empty() || rule.items("/from").iter().any(is_pod))
}

async fn connect_as(namespace: &Namespace, name: &str) -> Result<()> {
    let script = "until pg_isready -h shop-rw && pg_isready -h shop-pooler; do sleep 1; done";
    let mut pod = Namespace::application_pod(json!({"command": ["sh", "-c", script]}));
    pod["metadata"]["labels"] = json!({"app": name});
    namespace.run_pod(pod).await.map(drop)
}

#[test]
fn the_policy_admits_every_connection_that_howdah_and_the_named_clients_make_and_no_other() {
    beside_others(async |test| {
        let (lab, namespace) = (&test.lab, test.namespace().await?);
        for node in Host::NODES {
            lab.exec(node, "nft --file -").input(RECORDER).done().await?;
        }
        let life = async {
            let fields = json!({
                "pooler": {"instances": 1},
                "backup": {"repository": Repository::plain(&namespace)?.install(&namespace).await?},
                "networkPolicy": {"clients": [{"podSelector": {"matchLabels": {"app": "friend"}}}]},
            });
            let shop = namespace.apply_cluster("shop", spec(fields)).await?;
            shop.first_backup().await?;
            shop.drill(PATIENCE_SECONDS).await?.success()?;
            lose_primary(&shop, PrimaryFault::PodDeleted).await?;
            let clone = spec(json!({"instances": 1, "bootstrap": {"clone": {"cluster": "shop"}}}));
            namespace.apply_cluster("staging", clone).await?.settle(PATIENCE_SECONDS).await?.success()?;
            connect_as(&namespace, "friend").await?;
            connect_as(&namespace, "stranger").await
        };
        let mut by_address = BTreeMap::new();
        let census = async {
            let mut period = tokio::time::interval(std::time::Duration::from_millis(300));
            loop {
                let pods = lab.api.list(Kind::POD, "").await?.into_iter();
                by_address.extend(pods.map(|pod| (pod.text("/status/podIP").to_owned(), pod)));
                period.tick().await;
            }
        };
        tokio::select! { result = life => result?, result = census => return result }

        let policy = namespace.api.get(Kind::NETWORK_POLICY, "shop").await?;
        let is_guarded = |pod: &&Value| {
            pod["metadata"]["namespace"] == *namespace.name
                && selects(&policy["spec"]["podSelector"], &pod["metadata"]["labels"])
        };
        let mut verdicts = BTreeSet::new();
        for connection in connections(lab).await? {
            let (from, port) = (connection.text("/0"), &connection[2]);
            // The test's own writer runs on the control plane.
            if by_address.get(connection.text("/1")).filter(is_guarded).is_none() || from.starts_with("10.77.") {
                continue;
            }
            let pod =
                by_address.get(from).with_context(|| format!("an unknown pod made the connection {connection}"))?;
            let who = ["app", "app.kubernetes.io~1component"];
            let who =
                who.map(|label| pod.text(&format!("/metadata/labels/{label}"))).into_iter().find(|it| !it.is_empty());
            let verdict = if admits(&policy, pod, port) { "reaches" } else { "is kept from" };
            verdicts.insert(format!("{} {verdict} {port}", who.unwrap_or_default()));
        }
        let expected = [
            "backup reaches 5432",
            "backup reaches 7432",
            "database reaches 5432",
            "database reaches 7432",
            "friend reaches 5432",
            "operator reaches 7432",
            "pooler reaches 5432",
            "pooler reaches 7432",
            "stranger is kept from 5432",
        ];
        assert_eq!(Vec::from_iter(verdicts), expected);
        Ok(())
    });
}

#[test]
fn a_renamed_service_follows_the_primary_and_a_lagging_standby_leaves_its_own() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"instances": 2, "services": {"ro": {"maxLag": "1s"}}})).await?;
        let rw = json!({"name": "shop-main", "type": "LoadBalancer", "annotations": {"a": "b"}, "loadBalancerSourceRanges": ["10.0.0.0/8"]});
        shop.edit(json!({"services": {"rw": rw}})).await?;
        shop.wait_changed().await?;
        let service = shop.api().get(Kind::SERVICE, "shop-main").await?;
        let fields = ["/spec/type", "/metadata/annotations/a", "/spec/loadBalancerSourceRanges/0"];
        assert_eq!(fields.map(|field| service.text(field)), ["LoadBalancer", "b", "10.0.0.0/8"]);
        assert_eq!(shop.secret().await?["host"], "shop-main");
        shop.switch_over("shop-2").await?;
        shop.wait_healthy().await?;
        let database = shop.database("main").await?;
        database.query_patiently("CREATE TABLE t ()").await?;
        shop.api().ensure_absent(Kind::SERVICE, "shop-rw").await?;

        for (verb, is_ready) in [("pause", false), ("resume", true)] {
            shop.psql("shop-1", &format!("SELECT pg_wal_replay_{verb}()")).await?;
            until(&format!("the standby's readiness to be {is_ready}"), 25, || async {
                database.query("INSERT INTO t DEFAULT VALUES").await?;
                ensure!(shop.pod("shop-1").await?.is("Ready") == is_ready);
                Ok(())
            })
            .await?;
        }
        shop.edit(json!({"services": {"rw": {"type": null, "annotations": null, "loadBalancerSourceRanges": null}}}))
            .await?;
        shop.wait_changed().await?;
        let service = shop.api().get(Kind::SERVICE, "shop-main").await?;
        assert_eq!(fields.map(|field| service.text(field)), ["ClusterIP", "", ""]);
        Ok(())
    });
}
