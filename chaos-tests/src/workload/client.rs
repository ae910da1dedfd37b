//! The client's process: it takes one request on standard input, and answers on standard output.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::io::Write;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use howdah_lab::moment::Moment;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep, sleep_until};

use super::session::{Connector, Session, is_refusal};
use super::{Event, Job, Request, Style};

pub use super::logins::MAX_LOGINS;

const PORT: u16 = 5432;
/// How long a writer goes without an answer before it tries one more connection.
pub const RETRY: Duration = Duration::from_millis(50);
const PAUSE_BETWEEN_WRITES: Duration = Duration::from_millis(10);
const PROBE_PAUSE: Duration = Duration::from_millis(500);
const TIMELINE: &str = "substr(pg_walfile_name(pg_current_wal_insert_lsn()), 1, 8)";
const MAX_SESSIONS: usize = 200;
/// A backend that waits for standbys stays even if its client leaves, so more would use up `max_connections`.
pub const MAX_SESSIONS_PER_SERVER: usize = 8;

pub async fn serve() -> Result<()> {
    let mut line = String::new();
    std::io::stdin().read_line(&mut line)?;
    let request: Request = serde_json::from_str(&line).context("cannot read the request")?;
    let connector = Connector::new(&request.login, PORT)?;
    match request.job {
        Job::TellTime => Ok(writeln!(std::io::stdout(), "{}", Moment::now())?),
        Job::Query(sql) => {
            let session = connector.connect().await?.context("too many logins")?;
            Ok(writeln!(std::io::stdout(), "{}", session.query(&sql).await?)?)
        }
        Job::Write { writer, style } => {
            // One more line stops the writes, as does the end of the input.
            let (stop, stopped) = oneshot::channel();
            std::thread::spawn(move || stop.send(std::io::stdin().lines().next()));
            let writes = Writes::new(connector, writer);
            tokio::select! {
                result = writes.run(style) => result,
                _ = stopped => Ok(()),
            }
        }
    }
}

/// Sessions race to write. The first to be acknowledged takes the lead, and the others end when they hear back.
struct Writes {
    connector: Connector,
    writer: Moment,
    last_value: Cell<u64>,
    last_answer: Cell<Instant>,
    /// The value whose acknowledgement gave the leading session its lead.
    lead: Cell<u64>,
    sessions_by_server: RefCell<HashMap<String, usize>>,
}

impl Writes {
    fn new(connector: Connector, writer: Moment) -> Self {
        let (last_value, lead, last_answer) = (Cell::new(0), Cell::new(0), Cell::new(Instant::now()));
        Self { connector, writer, last_value, last_answer, lead, sessions_by_server: RefCell::default() }
    }

    async fn run(&self, style: Style) -> Result<()> {
        match style {
            Style::OneSession => self.session().await,
            Style::Probing => loop {
                self.session().await?;
                sleep(PROBE_PAUSE).await;
            },
            Style::Reconnecting => {
                let mut sessions = FuturesUnordered::from_iter([self.session()]);
                let mut last_attempt = Instant::now();
                loop {
                    let due = || last_attempt.max(self.last_answer.get()) + RETRY;
                    tokio::select! {
                        Some(ended) = sessions.next() => ended?,
                        () = sleep_until(due()), if sessions.len() < MAX_SESSIONS => if due() <= Instant::now() {
                            last_attempt = Instant::now();
                            if self.connector.has_room() {
                                sessions.push(self.session());
                            }
                        },
                    }
                }
            }
        }
    }

    /// Fails only if the history cannot be reported.
    async fn session(&self) -> Result<()> {
        let lead = self.lead.get();
        let connect = async {
            let Some(session) = self.connector.connect().await? else { return Ok(None) };
            let server = session.query("SELECT inet_server_addr(), pg_postmaster_start_time()").await?;
            anyhow::Ok(Some((session, server)))
        };
        let (session, server) = match connect.await {
            Ok(Some(connected)) => connected,
            Ok(None) => return Ok(()),
            Err(error) => return report(&Event::Unreachable { reason: format!("{error:#}") }),
        };
        let count = |change| {
            let mut sessions = self.sessions_by_server.borrow_mut();
            let count = sessions.entry(server.clone()).or_default();
            *count = count.saturating_add_signed(change);
            *count
        };
        let outcome = if count(1) <= MAX_SESSIONS_PER_SERVER { self.write(&session, lead).await } else { Ok(()) };
        count(-1);
        outcome
    }

    /// Writes until an error, or until another session has taken the lead.
    async fn write(&self, session: &Session, mut lead: u64) -> Result<()> {
        while self.lead.get() == lead {
            let (value, began) = (self.last_value.get() + 1, Moment::now());
            self.last_value.set(value);
            let insert = format!("INSERT INTO ledger VALUES ({}, {value}) RETURNING {TIMELINE}", self.writer);
            match session.query(&insert).await {
                Ok(timeline) => {
                    report(&Event::Acknowledged {
                        value,
                        began,
                        at: Moment::now(),
                        timeline: u32::from_str_radix(&timeline, 16)?,
                    })?;
                }
                Err(error) if is_refusal(&error) => {
                    return report(&Event::Refused { value, reason: format!("{error:#}") });
                }
                Err(error) => return report(&Event::Unknown { value, reason: format!("{error:#}") }),
            }
            self.last_answer.set(Instant::now());
            if self.lead.get() == lead {
                lead = value;
                self.lead.set(lead);
                sleep(PAUSE_BETWEEN_WRITES).await;
            }
        }
        Ok(())
    }
}

fn report(event: &Event) -> Result<()> {
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(event)?)?)
}

#[cfg(test)]
mod tests {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    use tokio::net::TcpListener;
    use tokio::time::timeout;

    use super::*;
    use crate::workload::Login;

    #[tokio::test]
    async fn a_silent_server_is_tried_again_and_again_and_a_slow_one_is_spared() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let connector = Connector::new(&Login::on_loopback(), listener.local_addr().unwrap().port()).unwrap();
        let writes = Writes::new(connector, Moment::now());
        let accept = async || {
            let mut stream = listener.accept().await.unwrap().0;
            assert_eq!(stream.read_u64().await.unwrap().to_be_bytes(), [0, 0, 0, 8, 4, 210, 22, 47]);
            stream
        };
        let server = async {
            let mut streams = Vec::new();
            while streams.len() < MAX_LOGINS + 3 {
                streams.push(accept().await);
            }
            let mut handshakes = 0;
            for stream in &mut streams {
                stream.write_u8(b'S').await.unwrap();
                handshakes += usize::from(stream.read_u8().await.is_ok());
            }
            assert_eq!(handshakes, MAX_LOGINS);

            // Attempts that were already on their way come at once. A client that went on would leave no such gap.
            while let Ok(stream) = timeout(4 * RETRY, accept()).await {
                streams.push(stream);
                assert!(streams.len() < 4 * MAX_LOGINS, "the attempts go on");
            }
            streams.clear();
            accept().await
        };
        tokio::select! {
            ended = writes.run(Style::Reconnecting) => panic!("{ended:?}"),
            served = timeout(Duration::from_secs(60), server) => drop(served.expect("the attempts did not resume")),
        }
    }
}
