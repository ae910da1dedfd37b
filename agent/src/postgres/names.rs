//! How members appear inside PostgreSQL.

use howdah_quorum::{Epoch, Member, MemberId, SyncSetting};

pub const SLOT_PREFIX: &str = "howdah_";
/// Makes commits wait when there is no standby to wait for.
pub const NOBODY: &str = "ANY 1 (nobody)";

/// A slot has one user at a time, so a lingering walsender cannot count a member twice.
pub fn slot(id: MemberId) -> String {
    format!("{SLOT_PREFIX}{id}")
}

pub fn parse_slot(name: &str) -> Option<MemberId> {
    name.strip_prefix(SLOT_PREFIX)?.parse().ok()
}

/// The epoch is in the name, so a primary counts only the standbys that mean to follow *it*, whatever has become of
/// an address. The instance is there for people, and is cut from the left to fit PostgreSQL's 63 bytes.
pub fn application(member: &Member, epoch: Epoch) -> String {
    let instance: Vec<char> = member.instance.0.chars().filter(|c| c.is_ascii_alphanumeric() || *c == '-').collect();
    let instance: String = instance[instance.len().saturating_sub(24)..].iter().collect();
    format!("{instance}:{}:{epoch}", member.id)
}

pub fn parse_application(name: &str) -> Option<(MemberId, Epoch)> {
    let mut parts = name.rsplit(':');
    let epoch = Epoch(parts.next()?.parse().ok()?);
    Some((parts.next()?.parse().ok()?, epoch))
}

/// The value of `synchronous_standby_names`.
pub fn sync_names(epoch: Epoch, sync: &SyncSetting) -> String {
    let mut names: Vec<String> =
        sync.standbys.iter().map(|member| format!("\"{}\"", application(member, epoch))).collect();
    if sync.count == 0 {
        return String::new();
    } else if names.is_empty() {
        names.push("nobody".to_owned());
    }
    format!("ANY {} ({})", sync.count, names.join(", "))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_name_fits_and_gives_back_its_member(instance in ".{0,80}", id: u64, epoch: u64) {
            let name = application(&Member { instance: instance.as_str().into(), id: MemberId(id) }, Epoch(epoch));
            prop_assert!(name.len() <= 63 && !name.contains('"'));
            prop_assert_eq!(parse_application(&name), Some((MemberId(id), Epoch(epoch))));
            prop_assert_eq!(parse_slot(&slot(MemberId(id))), Some(MemberId(id)));
        }
    }

    #[test]
    fn a_setting_with_no_standbys_still_makes_commits_wait() {
        assert_eq!(sync_names(Epoch(1), &SyncSetting { count: 1, ..SyncSetting::default() }), NOBODY);
        assert_eq!(sync_names(Epoch(1), &SyncSetting::default()), "");
    }
}
