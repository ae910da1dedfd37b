//! How the operator is asked to run.

use std::collections::BTreeSet;
use std::net::SocketAddr;

use clap::value_parser;
use howdah_crds::names;

/// Each takes 19 watches.
const MOST_NAMESPACES: usize = 50;

#[derive(clap::Args, Clone, Debug)]
pub struct Options {
    /// Reconcile every cluster until nothing is left to do, and exit.
    #[arg(long)]
    pub once: bool,
    /// With --once, leave what is unfinished after so many seconds to the next run.
    #[arg(long, value_name = "SECONDS", env = "HOWDAH_ONCE_TIMEOUT", default_value_t = 240)]
    #[arg(value_parser = value_parser!(u32).range(1..=86_400))]
    pub once_timeout: u32,
    /// See only to these namespaces, and read nothing outside them. Empty means the whole Kubernetes cluster.
    #[arg(long, value_name = "A,B", env = "HOWDAH_NAMESPACES", default_value = "", value_parser = Scope::parse)]
    pub namespaces: Scope,
    /// How many clusters to work on at once.
    #[arg(long, value_name = "N", env = "HOWDAH_CONCURRENCY", default_value_t = 16)]
    #[arg(value_parser = value_parser!(u16).range(1..=256))]
    pub concurrency: u16,
    /// Where to serve /healthz, /readyz and /metrics [default: port 8080 of every address].
    #[arg(long, value_name = "IP:PORT", env = "HOWDAH_LISTEN")]
    pub listen: Option<SocketAddr>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Scope {
    Everywhere,
    /// Roles are all that the operator has, so it reads no Node, StorageClass, Namespace or CRD.
    Within(BTreeSet<String>),
}

impl Scope {
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.trim().is_empty() {
            return Ok(Self::Everywhere);
        }
        let all: BTreeSet<String> = text.split(',').map(|name| name.trim().to_owned()).collect();
        match all.iter().find(|name| !names::is_namespace(name)) {
            Some(name) => Err(format!("{name:?} cannot be the name of a namespace: give names with commas between")),
            None if all.len() > MOST_NAMESPACES => {
                Err(format!("at most {MOST_NAMESPACES} can be named: run Howdah for the whole cluster instead"))
            }
            None => Ok(Self::Within(all)),
        }
    }

    /// What has to be listed or watched, one by one. None stands for all namespaces.
    pub fn parts(&self) -> Vec<Option<&str>> {
        match self {
            Self::Everywhere => vec![None],
            Self::Within(all) => all.iter().map(|name| Some(name.as_str())).collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_mistyped_list_of_namespaces_is_refused_and_never_taken_for_all() {
        assert_eq!(Scope::parse(" "), Ok(Scope::Everywhere));
        assert_eq!(Scope::parse("b, a,b").unwrap().parts(), [Some("a"), Some("b")]);
        let too_many = (0..=MOST_NAMESPACES).map(|n| format!("n{n}")).collect::<Vec<_>>().join(",");
        for text in [",", "a,", "a b", "*", "Sales", "a/b", &"a".repeat(64), &too_many] {
            assert!(Scope::parse(text).is_err(), "{text}");
        }
    }
}
