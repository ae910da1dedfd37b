//! A snapshot, read against one spec.

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::report::Archive;
use howdah_contract::settings::Settings;
use howdah_crds::cluster::Spread;
use howdah_crds::durability::Durability;
use howdah_crds::network_spec::Route;
use howdah_crds::status::Phase;
use howdah_crds::{PostgresClusterSpec, names};
use howdah_quorum::quorum_copies;
use jiff::Timestamp;

use super::environment::Environment;
use super::images::Images;
use super::instance::Instance;
use super::instances::Instances;
use super::leadership::Leadership;
use super::snapshot::Snapshot;
use super::storage::Storage;

pub struct View<'a> {
    pub snapshot: &'a Snapshot,
    pub environment: &'a Environment,
    pub spec: PostgresClusterSpec,
    /// The same, checked and with its defaults.
    pub settings: Settings,
    pub instances: Instances<'a>,
    pub leadership: Leadership,
    pub storage: Storage,
    pub images: Images,
}

impl<'a> View<'a> {
    pub fn new(
        snapshot: &'a Snapshot,
        environment: &'a Environment,
        spec: PostgresClusterSpec,
        settings: Settings,
        instances: Instances<'a>,
        leadership: Leadership,
    ) -> Self {
        let storage = Storage::new(snapshot, &settings, &instances);
        let images = Images::new(snapshot, environment, &settings, &leadership);
        Self { snapshot, environment, spec, settings, instances, leadership, storage, images }
    }

    pub fn name(&self) -> &'a str {
        &self.snapshot.name
    }

    /// The ServiceAccount of the instances.
    pub fn account(&self) -> String {
        self.settings.account.name.clone().unwrap_or_else(|| self.name().to_owned())
    }

    /// That of the Jobs.
    pub fn job_account(&self, backup: &BackupSettings) -> String {
        backup.account.name.clone().unwrap_or_else(|| names::job_account(self.name()))
    }

    pub fn service(&self, route: Route) -> String {
        self.settings.services.name(self.name(), route)
    }

    /// The DNS name under which the instances' pods are found.
    pub fn pods_host(&self) -> String {
        self.environment.service_host(&names::pods_service(self.name()), &self.snapshot.namespace)
    }

    /// Whether it is a replica, or about to become one.
    pub fn takes_no_writes(&self) -> bool {
        self.leadership.is_replica() || self.settings.follows()
    }

    /// What the primary says of the repository.
    pub fn archive(&self) -> Option<&'a Archive> {
        if self.settings.backup.is_none() || !self.instances.primary_admits_clients() {
            return None;
        }
        self.instances.primary()?.answer?.archive.as_ref()
    }

    /// How many instances hold each acknowledged commit while all are well.
    pub fn full_copies(&self) -> usize {
        if self.settings.durability == Durability::Async { 1 } else { quorum_copies(self.settings.instances) }
    }

    /// Where Kubernetes has one zone, or the spec ignores them, the cluster is not meant to survive the loss of one.
    pub fn spans_zones(&self) -> bool {
        let mut zones = self.snapshot.zones.values();
        self.settings.placement.zones != Spread::Off
            && zones.next().is_some_and(|first| zones.any(|zone| zone != first))
    }

    pub fn zone_of(&self, instance: &Instance) -> Option<&'a String> {
        self.snapshot.zones.get(instance.last_node.as_ref()?).filter(|_| self.spans_zones())
    }

    /// The primary is the only voter, and under `Strict` keeps clients out until a standby has copied it.
    pub fn primary_stands_alone(&self) -> bool {
        let was_forced = self.leadership.record.as_ref().is_some_and(|record| record.forced.is_some());
        was_forced
            && self.leadership.voters().count() == 1
            && self.instances.primary_phase() == Some(Phase::Opening)
            && self.settings.durability == Durability::Strict
    }

    /// When the maintenance window opens next, unless it is open or there is none.
    pub fn window_closed_until(&self) -> Option<Timestamp> {
        self.settings.window.as_ref()?.closed_until(self.snapshot.now)
    }
}
