//! What namespaces demand of pods, and what befalls pods there.

use anyhow::ensure;
use howdah_chaos::backups::Repository;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::changes::STARTED;
use crate::harness::{beside_others, spec};

#[test]
fn a_charts_cluster_runs_under_a_limit_range_and_openshifts_uid_and_outlives_its_service_account() {
    beside_others(async |test| {
        test.lab.provide(Image::Pgbouncer).await?;
        let namespace = test.namespace().await?;
        let range = json!({"metadata": {"annotations": {"openshift.io/sa.scc.uid-range": "1000650000/10000"}}});
        test.lab.api.patch(Kind::NAMESPACE, &namespace.name, range).await?;
        let limits =
            json!([{"type": "Container", "min": {"cpu": "50m", "memory": "64Mi"}, "max": {"memory": "256Mi"}}]);
        let limits =
            json!({"apiVersion": "v1", "kind": "LimitRange", "metadata": {"name": "all"}, "spec": {"limits": limits}});
        namespace.apply(&limits.to_string()).await?;
        let labels = json!({"app.kubernetes.io/name": "store", "app.kubernetes.io/managed-by": "Helm"});
        let fields = json!({
            "instances": 2, "podTemplate": {"metadata": {"labels": labels}}, "pooler": {"instances": 1},
            "backup": {"repository": Repository::plain(&namespace)?.install(&namespace).await?},
        });
        let shop = namespace.apply_cluster("shop", spec(fields)).await?;
        let record = shop.wait_healthy().await?;
        shop.first_backup().await?;
        let (primary, standby) = (record.leader()?, &record.standbys()[0].instance);
        assert_eq!(shop.shell(primary, "id -u").await?, "1000650000");
        assert_eq!(shop.psql(primary, "SHOW shared_buffers").await?, "64MB");
        let metadata = &shop.pod(primary).await?["metadata"];
        assert_eq!(metadata["labels"]["app.kubernetes.io/name"], "store");
        assert_eq!(metadata["annotations"]["karpenter.sh/do-not-disrupt"], "true");

        let started = shop.ask_all(STARTED).await?;
        let greedy = "SELECT cardinality(array_agg(repeat(n::text, 100000))) FROM generate_series(1000, 3000) n";
        let refusal = format!("{:#}", shop.psql(primary, greedy).await.unwrap_err());
        assert!(refusal.contains("ERROR:  out of memory"), "{refusal}");

        let mounted = namespace.kubectl().words("create token shop").output().await?;
        let review =
            json!({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": mounted}});
        let ask = || namespace.kubectl().words("create -f - -o jsonpath={.status.error}").input(review.to_string());
        // The API server remembers its verdicts for some seconds, and this one for longer than those on the pods' tokens.
        assert_eq!(ask().output().await?, "");
        shop.api().delete(Kind::SERVICE_ACCOUNT, "shop").await?;
        until("the API server to refuse the former account's tokens", PATIENCE_SECONDS, || async {
            ensure!(ask().output().await?.contains("does not match"));
            Ok(())
        })
        .await?;
        assert_eq!(shop.ask_all(STARTED).await?, started);
        shop.switch_over(standby).await?;
        shop.database("rw").await?.query_patiently("CREATE TABLE written ()").await.map(drop)
    });
}

#[test]
fn an_identity_reaches_the_pod_images_come_first_and_a_failed_mount_and_an_oom_kill_are_named() {
    beside_others(async |test| {
        let shop = test.cluster(json!({"instances": 1, "resources": {"limits": {"memory": "256Mi"}}})).await?;
        let first = shop.pod("shop-1").await?;
        let identity =
            json!({"metadata": {"annotations": {"eks.amazonaws.com/role-arn": "arn:aws:iam::111122223333:role/shop"}}});
        shop.api().patch(Kind::SERVICE_ACCOUNT, "shop", identity).await?;
        until("a new pod", PATIENCE_SECONDS, || async {
            let pod = shop.pod("shop-1").await?;
            ensure!(pod.uid() != first.uid() && pod.is("Ready"));
            Ok(())
        })
        .await?;

        test.lab.provide(Image::Pgbouncer).await?;
        shop.wait_changed().await?;
        let started = shop.ask_all(STARTED).await?;
        let mut hog = json!({
            "name": "hog", "image": "howdah-lab/absent:1", "command": ["tail", "/dev/zero"],
            "resources": {"limits": {"memory": "32Mi"}},
        });
        let edit = |hog: &Value| {
            let volumes = json!([{"name": "late", "configMap": {"name": "late"}}]);
            let postgres = json!({"name": "postgres", "volumeMounts": [{"name": "late", "mountPath": "/late"}]});
            shop.edit(json!({"podTemplate": {"spec": {"volumes": volumes, "containers": [postgres, hog]}}}))
        };
        edit(&hog).await?;
        shop.wait_for_words("Stalled", "shop-1 cannot pull the image howdah-lab/absent:1").await?;
        assert_eq!(shop.ask_all(STARTED).await?, started);

        hog["image"] = Image::Pgbouncer.name().into();
        edit(&hog).await?;
        shop.wait_for_words("Healthy", r#"shop-1 does not start: MountVolume.SetUp failed for volume "late""#).await?;
        let events = shop.api().list(Kind::EVENT, "").await?;
        let mut pulls = events.iter().filter(|it| it.text("/involvedObject/name").starts_with("shop-1-pull-"));
        assert!(pulls.any(|it| it["reason"] == "Pulled" && it.text("/message").contains(Image::Pgbouncer.name())));
        assert_eq!(shop.objects(Kind::JOB).await?.len(), 0);

        shop.api().create(Kind::CONFIG_MAP, json!({"metadata": {"name": "late"}})).await?;
        shop.wait_for_words("Healthy", "a container hog that was OOMKilled: raise its memory").await?;
        shop.wait_for_event("OOMKilled").await.map(drop)
    });
}
