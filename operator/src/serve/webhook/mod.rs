//! The optional admission webhook. It says at `kubectl apply` what the CRD cannot, and nothing depends on it.
//!
//! Its CA and key live only in its memory, so there is one replica, and the API server admits everything while that is away.

mod judge;
mod parameters;
mod server;

use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use howdah_contract::operator::webhook::{HOOK, NAME};
use howdah_contract::pod::env;
use howdah_planner::render::secrets::certificates::Authority;
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::ByteString;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use k8s_openapi::api::storage::v1::StorageClass;
use kube::api::{ListParams, Patch, PatchParams};
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use self::judge::{Class, Classes};
use crate::random::SystemRandom;

/// The API server waits for 3 s.
const DEADLINE: Duration = Duration::from_secs(2);
const LIFETIME: SignedDuration = SignedDuration::from_hours(24 * 3650);

pub async fn run() -> Result<()> {
    let namespace = std::env::var(env::NAMESPACE).with_context(|| format!("{} is not set", env::NAMESPACE))?;
    let client = Client::try_default().await.context("cannot find the Kubernetes API")?;
    let now = Timestamp::now();
    let authority = Authority::generate(&SystemRandom, "webhook", now, now + LIFETIME)?;
    let pair = authority.server(NAME, vec![format!("{NAME}.{namespace}.svc")], now, now + LIFETIME)?;
    let classes = Api::<StorageClass>::all(client.clone());
    let answer = async |review: Value| judge::answer(&review, read(&classes).await.as_ref());
    tokio::try_join!(server::serve(&pair, answer), vouch(client, authority.pair.certificate)).map(drop)
}

async fn read(api: &Api<StorageClass>) -> Option<Classes> {
    let listed = timeout(DEADLINE, api.list(&ListParams::default())).await.map_err(anyhow::Error::from);
    let listed = listed
        .and_then(|listed| Ok(listed?))
        .map_err(|error| tracing::warn!("cannot list the StorageClasses: {error}"));
    let entry = |class: StorageClass| {
        let is_default =
            class.annotations().get("storageclass.kubernetes.io/is-default-class").is_some_and(|value| value == "true");
        (class.name_any(), Class { is_default, can_grow: class.allow_volume_expansion == Some(true) })
    };
    Some(listed.ok()?.into_iter().map(entry).collect())
}

/// Keeps the CA in the configuration, which may come late, or be replaced by an upgrade.
async fn vouch(client: Client, authority: String) -> Result<()> {
    let (api, bundle) = (Api::<ValidatingWebhookConfiguration>::all(client), ByteString(authority.into_bytes()));
    let only = watcher::Config::default().fields(&format!("metadata.name={NAME}"));
    let patch = Patch::Strategic(json!({"webhooks": [{"name": HOOK, "clientConfig": {"caBundle": bundle}}]}));
    let mut changes = watcher(api.clone(), only).default_backoff().applied_objects().boxed();
    while let Some(change) = changes.next().await {
        match change {
            Ok(live)
                if live
                    .webhooks
                    .iter()
                    .flatten()
                    .any(|webhook| webhook.client_config.ca_bundle.as_ref() == Some(&bundle)) => {}
            Ok(_) => {
                // If this fails the process ends, and the kubelet's backoff spaces the attempts.
                let patched = timeout(DEADLINE * 5, api.patch(NAME, &PatchParams::default(), &patch)).await;
                patched.context("the API server does not answer")?.context("cannot publish the webhook's CA")?;
                tracing::info!("published the CA");
                // A twin on a node that was given up for lost would publish its own in permit.
                sleep(DEADLINE).await;
            }
            Err(error) => tracing::warn!("cannot watch the ValidatingWebhookConfiguration: {error}"),
        }
    }
    bail!("the watch ended")
}
