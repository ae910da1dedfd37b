//! All that is known of a run.

use std::time::Duration;

use howdah_lab::moment::Moment;

use super::fault::Fault;
use crate::workload::History;

/// A shorter gap between commits is not listed as an outage.
pub(super) const SHORTEST_OUTAGE: Duration = Duration::from_millis(250);

pub(super) struct Journal {
    pub subject: String,
    pub seed: u64,
    pub began: Moment,
    pub rounds: Vec<Round>,
    /// Each change of the record's primary. An election has none.
    pub primaries: Vec<(Moment, Option<String>)>,
    /// Of the client that writes through `NAME-rw`.
    pub history: History,
    /// When that client was last known to be trying.
    pub tried_until: Moment,
    pub interrupted: bool,
    /// What went wrong on the way.
    pub failures: Vec<String>,
    /// Empty until the run is over.
    pub checks: Vec<Check>,
}

/// One fault, from its start until every instance had rejoined.
pub(super) struct Round {
    pub fault: Fault,
    pub instance: String,
    pub role: Role,
    pub detail: Option<String>,
    pub began: Moment,
    /// Absent if the cluster was not seen whole again.
    pub healed: Option<Moment>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Primary,
    Standby,
}

pub(super) struct Check {
    pub claim: &'static str,
    pub outcome: Outcome,
}

pub(super) enum Outcome {
    Held(String),
    Violated(String),
    /// It could not be checked, which fails the run too.
    Unknown(String),
    /// The image lacks what it takes.
    Unavailable(String),
}

/// A time in which the client of `NAME-rw` had no commit acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Outage {
    pub from: Moment,
    pub to: Moment,
    /// If not, the client gave up first.
    pub ended: bool,
}

impl Outage {
    pub fn length(self) -> Duration {
        self.to.since(self.from)
    }
}

impl Round {
    pub fn target(&self) -> String {
        format!("{} {}", if self.role == Role::Primary { "primary" } else { "standby" }, self.instance)
    }
}

impl Outcome {
    pub fn words(&self) -> (&'static str, &str) {
        match self {
            Self::Held(text) => ("ok", text),
            Self::Violated(text) => ("VIOLATION", text),
            Self::Unknown(text) => ("UNKNOWN", text),
            Self::Unavailable(text) => ("not checked", text),
        }
    }

    pub fn is_bad(&self) -> bool {
        matches!(self, Self::Violated(_) | Self::Unknown(_))
    }
}

impl Journal {
    pub fn new(subject: &str, seed: u64, began: Moment) -> Self {
        Self {
            subject: subject.to_owned(),
            seed,
            began,
            rounds: Vec::new(),
            primaries: Vec::new(),
            history: History::default(),
            tried_until: began,
            interrupted: false,
            failures: Vec::new(),
            checks: Vec::new(),
        }
    }

    /// The index of the last round that had begun by then.
    pub fn round_at(&self, moment: Moment) -> Option<usize> {
        self.rounds.partition_point(|round| round.began <= moment).checked_sub(1)
    }

    pub fn outages(&self) -> Vec<Outage> {
        let ended = self.history.gaps(SHORTEST_OUTAGE).into_iter().map(|(from, to)| Outage { from, to, ended: true });
        let open = self.history.last_acknowledged_at().map(|from| Outage { from, to: self.tried_until, ended: false });
        // The newest commits may still be on their way from the client.
        ended.chain(open.filter(|open| open.length() > Duration::from_secs(2))).collect()
    }

    /// For each round, the outages that ended in it. One begins with the last commit, which may precede its fault.
    pub fn outages_by_round(&self) -> Vec<Vec<Outage>> {
        let mut rounds = vec![Vec::new(); self.rounds.len()];
        for outage in self.outages() {
            if let Some(index) = self.round_at(outage.to) {
                rounds[index].push(outage);
            }
        }
        rounds
    }

    /// Everything that makes the run a failure.
    pub fn problems(&self) -> Vec<String> {
        let bad = self.checks.iter().filter(|check| check.outcome.is_bad());
        self.failures.iter().cloned().chain(bad.map(|check| check.outcome.words().1.to_owned())).collect()
    }
}

/// The longest few, such as `3.21 s, 0.52 s, 0.40 s and 7 more`. A busy machine adds many short ones.
pub(super) fn list(outages: &[Outage]) -> String {
    const SHOWN: usize = 3;
    let show = |outage: &Outage| {
        format!("{}{:.2} s", if outage.ended { "" } else { "at least " }, outage.length().as_secs_f64())
    };
    let mut outages = outages.to_vec();
    outages.sort_by_key(|outage| std::cmp::Reverse(outage.length()));
    let longest = outages.iter().take(SHOWN).map(show).collect::<Vec<_>>().join(", ");
    match outages.len() {
        0 => "none".to_owned(),
        1..=SHOWN => longest,
        count => format!("{longest} and {} more", count - SHOWN),
    }
}

/// Such as `12:05`.
pub(super) fn clock(time: Duration) -> String {
    format!("{}:{:02}", time.as_secs() / 60, time.as_secs() % 60)
}
