//! One state of a cluster, small enough to copy and hash millions of times.

use std::fmt;

use crate::wal::{End, Wal};

pub const INSTANCES: usize = 3;
/// Each instance can take a new id once.
const IDS: u8 = 2 * INSTANCES as u8;

/// A member. The first ones are `a`, `b` and `c`, and `a2` is the one that replaces `a`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Id(pub u8);

impl Id {
    pub const FOUNDER: Self = Self(0);

    pub fn instance(self) -> usize {
        usize::from(self.0) % INSTANCES
    }

    pub fn is_first(self) -> bool {
        usize::from(self.0) < INSTANCES
    }

    /// The other member that its instance has in its life.
    pub fn twin(self) -> Self {
        Self((self.0 + IDS / 2) % IDS)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", ["a", "b", "c"][self.instance()], if self.is_first() { "" } else { "2" })
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Ids(u8);

impl Ids {
    pub fn has(self, id: Id) -> bool {
        self.0 >> id.0 & 1 == 1
    }

    pub fn set(&mut self, id: Id, present: bool) {
        self.0 = self.0 & !(1 << id.0) | u8::from(present) << id.0;
    }

    pub fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub fn and(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }

    pub fn without(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }

    /// Whether it has an instance's first member, and its second, as two bits.
    pub fn at(self, instance: usize) -> u8 {
        self.0 >> instance & 1 | (self.0 >> (instance + INSTANCES) & 1) << 1
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn iter(self) -> impl Iterator<Item = Id> {
        let rest = |bits: &u8| Some(bits & bits.wrapping_sub(1));
        std::iter::successors(Some(self.0), rest)
            .take_while(|bits| *bits != 0)
            .map(|bits| Id(bits.trailing_zeros() as u8))
    }

    pub fn subsets(self) -> impl Iterator<Item = Self> {
        (0..=self.0).map(Self).filter(move |subset| subset.without(self).is_empty())
    }
}

impl FromIterator<Id> for Ids {
    fn from_iter<T: IntoIterator<Item = Id>>(ids: T) -> Self {
        Self(ids.into_iter().fold(0, |bits, id| bits | 1 << id.0))
    }
}

impl fmt::Debug for Ids {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.iter()).finish()
    }
}

/// `count` of these members: the copies and voters of a voter set, or the standbys that a commit waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Quorum {
    pub count: u8,
    pub of: Ids,
}

impl fmt::Debug for Quorum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} of {:?}", self.count, self.of)
    }
}

/// The record, less its serial. All that a serial does is fail the swaps that were made from an earlier record, so the
/// model drops those at each write. That leaves finitely many states, however often the voter set changes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register {
    pub epoch: u8,
    pub timeline: u8,
    pub primary: Option<Id>,
    pub voter_set: Quorum,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    pub record: Register,
    /// The voter set in a swap that the primary gave up on, and that can still land. Of several, only one can.
    pub abandoned: Option<Quorum>,
    pub hosts: [Host; INSTANCES],
    /// How many commits clients have attempted.
    pub writes: u8,
    /// The WAL up to the last commit that a client was told of, or could read.
    pub acknowledged: Wal,
    /// A commit was acknowledged on a history that lacks an earlier one.
    pub forked: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Host {
    pub id: Id,
    /// The epoch of the newest record that it has stored.
    pub promise: u8,
    pub wal: Wal,
    /// Its volume has been lost or rewound.
    pub discarded: bool,
    /// The WAL of the member that it was before. The voter set goes on counting that one, as it would a node that is off.
    pub former: Wal,
    /// What it told the open election. The answer outlives the member that gave it.
    pub answer: Option<(Id, End)>,
    pub term: Option<Term>,
}

/// The reign of an epoch's winner. It goes on until the winner hears of a later epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Term {
    pub epoch: u8,
    pub timeline: u8,
    pub sync: Quorum,
    /// None until it is promoted.
    pub run: Option<Run>,
}

/// One run of postgres as a primary.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Run {
    pub access_open: bool,
    /// The checkpointer's flag.
    pub commits_wait: bool,
    /// The standbys that have a walsender, which lingers after they have gone.
    pub senders: Ids,
    /// Those that still receive.
    pub receivers: Ids,
    /// Those that release commits, by the setting that their walsender has loaded.
    pub counted: Ids,
    pub flushed: [u8; IDS as usize],
    /// The end of the WAL when the sync setting came into force everywhere.
    pub barrier: Option<u8>,
}

impl Run {
    pub fn start(sync: Quorum) -> Self {
        Self { commits_wait: sync.count > 0, ..Self::default() }
    }

    pub fn flushed(&self, id: Id) -> u8 {
        self.flushed[usize::from(id.0)]
    }

    /// How many of these standbys have flushed this much.
    pub fn passed(&self, standbys: Ids, len: u8) -> u8 {
        self.senders.and(standbys).iter().filter(|id| self.flushed(*id) >= len).count() as u8
    }
}

impl Host {
    pub fn empty(id: Id) -> Self {
        Self { id, promise: 0, wal: Wal::default(), discarded: false, former: Wal::default(), answer: None, term: None }
    }

    pub fn running(&self) -> Option<(&Term, &Run)> {
        let term = self.term.as_ref()?;
        Some((term, term.run.as_ref()?))
    }

    pub fn run_mut(&mut self) -> Option<&mut Run> {
        self.term.as_mut()?.run.as_mut()
    }
}

impl State {
    pub fn host(&self, id: Id) -> &Host {
        &self.hosts[id.instance()]
    }

    pub fn host_mut(&mut self, id: Id) -> &mut Host {
        &mut self.hosts[id.instance()]
    }

    pub fn wal_of(&self, id: Id) -> Wal {
        let host = self.host(id);
        if host.id == id { host.wal } else { host.former }
    }

    /// Every server that runs as a primary, deposed or not.
    pub fn primaries(&self) -> impl Iterator<Item = (&Host, &Term, &Run)> {
        self.hosts.iter().filter_map(|host| host.running().map(|(term, run)| (host, term, run)))
    }

    pub fn is_current(&self, term: &Term) -> bool {
        term.epoch == self.record.epoch
    }

    pub fn new_ids(&self) -> u8 {
        self.hosts.iter().filter(|host| host.discarded).count() as u8
    }
}
