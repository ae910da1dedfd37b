//! How WAL segments and the parts of a backup are stored.
//!
//! An object is three zstd frames, inside age if there is a key: a label, the data, and the SHA-256 of both.
//! The first and the last are skippable frames, which `zstd -d` passes over. The digest is of the compressed
//! bytes, which are fewer, and zstd's own checksum covers the way from there to the data.

use std::io::{self, BufRead, BufReader, Read, Write};

use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use zstd::bulk::Compressor;

use crate::keys::Keys;
use crate::{Error, Result, SEGMENT_BYTES};

pub const FORMAT: u32 = 1;
const ZSTD_LEVEL: i32 = 3;
const SKIPPABLE: [u8; 4] = 0x184D_2A50_u32.to_le_bytes();
const AGE: &[u8] = b"age-encryption.org/";
const LONGEST_LABEL: u32 = 4096;

pub type Digest = [u8; 32];

#[derive(Serialize, Deserialize)]
pub struct Label {
    pub format: u32,
    /// The name that the object was written under.
    pub object: String,
    /// The size of the data.
    pub bytes: u64,
    /// Where in the tar stream a part begins.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub begins: Option<Place>,
}

impl Label {
    pub fn new(object: &str, bytes: u64, begins: Option<Place>) -> Self {
        Self { format: FORMAT, object: object.to_owned(), bytes, begins }
    }
}

/// No object with this much data is larger than this.
pub const fn largest(bytes: u64) -> u64 {
    bytes + bytes / 64 + (64 << 10)
}

/// Makes objects, one at a time.
#[derive(Default)]
pub struct Packer {
    /// How far back zstd looks, as a power of two, if not as far as its level does.
    window_log: Option<u32>,
    compressor: Option<Compressor<'static>>,
    frame: Vec<u8>,
}

impl Packer {
    pub fn new(window_log: Option<u32>) -> Self {
        Self { window_log, compressor: None, frame: roomy() }
    }

    /// Turns the data in `buffer` into its object.
    pub fn pack(&mut self, keys: &Keys, label: &Label, buffer: &mut Vec<u8>) -> Result<Digest> {
        let packed = self.compress(buffer).and_then(|()| {
            buffer.clear();
            seal(keys, label, &self.frame, buffer)
        });
        packed.map_err(|error| Error::Local(format!("cannot compress or encrypt: {error}")))
    }

    /// In one call, zstd needs no copy of the data for its window, and is a sixth faster.
    fn compress(&mut self, data: &[u8]) -> io::Result<()> {
        let compressor = match &mut self.compressor {
            Some(compressor) => compressor,
            none => none.insert(Compressor::new(ZSTD_LEVEL)?),
        };
        compressor.include_checksum(true)?;
        compressor.window_log(self.window_log.unwrap_or(0))?;
        self.frame.clear();
        compressor.compress_to_buffer(data, &mut self.frame).map(drop)
    }
}

fn seal(keys: &Keys, label: &Label, frame: &[u8], output: &mut Vec<u8>) -> io::Result<Digest> {
    let frames = |output: &mut dyn Write| {
        let mut hashed = Hashed { inner: output, context: Context::new(&SHA256) };
        hashed.write_all(&skippable(&serde_json::to_vec(label)?))?;
        hashed.write_all(frame)?;
        let digest = finish(hashed.context);
        hashed.inner.write_all(&skippable(&digest)).map(|()| digest)
    };
    if keys.is_empty() {
        return frames(output);
    }
    let mut encrypted = keys.encrypt(output)?;
    let digest = frames(&mut encrypted)?;
    encrypted.finish().map(|_| digest)
}

/// An object that is being read. What it gives is to be trusted only once [`Self::finish`] has succeeded.
pub struct Opened<'a> {
    pub label: Label,
    data: zstd::Decoder<'static, Hashed<Box<dyn BufRead + 'a>>>,
}

