use howdah_contract::report::{LogicalSlot, Problem, ProblemKind, SlotState};
use howdah_crds::status::ConditionType::{FaultTolerant, Healthy, Ready, SlotsAtRisk, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::instance::Instance;
use howdah_planner::model::kind::Kind::Pod;
use howdah_planner::status::events::events;
use howdah_planner::status::requeue::{interval, patience};
use jiff::SignedDuration;
use serde_json::json;

use crate::world::World;

#[test]
fn a_silent_agent_is_an_outage_only_once_the_standbys_stop_streaming() {
    let mut world = World::healthy(3);
    world.silence(1);
    world.pass();
    world.expect(Ready, "True AgentSilent", "shop-1");
    world.expect(Healthy, "False InstancesNotReady", "shop-1 does not answer");
    (2..=3).for_each(|ordinal| world.answer(ordinal).phase = Phase::Detached);
    world.pass();
    world.expect(Ready, "False PrimaryNotServing", "shop-1");
    world.silence(3);
    world.pass();
    world.expect(Ready, "False NoReadQuorum", "1 of these: shop-1 and shop-3");
}

#[test]
fn a_slow_agent_is_waited_for_only_while_nothing_else_is_amiss() {
    let waits_long = |world: &World| {
        let snapshot = &world.snapshot;
        patience(&snapshot.status, &Instance::of(snapshot, 1), world.record().map(|record| record.epoch)).as_secs() >= 5
    };
    assert!(waits_long(&World::healthy(3)));
    let troubles: [fn(&mut World); 3] = [
        |world| world.edit(Pod, "shop-1-0", json!({"status": {"conditions": []}})),
        |world| {
            let mut record = world.record().unwrap();
            record.epoch.0 += 1;
            world.publish(&record);
        },
        |world| {
            world.silence(2);
            world.pass();
        },
    ];
    for trouble in troubles {
        let mut world = World::healthy(3);
        trouble(&mut world);
        assert!(!waits_long(&world));
    }
}

#[test]
fn an_agents_verdict_on_the_spec_is_shown_once() {
    let mut world = World::started(3);
    let message = "spec.postgres.parameters.wrok_mem is unknown.";
    for ordinal in 1..=3 {
        world.answer(ordinal).problem = Some(Problem { kind: ProblemKind::BadSpec.into(), message: message.into() });
    }
    let before = world.snapshot.status.clone();
    world.settle();
    world.expect(Stalled, "True InvalidSpec", message);
    let after = &world.snapshot.status;
    assert_eq!(events(&before, after).iter().map(|event| &event.note).collect::<Vec<_>>(), [message]);
    assert_eq!(events(after, after), []);
}

#[test]
fn a_pod_with_no_node_shows_the_schedulers_reason_and_in_time_stalls() {
    for mut world in [World::started(3), World::healthy(3)] {
        world.unschedule(3);
        world.settle();
        let reason = "shop-3 cannot be scheduled: 0/3 nodes are available: 3 Insufficient cpu.";
        world.expect(Healthy, "False InstancesNotReady", reason);
        world.expect(Stalled, "False NotStalled", "");
        world.snapshot.now += SignedDuration::from_mins(2);
        world.settle();
        world.expect(Stalled, "True Unschedulable", reason);
    }
}

#[test]
fn healthy_needs_the_full_number_of_copies() {
    let mut world = World::healthy(5);
    let mut record = world.record().unwrap();
    record.voter_set.copies = 2;
    world.publish(&record);
    world.pass();
    world.expect(Healthy, "False TooFewCopies", "");
}

#[test]
fn agents_hear_of_zones_unless_there_is_one_or_the_spec_ignores_them() {
    for (zones, placement, expected) in [("aab", "Preferred", "aab"), ("aaa", "Preferred", ""), ("aab", "Off", "")] {
        let mut world = World::healthy(3);
        world.snapshot.zones =
            zones.chars().zip(1..).map(|(zone, node)| (format!("node-{node}"), zone.into())).collect();
        world.edit_spec(json!({"placement": {"zones": placement}}));
        world.settle();
        assert_eq!(world.config().zones.into_values().collect::<String>(), expected);
    }
}

#[test]
fn fault_tolerance_looks_at_voters_nodes_and_zones() {
    let mut world = World::healthy(3);
    for (zones, expected) in [("aaa", "True Spread"), ("abc", "True Spread"), ("abb", "False SharedZone")] {
        world.snapshot.zones =
            zones.chars().zip(1..).map(|(zone, node)| (format!("node-{node}"), zone.into())).collect();
        world.pass();
        world.expect(FaultTolerant, expected, "");
    }
    world.edit(Pod, "shop-3-0", json!({"spec": {"nodeName": "node-1"}}));
    world.pass();
    world.expect(FaultTolerant, "False SharedNode", "shop-1 and shop-3");
    world.silence(3);
    world.pass();
    world.expect(FaultTolerant, "False TooFewVoters", "");
    World::healthy(1).expect(FaultTolerant, "False SingleInstance", "");
    World::healthy(2).expect(FaultTolerant, "True Spread", "");
}

#[test]
fn polling_is_fast_after_a_change_and_backs_off() {
    let millis = |world: &World| interval(&world.snapshot, &world.snapshot.status).as_millis();
    let mut world = World::started(3);
    assert_eq!(millis(&world), 500);
    world.snapshot.now += SignedDuration::from_hours(1);
    assert_eq!(millis(&world), 5000);
    assert_eq!(millis(&World::healthy(3)), 15_000);
}

#[test]
fn a_slot_is_at_risk_until_every_standby_has_a_usable_copy() {
    use SlotState::{Lagging, Lost, Sound};
    let slot = |failover, state: SlotState| vec![LogicalSlot { name: "feed".into(), failover, state: state.into() }];
    let sound = || slot(true, Sound);
    let cases = [
        ("18.1", [vec![], vec![], vec![]], "False NoneAtRisk", ""),
        ("18.1", [sound(), sound(), sound()], "False NoneAtRisk", ""),
        ("18.1", [sound(), sound(), vec![]], "True NotCopied", "feed has no copy yet on shop-3:"),
        ("18.1", [sound(), slot(true, Lost), slot(false, Sound)], "True NotCopied", "on shop-2 and shop-3:"),
        ("18.1", [slot(false, Sound), vec![], vec![]], "True NoFailover", "the option failover"),
        ("16.9", [slot(false, Sound), vec![], vec![]], "True NoFailover", "17 and later"),
        ("18.1", [slot(true, Lagging), sound(), sound()], "True Lagging", "catch up"),
        ("18.1", [slot(true, Lost), sound(), sound()], "True Invalidated", "drop it"),
    ];
    for (version, slots, expected, words) in cases {
        let mut world = World::healthy(3);
        for (ordinal, slots) in (1..).zip(slots) {
            let answer = world.answer(ordinal);
            (answer.logical_slots, answer.postgres_version) = (slots, Some(version.into()));
        }
        let before = world.snapshot.status.clone();
        world.pass();
        world.expect(SlotsAtRisk, expected, words);
        assert_eq!(events(&before, &world.snapshot.status).len(), usize::from(!words.is_empty()));
        // Nothing is known while the primary is silent, so the last finding stands.
        world.silence(1);
        world.pass();
        world.expect(SlotsAtRisk, expected, words);
    }
    let mut alone = World::healthy(1);
    alone.answer(1).logical_slots = slot(false, Sound);
    alone.pass();
    alone.expect(SlotsAtRisk, "False NoneAtRisk", "");
}

#[test]
fn a_refused_edit_is_not_healthy_and_costs_one_warning_and_no_more_polling() {
    let mut world = World::healthy(3);
    let before = world.snapshot.status.clone();
    world.edit_spec(json!({"postgres": {"parameters": {"fsync": false}}}));
    world.settle();
    world.expect(Healthy, "False EditRefused", "fsync");
    world.expect(Ready, "True Serving", "");
    let after = &world.snapshot.status;
    assert_eq!(events(&before, after).iter().map(|event| &event.reason).collect::<Vec<_>>(), ["InvalidSpec"]);
    assert_eq!(interval(&world.snapshot, after), interval(&world.snapshot, &before));
    world.edit_spec(json!({"postgres": null}));
    world.settle();
    world.expect(Healthy, "True AllInstancesReady", "");
}

#[test]
fn a_stopping_pod_casts_doubt_on_its_node_only_after_its_grace_period() {
    let mut world = World::healthy(3);
    let deadline = world.snapshot.now + SignedDuration::from_secs(30);
    world.edit(Pod, "shop-3-0", json!({"metadata": {"deletionTimestamp": deadline}}));
    world.pass();
    world.expect(Healthy, "False InstancesNotReady", "shop-3 is stopping.");
    world.snapshot.now += SignedDuration::from_secs(31);
    world.pass();
    world.expect(Healthy, "False InstancesNotReady", "delete the Node");
}
