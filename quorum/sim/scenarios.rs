//! Single faults in a healthy cluster, whose outcome is more than that it is safe and recovers.

use howdah_quorum::{Disk, Durability, Event, Latency, Verb};
use rand::Rng;

use crate::ledger::Violation;
use crate::world::{AFTER, API, RECOVERY, World, instance};

fn healthy(seed: u64, size: usize, durability: Durability, zones: &'static str) -> Result<World, Violation> {
    let mut world = World::new(seed, None, false);
    (world.size, world.durability, world.zones, world.has_been_async) = (size, durability, zones, false);
    world.start();
    world.recover_within(RECOVERY).map(|()| world)
}

impl World {
    /// Whether it takes commits at the end of so many times `failover.after`.
    fn commits_after(&mut self, periods: u64) -> Result<bool, Violation> {
        self.run_until(self.now + periods * AFTER)?;
        let before = self.ledger.commits();
        self.run_until(self.now + 2 * AFTER).map(|()| self.ledger.commits() > before)
    }

    fn standbys(&self) -> Vec<usize> {
        (0..self.size).filter(|host| Some(*host) != self.primary()).collect()
    }
}

/// A cluster is copied volume by volume between switchovers, and all copies are put back.
#[test]
fn volumes_that_were_copied_at_different_instants_elect_a_primary_unasked() {
    let run = |seed| {
        let mut world = World::new(seed, None, false);
        world.start();
        for host in 0..world.size {
            world.recover_within(RECOVERY)?;
            world.take_snapshot(host);
            let candidate = world.rng.random_range(0..world.size);
            world.ask(Verb::Switchover, candidate);
            world.run_until(world.now + 2 * AFTER)?;
        }
        world.recover_within(RECOVERY)?;
        world.put_all_back();
        world.recover_within(RECOVERY).map(|()| world.force_asked_in.is_none() && world.is_healthy())
    };
    (0..200).for_each(|seed| assert_eq!(run(seed), Ok(true), "seed {seed}"));
}

/// Destroys a zone for good. Returns whether a survivor leads, and commits if there are enough of them.
fn survives_a_zone(seed: u64, zones: &'static str, knows_zones: bool) -> Result<bool, Violation> {
    let durability = if seed.is_multiple_of(2) { Durability::Strict } else { Durability::Available };
    let mut world = healthy(seed, zones.len(), durability, if knows_zones { zones } else { "" })?;
    let candidate = world.rng.random_range(0..world.size);
    world.ask(Verb::Switchover, candidate);
    world.run_until(world.now + 3 * AFTER)?;
    world.recover_within(RECOVERY)?;
    (world.weather.drowsy, world.weather.load) = (0.5, 1.0);
    world.run_until(world.now + AFTER)?;
    let doomed = zones.as_bytes()[world.rng.random_range(0..world.size)];
    let (lost, left): (Vec<usize>, Vec<usize>) = (0..world.size).partition(|host| zones.as_bytes()[*host] == doomed);
    lost.into_iter().for_each(|host| world.lose_volume(host));
    world.weather.drowsy = 0.0;
    let commits = world.commits_after(8)?;
    let can_commit = durability == Durability::Available || left.len() >= world.policy().copies();
    Ok(world.primary().is_some_and(|primary| left.contains(&primary)) && commits == can_commit)
}

#[test]
fn any_one_zone_can_go_however_the_instances_lie() {
    for zones in ["12", "123", "121", "1231", "1212", "1112", "12312", "12121", "11123", "11112"] {
        (0..40).for_each(|seed| assert_eq!(survives_a_zone(seed, zones, true), Ok(true), "{zones}, seed {seed}"));
    }
    for zones in ["121", "1231", "12121"] {
        assert!((0..40).any(|seed| survives_a_zone(seed, zones, false) != Ok(true)), "{zones} needs no zones");
    }
}

#[test]
fn a_standby_that_is_cut_off_in_a_zone_of_its_own_deposes_nobody() {
    for seed in 0..40 {
        let mut world = healthy(seed, 3, Durability::Strict, "112").unwrap();
        let epoch = world.record.epoch;
        for other in 0..2 {
            (world.links[2][other], world.links[other][2]) = (false, false);
        }
        assert_eq!((world.commits_after(4), world.record.epoch), (Ok(true), epoch), "seed {seed}");
    }
}

