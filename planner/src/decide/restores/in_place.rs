//! A restore in place: a new incarnation is founded on new volumes, while the old ones are left as they are.
//!
//! The cluster's `status.restore` holds the [`Stage`], and each stage is stored before anything is done for it. So there
//! is one restore at a time, and any operator can carry on. The leadership record decides between going on and going
//! back: the old record is put back only in place of a new one that has not been founded, by compare-and-swap.
//! The old instances stop only after their [final flush](crate::decide::final_flush), and without one their volumes never expire.

use std::time::Duration;

use howdah_contract::flaws;
use howdah_contract::pod::RECORD_KEY;
use howdah_contract::repository::{Goal, RepositoryConfig, RestoreConfig, Target};
use howdah_crds::backup_status::{InPlaceStatus, LastCommits, Stage};
use howdah_crds::restore::RestorePhase;
use howdah_crds::status::ConditionType;
use howdah_quorum::{Incarnation, Record, RecordError};
use jiff::{SignedDuration, Timestamp};
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde::Deserialize;
use serde_json::json;

use super::halt::Halt;
use super::set_aside;
use crate::decide::final_flush::{self, FlushObstacle, flush_obstacle};
use crate::decide::membership::moves;
use crate::decide::reclaim::{self, Reclaim};
use crate::model::instance::Instance;
use crate::model::kind::Key;
use crate::model::request::Restore;
use crate::model::view::View;
use crate::model::{bootstrap, index, instances};

/// In `NAME-leadership`: no record of the new incarnation exists, and none has been founded.
pub const UNFOUNDED_KEY: &str = "unfounded";
/// There too, until the new incarnation is founded: the old one's record, or nothing if it had none.
pub const FORMER_KEY: &str = "former";
/// There too, while there are two sets of volumes: a copy of `status.restore`, which a cluster that is applied anew lacks.
pub const RESTORE_KEY: &str = "restore";
/// On a PostgresRestore to the latest commit: it goes on without the commits that cannot be archived.
pub const ACCEPT_LOSS_ANNOTATION: &str = "howdah.dev/accept-loss";
pub const CALLED_OFF: &str = "The restore was called off.";
/// How long the primary gets to archive its last commits, unless those are the target.
const FLUSHING: SignedDuration = SignedDuration::from_mins(1);
/// How long after its grace period a pod may still be running on a node that is not known to be lost.
const LINGERING: SignedDuration = SignedDuration::from_secs(30);

/// How much of the usual upkeep applies beside a restore.
#[derive(Clone, Copy)]
pub enum Scope {
    None,
    AsItIs,
    Full,
}

pub struct Action<'v> {
    pub current: &'v InPlaceStatus,
    /// None once the PostgresRestore is deleted or finished.
    pub restore: Option<Restore>,
    pub step: InPlaceStep<'v>,
}

pub enum InPlaceStep<'v> {
    AwaitLastCommits {
        obstacle: Option<FlushObstacle>,
        /// It would wait for good, and a person may want to give those commits up.
        offers_loss: bool,
        /// The address of the primary. Clients are kept out only once a flush has worked, since that may be long in coming.
        trial_flush: Option<&'v str>,
    },
    /// Deletes these StatefulSets and pods.
    Stop(Vec<Key>),
    /// Puts the old record aside, and has whoever founds the cluster restore. Once that is written, `next` is the status.
    Switch {
        former: &'v str,
        next: InPlaceStatus,
    },
    Restoring,
    AwaitReady,
    /// Labels the old PVCs, clears the restore's entries, and then has it succeed.
    Open {
        old_pvcs: Vec<Key>,
        expiry: Option<Timestamp>,
    },
    PutRecordBack {
        record: Option<&'v str>,
    },
    /// Deletes the new instances, each with its StatefulSet first, clears the entries, and then has it fail.
    Discard(Vec<(Key, Reclaim)>),
}

pub(super) fn admit(view: &View, named: &str, incarnation: &str) -> Result<(), Halt> {
    let name = view.name();
    if !view.leadership.has_been_founded {
        Err(Halt::Refuse(format!("The cluster {name} has had no data yet: set its spec.bootstrap.restore instead.")))
    } else if view.takes_no_writes() {
        Err(Halt::Refuse(format!("The cluster {name} is a replica: restore into a new cluster, or promote it first.")))
    } else if named != incarnation {
        Err(Halt::Refuse(format!(
            "spec.inPlace.incarnation is {named}, but {name} now has the incarnation {incarnation}, as after another \
             restore. To restore over that one, name it in a new PostgresRestore."
        )))
    } else {
        Ok(())
    }
}