impl<'a> Opened<'a> {
    pub fn new(keys: &Keys, object: &str, stored: &'a [u8]) -> Result<Self> {
        let inner: Box<dyn BufRead + 'a> = match stored.starts_with(AGE) {
            true => Box::new(BufReader::with_capacity(256 << 10, keys.decrypt(object, stored)?)),
            false => Box::new(stored),
        };
        let mut hashed = Hashed { inner, context: Context::new(&SHA256) };
        let label: Label = read_skippable(&mut hashed)
            .and_then(|json| serde_json::from_slice(&json).ok())
            .ok_or_else(|| Error::damaged(object, "its label cannot be read"))?;
        check_format(object, label.format)?;
        if label.object != object {
            return Err(Error::damaged(object, format!("it was written as {:?}", label.object)));
        }
        let data = zstd::Decoder::with_buffer(hashed).map_err(|error| Error::Local(format!("zstd failed: {error}")))?;
        Ok(Self { label, data: data.single_frame() })
    }

    pub fn read(&mut self, data: &mut [u8]) -> Result<()> {
        self.data.read_exact(data).map_err(|_| Error::damaged(&self.label.object, "it is cut short or altered"))
    }

    pub fn finish(mut self) -> Result<Digest> {
        let ended = matches!(self.data.read(&mut [0]), Ok(0));
        let Hashed { mut inner, context } = self.data.finish();
        let digest = finish(context);
        let matches = read_skippable(&mut inner).is_some_and(|stored| stored == digest);
        if ended && matches && matches!(inner.fill_buf(), Ok([])) {
            return Ok(digest);
        }
        Err(Error::damaged(&self.label.object, "its digest does not match"))
    }
}

fn skippable(contents: &[u8]) -> Vec<u8> {
    [&SKIPPABLE, &(contents.len() as u32).to_le_bytes(), contents].concat()
}

fn read_skippable(input: &mut impl Read) -> Option<Vec<u8>> {
    let (mut magic, mut length) = ([0; 4], [0; 4]);
    input.read_exact(&mut magic).and_then(|()| input.read_exact(&mut length)).ok()?;
    let length = Some(u32::from_le_bytes(length)).filter(|length| magic == SKIPPABLE && *length <= LONGEST_LABEL)?;
    let mut contents = vec![0; length as usize];
    input.read_exact(&mut contents).ok().map(|()| contents)
}

struct Hashed<T> {
    inner: T,
    context: Context,
}

impl<W: Write> Write for Hashed<W> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.context.update(bytes);
        self.inner.write_all(bytes).map(|()| bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl<R: BufRead> Read for Hashed<R> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        let count = self.inner.read(bytes)?;
        self.context.update(&bytes[..count]);
        Ok(count)
    }
}

impl<R: BufRead> BufRead for Hashed<R> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        self.inner.fill_buf()
    }

    fn consume(&mut self, count: usize) {
        if count > 0
            && let Some(bytes) = self.inner.fill_buf().ok().and_then(|buffered| buffered.get(..count))
        {
            self.context.update(bytes);
        }
        self.inner.consume(count);
    }
}

fn finish(context: Context) -> Digest {
    let mut digest = Digest::default();
    digest.copy_from_slice(context.finish().as_ref());
    digest
}

pub fn sha256(bytes: &[u8]) -> Digest {
    let mut context = Context::new(&SHA256);
    context.update(bytes);
    finish(context)
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

pub(crate) fn check_format(object: &str, format: u32) -> Result<()> {
    if format == FORMAT { Ok(()) } else { Err(Error::NewerFormat { object: object.to_owned(), format }) }
}

/// A buffer that holds any object without growing. Only the pages that are written take memory.
pub fn roomy() -> Vec<u8> {
    Vec::with_capacity(largest(SEGMENT_BYTES) as usize)
}

/// What comes next in the stream.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub enum Place {
    #[default]
    Header,
    /// The path is in bytes, since a file's name need not be text.
    File {
        path: Vec<u8>,
        offset: u64,
        size: u64,
    },
    /// The second of the two empty blocks that end a tar.
    Closing,
    End,
}
