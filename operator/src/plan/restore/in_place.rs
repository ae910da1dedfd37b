//! A restore in place: a new incarnation is founded on new volumes, while the old ones are left as they are.
//!
//! The cluster's `status.restore` holds the [`Stage`], and each stage is stored before anything is done for it. So there
//! is one restore at a time, and any operator can carry on. The leadership record decides between going on and going
//! back: the old record is put back only in place of a new one that has not been founded, by compare-and-swap.
//! The old instances stop only after their [final flush](crate::final_flush), and without one their volumes never expire.

use std::time::Duration;

use howdah_contract::flaws::entry;
use howdah_contract::pod::RECORD_KEY;
use howdah_contract::repository::{Goal, RepositoryConfig, RestoreConfig, Target};
use howdah_crds::backup_status::{InPlaceStatus, LastCommits, Stage};
use howdah_crds::restore::RestorePhase;
use howdah_crds::status::ConditionType;
use howdah_quorum::{Record, RecordError};
use jiff::SignedDuration;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use kube::ResourceExt;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Halt, caveat, fail, progress, set_aside, succeed};
use crate::change::moves;
use crate::objects::shared::{self, UNFOUNDED_KEY};
use crate::plan::request::Restore;
use crate::plan::{Errand, Plan, Step, Upkeep, drift, record};
use crate::snapshot::Instance;
use crate::view::View;
use crate::{final_flush, seat};

/// In `NAME-leadership`, until the new incarnation is founded: the old one's record, or nothing if it had none.
const FORMER_KEY: &str = "former";
/// There too, while there are two sets of volumes: a copy of `status.restore`, which a cluster that is applied anew lacks.
const RESTORE_KEY: &str = "restore";
/// On a PostgresRestore to the latest commit: it goes on without the commits that cannot be archived.
const ACCEPT_LOSS_ANNOTATION: &str = "howdah.dev/accept-loss";
const CALLED_OFF: &str = "The restore was called off.";
/// How long the primary gets to archive its last commits, unless those are the target.
const FLUSHING: SignedDuration = SignedDuration::from_mins(1);
/// How long after its grace period a pod may still be running on a node that is not known to be lost.
const LINGERING: SignedDuration = SignedDuration::from_secs(30);

pub(super) fn admit(view: &View, named: &str, incarnation: &str) -> Result<(), Halt> {
    let name = view.name();
    if !view.has_been_founded() {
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
    if let Some(database) = view.settings.provision.databases.iter().find(|it| it.absent) {
        let entry = entry("spec.databases", &database.name);
        return Err(Halt::Wait(format!(
            "The cluster's {entry} is marked absent, and would be dropped from the restored data. Remove the mark or the entry."
        )));
    }
    let succeeds = Some(old_incarnation.clone());
    Ok(InPlaceStatus {
        name: restore.request.key.name.clone(),
        uid: restore.request.uid().to_owned(),
        stage: Stage::Stopping,
        started: Time(view.snapshot.now),
        last_commits: LastCommits::Awaited,
        old_incarnation,
        new_incarnation: record::new_incarnation().to_string(),
        boundary: seat::boundary(view.snapshot, moves::successors_due(view)).try_into().unwrap_or(i64::MAX),
        volume_bytes: view.volume_bytes().try_into().unwrap_or(i64::MAX),
        keep_seconds: keep.as_secs().try_into().unwrap_or(i64::MAX),
        source: json!(RestoreConfig { repository: repository.clone(), goal, initialize_if_empty: false, succeeds }),
        failure: None,
    })
}

fn may_stop(view: &View) -> Result<(), String> {
    match view.held_by_pod() {
        Some(Instance { name, .. }) => Err(format!(
            "The claim {name} was deleted, and stopping its pod would destroy its data. Delete that \
             pod to give the data up, or restore into a new cluster."
        )),
        None => Ok(()),
    }
}

pub(in crate::plan) fn plan(view: &View, plan: &mut Plan) -> Upkeep {
    let Some(current) = &view.snapshot.status.restore else {
        plan.restore = entry_of(view, RESTORE_KEY).and_then(|text| serde_json::from_str(text).ok());
        return if plan.restore.is_some() { Upkeep::None } else { Upkeep::Full };
    };
    let restore = Restore::all(&view.snapshot.objects).into_iter().find(|it| it.request.uid() == current.uid);
    let run = Run { view, current, restore };
    match current.stage {
        _ if !view.snapshot.sees_backups => {}
        Stage::Opening => run.open(plan),
        _ if run.new_record().is_some_and(|record| record.system_id.is_some()) => run.enter(Stage::Opening, plan),
        Stage::Stopping => run.stop(plan),
        Stage::Restoring => run.restore(plan),
        Stage::Returning => run.go_back(plan),
    }
    match current.stage {
        _ if current.awaits_last_commits() => Upkeep::AsItIs,
        Stage::Restoring | Stage::Opening => Upkeep::Full,
        Stage::Stopping | Stage::Returning => Upkeep::None,
    }
}

fn entry_of<'a>(view: &View<'a>, key: &str) -> Option<&'a str> {
    view.snapshot.own(&view.snapshot.record_key())?["data"][key].as_str()
}

