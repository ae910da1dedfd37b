//! Whether each logical replication slot would come through a failover whole.

use howdah_contract::report::{LogicalSlot, SlotState};
use howdah_crds::durability::Durability;
use howdah_crds::status::ConditionType;
use howdah_crds::text::in_words;

use super::finding::{Finding, sentences};
use crate::model::answer::Answer;
use crate::model::instance::Instance;
use crate::model::reason::Reason;
use crate::model::view::View;

/// The most pressing comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Risk {
    Invalidated,
    Lagging,
    NoFailover,
    Async,
    NotCopied,
}

pub fn at_risk(view: &View) -> Finding {
    let primary = view.instances.primary().and_then(|primary| primary.answer);
    let (Some(primary), true) = (primary, view.instances.primary_admits_clients()) else {
        let last = Finding::last(&view.snapshot.status, ConditionType::SlotsAtRisk);
        return last.filter(Finding::is_true).unwrap_or(Finding::no(Reason::NoneAtRisk, ""));
    };
    let mut risks: Vec<(Risk, String)> = (primary.logical_slots.iter())
        .filter_map(|slot| {
            risk(view, primary, slot).map(|(risk, words)| (risk, format!("The slot {} {words}", slot.name)))
        })
        .collect();
    risks.sort();
    match risks.first() {
        Some((first, _)) => Finding::yes(first.reason(), sentences(risks.iter().map(|(_, message)| message))),
        None => Finding::no(Reason::NoneAtRisk, ""),
    }
}

fn risk(view: &View, primary: &Answer, slot: &LogicalSlot) -> Option<(Risk, String)> {
    let is_copy = |copy: &LogicalSlot| copy.name == slot.name && copy.is_usable_copy();
    let has_copy = |standby: &&Instance| standby.answer.is_some_and(|answer| answer.logical_slots.iter().any(is_copy));
    let lacking: Vec<&String> =
        view.instances.streaming_voters().filter(|standby| !has_copy(standby)).map(|standby| &standby.name).collect();
    let (risk, words) = match slot.state() {
        SlotState::Lost => (Risk::Invalidated, "is invalid: drop it, and start its consumer afresh"),
        SlotState::Lagging => (
            Risk::Lagging,
            "is close to max_slot_wal_keep_size, beyond which it is lost: let its consumer catch up, or drop it",
        ),
        _ if view.instances.current.len() == 1 => return None,
        _ if primary.major_version().is_some_and(|major| major < 17) => {
            (Risk::NoFailover, "would be lost in a failover: only PostgreSQL 17 and later can keep it")
        }
        _ if !slot.failover => {
            (Risk::NoFailover, "would be lost in a failover: have its consumer create it with the option failover")
        }
        _ if view.settings.durability == Durability::Async => {
            (Risk::Async, "can show commits that a failover discards, and then skip others: use another durability")
        }
        _ if lacking.is_empty() => return None,
        _ => {
            let lacking = in_words(lacking);
            let words = format!("has no copy yet on {lacking}: one is made once its consumer has read recent changes");
            return Some((Risk::NotCopied, words));
        }
    };
    Some((risk, words.to_owned()))
}

impl Risk {
    fn reason(self) -> Reason {
        match self {
            Self::Invalidated => Reason::Invalidated,
            Self::Lagging => Reason::Lagging,
            Self::NoFailover => Reason::NoFailover,
            Self::Async => Reason::Async,
            Self::NotCopied => Reason::NotCopied,
        }
    }
}
