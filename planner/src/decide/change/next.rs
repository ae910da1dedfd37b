//! The next step of a change.

use howdah_quorum::Verb;
use jiff::{SignedDuration, Timestamp};

use super::needs::{self, Need};
use super::pull::{self, Pull};
use super::tuning;
use super::upgrade::{self, UpgradeStep};
use crate::decide::final_flush;
use crate::decide::membership::moves::{self, Misfit};
use crate::model::instance::Instance;
use crate::model::labels::{Permit, container};
use crate::model::routing;
use crate::model::view::View;

/// A change that has seen so many elections, and still has an outdated primary, asks for no more.
const MOST_SWITCHOVERS: i64 = 3;
/// Nor does one whose requests have been refused for so long.
const LONGEST_REFUSAL: SignedDuration = SignedDuration::from_mins(2);
/// kube-proxy applies changes once a second, so a move of `NAME-rw` just after a pod has joined its Services would wait
/// its turn. The other second is because a condition's time is rounded down.
const PROXY_REST: SignedDuration = SignedDuration::from_secs(2);

pub enum Next<'v> {
    Done,
    Wait(Wait<'v>),
    /// One instance, once the cluster has been Ready.
    Renew(Vec<(&'v Instance<'v>, Need)>),
    UpdateAgent(&'v Instance<'v>),
    /// Builds another instance to take this one's place.
    Move(&'v Instance<'v>, Misfit),
    /// To this candidate.
    SwitchOver(&'v Instance<'v>),
    GiveUpSwitching,
    Upgrade(UpgradeStep),
}

pub enum Wait<'v> {
    /// The quorum check: no instance is touched while another is missed.
    Instance(&'v Instance<'v>),
    Primary,
    /// For kube-proxy, which has just had to add this one.
    Proxy(&'v Instance<'v>),
    /// One is being added or removed.
    ExtraInstance,
    Tuning(&'v Instance<'v>),
    /// For the new images to reach its node.
    Pull(&'v Instance<'v>, Pull),
    Window(Timestamp),
    AgentPermit,
}

impl Next<'_> {
    /// The instance is to get a new pod or image now.
    pub fn renews_pod_of(&self, instance: &Instance) -> bool {
        matches!(self, Self::Renew(all) if all.iter().any(|(renewed, need)| renewed.name == instance.name && *need != Need::Restart))
    }

    /// The step takes one of the fleet's permits, and a cluster takes one at a time.
    pub fn takes_permit(&self) -> bool {
        match self {
            Self::UpdateAgent(instance) => !instance.is_updating_agent(),
            Self::Move(_, misfit) => *misfit == Misfit::Crowded,
            _ => false,
        }
    }
}

pub fn next<'v>(view: &'v View) -> Next<'v> {
    if final_flush::hibernates(view) {
        return Next::Done;
    }
    if view.leadership.is_upgrading() {
        return Next::Upgrade(upgrade::under_way(view));
    }
    if let Some(repair) = repair(view) {
        return repair;
    }
    // Standbys first, from the last, and then the primary.
    let mut order: Vec<&Instance> = view.instances.current.iter().rev().collect();
    order.sort_by_key(|instance| instance.leads());
    // A move gives an instance the new template too, and so goes before a rollout.
    if let Some(step) = begin_move(view, &order) {
        return step;
    }
    let old_agent = order.iter().copied().find(|instance| needs::has_old_agent(view, instance));
    let step = match (step(view, &order), old_agent) {
        (Next::Done, None) => return Next::Done,
        (_, Some(instance)) if view.snapshot.agent_permits_taken < Permit::COUNT => Next::UpdateAgent(instance),
        (Next::Done, Some(_)) => Next::Wait(Wait::AgentPermit),
        (step, _) => step,
    };
    // A pod that an outdated container keeps unready would otherwise never get the edit that cures it.
    let awaits_cure = |instance: &Instance| {
        instance.postgres_works() && !needs::has_current_pod(view, instance) && needs::is_long_unready(view, instance)
    };
    match order.iter().find(|instance| !instance.works() && !awaits_cure(instance) || needs::refuses(view, instance)) {
        Some(instance) => Next::Wait(Wait::Instance(instance)),
        None if !routing::leads_to_primary(view) || view.leadership.copies() < view.full_copies() => {
            Next::Wait(Wait::Primary)
        }
        None => step,
    }
}

/// What needs no check and no window, since it interrupts nothing that works. It is how a correction gets in.
fn repair<'v>(view: &'v View) -> Option<Next<'v>> {
    let outdated = || view.instances.all().filter_map(|instance| Some((instance, needs::need(view, instance)?)));
    let pods: Vec<_> =
        outdated().filter(|(_, need)| *need != Need::Restart).map(|(instance, _)| (instance, Need::Pod)).collect();
    if !view.snapshot.status.established {
        let all = if pods.is_empty() { outdated().take(1).collect() } else { pods };
        return (!all.is_empty()).then_some(Next::Renew(all));
    }
    if let Some(broken) =
        pods.into_iter().find(|(instance, _)| needs::is_down(view, instance) && may_try_template(view, instance))
    {
        return Some(Next::Renew(vec![broken]));
    }
    let has_permit = view.snapshot.agent_permits_taken < Permit::COUNT;
    let updating =
        view.instances.all().find(|instance| needs::has_old_agent(view, instance) && instance.is_updating_agent());
    let failed = || view.instances.all().find(|instance| has_permit && needs::has_failed_agent(view, instance));
    updating.or_else(failed).map(Next::UpdateAgent)
}

