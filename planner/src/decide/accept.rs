//! Chooses the spec in force: the one written, or the last one that was accepted.

use howdah_contract::backup_settings::Source;
use howdah_contract::flaws::Flaws;
use howdah_contract::network;
use howdah_contract::settings::Settings;
use howdah_crds::status::ConditionType;
use howdah_crds::text::given;
use howdah_crds::{PostgresClusterSpec, image, names};
use serde::Deserialize;
use serde_json::{Value, json};

use super::stall::{Stall, StallReason};
use crate::model::environment::Environment;
use crate::model::instances::Instances;
use crate::model::leadership::{Leadership, version_in_status};
use crate::model::snapshot::Snapshot;
use crate::model::view::View;
use crate::model::{images, storage};
use crate::template;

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

    // Either outcome of an upgrade must find a spec that fits it, and `status.image` the image that made the data.
    let is_unreported = |view: &View| status.established && version_in_status(snapshot) < view.leadership.upgraded_to();
    // With no record, one may be under way.
    let may_be_upgrading = |view: &View| {
        view.leadership.is_upgrading() || view.leadership.record.is_none() && view.images.upgrade.is_some()
    };
    if current.as_ref().is_some_and(|view| may_be_upgrading(view) || is_unreported(view)) {
        return Verdict { view: current, spec: status.accepted_spec.clone(), refusal: None };
    }
    let refusal = match view(snapshot, environment, &snapshot.spec, pinned) {
        Ok(wanted) => match objection(&wanted, &Edit::of(&wanted, current.as_ref())) {
            None => return Verdict { view: Some(wanted), spec: json!(snapshot.spec), refusal: None },
            refusal => refusal,
        },
        Err(flaws) if current.is_none() => Some(StallReason::InvalidSpec.because(flaws.to_string())),
        Err(flaws) => Some(StallReason::InvalidSpec.because(format!("{flaws} The edit changed nothing."))),
    };
    Verdict { view: current, spec: status.accepted_spec.clone(), refusal }
}

fn view<'a>(
    snapshot: &'a Snapshot,
    environment: &'a Environment,
    spec: &PostgresClusterSpec,
    pinned: &str,
) -> Result<View<'a>, Flaws> {
    let leadership = Leadership::new(snapshot, snapshot.record().and_then(Result::ok));
    let default = images::default_image(snapshot, environment, spec, pinned, leadership.major_version);
    let mut settings = Settings::check(spec, default.unwrap_or(pinned))?;
    let instances = Instances::assign(snapshot, settings.instances, leadership.record.as_ref());
    settings.volume_bytes = storage::grown_size(snapshot, &settings, &instances);
    let view = View::new(snapshot, environment, spec.clone(), settings, instances, leadership);
    template::check(&view)?;
    let (name, settings, mut flaws) = (&snapshot.name, &view.settings, Flaws::default());
    settings.provision.check_secrets(name, &mut flaws);
    network::check_service_names(&settings.services, name, &mut flaws);
    if settings.tls.server_secret.as_ref().is_some_and(|secret| names::own_secrets(name).contains(secret)) {
        flaws.add("spec.tls.serverSecret", "names one of Howdah's own Secrets: name one of yours");
    }
    if default.is_none() && given(&spec.image).is_none() {
        flaws.add("spec.image", "is needed, because the operator has no image of the cluster's major version: set it");
    }
    if let (Some(data), None) = (view.images.outdated_version, &view.images.upgrade) {
        let advice = format!("cannot be raised before the data has run here: set it to {data}, with such an image");
        flaws.add("spec.postgres.version", advice);
    }
    if matches!(&settings.source, Source::Clone(source) if source == name) {
        flaws.add("spec.bootstrap.clone.cluster", "names this cluster itself: name the one to copy");
    }
    if settings.repository_claim().is_some_and(|pvc| names::claim_ordinal(name, pvc).is_some()) {
        flaws.add("spec.backup.repository.volumeClaim", "has the name of an instance's claim: use another");
    }
    flaws.or(view)
}

/// How a spec differs from the one in force.
struct Edit {
    changes_initdb: bool,
    drops_replica: bool,
    changes_image: bool,
}

impl Edit {
    /// With no `current`, the spec in force is one that this operator refuses or cannot read, so its text is compared.
    fn of(wanted: &View, current: Option<&View>) -> Self {
        let new = &wanted.settings;
        if let Some(View { settings: old, .. }) = current {
            return Self {
                changes_initdb: new.initdb != old.initdb,
                drops_replica: new.replica.is_none() && old.replica.is_some(),
                changes_image: (&new.image, new.version) != (&old.image, old.version),
            };
        }
        let (old, text) = (&wanted.snapshot.status.accepted_spec, json!(wanted.spec));
        let differs = |path| !old.is_null() && old.pointer(path) != text.pointer(path);
        Self {
            changes_initdb: differs("/postgres/initdb"),
            drops_replica: new.replica.is_none() && !old["replicaOf"].is_null(),
            changes_image: differs("/image") || differs("/postgres/version"),
        }
    }
}

/// Why a valid spec does not fit the data.
fn objection(wanted: &View, edit: &Edit) -> Option<Stall> {
    let (new, status, leadership) = (&wanted.settings, &wanted.snapshot.status, &wanted.leadership);
    let may_be_replica = leadership.record.is_none()
        && leadership.has_been_founded
        && status.condition(ConditionType::Replica).is_some_and(|replica| replica.status != "False");
    if leadership.has_been_founded && edit.changes_initdb {
        return Some(StallReason::EditNotApplied.because(
            "The edit changed nothing, because initdb has already run. Revert spec.postgres.initdb, or delete the \
             cluster and its PersistentVolumeClaims to start again with no data.",
        ));
    }
    if (leadership.is_replica() || may_be_replica) && edit.drops_replica {
        return Some(StallReason::EditNotApplied.because(
            "The edit changed nothing, because only promote: true promotes. Put spec.replicaOf back with that, and remove \
             it once the condition Replica is False.",
        ));
    }
    if (wanted.takes_no_writes() || may_be_replica) && wanted.images.upgrade.is_some() {
        return Some(StallReason::InvalidSpec.because(
            "spec.postgres.version cannot be raised on a replica: promote it first, or create it anew once its source is \
             upgraded. The edit changed nothing.",
        ));
    }
    let data = if status.established { leadership.major_version? } else { return None };
    let why = match (new.version, image::major_version(&new.image)) {
        (Some(version), _) if version < data => format!(
            "spec.postgres.version is {version}, and the data is of {data}, which cannot be downgraded: set it to {data}. \
             To go back, restore a backup from before the upgrade into a new cluster."
        ),
        (None, Some(image)) if image != data && edit.changes_image => {
            let upgrade = if image > data {
                format!(", or upgrade by setting spec.postgres.version to {image}")
            } else {
                String::new()
            };
            format!("spec.image names PostgreSQL {image}, and the data is of {data}: use an image of {data}{upgrade}.")
        }
        _ => return None,
    };
    Some(StallReason::InvalidSpec.because(format!("{why} The edit changed nothing.")))
}
