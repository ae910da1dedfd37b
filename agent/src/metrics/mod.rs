//! Serves Prometheus. Nothing here runs between scrapes.

mod own;
mod queries;
mod text;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::http::header::CONTENT_TYPE;
use howdah_crds::pod::{METRICS_PATH, METRICS_PORT};
use tokio::net::TcpListener;
use tokio::sync::{Mutex, watch};
use tokio::time::{Instant, timeout};

use self::text::Page;
use crate::net::server::Outlooks;
use crate::postgres::{DEADLINE, Postgres, sql};

/// Well within Prometheus's own default.
const SCRAPE_DEADLINE: Duration = Duration::from_secs(4);
/// For what takes longer with more tables, or needs the API server.
const SLOW_PERIOD: Duration = Duration::from_secs(60);
/// How long a scrape waits for those figures, before it makes do with the last.
const SLOW_PATIENCE: Duration = Duration::from_millis(40);

struct Scraper {
    postgres: Arc<Postgres>,
    outlooks: Outlooks,
    /// When the slow figures were last asked for. Scrapes take turns, so they never use more than two connections.
    asked_at: Mutex<Option<Instant>>,
    slow: watch::Sender<String>,
}

pub async fn serve(postgres: Arc<Postgres>, outlooks: Outlooks) {
    let address = (postgres.pod.listen_ip(), METRICS_PORT);
    let scraper = Arc::new(Scraper { postgres, outlooks, asked_at: Mutex::default(), slow: watch::Sender::default() });
    let scrape =
        move || async move { ([(CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], scraper.scrape().await) };
    let router = axum::Router::new().route(METRICS_PATH, axum::routing::get(scrape));
    // A user's own exporter may have the port, and the database matters more.
    if let Err(error) = async { axum::serve(TcpListener::bind(address).await?, router).await }.await {
        tracing::error!("cannot serve metrics: {error}");
    }
}

impl Scraper {
    async fn scrape(self: Arc<Self>) -> String {
        let (began, mut slow, mut page) = (Instant::now(), self.slow.subscribe(), Page::default());
        let mut is_refreshing = false;
        let asked = timeout(SCRAPE_DEADLINE, async {
            let mut asked_at = self.asked_at.lock().await;
            let client = sql::connect(&self.postgres.layout).await?;
            if asked_at.is_none_or(|at| at.elapsed() >= SLOW_PERIOD) {
                (*asked_at, is_refreshing) = (Some(began), true);
                tokio::spawn(self.clone().refresh());
            }
            anyhow::Ok(queries::quick(&client, self.postgres.config()?.1.major, &mut page).await)
        });
        let asked = asked.await.map_err(Into::into).flatten();
        if let Err(error) | Ok(Err(error)) = &asked {
            tracing::debug!("cannot scrape postgres: {error:#}");
        }
        if is_refreshing {
            let _the_last_will_do = tokio::time::timeout_at(began + SLOW_PATIENCE, slow.changed()).await;
        }
        page.gauge("pg_up", u8::from(asked.is_ok()));
        page.gauge("pg_exporter_last_scrape_error", u8::from(!matches!(asked, Ok(Ok(())))));
        page.gauge("pg_exporter_last_scrape_duration_seconds", began.elapsed().as_secs_f64());
        let config = self.postgres.configuration.borrow().latest.clone();
        self.outlooks.borrow().iter().for_each(|outlook| own::of_instance(outlook, &config, &mut page));
        page.finish() + &slow.borrow()
    }

    async fn refresh(self: Arc<Self>) {
        let mut page = Page::default();
        let sizes = async { queries::slow(&sql::connect(&self.postgres.layout).await?, &mut page).await };
        let sized: Result<()> = timeout(SLOW_PERIOD / 2, sizes).await.map_err(Into::into).flatten();
        sized.unwrap_or_else(|error| tracing::debug!("cannot measure the databases: {error:#}"));
        let leads = self.outlooks.borrow().as_ref().is_some_and(|outlook| outlook.status.archive.is_some());
        if leads && let Ok(Ok(drills)) = timeout(DEADLINE, self.postgres.control.drills()).await {
            own::of_drills(&drills, &mut page);
        }
        self.slow.send_replace(page.finish());
    }
}
