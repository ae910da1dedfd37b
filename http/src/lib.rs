//! Serves probes, metrics and the admission webhook.
//!
//! Anyone may call those ports. `axum::serve` bounds neither the number of connections nor their lives, so callers
//! could use up the descriptors and the memory that a failover needs.

use std::convert::Infallible;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use futures::StreamExt;
pub use hyper::StatusCode;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::time::{sleep, timeout};

pub type Request = hyper::Request<hyper::body::Incoming>;
pub type Response = hyper::Response<String>;

const MOST_HEADER_BYTES: usize = 16 << 10;
const HEADER_DEADLINE: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub struct Limits {
    /// More wait in the kernel's queue.
    pub connections: usize,
    /// Each carries one request.
    pub lifetime: Duration,
}

/// An IPv6 socket takes both families. A kernel may have no IPv6 at all.
pub fn every_address(port: u16) -> [SocketAddr; 2] {
    [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()]
}

/// Plain text, which is also the format of Prometheus.
pub fn text(status: StatusCode, body: impl Into<String>) -> Response {
    response(status, "text/plain; version=0.0.4; charset=utf-8", body.into())
}

pub fn response(status: StatusCode, content_type: &'static str, body: String) -> Response {
    let mut response = Response::new(body);
    *response.status_mut() = status;
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

pub async fn serve<A: Future<Output = Response>>(
    listener: TcpListener,
    limits: Limits,
    answer: impl Fn(Request) -> A,
) -> Infallible {
    serve_with(listener, limits, |stream| std::future::ready(Ok(stream)), answer).await
}

/// `handshake` can add TLS.
pub async fn serve_with<S, H, A>(
    listener: TcpListener,
    limits: Limits,
    handshake: impl Fn(TcpStream) -> H,
    answer: impl Fn(Request) -> A,
) -> Infallible
where
    S: AsyncRead + AsyncWrite + Unpin,
    H: Future<Output = io::Result<S>>,
    A: Future<Output = Response>,
{
    let (listener, handshake, answer) = (&listener, &handshake, &answer);
    let worker = move |_| async move {
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                sleep(Duration::from_secs(1)).await;
                continue;
            };
            let _the_callers_loss = timeout(limits.lifetime, respond(handshake(stream), answer)).await;
        }
    };
    futures::stream::iter(0..limits.connections).for_each_concurrent(None, worker).await;
    std::future::pending().await
}

async fn respond<S, A>(handshake: impl Future<Output = io::Result<S>>, answer: &impl Fn(Request) -> A) -> io::Result<()>
where
    S: AsyncRead + AsyncWrite + Unpin,
    A: Future<Output = Response>,
{
    let service = service_fn(|request| futures::FutureExt::map(answer(request), Ok::<_, Infallible>));
    let mut server = http1::Builder::new();
    server
        .keep_alive(false)
        .max_buf_size(MOST_HEADER_BYTES)
        .timer(TokioTimer::new())
        .header_read_timeout(HEADER_DEADLINE);
    server.serve_connection(TokioIo::new(handshake.await?), service).await.map_err(io::Error::other)
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::sync::watch;

    use super::*;

    const LIMITS: Limits = Limits { connections: 4, lifetime: Duration::from_secs(60) };

    /// What comes back before the connection ends, even with a reset.
    async fn call(address: SocketAddr, request: &[u8]) -> String {
        let (mut stream, mut response) = (TcpStream::connect(address).await.unwrap(), String::new());
        let _refused_midway = stream.write_all(request).await;
        let _reset = stream.read_to_string(&mut response).await;
        response
    }

    #[tokio::test]
    async fn callers_beyond_the_limit_wait() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, open) = (listener.local_addr().unwrap(), watch::Sender::new(0));
        // Nobody gets an answer until the limit has been reached once.
        let most = watch::Sender::new(0);
        let answer = |_| async {
            open.send_modify(|count| *count += 1);
            most.send_modify(|most| *most = usize::max(*most, *open.borrow()));
            most.subscribe().wait_for(|most| *most >= LIMITS.connections).await.unwrap();
            tokio::task::yield_now().await;
            open.send_modify(|count| *count -= 1);
            text(StatusCode::OK, "hello")
        };
        let calls = join_all((0..3 * LIMITS.connections).map(|_| call(address, b"GET / HTTP/1.1\r\n\r\n")));
        let responses =
            tokio::select! { never = serve(listener, LIMITS, answer) => match never {}, all = calls => all };
        assert!(responses.iter().all(|response| response.ends_with("hello")), "{responses:?}");
        assert_eq!(*most.borrow(), LIMITS.connections);
    }

    #[tokio::test]
    async fn only_a_whole_request_of_a_bounded_length_gets_an_answer() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (address, limits) = (listener.local_addr().unwrap(), Limits { lifetime: Duration::from_secs(2), ..LIMITS });
        tokio::spawn(serve(listener, limits, |_| async { text(StatusCode::OK, "hello") }));
        let long = format!("GET / HTTP/1.1\r\nAccept: {}\r\n\r\n", "x".repeat(4 * MOST_HEADER_BYTES));
        let cases: [(&[u8], _); 5] = [
            (b"GET / HTTP/1.1\r\nHost: db\r\n\r\n", true),
            (b"GET /?collect[]=wal HTTP/1.0\n\n", true),
            (b"GET / HTTP/1.1\r\nHost: db\r\n", false),
            (b"\x16\x03\x01\xff\r\n\r\n", false),
            (long.as_bytes(), false),
        ];
        for (request, is_answered) in cases {
            assert_eq!(
                call(address, request).await.ends_with("hello"),
                is_answered,
                "{:.60}",
                request.escape_ascii().to_string()
            );
        }
    }
}
