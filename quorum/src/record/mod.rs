//! The leadership record: the one register that says who leads and where acknowledged commits are.

pub(crate) mod fork;
pub(crate) mod replica;
pub(crate) mod upgrade;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Epoch, Fork, Incarnation, Instance, Member, MemberId, Replica, Serial, SystemId, Timeline, Upgrade};

const FORMAT: u32 = 1;

/// Every acknowledged commit, past or to come, is on at least `copies` of the `voters` that count.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct VoterSet {
    pub voters: BTreeSet<Member>,
    pub copies: usize,
    /// No commit waits for these, since it could otherwise stay in the primary's zone. They can still win an election.
    ///
    /// An agent that does not know this field drops it, which leaves a weaker guarantee that is still true.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub uncounted: BTreeSet<MemberId>,
}

impl VoterSet {
    pub fn new(voters: BTreeSet<Member>, copies: usize) -> Self {
        Self { voters, copies, uncounted: BTreeSet::new() }
    }

    /// The voter set whose guarantee holds of any primary.
    pub fn alone(primary: Member) -> Self {
        Self::new(BTreeSet::from([primary]), 1)
    }

    /// Any this many voters include one that holds every acknowledged commit.
    pub fn read_quorum(&self) -> usize {
        self.voters.len().saturating_sub(self.copies) + 1
    }

    /// How many voters that count must join `present` to make a read quorum. They are fewer than just any would be.
    pub fn missing_for_read_quorum(&self, present: impl Fn(&Member) -> bool) -> usize {
        let absent = self.counted().filter(|voter| !present(voter)).count();
        (absent + 1).saturating_sub(self.copies)
    }

    pub fn has_read_quorum(&self, present: impl Fn(&Member) -> bool) -> bool {
        self.missing_for_read_quorum(present) == 0
    }

    pub fn counted(&self) -> impl Iterator<Item = &Member> {
        self.voters.iter().filter(|voter| !self.uncounted.contains(&voter.id))
    }

    pub fn lists(&self, id: MemberId) -> bool {
        self.voters.iter().any(|voter| voter.id == id)
    }
}

/// Changes only by compare-and-swap.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Record {
    pub(crate) format: u32,
    pub serial: Serial,
    pub incarnation: Incarnation,
    /// The instance that may run initdb. It is cleared by the write that sets `system_id`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub founder: Option<Instance>,
    pub system_id: Option<SystemId>,
    pub epoch: Epoch,
    /// Reserved for the newest primary, and never used by another.
    pub timeline: Timeline,
    /// None while an election is open, and before the founder has run initdb.
    pub primary: Option<Member>,
    /// In an election that a person asked for, the instance that wins if it holds all that any other does.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub preferred: Option<Instance>,
    /// The last epoch whose election went past the voter set, and may have lost acknowledged commits.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub forced: Option<Epoch>,
    /// The last major upgrade that was begun.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub upgrade: Option<Box<Upgrade>>,
    /// Present while the cluster follows another.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub replica: Option<Replica>,
    /// The first timeline of its own since it last did.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub branched: Option<Timeline>,
    /// Present if the cluster has come back from copies of its volumes.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub fork: Option<Box<Fork>>,
    #[serde(flatten)]
    pub voter_set: VoterSet,
    /// The fields of a later release, which every write carries along. So a new field belongs at this level.
    #[serde(flatten)]
    pub(crate) unknown: BTreeMap<String, serde_json::Value>,
}

#[derive(Debug, thiserror::Error)]
pub enum RecordError {
    #[error("the leadership record has format {0}, and this release of Howdah reads format {FORMAT}: run a newer one")]
    Newer(u32),
    #[error("the leadership record is damaged: {0}")]
    Damaged(String),
}

impl Record {
    /// The first record of a cluster whose volumes are all empty.
    pub fn new(incarnation: Incarnation, founder: Instance) -> Self {
        Self {
            format: FORMAT,
            serial: Serial(1),
            incarnation,
            founder: Some(founder),
            system_id: None,
            epoch: Epoch(0),
            timeline: Timeline(0),
            primary: None,
            preferred: None,
            forced: None,
            upgrade: None,
            replica: None,
            branched: None,
            fork: None,
            voter_set: VoterSet::default(),
            unknown: BTreeMap::new(),
        }
    }

    pub fn from_json(text: &str) -> Result<Self, RecordError> {
        #[derive(Deserialize)]
        struct Header {
            format: u32,
        }
        let damaged = |error: serde_json::Error| RecordError::Damaged(error.to_string());
        let Header { format } = serde_json::from_str(text).map_err(damaged)?;
        if format > FORMAT {
            return Err(RecordError::Newer(format));
        }
        let record: Self = serde_json::from_str(text).map_err(damaged)?;
        record.flaw().map_or(Ok(record), |flaw| Err(RecordError::Damaged(flaw.to_owned())))
    }

    pub fn to_json(&self) -> String {
        serde_json::to_string(self).expect("a record has only string keys")
    }

