//! Gives agents a token that works, after their ServiceAccount was deleted and made again.

use futures::future::join_all;
use howdah_planner::model::instance::Instance;
use howdah_planner::model::instances;
use howdah_planner::model::snapshot::Snapshot;
use howdah_planner::template::identity::recreated_account;
use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use serde_json::json;

use super::api::call;
use super::context::Context;
use super::{agents, execute};

/// It must last until the kubelet has renewed the pod's own.
const LIFETIME_SECONDS: i64 = 2 * 3600;

/// At every requeue, since an agent that restarts forgets it.
pub async fn supply(context: &Context, snapshot: &Snapshot) {
    let instances = instances::candidates(snapshot);
    let supplies = instances.iter().map(async |instance| {
        if let Err(error) = supply_one(context, snapshot, instance).await {
            tracing::warn!(instance = instance.name, "cannot give the agent a new token: {error:#}");
        }
    });
    join_all(supplies).await;
}

async fn supply_one(context: &Context, snapshot: &Snapshot, instance: &Instance<'_>) -> anyhow::Result<()> {
    let (Some(account), Some(pod), Some(address)) =
        (recreated_account(snapshot, instance), &instance.pod, instance.address())
    else {
        return Ok(());
    };
    let bound = json!({"apiVersion": "v1", "kind": "Pod", "name": pod.metadata.name, "uid": pod.metadata.uid});
    let request =
        serde_json::from_value(json!({"spec": {"boundObjectRef": bound, "expirationSeconds": LIFETIME_SECONDS}}))?;
    let api = Api::<ServiceAccount>::namespaced(context.client.clone(), &snapshot.namespace);
    let answer = json!(call(api.create_token_request(account, &execute::signed(), &request)).await?);
    let token = answer["status"]["token"].as_str().ok_or_else(|| anyhow::anyhow!("the API server sent none"))?;
    agents::give_token(snapshot, address, token.to_owned()).await
}
