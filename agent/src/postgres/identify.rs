//! `IDENTIFY_SYSTEM`, the one place where a standby names the timeline of its last record.
//! It needs a replication connection, which tokio-postgres cannot open.

use anyhow::{Context, Result, bail, ensure};
use bytes::BytesMut;
use howdah_quorum::{Position, Timeline};
use postgres_protocol::message::backend::Message;
use postgres_protocol::message::frontend;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio_postgres::fallible_iterator::FallibleIterator;

use crate::Layout;

pub struct Replication {
    stream: UnixStream,
    input: BytesMut,
}

impl Replication {
    pub async fn connect(layout: &Layout) -> Result<Self> {
        let mut connection =
            Self { stream: UnixStream::connect(layout.postgres_socket()).await?, input: BytesMut::new() };
        let mut startup = BytesMut::new();
        frontend::startup_message(
            [("user", "postgres"), ("replication", "true"), ("application_name", "howdah-agent")],
            &mut startup,
        )?;
        connection.exchange(&startup).await?;
        Ok(connection)
    }

    /// The timeline of the last replayed record, and the end of the WAL on that timeline that is replayed or received.
    pub async fn identify(mut self) -> Result<Position> {
        let mut request = BytesMut::new();
        frontend::query("IDENTIFY_SYSTEM", &mut request)?;
        frontend::terminate(&mut request);
        let row = self.exchange(&request).await?;
        let column = |index: usize| row.get(index).context("IDENTIFY_SYSTEM returned too few columns");
        Ok(Position { timeline: Timeline(column(1)?.parse()?), lsn: column(2)?.parse()? })
    }

    /// Sends a request, and returns the last row that comes before the server is ready again.
    async fn exchange(&mut self, request: &[u8]) -> Result<Vec<String>> {
        self.stream.write_all(request).await?;
        let mut row = Vec::new();
        loop {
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
