//! Replaces an instance whose node stays lost, under a new name and on a new volume, and sees the extra ones out.
//!
//! The old instance and the new share an [index](crate::model::index), and agents are told only of the current one.
//! Whichever votes first stays, and only then is the other removed. Until then every step can be taken back, and each
//! follows from stored objects alone.

use howdah_crds::status::ConditionType;
use jiff::{SignedDuration, Timestamp};

use super::change::next::Next;
use super::membership::moves;
use super::reclaim::{self, Removal, RemovalStage};
use super::workload::{self, Workload};
use crate::model::index::Index;
use crate::model::instance::Instance;
use crate::model::labels::{Permit, container};
use crate::model::view::View;

/// How long a replacement that cannot clone keeps its permit.
const PATIENCE: SignedDuration = SignedDuration::from_mins(2);

type Ref<'v> = &'v Instance<'v>;

pub enum Action<'v> {
    /// Keeps an extra instance running.
    Keep(Workload<'v>),
    ReturnPermit(Ref<'v>),
    Wait(Waiting<'v>),
    /// Begins to replace a lost instance.
    Build(Ref<'v>),
    Resume {
        old: Ref<'v>,
        new: Ref<'v>,
    },
    /// The new instance gives its permit back, and the old one is current again.
    Pause(Ref<'v>, PauseReason),
    Remove(Removal<'v>),
}

pub enum Waiting<'v> {
    /// A lost instance's replacement may not start now.
    Hindered(Ref<'v>, Hindrance),
    NewToVote {
        old: Ref<'v>,
        new: Ref<'v>,
    },
    NewToRun {
        old: Ref<'v>,
        new: Ref<'v>,
    },
    OldToVote {
        old: Ref<'v>,
        new: Ref<'v>,
    },
    CurrentToWork {
        current: Ref<'v>,
        extra: Ref<'v>,
    },
    ToStopVoting(Ref<'v>),
    Unfence(Ref<'v>),
    ScaleDown(Ref<'v>),
}

pub enum Hindrance {
    Fenced,
    Never,
    /// An election may need its volume.
    Voter,
    Until(Timestamp),
    NoPrimary,
    OtherReplacement,
    NoPermit,
}

pub enum PauseReason {
    NodeLost,
    NotRunning,
    NoPrimary,
    CloneFails,
}

pub fn decide<'v>(view: &'v View, next: &Next) -> Vec<Action<'v>> {
    let mut run = Replacements { view, next, is_permit_spoken_for: next.takes_permit(), actions: Vec::new() };
    for current in &view.instances.current {
        let extras: Vec<Ref> = view
            .instances
            .extra
            .iter()
            .filter(|extra| Index::of(extra.ordinal) == Index::of(current.ordinal))
            .collect();
        if extras.is_empty() {
            run.actions.push(Action::ReturnPermit(current));
            if current.lost_since.is_some() {
                run.start(current, Action::Build(current));
            }
        }
        extras.into_iter().for_each(|extra| run.see_to(Some(current), extra));
    }
    view.instances
        .extra
        .iter()
        .filter(|extra| view.instances.current_for(extra).is_none())
        .for_each(|extra| run.see_to(None, extra));
    run.actions
}

struct Replacements<'v, 'n> {
    view: &'v View<'v>,
    next: &'n Next<'n>,
    is_permit_spoken_for: bool,
    actions: Vec<Action<'v>>,
}

impl<'v> Replacements<'v, '_> {
    fn see_to(&mut self, current: Option<Ref<'v>>, extra: Ref<'v>) {
        match (reclaim::extra_instance(self.view, extra), current) {
            (Some(Removal { stage: RemovalStage::Fenced, .. }), _) => self.spare(extra, Waiting::Unfence(extra)),
            (Some(removal), _) => self.actions.push(Action::Remove(removal)),
            (None, None) => self.keep(extra, Some(Waiting::ScaleDown(extra))),
            (None, Some(_)) if self.view.leadership.founded().is_none() => self.keep(extra, None),
            (None, Some(old)) if moves::is_successor(self.view, extra) => {
                self.keep(extra, Some(Waiting::NewToVote { old, new: extra }))
            }
            (None, Some(current)) if current.is_listed => self.finish(current, extra),
            (None, Some(old)) if old.ordinal < extra.ordinal => self.prepare(old, extra),
            (None, Some(new)) => {
                self.keep(extra, None);
                self.carry_on(extra, new);
            }
        }
    }

    fn keep(&mut self, instance: Ref<'v>, waiting: Option<Waiting<'v>>) {
        self.actions.push(Action::Keep(workload::decide(self.view, instance, self.next)));
        self.actions.extend(waiting.map(Action::Wait));
    }

    /// That may last, so it holds no permit meanwhile.
    fn spare(&mut self, instance: Ref<'v>, waiting: Waiting<'v>) {
        self.actions.push(Action::ReturnPermit(instance));
        self.keep(instance, Some(waiting));
    }

    /// `action` takes a permit.
    fn start(&mut self, old: Ref<'v>, action: Action<'v>) {
        let hindrance = self.hindrance(old);
        self.is_permit_spoken_for |= hindrance.is_none();
        self.actions.push(hindrance.map_or(action, |hindrance| Action::Wait(Waiting::Hindered(old, hindrance))));
    }

    fn hindrance(&self, old: &Instance) -> Option<Hindrance> {
        let view = self.view;
        Some(match moves::replacement_due(view, old) {
            _ if old.is_fenced => Hindrance::Fenced,
            None => Hindrance::Never,
            Some(_) if old.is_listed => Hindrance::Voter,
            Some(due) if view.snapshot.now < due => Hindrance::Until(due),
            Some(_) if !moves::has_primary_to_copy(view) => Hindrance::NoPrimary,
            Some(_) if self.is_permit_spoken_for || view.instances.all().any(Instance::has_permit) => {
                Hindrance::OtherReplacement
            }
            Some(_) if view.snapshot.replacement_permits_taken >= Permit::COUNT => Hindrance::NoPermit,
            Some(_) => return None,
        })
    }

    /// The old instance is still current, so it can simply rejoin if its node comes back.
    fn prepare(&mut self, old: Ref<'v>, new: Ref<'v>) {
        self.keep(new, None);
        if new.has_permit() {
            self.carry_on(old, new);
        } else if old.lost_since.is_none() {
            self.actions.push(Action::Wait(Waiting::OldToVote { old, new }));
        } else if !is_running(new) {
            self.actions.push(Action::Wait(Waiting::NewToRun { old, new }));
        } else {
            self.start(old, Action::Resume { old, new });
        }
    }

    /// The new instance has a permit. One that cannot use it gives it back.
    fn carry_on(&mut self, old: Ref<'v>, new: Ref<'v>) {
        self.actions.push(Action::Wait(Waiting::NewToVote { old, new }));
        self.actions.extend(pause_reason(self.view, old, new).map(|why| Action::Pause(new, why)));
    }

    /// The record lists `current`, and `extra` cannot be removed yet.
    fn finish(&mut self, current: Ref<'v>, extra: Ref<'v>) {
        if extra.is_fenced || !moves::may_leave(self.view, extra) {
            self.actions.push(Action::ReturnPermit(current));
            self.spare(
                extra,
                if extra.is_fenced { Waiting::Unfence(extra) } else { Waiting::CurrentToWork { current, extra } },
            );
        } else {
            self.keep(extra, Some(Waiting::ToStopVoting(extra)));
        }
    }
}

fn is_running(instance: &Instance) -> bool {
    instance.lost_since.is_none() && (instance.answer.is_some() || instance.runs(container::AGENT))
}

fn pause_reason(view: &View, old: &Instance, new: &Instance) -> Option<PauseReason> {
    let snapshot = view.snapshot;
    let made = new.pod.as_ref().map(|pod| &pod.metadata).or(new.set.as_ref().map(|set| &set.metadata));
    let age = snapshot.since(made.and_then(|metadata| metadata.creation_timestamp.as_ref()));
    let unready = snapshot.status.condition(ConditionType::Ready).filter(|ready| ready.status != "True");
    let outage = snapshot.since(unready.map(|ready| &ready.last_transition_time));
    let (old_is_back, has_primary) =
        (old.answer.is_some(), view.instances.primary_is_up() || moves::has_primary_to_copy(view));
    if new.lost_since.is_some() {
        Some(PauseReason::NodeLost)
    } else if !is_running(new) && (old_is_back || age >= PATIENCE) {
        Some(PauseReason::NotRunning)
    } else if !has_primary && !new.has_data() && (old_is_back || outage >= PATIENCE) {
        Some(PauseReason::NoPrimary)
    } else {
        (old_is_back && !new.has_data() && new.problem().is_some()).then_some(PauseReason::CloneFails)
    }
}
