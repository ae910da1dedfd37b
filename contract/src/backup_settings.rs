//! Checks the parts of a spec that concern backups.

use std::collections::BTreeSet;
use std::time::Duration;

use howdah_crds::advice::{
    BOOTSTRAP_ADVICE, CLUSTER_NAME_ADVICE, ENDPOINT_ADVICE, LOCATION_ADVICE, RETENTION_ADVICE, SCHEDULE_NAME_ADVICE,
    URL_ADVICE,
};
use howdah_crds::backup::BackupType;
use howdah_crds::backup_spec::{
    Backup, Bootstrap, IfEmpty, Keep, MAX_HOLDS, MAX_PERIODS, MAX_SCHEDULES, Repository, ServiceAccount,
};
use howdah_crds::instant::parse_instant;
use howdah_crds::names::{is_cluster_name, is_label};
use howdah_crds::schedule::{Cron, Zone};
use howdah_crds::text::given;
use howdah_crds::units::parse_period;
use serde_json::Value;

use crate::flaws::{Flaws, check_annotations, id, name};
use crate::job::{Origin, Task};
use crate::repository::{DEFAULT_ARCHIVE_DELAY, Goal, ImportConfig, Location, RepositoryConfig, RestoreConfig};
use crate::restore::{LONGEST_PERIOD, goal};

const DAY: u64 = 24 * 3600;
const DEFAULT_RETENTION: Duration = Duration::from_secs(30 * DAY);

#[derive(Clone, Debug, PartialEq)]
pub struct BackupSettings {
    pub repository: RepositoryConfig,
    pub archive_delay: Duration,
    /// None for the defaults, which depend on the cluster's name and version.
    pub schedules: Option<Vec<BackupSchedule>>,
    pub retention: Duration,
    pub keep: Option<Keep>,
    pub drills: Drills,
    pub account: ServiceAccount,
    /// An object. The operator checks it as it merges it into a pod.
    pub pod_template: Value,
}

impl BackupSettings {
    pub fn task(&self, origin: Origin, kind: BackupType) -> Task {
        Task::Backup { origin, kind, retention_seconds: self.retention.as_secs() }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct BackupSchedule {
    pub name: String,
    pub cron: Cron,
    pub zone: Zone,
    pub kind: BackupType,
    pub suspend: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Drills {
    pub cron: Option<Cron>,
    pub zone: Zone,
    pub class_name: Option<String>,
    pub suspend: bool,
}

/// Where a new cluster's data comes from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    InitdbIfNew,
    Initdb,
    Restore(Box<RestoreConfig>),
    /// The cluster of this name.
    Clone(String),
    Import(ImportConfig),
}

pub(crate) fn backup(spec: &Backup, flaws: &mut Flaws) -> BackupSettings {
    let mut names = BTreeSet::new();
    let mut schedules = Vec::new();
    for (index, schedule) in spec.schedules.iter().flatten().enumerate() {
        let field = |name: &str| format!("spec.backup.schedules[{index}].{name}");
        if !is_label(&schedule.name) || schedule.name.len() > 40 {
            flaws.add(field("name"), SCHEDULE_NAME_ADVICE);
        } else if !names.insert(&schedule.name) {
            flaws.add(field("name"), "is used twice: rename one");
        }
        let cron = flaws.take(field("cron"), Cron::parse(&schedule.cron));
        let zone = zone(&schedule.time_zone, field("timeZone"), flaws);
        let (name, kind, suspend) = (schedule.name.clone(), schedule.kind, schedule.suspend);
        schedules.extend(cron.map(|cron| BackupSchedule { name, cron, zone, kind, suspend }));
    }
    if schedules.len() > MAX_SCHEDULES {
        flaws.add("spec.backup.schedules", format!("must have at most {MAX_SCHEDULES} entries"));
    }
    let verify = &spec.verify;
    BackupSettings {
        repository: repository(&spec.repository, "spec.backup.repository", flaws),
        archive_delay: flaws.take("spec.backup.archiveDelay", archive_delay(&spec.archive_delay)).unwrap_or_default(),
        schedules: spec.schedules.is_some().then_some(schedules),
        retention: flaws.take("spec.backup.retention", retention(&spec.retention)).unwrap_or_default(),
        keep: spec.keep.as_ref().map(|spec| keep(spec, flaws)),
        drills: Drills {
            cron: given(&verify.cron).and_then(|cron| flaws.take("spec.backup.verify.cron", Cron::parse(cron))),
            zone: zone(&verify.time_zone, "spec.backup.verify.timeZone".to_owned(), flaws),
            class_name: name(&verify.class_name, "spec.backup.verify.className", "StorageClass", flaws),
            suspend: verify.suspend,
        },
        account: account(&spec.service_account, "spec.backup.serviceAccount", flaws),
        pod_template: spec.pod_template.as_object().cloned().unwrap_or_default().into(),
    }
}

fn zone(text: &Option<String>, field: String, flaws: &mut Flaws) -> Zone {
    given(text).and_then(|name| flaws.take(field, Zone::named(name))).unwrap_or_default()
}

fn keep(spec: &Keep, flaws: &mut Flaws) -> Keep {
    let counts = [("daily", spec.daily), ("weekly", spec.weekly), ("monthly", spec.monthly), ("yearly", spec.yearly)];
    for (field, _) in counts.into_iter().filter(|(_, count)| !(0..=MAX_PERIODS).contains(&count.unwrap_or(0))) {
        flaws.add(format!("spec.backup.keep.{field}"), format!("must be a number from 0 to {MAX_PERIODS}"));
    }
    if spec.held.len() > MAX_HOLDS {
        flaws.add("spec.backup.keep.held", format!("must have at most {MAX_HOLDS} entries"));
    }
    // Names and ids have no capitals.
    Keep { held: spec.held.iter().map(|hold| hold.trim().to_lowercase()).collect(), ..spec.clone() }
}

fn archive_delay(text: &Option<String>) -> Result<Duration, &'static str> {
    let delay = given(text).map_or(Some(DEFAULT_ARCHIVE_DELAY), parse_period);
    let allowed = DEFAULT_ARCHIVE_DELAY..=Duration::from_mins(10);
    delay.filter(|delay| allowed.contains(delay)).ok_or("must be a duration from 2s to 10m, such as 30s")
}

fn retention(value: &Value) -> Result<Duration, &'static str> {
    if value.is_null() || value == "" {
        return Ok(DEFAULT_RETENTION);
    }
    // Other operators read 6m as six months. Read as minutes, it would delete nearly every backup.
    let is_bare_m = |text: &&str| text.strip_suffix(['m', 'M']).is_some_and(|rest| rest.trim().parse::<f64>().is_ok());
    let period = value.as_str().map(str::trim).filter(|text| !is_bare_m(text)).and_then(parse_period);
    period.filter(|period| (Duration::from_secs(1)..=LONGEST_PERIOD).contains(period)).ok_or(RETENTION_ADVICE)
}

