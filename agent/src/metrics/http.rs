//! As much of HTTP as a scrape takes. Anyone may call this port, and axum would bound neither the number of connections
//! nor their lives, so callers could use up the descriptors and the memory that a failover needs.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use howdah_contract::pod::METRICS_PATH;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};

/// More wait in the kernel's queue.
const MOST_CONNECTIONS: usize = 8;
const MOST_REQUEST_BYTES: u64 = 16 << 10;
/// For reading the request, and again for writing the response.
const DEADLINE: Duration = Duration::from_secs(5);

pub async fn serve<F>(listener: TcpListener, scrape: impl Fn() -> F)
where
    F: Future<Output = String> + Send + 'static,
{
    let places = Arc::new(Semaphore::new(MOST_CONNECTIONS));
    while let Ok(place) = places.clone().acquire_owned().await {
        let Ok((stream, _)) = listener.accept().await else {
            sleep(Duration::from_secs(1)).await;
            continue;
        };
        let page = scrape();
        tokio::spawn(async move {
            let _the_callers_loss = respond(stream, page).await;
            drop(place);
        });
    }
}

async fn respond(mut stream: TcpStream, page: impl Future<Output = String>) -> io::Result<()> {
    let (status, body) = match timeout(DEADLINE, asks_for_metrics(&mut stream)).await?? {
        true => ("200 OK", page.await),
        false => ("404 Not Found", format!("Only GET {METRICS_PATH} is served here.\n")),
    };
    let head = format!(
        "HTTP/1.1 {status}\r\nContent-Type: text/plain; version=0.0.4; charset=utf-8\r\n\
         Content-Length: {}\r\nConnection: close\r\n\r\n",
        body.len()
    );
    timeout(DEADLINE, stream.write_all((head + &body).as_bytes())).await?
}

/// Reads the headers too, since closing a socket with unread input would reset it.
async fn asks_for_metrics(stream: impl AsyncRead + Unpin) -> io::Result<bool> {
    let mut lines = BufReader::new(stream.take(MOST_REQUEST_BYTES)).lines();
    let request = lines.next_line().await?.unwrap_or_default();
    while !lines.next_line().await?.ok_or(io::ErrorKind::UnexpectedEof)?.is_empty() {}
    Ok(request.split([' ', '?']).take(2).eq(["GET", METRICS_PATH]))
}

#[cfg(test)]
mod tests {
    use futures::future::join_all;
    use tokio::sync::watch;

    use super::*;

    #[tokio::test]
    async fn callers_beyond_the_limit_wait_their_turn() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut callers = Vec::new();
        for _ in 0..3 * MOST_CONNECTIONS {
            let mut caller = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
            caller.write_all(b"GET /metrics HTTP/1.1\r\n\r\n").await.unwrap();
            callers.push(caller);
        }
        // Each connection holds a receiver, and tells how many there were when it came.
        let open = watch::Sender::new(());
        tokio::spawn(serve(listener, move || {
            let (held, count) = (open.subscribe(), open.receiver_count());
            async move { (held, count.to_string()).1 }
        }));
        let counts = join_all(callers.iter_mut().map(async |caller| {
            let mut response = String::new();
            caller.read_to_string(&mut response).await.unwrap();
            response.split_once("\r\n\r\n").unwrap().1.parse::<usize>().unwrap()
        }));
        assert_eq!(counts.await.into_iter().max(), Some(MOST_CONNECTIONS));
    }

    #[tokio::test]
    async fn only_a_whole_request_of_a_bounded_length_gets_an_answer() {
        let long = format!("GET /metrics HTTP/1.1\r\n{}\r\n", "Accept: */*\r\n".repeat(2000));
        let cases: [(&[u8], _); 8] = [
            (b"GET /metrics HTTP/1.1\r\nHost: db\r\n\r\n", Some(true)),
            (b"GET /metrics?collect[]=wal HTTP/1.0\n\n", Some(true)),
            (b"GET /metrics/more HTTP/1.1\r\n\r\n", Some(false)),
            (b"POST /metrics HTTP/1.1\r\n\r\n", Some(false)),
            (b"GET /metrics HTTP/1.1\r\nHost: db\r\n", None),
            (b"\x16\x03\x01\xff\r\n\r\n", None),
            (b"", None),
            (long.as_bytes(), None),
        ];
        for (request, expected) in cases {
            assert_eq!(asks_for_metrics(request).await.ok(), expected, "{}", request.escape_ascii());
        }
    }
}
