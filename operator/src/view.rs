//! A snapshot read against the spec in force and the leadership record.

use std::collections::BTreeSet;

use howdah_contract::backup_settings::Source;
use howdah_contract::flaws::Flaws;
use howdah_contract::job::Task;
use howdah_contract::report::{Archive, ProblemKind};
use howdah_contract::repository::{Bootstrap, CloneConfig, RestoreConfig};
use howdah_contract::settings::Settings;
use howdah_crds::backup_status::{InPlaceStatus, Stage};
use howdah_crds::cluster::{Durability, Updates};
use howdah_crds::network_spec::{Route, Services};
use howdah_crds::status::{Phase, Role};
use howdah_crds::{PostgresClusterSpec, names};
use howdah_quorum::{Member, Record, quorum_copies};
use k8s_openapi::api::core::v1::PersistentVolumeClaim;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::Value;

use crate::change::moves;
use crate::claim::Claim;
use crate::environment::Environment;
use crate::kind::{Key, Kind};
use crate::objects::workload::{STORAGE_ANNOTATION, WAL_ANNOTATION};
use crate::objects::{job, pod, pooler};
use crate::seat::{self, Seat};
use crate::snapshot::{Instance, Snapshot};
use crate::{final_flush, version};

pub struct View<'a> {
    pub snapshot: &'a Snapshot,
    pub environment: &'a Environment,
    /// The spec in force.
    pub spec: PostgresClusterSpec,
    pub settings: Settings,
    /// The holder of each [seat](crate::seat).
    pub instances: Vec<Instance<'a>>,
    /// During a replacement, whichever of the old instance and the new does not hold their seat. While the cluster
    /// shrinks, those whose seat is gone.
    pub rivals: Vec<Instance<'a>>,
    /// None if it is missing or cannot be read.
    pub record: Option<Record>,
}

/// A major upgrade that the spec asks for, and that is not done.
#[derive(Clone, Copy)]
pub struct Upgrade<'a> {
    pub from: u32,
    pub to: u32,
    pub old_image: &'a str,
}

