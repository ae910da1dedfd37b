//! Makes one state of those that have the same future: they differ in what nothing reads, or in instances' names.

use std::hash::{Hash, Hasher};

use crate::state::{Host, INSTANCES, Id, Ids, Quorum, Register, Run, State, Term};
use crate::wal::Wal;

/// All of a state but the names of its instances.
#[derive(PartialEq, Eq, Hash)]
pub struct Shape {
    shared: u64,
    acknowledged: Wal,
    instances: [(u64, u64, Wal, Wal); INSTANCES],
}

/// The checker tells states apart by their hashes alone, so it visits one state of each shape.
impl Hash for State {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.shape().hash(hasher);
    }
}

impl State {
    /// Erases what no step or property can read again.
    pub fn forget(&mut self) {
        let mut mentioned =
            self.record.voter_set.of.or(self.abandoned.map_or(Ids::default(), |voter_set| voter_set.of));
        for index in 0..INSTANCES {
            let Some(Term { epoch, run, .. }) = self.hosts[index].term else { continue };
            if epoch == self.record.epoch {
                mentioned = mentioned.or(run.map_or(Ids::default(), |run| run.senders));
                continue;
            }
            // A deposed primary has already acknowledged all that it can with the standbys that have left it.
            let loyal: Ids = self.hosts.iter().filter(|host| host.promise <= epoch).map(|host| host.id).collect();
            let Some(term) = &mut self.hosts[index].term else { continue };
            term.sync.of = term.sync.of.and(loyal);
            let Some(run) = &mut term.run else { continue };
            run.senders.without(run.receivers).iter().for_each(|gone| run.flushed[usize::from(gone.0)] = 0);
            (run.senders, run.counted, run.barrier) = (run.receivers, run.counted.and(run.receivers), None);
        }
        for host in self.hosts.iter_mut().filter(|host| !mentioned.has(host.id.twin())) {
            host.former = Wal::default();
        }
    }

    /// Each struct is taken apart in full, so that a new field cannot be left out unnoticed.
    pub fn shape(&self) -> Shape {
        let Self { record, abandoned, hosts, writes, acknowledged, forked } = self;
        let Register { epoch, timeline, primary, voter_set } = *record;
        let nobody = Quorum { count: 0, of: Ids::default() };
        let (abandoned, primary) = (abandoned.unwrap_or(nobody), Ids::from_iter(primary));
        let shared = pack([epoch, timeline, voter_set.count, abandoned.count, *writes, (*forked).into()]);

        // What each primary knows of an instance is filed under the primary's epoch, which is its own.
        let mut known = [0; INSTANCES];
        let mut own = [0; INSTANCES];
        for (index, host) in hosts.iter().enumerate() {
            let Some(Term { epoch, timeline, sync, run }) = host.term else { continue };
            let Run { access_open, commits_wait, senders, receivers, counted, flushed, barrier } =
                run.unwrap_or_default();
            let flags = u8::from(run.is_some()) << 2 | u8::from(access_open) << 1 | u8::from(commits_wait);
            own[index] = pack([epoch, timeline, sync.count, flags, barrier.unwrap_or(0)]);
            for (it, known) in known.iter_mut().enumerate() {
                let sets = [sync.of.at(it) << 2 | senders.at(it), receivers.at(it) << 2 | counted.at(it)];
                *known |= pack([sets[0], sets[1], flushed[it], flushed[it + INSTANCES]]) << (16 * (epoch - 1));
            }
        }
        let mut instances = std::array::from_fn(|it| {
            let Host { id, promise, wal, discarded, former, answer, term: _ } = hosts[it];
            let generation = |id: Id| 1 + u8::from(id.is_first());
            let (voter, timeline, lsn) = answer.map_or((0, 0, 0), |(id, end)| (generation(id), end.timeline, end.lsn));
            let (identity, listed) =
                (generation(id) << 1 | u8::from(discarded), voter_set.of.at(it) << 2 | abandoned.of.at(it));
            let small = pack([identity, promise, voter, timeline, listed, primary.at(it)]);
            (own[it] << 40 | u64::from(lsn) << 24 | small, known[it], wal, former)
        });
        instances.sort_unstable();
        Shape { shared, acknowledged: *acknowledged, instances }
    }
}

/// Four bits for each value.
fn pack<const N: usize>(values: [u8; N]) -> u64 {
    assert!(values.iter().fold(0, |all, value| all | value) < 16, "a value does not fit");
    values.into_iter().fold(0, |packed, value| packed << 4 | u64::from(value))
}
