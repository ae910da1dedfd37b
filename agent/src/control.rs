//! All that an agent needs of the Kubernetes API.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::time::Duration;

use anyhow::Result;
use futures::stream::BoxStream;
use howdah_contract::config::AgentConfig;
use howdah_crds::status::Role;
use howdah_quorum::{Epoch, Record, Requests, Serial, Verb};
use tokio::time::timeout;

/// The entries of a Secret or a ConfigMap.
pub type SecretData = BTreeMap<String, Vec<u8>>;

/// What an instance's PersistentVolumeClaim says of its volume.
pub struct Claim {
    /// Differs between a volume and any copy of it. It covers the volume for WAL too.
    pub uid: String,
    /// The last count that was given to [`ControlPlane::note_stops`].
    pub stops: u64,
}

/// How the endpoints of the Service for writers were found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Endpoints {
    /// The Service does not select this instance.
    Elsewhere,
    Right,
    Written,
}

#[tonic::async_trait]
pub trait SecretSource: Send + Sync + 'static {
    /// None if there is no such Secret. The caller sets the deadline.
    async fn secret(&self, name: &str) -> Result<Option<SecretData>>;
}

/// The caller puts a deadline on every call.
#[tonic::async_trait]
pub trait ControlPlane: SecretSource {
    /// `NAMESPACE/NAME`, as this pod has it.
    fn cluster(&self) -> String;

    async fn claim(&self) -> Result<Claim>;

    async fn note_stops(&self, count: u64) -> Result<()>;

    /// A consistent read.
    async fn read(&self) -> Result<Record>;

    /// Stores `to` if the stored record has serial `from` and is of its incarnation, or being upgraded into that.
    /// Otherwise returns the stored one.
    async fn swap(&self, from: Serial, to: &Record) -> Result<Option<Record>>;

    /// None if there is no such ConfigMap.
    async fn config_map(&self, name: &str) -> Result<Option<SecretData>>;

    /// The entries of `NAME-passwords`.
    async fn passwords(&self) -> Result<SecretData>;

    /// The entries of `NAME-drills`.
    async fn drills(&self) -> Result<SecretData>;

    /// Sends the writers of `NAME-rw`, or of this Service, to this instance, unless they have been sent to the primary
    /// of a later epoch.
    async fn route(&self, service: Option<&str>, epoch: Epoch) -> Result<()>;

    /// Makes this pod the endpoint of that Service, if the Service selects it.
    async fn mend_endpoints(&self, service: Option<&str>) -> Result<Endpoints>;

    /// Makes a pod unready, if it has this address, or undoes that.
    async fn mark(&self, pod: &str, address: IpAddr, is_back: bool) -> Result<()>;

    /// Lists `silent` on that Service, unless they are listed already and none of `answering` is.
    async fn declare_silent(
        &self,
        service: Option<&str>,
        silent: &BTreeSet<IpAddr>,
        answering: &BTreeSet<IpAddr>,
    ) -> Result<()>;

    /// Gives this instance's pod the label of this role.
    async fn label(&self, role: Role) -> Result<()>;

    /// Uses this token in place of the pod's own, until that is renewed.
    fn use_token(&self, token: String);

    /// Sends those writers to nobody, if they are sent to this instance. Returns whether they were.
    async fn withdraw(&self, service: Option<&str>) -> Result<bool>;

    /// Removes a request, and leaves the reason in its place.
    async fn dismiss(&self, verb: Verb, why: &str) -> Result<()>;

    fn records(&self) -> BoxStream<'static, (Record, Requests)>;

    fn configs(&self) -> BoxStream<'static, AgentConfig>;
}

pub const API_DEADLINE: Duration = Duration::from_secs(3);
pub async fn within_deadline<T>(what: &str, request: impl Future<Output = Result<T>>) -> Option<T> {
    let result = timeout(API_DEADLINE, request).await.map_err(Into::into).flatten();
    result.map_err(|error| tracing::warn!("cannot {what}: {error}")).ok()
}
