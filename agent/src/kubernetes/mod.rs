//! The [`ControlPlane`] of a real cluster.

mod endpoints;

use std::collections::BTreeSet;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use futures::StreamExt;
use futures::stream::BoxStream;
use howdah_contract::config::AgentConfig;
use howdah_contract::pod;
use howdah_crds::names;
use howdah_crds::status::Role;
use howdah_quorum::{Epoch, Incarnation, REFUSAL_ANNOTATION, Record, Request, Requests, Serial, Verb};
use k8s_openapi::api::core::v1::{ConfigMap, PersistentVolumeClaim, Pod, Secret, Service};
use kube::api::{PartialObjectMeta, Patch, PatchParams};
use kube::client::ClientBuilder;
use kube::runtime::{WatchStreamExt, watcher};
use kube::{Api, Client, ResourceExt};
use serde_json::json;
use tower::util::MapRequestLayer;

use crate::control::{Claim, ControlPlane, Endpoints, SecretData, SecretSource};
use crate::token::Token;

/// The API server ends a watch after this many seconds, so a longer silence means that the connection is dead.
const WATCH_SECONDS: u32 = 120;
/// How often a write is tried when others keep changing the object's metadata.
const ATTEMPTS: usize = 3;

pub struct Kubernetes {
    client: Client,
    token: Token,
    namespace: String,
    cluster: String,
    instance: String,
    wal_claim: Option<String>,
    known: Known,
}

/// The resource version at which the record was last seen, which saves a read before a swap.
#[derive(Clone, Default)]
struct Known(Arc<Mutex<Option<(Incarnation, Serial, String)>>>);

impl Known {
    fn note(&self, map: &ConfigMap) -> Result<(Record, String)> {
        let record = Record::from_json(entry(map, pod::RECORD_KEY)?)?;
        let version = map.resource_version().context("the record has no resourceVersion")?;
        let known = (record.incarnation.clone(), record.serial, version.clone());
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(known);
        Ok((record, version))
    }

    fn take(&self, incarnation: &Incarnation, serial: Serial) -> Option<String> {
        let known = self.0.lock().unwrap_or_else(PoisonError::into_inner).take()?;
        (known.0 == *incarnation && known.1 == serial).then_some(known.2)
    }
}

fn selected(service: &Service) -> Option<&String> {
    service.spec.as_ref()?.selector.as_ref()?.get(names::INSTANCE_LABEL)
}

fn entry<'a>(map: &'a ConfigMap, key: &str) -> Result<&'a str> {
    let value = map.data.as_ref().and_then(|data| data.get(key));
    value.map(String::as_str).with_context(|| format!("ConfigMap {} has no key {key}", map.name_any()))
}

fn requests(cluster: &str, map: &ConfigMap) -> Requests {
    let request = |verb: Verb| {
        let request = map.annotations().get(verb.annotation())?.parse::<Request>();
        let request = request.map_err(|error| tracing::warn!("ignoring {}, which {error}", verb.annotation())).ok()?;
        Some((verb, Request { instance: names::instance_meant(cluster, &request.instance.0).into(), ..request }))
    };
    Verb::ALL.into_iter().filter_map(request).collect()
}

/// Turns the loss of a compare-and-swap into `None`.
fn unless_conflict<T>(result: kube::Result<T>) -> Result<Option<T>> {
    match result {
        Err(kube::Error::Api(status)) if status.code == 409 => Ok(None),
        other => Ok(Some(other?)),
    }
}

pub(crate) fn client() -> Result<(Client, Token)> {
    let mut config = kube::Config::incluster().context("cannot find the pod's API token")?;
    config.connect_timeout = Some(Duration::from_secs(3));
    config.read_timeout = Some(Duration::from_secs(u64::from(WATCH_SECONDS) + 10));
    let token = Token::in_file(config.auth_info.token_file.take().context("the pod has no API token")?);
    let sent = token.clone();
    let authorize = MapRequestLayer::new(move |request| sent.authorize(request));
    Ok((ClientBuilder::try_from(config)?.with_layer(&authorize).build(), token))
}

