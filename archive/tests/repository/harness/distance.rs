//! Stands before a store on loopback, and makes it a distant and busy one.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use axum::extract::DefaultBodyLimit;
use axum::http::{HeaderMap, Method, StatusCode, Uri};
use axum::response::IntoResponse;
use bytes::Bytes;

const LATENCY: Duration = Duration::from_millis(50);
/// Of every so many requests, the first few are turned away. One alone would be hidden by the client's own second try.
const CYCLE: usize = 150;
const THROTTLED: usize = 4;

/// Returns its endpoint, and the count of the requests that it has turned away.
pub async fn before(store: String) -> (String, Arc<AtomicUsize>) {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (endpoint, client) = (format!("http://{}", listener.local_addr().unwrap()), super::plain_client());
    let (requests, throttled) = <(Arc<AtomicUsize>, Arc<AtomicUsize>)>::default();
    let count = Arc::clone(&throttled);
    let handler = move |method: Method, uri: Uri, headers: HeaderMap, body: Bytes| async move {
        tokio::time::sleep(LATENCY).await;
        if requests.fetch_add(1, Ordering::Relaxed) % CYCLE < THROTTLED {
            throttled.fetch_add(1, Ordering::Relaxed);
            return (StatusCode::SERVICE_UNAVAILABLE, "<Error><Code>SlowDown</Code></Error>").into_response();
        }
        let answer = client.request(method, format!("{store}{uri}")).headers(headers).body(body).send().await.unwrap();
        let (status, mut headers) = (answer.status(), answer.headers().clone());
        headers.remove("transfer-encoding");
        (status, headers, answer.bytes().await.unwrap()).into_response()
    };
    let router = axum::Router::new().fallback(handler).layer(DefaultBodyLimit::disable());
    tokio::spawn(axum::serve(listener, router).into_future());
    (endpoint, count)
}
