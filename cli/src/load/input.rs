//! Opens what people have, by its first bytes and never by its name.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, IsTerminal, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use anyhow::{Context, Result, bail, ensure};

const HEAD: u64 = 512;
const CONTENTS: &str = "toc.dat";

pub type Bytes = Box<dyn BufRead + Send>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    Script,
    /// `pg_dump --format=custom`.
    Custom,
    /// `pg_dump --format=tar`, or the folder of `--format=directory` in a tar file.
    Tar,
}

pub struct Input {
    pub form: Form,
    pub bytes: Bytes,
    pub gauge: Gauge,
}

/// How much of the file has been read.
#[derive(Clone)]
pub struct Gauge {
    read: Arc<AtomicU64>,
    /// None for a pipe.
    pub size: Option<u64>,
}

impl Gauge {
    pub fn read(&self) -> u64 {
        self.read.load(Ordering::Relaxed)
    }
}

struct Counted(Box<dyn Read + Send>, Gauge);

impl Read for Counted {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.0.read(buffer)?;
        self.1.read.fetch_add(count as u64, Ordering::Relaxed);
        Ok(count)
    }
}

pub fn open(path: &Path) -> Result<Input> {
    let (raw, size): (Box<dyn Read + Send>, _) = if path.as_os_str() == "-" {
        ensure!(!io::stdin().is_terminal(), "nothing is piped in");
        (Box::new(io::stdin()), None)
    } else if path.is_dir() {
        folder(path)?
    } else if path.ends_with(CONTENTS) {
        folder(&path.with_file_name("."))?
    } else {
        let file = File::open(path)?;
        let size = Some(file.metadata()?).filter(|metadata| metadata.is_file()).map(|byte| byte.len());
        (Box::new(file), size)
    };
    let gauge = Gauge { read: Arc::default(), size };
    let (head, bytes) = peek(Counted(raw, gauge.clone()))?;
    let plain: Box<dyn Read + Send> = match head[..] {
        [0x1f, 0x8b, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(bytes)),
        [0x28, 0xb5, 0x2f, 0xfd, ..] | [0x50..0x60, 0x2a, 0x4d, 0x18, ..] => {
            Box::new(zstd::Decoder::with_buffer(bytes)?)
        }
        [b'B', b'Z', b'h', ..] => Box::new(bzip2::bufread::MultiBzDecoder::new(bytes)),
        [0xfd, b'7', b'z', b'X', b'Z', ..] => Box::new(lzma_rust2::XzReader::new(bytes, true)),
        [0x04, 0x22, 0x4d, 0x18, ..] => Box::new(Lz4Frames(lz4_flex::frame::FrameDecoder::new(bytes))),
        _ => bytes,
    };
    let (head, bytes) = peek(plain).context("it is damaged or cut short")?;
    Ok(Input { form: form(&head)?, bytes, gauge })
}

/// The library's reader ends with each frame.
struct Lz4Frames(lz4_flex::frame::FrameDecoder<Bytes>);

impl Read for Lz4Frames {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let count = self.0.read(buffer)?;
            if count > 0 || buffer.is_empty() || self.0.get_mut().fill_buf()?.is_empty() {
                return Ok(count);
            }
        }
    }
}

fn peek(mut bytes: impl Read + Send + 'static) -> io::Result<(Vec<u8>, Bytes)> {
    let mut head = Vec::new();
    bytes.by_ref().take(HEAD).read_to_end(&mut head)?;
    Ok((head.clone(), Box::new(BufReader::with_capacity(64 << 10, Cursor::new(head).chain(bytes)))))
}

fn form(head: &[u8]) -> Result<Form> {
    let has = |text: &str| memchr::memmem::find(head, text.as_bytes()).is_some();
    Ok(match head {
        [] => bail!("it is empty"),
        [b'P', b'G', b'D', b'M', b'P', ..] => Form::Custom,
        _ if head.get(257..262) == Some(b"ustar") => Form::Tar,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!(
            "it is in UTF-16, as PowerShell's > writes it, which may have garbled all that is not ASCII. \
             Dump again with pg_dump's --file"
        ),
        [b'P', b'K', 3, 4, ..] => bail!("it is a zip file. Unpack it, or pipe it in: unzip -p FILE | ... --file -"),
        _ if has("-- MySQL dump") || has("-- MariaDB dump") || has("SQLite format") => {
            bail!(
                "it is not from PostgreSQL. Convert it with a tool such as pgloader, through `kubectl howdah connect`"
            )
        }
        _ if head.contains(&0) => bail!("it is neither SQL nor a file of pg_dump. If it is encrypted, decrypt it"),
        _ => Form::Script,
    })
}

/// As a tar file. A failure ends that early, which tar notices.
fn folder(path: &Path) -> Result<(Box<dyn Read + Send>, Option<u64>)> {
    ensure!(path.join(CONTENTS).is_file(), "it has no {CONTENTS}, and so is not from pg_dump --format=directory");
    let (mut files, mut size) = (Vec::new(), 0);
    for entry in path.read_dir()? {
        let file = entry?.path();
        if file.is_file() {
            size += File::open(&file).with_context(|| file.display().to_string())?.metadata()?.len();
            files.push(file);
        }
    }
    let (reader, writer) = io::pipe()?;
    std::thread::spawn(move || -> io::Result<()> {
        let mut tar = tar::Builder::new(io::BufWriter::with_capacity(64 << 10, writer));
        tar.sparse(false);
        files.iter().try_for_each(|file| tar.append_path_with_name(file, file.file_name().unwrap_or_default()))
    });
    Ok((Box::new(reader), Some(size)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_no_dump_is_named() {
        for (head, cause) in [
            (&b""[..], "empty"),
            (b"\xff\xfe-\0-\0", "UTF-16"),
            (b"PK\x03\x04", "zip"),
            (b"-- MySQL dump 10.13", "not from PostgreSQL"),
            (b"\x85\x01\0\x03", "encrypted"),
        ] {
            assert!(form(head).unwrap_err().to_string().contains(cause), "{cause}");
        }
    }
}
