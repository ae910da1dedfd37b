//! What the operator counts. The counts outlast a term as the leader.

use std::sync::LazyLock;
use std::time::Duration;

use hyper::{Method, Request};
use prometheus::core::Collector;
use prometheus::{Histogram, HistogramOpts, IntCounter, IntCounterVec, Opts};

use crate::queue::Outcome;

const BUCKET_SECONDS: [f64; 7] = [0.01, 0.03, 0.1, 0.3, 1.0, 3.0, 10.0];

pub static COUNTERS: LazyLock<Counters> = LazyLock::new(|| Counters::new().expect("the metrics' names are valid"));

pub struct Counters {
    pub watch_errors: IntCounter,
    polls: IntCounter,
    reconciles: IntCounterVec,
    durations: Histogram,
    requests: IntCounterVec,
}

pub fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("howdah_operator")
}

/// Each value has a sample from the start.
fn labelled(options: Opts, label: &str, values: &[&str]) -> prometheus::Result<IntCounterVec> {
    let counters = IntCounterVec::new(options, &[label])?;
    values.iter().try_for_each(|value| counters.get_metric_with_label_values(&[value]).map(drop))?;
    Ok(counters)
}

impl Counters {
    fn new() -> prometheus::Result<Self> {
        let durations = HistogramOpts::from(options("pass_duration_seconds", "How long reconciles take."));
        Ok(Self {
            watch_errors: IntCounter::with_opts(options("watch_errors_total", "Watches that have failed."))?,
            polls: IntCounter::with_opts(options("glances_total", "Polls of a primary that found nothing new."))?,
            reconciles: labelled(options("passes_total", "Reconciles."), "outcome", &["done", "postponed", "failed"])?,
            durations: Histogram::with_opts(durations.buckets(BUCKET_SECONDS.into()))?,
            requests: labelled(
                options("api_requests_total", "Requests to the API server."),
                "kind",
                &["read", "write", "watch", "lease"],
            )?,
        })
    }

    pub fn all(&self) -> [&dyn Collector; 5] {
        [&self.reconciles, &self.durations, &self.polls, &self.requests, &self.watch_errors]
    }

    pub fn count_reconcile(&self, outcome: Outcome, time: Duration) {
        let outcome = match outcome {
            Outcome::Unchanged => return self.polls.inc(),
            Outcome::Done { .. } | Outcome::Gone => "done",
            Outcome::Postponed => "postponed",
            Outcome::Failed => "failed",
        };
        self.reconciles.with_label_values(&[outcome]).inc();
        self.durations.observe(time.as_secs_f64());
    }
}

pub fn count_request<B>(request: Request<B>) -> Request<B> {
    let kind = match request.uri() {
        uri if uri.path().contains("/apis/coordination.k8s.io/") => "lease",
        uri if uri.query().is_some_and(|query| query.contains("watch=true")) => "watch",
        _ if request.method() == Method::GET => "read",
        _ => "write",
    };
    COUNTERS.requests.with_label_values(&[kind]).inc();
    request
}
