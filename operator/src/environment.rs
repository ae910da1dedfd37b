//! The operator's own settings.

use anyhow::{Context, Result};

pub const AGENT_IMAGE: &str = "HOWDAH_AGENT_IMAGE";
pub const POSTGRES_IMAGE: &str = "HOWDAH_POSTGRES_IMAGE";
const CLUSTER_DOMAIN: &str = "HOWDAH_CLUSTER_DOMAIN";

#[derive(Clone, Debug)]
pub struct Environment {
    pub agent_image: String,
    /// For clusters that name no image.
    pub postgres_image: String,
    /// Such as `cluster.local`. Without it, names end in `.svc` and the pods' search path completes them.
    pub cluster_domain: Option<String>,
}

impl Environment {
    pub fn of_process() -> Result<Self> {
        let variable = |name| std::env::var(name).ok().filter(|value| !value.is_empty());
        let image = |name| variable(name).with_context(|| format!("{name} is not set: set it to the name of an image"));
        Ok(Self {
            agent_image: image(AGENT_IMAGE)?,
            postgres_image: image(POSTGRES_IMAGE)?,
            cluster_domain: variable(CLUSTER_DOMAIN)
                .or_else(|| domain_in(&std::fs::read_to_string("/etc/resolv.conf").ok()?)),
        })
    }

    /// The longest DNS name of a Service.
    pub fn service_host(&self, service: &str, namespace: &str) -> String {
        match &self.cluster_domain {
            Some(domain) => format!("{service}.{namespace}.svc.{domain}"),
            None => format!("{service}.{namespace}.svc"),
        }
    }
}

/// The kubelet writes `search NAMESPACE.svc.DOMAIN svc.DOMAIN DOMAIN`.
fn domain_in(resolv_conf: &str) -> Option<String> {
    let search = resolv_conf.lines().find_map(|line| line.strip_prefix("search"))?;
    let domain = search.split_whitespace().skip(1).find_map(|suffix| suffix.strip_prefix("svc."))?;
    Some(domain.trim_end_matches('.').to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cluster_domain_comes_from_the_search_path() {
        let conf = "nameserver 10.0.0.10\nsearch svc.svc.corp.example svc.corp.example. corp.example\n";
        assert_eq!(domain_in(conf).as_deref(), Some("corp.example"));
        assert_eq!(domain_in("search example.com\n"), None);
    }
}
