//! Calls to the API server, and what their errors mean.

use std::time::Duration;

use howdah_planner::model::kind::{Key, Kind};
use kube::api::{ApiResource, DynamicObject};
use kube::{Api, Client, Resource};
use serde_json::{Value, json};

pub const DEADLINE: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}", describe(.0))]
    Kube(kube::Error),
    #[error("the API server did not answer within {DEADLINE:?}")]
    Timeout,
    #[error("cannot write {0}: {1}")]
    Write(Key, Box<Error>),
    #[error("it is too early to tell why the cluster was deleted")]
    TooEarly,
}

fn describe(error: &kube::Error) -> String {
    match error {
        kube::Error::Api(status) => format!("{} ({})", status.message, status.code),
        other => other.to_string(),
    }
}

impl From<kube::Error> for Error {
    fn from(error: kube::Error) -> Self {
        Self::Kube(error)
    }
}

impl Error {
    pub fn status(&self) -> Option<&kube::core::Status> {
        match self {
            Self::Kube(kube::Error::Api(status)) => Some(status),
            Self::Write(_, cause) => cause.status(),
            Self::Kube(_) | Self::Timeout | Self::TooEarly => None,
        }
    }

    /// The write was based on a snapshot that no longer holds.
    pub fn is_stale(&self) -> bool {
        matches!(self, Self::TooEarly) || self.status().is_some_and(|status| matches!(status.code, 404 | 409))
    }

    /// Any cluster's pass would have met with it. A write that hangs or gets a 500 after the reads have worked is more
    /// likely an admission webhook's doing. If it is not, the Lease cannot be renewed either, and the count of failures
    /// ends with the leader's term.
    pub fn is_outage(&self) -> bool {
        match self {
            Self::Write(_, cause) => !matches!(**cause, Self::Timeout) && cause.is_outage(),
            Self::Kube(kube::Error::Api(status)) => matches!(status.code, 401 | 429 | 502..=504),
            Self::Kube(kube::Error::SerdeError(_)) | Self::TooEarly => false,
            Self::Kube(_) | Self::Timeout => true,
        }
    }
}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Error> {
    Ok(tokio::time::timeout(DEADLINE, request).await.map_err(|_| Error::Timeout)??)
}

/// For one [part](Scope::parts) of the scope.
pub fn api<K>(client: &Client, part: Option<&str>, kind: Kind) -> Api<K>
where
    K: Resource<DynamicType = ApiResource, Scope = kube::core::DynamicResourceScope>,
{
    match part {
        Some(namespace) => Api::namespaced_with(client.clone(), namespace, &kind.resource()),
        None => Api::all_with(client.clone(), &kind.resource()),
    }
}

pub async fn read(client: &Client, namespace: &str, key: &Key) -> Result<Option<Value>, Error> {
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), namespace, &key.kind.resource());
    Ok(call(api.get_opt(&key.name)).await?.map(|object| json!(object)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_what_is_particular_to_a_cluster_counts_against_it() {
        let answer =
            |code| Error::Kube(kube::Error::Api(kube::core::Status::failure("no", "").with_code(code).boxed()));
        let write = |cause| Error::Write(Kind::Service.named("shop-rw"), Box::new(cause));
        let unreachable = || Error::Kube(kube::Error::Service("connection refused".into()));
        for error in [unreachable(), write(unreachable()), Error::Timeout, answer(429), write(answer(503))] {
            assert!(error.is_outage(), "{error}");
        }
        let unreadable = Error::Kube(kube::Error::SerdeError(serde_json::from_str::<u8>("-1").unwrap_err()));
        for error in [write(Error::Timeout), write(answer(500)), answer(403), unreadable] {
            assert!(!error.is_outage() && !error.is_stale(), "{error}");
        }
        assert_eq!(write(answer(500)).to_string(), "cannot write Service shop-rw: no (500)");
    }
}
