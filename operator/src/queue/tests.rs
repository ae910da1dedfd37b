use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use super::*;

const RESTING: Outcome = Outcome::Done { requeue: Requeue::Resting { at_most: Duration::MAX }, is_busy: false };

fn id(number: usize) -> ClusterId {
    ClusterId { namespace: "sales".into(), name: format!("shop-{number}") }
}

struct Bench {
    queue: WorkQueue,
    now: Instant,
}

impl Bench {
    fn new(concurrency: usize) -> Self {
        let now = Instant::now();
        Self { queue: WorkQueue::new(concurrency, now), now }
    }

    fn wake(&mut self, numbers: impl IntoIterator<Item = usize>, cause: Cause) {
        numbers.into_iter().for_each(|number| self.queue.wake(&id(number), cause, self.now));
    }

    /// Starts all that it can, and finishes none.
    fn fill(&mut self) -> Vec<Ticket> {
        self.now += DEBOUNCE;
        std::iter::from_fn(|| self.queue.start(self.now)).collect()
    }

    /// Lets time pass, in which every ticket ends at once. Returns them, with the seconds at which they began.
    fn run(&mut self, seconds: u64, outcome: impl Fn(&Ticket) -> Outcome) -> Vec<(f64, Ticket)> {
        let (began, end, mut tickets) = (self.now, self.now + Duration::from_secs(seconds), Vec::new());
        while let Some(at) = self.queue.next_start().filter(|at| *at <= end) {
            self.now = self.now.max(at);
            let ticket = self.queue.start(self.now).unwrap();
            self.queue.finish(&ticket.cluster, outcome(&ticket), self.now, 1.0);
            tickets.push(((self.now - began).as_secs_f64(), ticket));
        }
        self.now = end;
        tickets
    }

    fn dead_letters(&self) -> Vec<ClusterId> {
        self.queue.census(self.now).dead_letters
    }

    fn with_dead_letter() -> Self {
        let mut bench = Self::new(16);
        bench.wake([1], Cause::Asked);
        bench.run(100, |_| Outcome::Failed);
        assert_eq!(bench.dead_letters(), [id(1)]);
        bench
    }
}

fn at_rest(ticket: &Ticket) -> Outcome {
    if ticket.task == Task::Poll { Outcome::Unchanged } else { RESTING }
}

#[test]
fn a_failing_cluster_backs_off_and_is_then_tried_rarely() {
    let mut bench = Bench::new(16);
    bench.wake([1], Cause::Asked);
    let tickets = bench.run(1300, |_| Outcome::Failed);
    let story: Vec<_> = tickets.iter().map(|(at, ticket)| (*at as u64, ticket.is_last_chance)).collect();
    let early = [0, 1, 3, 7, 15, 31].map(|at| (at, false));
    assert_eq!(story, [&early[..], &[(61, true), (661, true), (1261, true)]].concat());
    assert!(bench.queue.is_done());
    bench.run(600, at_rest);
    assert_eq!(bench.dead_letters(), []);
}

#[test]
fn only_a_person_or_a_failover_wakes_a_dead_letter() {
    use Cause::*;
    for (cause, wakes) in [(Changed, false), (Listed, false), (RecordChanged, true), (Asked, true)] {
        let mut bench = Bench::with_dead_letter();
        bench.wake([1], cause);
        let tickets = bench.fill();
        assert_eq!(tickets.len(), usize::from(wakes), "{cause:?}");
        assert!(tickets.iter().all(|ticket| !ticket.is_last_chance));
        assert_eq!(bench.dead_letters().is_empty(), wakes, "{cause:?}");
    }
}

#[test]
fn an_edit_during_the_last_chance_gets_its_own_pass() {
    let mut bench = Bench::with_dead_letter();
    bench.now += DEAD_LETTER_RETRY;
    assert!(bench.fill()[0].is_last_chance);
    bench.wake([1], Cause::Asked);
    bench.queue.finish(&id(1), Outcome::Failed, bench.now, 1.0);
    assert_eq!((bench.fill().len(), bench.dead_letters()), (1, vec![]));
}

#[test]
fn a_new_operator_gives_a_dead_letter_one_try() {
    let mut bench = Bench::new(16);
    bench.wake([1], Cause::ListedAsDead);
    assert!(!bench.queue.is_done());
    assert_eq!(bench.run(300, |_| Outcome::Failed).len(), 1);
    assert_eq!(bench.dead_letters(), [id(1)]);
}

#[test]
fn neither_an_outage_nor_a_burst_of_failures_makes_a_dead_letter() {
    let mut bench = Bench::new(16);
    bench.wake(0..20, Cause::Listed);
    let tickets = bench.run(3600, |_| Outcome::Postponed);
    assert!(tickets.iter().all(|(_, ticket)| !ticket.is_last_chance));
    assert_eq!(bench.queue.census(bench.now).unchecked, 20);
    for _ in 0..30 {
        bench.wake(0..20, Cause::Changed);
        bench.run(1, |_| Outcome::Failed);
    }
    assert_eq!(bench.dead_letters(), []);
    assert_eq!(bench.queue.census(bench.now).failing, 20);
}

#[test]
fn failing_clusters_leave_places_for_changes_and_changes_for_edits() {
    let mut bench = Bench::new(16);
    bench.wake(0..100, Cause::Changed);
    bench.run(1, |_| Outcome::Failed);
    bench.wake(0..100, Cause::Changed);
    assert_eq!(bench.fill().len(), 8);
    bench.wake(100..200, Cause::Changed);
    assert_eq!(bench.fill().len(), 6);
    bench.wake([150, 200, 201], Cause::Asked);
    assert_eq!(bench.fill().into_iter().map(|ticket| ticket.cluster).collect::<Vec<_>>(), [id(150), id(200)]);
    assert_eq!(bench.queue.next_start(), None);
}

