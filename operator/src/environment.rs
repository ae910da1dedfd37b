//! Reads the operator's own settings.

use anyhow::{Context, Result};
use howdah_contract::operator::env::{AGENT_IMAGE, CLUSTER_DOMAIN, POOLER_IMAGE, POSTGRES_IMAGE, image_variable};
use howdah_contract::pod::env;
use howdah_crds::image::MAJORS;
use howdah_planner::model::environment::Environment;

pub fn of_process() -> Result<Environment> {
    let variable = |name: &str| std::env::var(name).ok().filter(|value| !value.is_empty());
    let image = |name| variable(name).with_context(|| format!("{name} is not set: set it to the name of an image"));
    Ok(Environment {
        agent_image: image(AGENT_IMAGE)?,
        postgres_image: image(POSTGRES_IMAGE)?,
        major_images: MAJORS.filter_map(|major| Some((major, variable(&image_variable(major))?))).collect(),
        pooler_image: image(POOLER_IMAGE)?,
        namespace: variable(env::NAMESPACE),
        cluster_domain: variable(CLUSTER_DOMAIN)
            .or_else(|| domain_in(&std::fs::read_to_string("/etc/resolv.conf").ok()?)),
    })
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
