//! Follows the tar stream of a base backup from any part's beginning.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use tar::{EntryType, Header};

use crate::envelope::Place;
use crate::{Error, Result};

/// Parts are cut between blocks, and PostgreSQL writes no header of more than one.
pub const BLOCK_BYTES: usize = 512;

/// Paths are relative, and lead nowhere but down.
pub enum Item<'a> {
    Folder(&'a Path),
    /// Some of a file. An empty file has one, too.
    Piece {
        path: &'a Path,
        offset: u64,
        size: u64,
        bytes: &'a [u8],
    },
}

impl Place {
    /// Moves on by one part.
    pub fn walk(&mut self, mut part: &[u8], mut visit: impl FnMut(Item<'_>) -> Result<()>) -> Result<()> {
        if !part.len().is_multiple_of(BLOCK_BYTES) {
            return Err(cut_short());
        }
        while !part.is_empty() {
            let used = match self {
                Self::File { path, offset, size } => {
                    let count = size.saturating_sub(*offset).min(part.len() as u64) as usize;
                    visit(Item::Piece { path: &inside(path)?, offset: *offset, size: *size, bytes: &part[..count] })?;
                    *offset += count as u64;
                    if offset >= size {
                        *self = Self::Header;
                    }
                    count.next_multiple_of(BLOCK_BYTES)
                }
                _ => {
                    *self = self.after_block(&part[..BLOCK_BYTES], &mut visit)?;
                    BLOCK_BYTES
                }
            };
            part = &part[used..];
        }
        Ok(())
    }

    fn after_block(&self, block: &[u8], visit: &mut impl FnMut(Item<'_>) -> Result<()>) -> Result<Self> {
        match (self, block.iter().all(|byte| *byte == 0)) {
            (Self::Header, true) => return Ok(Self::Closing),
            (_, true) => return Ok(Self::End),
            (Self::Header, false) => {}
            (_, false) => return Err(Error::Incomplete("the stream goes on after the end of its tar".to_owned())),
        }
        let header = Header::from_byte_slice(block);
        // The checksum counts its own field as spaces.
        let sum: u32 = block[..148].iter().chain(&[b' '; 8]).chain(&block[156..]).map(|byte| u32::from(*byte)).sum();
        let size = header.entry_size().ok().filter(|_| header.cksum().is_ok_and(|stated| stated == sum));
        let size = size.ok_or_else(|| Error::Incomplete("the stream is not a tar".to_owned()))?;
        let name = header.path_bytes();
        let path = inside(&name)?;
        if path.parent().is_some_and(|parent| parent.starts_with("pg_tblspc")) {
            return Err(Error::Invalid(
                "the cluster has a tablespace, and those cannot be backed up. Move what it holds with ALTER ... SET \
                 TABLESPACE pg_default, and drop it"
                    .to_owned(),
            ));
        }
        match (header.entry_type(), size) {
            (EntryType::Directory, 0) => visit(Item::Folder(&path)).map(|()| Self::Header),
            (EntryType::Regular, 0) => {
                visit(Item::Piece { path: &path, offset: 0, size, bytes: &[] }).map(|()| Self::Header)
            }
            (EntryType::Regular, _) => Ok(Self::File { path: name.into_owned(), offset: 0, size }),
            _ => Err(Error::Invalid(format!(
                "{path:?} in the data directory is neither a file nor a folder, and cannot be backed up. Remove it"
            ))),
        }
    }
}

pub fn cut_short() -> Error {
    Error::Incomplete("the stream from PostgreSQL ended early".to_owned())
}

fn inside(name: &[u8]) -> Result<PathBuf> {
    let path = Path::new(OsStr::from_bytes(name));
    let steps = path.components().filter(|step| *step != Component::CurDir);
    if steps.clone().all(|step| matches!(step, Component::Normal(_))) {
        return Ok(steps.collect());
    }
    Err(Error::Invalid(format!("the backup names {path:?}, which is outside the data directory")))
}