    fn flaw(&self) -> Option<&'static str> {
        if self.founder.is_some() == self.system_id.is_some() {
            Some("it must have either a founder or a systemId")
        } else if self.system_id.is_some() && !(1..=self.voter_set.counted().count()).contains(&self.voter_set.copies) {
            Some("copies must be between 1 and the number of voters")
        } else if self.primary.as_ref().is_some_and(|primary| self.voter_set.counted().all(|voter| voter != primary)) {
            Some("the primary must be a voter")
        } else {
            None
        }
    }

    pub fn election_is_open(&self) -> bool {
        self.system_id.is_some() && self.primary.is_none()
    }

    pub fn is_led_by(&self, id: MemberId) -> bool {
        self.primary.as_ref().is_some_and(|primary| primary.id == id)
    }

    /// Whatever else a write does, it ends an upgrade that is under way.
    fn successor(&self) -> Self {
        self.abandoned("a failover or a change of the voters came first", false)
    }

    /// The founder has run initdb, and leads.
    pub fn founded(&self, founder: Member, system_id: SystemId) -> Self {
        let opened = Self {
            founder: None,
            system_id: Some(system_id),
            voter_set: VoterSet::alone(founder.clone()),
            ..self.opened()
        };
        Self { serial: opened.serial, ..opened.won_by(founder) }
    }

    /// As [`Self::founded`], with data that a restore or a clone has left on `timeline`.
    pub fn founded_on(&self, founder: Member, system_id: SystemId, timeline: Timeline) -> Self {
        Self { timeline, ..self.founded(founder, system_id) }
    }

    /// An election is open. With no primary, nobody can change the voter set.
    pub fn opened(&self) -> Self {
        Self { epoch: self.epoch.next(), primary: None, preferred: None, ..self.successor() }
    }

    pub fn opened_for(&self, preferred: Option<Instance>) -> Self {
        Self { preferred, ..self.opened() }
    }

    /// An election is open under a voter set whose guarantee does not follow from the old one's.
    pub fn forced_to(&self, voter_set: VoterSet, preferred: Option<Instance>) -> Self {
        Self { forced: Some(self.epoch.next()), voter_set, ..self.opened_for(preferred) }
    }

    /// The winner may be in another zone, so every voter counts until it has proved otherwise.
    pub fn won_by(&self, winner: Member) -> Self {
        let voter_set = VoterSet::new(self.voter_set.voters.clone(), self.voter_set.copies);
        Self { timeline: self.timeline.next(), primary: Some(winner), preferred: None, voter_set, ..self.successor() }
    }

    pub fn with_voter_set(&self, voter_set: VoterSet) -> Self {
        Self { voter_set, ..self.successor() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const STORED: &str = r#"{"format":1,"serial":2,"incarnation":"first","systemId":"7001","epoch":1,"timeline":1,"primary":{"instance":"shop-1","id":"00000000000000a1"},"voters":[{"instance":"shop-1","id":"00000000000000a1"}],"copies":1}"#;

    #[test]
    fn the_stored_form_is_fixed() {
        let founder = Member { instance: "shop-1".into(), id: MemberId(0xa1) };
        let record = Record::new("first".into(), "shop-1".into()).founded(founder, "7001".into());
        assert_eq!(record.to_json(), STORED);
        assert_eq!(Record::from_json(STORED).unwrap(), record);
    }

    #[test]
    fn impossible_records_are_refused() {
        let edits = [
            (r#""copies":1"#, r#""copies":0"#),
            (r#""copies":1"#, r#""copies":2"#),
            (r#""systemId":"7001""#, r#""systemId":null"#),
            (r#""primary":{"instance":"shop-1""#, r#""primary":{"instance":"shop-2""#),
            ("}", ""),
        ];
        for (from, to) in edits {
            assert!(matches!(Record::from_json(&STORED.replace(from, to)), Err(RecordError::Damaged(_))), "{to}");
        }
    }

    #[test]
    fn the_fields_of_a_later_release_outlast_every_write_and_the_volumes_copy() {
        let later = r#""later":{"list":[1,"two"]}"#;
        let record = Record::from_json(&STORED.replace(r#""epoch""#, &format!(r#"{later},"epoch""#))).unwrap();
        let (voter_set, member) = (record.voter_set.clone(), record.primary.clone().unwrap());
        let written =
            record.with_voter_set(voter_set.clone()).opened().won_by(member).demoted().forced_to(voter_set, None);
        let durable = crate::Durable { record: Some(written), ..Default::default() };
        let reread: crate::Durable = serde_json::from_str(&serde_json::to_string(&durable).unwrap()).unwrap();
        let json = reread.record.unwrap().to_json();
        assert!(json.ends_with(&format!(r#""copies":1,{later}}}"#)), "{json}");
    }

    #[test]
    fn a_newer_format_is_not_mistaken_for_damage() {
        assert!(matches!(Record::from_json(r#"{"format":2}"#), Err(RecordError::Newer(2))));
    }
}
