use std::collections::{HashMap, HashSet};

use clap::ValueEnum;
use howdah_quorum::Durability::{self, Available, Strict};
use stateright::Model;

use crate::cluster::{Bounds, Cluster};
use crate::properties::*;
use crate::rule::Rule;
use crate::search::{Verdict, search};

/// Several times what the largest search here needs.
const MAX_STEPS: usize = 60_000_000;

fn bounds(members: u8, durability: Durability, epochs: u8, writes: u8, new_ids: u8) -> Bounds {
    Bounds { members, durability, epochs, writes, new_ids }
}

fn whole(bounds: Bounds) -> Cluster {
    Cluster { bounds, without: None, only: None }
}

/// Requires a finished search, in which all that can happen within the bounds does.
fn assert_safe(bounds: Bounds, impossible: &[&str]) {
    match search(whole(bounds), MAX_STEPS, 1) {
        Verdict::Safe { states, unreached } => {
            println!("{bounds:?}: {states} states");
            assert_eq!(HashSet::<&str>::from_iter(unreached), impossible.iter().copied().collect(), "{bounds:?}");
        }
        verdict => panic!("{bounds:?}: {verdict}"),
    }
}

/// The bounds in which a commit is lost soonest without the rule.
fn weak_spot(rule: Rule) -> Bounds {
    match rule {
        Rule::NewIdentity => bounds(3, Strict, 2, 1, 1),
        Rule::CheckpointerReloads => bounds(2, Available, 2, 1, 0),
        Rule::BarrierOnTimeline => bounds(3, Strict, 3, 3, 0),
        Rule::TimelineFirst | Rule::ResumeOnTimeline => bounds(3, Strict, 3, 2, 0),
        Rule::ReservedTimeline => bounds(3, Strict, 4, 1, 0),
        _ => bounds(3, Strict, 2, 1, 0),
    }
}

fn assert_breaks(property: &'static str, rule: Rule, bounds: Bounds) {
    let verdict = search(Cluster { bounds, without: Some(rule), only: Some(property) }, MAX_STEPS, 1);
    assert!(matches!(verdict, Verdict::Broken { .. }), "without {rule:?}, {property}: {verdict}");
}

#[test]
fn two_members_are_safe() {
    // `Strict` needs both members for a commit, so the old primary has stopped by then.
    assert_safe(bounds(2, Strict, 3, 2, 2), &[SUCCEEDED, WRITTEN_AFTER, LATE_CHECKPOINTER]);
    assert_safe(bounds(2, Available, 4, 2, 1), &[]);
}

#[test]
fn three_strict_members_are_safe_through_elections() {
    assert_safe(bounds(3, Strict, 3, 2, 0), &[RECLONED, REWOUND, LOST_VOTER, LATE_CHECKPOINTER]);
    assert_safe(bounds(3, Strict, 4, 1, 0), &[RECLONED, REWOUND, LOST_VOTER, LATE_CHECKPOINTER]);
}

#[test]
fn three_available_members_are_safe_through_elections() {
    assert_safe(bounds(3, Available, 3, 2, 0), &[RECLONED, REWOUND, LOST_VOTER]);
}

#[test]
fn a_lost_or_rewound_volume_is_safe_among_three_strict_members() {
    assert_safe(bounds(3, Strict, 3, 1, 1), &[LATE_CHECKPOINTER]);
}

#[test]
fn a_lost_or_rewound_volume_is_safe_among_three_available_members() {
    assert_safe(bounds(3, Available, 2, 1, 1), &[SECOND_FAILOVER, STALE_WINNER]);
}

#[test]
fn a_commit_is_lost_without_any_one_rule() {
    for rule in Rule::value_variants() {
        assert_breaks(NOTHING_LOST, *rule, weak_spot(*rule));
    }
}

#[test]
fn each_other_property_can_fail() {
    assert_breaks(VOTER_SET_HOLDS, Rule::Barrier, bounds(3, Strict, 2, 1, 0));
    assert_breaks(ONE_WRITER, Rule::StopOldPrimary, bounds(2, Available, 2, 1, 0));
    assert_breaks(NO_DAMAGE, Rule::ResumeOnTimeline, bounds(2, Strict, 2, 1, 0));
}

#[test]
fn a_search_that_is_cut_short_proves_nothing() {
    assert!(matches!(search(whole(bounds(3, Strict, 2, 1, 0)), 1000, 1), Verdict::Unfinished { .. }));
}

/// Walks the states by equality, which ignores no name, and compares that with what the checker visits.
#[test]
fn one_state_of_each_shape_stands_for_all() {
    for (bounds, renamings) in [(bounds(3, Strict, 2, 1, 0), 6), (bounds(2, Available, 2, 1, 2), 2)] {
        let cluster = whole(bounds);
        let mut pending = cluster.init_states();
        let mut seen: HashSet<_> = pending.iter().copied().collect();
        while let Some(state) = pending.pop() {
            pending.extend(cluster.next_states(&state).into_iter().filter(|next| seen.insert(*next)));
        }
        let mut shapes = HashMap::new();
        seen.iter().for_each(|state| *shapes.entry(state.shape()).or_insert(0) += 1);
        assert!(shapes.values().all(|states| *states <= renamings), "{bounds:?}");
        let verdict = search(cluster, MAX_STEPS, 1);
        assert!(matches!(verdict, Verdict::Safe { states, .. } if states == shapes.len()), "{bounds:?}: {verdict}");
    }
}
