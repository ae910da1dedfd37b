//! The decisions that the model leaves to the product's own code.
//!
//! Each function turns the model's small values into the real types, asks, and turns the answer back. The same
//! questions come up in millions of states, so the answers are remembered.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::rc::Rc;
use std::time::Duration;

use howdah_quorum::{
    Answer, Call, Condition, Durability, Durable, Effect, Epoch, Event, Instance, Lsn, Member, MemberId, Node, Policy,
    Position, Record, Report, Source, SyncSetting, Timeline, VoterSet,
};

use crate::state::{INSTANCES, Id, Ids, Quorum, Register};
use crate::voter_set::{self, Attendance};
use crate::wal::{End, Wal};

/// Evaluates `$answer` once for each value of `$question`, on each thread.
macro_rules! remembered {
    ($question:expr, $Question:ty => $Answer:ty, $answer:expr) => {{
        thread_local!(static ANSWERS: RefCell<HashMap<$Question, $Answer>> = RefCell::default());
        ANSWERS.with_borrow_mut(|answers| answers.entry($question).or_insert_with(|| $answer).clone())
    }};
}

/// The number of instances, and their durability.
pub type Spec = (u8, Durability);
/// What each instance told the open election.
pub type Answers = [Option<(Id, End)>; INSTANCES];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Change {
    Weaken(Quorum),
    Sync(Quorum),
    Strengthen(Quorum),
}

pub fn founded() -> Register {
    let founder = member(Id::FOUNDER);
    register(&Record::new("model".into(), founder.instance.clone()).founded(founder, "system".into()))
}

pub fn opened(from: Register) -> Register {
    remembered!(from, Register => Register, written(from, Record::opened))
}

pub fn with_voter_set(from: Register, voter_set: Quorum) -> Register {
    remembered!((from, voter_set), (Register, Quorum) => Register, written(from, |it| it.with_voter_set(real_voter_set(voter_set))))
}

/// Every record with which some member could end the election, whichever of the answers have reached it.
pub fn elected(open: Register, answers: Answers) -> Rc<[Register]> {
    remembered!((open, answers), (Register, Answers) => Rc<[Register]>, {
        let answered: Ids = answers.iter().flatten().map(|(id, _)| *id).collect();
        let hearings = answered.subsets().flat_map(|heard| heard.iter().map(move |favourite| (heard, favourite)));
        distinct(hearings.flat_map(|(heard, favourite)| {
            [Decoy::Stale, Decoy::Stranger].into_iter().filter_map(move |it| choose(open, answers, heard, favourite, it))
        }))
    })
}

/// A position that must not count as an answer.
#[derive(Clone, Copy)]
enum Decoy {
    /// A voter reported it in the epoch before.
    Stale,
    /// It comes from a voter's instance, and from a member that is no voter.
    Stranger,
}

/// Shows a real [`Node`] the answers of `heard` and a decoy from each other instance, and returns what it swaps in.
/// Every tie goes to `favourite`.
fn choose(open: Register, answers: Answers, heard: Ids, favourite: Id, decoy: Decoy) -> Option<Register> {
    let mut record = real_record(open);
    record.preferred = Some(instance(favourite));
    let stale = real_record(Register { epoch: open.epoch - 1, ..open });
    let stored = Durable { record: Some(record.clone()), ..Durable::default() };
    let policy = policy((INSTANCES as u8, Durability::Strict));
    let mut node = Node::new("chooser".into(), "chooser".into(), policy, stored, 0, Duration::ZERO);
    // It begins with a read, and swaps nothing until that is answered.
    node.step(Duration::ZERO, Event::Tick);
    for (first, answer) in (0..).map(Id).zip(answers) {
        let voter = if open.voter_set.of.has(first) { first } else { first.twin() };
        let earliest = End { timeline: 1, lsn: 1 };
        let (id, end, theirs) = match (answer.filter(|(id, _)| heard.has(*id)), decoy) {
            (Some((id, end)), _) => (id, end, &record),
            (None, Decoy::Stale) => (voter, earliest, &stale),
            (None, Decoy::Stranger) => (Id(u8::MAX), earliest, &record),
        };
        let report = Report {
            instance: instance(first),
            id: Some(member(id).id),
            record: Some(theirs.clone()),
            condition: Condition::Up,
            stopping: id != favourite,
            disconnected_at: Some(position(end)),
            ..node.report()
        };
        node.step(Duration::ZERO, Event::Heard(report));
    }
    node.step(Duration::ZERO, Event::Answered(Answer::Current(record))).into_iter().find_map(|effect| match effect {
        Effect::Call(Call::Swap { to, .. }) => Some(written(open, |_| *to)),
        _ => None,
    })
}

