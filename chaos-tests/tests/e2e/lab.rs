//! The lab's faults are real. Without that, the other tests would prove nothing.

use anyhow::ensure;
use howdah_chaos::api::{Kind, Object};
use howdah_chaos::namespace::Namespace;
use howdah_chaos::topology::Host;
use howdah_chaos::wait::until;
use serde_json::json;

use crate::harness::{alone, beside_others};

#[test]
fn a_power_cut_loses_unsynced_writes_and_keeps_synced_ones() {
    alone(async |test| {
        let namespace = test.namespace().await?;
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "64Mi"}}});
        namespace.api.create(Kind::CLAIM, json!({"metadata": {"name": "disk"}, "spec": claim})).await?;
        let pod = |command| {
            let mounts = json!([{"name": "disk", "mountPath": "/disk"}]);
            let mut pod = Namespace::application_pod(json!({"command": command, "volumeMounts": mounts}));
            pod["spec"]["volumes"] = json!([{"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}}]);
            pod
        };
        let holder = namespace.api.create(Kind::POD, pod(json!(["sleep", "600"]))).await?;
        let write = "echo old > /disk/file && sync /disk/file /disk && echo new 1<> /disk/file && cat /disk/file";
        let write = || namespace.kubectl().args(["exec", holder.name(), "--", "sh", "-c", write]).output();
        assert_eq!(until("a write to the volume", 120, write).await?, "new");

        let node: Host = namespace.api.get(Kind::POD, holder.name()).await?.text("/spec/nodeName").parse()?;
        test.lab.power_off(&[node]).await?;
        test.lab.power_on(&[node]).await?;
        assert_eq!(namespace.run_pod(pod(json!(["cat", "/disk/file"]))).await?, "old");
        Ok(())
    });
}

#[test]
fn a_cut_node_is_silent_in_both_directions_until_it_is_healed() {
    alone(async |test| {
        let [cut, other, third] = Host::NODES;
        let reaches =
            |from, to: Host| test.lab.exec(from, &format!("lab-host reach {}:10250", to.address())).succeeds();
        test.lab.cut(cut).await?;
        assert!(!reaches(cut, other).await && !reaches(other, cut).await && !reaches(Host::CONTROL_PLANE, cut).await);
        until("the other nodes to reach each other", 30, || async {
            ensure!(reaches(other, third).await);
            Ok(())
        })
        .await?;
        test.lab.heal().await?;
        until("the node to be heard again", 30, || async {
            ensure!(reaches(cut, other).await && reaches(other, cut).await);
            Ok(())
        })
        .await
    });
}

#[test]
fn test_namespaces_refuse_a_pod_that_is_not_restricted() {
    beside_others(async |test| {
        let pod = Namespace::application_pod(json!({"securityContext": {}}));
        let refusal = test.namespace().await?.api.create(Kind::POD, pod).await.expect_err("the pod was admitted");
        assert!(format!("{refusal:#}").contains("violates PodSecurity"), "{refusal:#}");
        Ok(())
    });
}
