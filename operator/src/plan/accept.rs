//! Chooses the spec in force: the one written, or the last one that was accepted.

use howdah_crds::backup_settings::Source;
use howdah_crds::settings::{Flaws, Settings};
use howdah_crds::{PostgresClusterSpec, names};
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Stall, StallReason};
use crate::environment::Environment;
use crate::objects::workload;
use crate::seat::{self, Seat};
use crate::snapshot::{Instance, Snapshot};
use crate::view::{View, in_words};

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
    let named_image = accepted.is_some_and(|spec| spec.image.is_some_and(|image| image.trim() == pinned));
    let default_image = if named_image && !status.established { &environment.postgres_image } else { pinned };

    let refusal = match (view(snapshot, environment, &snapshot.spec, default_image), &current) {
        (Err(flaws), None) => Some(StallReason::InvalidSpec.because(flaws.to_string())),
        (Err(flaws), Some(_)) => Some(StallReason::InvalidSpec.because(format!("{flaws} The edit changed nothing."))),
        (Ok(wanted), Some(current)) if wanted.settings == current.settings => None,
        (Ok(wanted), Some(current)) if wanted.settings.differences(&current.settings).is_empty() => {
            return Verdict { view: Some(wanted), spec: json!(snapshot.spec), refusal: None };
        }
        (Ok(wanted), Some(current)) if status.established => Some(StallReason::EditNotApplied.because(format!(
            "The edit of {} changed nothing, because that cannot change once the cluster has been Ready. Revert it: \
             status.acceptedSpec shows what is in force.",
            in_words(wanted.settings.differences(&current.settings))
        ))),
        (Ok(wanted), _) => match objection(&wanted, current.as_ref()) {
            None => return Verdict { view: Some(wanted), spec: json!(snapshot.spec), refusal: None },
            refusal => refusal,
        },
    };
    Verdict { view: current, spec: status.accepted_spec.clone(), refusal }
}

fn view<'a>(
    snapshot: &'a Snapshot,
    environment: &'a Environment,
    spec: &PostgresClusterSpec,
    default_image: &str,
) -> Result<View<'a>, Flaws> {
    let settings = Settings::check(spec, default_image)?;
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

/// Why a valid spec does not fit what already exists.
fn objection(wanted: &View, current: Option<&View>) -> Option<Stall> {
    let (snapshot, settings) = (wanted.snapshot, &wanted.settings);
    if wanted.has_been_founded() && current.is_some_and(|current| current.settings.initdb != settings.initdb) {
        return Some(StallReason::EditNotApplied.because(
            "The edit changed nothing, because initdb has already run. Revert spec.postgres.initdb, or delete the \
             cluster and its PersistentVolumeClaims to start again with no data.",
        ));
    }
    let kept = |instance: &Instance| instance.is_provisioned() && !instance.claim_is_deleted();
    let surplus: Vec<Instance> = seat::beyond(snapshot, settings.instances).filter(kept).collect();
    if let Some(Seat(last)) = surplus.iter().map(|instance| Seat::of(instance.ordinal)).max() {
        return Some(StallReason::VolumesDoNotMatch.because(format!(
            "spec.instances is {}, and leaves out the volumes of {}, which may hold the newest data. Set it to {last}, \
             or delete those PersistentVolumeClaims if their data is not needed.",
            settings.instances,
            in_words(surplus.iter().map(|instance| &instance.name)),
        )));
    }
    let leader = wanted
        .record
        .as_ref()
        .and_then(|record| record.founder.as_ref().or(record.primary.as_ref().map(|primary| &primary.instance)));
    let leading = leader.and_then(|leader| names::ordinal(&snapshot.name, &leader.0)).map(Seat::of);
    if let Some(Seat(least)) = leading.filter(|seat| seat.0 > settings.instances) {
        return Some(
            StallReason::VolumesDoNotMatch
                .because(format!("spec.instances leaves out the instance that leads. Set it to at least {least}.")),
        );
    }
    let storage = |settings: &Settings| (settings.volume_bytes, settings.class_name.clone());
    if current.is_some_and(|current| storage(&current.settings) == storage(settings)) {
        return None;
    }
    wanted.everyone().filter(|instance| kept(instance)).find_map(|instance| misfit(instance, settings))
}

fn misfit(instance: &Instance, settings: &Settings) -> Option<Stall> {
    let spec = instance.claim.as_ref()?.spec.as_ref()?;
    let claimed = instance.claimed_bytes()?;
    let (field, advice) = if claimed < settings.volume_bytes {
        ("size", format!("Set it to {}, or expand the claim yourself", workload::size(claimed)))
    } else if settings.class_name.is_some() && settings.class_name != spec.storage_class_name {
        ("className", format!("Remove it, or set it to {:?}", spec.storage_class_name.as_deref().unwrap_or_default()))
    } else {
        return None;
    };
    Some(StallReason::VolumesDoNotMatch.because(format!(
        "spec.storage.{field} does not match the PersistentVolumeClaim {}, which may hold data and is left as it is. \
         {advice}, or delete the claim if its data is not needed.",
        instance.name
    )))
}
