//! Every field of the spec works at creation.

use std::collections::BTreeSet;

use anyhow::ensure;
use howdah_chaos::cluster::{PATIENCE_SECONDS, pod_of};
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{beside_others, spec};

fn postgres_container(pod: &Value) -> &Value {
    pod.items("/spec/containers").iter().find(|container| container["name"] == "postgres").expect("no postgres")
}

#[test]
fn postgres_takes_its_parameters_hba_and_initdb_options() {
    beside_others(async |test| {
        let postgres = json!({
            "parameters": {"max_connections": 123, "jit": false, "work_mem": "17MB", "search_path": "\"it's\", public"},
            "hba": ["hostssl template1 app all reject"],
            "initdb": {"locale": "C"},
        });
        let cluster = test.cluster(json!({"instances": 2, "postgres": postgres})).await?;
        let settings = "SHOW max_connections; SHOW jit; SHOW work_mem; SHOW search_path;
                        SELECT datcollate FROM pg_database WHERE datname = 'app'";
        for instance in ["shop-1", "shop-2"] {
            assert_eq!(cluster.psql(instance, settings).await?, "123\noff\n17MB\n\"it's\", public\nC");
        }

        let mut database = cluster.database("rw").await?;
        database.query_patiently("SELECT").await?;
        database.login.database = "template1".to_owned();
        let refusal = database.query("SELECT").await.expect_err("the hba line let the client in").to_string();
        assert!(refusal.contains("pg_hba.conf rejects"), "{refusal}");
        Ok(())
    });
}

#[test]
fn pods_take_their_resources_template_storage_and_placement() {
    beside_others(async |test| {
        let node = Host::NODES[1].to_string();
        let resources = json!({"requests": {"cpu": "100m", "memory": "1Gi"}, "limits": {"memory": "1Gi"}});
        let template = json!({
            "metadata": {"labels": {"team": "checkout"}},
            "spec": {
                "nodeSelector": {"kubernetes.io/hostname": node},
                "securityContext": {"runAsUser": 12345, "fsGroup": 12345},
                "containers": [{"name": "postgres", "env": [{"name": "GREETING", "value": "hello"}]}],
            },
        });
        let fields = json!({
            "instances": 2,
            "storage": {"size": "1500Mi", "className": "xfs"},
            "placement": {"nodes": "Off", "zones": "Off"},
            "resources": resources,
            "podTemplate": template,
        });
        let cluster = test.cluster(fields).await?;
        cluster.wait_for("FaultTolerant", false).await?;
        for instance in ["shop-1", "shop-2"] {
            let pod = cluster.pod(instance).await?;
            assert_eq!(postgres_container(&pod)["resources"], resources);
            assert_eq!((pod.text("/metadata/labels/team"), pod.text("/spec/nodeName")), ("checkout", node.as_str()));
            assert_eq!(pod.pointer("/spec/affinity/podAntiAffinity"), None);
            assert_eq!(pod.pointer("/spec/topologySpreadConstraints"), None);
            assert_eq!(cluster.api().get(Kind::CLAIM, instance).await?.text("/status/capacity/storage"), "1500Mi");

            let look = "echo $GREETING $(id -u) $(stat --file-system --format %T /var/lib/howdah/pgdata)";
            let look =
                cluster.namespace.kubectl().args(["exec", &pod_of(instance), "-c", "postgres", "--", "sh", "-c", look]);
            assert_eq!(look.output().await?, "hello 12345 xfs");
        }
        Ok(())
    });
}

#[test]
fn required_placement_leaves_an_instance_waiting_rather_than_sharing() {
    beside_others(async |test| {
        for placement in [json!({"nodes": "Required", "zones": "Off"}), json!({"nodes": "Off", "zones": "Required"})] {
            // A pod that tolerates no instance beside it closes one node, and so one zone.
            let namespace = test.namespace().await?;
            let instances = json!({"matchLabels": {"howdah.dev/cluster": "shop"}});
            let apart = json!([{"labelSelector": instances, "topologyKey": "kubernetes.io/hostname"}]);
            let mut blocker = Namespace::application_pod(json!({"command": ["sleep", "600"]}));
            blocker["spec"]["nodeName"] = "lab-3".into();
            blocker["spec"]["affinity"]["podAntiAffinity"]["requiredDuringSchedulingIgnoredDuringExecution"] = apart;
            namespace.api.create(Kind::POD, blocker).await?;

            let cluster = namespace.apply_cluster("shop", spec(json!({"placement": placement}))).await?;
            until(&format!("one pod to find no place with {placement}"), PATIENCE_SECONDS, || async {
                let pods = cluster.objects(Kind::POD).await?;
                let nodes: BTreeSet<_> = pods.iter().map(|pod| pod.text("/spec/nodeName")).collect();
                ensure!(pods.len() == 3 && nodes == ["", "lab-1", "lab-2"].into(), "the pods are on {nodes:?}");
                let refused =
                    |pod: &Value| pod.condition("PodScheduled").is_some_and(|c| c["reason"] == "Unschedulable");
                ensure!(pods.iter().any(refused), "the scheduler has not decided");
                Ok(())
            })
            .await?;
            until("the status to give the scheduler's reason", PATIENCE_SECONDS, || async {
                let message = cluster.wait_for("Healthy", false).await?;
                ensure!(message.contains("cannot be scheduled: 0/3 nodes are available"), "{message}");
                Ok(())
            })
            .await?;
            cluster.api().delete(Kind::CLUSTER, "shop").await?;
        }
        Ok(())
    });
}
