//! Which major version the data has, and which images follow from that.

use howdah_crds::PostgresClusterSpec;
use howdah_crds::cluster::Updates;
use howdah_crds::image;
use howdah_quorum::Record;

use crate::environment::Environment;
use crate::snapshot::{Answer, Snapshot};

/// The version that `status.image` has, once the cluster has been Ready.
pub fn in_status(snapshot: &Snapshot) -> Option<u32> {
    snapshot.status.postgres_version.and_then(|version| version.try_into().ok())
}

/// Also that of data which is yet to be restored or cloned.
pub fn of_data(snapshot: &Snapshot, record: Option<&Record>) -> Option<u32> {
    let known = record.and_then(Record::upgraded_to).max(in_status(snapshot).filter(|_| snapshot.status.established));
    let of = |answer: &Answer| answer.data_version.or(answer.major_version().filter(|_| answer.has_data));
    let primary = record.and_then(|record| snapshot.answers.get(&record.primary.as_ref()?.instance.0));
    let told = || primary.and_then(of).or(snapshot.answers.values().filter_map(of).max());
    known.or_else(told).or(in_status(snapshot))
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
    let has = in_status(snapshot).filter(|_| snapshot.status.established).or(image::major_version(pinned));
    let pinned = has.map_or(asked.is_none(), |has| has == wanted).then_some(pinned);
    if follows { environment.image_of(wanted).or(pinned) } else { pinned.or(environment.image_of(wanted)) }
}

/// An image for data of this version: the last that the cluster ran, or else the operator's.
pub fn image_for<'a>(snapshot: &'a Snapshot, environment: &'a Environment, major: u32) -> Option<&'a str> {
    let status = &snapshot.status;
    let has = |name: &&str| in_status(snapshot).filter(|_| status.established).or(image::major_version(name));
    let former = status.former_images.get(&major.to_string()).map(String::as_str);
    status.image.as_deref().filter(|name| has(name) == Some(major)).or(former).or(environment.image_of(major))
}
