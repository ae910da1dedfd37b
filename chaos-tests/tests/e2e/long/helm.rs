//! The life of a Helm release, from a package outside the checkout, under a cluster that is being written to.

use anyhow::{Result, ensure};
use howdah_chaos::laptop::Laptop;
use howdah_chaos::workload::Style;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::machine::{OPERATOR_LABELS, checkout};
use serde_json::json;

use crate::harness::{Test, alone};

/// As OpenShift assigns them.
const USER: u32 = 1_000_650_000;
const DEFINITIONS: &str = "crd postgresclusters.howdah.dev postgresbackups.howdah.dev postgresrestores.howdah.dev";

#[test]
fn a_release_is_installed_upgraded_rolled_back_and_uninstalled_and_the_database_never_notices() {
    alone(async |test| {
        let image = test.lab.installed_image().await?;
        let lived = live(test, &image).await;
        test.lab.uninstall().await?;
        let kubectl = |line: &str| test.lab.kubectl().words(line).done();
        kubectl("delete secrets --namespace howdah-system --selector owner=helm").await?;
        kubectl(&format!("annotate {DEFINITIONS} meta.helm.sh/release-name- meta.helm.sh/release-namespace-")).await?;
        kubectl(&format!("label {DEFINITIONS} app.kubernetes.io/managed-by-")).await?;
        lived.and(test.lab.install(&image).await)
    });
}

async fn live(test: &Test, old: &str) -> Result<()> {
    let (lab, namespace) = (&test.lab, test.namespace().await?);
    let (laptop, new) = (Laptop::new(&namespace).await?, lab.twin_image().await?);
    lab.load(&new).await?;
    let run = async |script: &str| laptop.script(script).env("DEPLOY", checkout().join("deploy")).output().await;
    let helm = async |line: &str| run(&format!("helm {line} --namespace howdah-system --wait")).await;
    let short_names =
        async || run("kubectl get crd postgresclusters.howdah.dev -o jsonpath={..spec.names.shortNames}").await;
    let no_operator =
        async || run(&format!("kubectl wait pods -A -l {OPERATOR_LABELS} --for delete --timeout 2m")).await;
    let image = |name: &str| {
        let (repository, tag) = name.rsplit_once(':').unwrap_or_default();
        format!("--set image.repository={repository} --set-string image.tag={tag}")
    };
    // The next version's CRD differs by a short name.
    run(r#"cp -r "$DEPLOY/chart" chart && helm package chart --version 1.0.0 &&
           sed -i 's/^\( *\)- pgc$/&\n\1- pgnext/' chart/templates/crds.yaml && helm package chart --version 2.0.0 &&
           rm -r chart"#)
    .await?;

    // From the plain manifest to Helm, as the manual has it.
    run(r#"kubectl delete -f "$DEPLOY/howdah.yaml" -l app.kubernetes.io/name=howdah -n howdah-system"#).await?;
    no_operator().await?;
    let values = format!("--set defaultImages.postgres={},podSecurityContext.runAsUser={USER}", Image::Postgres.name());
    helm(&format!("install howdah howdah-1.0.0.tgz --take-ownership {values} {}", image(old))).await?;
    let pods = json!({"spec": {"securityContext": {"runAsUser": USER}}});
    let shop = namespace
        .apply_cluster("shop", json!({"instances": 2, "storage": {"size": "1Gi"}, "podTemplate": pods}))
        .await?;
    let record = shop.wait_healthy().await?;
    let started = shop.ask_all("SELECT pg_postmaster_start_time()").await?;
    let writer = shop.database("rw").await?.start_writing(Style::OneSession).await?;

    helm(&format!("upgrade howdah howdah-2.0.0.tgz --force-conflicts {values} {}", image(&new))).await?;
    assert_eq!(short_names().await?, r#"["pgc","pgnext"]"#);
    shop.wait_for_agents(&new).await?;

    helm("rollback howdah 1").await?;
    assert_eq!(short_names().await?, r#"["pgc"]"#);
    shop.wait_for_agents(old).await?;

    helm("uninstall howdah").await?;
    no_operator().await?;
    let kinds = "deployments,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings,networkpolicies";
    assert_eq!(run(&format!("kubectl get {kinds} -A -l {OPERATOR_LABELS} -o name")).await?, "");
    run(&format!("kubectl get {DEFINITIONS}")).await?;
    writer.wait_for_writes().await?;
    assert_eq!(shop.ask_all("SELECT pg_postmaster_start_time()").await?, started);
    let ledger = writer.stop().await?;
    assert_eq!(ledger.history.errors().next(), None);
    let candidate = &record.standbys()[0].instance;
    shop.switch_over(candidate).await?;

    // The next release finds the CRDs and the cluster that this one left.
    helm(&format!("install howdah howdah-1.0.0.tgz {values} {}", image(old))).await?;
    ensure!(shop.wait_healthy().await?.leader()? == candidate);
    let operators = lab.api.list(Kind::POD, OPERATOR_LABELS).await?;
    ensure!(
        !operators.is_empty()
            && operators.iter().all(|it| it.is("Ready") && it["spec"]["securityContext"]["runAsUser"] == USER)
    );
    ledger.ensure_nothing_lost().await
}