/// A template that may be at fault gets no second instance, which might otherwise have come back by itself.
fn may_try_template(view: &View, broken: &Instance) -> bool {
    let has_it = |instance: &&Instance| needs::has_current_pod(view, instance) && instance.lost_since.is_none();
    let (tried, primary_is_up) = (|| view.instances.current.iter().filter(has_it), view.instances.primary_is_up());
    // With no primary, no standby can work.
    let is_unwell =
        |instance: &Instance| if primary_is_up { !instance.works() } else { !instance.runs(container::POSTGRES) };
    let is_proven = primary_is_up && view.instances.primary().filter(has_it).is_some();
    is_proven || !tried().any(needs::cannot_start) && (needs::cannot_start(broken) || !tried().any(is_unwell))
}

/// It only adds a copy, and may be the cure for an instance whose volume is full. So it does not wait for all to work.
fn begin_move<'v>(view: &'v View, order: &[&'v Instance<'v>]) -> Option<Next<'v>> {
    let movable = order.iter().filter(|instance| instance.lost_since.is_none() && !instance.is_fenced);
    let misfits = movable.filter_map(|instance| Some((*instance, moves::misfit(view, instance)?)));
    let (instance, misfit) = misfits.min_by_key(|(instance, _)| instance.works())?;
    (view.instances.extra.is_empty() && view.instances.primary_admits_clients()).then_some(Next::Move(instance, misfit))
}

/// The next step for a cluster whose instances all work.
fn step<'v>(view: &'v View, order: &[&'v Instance<'v>]) -> Next<'v> {
    let in_window = |step| view.window_closed_until().map_or(step, |opening| Next::Wait(Wait::Window(opening)));
    let succession = view.instances.primary().and_then(|primary| Some((primary, moves::successor(view, primary)?)));
    if let Some((primary, successor)) = succession.filter(|(_, successor)| successor.works()) {
        let step = switch_over(view, successor);
        return if moves::is_drained(view, primary) { step } else { in_window(step) };
    }
    if !view.instances.extra.is_empty() {
        return Next::Wait(Wait::ExtraInstance);
    }
    if order.iter().any(|instance| moves::misfit(view, instance).is_some()) {
        return Next::Wait(Wait::Primary);
    }
    if upgrade::is_finishing(view) {
        return Next::Upgrade(UpgradeStep::Finishing);
    }
    let is_tuning = !tuning::fallbacks(view).is_empty();
    let is_untuned = |instance: &Instance| {
        is_tuning && needs::has_current_pod(view, instance) && tuning::loaded(view, instance).is_none()
    };
    if let Some(instance) = order.iter().find(|instance| is_untuned(instance)) {
        return Next::Wait(Wait::Tuning(instance));
    }
    if let Some((instance, pull)) = order.iter().find_map(|instance| Some((*instance, pull::awaited(view, instance)?)))
    {
        return Next::Wait(Wait::Pull(instance, pull));
    }
    let lowers = |instance: &Instance| tuning::loaded(view, instance).is_some_and(|loaded| loaded.primary_first);
    let Some((instance, need)) = order.iter().find_map(|instance| Some((*instance, needs::need(view, instance)?)))
    else {
        return match (order.iter().find(|instance| lowers(instance)), upgrade::next_step(view)) {
            (Some(instance), _) => Next::Wait(Wait::Tuning(instance)),
            (None, Some(step @ UpgradeStep::Begin(_))) => in_window(Next::Upgrade(step)),
            (None, step) => step.map_or(Next::Done, Next::Upgrade),
        };
    };
    let stays = !instance.leads() || need == Need::Restart && lowers(instance);
    let candidates = view.instances.current.iter().filter(|other| other.name != instance.name);
    in_window(match candidates.min_by_key(|candidate| (candidate.is_full(), candidate.is_cordoned)) {
        Some(candidate) if !stays => switch_over(view, candidate),
        _ => Next::Renew(vec![(instance, need)]),
    })
}

/// A request that is there already, perhaps a person's, comes first.
pub fn is_switchover_asked(view: &View) -> bool {
    view.snapshot.record_map().is_some_and(|map| map.annotation(Verb::Switchover.annotation()).is_some())
}

fn switch_over<'v>(view: &'v View, candidate: &'v Instance<'v>) -> Next<'v> {
    let (status, is_asked) = (&view.snapshot.status, is_switchover_asked(view));
    let elections = status.switchover_epoch.zip(status.epoch).map_or(0, |(first, now)| now.saturating_sub(first));
    let is_refused = !is_asked && view.snapshot.since(status.switchover_since.as_ref()) >= LONGEST_REFUSAL;
    if (elections >= MOST_SWITCHOVERS || is_refused) && status.observed_generation == view.snapshot.generation {
        Next::GiveUpSwitching
    } else if let Some(newcomer) = view.instances.all().find(|instance| !is_asked && has_just_joined(view, instance)) {
        Next::Wait(Wait::Proxy(newcomer))
    } else {
        Next::SwitchOver(candidate)
    }
}

/// The time is a kubelet's, whose clock may be far ahead.
fn has_just_joined(view: &View, instance: &Instance) -> bool {
    let changed = instance.pod_condition("Ready").and_then(|ready| ready.last_transition_time.as_ref());
    instance.pod_is_ready() && changed.is_some() && view.snapshot.since(changed).abs() < PROXY_REST
}
