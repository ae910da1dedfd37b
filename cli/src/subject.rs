//! Which cluster, and which of its instances, a command line means.

use anyhow::{Context, Result, anyhow, bail, ensure};
use howdah_crds::{PostgresCluster, names};

use crate::deleted;
use crate::kubectl::{CLUSTERS, Kubectl};
use crate::output::listed;
use crate::snapshot::Snapshot;

#[derive(clap::Args)]
pub struct Cluster {
    /// The cluster. It can be left out if the namespace has only one
    #[arg(value_parser = name)]
    pub cluster: Option<String>,
}

#[derive(clap::Args)]
pub struct Instance {
    /// The cluster, or an instance of it. It can be left out if the namespace has only one
    #[arg(value_parser = name)]
    cluster: Option<String>,
    /// An instance, such as shop-2, its pod shop-2-0, or just 2
    #[arg(value_parser = name)]
    instance: Option<String>,
}

/// Also as `kubectl get --output name` prints it.
pub fn name(text: &str) -> Result<String, &'static str> {
    let name = text.trim().rsplit('/').next().unwrap_or_default();
    let is_plain = name.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9' | '-' | '.'));
    let is_name = is_plain && name.starts_with(|c: char| c.is_ascii_alphanumeric());
    is_name.then(|| name.to_owned()).ok_or("must be a name of lower-case letters, digits and hyphens, such as shop")
}

impl Cluster {
    pub async fn find(&self, kubectl: &Kubectl) -> Result<Snapshot> {
        let (snapshot, instance) = Instance { cluster: self.cluster.clone(), instance: None }.find(kubectl).await?;
        ensure!(instance.is_none(), "this verb is for a whole cluster: name {}, and not an instance", snapshot.name);
        Ok(snapshot)
    }
}

impl Instance {
    pub fn is_blank(&self) -> bool {
        self.cluster.is_none()
    }

    pub async fn find(&self, kubectl: &Kubectl) -> Result<(Snapshot, Option<String>)> {
        let word = self.cluster.as_deref();
        // Someone may be allowed to get one cluster, and not to list all.
        let named = if let Some(name) = word { kubectl.find(CLUSTERS, name).await? } else { None };
        let resource = if let Some(named) = named { named } else { search(kubectl, word).await? };
        let snapshot = Snapshot::of(kubectl, resource).await?;
        let instance = match (word.filter(|word| *word != snapshot.name), self.instance.as_deref()) {
            (Some(one), Some(other)) => bail!("name one instance, and not both {one} and {other}"),
            (one, other) => one.or(other).map(|word| instance(&snapshot, word)).transpose()?,
        };
        Ok((snapshot, instance))
    }

    pub async fn find_named(&self, kubectl: &Kubectl) -> Result<(Snapshot, String)> {
        let (snapshot, instance) = self.find(kubectl).await?;
        let instance = instance.with_context(|| format!("name an instance: {}", listed(snapshot.instances())))?;
        Ok((snapshot, instance))
    }
}

async fn search(kubectl: &Kubectl, word: Option<&str>) -> Result<PostgresCluster> {
    let all: Vec<PostgresCluster> = kubectl.get(&[CLUSTERS]).await?;
    let error = match choose(all.clone(), word) {
        Ok(chosen) => return Ok(chosen),
        Err(error) => error,
    };
    let mut gone = deleted::find(kubectl, &all).await;
    gone.retain(|name, _| word.map_or(all.is_empty(), |word| word == name || is_instance_of(name, word)));
    Err(if gone.is_empty() { error } else { anyhow!(Vec::from_iter(gone.into_values()).join("\n")) })
}

fn is_instance_of(cluster: &str, word: &str) -> bool {
    names::ordinal(cluster, names::instance_meant(cluster, word)).is_some()
}

/// `word` is no cluster's own name.
fn choose(mut all: Vec<PostgresCluster>, word: Option<&str>) -> Result<PostgresCluster> {
    let names: Vec<&str> = all.iter().filter_map(|cluster| cluster.metadata.name.as_deref()).collect();
    ensure!(!names.is_empty(), "this namespace has no cluster. Give --namespace: `kubectl get pgc -A` lists all.");
    let position = match word {
        None if names.len() == 1 => 0,
        None => bail!("name a cluster: {}", listed(&names)),
        Some(word) => {
            let unknown = || format!("this namespace has no cluster {word}. It has: {}", listed(&names));
            names.iter().position(|cluster| is_instance_of(cluster, word)).with_context(unknown)?
        }
    };
    Ok(all.swap_remove(position))
}

fn instance(snapshot: &Snapshot, word: &str) -> Result<String> {
    let (cluster, all) = (&snapshot.name, snapshot.instances());
    let meant = [names::instance_meant(cluster, word).to_owned(), format!("{cluster}-{word}")];
    let known = meant.into_iter().find(|name| all.contains(&name.as_str()));
    known.with_context(|| format!("{cluster} has no instance {word}. It has: {}", listed(&all)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::sample::healthy;

    #[test]
    fn an_instance_goes_by_its_name_its_pod_or_its_number() {
        for word in ["shop-2", "shop-2-0", "pod/shop-2-0", "2", " shop-2\r"] {
            assert_eq!(instance(&healthy(), &name(word).unwrap()).unwrap(), "shop-2");
        }
        let unknown = instance(&healthy(), "shop-4").unwrap_err();
        assert_eq!(unknown.to_string(), "shop has no instance shop-4. It has: shop-1, shop-2, shop-3");
        for word in ["", "Shop", "--all", "a,b", "pgc/"] {
            assert!(name(word).is_err(), "{word}");
        }
    }

    #[test]
    fn a_cluster_is_guessed_only_if_there_is_no_other() {
        let chosen = |names: &[&str], word| {
            let all = names.iter().map(|name| PostgresCluster::new(name, healthy().spec)).collect();
            choose(all, word).map_or_else(|error| error.to_string(), |cluster| cluster.metadata.name.unwrap())
        };
        assert_eq!(chosen(&["shop"], None), "shop");
        assert_eq!(chosen(&["blog", "shop"], Some("shop-12-0")), "shop");
        assert_eq!(chosen(&["blog", "shop"], None), "name a cluster: blog, shop");
        assert_eq!(chosen(&["shop"], Some("shoe")), "this namespace has no cluster shoe. It has: shop");
    }
}
