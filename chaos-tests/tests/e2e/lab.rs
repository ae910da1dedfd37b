//! The lab's faults are real. Without that, the other tests would prove nothing.

use anyhow::{Result, ensure};
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::topology::Host;
use howdah_lab::wait::until;
use serde_json::{Value, json};

use crate::harness::{alone, beside_others};

/// A file that was synced, and then overwritten with no sync. A power cut that is real undoes only the latter.
pub struct HalfSynced(Namespace);

impl HalfSynced {
    pub async fn write(namespace: Namespace) -> Result<Self> {
        let claim = json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "64Mi"}}});
        namespace.api.create(Kind::CLAIM, json!({"metadata": {"name": "disk"}, "spec": claim})).await?;
        let holder = namespace.api.create(Kind::POD, Self::pod(["sleep", "600"])).await?;
        let write = "echo old > /disk/file && sync /disk/file /disk && echo new 1<> /disk/file && cat /disk/file";
        let write = || namespace.kubectl().args(["exec", holder.name(), "--", "sh", "-c", write]).output();
        assert_eq!(until("a write to the volume", 120, write).await?, "new");
        Ok(Self(namespace))
    }

    pub async fn ensure_only_synced_is_left(&self) -> Result<()> {
        assert_eq!(self.0.run_pod(Self::pod(["cat", "/disk/file"])).await?, "old");
        Ok(())
    }

    fn pod(command: [&str; 2]) -> Value {
        let mounts = json!([{"name": "disk", "mountPath": "/disk"}]);
        let mut pod = Namespace::application_pod(json!({"command": command, "volumeMounts": mounts}));
        pod["spec"]["volumes"] = json!([{"name": "disk", "persistentVolumeClaim": {"claimName": "disk"}}]);
        pod
    }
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