pub(crate) async fn secret(client: &Client, namespace: &str, name: &str) -> Result<Option<SecretData>> {
    let secret = Api::<Secret>::namespaced(client.clone(), namespace).get_opt(name).await?;
    Ok(secret.map(|secret| secret.data.into_iter().flatten().map(|(key, value)| (key, value.0)).collect()))
}

impl Kubernetes {
    pub fn connect(namespace: &str, cluster: &str, instance: &str, wal_claim: Option<String>) -> Result<Self> {
        let (namespace, cluster, instance) = (namespace.to_owned(), cluster.to_owned(), instance.to_owned());
        let (client, token) = client()?;
        Ok(Self { client, token, namespace, cluster, instance, wal_claim, known: Known::default() })
    }

    /// `NAME-rw`, or the Service of this name.
    fn writers(&self, name: Option<&str>) -> (Api<Service>, String) {
        let name = name.map_or_else(|| names::read_write_service(&self.cluster), str::to_owned);
        (Api::namespaced(self.client.clone(), &self.namespace), name)
    }

    fn claims(&self) -> Api<PartialObjectMeta<PersistentVolumeClaim>> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    fn maps(&self) -> Api<ConfigMap> {
        Api::namespaced(self.client.clone(), &self.namespace)
    }

    async fn read_with_version(&self) -> Result<(Record, String)> {
        self.known.note(&self.maps().get(&names::leadership(&self.cluster)).await?)
    }

    fn watch<T: Send + 'static>(
        &self,
        name: String,
        decode: impl Fn(&ConfigMap) -> Result<T> + Send + 'static,
    ) -> BoxStream<'static, T> {
        let config = watcher::Config::default().fields(&format!("metadata.name={name}")).timeout(WATCH_SECONDS);
        let decoded = watcher(self.maps(), config).applied_objects().map(move |map| decode(&map?));
        let values = decoded.filter_map(move |value| {
            let value = value.map_err(|error| tracing::warn!(name, "cannot watch a ConfigMap: {error}"));
            async {
                if value.is_err() {
                    tokio::time::sleep(Duration::from_millis(rand::random_range(1000..3000))).await;
                }
                value.ok()
            }
        });
        values.boxed()
    }
}

#[tonic::async_trait]
impl SecretSource for Kubernetes {
    async fn secret(&self, name: &str) -> Result<Option<SecretData>> {
        secret(&self.client, &self.namespace, name).await
    }
}

#[tonic::async_trait]
impl ControlPlane for Kubernetes {
    fn cluster(&self) -> String {
        format!("{}/{}", self.namespace, self.cluster)
    }

    async fn claim(&self) -> Result<Claim> {
        let (mut uids, mut stops) = (Vec::new(), None);
        for name in [&self.instance].into_iter().chain(&self.wal_claim) {
            let claim = self.claims().get(name).await?;
            uids.push(claim.uid().context("the claim has no UID")?);
            stops = stops.or(claim.annotations().get(pod::STOPS_ANNOTATION).and_then(|text| text.parse().ok()));
        }
        Ok(Claim { uid: uids.join("+"), stops: stops.unwrap_or(0) })
    }

