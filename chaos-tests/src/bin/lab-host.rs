//! The lab's helper inside its containers. `howdah-lab` calls it through `docker exec`.
//! A rehearsal copies it into a pod, where it can only be a database client.

use std::time::Duration;

use anyhow::Result;
use clap::Parser;
use howdah_chaos::workload::client;
use howdah_lab::host::{self, boot, bucket, daemons, meters, processes, volumes};
use howdah_lab::topology::{Family, Site};

#[derive(Parser)]
enum Command {
    /// Start this host's part of Kubernetes, and keep it running
    Boot { annex: Option<Family> },
    /// Take the link down, and lose the volumes' unsynced writes
    LosePower,
    /// Hang, slow or fill a volume
    Afflict { volume: String, mishap: volumes::Mishap },
    /// Wait for a pg_rewind to change its first file, stop it there, and print its process id
    CatchRewind,
    /// Let one of PostgreSQL's processes run for a fiftieth of the time
    Slow { pid: i32 },
    /// Undo those, on every volume, and let every stopped postgres and pg_rewind go on
    Relieve,
    /// Kill a daemon and keep it stopped
    Stop { daemon: String },
    /// Let a stopped daemon run
    Start { daemon: String },
    /// Succeed if HOST:PORT accepts a connection
    Reach { address: String },
    /// Work on the bucket's objects, or put a fault in front of it
    #[command(subcommand)]
    Bucket(bucket::Command),
    /// Measure until standard input closes, and print the result as JSON
    Meter { meter: meters::Meter },
    /// Call an agent, as standard input says, and print its instance's name
    CallAgent,
    /// Be a database client, for the request on standard input
    Client,
}

fn main() -> Result<()> {
    use_built_in_resolver();
    let command = Command::parse();
    if !matches!(command, Command::Client) {
        host::identify()?;
    }
    tokio::runtime::Builder::new_current_thread().enable_all().build()?.block_on(async {
        match command {
            Command::Boot { annex } => boot::boot(annex.map_or(Site::Main, Site::Annex), host::identify()?).await,
            Command::LosePower => host::lose_power().await,
            Command::Afflict { volume, mishap } => volumes::afflict(&volume, mishap).await,
            Command::CatchRewind => processes::catch_rewind().await,
            Command::Slow { pid } => processes::slow(pid).await,
            Command::Relieve => volumes::relieve().await.and(processes::resume()),
            Command::Stop { daemon } => daemons::stop(&daemon).await,
            Command::Start { daemon } => daemons::start(&daemon),
            Command::Bucket(command) => bucket::run(command).await,
            Command::Meter { meter } => meters::run(meter),
            Command::CallAgent => howdah_chaos::peer::call().await,
            Command::Client => client::serve().await,
            Command::Reach { address } => {
                tokio::time::timeout(Duration::from_millis(500), tokio::net::TcpStream::connect(address)).await??;
                Ok(())
            }
        }
    })
}

/// Keeps a static glibc from loading the name service modules of the image that it runs in.
#[allow(unsafe_code)]
fn use_built_in_resolver() {
    #[cfg(target_env = "gnu")]
    {
        use std::ffi::{c_char, c_int};
        unsafe extern "C" {
            fn __nss_configure_lookup(database: *const c_char, services: *const c_char) -> c_int;
        }
        // SAFETY: both strings are static and end in NUL, and no other thread exists yet.
        unsafe { __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr()) };
    }
}