struct Run<'a> {
    view: &'a View<'a>,
    current: &'a InPlaceStatus,
    restore: Option<Restore>,
}

impl Run<'_> {
    /// None once the PostgresRestore is deleted or finished.
    fn wanted(&self) -> Option<&Restore> {
        self.restore.as_ref().filter(|restore| !restore.is_finished())
    }

    fn new_record(&self) -> Option<&Record> {
        self.view.record.as_ref().filter(|record| record.incarnation.0 == self.current.new_incarnation)
    }

    fn entry(&self, key: &str) -> Option<&str> {
        entry_of(self.view, key)
    }

    fn copy_at(&self, stage: Stage) -> String {
        json!(InPlaceStatus { stage, ..self.current.clone() }).to_string()
    }

    /// No client can have reached the new volumes. A record that is merely missing does not show that.
    fn is_unfounded(&self) -> bool {
        self.new_record().is_some_and(|record| record.system_id.is_none()) || self.entry(UNFOUNDED_KEY).is_some()
    }

    fn write_entries(&self, data: Value) -> Option<Step> {
        let mut map = shared::leadership(self.view, None);
        map.json["data"] = data;
        drift::ensure(self.view.snapshot, &map).map(|step| Step { event: None, ..step })
    }

    fn enter(&self, stage: Stage, plan: &mut Plan) {
        plan.restore = Some(InPlaceStatus { stage, failure: None, ..self.current.clone() });
    }

    fn turn_back(&self, why: &str, plan: &mut Plan) {
        let failure = Some(why.to_owned());
        plan.restore = Some(InPlaceStatus { stage: Stage::Returning, failure, ..self.current.clone() });
    }

    fn say(&self, message: &str, plan: &mut Plan) {
        plan.run(self.wanted().and_then(|restore| restore.request.enter(RestorePhase::Restoring, message)));
    }

    fn stop(&self, plan: &mut Plan) {
        let (view, snapshot) = (self.view, self.view.snapshot);
        let Some(restore) = self.wanted() else { return self.turn_back(CALLED_OFF, plan) };
        if let Err(why) = may_stop(view) {
            return self.turn_back(&why, plan);
        }
        if self.current.last_commits == LastCommits::Awaited {
            return self.await_last_commits(restore, plan);
        }
        self.say("The instances are stopping.", plan);
        if restore.is_early() {
            return;
        }
        // From here on, whoever founds the cluster restores. It is in place before any new instance starts.
        let config = drift::ensure(snapshot, &shared::config(view));
        let old = seat::everyone_ever(snapshot);
        let has_stopped = |instance: &Instance| {
            let deadline = instance.pod.as_ref().map(|pod| pod.metadata.deletion_timestamp.as_ref());
            let is_late = |time| instance.lost_since.is_some() || snapshot.since(Some(time)) > LINGERING;
            instance.set.is_none() && deadline.is_none_or(|time| time.is_some_and(is_late))
        };
        if !old.iter().all(has_stopped) {
            let stop =
                |it: &Instance| Step::delete(snapshot, if it.set.is_some() { it.set_key() } else { it.pod_key() });
            return old.iter().for_each(|instance| plan.push(stop(instance)));
        }
        let former = self.entry(RECORD_KEY).or(self.entry(FORMER_KEY)).unwrap_or_default();
        let entries = json!({
            RECORD_KEY: null, FORMER_KEY: former, UNFOUNDED_KEY: "true", RESTORE_KEY: self.copy_at(Stage::Restoring),
        });
        let steps: Vec<Step> = config.into_iter().chain(self.write_entries(entries)).collect();
        if steps.is_empty() {
            self.enter(Stage::Restoring, plan);
        }
        plan.push(steps);
    }

    fn await_last_commits(&self, restore: &Restore, plan: &mut Plan) {
        let (view, snapshot, current) = (self.view, self.view.snapshot, self.current);
        let are_the_target =
            RestoreConfig::deserialize(&current.source).ok().is_none_or(|RestoreConfig { goal, .. }| {
                goal.target == Target::Latest && goal.incarnation.is_none_or(|it| it == current.old_incarnation)
            });
        let consent = restore.object.annotations().get(ACCEPT_LOSS_ANNOTATION);
        let gives_up = consent.is_some_and(|it| it.trim().eq_ignore_ascii_case("true"))
            || !are_the_target && snapshot.since(Some(&current.started)) >= FLUSHING;
        if let Some(last_commits) = final_flush::outcome(view).or(gives_up.then_some(LastCommits::Unarchived)) {
            plan.restore = Some(InPlaceStatus { last_commits, ..current.clone() });
            return self.say("The instances are stopping.", plan);
        }
        let mut sentences = vec!["The cluster archives its last commits, and then stops.".to_owned()];
        let obstacle = final_flush::obstacle(view);
        let is_held_up = obstacle.is_some() || snapshot.since(Some(&current.started)) >= FLUSHING;
        sentences.extend(obstacle);
        sentences.extend((are_the_target && is_held_up).then(|| {
            format!(
                "To restore without them, and keep the old volumes: `kubectl -n {} annotate pgrestore {} \
                 {ACCEPT_LOSS_ANNOTATION}=true`.",
                snapshot.namespace, current.name
            )
        }));
        self.say(&sentences.join(" "), plan);
        plan.waits.push(format!("The restore {} waits for the last commits to be archived.", current.name));
        // Clients are kept out only once a flush has worked, since that may be long in coming.
        if let Some(primary) = final_flush::ready_primary(view).filter(|_| final_flush::asked(view).is_none()) {
            let steps = drift::ensure(snapshot, &shared::config_with(view, Some(&current.uid))).into_iter().collect();
            plan.errands.push(Errand { flush: Some(primary.to_owned()), steps, request: None });
        }
    }

    fn restore(&self, plan: &mut Plan) {
        let view = self.view;
        let knows_of_data = |it: &Instance| {
            it.answer.and_then(|answer| answer.record.as_ref()).is_some_and(|record| record.system_id.is_some())
        };
        // The agent takes it for a bootstrap, which the user did not write.
        let failure = view.founding_failure().map(|why| why.trim_start_matches("spec.bootstrap.restore: "));
        let why = failure.or(self.wanted().is_none().then_some(CALLED_OFF));
        match why.filter(|_| self.is_unfounded() && !view.everyone().any(knows_of_data)) {
            Some(why) => self.turn_back(why, plan),
            None => {
                let advice = "To go back to the old volumes, delete this PostgresRestore.";
                self.say(&format!("{} {advice}", progress(view.snapshot)), plan);
            }
        }
    }

    fn open(&self, plan: &mut Plan) {
        let (snapshot, current) = (self.view.snapshot, self.current);
        let has_succeeded = self.restore.as_ref().is_some_and(|it| it.status.phase == RestorePhase::Succeeded);
        if self.wanted().is_some() && !snapshot.status.is(ConditionType::Ready) {
            return self.say(&format!("The data is restored. {}", progress(snapshot)), plan);
        }
        let mut steps = if has_succeeded { Vec::new() } else { set_aside::set_expiry(snapshot, current) };
        if steps.is_empty() {
            steps.extend(self.clear_entries());
        }
        if !steps.is_empty() {
            return steps.into_iter().for_each(|step| plan.push([step]));
        }
        let Some(restore) = self.wanted() else { return plan.restore = None };
        let label = format!("{}={}", set_aside::LABEL, current.old_incarnation);
        let mut message = format!(
            "The cluster is Ready, as the incarnation {}. Its old volumes have the label {label}.",
            current.new_incarnation
        );
        if !current.may_delete_old_volumes() {
            message += &format!(
                " They may hold commits that the repository lacks, and are kept until you run `kubectl -n {} delete \
                 pvc -l {label}`.",
                snapshot.namespace
            );
        }
        message.extend(caveat(restore).filter(|_| current.last_commits != LastCommits::Archived));
        plan.run(succeed(restore, &message, snapshot.now));
    }

    fn clear_entries(&self) -> Option<Step> {
        self.view.snapshot.own(&self.view.snapshot.record_key())?;
        self.write_entries(json!({FORMER_KEY: null, UNFOUNDED_KEY: null, RESTORE_KEY: null}))
    }

    fn go_back(&self, plan: &mut Plan) {
        let (view, snapshot) = (self.view, self.view.snapshot);
        let is_new = |it: &Instance| i64::try_from(it.ordinal).is_ok_and(|ordinal| ordinal > self.current.boundary);
        let new: Vec<Instance> = seat::everyone_ever(snapshot).into_iter().filter(is_new).collect();
        if !self.is_unfounded() && new.iter().any(|it| it.is_provisioned() && !it.claim_is_deleted()) {
            // The record is lost. Only one that is rebuilt from the new volumes can tell whether clients reached them.
            return self.enter(Stage::Restoring, plan);
        }
        if self.new_record().is_some() || self.entry(FORMER_KEY).is_some() {
            let record = self.entry(FORMER_KEY).filter(|text| !text.is_empty());
            return plan.push(self.write_entries(json!({
                RECORD_KEY: record, FORMER_KEY: null, UNFOUNDED_KEY: "true", RESTORE_KEY: self.copy_at(Stage::Returning),
            })));
        }
        // No client has reached the new volumes, and no founder can any longer make them count.
        let keys = new.iter().flat_map(|instance| [instance.set_key()].into_iter().chain(instance.claim_keys()));
        let mut steps: Vec<Step> = keys.filter_map(|key| Step::delete(snapshot, key)).collect();
        steps.extend(drift::ensure(snapshot, &shared::config(view)));
        if steps.is_empty() {
            steps.extend(self.clear_entries());
        }
        if !steps.is_empty() {
            return steps.into_iter().for_each(|step| plan.push([step]));
        }
        let Some(restore) = self.wanted() else { return plan.restore = None };
        let why = self.current.failure.as_deref().unwrap_or(CALLED_OFF).trim_end_matches('.');
        plan.run(fail(restore, &format!("{why}. The cluster starts again on its old volumes."), snapshot.now));
    }
}
