//! The parameters and hba rules that agents are given, and those that they can go back to.

use howdah_contract::config::Tuning;
use howdah_contract::report::Loaded;

use crate::model::instance::Instance;
use crate::model::naming::fingerprint;
use crate::model::view::View;

const WAL_LEVEL: &str = "wal_level";

/// It does not fall again by itself: a slot outlives its entry, and postgres would not start.
pub fn raises_wal_level(view: &View) -> bool {
    let is_needed = view.settings.provision.needs_logical_wal() || view.snapshot.status.logical_wal;
    is_needed && !view.settings.parameters.contains_key(WAL_LEVEL)
}

pub fn wanted(view: &View) -> Tuning {
    let (mut parameters, hba) = (view.settings.parameters.clone(), view.settings.hba.clone());
    parameters.extend(raises_wal_level(view).then(|| (WAL_LEVEL.to_owned(), "logical".to_owned())));
    Tuning { revision: fingerprint((&parameters, &hba)), parameters, hba }
}

fn report<'a>(instance: &Instance<'a>, tuning: &Tuning) -> Option<&'a Loaded> {
    instance.answer?.loaded.as_ref().filter(|loaded| loaded.revision == tuning.revision)
}

/// None unless the instance's PostgreSQL has loaded what the spec asks for.
pub fn loaded<'a>(view: &View, instance: &Instance<'a>) -> Option<&'a Loaded> {
    report(instance, &wanted(view))
}

/// While an edit is not in force everywhere: the last tuning that the primary loaded, and the last that all started on.
pub fn fallbacks(view: &View) -> Vec<Tuning> {
    let (Some(stored), true) = (view.snapshot.config(), view.snapshot.status.established) else { return Vec::new() };
    let wanted = wanted(view);
    let is_in_force =
        |instance| report(instance, &wanted).is_some_and(|loaded| loaded.pending.is_empty() && !loaded.primary_first);
    if stored.tuning == wanted {
        return if view.instances.current.iter().all(is_in_force) { Vec::new() } else { stored.fallbacks };
    }
    let was_loaded = view.instances.primary().is_some_and(|primary| report(primary, &stored.tuning).is_some());
    match stored.fallbacks.last() {
        None => vec![stored.tuning],
        Some(oldest) if *oldest == wanted => vec![wanted],
        Some(oldest) if was_loaded => vec![stored.tuning, oldest.clone()],
        Some(_) => stored.fallbacks,
    }
}
