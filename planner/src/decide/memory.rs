//! What the next reconcile must know of this one. It is kept in the status, under the same names.

use std::collections::{BTreeMap, BTreeSet};

use howdah_crds::backup_status::{InPlaceStatus, Stage};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::Value;

use super::change::rollout::Progress;
use super::change::{needs, tuning};
use super::membership::spread;
use super::readiness::Readiness;
use super::{final_flush, reclaim};
use crate::model::instance::Instance;
use crate::model::leadership::established_version;
use crate::model::snapshot::{Snapshot, seconds};
use crate::model::view::View;
use crate::template::identity;

const MOST_FAILED_RESTORES: usize = 50;
const SPREAD_RETRY: SignedDuration = SignedDuration::from_hours(6);
const PULL_RETRY: SignedDuration = SignedDuration::from_hours(1);

#[derive(Clone, Default)]
pub struct Memory {
    pub established: bool,
    pub image: Option<String>,
    pub agent_image: Option<String>,
    pub former_images: BTreeMap<String, String>,
    pub former_parameters: BTreeMap<String, BTreeMap<String, Value>>,
    pub run_as_user: Option<i64>,
    pub logical_wal: bool,
    pub provisioned: Option<String>,
    pub switchover_epoch: Option<i64>,
    pub switchover_since: Option<Time>,
    pub hibernating_since: Option<Time>,
    pub spread_retry_at: Option<Time>,
    pub pull_retry_at: Option<Time>,
    pub restore: Option<InPlaceStatus>,
    pub failed_restores: Vec<String>,
    pub retired_below: Option<i64>,
    pub cleanup_started: Option<Time>,
    /// The instances for which `passedOver` is true.
    pub passed_over: BTreeSet<String>,
}

/// What nobody has asked for, and a quota or a policy may forbid.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extra {
    Spread,
    Pull,
}

impl Memory {
    /// For a cluster that has no spec in force.
    pub fn carried_over(snapshot: &Snapshot) -> Self {
        let status = &snapshot.status;
        Self {
            established: status.established,
            image: status.image.clone(),
            agent_image: status.agent_image.clone(),
            former_images: status.former_images.clone(),
            former_parameters: status.former_parameters.clone(),
            run_as_user: status.run_as_user,
            logical_wal: status.logical_wal,
            provisioned: status.provisioned.clone(),
            switchover_epoch: status.switchover_epoch,
            switchover_since: status.switchover_since.clone(),
            hibernating_since: status.hibernating_since.clone(),
            spread_retry_at: status.spread_retry_at.clone(),
            pull_retry_at: status.pull_retry_at.clone(),
            restore: status.restore.clone(),
            failed_restores: status.failed_restores.clone(),
            retired_below: status.retired_below,
            cleanup_started: status.cleanup_started.clone().or(snapshot.deletion.map(|_| seconds(snapshot.now))),
            passed_over: BTreeSet::new(),
        }
    }

    /// `failed` are the digests of the restores that have failed since the last reconcile.
    pub fn next(
        view: &View,
        restore: Option<InPlaceStatus>,
        failed: Vec<String>,
        progress: Progress,
        readiness: &Readiness,
    ) -> Self {
        let (snapshot, now) = (view.snapshot, view.snapshot.now);
        let mut memory = Self { restore, ..Self::carried_over(snapshot) };
        if let Some(restore) = memory.restore.as_ref().filter(|restore| restore.stage == Stage::Opening) {
            memory.retired_below = Some(restore.boundary);
        }
        memory.failed_restores.extend(failed);
        memory.failed_restores.drain(..memory.failed_restores.len().saturating_sub(MOST_FAILED_RESTORES));
        memory.run_as_user = Some(identity::default_user(view));
        memory.logical_wal = tuning::raises_wal_level(view);
        memory.spread_retry_at.take_if(|time| time.0 <= now);
        memory.pull_retry_at.take_if(|time| time.0 <= now);
        if spread::has_failed(view) {
            memory.put_off(Extra::Spread, now);
        }
        let since = memory.hibernating_since.take().unwrap_or(seconds(now));
        memory.hibernating_since = final_flush::hibernates(view).then_some(since);
        let passed_over = view.instances.all().filter(|instance| reclaim::is_passed_over(view, instance));
        memory.passed_over = passed_over.map(|instance| instance.name.clone()).collect();

        // The version that the data had until an upgrade which has just ended.
        let former = established_version(snapshot).filter(|old| Some(*old) < view.leadership.major_version);
        memory.note_images(view, former, readiness.is_ready());
        memory.note_switchover(view, progress, former.is_some());
        memory
    }

    /// The cluster does without it for a while. That also calls off a move that is under way.
    pub fn put_off(&mut self, extra: Extra, now: Timestamp) {
        match extra {
            Extra::Spread => self.spread_retry_at.get_or_insert(seconds(now + SPREAD_RETRY)),
            Extra::Pull => self.pull_retry_at.get_or_insert(seconds(now + PULL_RETRY)),
        };
    }

    fn note_images(&mut self, view: &View, former: Option<u32>, is_ready: bool) {
        let current = || view.instances.current.iter();
        let all_work = current().all(Instance::works);
        let all_have_current_pods = current().all(|instance| needs::has_current_pod(view, instance));
        if let Some(version) = former {
            self.former_images.extend(self.image.clone().map(|image| (version.to_string(), image)));
            if !view.spec.postgres.parameters.is_empty() {
                self.former_parameters.insert(version.to_string(), view.spec.postgres.parameters.clone());
            }
        }
        if !self.established || former.is_some() || all_work && all_have_current_pods {
            self.image = Some(view.images.running.clone());
        }
        if self.agent_image.is_none() || all_work && !current().any(|instance| needs::has_old_agent(view, instance)) {
            self.agent_image = Some(view.images.agent.clone());
        }
        self.established |= is_ready && all_have_current_pods;
    }

    fn note_switchover(&mut self, view: &View, progress: Progress, was_upgraded: bool) {
        let (snapshot, before) = (view.snapshot, &view.snapshot.status);
        let epoch = view.leadership.epoch().map_or(before.epoch, |epoch| epoch.0.try_into().ok());
        if before.observed_generation != snapshot.generation || was_upgraded {
            (self.switchover_epoch, self.switchover_since) = (None, None);
        } else if before.epoch != epoch {
            self.switchover_since = None;
        }
        (self.switchover_epoch, self.switchover_since) = match progress {
            Progress::Switching => {
                (self.switchover_epoch.or(epoch), self.switchover_since.take().or(Some(seconds(snapshot.now))))
            }
            Progress::Changing => (self.switchover_epoch, None),
            Progress::Done | Progress::UpdatingAgents | Progress::Deferred => (None, None),
        };
    }
}
