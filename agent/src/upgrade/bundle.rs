//! What a standby needs to have the primary's upgraded data: all of it but the user's tables and indexes.
//!
//! Those it links from its own old data, as `pg_upgrade` did on the primary. Their bytes may differ from the primary's,
//! in hint bits and in which forks exist, so a relation is named and its files are not.
//!
//! A bundle is a tar file under zstd, in which a hard link stands for a relation.

use std::collections::{HashMap, HashSet};
use std::fs::{self, File, Permissions};
use std::io::ErrorKind;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tar::{Archive, Builder, EntryType, Header};

use crate::Layout;

/// An unlogged relation's init fork is not among them, because `pg_upgrade` makes a new one.
const FORKS: [&str; 3] = ["", "_fsm", "_vm"];

pub fn path(staging: &Layout) -> PathBuf {
    staging.volume.join("bundle.tar.zst")
}

/// The relation that a file in a database's folder is a linked fork of.
fn relation(name: &str) -> Option<u32> {
    let stem = name.split('.').next()?;
    FORKS.iter().find_map(|fork| stem.strip_suffix(fork)?.parse().ok())
}

fn names(folder: &Path) -> Result<Vec<String>> {
    let entries = fs::read_dir(folder).with_context(|| format!("cannot list {}", folder.display()))?;
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

/// The first file of each relation that has another name too, by inode.
fn linked(data: &Path) -> Result<HashMap<u64, (u32, u32)>> {
    let mut found = HashMap::new();
    for database in names(&data.join("base"))?.iter().filter_map(|name| name.parse::<u32>().ok()) {
        let folder = data.join(format!("base/{database}"));
        for relation in names(&folder)?.iter().filter_map(|name| name.parse::<u32>().ok()) {
            let file = fs::symlink_metadata(folder.join(relation.to_string()))?;
            found.extend((file.nlink() > 1).then_some((file.ino(), (database, relation))));
        }
    }
    Ok(found)
}

pub fn pack(old: &Path, new: &Path, bundle: &Path) -> Result<()> {
    let mut encoder = zstd::Encoder::new(File::create(bundle)?, 1)?;
    encoder.include_checksum(true)?;
    let (mut tar, origins) = (Builder::new(encoder), linked(old)?);
    let shared: Vec<_> = linked(new)?.into_iter().filter_map(|(inode, to)| Some((*origins.get(&inode)?, to))).collect();
    let left_out: HashSet<(u32, u32)> = shared.iter().map(|(_, to)| *to).collect();
    let mut folders = vec![PathBuf::new()];
    while let Some(folder) = folders.pop() {
        let database = folder.strip_prefix("base").ok().and_then(|name| name.to_str()?.parse::<u32>().ok());
        for name in names(&new.join(&folder))? {
            let path = folder.join(&name);
            if database.zip(relation(&name)).is_none_or(|relation| !left_out.contains(&relation)) {
                tar.append_path_with_name(new.join(&path), &path)?;
                folders.extend(new.join(&path).is_dir().then_some(path));
            }
        }
    }
    let path = |(database, relation)| format!("base/{database}/{relation}");
    // A standby has nothing of an unlogged relation but its init fork.
    for (from, to) in shared.into_iter().filter(|(_, to)| !new.join(path(*to) + "_init").exists()) {
        let mut header = Header::new_gnu();
        header.set_entry_type(EntryType::Link);
        header.set_size(0);
        tar.append_link(&mut header, path(to), path(from))?;
    }
    Ok(tar.into_inner()?.finish().map(drop)?)
}

pub fn unpack(bundle: &Path, old: &Path, new: &Path) -> Result<()> {
    fs::create_dir(new)?;
    fs::set_permissions(new, Permissions::from_mode(0o700))?;
    let mut archive = Archive::new(zstd::Decoder::new(File::open(bundle)?)?);
    for entry in archive.entries()? {
        let mut entry = entry?;
        match entry.link_name()? {
            Some(from) => link(&inside(old, &from)?, &inside(new, &entry.path()?)?)?,
            None => ensure!(entry.unpack_in(new)?, "the bundle names a file outside the data"),
        }
    }
    // zstd's checksum is at the very end.
    Ok(std::io::copy(&mut archive.into_inner(), &mut std::io::sink()).map(drop)?)
}

fn inside(root: &Path, path: &Path) -> Result<String> {
    ensure!(
        path.components().all(|part| matches!(part, Component::Normal(_))),
        "the bundle names a file outside the data"
    );
    Ok(root.join(path).display().to_string())
}

fn link(from: &str, to: &str) -> Result<()> {
    for fork in FORKS {
        for segment in 0u32.. {
            let suffix = if segment == 0 { fork.to_owned() } else { format!("{fork}.{segment}") };
            match fs::hard_link(format!("{from}{suffix}"), format!("{to}{suffix}")) {
                Err(error) if error.kind() == ErrorKind::NotFound && !suffix.is_empty() => break,
                linked => linked.with_context(|| format!("cannot link {from}{suffix}"))?,
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(root: &Path, files: &str, text: &str) {
        for file in files.split_whitespace().map(|name| root.join(name)) {
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
    }

    #[test]
    fn a_standby_links_its_own_forks_and_segments_and_fails_without_a_relation() {
        let dir = tempfile::tempdir().unwrap();
        let [old, new, own, made, again, bundle] =
            ["old", "new", "own", "made", "again", "b"].map(|name| dir.path().join(name));
        fill(&old, "base/5/10 base/5/10_fsm base/5/11 base/5/11_init base/5/1259", "primary's");
        fill(&new, "base/6/1259 base/6/21_init global/pg_control", "bundled");
        for (from, to) in [("10", "20"), ("10_fsm", "20_fsm"), ("11", "21")] {
            fs::hard_link(old.join("base/5").join(from), new.join("base/6").join(to)).unwrap();
        }
        fill(&own, "base/5/10 base/5/10.1 base/5/10_vm base/5/11_init base/5/1259", "own");
        pack(&old, &new, &bundle).unwrap();
        unpack(&bundle, &own, &made).unwrap();

        let mut found = names(&made.join("base/6")).unwrap();
        found.sort();
        let read = |name: &String| format!("{name}={}", fs::read_to_string(made.join("base/6").join(name)).unwrap());
        let found: Vec<String> = found.iter().map(read).collect();
        assert_eq!(found, ["1259=bundled", "20=own", "20.1=own", "20_vm=own", "21_init=bundled"]);
        assert_eq!(fs::metadata(made.join("base/6/20")).unwrap().nlink(), 2);

        fs::remove_file(own.join("base/5/10")).unwrap();
        assert!(unpack(&bundle, &own, &again).unwrap_err().to_string().contains("cannot link"));
    }
}
