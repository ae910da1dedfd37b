//! Serves the probes and the metrics.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::net::SocketAddr;
use std::rc::Weak;
use std::time::Duration;

use anyhow::Context as _;
use howdah_contract::operator::HTTP_PORT;
use howdah_http::{Limits, Response, StatusCode, text};
use tokio::net::TcpListener;

use super::metrics;
use crate::clients::context::Context;
use crate::stop::Stop;

const LIMITS: Limits = Limits { connections: 64, lifetime: Duration::from_secs(5) };

pub struct Vitals {
    /// The replica has led, or has seen another lead. An outage of the API server does not undo that.
    pub has_joined: Cell<bool>,
    pub leading: RefCell<Weak<Context>>,
    stop: Stop,
}

impl Vitals {
    pub fn new(stop: Stop) -> Self {
        Self { has_joined: Cell::new(false), leading: RefCell::default(), stop }
    }

    pub async fn serve(&self, listener: TcpListener) -> Infallible {
        howdah_http::serve(listener, LIMITS, |request| std::future::ready(self.answer(request.uri().path()))).await
    }

    /// The thread that answers is the one that works, so any answer shows that it is not stuck.
    fn answer(&self, path: &str) -> Response {
        let unready = |why: &str| text(StatusCode::SERVICE_UNAVAILABLE, format!("{why}\n"));
        match path {
            "/readyz" if *self.stop.borrow() => unready("stopping"),
            "/readyz" if !self.has_joined.get() => unready("the Lease is out of reach: see the log"),
            "/readyz" | "/healthz" => text(StatusCode::OK, "ok\n"),
            "/metrics" => match metrics::page(self.leading.borrow().upgrade().as_deref()) {
                Ok(page) => text(StatusCode::OK, page),
                Err(error) => text(StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
            },
            _ => text(StatusCode::NOT_FOUND, "Only /healthz, /readyz and /metrics are served here.\n"),
        }
    }
}

pub async fn listen(address: Option<SocketAddr>) -> anyhow::Result<TcpListener> {
    let choices: Vec<SocketAddr> =
        address.map_or(howdah_http::every_address(HTTP_PORT).into(), |address| vec![address]);
    let listener = TcpListener::bind(choices.as_slice()).await;
    listener.with_context(|| format!("cannot listen on {}: give another address with --listen", choices[0]))
}

#[cfg(test)]
mod tests {
    use tokio::sync::watch;

    use super::*;

    #[test]
    fn a_replica_is_ready_from_its_first_sight_of_the_lease_until_it_stops() {
        let (stop, stopping) = watch::channel(false);
        let vitals = Vitals::new(stopping);
        let codes = || ["/healthz", "/readyz", "/metrics", "/"].map(|path| vitals.answer(path).status().as_u16());
        assert_eq!(codes(), [200, 503, 200, 404]);
        vitals.has_joined.set(true);
        assert_eq!(codes(), [200, 200, 200, 404]);
        assert!(vitals.answer("/metrics").body().contains("\nhowdah_operator_leader 0\n"));
        stop.send_replace(true);
        assert_eq!(codes(), [200, 503, 200, 404]);
    }
}
