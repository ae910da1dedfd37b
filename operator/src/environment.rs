//! The operator's own settings.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use howdah_contract::pod::env;
use howdah_crds::image::{self, MAJORS};

pub const AGENT_IMAGE: &str = "HOWDAH_AGENT_IMAGE";
pub const POSTGRES_IMAGE: &str = "HOWDAH_POSTGRES_IMAGE";
pub const POOLER_IMAGE: &str = "HOWDAH_POOLER_IMAGE";
const CLUSTER_DOMAIN: &str = "HOWDAH_CLUSTER_DOMAIN";

/// The variable that names the image for clusters of one major version.
pub fn image_variable(major: u32) -> String {
    format!("HOWDAH_POSTGRES_{major}_IMAGE")
}

#[derive(Clone, Debug)]
pub struct Environment {
    pub agent_image: String,
    /// For new clusters that name neither an image nor a version.
    pub postgres_image: String,
    /// By major version, for other clusters that name no image.
    pub major_images: BTreeMap<u32, String>,
    /// For poolers that name none.
    pub pooler_image: String,
    /// The operator's own. Without it, network policies admit an operator from any.
    pub namespace: Option<String>,
    /// Such as `cluster.local`. Without it, names end in `.svc` and the pods' search path completes them.
    pub cluster_domain: Option<String>,
}

impl Environment {
    pub fn of_process() -> Result<Self> {
        let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
        let image = |name| variable(name).with_context(|| format!("{name} is not set: set it to the name of an image"));
        Ok(Self {
            agent_image: image(AGENT_IMAGE)?,
            postgres_image: image(POSTGRES_IMAGE)?,
            major_images: MAJORS.filter_map(|major| Some((major, variable(&image_variable(major))?))).collect(),
            pooler_image: image(POOLER_IMAGE)?,
            namespace: variable(env::NAMESPACE),
            cluster_domain: variable(CLUSTER_DOMAIN)
                .or_else(|| domain_in(&std::fs::read_to_string("/etc/resolv.conf").ok()?)),
        })
    }

    /// One that is known to be of another version is passed over, since one Kustomize `newTag` changes them all.
    pub fn image_of(&self, major: u32) -> Option<&str> {
        if self.default_major() == major {
            return Some(&self.postgres_image);
        }
        let fits = |it: &&String| **it != self.postgres_image && image::major_version(it).is_none_or(|it| it == major);
        self.major_images.get(&major).filter(fits).map(String::as_str)
    }

    /// If its tag tells nothing, the default image is of the newest version that names it too, or of the newest of all.
    fn default_major(&self) -> u32 {
        let namesake = self.major_images.iter().rfind(|(_, image)| **image == self.postgres_image);
        image::major_version(&self.postgres_image).or(namesake.map(|(major, _)| *major)).unwrap_or(*MAJORS.end())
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
    fn a_version_never_gets_the_image_of_another() {
        let found = |default: &str, images: &[(u32, &str)]| {
            let environment = Environment {
                agent_image: "howdah".into(),
                postgres_image: default.into(),
                major_images: images.iter().map(|(major, image)| (*major, (*image).into())).collect(),
                pooler_image: "pgbouncer".into(),
                namespace: None,
                cluster_domain: None,
            };
            Vec::from_iter(MAJORS.map(|major| environment.image_of(major).unwrap_or("-"))).join(" ")
        };
        let images = [(15, "mirror/db:old"), (16, "postgres:18.6"), (17, "postgres:17.1"), (18, "postgres:18.6")];
        assert_eq!(found("postgres:17.10", &images), "- mirror/db:old - postgres:17.10 postgres:18.6");
        assert_eq!(found("db:new", &images[2..]), "- - - postgres:17.1 db:new");
        assert_eq!(found("db:17", &[(17, "db:17"), (18, "db:18")]), "- - - db:17 db:18");
        assert_eq!(
            found("postgres:latest", &[(17, "postgres:latest"), (18, "postgres:latest")]),
            "- - - - postgres:latest"
        );
    }

    #[test]
    fn the_cluster_domain_comes_from_the_search_path() {
        let conf = "nameserver 10.0.0.10\nsearch svc.svc.corp.example svc.corp.example. corp.example\n";
        assert_eq!(domain_in(conf).as_deref(), Some("corp.example"));
        assert_eq!(domain_in("search example.com\n"), None);
    }
}
