//! Serves Prometheus. Nothing here runs unless it is scraped.

mod own;
mod page;
mod queries;
mod slow;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_contract::pod::{METRICS_PATH, METRICS_PORT};
use howdah_http::{Limits, Request, StatusCode, text};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, oneshot};
use tokio::time::{Instant, timeout};

use self::queries::Answer;
use self::slow::Slow;
use crate::archiving::ArchiverHandle;
use crate::local::Postgres;
use crate::postgres::DEADLINE;
use crate::state::status::StatusWatch;

const LIMITS: Limits = Limits { connections: 8, lifetime: Duration::from_secs(15) };
/// Half of Prometheus's own default.
const SCRAPE_DEADLINE: Duration = Duration::from_secs(5);
/// A session that a lock or a disk holds up keeps its place in `max_connections` even if its client leaves. So it keeps
/// the permit too, long after its scrape has been answered.
const SESSION_DEADLINE: Duration = Duration::from_secs(600);
/// Until when a scrape waits for slow figures, before it makes do with the last.
const SLOW_PATIENCE: Duration = Duration::from_millis(40);

struct Scraper {
    postgres: Arc<Postgres>,
    statuses: StatusWatch,
    archiver: ArchiverHandle,
    /// For the one session. Failover may need the rest of those that are reserved for superusers.
    permit: Arc<Mutex<()>>,
    sizes: Slow,
    drills: Slow,
}

pub async fn serve(postgres: Arc<Postgres>, statuses: StatusWatch, archiver: ArchiverHandle) {
    let listener = match TcpListener::bind((postgres.pod.listen_ip(), METRICS_PORT)).await {
        Ok(listener) => listener,
        // A user's own exporter may have the port, and the database matters more.
        Err(error) => {
            return tracing::error!("cannot serve metrics on port {METRICS_PORT}: {error}");
        }
    };
    let [sizes, drills] = [60, 300].map(|seconds| Slow::every(Duration::from_secs(seconds)));
    let scraper = Arc::new(Scraper { postgres, statuses, archiver, permit: Arc::default(), sizes, drills });
    let answer = move |request: Request| {
        let (scraper, is_scrape) = (scraper.clone(), request.method() == "GET" && request.uri().path() == METRICS_PATH);
        async move {
            if is_scrape {
                match scraper.scrape().await {
                    Ok(page) => text(StatusCode::OK, page),
                    Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
                }
            } else {
                text(StatusCode::NOT_FOUND, format!("Only GET {METRICS_PATH} is served here.\n"))
            }
        }
    };
    match howdah_http::serve(listener, LIMITS, answer).await {}
}

impl Scraper {
    async fn scrape(self: Arc<Self>) -> prometheus::Result<String> {
        let began = Instant::now();
        let archives = self.statuses.borrow().as_ref().is_some_and(|agent| agent.status.archive.is_some());
        if archives {
            tokio::spawn(self.clone().read_drills());
        }
        let answer = timeout(SCRAPE_DEADLINE, self.clone().ask()).await.ok().flatten();
        let is_up = answer.is_some();
        let Answer { mut page, is_whole } = answer.unwrap_or_default();
        for (slow, _) in [(&self.sizes, is_up), (&self.drills, archives)].into_iter().filter(|(_, applies)| *applies) {
            slow.add_to(&mut page, began + SLOW_PATIENCE).await;
        }
        if let Some(agent) = &*self.statuses.borrow() {
            own::of_instance(agent, &self.postgres.configuration.borrow().latest, &mut page);
        }
        page.gauge("pg_up", is_up);
        page.gauge("pg_exporter_last_scrape_error", !is_whole);
        page.gauge("pg_exporter_last_scrape_duration_seconds", began.elapsed().as_secs_f64());
        page.encode()
    }

    async fn ask(self: Arc<Self>) -> Option<Answer> {
        let (permit, (answer, answered)) = (self.permit.clone().lock_owned().await, oneshot::channel());
        tokio::spawn(async move {
            if let Err(error) = timeout(SESSION_DEADLINE, self.session(answer)).await.map_err(Into::into).flatten() {
                tracing::debug!("cannot scrape postgres: {error:#}");
            }
            drop(permit);
        });
        answered.await.ok()
    }

    async fn session(&self, answer: oneshot::Sender<Answer>) -> Result<()> {
        let config = self.postgres.configuration.borrow().latest.clone();
        let client = queries::connect(&self.postgres.layout, &config, self.archiver.delay()).await?;
        if answer.send(queries::quick(&client).await?).is_ok() {
            self.sizes.refresh(queries::sizes(&client)).await;
        }
        Ok(())
    }

    async fn read_drills(self: Arc<Self>) {
        let read = async { Ok(own::of_drills(&timeout(DEADLINE, self.postgres.control.drills()).await??)) };
        self.drills.refresh(read).await;
    }
}
