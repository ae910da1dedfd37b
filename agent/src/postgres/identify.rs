//! Physical replication connections, which tokio-postgres cannot open. They need no database, and none of
//! `max_connections`. Their `IDENTIFY_SYSTEM` is the one place where a standby names the timeline of its last record.

use anyhow::{Context, Result, bail, ensure};
use bytes::{Buf, BufMut, BytesMut};
use howdah_quorum::{Position, Timeline};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_postgres::fallible_iterator::FallibleIterator;

use crate::Layout;

/// Returns once the postmaster has forked a process for a new connection, which answers before it looks at any catalog.
pub async fn knock(layout: &Layout) -> Result<()> {
    let (mut stream, mut request) = (UnixStream::connect(layout.postgres_socket()).await?, BytesMut::new());
    frontend::ssl_request(&mut request);
    stream.write_all(&request).await?;
    ensure!(stream.read_u8().await? == b'N', "postgres could not fork");
    Ok(())
}

pub struct Replication<S = UnixStream> {
    stream: S,
    input: BytesMut,
}

impl Replication {
    pub async fn connect(layout: &Layout) -> Result<Self> {
        Self::log_in(UnixStream::connect(layout.postgres_socket()).await?, "postgres", "howdah-agent").await
    }

    /// Makes a temporary slot that has this `catalog_xmin`. Only a standby's feedback can set that, so it poses as one.
    pub async fn hold_catalog(mut self, slot: &str, FullXid(xid): FullXid) -> Result<Self> {
        self.query(&format!("CREATE_REPLICATION_SLOT {slot} TEMPORARY PHYSICAL")).await?;
        let end = self.position().await?.lsn;
        // The time and `xmin` with its epoch are left at zero.
        let mut feedback = BytesMut::from(&b"h"[..]);
        feedback.put_bytes(0, 16);
        feedback.put_u64(xid.rotate_left(32));
        let mut request = BytesMut::new();
        frontend::query(&format!("START_REPLICATION SLOT {slot} {end}"), &mut request)?;
        frontend::CopyData::new(feedback)?.write(&mut request);
        frontend::copy_done(&mut request);
        self.exchange(&request).await.map(|_| self)
    }
}

impl<S: AsyncRead + AsyncWrite + Unpin> Replication<S> {
    /// The server must ask for no password.
    pub async fn log_in(stream: S, user: &str, application: &str) -> Result<Self> {
        let (mut connection, mut startup) = (Self { stream, input: BytesMut::new() }, BytesMut::new());
        let parameters =
            [("user", user), ("replication", "true"), ("application_name", application), ("idle_session_timeout", "0")];
        frontend::startup_message(parameters, &mut startup)?;
        connection.exchange(&startup).await?;
        Ok(connection)
    }

    /// Returns the last row.
    pub async fn query(&mut self, command: &str) -> Result<Vec<String>> {
        let mut request = BytesMut::new();
        frontend::query(command, &mut request)?;
        self.exchange(&request).await
    }

    /// Without this, the server would log the end of the connection as an error.
    pub async fn close(mut self) {
        let mut request = BytesMut::new();
        frontend::terminate(&mut request);
        let _already_closed = self.stream.write_all(&request).await;
    }

    /// The timeline of the last replayed record, and the end of the WAL on that timeline that is replayed or received.
    pub async fn identify(mut self) -> Result<Position> {
        let position = self.position().await;
        self.close().await;
        position
    }

    pub async fn position(&mut self) -> Result<Position> {
        let row = self.query("IDENTIFY_SYSTEM").await?;
        let column = |index: usize| row.get(index).context("IDENTIFY_SYSTEM returned too few columns");
        Ok(Position { timeline: Timeline(column(1)?.parse()?), lsn: column(2)?.parse()? })
    }

    /// Sends a request, and returns the last row that comes before the server is ready again.
    async fn exchange(&mut self, request: &[u8]) -> Result<Vec<String>> {
        self.stream.write_all(request).await?;
        self.stream.flush().await?;
        let mut row = Vec::new();
        loop {
            // postgres-protocol lacks CopyBothResponse. For a physical stream it is always this.
            const COPY_BOTH: &[u8] = b"W\0\0\0\x07\0\0\0";
            if self.input.starts_with(COPY_BOTH) {
                self.input.advance(COPY_BOTH.len());
            }
            match Message::parse(&mut self.input)? {
                None => ensure!(self.stream.read_buf(&mut self.input).await? > 0, "postgres closed the connection"),
                Some(Message::ReadyForQuery(_)) => return Ok(row),
                Some(Message::ErrorResponse(error)) => {
                    let message = error.fields().find(|field| Ok(field.type_() == b'M'))?;
                    bail!("{}", String::from_utf8_lossy(message.as_ref().map_or(&[], |field| field.value_bytes())));
                }
                Some(Message::DataRow(body)) => {
                    let text =
                        |range| String::from_utf8_lossy(body.buffer().get(range).unwrap_or_default()).into_owned();
                    row = body.ranges().map(|range| Ok(range.map(text).unwrap_or_default())).collect()?;
                }
                Some(_) => {}
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct FullXid(pub u64);
