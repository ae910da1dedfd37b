//! Users' logical replication slots. From version 17, PostgreSQL copies those made with `failover` to the standbys.

use std::path::Path;

use anyhow::Result;
use howdah_contract::config::AgentConfig;
use howdah_contract::report::LogicalSlot;
use howdah_quorum::ReplicationMode;

use super::names;
use crate::files;

/// In the folder of a slot that existed when a primary became a standby. It goes when the slot does.
pub const LEFT_OVER: &str = "howdah-left-over";
/// Whether slots can be copied to standbys.
pub fn can_fail_over(config: &AgentConfig, major: u32) -> bool {
    major >= 17
        && config.tuning.parameters.get("wal_level").is_some_and(|level| level.trim().eq_ignore_ascii_case("logical"))
}

/// The value of `synchronized_standby_slots`, which holds a change back from consumers until every one of these
/// standbys has it. That is at least what a commit waits for, so no failover discards what a consumer has seen.
pub fn awaited_slots(replication_mode: &ReplicationMode) -> String {
    let ReplicationMode::Lead { sync, .. } = replication_mode else { return String::new() };
    let missing = (sync.standbys.len() < sync.count).then(|| format!("{}nobody", names::SLOT_PREFIX));
    sync.standbys.iter().map(|member| names::slot(member.id)).chain(missing).collect::<Vec<_>>().join(",")
}

/// Marks a stopped primary's slot. It cannot be dropped yet, because the member may still win the election.
pub fn mark_left_over(slot: &Path) -> Result<()> {
    files::replace(&slot.join(LEFT_OVER), "")
}

pub fn usable_copies(slots: &[LogicalSlot]) -> u32 {
    slots.iter().map(|slot| u32::from(slot.is_usable_copy())).sum()
}

#[cfg(test)]
mod tests {
    use howdah_quorum::{Epoch, Member, MemberId, SyncSetting};

    use super::*;

    #[test]
    fn consumers_wait_for_at_least_the_standbys_that_a_commit_does() {
        let awaited = |standbys: u64, count| {
            let standbys = (1..=standbys).map(|id| Member { instance: "a".into(), id: MemberId(id) }).collect();
            awaited_slots(&ReplicationMode::Lead { epoch: Epoch(1), sync: SyncSetting { standbys, count } })
        };
        assert_eq!(awaited(2, 1), "howdah_0000000000000001,howdah_0000000000000002");
        assert_eq!(awaited(1, 2), "howdah_0000000000000001,howdah_nobody");
        assert_eq!(awaited(0, 1), "howdah_nobody");
        assert_eq!(awaited(0, 0), "");
    }
}
