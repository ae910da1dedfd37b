//! The faults that take nothing but the Kubernetes API, on the lab or off it.

use anyhow::{Context, Result, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::wait::until;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::json;

use super::arena::Arena;
use crate::cluster::{PATIENCE_SECONDS, pod_of};

pub(super) async fn switch_over(arena: &impl Arena, rng: &mut StdRng) -> Result<Option<String>> {
    let before = arena.record().await?;
    let candidate = before.standbys().choose(rng).context("there is no standby")?.instance.clone();
    let annotate = arena.kubectl().words("annotate --overwrite configmap").arg(format!("{}-leadership", arena.name()));
    annotate.arg(format!("howdah.dev/switchover={candidate}@{}", before.epoch)).done().await?;
    let winner = until("a new primary", PATIENCE_SECONDS, || async {
        let record = arena.record().await?;
        ensure!(record.epoch > before.epoch, "the primary has not acted on the request; its agent's log may say why");
        Ok(record.leader()?.to_owned())
    });
    handover(before.leader()?, &candidate, &winner.await?).map(Some)
}

/// A request only opens an election, which another instance can win.
fn handover(old: &str, candidate: &str, winner: &str) -> Result<String> {
    ensure!(winner != old, "{old} was asked to hand over to {candidate}, and was elected again");
    Ok(if winner == candidate {
        format!("to {winner}")
    } else {
        format!("to {winner}, though {candidate} was asked for")
    })
}

/// Deletes the pod, which has ended by the time that this returns.
pub(super) async fn delete_pod(arena: &impl Arena, instance: &str, patience: u64) -> Result<()> {
    let delete = |_: String| arena.kubectl().words("delete pod --wait=false").arg(pod_of(instance)).done();
    replacing_pod(arena, instance, patience, delete).await
}

pub(super) async fn evict_pod(arena: &impl Arena, instance: &str, patience: u64) -> Result<()> {
    let pod = pod_of(instance);
    let path = format!("/api/v1/namespaces/{}/pods/{pod}/eviction", arena.namespace());
    replacing_pod(arena, instance, patience, async |uid| {
        let eviction = json!({
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod},
            "deleteOptions": {"preconditions": {"uid": uid}},
        });
        let evict = || arena.kubectl().args(["create", "--filename=-", "--raw", &path]).input(eviction.to_string());
        // The budget refuses until it has seen the last fault's pod ready.
        until("the disruption budget to allow an eviction", 60, || evict().done()).await
    })
    .await
}

/// Brings about the end of a pod, given its UID, and waits until another has taken its place.
pub(super) async fn replacing_pod(
    arena: &impl Arena,
    instance: &str,
    patience: u64,
    end: impl AsyncFnOnce(String) -> Result<()>,
) -> Result<()> {
    let old = arena.get(Kind::POD, &pod_of(instance)).await?;
    end(old.uid().to_owned()).await?;
    until(&format!("a new pod {}", old.name()), patience, || async {
        ensure!(arena.get(Kind::POD, old.name()).await?.uid() != old.uid(), "the old one is still there");
        Ok(())
    })
    .await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_switchover_is_told_by_who_won() {
        assert_eq!(handover("a-1", "a-2", "a-2").unwrap(), "to a-2");
        assert_eq!(handover("a-1", "a-2", "a-3").unwrap(), "to a-3, though a-2 was asked for");
        assert!(handover("a-1", "a-2", "a-1").is_err());
    }
}
