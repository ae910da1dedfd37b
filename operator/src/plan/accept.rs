//! Chooses the spec in force: the one written, or the last one that was accepted.

use howdah_crds::backup_settings::Source;
use howdah_crds::cluster::Updates;
use howdah_crds::settings::{Flaws, Settings, given};
use howdah_crds::{PostgresClusterSpec, image, names};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Stall, StallReason};
use crate::environment::Environment;
use crate::seat;
use crate::snapshot::Snapshot;
use crate::view::View;

pub struct Verdict<'a> {
    /// None while no spec has been accepted.
    pub view: Option<View<'a>>,
    /// What `view` was made from.
    pub spec: Value,
    /// Why the spec as written is not in force.
    pub refusal: Option<Stall>,
}

pub fn accept<'a>(snapshot: &'a Snapshot, environment: &'a Environment) -> Verdict<'a> {
    let status = &snapshot.status;
    let pinned = status.image.as_deref().unwrap_or(&environment.postgres_image);
    let accepted = PostgresClusterSpec::deserialize(&status.accepted_spec).ok();
    let current = accepted.as_ref().and_then(|spec| view(snapshot, environment, spec, pinned).ok());
    // Taking a mistyped image out of the spec is a correction too.
    let is_untried = !status.established && accepted.is_some_and(|spec| given(&spec.image) == Some(pinned));
    let pinned = if is_untried { &environment.postgres_image } else { pinned };

    let refusal = match view(snapshot, environment, &snapshot.spec, pinned) {
        Ok(wanted) => match current.as_ref().and_then(|current| objection(&wanted, current)) {
            None => return Verdict { view: Some(wanted), spec: json!(snapshot.spec), refusal: None },
            refusal => refusal,
        },
        Err(flaws) if current.is_none() => Some(StallReason::InvalidSpec.because(flaws.to_string())),
        Err(flaws) => Some(StallReason::InvalidSpec.because(format!("{flaws} The edit changed nothing."))),
    };
    Verdict { view: current, spec: status.accepted_spec.clone(), refusal }
}

/// The data's major version and the image's, where both are known and differ.
fn other_major(snapshot: &Snapshot, image: &str) -> Option<(i32, i32)> {
    let data = snapshot.status.postgres_version.filter(|_| snapshot.status.established);
    data.zip(image::major_version(image)).filter(|(data, image)| data != image)
}

fn view<'a>(
    snapshot: &'a Snapshot,
    environment: &'a Environment,
    spec: &PostgresClusterSpec,
    pinned: &str,
) -> Result<View<'a>, Flaws> {
    let newest = &environment.postgres_image;
    let follows = spec.image_updates == Some(Updates::Follow) && other_major(snapshot, newest).is_none();
    let settings = Settings::check(spec, if follows { newest } else { pinned })?;
    let record = snapshot.record().and_then(Result::ok);
    let (instances, rivals) = seat::assign(snapshot, settings.instances, record.as_ref());
    let view = View { snapshot, environment, spec: spec.clone(), settings, instances, rivals, record };
    view.check_templates()?;
    let mut flaws = Flaws::default();
    if matches!(&view.settings.source, Source::Clone(source) if *source == snapshot.name) {
        flaws.add("spec.bootstrap.clone.cluster", "names this cluster itself: name the one to copy");
    }
    if view.settings.repository_claim().is_some_and(|claim| names::ordinal(&snapshot.name, claim).is_some()) {
        flaws.add("spec.backup.repository.volumeClaim", "has the name of an instance's claim: use another");
    }
    flaws.or(view)
}

/// Why a valid spec does not fit the data.
fn objection(wanted: &View, current: &View) -> Option<Stall> {
    let (new, old) = (&wanted.settings, &current.settings);
    if wanted.has_been_founded() && new.initdb != old.initdb {
        return Some(StallReason::EditNotApplied.because(
            "The edit changed nothing, because initdb has already run. Revert spec.postgres.initdb, or delete the \
             cluster and its PersistentVolumeClaims to start again with no data.",
        ));
    }
    let (data, image) = other_major(wanted.snapshot, &new.image).filter(|_| new.image != old.image)?;
    Some(StallReason::InvalidSpec.because(format!(
        "spec.image names PostgreSQL {image}, and the data is of {data}: use an image of {data}. The edit changed nothing."
    )))
}