pub(super) fn begin(
    view: &View,
    restore: &Restore,
    repository: &RepositoryConfig,
    goal: Goal,
    old_incarnation: String,
    keep: Duration,
) -> Result<InPlaceStatus, Halt> {
    if let Some(Err(error @ RecordError::Newer(_))) = view.snapshot.record() {
        return Err(Halt::Wait(format!("Waiting, because {error}.")));
    }
    may_stop(view).map_err(Halt::Wait)?;
    if let Some(database) = view.settings.provision.databases.iter().find(|database| database.absent) {
        let entry = flaws::entry("spec.databases", &database.name);
        return Err(Halt::Wait(format!(
            "The cluster's {entry} is marked absent, and would be dropped from the restored data. Remove the mark or the entry."
        )));
    }
    let succeeds = Some(old_incarnation.clone());
    Ok(InPlaceStatus {
        name: restore.request.name().to_owned(),
        uid: restore.request.uid().to_owned(),
        stage: Stage::Stopping,
        started: Time(view.snapshot.now),
        last_commits: LastCommits::Awaited,
        old_incarnation,
        new_incarnation: Incarnation::numbered(view.snapshot.random.number()).to_string(),
        boundary: index::boundary(view.snapshot, moves::successors_due(view)).try_into().unwrap_or(i64::MAX),
        volume_bytes: view.storage.new_volume_bytes.try_into().unwrap_or(i64::MAX),
        keep_seconds: keep.as_secs().try_into().unwrap_or(i64::MAX),
        source: json!(RestoreConfig {
            repository: repository.clone(),
            goal,
            as_of: None,
            initialize_if_empty: false,
            succeeds
        }),
        failure: None,
    })
}

fn may_stop(view: &View) -> Result<(), String> {
    match view.instances.held_by_pod() {
        Some(Instance { name, .. }) => Err(format!(
            "The claim {name} was deleted, and stopping its pod would destroy its data. Delete that \
             pod to give the data up, or restore into a new cluster."
        )),
        None => Ok(()),
    }
}

/// `next` is the next `status.restore`.
pub fn decide<'v>(view: &'v View, next: &mut Option<InPlaceStatus>) -> (Option<Action<'v>>, Scope) {
    let Some(current) = &view.snapshot.status.restore else {
        *next = view.snapshot.record_map().and_then(|map| serde_json::from_str(map.entry(RESTORE_KEY)?).ok());
        return (None, if next.is_some() { Scope::None } else { Scope::Full });
    };
    let request = Restore::all(&view.snapshot.objects).into_iter().find(|restore| restore.request.uid() == current.uid);
    let has_succeeded = request.as_ref().is_some_and(|restore| restore.status.phase == RestorePhase::Succeeded);
    let mut run = Run { view, current, restore: request.filter(|restore| !restore.is_finished()), next };
    let step = match current.stage {
        _ if !view.snapshot.sees_backups => None,
        Stage::Opening => Some(run.open(has_succeeded)),
        _ if run.new_record().is_some_and(|record| record.system_id.is_some()) => run.enter(Stage::Opening, None),
        Stage::Stopping => run.stop(),
        Stage::Restoring => run.restore(),
        Stage::Returning => run.go_back(),
    };
    let scope = match current.stage {
        _ if current.awaits_last_commits() => Scope::AsItIs,
        Stage::Restoring | Stage::Opening => Scope::Full,
        Stage::Stopping | Stage::Returning => Scope::None,
    };
    (step.map(|step| Action { current, restore: run.restore, step }), scope)
}

struct Run<'v, 'n> {
    view: &'v View<'v>,
    current: &'v InPlaceStatus,
    restore: Option<Restore>,
    next: &'n mut Option<InPlaceStatus>,
}

