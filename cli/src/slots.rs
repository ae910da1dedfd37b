//! The logical slots that a change of primary would lose.

use howdah_crds::status::ConditionType;
use serde::Deserialize;

use crate::kubectl::Kubectl;
use crate::output::listed;
use crate::snapshot::Snapshot;
use crate::sql::Server;

/// Those that a consumer could resume from. The columns that came with 17 are read as JSON.
const USABLE: &str = "
    SELECT coalesce(json_agg(it ORDER BY name), '[]') FROM (
        SELECT slot_name AS name, coalesce((fields ->> 'synced')::bool, false) AS is_copy
        FROM pg_replication_slots slot, to_jsonb(slot) fields
        WHERE slot_type = 'logical' AND NOT temporary
          AND wal_status IS DISTINCT FROM 'lost' AND fields ->> 'invalidation_reason' IS NULL) it";

#[derive(Deserialize)]
struct Slot {
    name: String,
    is_copy: bool,
}

pub fn reported_risk(snapshot: &Snapshot) -> Option<String> {
    let kind = ConditionType::SlotsAtRisk;
    snapshot.status.is(kind).then(|| format!("A new primary may lack a logical slot. {}", snapshot.message(kind)))
}

/// The condition lags in a large fleet, and stands still without the operator, so the two servers are asked as well.
/// One that cannot be asked holds up no switchover.
pub async fn risk(kubectl: &Kubectl, snapshot: &Snapshot, candidate: &str) -> Option<String> {
    if let Some(risk) = reported_risk(snapshot) {
        return Some(risk);
    }
    let slots = async |instance| Server::briefly_in_pod(kubectl, instance).ask::<Vec<Slot>>("postgres", USABLE).await;
    let (held, copies) = tokio::try_join!(slots(snapshot.primary()?), slots(candidate)).ok()?;
    missing(&held, &copies)
        .map(|names| format!("{candidate} has no copy of these logical slots, which would be lost: {names}. A failover slot is copied once its consumer has read from it."))
}

fn missing(held: &[Slot], copies: &[Slot]) -> Option<String> {
    let is_copied = |slot: &&Slot| copies.iter().any(|copy| copy.is_copy && copy.name == slot.name);
    Some(listed(held.iter().filter(|slot| !is_copied(slot)).map(|slot| &slot.name))).filter(|names| !names.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_namesake_is_no_copy() {
        let slots = |all: &[(&str, bool)]| -> Vec<Slot> {
            all.iter().map(|(name, is_copy)| Slot { name: (*name).to_owned(), is_copy: *is_copy }).collect()
        };
        let held = slots(&[("a", true), ("b", false)]);
        assert_eq!(missing(&held, &slots(&[("a", true), ("b", true), ("c", false)])), None);
        assert_eq!(missing(&held, &slots(&[("a", false)])).as_deref(), Some("a, b"));
    }
}