#[test]
fn a_flood_of_changes_leaves_a_place_for_timers() {
    let mut bench = Bench::new(16);
    bench.wake(0..100, Cause::Changed);
    bench.wake(100..200, Cause::Listed);
    assert_eq!(bench.fill().iter().filter(|ticket| ticket.task == Task::CachedCheck).count(), 1);
}

#[test]
fn the_work_at_rest_has_a_ceiling_and_is_spread_evenly() {
    // Clusters, and the seconds between two looks at one and between two cached checks.
    for (fleet, requeue, review) in [(1, 15, 60), (100, 50, 800), (1000, 500, 8000)] {
        let mut bench = Bench::new(16);
        bench.wake(0..fleet, Cause::Listed);
        bench.run(1, at_rest);
        let tickets = bench.run(16_000, at_rest);
        let longest_gap = |least: Task| {
            let own = tickets.iter().filter(|(_, it)| it.cluster == id(0) && it.task >= least);
            let times: Vec<f64> = own.map(|(at, _)| *at).collect();
            times.windows(2).map(|pair| (pair[1] - pair[0]).round() as u64).max()
        };
        assert_eq!([Task::Poll, Task::CachedCheck].map(longest_gap), [Some(requeue), Some(review)], "{fleet}");
        assert!(tickets.iter().all(|(_, ticket)| ticket.task != Task::Reconcile));
        let busiest = tickets.chunk_by(|a, b| a.0 as u64 / 20 == b.0 as u64 / 20).map(<[_]>::len).max().unwrap();
        assert!(busiest <= 4 * 20, "{busiest} looks in 20 s at {fleet} clusters");
    }
}

#[test]
fn the_ceiling_holds_while_the_fleet_changes() {
    let mut bench = Bench::new(16);
    bench.wake(0..1000, Cause::Listed);
    bench.run(20_000, at_rest);
    let mut looks = 0;
    for number in 1000..1100 {
        bench.wake([number], Cause::Listed);
        looks += bench.run(20, at_rest).len();
    }
    assert!(looks <= 2000 * 3, "{looks} looks in 2000 s");
}

#[test]
fn a_paused_or_deleted_cluster_has_no_timer() {
    for (outcome, left) in [(Outcome::Done { requeue: Requeue::Paused, is_busy: false }, 1), (Outcome::Gone, 0)] {
        let mut bench = Bench::new(1);
        bench.wake([1], Cause::Asked);
        assert_eq!(bench.run(86_400, |_| outcome).len(), 1);
        let census = bench.queue.census(bench.now);
        assert_eq!((census.clusters, census.paused), (left, left));
    }
}

#[test]
fn a_deletion_that_a_pause_holds_back_is_looked_at_again() {
    let mut bench = Bench::new(1);
    bench.wake([1], Cause::Asked);
    let tickets = bench.run(40, |_| Outcome::Done { requeue: Requeue::Held, is_busy: false });
    assert_eq!(Vec::from_iter(tickets.iter().map(|(_, ticket)| ticket.task)), [Task::Reconcile; 3]);
    assert!(bench.queue.is_done() && bench.queue.census(bench.now).paused == 1);
}

#[test]
fn whatever_happens_the_bound_holds_and_no_edit_is_lost() {
    let causes = [Cause::Listed, Cause::ListedAsDead, Cause::Changed, Cause::RecordChanged, Cause::Asked];
    let soon = Outcome::Done { requeue: Requeue::Soon(Duration::from_millis(500)), is_busy: true };
    let outcomes = [RESTING, soon, Outcome::Gone, Outcome::Postponed, Outcome::Failed, Outcome::Failed];
    for seed in 0..200 {
        let mut random = StdRng::seed_from_u64(seed);
        let concurrency = random.random_range(1..6);
        let (mut bench, mut running, mut owed) = (Bench::new(concurrency), Vec::new(), BTreeSet::new());
        for _ in 0..300 {
            let (number, cause) = (random.random_range(0..8), causes[random.random_range(0..causes.len())]);
            bench.wake([number], cause);
            owed.extend((cause == Cause::Asked).then(|| id(number)));
            bench.now += Duration::from_millis(random.random_range(0..20_000));
            for ticket in bench.fill() {
                assert!(!running.contains(&ticket.cluster), "seed {seed}: two passes of one cluster");
                assert!(!owed.remove(&ticket.cluster) || ticket.task == Task::Reconcile, "seed {seed}");
                running.push(ticket.cluster);
            }
            assert!(running.len() <= concurrency, "seed {seed}");
            if !running.is_empty() && random.random_bool(0.8) {
                let cluster = running.swap_remove(random.random_range(0..running.len()));
                bench.queue.finish(&cluster, outcomes[random.random_range(0..6)], bench.now, random.random());
            }
        }
        running.iter().for_each(|cluster| bench.queue.finish(cluster, Outcome::Failed, bench.now, 0.0));
        for (_, ticket) in bench.run(1, at_rest) {
            owed.remove(&ticket.cluster);
        }
        assert_eq!(owed, BTreeSet::new(), "seed {seed}");
    }
}

#[test]
fn waits_double_up_to_a_limit_and_vary_by_half() {
    let millis = |failures, chance| backoff::BRIEF.wait(failures, chance).as_millis();
    assert_eq!([1, 2, 3, 4, 5, u32::MAX].map(|failures| millis(failures, 1.0)), [500, 1000, 2000, 4000, 4000, 4000]);
    assert_eq!(millis(9, 0.0), 2000);
}
