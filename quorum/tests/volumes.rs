//! What one member does about a full volume, or about WAL that does not come.

use std::collections::VecDeque;
use std::time::Duration;

use howdah_quorum::*;

fn member(name: &str, id: u64) -> Member {
    Member { instance: name.into(), id: MemberId(id) }
}

/// Runs the standby `b` for an hour beside a primary that is ahead of it. Returns whether it ever stopped postgres,
/// and whether it ever asked to give up its data.
fn climb(shows_as_streaming: bool, disk: Disk, primary_has_room: bool) -> (bool, bool) {
    let (a, b) = (member("a", 1), member("b", 2));
    let voter_set = VoterSet::new([a.clone(), b.clone()].into(), 2);
    let record = Record::new("i".into(), "a".into()).founded(a.clone(), "7".into()).with_voter_set(voter_set);
    let instances = ["a".into(), "b".into()].into();
    let policy = Policy::new(instances, Durability::Strict, Duration::from_secs(3));
    let stored =
        Durable { id: Some(b.id), record: Some(record.clone()), follows: Some(record.epoch), ..Durable::default() };
    let mut node = Node::new("b".into(), "b".into(), policy, stored, 9, Duration::ZERO);
    let primary = Report {
        instance: "a".into(),
        id: Some(a.id),
        condition: Condition::Up,
        sees_primary: true,
        has_room: primary_has_room,
        source: Some(Source { history: vec![], flushed: Lsn(900), slots: [b.id].into(), checkpointed: true }),
        ..node.report()
    };

    let (mut running, mut stopped, mut gave_up) = (None, false, false);
    for second in 0..3600 {
        let mut events = VecDeque::from([Event::Heard(primary.clone())]);
        while let Some(event) = events.pop_front() {
            for effect in node.step(Duration::from_secs(second), event) {
                match &effect {
                    Effect::Act(Action::Start(_, settings) | Action::Apply(settings)) => {
                        running = Some(settings.clone())
                    }
                    Effect::Act(Action::Stop(_)) => (running, stopped) = (None, true),
                    _ => {}
                }
                let standby = |settings| {
                    Server::Standby(Standby {
                        settings: Some(settings),
                        streaming: shows_as_streaming,
                        received: Lsn(100),
                        replayed: Lsn(100),
                        starved: !shows_as_streaming,
                        end: None,
                        newest_history: record.timeline,
                    })
                };
                let server = running.clone().map_or(Server::Stopped { end: None }, standby);
                let data = Data::Present("7".into());
                events.push_back(match effect {
                    Effect::Observe => Event::Observed(Observation {
                        data,
                        server,
                        stopping: false,
                        restarting: false,
                        barred: false,
                        disk,
                        slot_copies: 0,
                        latency: Latency::Low,
                        is_copy: false,
                    }),
                    Effect::Act(_) => Event::Acted(Outcome::Done),
                    Effect::Probe(_) => Event::Probed(true),
                    Effect::Call(Call::Read) => Event::Answered(Answer::Current(record.clone())),
                    other => panic!("{other:?}"),
                });
            }
            gave_up |= node.report().need.is_some();
        }
    }
    (stopped, gave_up)
}

#[test]
fn data_is_given_up_only_if_a_copy_can_fit() {
    assert_eq!(climb(false, Disk::Roomy, false), (true, true));
    assert_eq!(climb(false, Disk::Full, true), (true, true));
    assert_eq!(climb(false, Disk::Full, false), (true, false));
    assert_eq!(climb(false, Disk::Tight, false), (true, false));
}

#[test]
fn a_receiver_that_hangs_is_restarted() {
    assert!(climb(true, Disk::Roomy, true).0);
}

/// Whether a primary with a full volume stops for a successor. `room` says which of its standbys have some.
fn hands_over(durability: Durability, room: &[bool]) -> bool {
    let members: Vec<Member> = (0..=room.len() as u64).map(|n| member(&n.to_string(), n)).collect();
    let (me, standbys) = (members[0].clone(), &members[1..]);
    let instances = members.iter().map(|it| it.instance.clone()).collect();
    let policy = Policy::new(instances, durability, Duration::from_secs(3));
    let voter_set = VoterSet::new(members.iter().cloned().collect(), policy.copies());
    let record = Record::new("i".into(), me.instance.clone()).founded(me.clone(), "7".into()).with_voter_set(voter_set);
    let term = Term { epoch: record.epoch, timeline: record.timeline, promoted: true, sync: SyncSetting::default() };
    let stored = Durable { id: Some(me.id), record: Some(record.clone()), term: Some(term), ..Durable::default() };
    let mut node = Node::new(me.instance, "a".into(), policy, stored, 9, Duration::ZERO);

    let mut events = vec![Event::Tick, Event::Answered(Answer::Current(record.clone()))];
    events.extend(standbys.iter().zip(room).map(|(standby, &has_room)| {
        let (instance, id) = (standby.instance.clone(), Some(standby.id));
        Event::Heard(Report { instance, id, condition: Condition::Streaming, has_room, ..node.report() })
    }));
    let (timeline, flushed, slots) = (record.timeline, Lsn(100), [].into());
    let server = Server::Primary(Primary {
        settings: None,
        timeline,
        flushed,
        history: vec![],
        slots,
        senders: vec![],
        feed: None,
    });
    let data = Data::Present("7".into());
    events.push(Event::Observed(Observation {
        data,
        server,
        stopping: false,
        restarting: false,
        barred: false,
        disk: Disk::Full,
        slot_copies: 0,
        latency: Latency::Low,
        is_copy: false,
    }));
    events
        .into_iter()
        .any(|event| node.step(Duration::ZERO, event).contains(&Effect::Act(Action::Stop(Shutdown::Clean))))
}

#[test]
fn a_full_primary_leaves_only_if_the_standbys_with_room_can_do_without_it() {
    use Durability::{Async, Available, Strict};
    let cases: [(Durability, &[bool], bool); 8] = [
        (Strict, &[true, true], true),
        (Strict, &[true, false], false),
        (Strict, &[true], false),
        (Strict, &[true, true, true, false], true),
        (Available, &[true], true),
        (Available, &[false], false),
        (Available, &[true, false], false),
        (Async { max_lag_bytes: 0 }, &[true, true], false),
    ];
    for (durability, room, expected) in cases {
        assert_eq!(hands_over(durability, room), expected, "{durability:?} {room:?}");
    }
}
