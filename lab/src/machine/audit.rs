//! What an API server's audit log says that service accounts have asked of it.

use std::fmt;

use anyhow::Result;
use serde_json::Value;

use crate::api::Object;
use crate::host::AUDIT_LOG;
use crate::machine::Lab;
use crate::topology::Host;

pub const OPERATOR_ACCOUNT: &str = "howdah-system:howdah";

pub struct Request {
    /// Its namespace, a colon, and its name.
    pub account: String,
    pub verb: String,
    pub path: String,
}

impl Request {
    pub fn is_read(&self) -> bool {
        matches!(self.verb.as_str(), "get" | "list")
    }

    pub fn is_write(&self) -> bool {
        !self.is_read() && self.verb != "watch"
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {} {}", self.account, self.verb, self.path)
    }
}

/// Leaves out the operator's own Lease, and a line that was cut at either end of `log`.
pub fn requests(log: &str) -> Vec<Request> {
    let events = log.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
    let requests = events.map(|event| Request {
        account: event.text("/user/username").trim_start_matches("system:serviceaccount:").to_owned(),
        verb: event.text("/verb").to_owned(),
        path: event.text("/requestURI").to_owned(),
    });
    let lease = "/apis/coordination.k8s.io/v1/namespaces/howdah-system/leases";
    requests.filter(|it| it.account != OPERATOR_ACCOUNT || !it.path.starts_with(lease)).collect()
}

/// A place in a log.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Mark(pub u64);

impl Lab {
    pub async fn audit_mark(&self) -> Result<Mark> {
        Ok(Mark(self.exec(Host::CONTROL_PLANE, "stat --format %s").arg(AUDIT_LOG).output().await?.parse()?))
    }

    /// The lab logs no reads.
    pub async fn writes_since(&self, Mark(offset): Mark) -> Result<Vec<Request>> {
        let tail = self.exec(Host::CONTROL_PLANE, &format!("tail --bytes +{}", offset + 1)).arg(AUDIT_LOG);
        Ok(requests(&tail.output().await?))
    }
}
