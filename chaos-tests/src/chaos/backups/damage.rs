//! A repository that no longer gives back what was put in.

use anyhow::{Context, Result, bail, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::moment::Moment;
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use serde_json::json;

use super::stage::Stage;
use crate::backups::{BackupType, Verdict, new_key};
use crate::cluster::PATIENCE_SECONDS;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Harm {
    Damage,
    Delete,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Victim {
    Part,
    Manifest,
    Wal,
}

pub async fn play(stage: &Stage, harm: Harm, victim: Victim, rng: &mut StdRng) -> Result<String> {
    let (cluster, lab, backup) = (&stage.cluster, stage.cluster.lab(), stage.back_up(BackupType::Full).await?);
    let (id, folder) = (backup.status.text("/id"), cluster.folder_of(&backup.status));
    let key = match victim {
        Victim::Part => cluster.parts_of(&backup.status).await?.choose(rng).context("it has no parts")?.clone(),
        Victim::Manifest => format!("{folder}.json"),
        Victim::Wal => stage.finish_segment().await?,
    };
    stage.finish_segment().await?;
    match harm {
        Harm::Damage => lab.damage_object(&key).await?,
        Harm::Delete => lab.delete_object(&key).await?,
    }

    // Either may succeed by way of another backup.
    let drill = match cluster.drill(2 * PATIENCE_SECONDS).await? {
        Verdict::Succeeded(passed) => {
            ensure!(passed != id, "the drill passed {id}, in spite of {key}");
            "passed another backup".to_owned()
        }
        failed => format!("failed with {:?}", failed.failure(&[])?),
    };
    let restore = match stage.restore(json!(null), Moment::now()..Moment::NEVER).await? {
        Verdict::Succeeded(rows) => format!("found another way to all {rows} rows"),
        Verdict::Failed(message) if victim == Victim::Wal => format!("failed with {message:?}"),
        Verdict::Failed(message) => bail!("a restore did not go round {key}: {message}"),
    };
    cluster.wait_for("BackedUp", true).await?;

    // It must not build on what is harmed.
    let next = stage.back_up(BackupType::Incremental).await?;
    let (kind, rows) = (next.status.text("/type"), stage.prove(&next).await?);
    Ok(format!("the drill {drill}; a restore {restore}; the next backup ({kind}) restores {rows} rows"))
}

/// With `ifEmpty: Initialize`, a repository that cannot be read must not pass for an empty one.
pub async fn wrong_key(stage: &Stage) -> Result<String> {
    let (namespace, backup) = (&stage.cluster.namespace, stage.back_up(BackupType::Incremental).await?);
    let keys = namespace.lab.s3_keys()?;
    let bucket = |secret: &str| json!({"AWS_ACCESS_KEY_ID": keys.id, "AWS_SECRET_ACCESS_KEY": secret});
    let cases = [
        ("encryptionSecret", json!({"key.txt": new_key().await?}), json!({"key.txt": stage.key})),
        ("credentialsSecret", bucket("guessed"), bucket(&keys.secret)),
    ];
    let mut story = Vec::new();
    for (field, wrong, right) in cases {
        let (name, mut repository) = (stage.new_name("stranger"), stage.repository.clone());
        namespace.create_secret(&name, &wrong).await?;
        repository[field] = name.as_str().into();
        let restore = json!({"repository": repository, "ifEmpty": "Initialize", "target": {"backup": backup.name}});
        let spec = json!({"instances": 1, "storage": {"size": "8Gi"}, "bootstrap": {"restore": restore}});
        let copy = namespace.apply_cluster(&name, spec).await?;
        let message = copy.settle(PATIENCE_SECONDS).await?.failure(&[field])?;
        ensure!(copy.shell(&copy.named("1"), "test -e $PGDATA || echo absent").await? == "absent", "{name} has data");

        namespace.api.patch(Kind::SECRET, &name, json!({"stringData": right})).await?;
        copy.wait_for("Ready", true).await?;
        let rows = stage.check(&copy, backup.taken.clone()).await?;
        copy.discard().await?;
        story.push(format!("a wrong {field} stalled with {message:?}, and the right one restored {rows} rows"));
    }
    Ok(story.join("; "))
}
