//! The subcommands `manifest` and `generate`.

use std::collections::BTreeSet;
use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use howdah_crds::names;
use howdah_crds::schedule::Cron;

use crate::values::Image;
use crate::{NAMESPACE, Values, files, manifest};

#[derive(clap::Args)]
pub struct Manifest {
    /// Serve only these namespaces, with a Role in each and no ClusterRole
    #[arg(long, value_name = "A,B", value_delimiter = ',', value_parser = namespace)]
    namespaces: Vec<String>,
    /// Run as a CronJob that reconciles everything and exits, and not as a Deployment
    #[arg(long)]
    once: bool,
    /// When that CronJob runs [default: every 5 minutes]
    #[arg(long, requires = "once", value_name = "CRON", value_parser = Cron::parse)]
    schedule: Option<Cron>,
    /// Add the admission webhook, which refuses mistyped parameters and warns of risky choices
    #[arg(long)]
    webhook: bool,
    /// Leave out the DaemonSet that ends connections to a lost node, which alone needs privileges
    #[arg(long)]
    without_resetter: bool,
    /// Where the operator runs. Any but the default must exist.
    #[arg(long, value_name = "NAME", default_value = NAMESPACE, value_parser = namespace)]
    own_namespace: String,
    /// Howdah's image. With no tag it gets this version's.
    #[arg(long, value_parser = image)]
    image: Option<Image>,
    /// Leave out the CustomResourceDefinitions, for an administrator to install
    #[arg(long)]
    without_crds: bool,
}

impl Manifest {
    pub fn text(self) -> Result<String> {
        let mut values = with_image(self.image);
        values.namespaces = BTreeSet::from_iter(self.namespaces).into_iter().collect();
        ensure!(values.namespaces.len() <= 50, "--namespaces takes at most 50: serve the whole cluster instead");
        values.once.enabled = self.once;
        values.once.schedule = self.schedule.map_or(values.once.schedule, |cron| cron.as_str().to_owned());
        values.resetter.enabled = !self.without_resetter;
        values.webhook.enabled = self.webhook;
        values.crds.install = !self.without_crds;
        manifest(&self.own_namespace, &values)
    }
}

#[derive(clap::Args)]
pub struct Generate {
    /// The top of a checkout, or any other folder
    #[arg(default_value = ".")]
    folder: PathBuf,
    /// Howdah's image. With no tag it gets this version's.
    #[arg(long, value_parser = image)]
    image: Option<Image>,
}

impl Generate {
    /// Returns the paths of the files that it changed, a line each.
    pub fn write(self) -> Result<String> {
        let mut changed = String::new();
        for (name, text) in files(&with_image(self.image))? {
            let path = self.folder.join(&name);
            if fs::read_to_string(&path).is_ok_and(|present| present == text) {
                continue;
            }
            let written = path.parent().map_or(Ok(()), fs::create_dir_all).and_then(|()| fs::write(&path, text));
            written.with_context(|| format!("cannot write {}", path.display()))?;
            changed += &format!("{name}\n");
        }
        Ok(changed)
    }
}

fn with_image(image: Option<Image>) -> Values {
    let defaults = Values::default();
    Values { image: image.unwrap_or(defaults.image), ..defaults }
}

fn namespace(name: &str) -> Result<String, &'static str> {
    let advice = "a namespace's name has 1 to 63 lower-case letters, digits and inner hyphens";
    names::is_namespace(name).then(|| name.to_owned()).ok_or(advice)
}

fn image(text: &str) -> Result<Image, &'static str> {
    let (name, digest) = text.split_once('@').unwrap_or((text, ""));
    // A colon before a slash is that of the registry's port.
    let (repository, tag) = name.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((name, ""));
    let is_hash = |hash: &str| hash.len() == 64 && hash.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
    let is_valid = text.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c))
        && !repository.split('/').any(str::is_empty)
        && !name.ends_with(':')
        && (name == text || digest.strip_prefix("sha256:").is_some_and(is_hash));
    let [repository, tag, digest] = [repository, tag, digest].map(str::to_owned);
    let image = Image { repository, tag, digest, ..Values::default().image };
    is_valid.then_some(image).ok_or("write it as REPOSITORY, with :TAG and @sha256:DIGEST if you like")
}
