//! What the user asked for, and the timers that follow from it. Timers decide when to act, never whether an act is safe.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use crate::{DesiredRole, Instance, Zone};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Durability {
    /// With too few standbys, commits wait.
    Strict,
    /// With too few standbys, commits go on with the copies that there are.
    Available,
    /// Commits wait for no standby. A failover promotes one that is at most this far behind, and can lose commits.
    Async { max_lag_bytes: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Policy {
    pub instances: BTreeSet<Instance>,
    /// How many of them count towards a commit's copies. Those that are joining or leaving do not.
    pub size: usize,
    pub durability: Durability,
    /// How long a primary may give no sign of life.
    pub after: Duration,
    /// How far a standby may be behind, and still be ready.
    pub max_lag: Duration,
    /// These are about to be removed, so the primary does without them.
    pub leaving: BTreeSet<Instance>,
    /// These are on nodes that are being drained, and win an election only if no other is as good.
    pub cordoned: BTreeSet<Instance>,
    pub desired_role: DesiredRole,
    /// A commit waits for a copy outside the primary's zone, while there is a voter to take one.
    pub zones: BTreeMap<Instance, Zone>,
}

/// How many copies of each commit a cluster of this size keeps under quorum commit, the primary's included.
pub fn quorum_copies(instances: usize) -> usize {
    instances.div_ceil(2).max(2).min(instances.max(1))
}

impl Policy {
    pub fn new(instances: BTreeSet<Instance>, durability: Durability, after: Duration) -> Self {
        Self {
            size: instances.len(),
            instances,
            durability,
            after,
            max_lag: Duration::from_secs(30),
            leaving: BTreeSet::new(),
            cordoned: BTreeSet::new(),
            desired_role: DesiredRole::Unsaid,
            zones: BTreeMap::new(),
        }
    }

    pub fn copies(&self) -> usize {
        match self.durability {
            Durability::Strict | Durability::Available => quorum_copies(self.size),
            Durability::Async { .. } => 1,
        }
    }

    pub(crate) fn is_settled(&self, instance: &Instance) -> bool {
        !self.leaving.contains(instance) && !self.cordoned.contains(instance)
    }

    /// How often a member looks at its server and repeats its report.
    pub fn heartbeat(&self) -> Duration {
        (self.after / 6).min(Duration::from_secs(1))
    }

    /// How long a primary that is seen to be busy may take to answer.
    pub fn strain(&self) -> Duration {
        self.after.max(Duration::from_secs(30))
    }

    /// How long a volume may crawl, or a link lose many packets, before that counts as a failure.
    pub fn tolerance(&self) -> Duration {
        self.after.max(Duration::from_secs(3)) + Duration::from_secs(2)
    }

    /// How long a voter may be silent before the primary does without it. It is longer than `after`, so that
    /// when a link fails, standbys that can elect do so before the primary drops them.
    pub(crate) fn absence(&self) -> Duration {
        self.after * 2
    }

    /// How long each step of a planned stop may hold the pod up.
    pub(crate) fn courtesy(&self) -> Duration {
        self.after.clamp(Duration::from_secs(3), Duration::from_secs(10))
    }

    /// How long an election's winner vouches for itself while it is still promoting.
    pub(crate) fn promotion(&self) -> Duration {
        (self.after * 10).max(Duration::from_secs(30))
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn commits_wait_for_half_of_the_instances_and_at_least_two() {
        assert_eq!((1..=9).map(super::quorum_copies).collect::<Vec<_>>(), [1, 2, 2, 2, 3, 3, 4, 4, 5]);
    }
}