impl<'a> View<'a> {
    pub fn name(&self) -> &'a str {
        &self.snapshot.name
    }

    pub fn everyone(&self) -> impl Iterator<Item = &Instance<'a>> {
        self.instances.iter().chain(&self.rivals)
    }

    /// The instances that agents are told of. They heed no other, so no other can clone or become a voter. Without a
    /// record, any rival may be a voter.
    pub fn peers(&self) -> impl Iterator<Item = &Instance<'a>> {
        let may_vote =
            |rival: &&Instance| self.founded().is_none() || self.lists(rival) || moves::is_successor(self, rival);
        self.instances.iter().chain(self.rivals.iter().filter(may_vote))
    }

    pub fn holder_of(&self, rival: &Instance) -> Option<&Instance<'a>> {
        self.instances.iter().find(|holder| Seat::of(holder.ordinal) == Seat::of(rival.ordinal))
    }

    pub fn agent_image(&self) -> &'a str {
        let pinned = self.snapshot.status.agent_image.as_ref();
        pinned.filter(|_| self.settings.agent_updates == Updates::Pinned).unwrap_or(&self.environment.agent_image)
    }

    /// The image for Jobs and copies. A new one gets there only once all instances run it, or the data is upgraded.
    pub fn proven_image(&self) -> &str {
        let is_current = self.snapshot.status.established
            && version::in_status(self.snapshot) >= self.major_version().filter(|_| self.was_upgraded());
        self.snapshot.status.image.as_deref().filter(|_| is_current).unwrap_or(self.running_image())
    }

    /// The image that PostgreSQL is to run from.
    pub fn running_image(&self) -> &str {
        self.upgrade().map_or(&self.settings.image, |upgrade| upgrade.old_image)
    }

    /// The data's version, if the spec asks for a later one.
    pub fn outdated_version(&self) -> Option<u32> {
        self.major_version().filter(|data| Some(*data) < self.settings.version)
    }

    pub fn upgrade(&self) -> Option<Upgrade<'a>> {
        let (from, to) = (self.outdated_version()?, self.settings.version?);
        Some(Upgrade { from, to, old_image: version::image_for(self.snapshot, self.environment, from)? })
    }

    /// The agents are at it, and nothing else is to change.
    pub fn is_upgrading(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.upgrading_into().is_some())
    }

    pub fn was_upgraded(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.upgraded_to().is_some())
    }

    /// An instance whose claim was deleted, and whose data lasts only as long as its pod.
    pub fn held_by_pod(&self) -> Option<&Instance<'a>> {
        let may_have_data = |it: &Instance| it.answer.is_none_or(|answer| answer.has_data) && it.lost_since.is_none();
        self.everyone()
            .find(|it| it.claim_is_deleted() && it.node().is_some() && !it.pod_is_deleted() && may_have_data(it))
    }

    pub fn hibernates(&self) -> bool {
        self.settings.hibernate && self.held_by_pod().is_none() && final_flush::due(self).is_none()
    }

    /// The size that a commit's number of copies follows from. An instance counts once it has voted, so that scaling up
    /// does not make commits wait for more of the instances that are there already.
    pub fn quorum_size(&self) -> usize {
        let stored = self.snapshot.config().and_then(|config| config.quorum_size);
        let before = stored.filter(|_| self.snapshot.status.established).unwrap_or(usize::MAX);
        let stays = |it: &&Instance| self.lists(it) && moves::leaving(self).all(|leaving| leaving.name != it.name);
        let seats: BTreeSet<Seat> = self.everyone().filter(stays).map(|it| Seat::of(it.ordinal)).collect();
        before.min(self.settings.instances).max(seats.len())
    }

    pub fn is_cordoned(&self, instance: &Instance) -> bool {
        instance.last_node.as_ref().is_some_and(|node| self.snapshot.cordoned_nodes.contains(node))
    }

    /// `spec.podTemplate`, merged into Howdah's own.
    pub fn template(&self, instance: &str) -> Result<Value, Flaws> {
        pod::template(self, instance)
    }

    /// Whether the spec's pod templates can be merged into Howdah's.
    pub fn check_templates(&self) -> Result<(), Flaws> {
        // Under a name that no instance has, a template cannot pass by repeating what Howdah sets for one of them.
        self.template(&names::instance(self.name(), 0))?;
        self.settings.pooler.iter().try_for_each(|settings| pooler::deployment(self, settings).map(drop))?;
        self.settings.backup.iter().try_for_each(|backup| job::body(self, backup, Task::Verify).map(drop))
    }

    /// The ServiceAccount of the instances.
    pub fn account(&self) -> String {
        self.settings.account.name.clone().unwrap_or_else(|| self.name().to_owned())
    }

    /// The size of a new volume. It must have room for the data, unless the spec says that less will do.
    pub fn volume_bytes(&self) -> u64 {
        let former = self.snapshot.status.restore.as_ref().map(|restore| restore.volume_bytes.unsigned_abs());
        let others = self.volume_sizes().chain(former).filter(|_| !self.settings.allow_shrink);
        others.fold(self.settings.volume_bytes, u64::max)
    }

    pub fn volume_sizes(&self) -> impl Iterator<Item = u64> {
        self.everyone().filter_map(|it| it.claim.as_ref()?.size())
    }

    /// An instance keeps what it was made with, whatever the spec says by now.
    pub fn has_wal_volume(&self, instance: &Instance) -> bool {
        // A claim that a person has made says nothing of it.
        let was_given = |claim: &PersistentVolumeClaim| {
            let says = |annotation| claim.annotations().contains_key(annotation);
            says(WAL_ANNOTATION) || !says(STORAGE_ANNOTATION) && self.settings.wal.is_some()
        };
        instance.wal_claim.is_some() || instance.claim.as_ref().map_or(self.settings.wal.is_some(), was_given)
    }

    /// What the limits on WAL are shares of, where some instance has a volume for it. That is twice its size, since
    /// the data takes none of it.
    pub fn wal_scale(&self) -> Option<u64> {
        let scale = |it: &Instance| match &it.wal_claim {
            Some(claim) => claim.size().or(claim.claimed_bytes()).map(|bytes| bytes.saturating_mul(2)),
            None => it.claim.as_ref()?.size(),
        };
        self.everyone().filter_map(scale).min().filter(|_| self.everyone().any(|it| it.wal_claim.is_some()))
    }

    /// The restore in place that is to found a new incarnation, and has not been seen to.
    pub fn refounding(&self) -> Option<&InPlaceStatus> {
        self.restoring().filter(|it| matches!(it.stage, Stage::Stopping | Stage::Restoring))
    }

    /// The restore in place that is under way, once the old instances have no more to do for it.
    pub fn restoring(&self) -> Option<&InPlaceStatus> {
        self.snapshot.status.restore.as_ref().filter(|it| !it.awaits_last_commits())
    }

    /// How a founder is to get its data. Once there is data, `spec.bootstrap` has no effect.
    pub fn bootstrap(&self) -> Bootstrap {
        if let Some(restore) = self.refounding() {
            return serde_json::from_value(restore.source.clone()).map_or(Bootstrap::InitdbIfNew, Bootstrap::Restore);
        }
        match &self.settings.source {
            _ if self.has_been_founded() => Bootstrap::InitdbIfNew,
            _ if self.settings.follows() => Bootstrap::Replica,
            // It has been promoted, and has lost its data.
            Source::InitdbIfNew if self.settings.replica.as_ref().is_some_and(|it| it.has_source()) => {
                Bootstrap::Replica
            }
            Source::InitdbIfNew => Bootstrap::InitdbIfNew,
            Source::Initdb => Bootstrap::Initdb,
            Source::Restore(restore) => {
                let claim = self.restore_claim_key().map(|key| self.snapshot.objects.get(&key));
                let can_be_empty = claim.is_none_or(|claim| claim.is_some_and(crate::claim::names_its_volume));
                let initialize_if_empty = restore.initialize_if_empty && can_be_empty;
                Bootstrap::Restore(RestoreConfig { initialize_if_empty, ..*restore.clone() }.into())
            }
            Source::Import(import) => Bootstrap::Import(import.clone()),
            Source::Clone(source) => Bootstrap::Clone(CloneConfig {
                host: self.environment.service_host(&self.read_service_of(source), &self.snapshot.namespace),
                certificate_secret: names::certificate_secret(source),
            }),
        }
    }

    /// The claim that `ifEmpty` asks about, until there is data.
    pub fn restore_claim_key(&self) -> Option<Key> {
        let Source::Restore(restore) = &self.settings.source else { return None };
        let claim = restore.repository.claim().filter(|_| restore.initialize_if_empty && !self.has_been_founded());
        claim.map(|name| Kind::PersistentVolumeClaim.named(name))
    }

    /// The cluster to clone, until there is data.
    pub fn source_key(&self) -> Option<Key> {
        let Source::Clone(source) = &self.settings.source else { return None };
        (!self.has_been_founded()).then(|| Kind::PostgresCluster.named(source))
    }

    fn read_service_of(&self, source: &str) -> String {
        let cluster = self.source_key().and_then(|key| self.snapshot.objects.get(&key));
        let services = cluster.and_then(|it| Services::deserialize(&it["status"]["acceptedSpec"]["services"]).ok());
        services.unwrap_or_default().name(source, Route::Read)
    }

    /// The claims of the repositories that agents need.
    pub fn repository_claims(&self) -> Vec<String> {
        let mut claims: Vec<String> = self.settings.repository_claim().map(str::to_owned).into_iter().collect();
        if let Bootstrap::Restore(restore) = self.bootstrap() {
            claims.extend(restore.repository.claim().map(str::to_owned));
        }
        claims.dedup();
        let source = self.settings.replica.as_ref().and_then(|replica| replica.repository.as_ref()?.claim());
        let source = source.map(str::to_owned).filter(|claim| !claims.contains(claim));
        claims.extend(source);
        claims
    }

    /// Whether the cluster follows another, as its agents have recorded.
    pub fn is_replica(&self) -> bool {
        self.record.as_ref().is_some_and(|record| record.replica.is_some())
    }

    /// Whether it is a replica, or about to become one.
    pub fn takes_no_writes(&self) -> bool {
        self.is_replica() || self.settings.follows()
    }

    /// Why the founder has given up on getting its data.
    pub fn founding_failure(&self) -> Option<&'a str> {
        let founder = self.record.as_ref()?.founder.as_ref()?;
        let problem = self.snapshot.answers.get(&founder.0)?.problem.as_ref()?;
        (problem.kind() == ProblemKind::BadSpec).then_some(&problem.message)
    }

    /// The cluster has had data, whatever has become of it.
    pub fn has_been_founded(&self) -> bool {
        self.founded().is_some() || self.snapshot.status.system_id.is_some()
    }

    pub fn incarnation(&self) -> Option<String> {
        self.record.as_ref().map(|record| record.archived_as().to_string()).or(self.snapshot.status.incarnation.clone())
    }

    /// That of the data.
    pub fn major_version(&self) -> Option<u32> {
        version::of_data(self.snapshot, self.record.as_ref())
    }

    /// What the primary says of the repository.
    pub fn archive(&self) -> Option<&'a Archive> {
        let primary = self.primary().filter(|_| self.settings.backup.is_some() && self.primary_admits_clients())?;
        primary.answer?.archive.as_ref()
    }

    /// The record, once the founder has its data.
    pub fn founded(&self) -> Option<&Record> {
        self.record.as_ref().filter(|record| record.system_id.is_some())
    }

    pub fn instance_of(&self, member: &Member) -> Option<&Instance<'a>> {
        self.everyone().find(|instance| instance.name == member.instance.0)
    }

    pub fn primary(&self) -> Option<&Instance<'a>> {
        self.instance_of(self.record.as_ref()?.primary.as_ref()?)
    }

    pub fn role(&self, instance: &Instance) -> Option<Role> {
        let leads = self.primary().is_some_and(|primary| primary.name == instance.name) && self.is_voter(instance);
        self.founded().map(|_| if leads { Role::Primary } else { Role::Standby })
    }

    /// The record has a voter of this instance's name.
    pub fn lists(&self, instance: &Instance) -> bool {
        self.record.as_ref().is_some_and(|record| seat::is_listed(record, instance))
    }

    /// The record lists the instance, and its agent does not say that the volume is another by now.
    pub fn is_voter(&self, instance: &Instance) -> bool {
        let mut voters = self.record.iter().flat_map(|record| &record.claim.voters);
        voters.any(|voter| {
            voter.instance.0 == instance.name && instance.answer.is_none_or(|answer| answer.member == Some(voter.id))
        })
    }

    /// The phase that an agent reports, if it speaks of the record's epoch.
    fn current_phase(&self, instance: &Instance) -> Option<Phase> {
        let (answer, record) = (instance.answer?, self.record.as_ref()?);
        let seen = answer.record.as_ref()?;
        (seen.epoch == record.epoch && seen.incarnation == record.incarnation).then_some(answer.phase)
    }

    pub fn primary_phase(&self) -> Option<Phase> {
        self.current_phase(self.primary().filter(|primary| self.role(primary) == Some(Role::Primary))?)
    }

    pub fn primary_admits_clients(&self) -> bool {
        matches!(self.primary_phase(), Some(Phase::Serving | Phase::Blocked))
    }

    /// The primary is the only voter, and under `Strict` keeps clients out until a standby has copied it.
    pub fn primary_stands_alone(&self) -> bool {
        let alone =
            self.record.as_ref().is_some_and(|record| record.claim.voters.len() == 1 && record.forced.is_some());
        alone && self.primary_phase() == Some(Phase::Opening) && self.settings.durability == Durability::Strict
    }

    pub fn streams(&self, instance: &Instance) -> bool {
        self.role(instance) == Some(Role::Standby) && self.current_phase(instance) == Some(Phase::Streaming)
    }

    /// It serves or streams as a voter, and nothing is about to stop it.
    pub fn works(&self, instance: &Instance) -> bool {
        self.postgres_works(instance) && instance.pod_is_ready()
    }

    /// The same, whatever the pod's other containers do.
    pub fn postgres_works(&self, instance: &Instance) -> bool {
        let serves = self.role(instance) == Some(Role::Primary) && self.primary_phase() == Some(Phase::Serving);
        let is_stopping = instance.pod_is_deleted() || instance.claim_is_deleted() || instance.is_swapping_container;
        let is_ready = instance.answer.is_some_and(|answer| answer.ready);
        (serves || self.streams(instance)) && self.is_voter(instance) && is_ready && !is_stopping
    }

    pub fn streaming_voters(&self) -> impl Iterator<Item = &Instance<'a>> {
        self.instances.iter().filter(|instance| self.streams(instance) && self.is_voter(instance))
    }

    /// The primary's PostgreSQL runs, whether its agent says so or only its standbys do.
    pub fn primary_is_up(&self) -> bool {
        self.primary_admits_clients()
            || self.primary().is_some_and(|primary| primary.answer.is_none()) && self.streaming_voters().count() > 0
    }

    /// How many instances hold each acknowledged commit while all are well.
    pub fn full_copies(&self) -> usize {
        if self.settings.durability == Durability::Async { 1 } else { quorum_copies(self.settings.instances) }
    }

    pub fn service(&self, route: Route) -> String {
        self.settings.services.name(self.name(), route)
    }

    pub fn read_write_key(&self) -> Key {
        Kind::Service.named(self.service(Route::ReadWrite))
    }
}
