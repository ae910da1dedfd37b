//! The S3 server on the control plane: running it, faults in front of it, and a client for its one bucket.

use std::io::Write;
use std::path::Path;

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use object_store::aws::{AmazonS3, AmazonS3Builder};
use object_store::path::Path as Key;
use object_store::{ObjectStore, ObjectStoreExt, RetryConfig};
use serde_json::json;

use super::daemons::supervise;
use super::write_config;
use crate::bucket::{BucketFault, S3Keys};
use crate::process::Run;
use crate::topology::{Host, s3};
use crate::wait::until;

const DATA: &str = "/var/lib/s3";
const SLOW_RATE: &str = "4 mbytes/second burst 256 kbytes";

#[derive(clap::Subcommand)]
pub enum Command {
    /// Print the size and the key of each object under a prefix
    List { prefix: String },
    /// Print an object's first line
    Peek { key: String },
    /// Invert one byte in the middle of an object
    Damage { key: String },
    /// Delete an object
    Delete { key: String },
    /// Delete every object under a prefix
    Clear { prefix: String },
    /// Put a fault between the server and the nodes
    Afflict { fault: BucketFault },
    /// End the fault, and wait until the bucket can be listed
    Relieve,
}

/// Returns only if something fails.
pub(super) async fn serve() -> Result<()> {
    let keys = S3Keys::read(Path::new("/state"))?;
    // It is no administrator, for whom the server would create any bucket that is written to.
    let identity = json!({
        "name": "lab",
        "credentials": [{"accessKey": keys.id, "secretKey": keys.secret}],
        "actions": ["Read", "Write", "List"],
    });
    let identities = write_config("s3.json", &json!({"identities": [identity]}).to_string())?;
    std::fs::create_dir_all(DATA)?;
    // Only the S3 gateway asks for keys, so the other parts stay on loopback.
    let server = format!(
        "weed server -dir={DATA} -ip=127.0.0.1 -master.telemetry=false -master.volumeSizeLimitMB=1024 \
         -volume.max=1000 -s3 -s3.config={identities} -s3.ip.bind={} -s3.port={} -s3.port.https={} \
         -s3.cert.file=/state/s3.crt -s3.key.file=/state/s3.key -s3.port.iceberg=0",
        Host::CONTROL_PLANE.address(),
        s3::PORT,
        s3::TLS_PORT,
    );
    let create = until("the bucket to be created", 300, || async {
        let shell = Run::line("weed shell -master=127.0.0.1:9333 -filer=127.0.0.1:8888");
        let said = shell.input(format!("s3.bucket.create -name {}\ns3.bucket.list\n", s3::BUCKET)).output().await?;
        ensure!(said.contains(s3::BUCKET), "it said: {said}");
        Ok(())
    });
    tokio::try_join!(supervise(server), create).map(drop)
}

pub async fn run(command: Command) -> Result<()> {
    let bucket = connect()?;
    match command {
        Command::List { prefix } => {
            let mut objects = bucket.list(Some(&prefix.into()));
            while let Some(object) = objects.try_next().await? {
                writeln!(std::io::stdout(), "{} {}", object.size, object.location)?;
            }
        }
        Command::Peek { key } => {
            let bytes = bucket.get(&key.into()).await?.bytes().await?;
            std::io::stdout().write_all(bytes.split(|byte| *byte == b'\n').next().unwrap_or_default())?;
        }
        Command::Damage { key } => {
            let key = Key::from(key);
            let mut bytes = bucket.get(&key).await?.bytes().await?.to_vec();
            ensure!(!bytes.is_empty(), "{key} is empty");
            let middle = bytes.len() / 2;
            bytes[middle] = !bytes[middle];
            bucket.put(&key, bytes.into()).await?;
        }
        Command::Delete { key } => bucket.delete(&key.into()).await?,
        Command::Clear { prefix } => {
            let keys = bucket.list(Some(&prefix.into())).map_ok(|object| object.location).boxed();
            bucket.delete_stream(keys).try_collect::<Vec<_>>().await?;
        }
        Command::Afflict { fault } => filter(Some(fault)).await?,
        Command::Relieve => {
            filter(None).await?;
            let what = "the S3 server, whose log is /var/log/weed.log of lab-0";
            until(what, 120, || async { Ok(bucket.list_with_delimiter(None).await?) }).await?;
        }
    }
    Ok(())
}

fn connect() -> Result<AmazonS3> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, which the lab does not need")]
    let _may_be_installed = rustls::crypto::ring::default_provider().install_default();
    let keys = S3Keys::read(Path::new("/state"))?;
    Ok(AmazonS3Builder::new()
        .with_endpoint(s3::endpoint())
        .with_allow_http(true)
        .with_region(s3::REGION)
        .with_bucket_name(s3::BUCKET)
        .with_access_key_id(keys.id)
        .with_secret_access_key(keys.secret)
        .with_retry(RetryConfig { max_retries: 2, ..RetryConfig::default() })
        .build()?)
}

/// Replaces the fault in force. The control plane's own clients do not come through `eth0`, and are spared.
async fn filter(fault: Option<BucketFault>) -> Result<()> {
    let ports = format!("{{ {}, {} }}", s3::PORT, s3::TLS_PORT);
    let request = format!("add rule ip faults to_bucket iifname eth0 tcp dport {ports}");
    let answer = format!("add rule ip faults from_bucket oifname eth0 tcp sport {ports}");
    let rules = match fault {
        None => String::new(),
        Some(BucketFault::Down) => format!("{request} reject with tcp reset"),
        Some(BucketFault::Silent) => format!("{request} drop\n{answer} drop"),
        Some(BucketFault::Slow) => {
            format!("{request} limit rate over {SLOW_RATE} drop\n{answer} limit rate over {SLOW_RATE} drop")
        }
    };
    let script = format!("flush chain ip faults to_bucket\nflush chain ip faults from_bucket\n{rules}\n");
    Run::line("nft --file -").input(script).done().await
}
