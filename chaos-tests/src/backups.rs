//! Repositories, backups, restores and drills, as a user asks for them.

use anyhow::{Context, Result, bail, ensure};
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::{Cache, Stored, packages};
use howdah_lab::process::Run;
use howdah_lab::topology::s3;
use howdah_lab::wait::until;
use serde::Serialize;
use serde_json::{Value, json};

use crate::cluster::{Cluster, PATIENCE_SECONDS};
use crate::namespace::Namespace;

/// A place in the lab's bucket, under the namespace's prefix, and the Secrets that go with it.
#[derive(Clone)]
pub struct Repository {
    /// What goes into a field `repository`.
    pub block: Value,
    secrets: Vec<(&'static str, Value)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
pub enum BackupType {
    Full,
    Incremental,
}

/// How something ended, with its status or with what the user was told.
#[derive(Clone, Debug)]
#[must_use]
pub enum Verdict<T = Value> {
    Succeeded(T),
    Failed(String),
}

impl<T: std::fmt::Debug> Verdict<T> {
    pub fn success(self) -> Result<T> {
        match self {
            Self::Succeeded(status) => Ok(status),
            Self::Failed(message) => bail!("it failed: {message}"),
        }
    }

    /// The message, which must have all these words.
    pub fn failure(self, words: &[&str]) -> Result<String> {
        let message = match self {
            Self::Succeeded(status) => bail!("it should have failed, and succeeded: {status:?}"),
            Self::Failed(message) => message,
        };
        ensure!(!message.is_empty(), "it failed, and gave no reason");
        ensure!(words.iter().all(|word| message.contains(word)), "it failed without the words {words:?}: {message}");
        Ok(message)
    }
}

/// A new age identity, as `age-keygen` writes it.
pub async fn new_key() -> Result<String> {
    Run::new(packages::BACKUP_TOOLS.folder(&Cache::locate()?).join("bin/age-keygen")).output().await
}

impl Repository {
    pub fn plain(namespace: &Namespace) -> Result<Self> {
        let keys = namespace.lab.s3_keys()?;
        let url = format!("s3://{}/{}", s3::BUCKET, namespace.prefix());
        Ok(Self {
            block: json!({"url": url, "endpoint": s3::endpoint(), "credentialsSecret": "bucket"}),
            secrets: vec![("bucket", json!({"AWS_ACCESS_KEY_ID": keys.id, "AWS_SECRET_ACCESS_KEY": keys.secret}))],
        })
    }

    pub fn over_tls(namespace: &Namespace) -> Result<Self> {
        let mut repository = Self::plain(namespace)?;
        repository.block["endpoint"] = s3::tls_endpoint().into();
        repository.block["caSecret"] = "bucket-ca".into();
        repository.secrets.push(("bucket-ca", json!({"ca.crt": namespace.lab.s3_authority()?})));
        Ok(repository)
    }

    pub fn encrypted(mut self, key: &str) -> Self {
        self.block["encryptionSecret"] = "backup-key".into();
        self.secrets.push(("backup-key", json!({"key.txt": key})));
        self
    }

    /// Creates the Secrets, and returns the block.
    pub async fn install(&self, namespace: &Namespace) -> Result<Value> {
        for (name, entries) in &self.secrets {
            namespace.create_secret(name, entries).await?;
        }
        Ok(self.block.clone())
    }
}

impl Namespace {
    pub async fn create_secret(&self, name: &str, entries: &Value) -> Result<()> {
        self.api.create(Kind::SECRET, json!({"metadata": {"name": name}, "stringData": entries})).await.map(drop)
    }

    /// Applies a PostgresRestore, and waits for its end.
    pub async fn restore(&self, name: &str, spec: Value) -> Result<Verdict> {
        self.apply_resource(Kind::RESTORE, name, spec).await?;
        self.verdict(Kind::RESTORE, name, 2 * PATIENCE_SECONDS).await
    }

    /// Waits for the end of a PostgresBackup or a PostgresRestore.
    pub async fn verdict(&self, kind: Kind, name: &str, patience: u64) -> Result<Verdict> {
        until(&format!("the {} {name} to end", kind.name()), patience, || async {
            let status = self.api.get(kind, name).await?["status"].take();
            match status.text("/phase") {
                "Succeeded" => Ok(Verdict::Succeeded(status)),
                "Failed" => Ok(Verdict::Failed(status.text("/message").to_owned())),
                _ => bail!("its status is {status}"),
            }
        })
        .await
    }

    /// Does now what a CronJob would do at its time, and returns the Job's name.
    pub async fn trigger(&self, cron_job: &str) -> Result<String> {
        let name = format!("{cron_job}-{}", rand::random::<u16>());
        self.kubectl().args(["create", "job", &name, "--from", &format!("cronjob/{cron_job}")]).done().await?;
        Ok(name)
    }

    /// Waits for a Job's end, and returns whether it succeeded.
    pub async fn job_succeeds(&self, name: &str, patience: u64) -> Result<bool> {
        until(&format!("the Job {name} to end"), patience, || async {
            let job = self.api.get(Kind::JOB, name).await?;
            ensure!(job.is("Complete") || job.is("Failed"), "its status is {}", job["status"]);
            Ok(job.is("Complete"))
        })
        .await
    }
}

impl Cluster {
    /// Waits until a new cluster is `Ready`, or `Stalled`.
    pub async fn settle(&self, patience: u64) -> Result<Verdict> {
        until(&format!("{} to start or to stall", self.name), patience, || async {
            let mut resource = self.resource().await?;
            match resource.condition("Stalled").filter(|_| resource.is("Stalled")) {
                Some(stalled) => Ok(Verdict::Failed(stalled.text("/message").to_owned())),
                None if resource.is("Ready") => Ok(Verdict::Succeeded(resource["status"].take())),
                None => bail!("its status is {}", resource["status"]),
            }
        })
        .await
    }

    /// The statuses of the PostgresBackups that have succeeded, by name.
    pub async fn good_backups(&self) -> Result<Vec<(String, Value)>> {
        let mut backups = self.api().list(Kind::BACKUP, "").await?;
        backups.retain(|it| it["spec"]["cluster"] == *self.name && it["status"]["phase"] == "Succeeded");
        Ok(backups.into_iter().map(|mut it| (it.name().to_owned(), it["status"].take())).collect())
    }

    /// Waits for the backup that nobody has to ask for, of the cluster's present incarnation, and returns its status.
    pub async fn first_backup(&self) -> Result<Value> {
        until(&format!("the first backup of {}", self.name), PATIENCE_SECONDS, || async {
            let status = self.resource().await?["status"].take();
            let mut backups = self.good_backups().await?.into_iter().map(|(_, backup)| backup);
            backups.find(|it| it["incarnation"] == status["incarnation"]).with_context(|| format!("none yet: {status}"))
        })
        .await
    }

    /// Asks for a backup, and does not wait for it.
    pub async fn request_backup(&self, name: &str, kind: BackupType) -> Result<()> {
        self.namespace.apply_resource(Kind::BACKUP, name, json!({"cluster": self.name, "type": kind})).await
    }

    /// Takes a backup, which must succeed, and returns its status.
    pub async fn back_up(&self, name: &str, kind: BackupType, patience: u64) -> Result<Value> {
        self.request_backup(name, kind).await?;
        let verdict = self.namespace.verdict(Kind::BACKUP, name, patience).await?;
        verdict.success().with_context(|| format!("the backup {name}"))
    }

    /// Runs a drill now. It succeeds with the id of the backup that passed. This needs no operator.
    pub async fn drill(&self, patience: u64) -> Result<Verdict<String>> {
        let job = self.namespace.trigger(&self.named("verify")).await?;
        let completed = self.namespace.job_succeeds(&job, patience).await?;
        let record = self.api().get(Kind::CONFIG_MAP, &self.named("drills")).await?;
        let last: Value = serde_json::from_str(record.text("/data/last")).context("no drill is recorded")?;
        let passed = last["outcome"].get("passed");
        ensure!(
            last["job"] == *job && completed == passed.is_some(),
            "{job} completed: {completed}; it recorded {last}"
        );
        Ok(match passed {
            Some(passed) => Verdict::Succeeded(passed.text("/backup").to_owned()),
            None => Verdict::Failed(last.text("/outcome/failed/message").to_owned()),
        })
    }

    /// Waits until the repository has an object, other than a piece of WAL, whose key contains this. Returns the key.
    pub async fn wait_for_object(&self, name: &str) -> Result<String> {
        until(&format!("{name} to be archived"), PATIENCE_SECONDS, || async {
            let mut keys = self.namespace.stored().await?.into_iter().map(|object| object.key);
            keys.find(|key| key.contains(name) && !key.contains("/pieces/")).context("it is not there")
        })
        .await
    }

    /// The prefix of the parts of the backup that has this status. With `.json`, it is the key of its manifest.
    pub fn folder_of(&self, backup: &Value) -> String {
        format!("{}/{}/backups/{}", self.namespace.prefix(), backup.text("/incarnation"), backup.text("/id"))
    }

    /// The keys of that backup's parts.
    pub async fn parts_of(&self, backup: &Value) -> Result<Vec<String>> {
        let objects = self.lab().objects(&self.folder_of(backup)).await?;
        Ok(objects.into_iter().filter(Stored::is_part).map(|part| part.key).collect())
    }

    /// Deletes the cluster and its volumes, and does not wait.
    pub async fn discard(&self) -> Result<()> {
        let everything = self.namespace.kubectl().words("delete --wait=false --ignore-not-found");
        everything.args(["pgc", &self.name]).done().await?;
        for claim in self.objects(Kind::CLAIM).await? {
            self.api().delete(Kind::CLAIM, claim.name()).await?;
        }
        Ok(())
    }
}
