//! A cluster whose spec belongs to a tool that applies it again and again.

use anyhow::{Context, Result, bail, ensure};
use howdah_chaos::argocd::ArgoCd;
use howdah_chaos::backups::{BackupType, Repository};
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::laptop::Laptop;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::checkout;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::beside_others;

/// Flux and the API server share their CEL, so an admission policy can run Flux's checks: it refuses the label
/// `flux`, and gives the verdict as its reason. It goes with the namespace.
async fn install_checks(namespace: &Namespace) -> Result<()> {
    let shipped: Value =
        serde_yaml_ng::from_str(&std::fs::read_to_string(checkout().join("deploy/flux/health-checks.yaml"))?)?;
    let validation = |check: &Value| {
        let [kind, failed, current] = ["/kind", "/failed", "/current"].map(|field| check.text(field));
        json!({
            "expression": format!("object.kind != '{kind}'"),
            "messageExpression": format!(
                "[object.status].map(status, ({failed}) ? 'flux=Failed' : ({current}) ? 'flux=Current' : 'flux=InProgress')[0]"
            ),
        })
    };
    let uid = namespace.lab.api.get(Kind::NAMESPACE, &namespace.name).await?.uid().to_owned();
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": namespace.name, "uid": uid});
    let object = |kind: &str, spec: Value| {
        let metadata = json!({"name": namespace.name, "ownerReferences": [owner]});
        json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": kind, "metadata": metadata, "spec": spec})
    };
    let rule =
        json!({"apiGroups": ["howdah.dev"], "apiVersions": ["v1"], "operations": ["UPDATE"], "resources": ["*"]});
    let policy = json!({
        "matchConstraints": {"objectSelector": {"matchLabels": {"flux": namespace.name}}, "resourceRules": [rule]},
        "validations": shipped.items("/spec/healthCheckExprs").iter().map(validation).collect::<Value>(),
    });
    let binding = json!({"policyName": namespace.name, "validationActions": ["Deny"]});
    namespace.apply(&object("ValidatingAdmissionPolicy", policy).to_string()).await?;
    namespace.apply(&object("ValidatingAdmissionPolicyBinding", binding).to_string()).await
}

async fn flux_says(namespace: &Namespace, resource: &str, verdict: &str) -> Result<()> {
    until(&format!("Flux's check to call {resource} {verdict}"), PATIENCE_SECONDS, || async {
        let label = namespace.kubectl().words(&format!("label {resource} flux={} --dry-run=server", namespace.name));
        match label.done().await {
            Err(refusal) if refusal.to_string().ends_with(&format!("flux={verdict}")) => Ok(()),
            other => bail!("{other:?}"),
        }
    })
    .await
}

#[test]
fn nothing_but_the_tool_writes_the_spec_and_fluxs_checks_follow_the_status() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let (laptop, shop) = (Laptop::new(&namespace).await?, namespace.cluster("shop"));
        install_checks(&namespace).await?;
        // With a finalizer, and with amounts that the API server and Howdah would each write otherwise.
        let mut manifest = json!({
            "apiVersion": "howdah.dev/v1", "kind": "PostgresCluster", "metadata": {"name": "shop"},
            "spec": {
                "instances": 2, "storage": {"size": "1024Mi"}, "resources": {"requests": {"cpu": "0.01"}},
                "backup": {"repository": Repository::plain(&namespace)?.install(&namespace).await?},
                "onDelete": {"volumes": "Delete"},
            },
        });
        let sync = async |verb: &str, manifest: &Value| {
            let kubectl = namespace.kubectl().arg(verb).words("--server-side --field-manager git -f -");
            kubectl.input(manifest.to_string()).done().await
        };
        sync("apply", &manifest).await?;
        flux_says(&namespace, "pgc/shop", "InProgress").await?;
        let first = shop.wait_healthy().await?.leader()?.to_owned();
        flux_says(&namespace, "pgc/shop", "Current").await?;

        shop.request_backup("one", BackupType::Full).await?;
        flux_says(&namespace, "pgbackup/one", "Current").await?;
        let too_early = json!({"cluster": "shop", "into": "copy", "target": {"time": "2001-01-01T00:00:00Z"}});
        namespace.apply_resource(Kind::RESTORE, "early", too_early).await?;
        flux_says(&namespace, "pgrestore/early", "Failed").await?;

        laptop.howdah("switchover shop").await?;
        for verb in ["fence INSTANCE --yes", "unfence INSTANCE", "restart INSTANCE --yes", "rebuild INSTANCE --yes"] {
            laptop.howdah(&verb.replace("INSTANCE", &first)).await?;
        }
        shop.wait_changed().await?;
        laptop.howdah("restore shop --to latest --in-place --yes").await?;
        shop.wait_changed().await?;

        let resource = shop.resource().await?;
        assert_eq!(resource["metadata"]["generation"], 1);
        let managers =
            resource.items("/metadata/managedFields").iter().filter(|it| !it["fieldsV1"]["f:spec"].is_null());
        assert_eq!(managers.map(|it| it.text("/manager")).collect::<Vec<_>>(), ["git"]);
        ensure!(!resource.items("/metadata/finalizers").is_empty(), "the operator has written no finalizer");
        sync("diff", &manifest).await.context("the cluster has drifted")?;

        manifest["spec"]["postgres"] = json!({"parameters": {"fsync": false}});
        sync("apply", &manifest).await?;
        flux_says(&namespace, "pgc/shop", "Failed").await?;
        manifest["spec"].as_object_mut().context("it has no spec")?.remove("postgres");
        manifest["spec"]["hibernate"] = true.into();
        sync("apply", &manifest).await?;
        shop.wait_for("Ready", false).await?;
        flux_says(&namespace, "pgc/shop", "Current").await
    });
}