    async fn note_stops(&self, count: u64) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"annotations": {pod::STOPS_ANNOTATION: count.to_string()}}}));
        self.claims().patch(&self.instance, &PatchParams::default(), &patch).await?;
        Ok(())
    }

    async fn read(&self) -> Result<Record> {
        Ok(self.read_with_version().await?.0)
    }

    async fn swap(&self, from: Serial, to: &Record) -> Result<Option<Record>> {
        let is_kin =
            |stored: &Record| stored.incarnation == to.incarnation || stored.upgrading_into() == Some(&to.incarnation);
        for _ in 0..ATTEMPTS {
            let version = match self.known.take(&to.incarnation, from) {
                Some(version) => version,
                None => match self.read_with_version().await? {
                    (stored, version) if stored.serial == from && is_kin(&stored) => version,
                    (stored, _) => return Ok(Some(stored)),
                },
            };
            let patch = json!({"metadata": {"resourceVersion": version}, "data": {pod::RECORD_KEY: to.to_json()}});
            let written = self
                .maps()
                .patch(&names::leadership(&self.cluster), &PatchParams::default(), &Patch::Merge(patch))
                .await;
            if let Some(map) = unless_conflict(written)? {
                return self.known.note(&map).map(|_| None);
            }
        }
        bail!("the record's ConfigMap keeps changing")
    }

    async fn config_map(&self, name: &str) -> Result<Option<SecretData>> {
        Ok(self.maps().get_opt(name).await?.map(|map| {
            let texts = map.data.into_iter().flatten().map(|(key, text)| (key, text.into_bytes()));
            texts.chain(map.binary_data.into_iter().flatten().map(|(key, bytes)| (key, bytes.0))).collect()
        }))
    }

    async fn passwords(&self) -> Result<SecretData> {
        self.secret(&names::password_secret(&self.cluster)).await?.context("there is no such Secret")
    }

    async fn drills(&self) -> Result<SecretData> {
        Ok(self.config_map(&names::drills(&self.cluster)).await?.unwrap_or_default())
    }

    async fn route(&self, service: Option<&str>, epoch: Epoch) -> Result<()> {
        let (services, name) = self.writers(service);
        for _ in 0..ATTEMPTS {
            let service = services.get(&name).await?;
            let routed = service.annotations().get(pod::EPOCH_ANNOTATION).and_then(|text| text.parse().ok()).map(Epoch);
            if routed > Some(epoch) || (routed == Some(epoch) && selected(&service) == Some(&self.instance)) {
                return Ok(());
            }
            let patch = json!({
                "metadata": {"resourceVersion": service.resource_version(), "annotations": {pod::EPOCH_ANNOTATION: epoch.to_string()}},
                "spec": {"selector": {names::CLUSTER_LABEL: self.cluster, names::INSTANCE_LABEL: self.instance}},
            });
            if unless_conflict(services.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await)?.is_some() {
                return Ok(());
            }
        }
        bail!("Service {name} keeps changing")
    }

    async fn mend_endpoints(&self, service: Option<&str>) -> Result<Endpoints> {
        let (services, name) = self.writers(service);
        let listed = services.get(&name).await?.annotations().get(pod::SLICES_ANNOTATION).cloned();
        let slices = endpoints::Slices::read(&self.client, &self.namespace, &listed.unwrap_or_default()).await?;
        // This read comes after theirs, on which the writes are conditional. So they cannot undo a later primary's.
        if selected(&services.get(&name).await?) != Some(&self.instance) {
            return Ok(Endpoints::Elsewhere);
        }
        slices
            .lead_to(&endpoints::pods(&self.client, &self.namespace).get_status(&names::pod(&self.instance)).await?)
            .await
    }

    async fn mark(&self, pod: &str, address: IpAddr, is_back: bool) -> Result<()> {
        endpoints::mark(&endpoints::pods(&self.client, &self.namespace), pod, address, is_back).await
    }

    async fn declare_silent(
        &self,
        service: Option<&str>,
        silent: &BTreeSet<IpAddr>,
        answering: &BTreeSet<IpAddr>,
    ) -> Result<()> {
        let (services, name) = self.writers(service);
        let listed = pod::silent_addresses(services.get(&name).await?.annotations());
        if !listed.is_superset(silent) || !listed.is_disjoint(answering) {
            let text = silent.iter().map(IpAddr::to_string).reduce(|all, next| format!("{all},{next}"));
            let patch = json!({"metadata": {"annotations": {pod::SILENT_ANNOTATION: text}}});
            services.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        }
        Ok(())
    }

    async fn label(&self, role: Role) -> Result<()> {
        let patch = Patch::Merge(json!({"metadata": {"labels": {names::ROLE_LABEL: role}}}));
        let pods: Api<PartialObjectMeta<Pod>> = Api::namespaced(self.client.clone(), &self.namespace);
        pods.patch(&names::pod(&self.instance), &PatchParams::default(), &patch).await?;
        Ok(())
    }

    fn use_token(&self, token: String) {
        self.token.substitute(token);
    }

    async fn withdraw(&self, service: Option<&str>) -> Result<bool> {
        let (services, name) = self.writers(service);
        let Some(service) = services.get_opt(&name).await?.filter(|service| selected(service) == Some(&self.instance))
        else {
            return Ok(false);
        };
        let patch = json!({
            "metadata": {"resourceVersion": service.resource_version()},
            "spec": {"selector": {names::INSTANCE_LABEL: names::NO_INSTANCE}},
        });
        services.patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await?;
        Ok(true)
    }

    async fn dismiss(&self, verb: Verb, why: &str) -> Result<()> {
        let patch =
            Patch::Merge(json!({"metadata": {"annotations": {verb.annotation(): null, REFUSAL_ANNOTATION: why}}}));
        self.maps().patch(&names::leadership(&self.cluster), &PatchParams::default(), &patch).await?;
        Ok(())
    }

    fn records(&self) -> BoxStream<'static, (Record, Requests)> {
        let (known, cluster) = (self.known.clone(), self.cluster.clone());
        self.watch(names::leadership(&self.cluster), move |map| Ok((known.note(map)?.0, requests(&cluster, map))))
    }

    fn configs(&self) -> BoxStream<'static, AgentConfig> {
        let namespace = self.namespace.clone();
        self.watch(names::config_map(&self.cluster), move |map| {
            let config = crate::config::parse(entry(map, pod::CONFIG_KEY)?.as_bytes())?;
            let is_own = config.instances.values().all(|host| pod::is_in_namespace(host, &namespace));
            is_own.then_some(config).context("it was copied from another namespace, and waits for the operator")
        })
    }
}

