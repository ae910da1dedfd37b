//! A major upgrade, as far as the record knows of it.
//!
//! The write that follows [`UpgradeStage::UnderWay`] decides it: either the primary's, which founds the next
//! incarnation, or any other, which abandons the upgrade. Both keep the voter set's guarantee, since every voter has the data in
//! both versions before the first, and keeps the old one until then.

use serde::{Deserialize, Serialize};

use crate::{Durable, Incarnation, Record, SystemId, Term, Timeline};

/// `pg_upgrade` starts over on this timeline.
const FIRST: Timeline = Timeline(1);

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Upgrade {
    pub version: u32,
    /// Stands for the spec that asked for it.
    pub order: String,
    /// Counts from 1, for each order.
    pub attempt: u32,
    pub stage: UpgradeStage,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum UpgradeStage {
    UnderWay {
        next: Incarnation,
    },
    Abandoned {
        why: String,
        /// Another attempt would end in the same way.
        lasting: bool,
    },
    Done,
}

impl Record {
    /// The incarnation that an upgrade is about to found.
    pub fn upgrading_into(&self) -> Option<&Incarnation> {
        match &self.upgrade.as_ref()?.stage {
            UpgradeStage::UnderWay { next } => Some(next),
            UpgradeStage::Abandoned { .. } | UpgradeStage::Done => None,
        }
    }

    /// The major version that an upgrade founded this incarnation with.
    pub fn upgraded_to(&self) -> Option<u32> {
        self.upgrade.as_ref().filter(|upgrade| upgrade.stage == UpgradeStage::Done).map(|upgrade| upgrade.version)
    }

    pub fn upgrading(&self, upgrade: Upgrade) -> Self {
        Self { serial: self.serial.next(), upgrade: Some(upgrade.into()), ..self.clone() }
    }

    pub fn abandoned(&self, why: &str, lasting: bool) -> Self {
        self.concluded(|| UpgradeStage::Abandoned { why: why.to_owned(), lasting })
    }

    /// None unless an upgrade is under way.
    pub fn upgraded(&self, system_id: SystemId) -> Option<Self> {
        let mut record = self.concluded(|| UpgradeStage::Done);
        (record.incarnation, record.system_id, record.timeline) =
            (self.upgrading_into()?.clone(), Some(system_id), FIRST);
        record.fork = None;
        Some(record)
    }

    fn concluded(&self, stage: impl FnOnce() -> UpgradeStage) -> Self {
        let mut record = self.clone();
        record.serial = self.serial.next();
        if let Some(upgrade) = record.upgrade.as_mut().filter(|_| self.upgrading_into().is_some()) {
            upgrade.stage = stage();
        }
        record
    }
}

impl Durable {
    /// The same member in the same role, with the upgraded data. `record` is any of the new incarnation.
    pub fn upgraded(self, record: Record) -> Self {
        Self { record: Some(record), term: self.term.map(|term| Term { timeline: FIRST, ..term }), ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Member, MemberId};

    fn under_way() -> Record {
        let founder = Member { instance: "a".into(), id: MemberId(1) };
        let stage = UpgradeStage::UnderWay { next: "new".into() };
        let upgrade = Upgrade { version: 18, order: "o".to_owned(), attempt: 1, stage };
        Record::new("old".into(), "a".into()).founded_on(founder, "7".into(), Timeline(4)).upgrading(upgrade)
    }

    #[test]
    fn the_stored_form_is_fixed() {
        let (begun, prefix) = (under_way(), r#""upgrade":{"version":18,"order":"o","attempt":1,"stage":"#);
        for (record, stage) in [
            (begun.clone(), r#"{"underWay":{"next":"new"}}}"#),
            (begun.abandoned("why", true), r#"{"abandoned":{"why":"why","lasting":true}}}"#),
            (begun.upgraded("8".into()).unwrap(), r#""done"}"#),
        ] {
            assert!(record.to_json().contains(&format!("{prefix}{stage}")), "{}", record.to_json());
            assert_eq!(Record::from_json(&record.to_json()).unwrap(), record);
        }
    }

    #[test]
    fn any_other_write_abandons_an_upgrade_for_good() {
        let begun = under_way();
        for next in [
            begun.opened(),
            begun.with_voter_set(begun.voter_set.clone()),
            begun.forced_to(begun.voter_set.clone(), None),
        ] {
            assert_eq!((next.upgrading_into(), next.upgraded("8".into())), (None, None));
        }
    }

    #[test]
    fn an_upgrade_keeps_the_voters_and_stays_done() {
        let (begun, done) = (under_way(), under_way().upgraded("8".into()).unwrap());
        assert_eq!((&done.voter_set, &done.primary, done.epoch), (&begun.voter_set, &begun.primary, begun.epoch));
        assert_eq!((done.incarnation.0.as_str(), done.timeline, done.opened().upgraded_to()), ("new", FIRST, Some(18)));
    }
}