#[test]
fn argo_cd_syncs_heals_and_prunes_and_costs_no_commit() {
    beside_others(async |test| {
        let namespace = test.namespace().await?;
        let (laptop, shop) = (Laptop::new(&namespace).await?, namespace.cluster("shop"));
        // With the cluster's name, the Application takes all of the cluster's objects for its own.
        let argo = ArgoCd::start(&namespace, "shop").await?;
        let resource = |kind: &str, name: &str, spec: Value| json!({"apiVersion": "howdah.dev/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
        let repository = Repository::plain(&namespace)?.install(&namespace).await?;
        let spec = json!({"instances": 2, "storage": {"size": "1024Mi"}, "backup": {"repository": repository}});
        let (cluster, backup) =
            (resource("PostgresCluster", "shop", spec), resource("PostgresBackup", "one", json!({"cluster": "shop"})));
        argo.commit(&[&cluster, &backup]).await?;
        argo.wait_for_health("Progressing").await?;
        argo.wait_for_health("Healthy").await?;
        assert_eq!(shop.api().get(Kind::BACKUP, "one").await?["status"]["phase"], "Succeeded");

        laptop.howdah("hibernate shop --yes").await?;
        argo.wait_for_health("Suspended").await?;
        let mut edited = cluster.clone();
        edited["spec"]["failover"] = json!({"after": "4s"});
        argo.commit(&[&edited, &backup]).await?;
        assert_eq!(shop.resource().await?["spec"]["hibernate"], true);
        laptop.howdah("wake shop").await?;
        argo.wait_for_health("Healthy").await?;

        edited["spec"]["postgres"] = json!({"parameters": {"fsync": false}});
        argo.commit(&[&edited, &backup]).await?;
        argo.wait_for_health("Degraded").await?;

        let in_place = json!({"incarnation": shop.resource().await?["status"]["incarnation"]});
        let spec = json!({"cluster": "shop", "target": {"backup": "one"}, "inPlace": in_place});
        let restore = resource("PostgresRestore", "back", spec);
        argo.commit(&[&cluster, &backup, &restore]).await?;
        namespace.verdict(Kind::RESTORE, "back", 2 * PATIENCE_SECONDS).await?.success()?;
        argo.wait_for_health("Healthy").await?;
        shop.database("rw").await?.query_patiently("CREATE TABLE later AS SELECT 7 AS n").await?;
        shop.api().delete(Kind::RESTORE, "back").await?;
        argo.wait_for_health("Degraded").await?;

        let kept = async || anyhow::Ok([shop.objects(Kind::CLAIM).await?, shop.objects(Kind::SECRET).await?].concat());
        let (before, password) = (kept().await?, shop.secret().await?["password"].clone());
        argo.commit(&[&backup]).await?;
        until("the cluster's pods to go", PATIENCE_SECONDS, || async {
            ensure!(shop.objects(Kind::POD).await?.iter().all(|pod| pod["status"]["phase"] != "Running"));
            shop.api().ensure_absent(Kind::CLUSTER, "shop").await
        })
        .await?;
        argo.commit(&[&cluster]).await?;
        shop.wait_healthy().await?;
        argo.wait_for_health("Healthy").await?;
        let after = kept().await?;
        for object in before.iter().filter(|it| it["metadata"]["ownerReferences"].is_null()) {
            assert!(after.iter().any(|it| it.uid() == object.uid()), "{} was pruned", object.name());
        }
        assert_eq!((shop.app_psql("TABLE later").await?, &shop.secret().await?["password"]), ("7".into(), &password));
        Ok(())
    });
}