pub fn first_sync(spec: Spec, primary: Id, voter_set: Quorum) -> Quorum {
    remembered!((spec, primary, voter_set), (Spec, Id, Quorum) => Quorum, {
        sync_quorum(&voter_set::first_sync(&member(primary), &real_voter_set(voter_set), &policy(spec)))
    })
}

/// Every change that a primary could want next, whichever of its voters and `standbys` it believes to be present.
pub fn changes(spec: Spec, primary: Id, voter_set: Quorum, sync: Quorum, standbys: Ids) -> Rc<[Change]> {
    let known = voter_set.of.or(standbys);
    remembered!((spec, primary, voter_set, sync, known), (Spec, Id, Quorum, Quorum, Ids) => Rc<[Change]>, {
        let (me, policy) = (member(primary), policy(spec));
        let (voter_set, sync) = (real_voter_set(voter_set), SyncSetting { standbys: members(sync.of), count: sync.count.into() });
        // A primary keeps one report for each instance, so it never sees both of an instance's members.
        let views = known.subsets().filter(|ids| ids.has(primary) && !ids.iter().any(|id| ids.has(id.twin())));
        let attendances =
            views.flat_map(|ids| [false, true].map(|release_asked| Attendance { present: members(ids), doubtful: [].into(), release_asked }));
        distinct(attendances.filter_map(|attendance| {
            Some(match voter_set::next_change(&me, &voter_set, &sync, &policy, &attendance)? {
                voter_set::Change::Weaken(voter_set) => Change::Weaken(quorum(voter_set.copies, &voter_set.voters)),
                voter_set::Change::Sync(sync) => Change::Sync(sync_quorum(&sync)),
                voter_set::Change::Strengthen(voter_set) => Change::Strengthen(quorum(voter_set.copies, &voter_set.voters)),
            })
        }))
    })
}

/// Whether a standby judges that it can follow a primary without a rewind.
pub fn can_follow(standby: Wal, primary: Wal) -> bool {
    remembered!((standby, primary), (Wal, Wal) => bool, {
        let Position { timeline, lsn } = position(primary.end());
        let history = primary.history().map(position).collect();
        let source = Source { history, flushed: lsn, slots: BTreeSet::new(), checkpointed: true };
        source.extends(timeline, position(standby.end()))
    })
}

/// Applies a real transition, and checks what the model takes for granted of each.
fn written(from: Register, transition: impl FnOnce(&Record) -> Record) -> Register {
    let from = real_record(from);
    let to = transition(&from);
    assert!(to.serial > from.serial, "a write must raise the serial: {}", to.to_json());
    assert!(Record::from_json(&to.to_json()).is_ok(), "a written record must be readable: {}", to.to_json());
    register(&to)
}

fn distinct<T: PartialEq>(items: impl Iterator<Item = T>) -> Rc<[T]> {
    let mut kept = Vec::new();
    for item in items {
        if !kept.contains(&item) {
            kept.push(item);
        }
    }
    kept.into()
}

fn policy((instances, durability): Spec) -> Policy {
    Policy::new((0..instances).map(Id).map(instance).collect(), durability, Duration::from_secs(3))
}

fn instance(id: Id) -> Instance {
    Instance(format!("pg-{}", id.instance()))
}

fn member(id: Id) -> Member {
    Member { instance: instance(id), id: MemberId(id.0.into()) }
}

fn members(ids: Ids) -> BTreeSet<Member> {
    ids.iter().map(member).collect()
}

fn position(end: End) -> Position {
    Position { timeline: Timeline(end.timeline.into()), lsn: Lsn(end.lsn.into()) }
}

fn real_voter_set(voter_set: Quorum) -> VoterSet {
    VoterSet::new(members(voter_set.of), voter_set.count.into())
}

fn real_record(register: Register) -> Record {
    let mut record = Record::new("model".into(), instance(Id::FOUNDER)).founded(member(Id::FOUNDER), "system".into());
    // An earlier epoch's record is an older one.
    record.serial.0 = register.epoch.into();
    record.epoch = Epoch(register.epoch.into());
    record.timeline = Timeline(register.timeline.into());
    record.primary = register.primary.map(member);
    record.voter_set = real_voter_set(register.voter_set);
    record
}

fn id(member: &Member) -> Id {
    Id(member.id.0 as u8)
}

fn quorum(count: usize, members: &BTreeSet<Member>) -> Quorum {
    Quorum { count: count as u8, of: members.iter().map(id).collect() }
}

fn sync_quorum(sync: &SyncSetting) -> Quorum {
    assert!(sync.count <= 1, "with up to three instances, a commit waits for at most one standby");
    quorum(sync.count, &sync.standbys)
}

fn register(record: &Record) -> Register {
    Register {
        epoch: record.epoch.0 as u8,
        timeline: record.timeline.0 as u8,
        primary: record.primary.as_ref().map(id),
        voter_set: quorum(record.voter_set.copies, &record.voter_set.voters),
    }
}
