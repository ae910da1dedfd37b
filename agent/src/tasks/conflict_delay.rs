//! Bounds the WAL that can pile up behind a query on a standby, since a failover would have to replay it.
//!
//! PostgreSQL cancels just the queries that are in the way, but goes by time and not by bytes, and loads no setting
//! while it waits for one. So the time is shortened beforehand, for as long as WAL comes fast.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::time::{Duration, Instant};

use anyhow::Result;
use howdah_quorum::Lsn;
use tokio::sync::watch;

use crate::config::Configuration;
use crate::state::status::StatusWatch;

/// What a standby is taken to replay in a second.
const REPLAYED_BYTES: f64 = 32e6;
/// In seconds. Few steps make for few reloads, and all are under PostgreSQL's default of 30.
const STEPS: [u32; 5] = [1, 2, 4, 8, 16];
const SPAN: Duration = Duration::from_secs(1);
/// The end of a segment is skipped in an instant, so only what lasts this many spans counts.
const SPANS: usize = 3;
const CALM: Duration = Duration::from_secs(60);

#[derive(Default)]
struct Meter {
    last: Option<(Lsn, Instant)>,
    /// In bytes a second.
    paces: VecDeque<f64>,
    /// And when it was last called for.
    delay: Option<(u32, Instant)>,
}

impl Meter {
    fn note(&mut self, received: Lsn, max_replay: Duration, now: Instant) -> Option<u32> {
        let (before, at) = *self.last.get_or_insert((received, now));
        if now - at >= SPAN {
            self.last = Some((received, now));
            self.paces.push_front(received.0.saturating_sub(before.0) as f64 / (now - at).as_secs_f64());
            self.paces.resize(SPANS, 0.0);
            let pace = self.paces.iter().copied().fold(f64::INFINITY, f64::min);
            let allowed = REPLAYED_BYTES * max_replay.as_secs_f64() / pace;
            let wanted = STEPS.into_iter().find(|step| f64::from(2 * step) > allowed);
            let holds = |(delay, at): &(u32, Instant)| now - *at < CALM && wanted.is_none_or(|wanted| wanted > *delay);
            self.delay = self.delay.filter(holds).or(wanted.map(|wanted| (wanted, now)));
        }
        self.delay.map(|(delay, _)| delay)
    }
}

pub async fn keep(
    configuration: watch::Receiver<Configuration>,
    mut statuses: StatusWatch,
    delay: watch::Sender<Option<u32>>,
) -> Result<Infallible> {
    let mut meter = Meter::default();
    loop {
        statuses.changed().await?;
        let Some(received) = statuses.borrow().as_ref().and_then(|agent| agent.report.received) else { continue };
        let wanted = meter.note(received, configuration.borrow().latest.max_replay(), Instant::now());
        delay.send_if_modified(|delay| std::mem::replace(delay, wanted) != wanted);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The delay after so many megabytes have come in each second.
    fn delay(max_replay: u64, seconds: &[u64]) -> Option<u32> {
        let (mut meter, mut received, began) = (Meter::default(), 0, Instant::now());
        let second = |(index, megabytes): (usize, &u64)| {
            received += megabytes * 1_000_000;
            meter.note(Lsn(received), Duration::from_secs(max_replay), began + SPAN * index as u32)
        };
        [0].iter().chain(seconds).enumerate().map(second).collect::<Vec<_>>().pop()?
    }

    #[test]
    fn the_delay_shrinks_while_wal_comes_fast_and_for_a_minute_after() {
        assert_eq!(delay(1, &[1; 10]), None);
        assert_eq!(delay(1, &[0, 0, 16, 0, 0]), None);
        assert_eq!(delay(1, &[6; 3]), Some(4));
        assert_eq!(delay(1, &[500; 3]), Some(1));
        assert_eq!(delay(60, &[6; 3]), None);
        assert_eq!(delay(1, &[&[6; 3][..], &[0; 59]].concat()), Some(4));
        assert_eq!(delay(1, &[&[6; 3][..], &[0; 60]].concat()), None);
    }
}
