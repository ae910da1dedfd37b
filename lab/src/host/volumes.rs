//! A node's volumes: each is a file system of its own, in a sparse file, on a loop device.

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use futures::future::try_join_all;
use rustix::fs::FallocateFlags;

use super::spell::Spell;
use crate::process::Run;

/// On the one Docker volume of the node, so it survives a power cut.
const DISKS: &str = "/var/lib/disks";
/// On a tmpfs, so that nothing aimed at an unmounted volume can reach the machine's disk.
const MOUNTS: &str = "/run/volumes";
/// A Docker volume that every node has.
pub const SHARED: &str = "/shared";
/// The loop devices that the lab can use, on all nodes together.
const LOOP_DEVICES: u32 = 256;

pub fn mount_point(volume: &str) -> PathBuf {
    Path::new(MOUNTS).join(volume)
}

fn disk(volume: &str) -> PathBuf {
    Path::new(DISKS).join(volume)
}

pub fn exists(volume: &str) -> bool {
    disk(volume).exists()
}

/// Mounts the volumes from before the last power cut.
pub async fn mount_all() -> Result<()> {
    use rustix::fs::{CWD, FileType, Mode, makedev, mknodat};
    // A container's /dev does not gain the devices that the kernel adds later.
    for minor in 0..LOOP_DEVICES {
        let device = format!("/dev/loop{minor}");
        if !Path::new(&device).exists() {
            mknodat(CWD, device, FileType::BlockDevice, Mode::RUSR | Mode::WUSR, makedev(7, minor))?;
        }
    }
    fs::create_dir_all(DISKS)?;
    for entry in fs::read_dir(DISKS)? {
        let name = entry?.file_name();
        if let Some(volume) = name.to_str().filter(|name| !name.starts_with('.')) {
            mount(volume).await?;
        }
    }
    Ok(())
}

/// Makes and mounts a volume, carrying on from wherever an earlier attempt stopped.
pub async fn provide(volume: &str, file_system: &str, bytes: u64) -> Result<()> {
    if !exists(volume) {
        let format = match file_system {
            "ext4" => "mkfs.ext4 -q -E lazy_journal_init=1",
            "xfs" => "mkfs.xfs -q",
            other => bail!("the lab has no storage class {other:?}"),
        };
        let blank = disk(".blank");
        File::create(&blank)?.set_len(bytes)?;
        Run::line(format).arg(&blank).done().await?;
        fs::rename(blank, disk(volume))?;
    }
    mount(volume).await
}

pub async fn grow_xfs(volume: &str, bytes: u64) -> Result<()> {
    let target = mount_point(volume);
    ensure!(mounted()?.contains(&target), "{volume:?} is not a volume of this node");
    let file = File::options().write(true).open(disk(volume))?;
    file.set_len(bytes.max(file.metadata()?.len()))?;
    let device = Run::line("findmnt --noheadings --output SOURCE").arg(&target).output().await?;
    Run::line("losetup --set-capacity").arg(device).done().await?;
    Run::new("xfs_growfs").arg(target).done().await
}

/// Makes a volume that pods on all nodes can use at once. As on NFS, `fsGroup` does nothing, so anyone may write.
pub fn provide_shared(volume: &str) -> Result<PathBuf> {
    let folder = Path::new(SHARED).join(volume);
    fs::create_dir_all(&folder)?;
    fs::set_permissions(&folder, fs::Permissions::from_mode(0o777))?;
    Ok(folder)
}

pub async fn remove(volume: &str) -> Result<()> {
    let shared = Path::new(SHARED).join(volume);
    if shared.exists() {
        fs::remove_dir_all(shared)?;
    }
    if mounted()?.contains(&mount_point(volume)) {
        Run::new("umount").arg(mount_point(volume)).done().await?;
        fs::remove_dir(mount_point(volume))?;
    }
    if exists(volume) {
        fs::remove_file(disk(volume))?;
    }
    Ok(())
}

/// Shuts every volume down without flushing it. Despite its name, `xfs_io` does this for ext4 too.
pub async fn lose_unsynced_writes() -> Result<()> {
    try_join_all(mounted()?.iter().map(|volume| Run::line("xfs_io -x -c shutdown").arg(volume).done())).await.map(drop)
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Mishap {
    /// Every write blocks
    Hang,
    /// Every write takes about a second
    Crawl,
    /// No space is left
    Fill,
}

const FILLER: &str = "filler";

pub async fn afflict(volume: &str, mishap: Mishap) -> Result<()> {
    let target = mount_point(volume);
    ensure!(mounted()?.contains(&target), "{volume:?} is not a volume of this node");
    match mishap {
        Mishap::Hang => Run::line("fsfreeze --freeze").arg(target).done().await,
        Mishap::Crawl => {
            let spell = Spell::begin()?;
            while spell.lasts() {
                Run::line("fsfreeze --freeze").arg(&target).done().await?;
                tokio::time::sleep(Duration::from_secs(1)).await;
                let _was_still_frozen = Run::line("fsfreeze --unfreeze").arg(&target).succeeds().await;
            }
            Ok(())
        }
        Mishap::Fill => {
            // As root it takes the reserved blocks too, so space that PostgreSQL frees is not given back to it.
            let space = rustix::fs::statvfs(&target)?;
            let filler = File::create(target.join(FILLER))?;
            let _ran_out_of_space =
                rustix::fs::fallocate(filler, FallocateFlags::empty(), 0, space.f_bfree * space.f_frsize);
            Ok(())
        }
    }
}

/// Ends every mishap.
pub async fn relieve() -> Result<()> {
    Spell::end_all();
    for target in mounted()? {
        let _was_frozen = Run::line("fsfreeze --unfreeze").arg(&target).succeeds().await;
        if target.join(FILLER).exists() {
            fs::remove_file(target.join(FILLER))?;
        }
    }
    Ok(())
}

async fn mount(volume: &str) -> Result<()> {
    let target = mount_point(volume);
    if !mounted()?.contains(&target) {
        fs::create_dir_all(&target)?;
        Run::line("mount -o loop").args([disk(volume), target]).done().await?;
    }
    Ok(())
}

fn mounted() -> Result<Vec<PathBuf>> {
    Ok(loop_mounts(&fs::read_to_string("/proc/mounts")?))
}

/// The only file systems that a fault may touch: any other could be the machine's own.
fn loop_mounts(table: &str) -> Vec<PathBuf> {
    let mounts = table.lines().filter_map(|line| {
        let mut fields = line.split(' ');
        Some((fields.next()?, Path::new(fields.next()?)))
    });
    mounts
        .filter(|(device, target)| device.starts_with("/dev/loop") && target.parent() == Some(Path::new(MOUNTS)))
        .map(|(_, target)| target.to_owned())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn faults_touch_only_volumes_on_loop_devices() {
        let table = "/dev/sda1 /var ext4 rw 0 0\n\
                     /dev/loop9 /tools ext4 ro 0 0\n\
                     /dev/sda1 /run/volumes/bound ext4 rw 0 0\n\
                     /dev/loop3 /run/volumes/pvc-1 ext4 rw 0 0\n\
                     /dev/loop3 /var/lib/kubelet/pods/1/volumes/pvc-1 ext4 rw 0 0\n";
        assert_eq!(loop_mounts(table), [PathBuf::from("/run/volumes/pvc-1")]);
    }
}
