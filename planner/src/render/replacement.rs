//! The writes and the words for replacing and removing instances.

use super::plan::{Event, Plan, Step};
use super::set_aside;
use super::workload::{self, set_permit};
use crate::decide::reclaim::{Disposal, Removal, RemovalReason, RemovalStage};
use crate::decide::replacement::{Action, Hindrance, PauseReason, Waiting};
use crate::model::instance::Instance;
use crate::model::labels::{Permit, REPLACEMENT_PERMIT_LABEL};
use crate::model::view::View;

pub fn render(view: &View, action: &Action, plan: &mut Plan) {
    match action {
        Action::Keep(workload) => workload::keep(view, workload, plan),
        Action::ReturnPermit(instance) => plan.push(set_permit(view, instance, false)),
        Action::Wait(waiting) => plan.waits.push(describe(waiting)),
        Action::Build(old) => {
            let (Some(node), Some(since)) = (&old.last_node, old.lost_since) else { return };
            let event = |new: &str| {
                let note = format!(
                    "{} lost its node {node} at {since:.0}, so {new} is built to replace it. The old volume is kept until then.",
                    old.name
                );
                Event::warning("Replacing", note)
            };
            plan.with_permit = workload::build(view, old, true, event, plan);
        }
        Action::Resume { old, new } => {
            let event = Event::normal("ReplacementResumed", format!("{} goes on to replace {}.", new.name, old.name));
            plan.with_permit.extend(set_permit(view, new, true).map(|step| step.announced(event)));
        }
        Action::Pause(new, why) => {
            let why = match why {
                PauseReason::NodeLost => "its own node is lost",
                PauseReason::NotRunning => "its pod does not run",
                PauseReason::NoPrimary => "there is no primary to copy",
                PauseReason::CloneFails => "its clone fails, and the old instance is back",
            };
            let event =
                Event::warning("ReplacementPaused", format!("{} gives up its permit, because {why}.", new.name));
            plan.push(set_permit(view, new, false).map(|step| step.announced(event)));
        }
        Action::Remove(removal) => remove(view, removal, plan),
    }
}

fn remove(view: &View, Removal { instance, why, stage }: &Removal, plan: &mut Plan) {
    if !matches!(stage, RemovalStage::AtOnce(_)) {
        plan.waits.push(format!("{} is being removed.", instance.name));
    }
    let pvcs = match stage {
        RemovalStage::Fenced | RemovalStage::AwaitingAgents => return,
        RemovalStage::Now(disposal) | RemovalStage::AtOnce(disposal) => match disposal {
            Disposal::Delete(reclaim) => Step::reclaim(view.snapshot, reclaim, Some(removed(view, instance, why))),
            Disposal::SetAside => Vec::from_iter(set_aside::passed_over(view, instance)),
        },
    };
    plan.push(Step::delete(view.snapshot, instance.set_key()).into_iter().chain(pvcs));
}

fn removed(view: &View, instance: &Instance, why: &RemovalReason) -> Event {
    let deleted = format!("{} and its claim are deleted", instance.name);
    let withdrawn = |why: String| Event::normal("ReplacementWithdrawn", format!("{deleted}, because {why}."));
    match why {
        RemovalReason::ScaledDown => {
            Event::normal("ScaledDown", format!("{deleted}, because spec.instances is {}.", view.settings.instances))
        }
        RemovalReason::ReplacedBy(new) => {
            let lingering = if instance.lost_since.is_some() {
                " They linger until their node comes back or is deleted."
            } else {
                ""
            };
            Event::normal("Replaced", format!("{} votes, so {deleted}.{lingering}", new.name))
        }
        RemovalReason::PlaceKeptBy(old) => withdrawn(format!("{} keeps its place", old.name)),
        RemovalReason::NotDueFor(old) => withdrawn(format!("{} is no longer to be replaced", old.name)),
        RemovalReason::OwnNodeLost => withdrawn("its own node stayed lost".to_owned()),
    }
}

fn describe(waiting: &Waiting) -> String {
    match waiting {
        Waiting::Hindered(old, hindrance) => hindered(&old.name, hindrance),
        Waiting::NewToVote { old, new } => {
            format!("{} is replacing {}, whose volume is kept until {0} votes.", new.name, old.name)
        }
        Waiting::NewToRun { old, new } => format!("{} replaces {} once its pod runs.", new.name, old.name),
        Waiting::OldToVote { old, new } => format!("{} is removed once {} votes again.", new.name, old.name),
        Waiting::CurrentToWork { current, extra } => {
            format!("{} is kept until {} works under a primary.", extra.name, current.name)
        }
        Waiting::ToStopVoting(extra) => format!("{} is removed once it no longer votes.", extra.name),
        Waiting::Unfence(extra) => {
            format!("{} is kept until it is unfenced, and then deleted with its volume.", extra.name)
        }
        Waiting::ScaleDown(extra) => {
            format!("{} is removed once the instances that stay work, and it no longer votes.", extra.name)
        }
    }
}

fn hindered(name: &str, hindrance: &Hindrance) -> String {
    match hindrance {
        Hindrance::Fenced => format!("{name} is not replaced while it is fenced."),
        Hindrance::Never => format!("{name} waits for its node, because spec.failover.replaceAfter is never."),
        Hindrance::Voter => format!(
            "{name} is not replaced while the leadership record lists it as a voter, because an election may need its \
             volume."
        ),
        Hindrance::Until(due) => format!("{name} will be replaced at {due:.0} if its node stays lost."),
        Hindrance::NoPrimary => format!("{name} is not replaced while there is no primary to copy."),
        Hindrance::OtherReplacement => format!("{name} waits for this cluster's other replacement."),
        Hindrance::NoPermit => format!(
            "{name} waits for a permit, because {} replacements are under way: see \
             `kubectl get statefulsets -A -l {REPLACEMENT_PERMIT_LABEL}`.",
            Permit::COUNT
        ),
    }
}
