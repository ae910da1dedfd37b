//! The real planner against models of Kubernetes, the agents and a repository, with people and faults drawn from a seed.
//!
//! No step may remove the last copy of an acknowledged commit, unless a person asked for exactly that. Nor may a restore
//! to the latest commit lack one, or a finished restore run again.
//!
//! `HOWDAH_PLANNER_SEEDS=FIRST..END` runs other seeds than the usual ones.

mod agents;
mod kubernetes;
mod operator;
mod people;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use howdah_contract::config::AgentConfig;
use howdah_planner::model::kind::Kind;
use howdah_quorum::{MemberId, Record};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use serde_json::json;

use crate::stage::repository;
use crate::world::World;

const SEEDS: Range<u64> = 0..32;
const ROUNDS: usize = 70;

type Commits = BTreeSet<u64>;

#[derive(Clone, Default)]
struct Volume {
    member: Option<MemberId>,
    /// None while it has no data.
    commits: Option<Commits>,
    record: Option<Record>,
    claim_deleted_by: Option<Actor>,
}

#[derive(Clone, Copy, PartialEq)]
enum Actor {
    Operator,
    Person,
}

/// What lasts as long as a pod.
#[derive(Clone, Default)]
struct Agent {
    config: Option<AgentConfig>,
    has_flushed: bool,
    has_failed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Violation {
    LastCopyDeletedWithCluster,
    LastCopyDeleted,
    RestoreLacksCommits,
    RestoreRanAgain,
}

/// What the runs must reach between them, or they would prove little.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Milestone {
    RestoredToLatest,
    RestoredToPoint,
    WentBack,
    OldVolumeExpired,
    InstanceRemoved,
    DeletedWithVolumes,
    KeptVolumesAtDeletion,
}

struct Simulation {
    world: World,
    rng: StdRng,
    /// By the instance's ordinal, as are `agents`.
    volumes: BTreeMap<u64, Volume>,
    agents: BTreeMap<u64, Agent>,
    /// By incarnation.
    archive: BTreeMap<String, Commits>,
    bucket_is_up: bool,
    /// The acknowledged commits that neither a person nor a broken disk has done away with.
    owed: Commits,
    finished_restores: BTreeSet<String>,
    counter: u64,
    /// Agents say that their last commits are archived when they are not.
    agents_lie: bool,
    story: Vec<String>,
    violation: Option<Violation>,
    reached: BTreeSet<Milestone>,
}

impl Simulation {
    fn new(seed: u64, agents_lie: bool) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let fate = |rng: &mut StdRng, odds| if rng.random_bool(odds) { "Delete" } else { "Retain" };
        let world = World::new(json!({
            "instances": rng.random_range(1..=3),
            "backup": {"repository": repository(), "schedules": []},
            "onDelete": {"volumes": fate(&mut rng, 0.8), "backups": fate(&mut rng, 0.1)},
        }));
        Self {
            world,
            rng,
            volumes: BTreeMap::new(),
            agents: BTreeMap::new(),
            archive: BTreeMap::new(),
            bucket_is_up: true,
            owed: Commits::new(),
            finished_restores: BTreeSet::new(),
            counter: 100,
            agents_lie,
            story: Vec::new(),
            violation: None,
            reached: BTreeSet::new(),
        }
    }

    fn run(mut self) -> Self {
        for _ in 0..ROUNDS {
            if self.world.snapshot.status.established && self.chance(0.3) || self.chance(0.05) {
                self.act_as_people();
            }
            self.act_as_kubernetes();
            self.act_as_agents();
            self.act_as_operator();
            self.world.wait(2);
            if self.violation.is_some() {
                break;
            }
        }
        self
    }

    fn chance(&mut self, odds: f64) -> bool {
        self.rng.random_bool(odds)
    }

    fn pick<T: Clone>(&mut self, among: &[T]) -> Option<T> {
        among.choose(&mut self.rng).cloned()
    }

    fn unique(&mut self) -> u64 {
        self.counter += 1;
        self.counter
    }

    fn tell(&mut self, event: impl Into<String>) {
        self.story.push(event.into());
    }

    fn ordinals(&self, kind: Kind) -> Vec<u64> {
        self.world.names(kind).iter().filter_map(|name| name.split('-').nth(1)?.parse().ok()).collect()
    }

    /// A volume whose claim the operator has deleted is as good as gone.
    fn copies(&self) -> Commits {
        let lasting = self.volumes.values().filter(|volume| volume.claim_deleted_by != Some(Actor::Operator));
        lasting.flat_map(|volume| &volume.commits).chain(self.archive.values()).flatten().copied().collect()
    }

    /// After a loss that is not the operator's doing.
    fn forgive(&mut self) {
        self.owed = &self.owed & &self.copies();
    }

    fn check(&mut self) {
        let (spec, is_deleted) = (json!(self.world.snapshot.spec), self.world.snapshot.deletion.is_some());
        if is_deleted && spec["onDelete"] == json!({"volumes": "Delete", "backups": "Delete"}) {
            self.owed.clear();
        } else if !self.owed.is_subset(&self.copies()) {
            self.violate(if is_deleted { Violation::LastCopyDeletedWithCluster } else { Violation::LastCopyDeleted });
        }
    }

    fn violate(&mut self, violation: Violation) {
        self.tell(format!("{violation:?}"));
        self.violation.get_or_insert(violation);
    }
}

fn seeds() -> Range<u64> {
    let Ok(range) = std::env::var("HOWDAH_PLANNER_SEEDS") else { return SEEDS };
    let (first, end) = range.split_once("..").expect("HOWDAH_PLANNER_SEEDS is FIRST..END");
    first.parse().unwrap()..end.parse().unwrap()
}

#[test]
fn no_step_removes_the_last_copy_of_a_commit() {
    let (mut reached, mut violations, mut first_story) = (BTreeSet::new(), BTreeMap::<_, Vec<u64>>::new(), None);
    for seed in seeds() {
        let run = Simulation::new(seed, false).run();
        reached.extend(run.reached);
        if let Some(violation) = run.violation {
            violations.entry(violation).or_default().push(seed);
            first_story.get_or_insert(run.story.join("\n"));
        }
    }
    assert!(violations.is_empty(), "{}\nThe seeds of each violation: {violations:?}", first_story.unwrap_or_default());
    assert!(reached.len() > Milestone::KeptVolumesAtDeletion as usize || seeds() != SEEDS, "only {reached:?}");
}

#[test]
fn the_simulation_finds_the_losses_of_an_operator_that_is_told_lies() {
    let mut unseen = BTreeSet::from([Violation::LastCopyDeletedWithCluster, Violation::RestoreLacksCommits]);
    let found_all = SEEDS.into_iter().any(|seed| {
        Simulation::new(seed, true).run().violation.inspect(|violation| _ = unseen.remove(violation));
        unseen.is_empty()
    });
    assert!(found_all, "no run ended in {unseen:?}");
}