#[cfg(test)]
mod tests {
    use futures::future::try_join_all;
    use howdah_lab::machine::LoneApi;
    use kube::api::PostParams;

    use super::*;

    fn after(record: &Record, founder: &str) -> Record {
        let mut next = record.clone();
        (next.serial, next.founder) = (Serial(record.serial.0 + 1), Some(founder.into()));
        next
    }

    #[tokio::test]
    #[ignore = "needs etcd and kube-apiserver: run ./dev test unit"]
    async fn an_api_server_lets_one_swap_of_each_record_win() -> Result<()> {
        let server = LoneApi::start().await?;
        let client = server.client().await?;
        let agents = ["shop-1", "shop-2", "shop-3"].map(|instance| Kubernetes {
            client: client.clone(),
            token: Token::in_file("/dev/null"),
            namespace: "kube-system".to_owned(),
            cluster: "shop".to_owned(),
            instance: instance.to_owned(),
            wal_claim: None,
            known: Known::default(),
        });
        let ([one, two, _], name) = (&agents, names::leadership("shop"));
        let edit = async |patch| one.maps().patch(&name, &PatchParams::default(), &Patch::Merge(patch)).await;
        let mut record = Record::new("a".into(), "shop-1".into());
        let map = json!({"metadata": {"name": name}, "data": {pod::RECORD_KEY: record.to_json()}});
        one.maps().create(&PostParams::default(), &serde_json::from_value(map)?).await?;

        for _ in 0..20 {
            let bids = agents.each_ref().map(|agent| (agent, after(&record, &agent.instance)));
            let answers = try_join_all(bids.iter().map(|(agent, bid)| agent.swap(record.serial, bid))).await?;
            record = one.read().await?;
            assert_eq!(bids.iter().filter(|(_, bid)| *bid == record).count(), 1);
            for ((_, bid), answer) in bids.iter().zip(answers) {
                assert_eq!(answer, (*bid != record).then(|| record.clone()), "only the winner is told that it won");
            }
        }

        edit(json!({"metadata": {"annotations": {"note": "no change of the record"}}})).await?;
        let next = after(&record, "shop-1");
        assert_eq!(one.swap(record.serial, &next).await?, None);
        assert_eq!(two.swap(record.serial, &after(&record, "shop-2")).await?, Some(next.clone()));

        let mut stranger = next.clone();
        stranger.incarnation = "b".into();
        edit(json!({"data": {pod::RECORD_KEY: stranger.to_json()}})).await?;
        assert_eq!(one.swap(next.serial, &after(&next, "shop-1")).await?, Some(stranger));
        Ok(())
    }
}
