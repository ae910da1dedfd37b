//! Has the volume of each drill deleted with its claim, whatever its StorageClass says. One that was left while the
//! operator was away goes when it is back.

use std::convert::Infallible;

use futures::StreamExt;
use howdah_planner::decide::reclaim::is_retained_drill_volume;
use k8s_openapi::api::core::v1::PersistentVolume;
use kube::api::{Patch, PatchParams};
use kube::runtime::watcher::Event;
use kube::{Api, Client, ResourceExt};
use serde_json::json;

use super::api::{DEADLINE, call};
use super::cache;
use crate::options::Scope;

const ATTEMPTS: u32 = 3;

pub async fn keep(client: &Client, scope: &Scope) -> Infallible {
    if *scope == Scope::Everywhere {
        let api = Api::<PersistentVolume>::all(client.clone());
        let mut events = std::pin::pin!(cache::persistent(api.clone(), cache::everything()));
        while let Some(event) = events.next().await {
            if let Event::Apply(volume) | Event::InitApply(volume) = event
                && is_retained_drill_volume(&volume)
            {
                have_deleted(&api, &volume).await;
            }
        }
    }
    std::future::pending().await
}

async fn have_deleted(api: &Api<PersistentVolume>, volume: &PersistentVolume) {
    let (name, spec) = (volume.name_any(), json!({"persistentVolumeReclaimPolicy": "Delete"}));
    let patch = Patch::Merge(json!({"metadata": {"resourceVersion": volume.resource_version()}, "spec": spec}));
    for _ in 0..ATTEMPTS {
        match call(api.patch(&name, &PatchParams::default(), &patch)).await {
            Ok(_) => return tracing::info!("the PersistentVolume {name} is a drill's, and will go with its claim"),
            // The watch brings what has changed.
            Err(error) if error.is_stale() => return,
            Err(error) => tracing::warn!("cannot change the reclaim policy of {name}, a drill's volume: {error}"),
        }
        tokio::time::sleep(DEADLINE).await;
    }
}
