//! How often clusters are checked. The timers slow down as the fleet grows, so that the cost at rest has a ceiling.

use std::time::Duration;

use howdah_planner::status::requeue::{AT_REST, Requeue, SLOW};

/// Clusters that linger get at most one pass in this time between them.
const LINGERING_SHARE: Duration = Duration::from_millis(50);
/// The same for polls, and for cached checks, of those at rest.
const POLL_SHARE: Duration = Duration::from_millis(500);
const CHECK_SHARE: Duration = Duration::from_secs(8);

pub(super) fn lingers(requeue: Requeue) -> bool {
    matches!(requeue, Requeue::Unsettled | Requeue::Watchful)
}

fn shared(least: Duration, share: Duration, clusters: usize) -> Duration {
    least.max(share.saturating_mul(clusters.try_into().unwrap_or(u32::MAX)))
}

pub(super) fn unsettled_period(lingering: usize) -> Duration {
    shared(SLOW, LINGERING_SHARE, lingering)
}

pub(super) fn watchful_period(lingering: usize) -> Duration {
    shared(AT_REST, LINGERING_SHARE, lingering)
}

pub(super) fn poll_period(fleet: usize) -> Duration {
    shared(AT_REST, POLL_SHARE, fleet)
}

pub(super) fn check_period(fleet: usize) -> Duration {
    shared(4 * AT_REST, CHECK_SHARE, fleet)
}
