//! The little of PostgreSQL's protocol that the relays need.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio_postgres::error::SqlState;

/// PostgreSQL's own limit for a first packet.
const MOST_BYTES: usize = 10_000;
/// For the other side's last words, such as why it hung up.
const LINGER: Duration = Duration::from_secs(1);
/// A message's type and length.
const HEADER: usize = 5;
const CANCEL: u32 = 80_877_102;
/// Howdah's own.
const PASSED_CANCEL: u32 = 80_877_202;
const SSL: u32 = 80_877_103;
const GSS: u32 = 80_877_104;

/// A packet that has no type byte.
#[derive(Debug, PartialEq, Eq)]
pub enum Opening {
    Ssl,
    Gss,
    /// With the session's key.
    Cancel(Vec<u8>),
    /// The same from another pooler, which is not to be passed on again.
    PassedCancel(Vec<u8>),
    Startup(Startup),
}

/// Names and values, which need not be UTF-8.
pub type Parameters = Vec<(Vec<u8>, Vec<u8>)>;

#[derive(Debug, PartialEq, Eq)]
pub struct Startup {
    pub version: u32,
    pub parameters: Parameters,
}

impl Startup {
    /// Removes a parameter. As in PostgreSQL the last value counts, and an empty one is none.
    pub fn take(&mut self, name: &str) -> Option<Vec<u8>> {
        let taken = self.parameters.extract_if(.., |(given, _)| given == name.as_bytes());
        taken.last().map(|(_, value)| value).filter(|value| !value.is_empty())
    }

    pub fn add(&mut self, name: &str, value: impl Into<Vec<u8>>) {
        self.parameters.push((name.into(), value.into()));
    }
}

impl Opening {
    pub async fn read(stream: &mut (impl AsyncRead + Unpin)) -> Result<Self> {
        Self::parse(&sized(stream).await?)
    }

    fn parse(body: &[u8]) -> Result<Self> {
        let (code, rest) = body.split_first_chunk().context("the startup packet is too short")?;
        Ok(match u32::from_be_bytes(*code) {
            SSL => Self::Ssl,
            GSS => Self::Gss,
            CANCEL => Self::Cancel(rest.to_vec()),
            PASSED_CANCEL => Self::PassedCancel(rest.to_vec()),
            version => {
                ensure!(version >> 16 == 3 && rest.ends_with(&[0]), "this is no startup packet of protocol 3");
                let mut words = rest.split(|byte| *byte == 0).map(<[u8]>::to_vec);
                let pair = || words.next().filter(|name| !name.is_empty()).zip(words.next());
                Self::Startup(Startup { version, parameters: std::iter::from_fn(pair).collect() })
            }
        })
    }

    pub fn bytes(&self) -> Vec<u8> {
        let (code, rest) = match self {
            Self::Ssl => (SSL, vec![]),
            Self::Gss => (GSS, vec![]),
            Self::Cancel(key) => (CANCEL, key.clone()),
            Self::PassedCancel(key) => (PASSED_CANCEL, key.clone()),
            Self::Startup(Startup { version, parameters }) => {
                let words = parameters.iter().flat_map(|(name, value)| [name, value]);
                (*version, words.flat_map(|word| word.iter().copied().chain([0])).chain([0]).collect())
            }
        };
        with_size(&[&code.to_be_bytes(), rest.as_slice()].concat())
    }
}

/// Reads a length and what it announces, and not a byte more.
pub async fn sized(stream: &mut (impl AsyncRead + Unpin)) -> Result<Vec<u8>> {
    let size = usize::try_from(stream.read_u32().await?)?.checked_sub(4).filter(|size| *size <= MOST_BYTES);
    let mut body = vec![0; size.context("a packet has an impossible length")?];
    stream.read_exact(&mut body).await?;
    Ok(body)
}

fn with_size(body: &[u8]) -> Vec<u8> {
    [&u32::try_from(body.len() + 4).unwrap_or(u32::MAX).to_be_bytes(), body].concat()
}

pub fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    [vec![kind], with_size(body)].concat()
}