pub(crate) fn account(spec: &ServiceAccount, field: &str, flaws: &mut Flaws) -> ServiceAccount {
    check_annotations(&spec.annotations, field, flaws);
    let name = name(&spec.name, &format!("{field}.name"), "ServiceAccount", flaws);
    ServiceAccount { name, annotations: spec.annotations.clone() }
}

/// No message quotes a URL, in case someone has put a password in it.
pub(crate) fn repository(spec: &Repository, path: &str, flaws: &mut Flaws) -> RepositoryConfig {
    let field = |name: &str| format!("{path}.{name}");
    let claim = name(&spec.volume_claim, &field("volumeClaim"), "PersistentVolumeClaim", flaws);
    let location = match (address(&spec.url), claim) {
        (Some(url), None) => {
            if !is_bucket(url) {
                flaws.add(field("url"), URL_ADVICE);
            }
            Location::Url(url.to_owned())
        }
        (None, Some(claim)) => Location::VolumeClaim(claim),
        (Some(_), Some(_)) | (None, None) => {
            flaws.add(path, LOCATION_ADVICE);
            Location::Url(String::new())
        }
    };
    let config = RepositoryConfig {
        endpoint: address(&spec.endpoint).map(str::to_owned),
        region: given(&spec.region).map(str::to_owned),
        path_style: spec.path_style,
        checksum: spec.checksum.unwrap_or_default(),
        credentials_secret: name(&spec.credentials_secret, &field("credentialsSecret"), "Secret", flaws),
        ca_secret: name(&spec.ca_secret, &field("caSecret"), "Secret", flaws),
        encryption_secret: name(&spec.encryption_secret, &field("encryptionSecret"), "Secret", flaws),
        kms_key: given(&spec.kms_key).map(str::to_owned),
        location,
    };
    if config.kms_key.as_ref().is_some_and(|key| !key.chars().all(|c| c.is_ascii_graphic())) {
        flaws.add(field("kmsKey"), "must be a key's id, alias or ARN, such as alias/backups");
    }
    if config.endpoint.as_ref().is_some_and(|endpoint| !is_endpoint(endpoint)) {
        flaws.add(field("endpoint"), ENDPOINT_ADVICE);
    }
    if config
        .region
        .as_ref()
        .is_some_and(|region| !region.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)))
    {
        flaws.add(field("region"), "must be a name such as eu-central-1");
    }
    let is_remote = matches!(config.location, Location::Url(_));
    let is_s3 = config.is_s3();
    let idle = [
        ("endpoint", config.endpoint.is_some() && !is_remote),
        ("credentialsSecret", config.credentials_secret.is_some() && !is_remote),
        ("caSecret", config.ca_secret.is_some() && !is_remote),
        ("region", config.region.is_some() && !is_s3),
        ("kmsKey", config.kms_key.is_some() && !is_s3),
        ("pathStyle", config.path_style == Some(true) && !is_s3),
        ("checksum", config.checksum != Default::default() && !is_s3),
    ];
    for (name, _) in idle.into_iter().filter(|(_, idle)| *idle) {
        flaws.add(field(name), "has no effect on this kind of repository: remove it");
    }
    config
}

