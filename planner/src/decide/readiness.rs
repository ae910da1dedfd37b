//! Whether the cluster takes writes.

use howdah_crds::backup_status::Stage;
use howdah_crds::durability::Durability;
use howdah_crds::status::{ConditionType, Phase};
use howdah_quorum::{Holder, Member, Record};

use super::{final_flush, shared};
use crate::model::instance::Instance;
use crate::model::routing;
use crate::model::view::View;

/// Instances are given by name.
#[derive(Clone)]
pub enum Readiness {
    Serving(String),
    /// It leads a replica cluster, and serves reads.
    Replica(String),
    /// It serves, though its agent does not answer.
    AgentSilent(String),
    /// It serves, and `NAME-rw` does not lead to it yet.
    Routing(String),
    DiskFull(String),
    /// Commits on it wait for standbys.
    Blocked(String),
    /// It is the only voter, and keeps clients out until a standby has copied it.
    Alone(String),
    NotServing(String),
    /// Clients are kept out for it.
    FinalFlush,
    Restoring {
        name: String,
        stage: Stage,
    },
    Hibernated,
    Upgrading,
    Starting,
    NoRecord,
    Electing,
    AgentsUnreachable,
    /// Volumes have come back, and the agents can sort that out by themselves once these instances have answered.
    VolumesReturned {
        awaited: Vec<String>,
    },
    /// So many more voters are needed.
    NoReadQuorum {
        needed: usize,
    },
}

impl Readiness {
    pub fn is_ready(&self) -> bool {
        matches!(self, Self::Serving(_) | Self::Replica(_) | Self::AgentSilent(_))
    }
}

pub fn decide(view: &View) -> Readiness {
    let instances = &view.instances;
    // A restore may have to wait for the primary to archive, and clients are served meanwhile.
    let still_serves = instances.primary().is_some_and(|primary| primary.serves() && primary.set.is_some());
    if final_flush::asked(view).is_some() && still_serves {
        return Readiness::FinalFlush;
    }
    if let Some(restore) = view.snapshot.restoring().filter(|restore| restore.stage != Stage::Opening) {
        return Readiness::Restoring { name: restore.name.clone(), stage: restore.stage };
    }
    if final_flush::hibernates(view) && !still_serves {
        return Readiness::Hibernated;
    }
    if instances.primary_phase() == Some(Phase::Upgrading) {
        return Readiness::Upgrading;
    }
    let Some(record) = view.leadership.founded() else { return without_record(view) };
    let Some(primary) = instances.primary() else { return no_quorum(view, record).unwrap_or(Readiness::Electing) };
    let name = primary.name.clone();
    let routed = |serving: fn(String) -> Readiness| match routing::leads_to_primary(view) {
        true => serving(name.clone()),
        false => Readiness::Routing(name.clone()),
    };
    let is_full = primary.is_full();
    match instances.primary_phase() {
        Some(Phase::Serving) if view.leadership.is_replica() => routed(Readiness::Replica),
        Some(Phase::Serving) if is_full => Readiness::DiskFull(name),
        Some(Phase::Serving) => routed(Readiness::Serving),
        Some(Phase::Blocked) => Readiness::Blocked(name),
        _ if view.primary_stands_alone() => Readiness::Alone(name),
        _ if primary.answer.is_none() && serves_in_silence(view, primary) => routed(Readiness::AgentSilent),
        _ if view.snapshot.answers.is_empty() && primary.pod_is_ready() => Readiness::AgentsUnreachable,
        _ => {
            let is_absent = primary.answer.is_none() || !primary.is_voter;
            let could_elect = instances.current.len() > 1 || !returned(view).is_empty();
            (if is_absent && could_elect { no_quorum(view, record) } else { None })
                .unwrap_or(Readiness::NotServing(name))
        }
    }
}

/// Agents carry on without a record, and so does the primary that they last knew.
fn without_record(view: &View) -> Readiness {
    let selected = routing::selected(view);
    let serves = |instance: &&Instance| instance.phase() == Phase::Serving && selected.as_ref() == Some(&instance.name);
    match view.instances.current.iter().find(serves) {
        Some(primary) => Readiness::Serving(primary.name.clone()),
        None if view.snapshot.status.system_id.is_some() => Readiness::NoRecord,
        None => Readiness::Starting,
    }
}

/// Judges a primary whose agent does not answer by its standbys or, where it has none, by the kubelet.
fn serves_in_silence(view: &View, primary: &Instance) -> bool {
    if view.instances.current.len() == 1 {
        return primary.pod_is_ready() && !primary.pod_is_deleted() && view.snapshot.status.is(ConditionType::Ready);
    }
    let copies =
        if view.settings.durability == Durability::Strict { view.full_copies() } else { view.leadership.copies() };
    view.instances.streaming_voters().count() + 1 >= copies.max(2)
}

fn no_quorum(view: &View, record: &Record) -> Option<Readiness> {
    let is_present =
        |voter: &Member| view.instances.of(voter).and_then(|instance| instance.answer?.member) == Some(voter.id);
    let needed = Some(record.voter_set.missing_for_read_quorum(is_present)).filter(|needed| *needed > 0)?;
    Some(volumes_returned(view, record).unwrap_or(Readiness::NoReadQuorum { needed }))
}

/// Its data can take part in an election.
pub fn is_whole(instance: &Instance) -> bool {
    instance.has_data() && instance.phase() != Phase::Cloning
}

/// The instances whose volumes have come back under new PVCs.
pub fn returned<'v>(view: &'v View) -> Vec<&'v Instance<'v>> {
    let has_returned =
        |instance: &&Instance| is_whole(instance) && instance.answer.is_some_and(|answer| answer.returned.is_some());
    shared::peers(view).filter(has_returned).collect()
}

/// None if only a person can get the cluster a primary.
fn volumes_returned(view: &View, record: &Record) -> Option<Readiness> {
    returned(view).first()?;
    let is_away = |instance: &Instance| instance.is_fenced || instance.lost_since.is_some();
    let is_awaited = |instance: &&Instance| {
        !is_away(instance) && (instance.answer.is_none() || instance.has_data() && instance.phase() == Phase::Waiting)
    };
    let awaited: Vec<String> = shared::peers(view).filter(is_awaited).map(|instance| instance.name.clone()).collect();
    let whole = shared::peers(view).filter(|instance| is_whole(instance));
    let whole: Vec<(howdah_quorum::Instance, _)> =
        whole.filter_map(|whole| Some((whole.name.as_str().into(), whole.answer?))).collect();
    let holders = whole
        .iter()
        .filter_map(|(instance, answer)| Some(Holder { instance, id: answer.member?, returned: answer.returned }));
    let is_covered = !shared::peers(view).any(is_away) && record.is_covered_by(&holders.collect::<Vec<_>>());
    (!awaited.is_empty() || is_covered).then_some(Readiness::VolumesReturned { awaited })
}
