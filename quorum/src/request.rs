//! What a person can ask of a cluster's agents.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use crate::{Epoch, Instance};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Verb {
    /// Hand over to this standby.
    Switchover,
    /// Have this instance open an election without a read quorum, which can lose acknowledged commits.
    Force,
}

impl Verb {
    pub const ALL: [Self; 2] = [Self::Switchover, Self::Force];

    /// The annotation on the record's ConfigMap that carries the request.
    pub fn annotation(self) -> &'static str {
        match self {
            Self::Switchover => "howdah.dev/switchover",
            Self::Force => "howdah.dev/promote-accept-data-loss",
        }
    }
}

/// Written `INSTANCE@EPOCH`. Carrying it out ends the epoch, so it acts once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Request {
    pub instance: Instance,
    pub epoch: Epoch,
}

pub type Requests = BTreeMap<Verb, Request>;

/// On the record's ConfigMap: why a primary removed a request. The operator turns it into an event.
pub const REFUSAL_ANNOTATION: &str = "howdah.dev/refused";

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    #[error("that epoch has not begun. Name the present one, which is in status.epoch")]
    FutureEpoch,
    #[error("the primary is alive. Ask for a switchover instead")]
    PrimaryIsAlive,
    #[error("that instance is the primary already")]
    IsThePrimary,
    #[error("that is no voter that streams, or too few voters answer. See status.instances")]
    NoCandidate,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("must name an instance and the cluster's present epoch, such as shop-2@4")]
pub struct RequestError;

impl FromStr for Request {
    type Err = RequestError;

    fn from_str(text: &str) -> Result<Self, RequestError> {
        let (instance, epoch) = text.split_once('@').filter(|(name, _)| !name.trim().is_empty()).ok_or(RequestError)?;
        Ok(Self { instance: instance.trim().into(), epoch: Epoch(epoch.trim().parse().map_err(|_| RequestError)?) })
    }
}

impl fmt::Display for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.instance, self.epoch)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_request_needs_both_its_instance_and_its_epoch() {
        assert_eq!(" shop-2 @ 14\n".parse::<Request>().unwrap().to_string(), "shop-2@14");
        for text in ["", "shop-2", "shop-2@", "@4", "shop-2@-1", "shop-2@4@5"] {
            assert_eq!(text.parse::<Request>(), Err(RequestError), "{text}");
        }
    }
}