impl<'v> Run<'v, '_> {
    fn new_record(&self) -> Option<&Record> {
        self.view.leadership.record.as_ref().filter(|record| record.incarnation.0 == self.current.new_incarnation)
    }

    fn entry(&self, key: &str) -> Option<&'v str> {
        self.view.snapshot.record_map()?.entry(key)
    }

    /// No client can have reached the new volumes. A record that is merely missing does not show that.
    fn is_unfounded(&self) -> bool {
        self.new_record().is_some_and(|record| record.system_id.is_none()) || self.entry(UNFOUNDED_KEY).is_some()
    }

    /// Nothing is done for a stage before it is stored.
    fn enter(&mut self, stage: Stage, failure: Option<&str>) -> Option<InPlaceStep<'v>> {
        *self.next = Some(InPlaceStatus { stage, failure: failure.map(str::to_owned), ..self.current.clone() });
        None
    }

    fn stop(&mut self) -> Option<InPlaceStep<'v>> {
        let snapshot = self.view.snapshot;
        let Some(restore) = &self.restore else { return self.enter(Stage::Returning, Some(CALLED_OFF)) };
        let consent = restore.request.stored().annotation(ACCEPT_LOSS_ANNOTATION);
        let (accepts_loss, is_early) =
            (consent.is_some_and(|text| text.trim().eq_ignore_ascii_case("true")), restore.is_early());
        if let Err(why) = may_stop(self.view) {
            return self.enter(Stage::Returning, Some(&why));
        }
        if self.current.last_commits == LastCommits::Awaited {
            return Some(self.await_last_commits(accepts_loss));
        }
        let old = instances::ever(snapshot);
        let has_stopped = |instance: &Instance| {
            let deadline = instance.pod.as_ref().map(|pod| pod.metadata.deletion_timestamp.as_ref());
            let is_late = |time| instance.lost_since.is_some() || snapshot.since(Some(time)) > LINGERING;
            instance.set.is_none() && deadline.is_none_or(|time| time.is_some_and(is_late))
        };
        Some(if is_early {
            // The PostgresRestore first says that it has begun.
            InPlaceStep::Stop(Vec::new())
        } else if !old.iter().all(has_stopped) {
            InPlaceStep::Stop(
                old.iter().map(|old| if old.set.is_some() { old.set_key() } else { old.pod_key() }).collect(),
            )
        } else {
            let former = self.entry(RECORD_KEY).or(self.entry(FORMER_KEY)).unwrap_or_default();
            InPlaceStep::Switch {
                former,
                next: InPlaceStatus { stage: Stage::Restoring, failure: None, ..self.current.clone() },
            }
        })
    }

    fn await_last_commits(&mut self, accepts_loss: bool) -> InPlaceStep<'v> {
        let (view, current) = (self.view, self.current);
        let are_the_target =
            RestoreConfig::deserialize(&current.source).ok().is_none_or(|RestoreConfig { goal, .. }| {
                goal.target == Target::Latest && goal.incarnation.is_none_or(|wanted| wanted == current.old_incarnation)
            });
        let is_late = view.snapshot.since(Some(&current.started)) >= FLUSHING;
        let gives_up = accepts_loss || !are_the_target && is_late;
        if let Some(last_commits) = final_flush::outcome(view).or(gives_up.then_some(LastCommits::Unarchived)) {
            *self.next = Some(InPlaceStatus { last_commits, ..current.clone() });
            return InPlaceStep::Stop(Vec::new());
        }
        let obstacle = flush_obstacle(view);
        InPlaceStep::AwaitLastCommits {
            obstacle,
            offers_loss: are_the_target && (obstacle.is_some() || is_late),
            trial_flush: if final_flush::asked(view).is_none() { final_flush::ready_primary(view) } else { None },
        }
    }

    fn restore(&mut self) -> Option<InPlaceStep<'v>> {
        let knows_of_data = |instance: &Instance| {
            instance.answer.and_then(|answer| answer.record.as_ref()).is_some_and(|record| record.system_id.is_some())
        };
        // The agent takes it for a bootstrap, which the user did not write.
        let failure =
            bootstrap::failure(self.view).map(|problem| problem.message.trim_start_matches("spec.bootstrap.restore: "));
        match failure.or(self.restore.is_none().then_some(CALLED_OFF)) {
            Some(why) if self.is_unfounded() && !self.view.instances.all().any(knows_of_data) => {
                self.enter(Stage::Returning, Some(why))
            }
            _ => Some(InPlaceStep::Restoring),
        }
    }

    fn open(&self, has_succeeded: bool) -> InPlaceStep<'v> {
        let (snapshot, current) = (self.view.snapshot, self.current);
        if self.restore.is_some() && !snapshot.status.is(ConditionType::Ready) {
            return InPlaceStep::AwaitReady;
        }
        let expiry =
            snapshot.now.saturating_add(SignedDuration::from_secs(current.keep_seconds)).unwrap_or(Timestamp::MAX);
        InPlaceStep::Open {
            old_pvcs: if has_succeeded { Vec::new() } else { set_aside::left_by(snapshot, current) },
            // Their clock starts only if the repository has all their commits.
            expiry: current.may_delete_old_volumes().then_some(expiry),
        }
    }

    fn go_back(&mut self) -> Option<InPlaceStep<'v>> {
        let is_new =
            |instance: &Instance| i64::try_from(instance.ordinal).is_ok_and(|ordinal| ordinal > self.current.boundary);
        let new: Vec<Instance> = instances::ever(self.view.snapshot).into_iter().filter(is_new).collect();
        let Some(reclaims) = reclaim::abandoned_restore(&new, self.is_unfounded()) else {
            // The record is lost. Only one that is rebuilt from the new volumes can tell whether clients reached them.
            return self.enter(Stage::Restoring, None);
        };
        // Until the old record is back, a founder could still make the new volumes count.
        Some(if self.new_record().is_some() || self.entry(FORMER_KEY).is_some() {
            InPlaceStep::PutRecordBack { record: self.entry(FORMER_KEY).filter(|text| !text.is_empty()) }
        } else {
            InPlaceStep::Discard(new.iter().map(Instance::set_key).zip(reclaims).collect())
        })
    }
}
