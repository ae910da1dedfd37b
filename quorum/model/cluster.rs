//! The model: its bounds, its steps, and what follows from every step.
//!
//! There is no clock and no network. Any step may wait for ever, which is how a member is down, paused or cut off, and
//! any suspicion may arise at any time. What can only put more commits at risk is no step, and happens as early as it
//! can: a reply reaches the primary, a commit is acknowledged, clients are admitted, the barrier is placed.

use howdah_quorum::Durability;
use stateright::{Model, Property};

use crate::product::{self, Spec};
use crate::properties;
use crate::rule::Rule;
use crate::state::{Host, Id, Quorum, Register, State};
use crate::wal::{Entry, Wal};

#[derive(Clone, Copy, Debug)]
pub struct Bounds {
    pub members: u8,
    pub durability: Durability,
    /// The last epoch. The founder has the first.
    pub epochs: u8,
    pub writes: u8,
    /// How many volumes are lost or rewound.
    pub new_ids: u8,
}

#[derive(Clone, Copy)]
pub struct Cluster {
    pub bounds: Bounds,
    pub without: Option<Rule>,
    /// Look for a counterexample to this property alone.
    pub only: Option<&'static str>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Step {
    /// A client commits on this primary.
    Write(Id),
    /// A standby stores a primary's record, however old, clones if it is empty, and connects.
    Follow {
        standby: Id,
        primary: Id,
    },
    Receive {
        standby: Id,
        primary: Id,
    },
    Rewind {
        standby: Id,
        primary: Id,
    },
    /// A primary crashes, and resumes.
    Restart(Id),
    LoseVolume(Id),

    OpenElection,
    /// A voter is disconnected, and reports its position.
    Answer(Id),
    Choose(Register),
    Promote {
        winner: Id,
        onto: u8,
    },

    /// The primary swaps in this voter set.
    Swap(Quorum),
    /// It sends that swap, and crashes or times out before the answer.
    AbandonSwap(Quorum),
    AbandonedSwapLands,
    SetSync {
        primary: Id,
        sync: Quorum,
    },
    WalsenderReloads {
        primary: Id,
        standby: Id,
    },
    CheckpointerReloads(Id),
}

impl Cluster {
    pub fn keeps(&self, rule: Rule) -> bool {
        self.without != Some(rule)
    }

    pub fn spec(&self) -> Spec {
        (self.bounds.members, self.bounds.durability)
    }

    pub fn hosts<'a>(&self, state: &'a State) -> &'a [Host] {
        &state.hosts[..self.bounds.members.into()]
    }

    fn take(&self, state: &mut State, step: Step) -> Option<()> {
        match step {
            Step::Write(primary) => state.write(primary),
            Step::Follow { standby, primary } => state.follow(standby, primary),
            Step::Receive { standby, primary } => state.receive(standby, primary),
            Step::Rewind { standby, primary } => {
                let standby = self.discard(state, standby);
                state.follow(standby, primary)
            }
            Step::Restart(primary) => state.host_mut(primary).restart(),
            Step::LoseVolume(member) => {
                self.discard(state, member);
                Some(())
            }
            Step::OpenElection => {
                self.depose(state);
                state.store(product::opened(state.record))
            }
            Step::Answer(voter) => self.answer(state, voter),
            Step::Choose(record) => self.install(state, record),
            Step::Promote { winner, onto } => state.promote(winner, onto),
            Step::Swap(voter_set) => state.store(product::with_voter_set(state.record, voter_set)),
            Step::AbandonSwap(voter_set) => {
                state.abandoned = Some(voter_set);
                Some(())
            }
            Step::AbandonedSwapLands => state.store(product::with_voter_set(state.record, state.abandoned?)),
            Step::SetSync { primary, sync } => state.host_mut(primary).set_sync(sync),
            Step::WalsenderReloads { primary, standby } => {
                state.host_mut(primary).run_mut().map(|run| run.counted.set(standby, false))
            }
            Step::CheckpointerReloads(primary) => state.host_mut(primary).run_mut().map(|run| run.commits_wait = true),
        }
    }

    fn settle(&self, state: &mut State) {
        state.serve_clients();
        self.place_barrier(state);
        state.forget();
    }
}

impl Model for Cluster {
    type State = State;
    type Action = Step;

    /// The founder has run initdb, and the other volumes are empty.
    fn init_states(&self) -> Vec<State> {
        let record = product::founded();
        let mut state = State {
            record,
            abandoned: None,
            hosts: [0, 1, 2].map(Id).map(Host::empty),
            writes: 0,
            acknowledged: Wal::default(),
            forked: false,
        };
        let founder = state.host_mut(Id::FOUNDER);
        founder.promise = record.epoch;
        founder.wal.push(Entry { epoch: record.epoch, timeline: record.timeline, commit: false });
        self.install(&mut state, record)
            .and_then(|()| state.host_mut(Id::FOUNDER).restart())
            .expect("the founder leads");
        self.settle(&mut state);
        vec![state]
    }

    fn actions(&self, state: &State, steps: &mut Vec<Step>) {
        self.replication_steps(state, steps);
        self.election_steps(state, steps);
        self.voter_set_steps(state, steps);
    }

    fn next_state(&self, before: &State, step: Step) -> Option<State> {
        let mut state = *before;
        self.take(&mut state, step).expect("a step that was offered can be taken");
        self.settle(&mut state);
        (state != *before).then_some(state)
    }

    fn properties(&self) -> Vec<Property<Self>> {
        properties::all().into_iter().filter(|property| self.only.is_none_or(|only| only == property.name)).collect()
    }
}

impl State {
    /// Writes the record, which fails every swap that is still on its way.
    pub fn store(&mut self, record: Register) -> Option<()> {
        (self.record, self.abandoned) = (record, None);
        Some(())
    }
}
