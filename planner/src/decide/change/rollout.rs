//! The next step of a change, and what goes with it.

use super::next::{Next, Wait};
use super::{needs, pull, tuning};
use crate::decide::membership::moves;
use crate::model::instance::Instance;
use crate::model::view::View;
use crate::template::pull_pod::PullJob;

pub struct Rollout<'v> {
    pub next: Next<'v>,
    pub progress: Progress,
    /// Their new agent answers, or never will, so they give their permits back.
    pub updated_agents: Vec<&'v Instance<'v>>,
    /// The Jobs that may exist. A finished one stays as the proof, until its instance has the images.
    pub pulls: Vec<PullJob>,
    /// The instances that are to be restarted or get a new pod, now or later.
    pub outdated: Vec<&'v Instance<'v>>,
}

/// How far the cluster is from its spec.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Progress {
    #[default]
    Done,
    UpdatingAgents,
    /// Until the maintenance window.
    Deferred,
    Changing,
    Switching,
}

impl<'v> Rollout<'v> {
    pub fn new(view: &'v View, next: Next<'v>) -> Self {
        let is_updated = |instance: &&Instance| {
            let has_new_agent = instance.answer.is_some() && !instance.is_swapping_container;
            instance.is_updating_agent() && (has_new_agent || instance.lost_since.is_some())
        };
        let current = || view.instances.current.iter();
        Self {
            progress: progress(view, &next),
            updated_agents: view.instances.all().filter(is_updated).collect(),
            pulls: current().filter_map(|instance| pull::job(view, instance)).collect(),
            outdated: current().filter(|instance| needs::need(view, instance).is_some()).collect(),
            next,
        }
    }
}

/// A repair makes a change wait too, and is no change itself.
fn progress(view: &View, next: &Next) -> Progress {
    let instances = &view.instances;
    let differs =
        |instance: &Instance| needs::need(view, instance).is_some() || moves::misfit(view, instance).is_some();
    let shrinks = instances.extra.iter().any(|extra| instances.current_for(extra).is_none());
    match next {
        Next::Done => Progress::Done,
        Next::Wait(Wait::Window(_)) => Progress::Deferred,
        Next::SwitchOver(_) | Next::GiveUpSwitching => Progress::Switching,
        Next::Upgrade(_) => Progress::Changing,
        _ if view.images.upgrade.is_some() => Progress::Changing,
        _ if shrinks || instances.all().any(differs) || !tuning::fallbacks(view).is_empty() => Progress::Changing,
        _ if instances.all().any(|instance| needs::has_old_agent(view, instance)) => Progress::UpdatingAgents,
        _ => Progress::Done,
    }
}
