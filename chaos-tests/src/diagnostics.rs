//! Saves what it takes to understand a failure.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::{OPERATOR_NAMESPACE, checkout};
use howdah_lab::process::Run;

use crate::namespace::Namespace;

/// Secrets are left out on purpose.
const KINDS: [Kind; 11] = [
    Kind::CLUSTER,
    Kind::BACKUP,
    Kind::RESTORE,
    Kind::JOB,
    Kind::CRON_JOB,
    Kind::CONFIG_MAP,
    Kind::POD,
    Kind::STATEFUL_SET,
    Kind::CLAIM,
    Kind::SERVICE,
    Kind::ENDPOINT_SLICE,
];

/// Saves a namespace's objects, events and logs, the operator's log, and the names of its backups' objects.
/// Returns a line that says where. It saves what it can while nodes or the API server are off.
pub async fn save(namespace: &Namespace, title: &str) -> String {
    let folder = checkout().join("target/failures").join(title).join(&namespace.name);
    let outcomes = [
        save_logs(namespace, &folder).await,
        save_objects(namespace, &folder).await,
        save_listing(namespace, &folder).await,
    ];
    let gaps: String = outcomes
        .iter()
        .filter_map(|outcome| outcome.as_ref().err())
        .map(|error| format!("\n  but {error:#}"))
        .collect();
    format!("The status, record, events and logs are in {}{gaps}", folder.display())
}

async fn save_objects(namespace: &Namespace, folder: &Path) -> Result<()> {
    for kind in KINDS {
        let mut objects = namespace.api.list(kind, "").await?;
        for metadata in objects.iter_mut().filter_map(|object| object["metadata"].as_object_mut()) {
            metadata.remove("managedFields");
        }
        fs::write(folder.join(format!("{}.yaml", kind.name())), serde_yaml_ng::to_string(&objects)?)?;
    }
    let events = namespace.api.list(Kind::EVENT, "").await?;
    let mut lines: Vec<_> = (events.iter())
        .map(|event| {
            let time = event.text("/lastTimestamp").max(event.text("/eventTime"));
            let [object, reason, message] =
                ["/involvedObject/name", "/reason", "/message"].map(|field| event.text(field));
            format!("{time} {object} {reason}: {message}\n")
        })
        .collect();
    lines.sort();
    Ok(fs::write(folder.join("events.txt"), lines.concat())?)
}

async fn save_listing(namespace: &Namespace, folder: &Path) -> Result<()> {
    let objects = namespace.stored().await?;
    let lines: String = objects.iter().map(|object| format!("{:>12} {}\n", object.bytes, object.key)).collect();
    Ok(fs::write(folder.join("bucket.txt"), lines)?)
}

/// Takes the logs from the nodes' disks, which also have those of containers and Jobs that have ended.
async fn save_logs(namespace: &Namespace, folder: &Path) -> Result<()> {
    fs::create_dir_all(folder)?;
    for node in namespace.lab.site().nodes() {
        let copy = tempfile::tempdir_in(folder)?;
        Run::line(&format!("docker cp {node}:/var/log/pods/.")).arg(copy.path()).done().await?;
        // The kubelet's layout is NAMESPACE_POD_UID/CONTAINER/RESTARTS.log.
        for (pod_folder, path) in entries(copy.path())? {
            let [owner, pod, _uid] = pod_folder.split('_').collect::<Vec<_>>()[..] else { continue };
            if owner != namespace.name && owner != OPERATOR_NAMESPACE {
                continue;
            }
            for (container, path) in entries(&path)? {
                for (file, path) in entries(&path)? {
                    fs::rename(path, folder.join(format!("{pod}.{container}.{node}.{file}")))?;
                }
            }
        }
    }
    Ok(())
}

fn entries(folder: &Path) -> Result<Vec<(String, PathBuf)>> {
    let named = |entry: fs::DirEntry| (entry.file_name().to_string_lossy().into_owned(), entry.path());
    Ok(fs::read_dir(folder)?.map(|entry| entry.map(named)).collect::<Result<_, _>>()?)
}