#[test]
fn a_standby_whose_volume_is_full_does_not_win_against_its_equal() {
    for seed in 0..40 {
        let mut world = healthy(seed, 3, Durability::Strict, "").unwrap();
        // The other two have as many copies of logical slots.
        world.ask(Verb::Switchover, 1);
        world.run_until(world.now + 3 * AFTER).and_then(|()| world.recover_within(RECOVERY)).unwrap();
        let (full, roomy) = if seed % 2 == 0 { (0, 2) } else { (2, 0) };
        (world.hosts[full].disk, world.weather.load) = (Disk::Full, 0.0);
        world.run_until(world.now + AFTER).unwrap();
        world.cut_off(1);
        world.run_until(world.now + 4 * AFTER).unwrap();
        assert_eq!(world.primary(), Some(roomy), "seed {seed}");
    }
}

#[test]
fn a_stalled_volume_costs_the_primary_its_place_only_if_enough_others_are_prompt() {
    use Latency::{High, Low, Stalled};
    let cases = [([Stalled, Low, Low], true), ([High, Low, Low], false), ([Stalled, Low, High], false)];
    for (seed, (latencies, fails_over)) in (0..30).zip(cases.into_iter().cycle()) {
        let mut world = healthy(seed, 3, Durability::Strict, "").unwrap();
        for (host, latency) in latencies.into_iter().enumerate().rev() {
            world.hosts[host].latency = latency;
            world.run_until(world.now + AFTER / 2).unwrap();
        }
        assert_eq!((world.commits_after(1), world.primary() != Some(0)), (Ok(true), fails_over), "seed {seed}");
    }
}

impl World {
    fn cut_off(&mut self, end: usize) {
        (0..=API).for_each(|other| (self.links[end][other], self.links[other][end]) = (false, false));
    }

    fn runs(&self, host: usize) -> bool {
        self.hosts[host].postgres.process.is_some()
    }
}

#[test]
fn a_stall_while_the_api_is_down_does_not_stop_the_primary() {
    for seed in 0..10 {
        let mut world = healthy(seed, 3, Durability::Strict, "").unwrap();
        world.cut_off(API);
        world.run_until(world.now + 2 * AFTER).unwrap();
        world.hosts[0].latency = Latency::Stalled;
        assert_eq!(world.commits_after(2), Ok(true), "seed {seed}");
    }
}

#[test]
fn a_primary_whose_zone_is_cut_off_from_the_other_and_from_the_api_stops_and_stays_stopped() {
    for seed in 0..10 {
        let mut world = healthy(seed, 3, Durability::Strict, "112").unwrap();
        [2, API].into_iter().for_each(|end| world.cut_off(end));
        world.run_until(world.now + 5 * AFTER).unwrap();
        for _ in 0..50 {
            world.run_until(world.now + AFTER / 10).unwrap();
            assert!(!world.runs(0), "seed {seed}");
        }
    }
}

#[test]
fn commits_do_not_wait_for_the_other_zone_while_its_only_standby_ails() {
    for seed in 0..10 {
        let mut world = healthy(seed, 3, Durability::Strict, "112").unwrap();
        assert_eq!(world.record.voter_set.uncounted.len(), 1);
        match seed % 2 {
            0 => world.hosts[2].latency = Latency::Stalled,
            _ => world.tell(0, Event::Lossy([instance(2)].into())),
        }
        assert_eq!((world.commits_after(1), world.record.voter_set.uncounted.len()), (Ok(true), 0), "seed {seed}");
    }
}

#[test]
fn a_lossy_link_costs_the_primary_its_place_only_if_too_few_standbys_have_a_good_one() {
    for (seed, witnesses) in (0..30).zip([1, 2].into_iter().cycle()) {
        let mut world = healthy(seed, 3, Durability::Strict, "").unwrap();
        for standby in world.standbys().into_iter().take(witnesses) {
            world.tell(standby, Event::Lossy([instance(0)].into()));
        }
        assert_eq!((world.commits_after(2), world.primary() != Some(0)), (Ok(true), witnesses == 2), "seed {seed}");
    }
}

#[test]
fn a_switchover_serves_on_until_the_standbys_have_replayed() {
    for (seed, behind) in (0..20).zip([1, 2].into_iter().cycle()) {
        let mut world = healthy(seed, 3, Durability::Strict, "").unwrap();
        let hold = |world: &mut World, held| world.hosts[behind].postgres.process.as_mut().unwrap().held = held;
        hold(&mut world, true);
        world.run_until(world.now + 2 * AFTER).unwrap();
        world.ask(Verb::Switchover, 1);
        assert_eq!((world.commits_after(3), world.primary()), (Ok(true), Some(0)), "seed {seed}");
        hold(&mut world, false);
        assert_eq!((world.commits_after(3), world.primary()), (Ok(true), Some(1)), "seed {seed}");
    }
}
