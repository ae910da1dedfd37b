//! Figures that cost too much for every scrape: they take longer with more tables, or need the API server.

use std::time::Duration;

use anyhow::Result;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use super::page::Page;

/// Figures outlast a failed refresh or two, and then are left out.
const PERIODS_OF_LIFE: u32 = 3;

pub struct Slow {
    period: Duration,
    state: watch::Sender<State>,
}

#[derive(Default)]
struct State {
    asked: Option<Instant>,
    is_pending: bool,
    last: Option<(Instant, Page)>,
}

impl Slow {
    pub fn every(period: Duration) -> Self {
        Self { period, state: watch::Sender::default() }
    }

    /// Does nothing if the last attempt is recent.
    pub async fn refresh(&self, work: impl Future<Output = Result<Page>>) {
        if self.state.borrow().asked.is_some_and(|asked| asked.elapsed() < self.period) {
            return;
        }
        self.state.send_modify(|state| (state.asked, state.is_pending) = (Some(Instant::now()), true));
        let page = work.await.map_err(|error| tracing::debug!("cannot refresh some metrics: {error:#}")).ok();
        self.state.send_modify(|state| {
            state.is_pending = false;
            state.last = page.map(|page| (Instant::now(), page)).or(state.last.take());
        });
    }

    /// Waits for a refresh that is under way, but not past `deadline`.
    pub async fn add_to(&self, page: &mut Page, deadline: Instant) {
        let _the_last_will_do =
            timeout_at(deadline, self.state.subscribe().wait_for(|state| !state.is_pending)).await.is_ok();
        if let Some((made, last)) = &self.state.borrow().last
            && made.elapsed() < self.period * PERIODS_OF_LIFE
        {
            page.append(last);
        }
    }
}
