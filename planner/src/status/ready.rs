//! The condition Ready.

use howdah_crds::backup_status::Stage;
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use howdah_crds::text::in_words;
use howdah_quorum::Verb;

use super::finding::{Finding, sentences};
use super::instance;
use crate::decide::readiness::{self, Readiness, is_whole};
use crate::model::instance::Instance;
use crate::model::reason::Reason;
use crate::model::view::View;

pub fn finding(view: &View, readiness: &Readiness) -> Finding {
    match readiness {
        Readiness::Serving(name) => Finding::yes(Reason::Serving, format!("{name} takes writes.")),
        Readiness::Replica(name) => {
            Finding::yes(Reason::Replica, format!("{name} leads a replica, and serves only reads."))
        }
        Readiness::AgentSilent(name) => {
            Finding::yes(Reason::AgentSilent, format!("{name} takes writes, though its agent does not answer."))
        }
        Readiness::Routing(name) => {
            Finding::no(Reason::Routing, format!("{} does not lead to {name} yet.", view.service(Route::ReadWrite)))
        }
        Readiness::DiskFull(name) => {
            Finding::no(Reason::DiskFull, format!("{name} takes no writes: see the condition DiskLow."))
        }
        Readiness::Blocked(name) => {
            let away = view.instances.current.iter().filter(|other| other.name != *name && !other.streams());
            let away = in_words(away.map(|instance| &instance.name));
            let advice = if away.is_empty() { String::new() } else { format!(" Bring back {away}.") };
            Finding::no(
                Reason::TooFewStandbys,
                format!("Commits on {name} wait, because too few standbys answer.{advice}"),
            )
        }
        Readiness::Alone(name) => Finding::no(
            Reason::TooFewStandbys,
            format!(
                "{name} keeps clients out until a standby has copied it. Bring another instance back, or lower \
                 spec.failover.replaceAfter to have those on lost nodes rebuilt now."
            ),
        ),
        Readiness::NotServing(name) => {
            let trouble = view.instances.primary().and_then(|primary| instance::trouble(view, primary));
            let trouble = trouble.unwrap_or_else(|| format!("{name} is starting"));
            Finding::no(Reason::PrimaryNotServing, sentences([&format!("The primary {trouble}")]))
        }
        Readiness::FinalFlush => {
            let reason = if view.snapshot.deletion.is_some() { Reason::Deleting } else { Reason::Restoring };
            Finding::no(reason, "Clients are kept out, so that the last commits can be archived.")
        }
        Readiness::Restoring { name, stage } => Finding::no(
            Reason::Restoring,
            match stage {
                Stage::Stopping => format!("The instances stop for the restore {name}."),
                Stage::Returning => format!("The restore {name} is taken back."),
                Stage::Restoring | Stage::Opening => founding(view, format!("The restore {name} is under way.")),
            },
        ),
        Readiness::Hibernated => {
            Finding::no(Reason::Hibernated, "The cluster is stopped. To start it, remove spec.hibernate.")
        }
        Readiness::Upgrading => Finding::no(Reason::Upgrading, "The instances are stopped for the major upgrade."),
        Readiness::Starting => Finding::no(Reason::Starting, founding(view, "There is no primary yet.".to_owned())),
        Readiness::NoRecord => Finding::no(Reason::NoRecord, "The leadership record is missing or unreadable."),
        Readiness::Electing => Finding::no(Reason::Electing, "A new primary is being elected."),
        Readiness::AgentsUnreachable => Finding::unknown(
            Reason::AgentsUnreachable,
            "No agent answers the operator. Check the nodes, and any NetworkPolicy.",
        ),
        Readiness::VolumesReturned { awaited } => Finding::no(Reason::VolumesReturned, volumes_returned(view, awaited)),
        Readiness::NoReadQuorum { needed } => Finding::no(Reason::NoReadQuorum, no_quorum(view, *needed)),
    }
}

/// Adds what the founder is doing or, until there is one, what the instances lack.
fn founding(view: &View, opening: String) -> String {
    let matters = |instance: &&Instance| {
        view.leadership.founder().map_or(instance.answer.is_none(), |founder| founder == instance.name)
    };
    let trouble = view.instances.current.iter().filter(matters).find_map(|instance| instance::trouble(view, instance));
    sentences([&opening].into_iter().chain(&trouble))
}

/// A sentence and a space, if any volume has come back.
fn news(view: &View) -> String {
    match in_words(readiness::returned(view).iter().map(|instance| &instance.name)) {
        names if names.is_empty() => names,
        names => {
            format!("The data on {names} has come back under a new claim, and may be a snapshot that lacks commits. ")
        }
    }
}

fn volumes_returned(view: &View, awaited: &[String]) -> String {
    let Some(first) = awaited.first() else {
        return news(view) + "The instance with the most WAL is about to be elected.";
    };
    let why = format!("No primary is elected yet, because there may be later commits on {}.", in_words(awaited));
    let instances = view.instances.all().filter(|instance| awaited.contains(&instance.name));
    let troubles: Vec<String> = instances.filter_map(|instance| instance::trouble(view, instance)).collect();
    let way_out = format!("If it cannot start, `kubectl howdah fence {first}` sets its volume aside.");
    news(view) + &sentences([&why].into_iter().chain(&troubles).chain([&way_out]))
}

fn no_quorum(view: &View, needed: usize) -> String {
    let missing = view.leadership.record.iter().flat_map(|record| record.voter_set.counted()).filter_map(|voter| {
        match view.instances.of(voter).and_then(|instance| instance.answer) {
            None => Some(voter.instance.to_string()),
            Some(answer) if answer.member == Some(voter.id) => None,
            Some(_) => Some(format!("{} (on its former volume)", voter.instance)),
        }
    });
    let mut message = format!(
        "{}No primary can be elected without risking acknowledged commits. Bring back {needed} of these: {}.",
        news(view),
        in_words(missing)
    );
    if let Some((survivor, epoch)) =
        view.instances.current.iter().find(|instance| is_whole(instance)).zip(view.leadership.epoch())
    {
        let request = howdah_quorum::Request { instance: survivor.name.as_str().into(), epoch };
        message += &format!(
            " If they are gone for good, this elects the furthest of the others, and gives up what it lacks: \
             `kubectl -n {} annotate --overwrite configmap {} {}={request}`.",
            view.snapshot.namespace,
            names::leadership(view.name()),
            Verb::Force.annotation(),
        );
    }
    message
}