fn address(text: &Option<String>) -> Option<&str> {
    given(text).map(|text| text.trim_end_matches('/'))
}

fn is_bucket(url: &str) -> bool {
    let Some((scheme @ ("s3" | "gs" | "az"), path)) = url.split_once("://") else { return false };
    let is_part = |part: &str| !["", ".", ".."].contains(&part);
    let is_name = |name: &str| is_part(name) && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
    let authority = path.split('/').next().unwrap_or_default();
    // On Azure it may be CONTAINER@ACCOUNT.
    authority.splitn(if scheme == "az" { 2 } else { 1 }, '@').all(is_name)
        && path.split('/').all(is_part)
        && !path.contains(|c: char| c.is_control() || "?#\\".contains(c))
}

fn is_endpoint(url: &str) -> bool {
    let Some(("http" | "https", rest)) = url.split_once("://") else { return false };
    !rest.starts_with(['/', ':']) && rest.chars().all(|c| c.is_ascii_alphanumeric() || "-_.:/[]".contains(c))
}

pub(crate) fn source(spec: &Bootstrap, backup: Option<&Backup>, flaws: &mut Flaws) -> Source {
    match (&spec.initdb, &spec.restore, &spec.clone, &spec.import) {
        (None, None, None, None) => Source::InitdbIfNew,
        (Some(_), None, None, None) => Source::Initdb,
        (None, Some(restore), None, None) => {
            let field = |name: &str| format!("spec.bootstrap.restore.{name}");
            let from = inherit(restore.repository.as_ref(), backup.map(|backup| &backup.repository));
            let own = backup.map(|backup| repository(&backup.repository, "", &mut Flaws::default()));
            let repository = repository(&from, &field("repository"), flaws);
            let as_of = restore.as_of.as_ref().and_then(|text| flaws.take(field("asOf"), parse_instant(text)));
            if as_of.is_some() && !repository.is_s3() {
                flaws.add(field("asOf"), "works only with a versioned S3 bucket: remove it");
            } else if as_of.is_some() && own.is_some_and(|own| own.is_same_place(&repository)) {
                let advice = "must not be the repository that is read with asOf: give the cluster a new one, and name \
                              the old one in spec.bootstrap.restore.repository";
                flaws.add("spec.backup.repository", advice);
            } else if as_of.is_some() && restore.if_empty == IfEmpty::Initialize {
                flaws.add(
                    field("ifEmpty"),
                    "must be Fail with asOf, or a time that is too early would start with no data",
                );
            }
            Source::Restore(Box::new(RestoreConfig {
                repository,
                as_of,
                goal: Goal {
                    incarnation: id(&restore.incarnation, &field("incarnation"), flaws),
                    backup: id(&restore.from_backup, &field("fromBackup"), flaws),
                    ..restore.target.as_ref().map(|target| goal(target, &field("target"), flaws)).unwrap_or_default()
                },
                initialize_if_empty: restore.if_empty == IfEmpty::Initialize,
                succeeds: None,
            }))
        }
        (None, None, Some(clone), None) => {
            if !is_cluster_name(&clone.cluster) {
                flaws.add("spec.bootstrap.clone.cluster", CLUSTER_NAME_ADVICE);
            }
            Source::Clone(clone.cluster.clone())
        }
        (None, None, None, Some(import)) => {
            let secret = Some(import.connection_secret.clone());
            let connection_secret = name(&secret, "spec.bootstrap.import.connectionSecret", "Secret", flaws);
            if connection_secret.is_none() {
                flaws.add("spec.bootstrap.import.connectionSecret", "must name a Secret that has the key uri");
            }
            let databases = import.databases.iter().cloned().collect();
            Source::Import(ImportConfig { connection_secret: connection_secret.unwrap_or_default(), databases })
        }
        _ => {
            flaws.add("spec.bootstrap", BOOTSTRAP_ADVICE);
            Source::InitdbIfNew
        }
    }
}

fn inherit(own: Option<&Repository>, cluster: Option<&Repository>) -> Repository {
    let (Some(own), Some(cluster)) = (own, cluster) else { return own.or(cluster).cloned().unwrap_or_default() };
    if (address(&own.url), given(&own.volume_claim)) != (address(&cluster.url), given(&cluster.volume_claim)) {
        return own.clone();
    }
    let either =
        |field: fn(&Repository) -> &Option<String>| given(field(own)).or(given(field(cluster))).map(str::to_owned);
    Repository {
        endpoint: either(|spec| &spec.endpoint),
        region: either(|spec| &spec.region),
        path_style: own.path_style.or(cluster.path_style),
        checksum: own.checksum.or(cluster.checksum),
        credentials_secret: either(|spec| &spec.credentials_secret),
        ca_secret: either(|spec| &spec.ca_secret),
        encryption_secret: either(|spec| &spec.encryption_secret),
        ..own.clone()
    }
}
