//! Which images a cluster runs.

use howdah_contract::settings::Settings;
use howdah_crds::cluster::Updates;
use howdah_crds::{PostgresClusterSpec, image};

use super::environment::Environment;
use super::leadership::{Leadership, established_version, version_in_status};
use super::snapshot::Snapshot;

pub struct Images {
    pub agent: String,
    /// The one that PostgreSQL is to run from.
    pub running: String,
    /// The one for Jobs and copies. A new one gets there only once all instances run it, or the data is upgraded.
    pub proven: String,
    /// The data's version, if the spec asks for a later one.
    pub outdated_version: Option<u32>,
    /// None also if there is no image of that version.
    pub upgrade: Option<Upgrade>,
}

/// A major upgrade that the spec asks for, and that is not done.
pub struct Upgrade {
    pub from: u32,
    pub to: u32,
    pub old_image: String,
}

impl Images {
    pub fn new(snapshot: &Snapshot, environment: &Environment, settings: &Settings, leadership: &Leadership) -> Self {
        let status = &snapshot.status;
        let agent = match (settings.agent_updates, &status.agent_image) {
            (Updates::Pinned, Some(pinned)) => pinned,
            _ => &environment.agent_image,
        };
        let outdated_version = leadership.major_version.filter(|data| Some(*data) < settings.version);
        let upgrade = outdated_version.zip(settings.version).and_then(|(from, to)| {
            Some(Upgrade { from, to, old_image: for_version(snapshot, environment, from)?.to_owned() })
        });
        let running = upgrade.as_ref().map_or(&settings.image, |upgrade| &upgrade.old_image);
        let lags = leadership.upgraded_to().is_some() && version_in_status(snapshot) < leadership.major_version;
        let proven = match &status.image {
            Some(image) if status.established && !lags => image,
            _ => running,
        };
        Self { agent: agent.clone(), running: running.clone(), proven: proven.clone(), outdated_version, upgrade }
    }
}

/// The image of a spec that names none. None if the operator has none of its version.
pub fn default_image<'a>(
    snapshot: &'a Snapshot,
    environment: &'a Environment,
    spec: &PostgresClusterSpec,
    pinned: &'a str,
    data: Option<u32>,
) -> Option<&'a str> {
    let (asked, follows) = (spec.postgres.major_version(), spec.image_updates == Some(Updates::Follow));
    let Some(wanted) = asked.or(data) else {
        return Some(if follows { &environment.postgres_image } else { pinned });
    };
    let has = established_version(snapshot).or(image::major_version(pinned));
    let pinned = has.map_or(asked.is_none(), |has| has == wanted).then_some(pinned);
    if follows { environment.image_of(wanted).or(pinned) } else { pinned.or(environment.image_of(wanted)) }
}

/// An image for data of this version: the last that the cluster ran, or else the operator's.
pub fn for_version<'a>(snapshot: &'a Snapshot, environment: &'a Environment, major: u32) -> Option<&'a str> {
    let status = &snapshot.status;
    let has = |name: &&str| established_version(snapshot).or(image::major_version(name));
    let former = status.former_images.get(&major.to_string()).map(String::as_str);
    status.image.as_deref().filter(|name| has(name) == Some(major)).or(former).or(environment.image_of(major))
}
