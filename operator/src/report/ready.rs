//! Whether the cluster takes writes.

use howdah_crds::backup_status::Stage;
use howdah_crds::cluster::Durability;
use howdah_crds::names;
use howdah_crds::status::{ConditionType, Phase};
use howdah_crds::text::in_words;
use howdah_quorum::{Member, Record, Request, Verb};

use super::{Finding, instance, returned, sentences};
use crate::final_flush;
use crate::plan::route;
use crate::snapshot::Instance;
use crate::view::View;

pub(super) fn ready(view: &View) -> Finding {
    // A restore may have to wait for the primary to archive, and clients are served meanwhile.
    let still_serves =
        view.primary_phase() == Some(Phase::Serving) && view.primary().is_some_and(|it| it.set.is_some());
    if final_flush::asked(view).is_some() && still_serves {
        let reason = if view.snapshot.deletion.is_some() { "Deleting" } else { "Restoring" };
        return Finding::no(reason, "Clients are kept out, so that the last commits can be archived.");
    }
    let restore = view.restoring().filter(|it| it.stage != Stage::Opening);
    if let Some(restore) = restore {
        let name = &restore.name;
        let message = match restore.stage {
            Stage::Stopping => format!("The instances stop for the restore {name}."),
            Stage::Returning => format!("The restore {name} is taken back."),
            Stage::Restoring | Stage::Opening => founding(view, format!("The restore {name} is under way.")),
        };
        return Finding::no("Restoring", message);
    }
    if view.hibernates() && !still_serves {
        return Finding::no(super::HIBERNATED, "The cluster is stopped. To start it, remove spec.hibernate.");
    }
    if view.primary_phase() == Some(Phase::Upgrading) {
        return Finding::no("Upgrading", "The instances are stopped for the major upgrade.");
    }
    let Some(record) = view.founded() else { return unrecorded(view) };
    let Some(primary) = view.primary() else {
        return no_quorum(view, record).unwrap_or_else(|| Finding::no("Electing", "A new primary is being elected."));
    };
    let name = &primary.name;
    let serving = |finding| {
        let service = view.read_write_key().name;
        let routed = route::selected(view) == Some(name) && route::is_followed(view);
        if routed { finding } else { Finding::no(route::ROUTING, format!("{service} does not lead to {name} yet.")) }
    };
    match view.primary_phase() {
        Some(Phase::Serving) if view.is_replica() => {
            serving(Finding::yes("Replica", format!("{name} leads a replica, and serves only reads.")))
        }
        Some(Phase::Serving) if primary.answer.is_some_and(|it| it.volumes.iter().any(|volume| volume.full)) => {
            Finding::no("DiskFull", format!("{name} takes no writes: see the condition DiskLow."))
        }
        Some(Phase::Serving) => serving(Finding::yes("Serving", format!("{name} takes writes."))),
        Some(Phase::Blocked) => {
            let away = view.instances.iter().filter(|it| it.name != *name && !view.streams(it)).map(|it| &it.name);
            let message = format!("Commits on {name} wait, because too few standbys answer.");
            let advice = Some(in_words(away)).filter(|it| !it.is_empty()).map(|it| format!("Bring back {it}."));
            Finding::no("TooFewStandbys", sentences([&message].into_iter().chain(&advice)))
        }
        _ if view.primary_stands_alone() => Finding::no(
            "TooFewStandbys",
            format!(
                "{name} keeps clients out until a standby has copied it. Bring another instance back, or lower \
                 spec.failover.replaceAfter to have those on lost nodes rebuilt now."
            ),
        ),
        _ if primary.answer.is_none() && serves_in_silence(view, record, primary) => {
            serving(Finding::yes("AgentSilent", format!("{name} takes writes, though its agent does not answer.")))
        }
        _ if view.snapshot.answers.is_empty() && primary.pod_is_ready() => Finding {
            holds: None,
            ..Finding::no("AgentsUnreachable", "No agent answers the operator. Check the nodes, and any NetworkPolicy.")
        },
        _ => {
            let absent = primary.answer.is_none() || !view.is_voter(primary);
            let could_elect = view.instances.len() > 1 || returned::news(view).is_some();
            no_quorum(view, record).filter(|_| absent && could_elect).unwrap_or_else(|| {
                let trouble = instance::trouble(view, primary).unwrap_or_else(|| format!("{name} is starting"));
                Finding::no("PrimaryNotServing", sentences([&format!("The primary {trouble}")]))
            })
        }
    }
}

/// Agents carry on without a record, and so does the primary that they last knew.
fn unrecorded(view: &View) -> Finding {
    let serves = |it: &&Instance| it.phase() == Phase::Serving && route::selected(view) == Some(&it.name);
    match view.instances.iter().find(serves) {
        Some(primary) => Finding::yes("Serving", format!("{} takes writes.", primary.name)),
        None if view.snapshot.status.system_id.is_some() => {
            Finding::no("NoRecord", "The leadership record is missing or unreadable.")
        }
        None => Finding::no("Starting", founding(view, "There is no primary yet.".to_owned())),
    }
}

/// Adds what the founder is doing or, until there is one, what the instances lack.
fn founding(view: &View, opening: String) -> String {
    let founder = view.record.as_ref().and_then(|record| record.founder.as_ref());
    let matters = |it: &&Instance| founder.map_or(it.answer.is_none(), |founder| founder.0 == it.name);
    let trouble = view.instances.iter().filter(matters).find_map(|it| instance::trouble(view, it));
    sentences([&opening].into_iter().chain(&trouble))
}

/// Judges a primary whose agent does not answer by its standbys or, where it has none, by the kubelet.
fn serves_in_silence(view: &View, record: &Record, primary: &Instance) -> bool {
    if view.instances.len() == 1 {
        return primary.pod_is_ready() && !primary.pod_is_deleted() && view.snapshot.status.is(ConditionType::Ready);
    }
    let copies = if view.settings.durability == Durability::Strict { view.full_copies() } else { record.claim.copies };
    view.streaming_voters().count() + 1 >= copies.max(2)
}

fn no_quorum(view: &View, record: &Record) -> Option<Finding> {
    let answer = |voter: &Member| view.instance_of(voter)?.answer;
    let voters = || record.claim.voters.iter();
    let present = voters().filter(|voter| answer(voter).is_some_and(|it| it.member == Some(voter.id))).count();
    let needed = record.claim.read_quorum().checked_sub(present).filter(|needed| *needed > 0)?;
    if let Some(finding) = returned::finding(view, record) {
        return Some(finding);
    }
    let missing = voters().filter_map(|voter| match answer(voter) {
        None => Some(voter.instance.to_string()),
        Some(answer) if answer.member == Some(voter.id) => None,
        Some(_) => Some(format!("{} (on its former volume)", voter.instance)),
    });
    let mut message = format!(
        "{}No primary can be elected without risking acknowledged commits. Bring back {needed} of these: {}.",
        returned::news(view).map(|news| news + " ").unwrap_or_default(),
        in_words(missing)
    );
    if let Some(survivor) = view.instances.iter().find(|it| returned::is_whole(it)) {
        let request = Request { instance: survivor.name.as_str().into(), epoch: record.epoch };
        message += &format!(
            " If they are gone for good, this elects the furthest of the others, and gives up what it lacks: \
             `kubectl -n {} annotate --overwrite configmap {} {}={request}`.",
            view.snapshot.namespace,
            names::leadership(view.name()),
            Verb::Promote.annotation(),
        );
    }
    Some(Finding::no("NoReadQuorum", message))
}
