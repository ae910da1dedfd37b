//! Two clusters in one namespace keep out of each other's way.

use anyhow::Result;
use howdah_chaos::peer::Certificates;
use howdah_lab::api::{Kind, Object};
use serde_json::json;

use crate::harness::{beside_others, spec};

const KINDS: [Kind; 11] = [
    Kind::BUDGET,
    Kind::CLAIM,
    Kind::CLUSTER,
    Kind::CONFIG_MAP,
    Kind::POD,
    Kind::ROLE,
    Kind::ROLE_BINDING,
    Kind::SECRET,
    Kind::SERVICE,
    Kind::SERVICE_ACCOUNT,
    Kind::STATEFUL_SET,
];

#[track_caller]
fn assert_forbidden<T>(what: &str, outcome: Result<T>) {
    let error = outcome.err().unwrap_or_else(|| panic!("the other cluster's agent can {what}"));
    let code = if let Some(kube::Error::Api(status)) = error.downcast_ref() { status.code } else { 0 };
    assert!(code == 403 && error.to_string().contains("cannot"), "{what}: {error:#}");
}

#[test]
fn an_agent_can_neither_read_nor_change_another_clusters_objects_nor_call_its_agents() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"instances": 2})).await?;
        let other = shop.namespace.apply_cluster("other", spec(json!({"instances": 1}))).await?;
        other.wait_healthy().await?;

        let account = other.pod("other-1").await?.text("/spec/serviceAccountName").to_owned();
        let agent = test.lab.api_as(&shop.namespace.name, &account).await?;
        let note = || json!({"metadata": {"annotations": {"visited": "true"}}});
        agent.get(Kind::SECRET, "other-passwords").await?;
        agent.patch(Kind::CONFIG_MAP, "other-leadership", note()).await?;
        for kind in KINDS {
            let objects = if kind == Kind::CLUSTER { vec![shop.resource().await?] } else { shop.objects(kind).await? };
            assert!(!objects.is_empty(), "shop has no {}", kind.name());
            for name in objects.iter().map(Object::name) {
                let what = |verb: &str| format!("{verb} the {} {name}", kind.name());
                assert_forbidden(&what("read"), agent.get(kind, name).await);
                assert_forbidden(&what("patch"), agent.patch(kind, name, note()).await);
                assert_forbidden(&what("delete"), agent.delete(kind, name).await);
            }
            assert_forbidden(&format!("list any {}", kind.name()), agent.list(kind, "").await);
            let new = json!({"metadata": {"name": "new"}});
            assert_forbidden(&format!("create a {}", kind.name()), agent.create(kind, new).await);
        }

        let (own, foreign) =
            (Certificates::of(shop.api(), "shop").await?, Certificates::of(shop.api(), "other").await?);
        assert_eq!(other.call_agent("other-1", Some(&foreign)).await?, "other-1");
        for instance in ["shop-1", "shop-2"] {
            assert!(shop.call_agent(instance, Some(&foreign)).await.is_err(), "{instance} answers another cluster");
            assert!(shop.call_agent(instance, None).await.is_err(), "{instance} answers a caller with no certificate");
            assert_eq!(shop.call_agent(instance, Some(&own)).await?, instance);
        }
        Ok(())
    });
}