pub fn fatal(code: &SqlState, text: &str) -> Vec<u8> {
    message(b'E', format!("SFATAL\0VFATAL\0C{}\0M{text}\0\0", code.code()).as_bytes())
}

pub async fn send(stream: &mut (impl AsyncWrite + Unpin), bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).await?;
    Ok(stream.flush().await?)
}

/// What becomes of a message.
pub enum Pass {
    On,
    After(Vec<u8>),
    /// Only for one that has come whole.
    Instead(Vec<u8>),
}

/// Finds the messages in a stream that comes in any pieces, and holds no more of each than its head.
#[derive(Default)]
pub struct Framer {
    /// The type, the length and the head, as far as they have come.
    held: Vec<u8>,
    /// How much of the last message is still to come.
    rest: usize,
}

impl Framer {
    /// `head` says for a type and the size of a body how much of that `judge` needs, which also learns if that is all.
    pub fn pass(
        &mut self,
        mut bytes: &[u8],
        head: impl Fn(u8, usize) -> usize,
        mut judge: impl FnMut(u8, &[u8], bool) -> Pass,
    ) -> Vec<u8> {
        let mut out = Vec::with_capacity(bytes.len());
        let mut take = |count: usize| bytes.split_off(..count.min(bytes.len())).unwrap_or_default();
        loop {
            let rest = take(self.rest);
            self.rest -= rest.len();
            out.extend_from_slice(rest);
            self.held.extend_from_slice(take(HEADER.saturating_sub(self.held.len())));
            let Some(&[kind, ref length @ ..]) = self.held.first_chunk::<HEADER>() else { return out };
            let size = (u32::from_be_bytes(*length) as usize).saturating_sub(4);
            let wanted = head(kind, size).min(size);
            self.held.extend_from_slice(take(HEADER + wanted - self.held.len().min(HEADER + wanted)));
            let Some(body) = self.held.get(HEADER..).filter(|body| body.len() >= wanted) else { return out };
            self.rest = size - body.len();
            match judge(kind, body, self.rest == 0) {
                Pass::On => out.append(&mut self.held),
                Pass::After(first) => out.extend(first.into_iter().chain(self.held.drain(..))),
                Pass::Instead(other) => {
                    out.extend(other);
                    self.held.clear();
                }
            }
            self.held.shrink_to(1 << 10);
        }
    }
}

/// Copies until either end is closed, through `edit`. That can end it too.
pub async fn pump(
    mut from: impl AsyncRead + Unpin,
    mut to: impl AsyncWrite + Unpin,
    edit: impl Fn(&[u8]) -> Option<Cow<'_, [u8]>>,
) -> Result<()> {
    let mut buffer = Vec::with_capacity(8 << 10);
    while from.read_buf(&mut buffer).await.is_ok_and(|read| read > 0) {
        let Some(edited) = edit(&buffer) else { break };
        if send(&mut to, &edited).await.is_err() {
            break;
        }
        buffer.clear();
    }
    Ok(tokio::time::timeout(LINGER, to.shutdown()).await??)
}

/// Ends with the answers, or soon after the requests.
pub async fn relay(requests: impl Future, answers: impl Future) {
    let requests = async {
        requests.await;
        tokio::time::sleep(LINGER).await;
    };
    tokio::select! {
        () = requests => {}
        _ = answers => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn what_is_passed_on_reads_as_what_came(rest in prop::collection::vec(0..3u8, 0..24)) {
            if let Ok(opening) = Opening::parse(&[vec![0, 3, 0, 0], rest].concat()) {
                prop_assert_eq!(Opening::parse(&opening.bytes()[4..]).unwrap(), opening);
            }
        }
    }

    #[test]
    fn a_parameter_that_is_given_twice_is_taken_whole() {
        let Ok(Opening::Startup(mut startup)) = Opening::parse(b"\0\x03\0\0user\0a\0x\0\0user\0b\0\0") else {
            panic!()
        };
        assert_eq!(startup.take("user"), Some(b"b".to_vec()));
        assert_eq!(startup.parameters, [(b"x".to_vec(), vec![])]);
    }
}
