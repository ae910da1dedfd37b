//! Lets a test play the people, Jobs and agents that backups and restores involve.

use howdah_contract::config::AgentConfig;
use howdah_contract::job::{JobConfig, env};
use howdah_contract::report::{Archive, Backups, FinalFlush, Want};
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::kind::Kind::{self};
use jiff::SignedDuration;
use serde_json::{Value, json};

use crate::world::{World, merge_patch};

pub fn repository() -> Value {
    json!({"url": "s3://backups/shop", "credentialsSecret": "bucket"})
}

pub fn job_config(job: &Value) -> JobConfig {
    let variables = job["spec"]["template"]["spec"]["containers"][0]["env"].as_array().unwrap();
    let config = variables.iter().find(|it| it["name"] == env::CONFIG).unwrap()["value"].as_str().unwrap();
    assert!(!config.contains('$'));
    serde_json::from_str(config).unwrap()
}

impl World {
    /// Healthy, and its last backup ended an hour ago.
    pub fn backed_up() -> Self {
        Self::healthy(3).with_backups()
    }

    pub fn with_backups(self) -> Self {
        let mut world = self;
        world.edit_spec(json!({"backup": {"repository": repository()}}));
        world.answer(1).postgres_version = Some("18.1".into());
        world.report_backup(world.snapshot.now.as_microsecond() - 3_600_000_000 + 250);
        world.settle();
        world
    }

    pub fn report_backup(&mut self, micros: i64) {
        let (restorable_from_micros, newest_micros) = (Some(micros), Some(micros));
        self.report(Backups {
            restorable_from_micros,
            newest_micros,
            count: 1,
            stored_bytes: 3 << 29,
            ..Backups::default()
        });
    }

    pub fn report_want(&mut self, token: &str) {
        let want = Some(Want { token: token.into(), reason: "there is no backup yet".into() });
        self.report(Backups { want, ..Backups::default() });
    }

    fn report(&mut self, backups: Backups) {
        self.answer(1).archive = Some(Archive { backups: Some(backups), ..Archive::default() });
    }

    /// Plays the agents' part in a final flush, of a cluster that has a backup.
    pub fn flush_finally(&mut self) {
        let (asked, done) = (self.snapshot.config().and_then(|config| config.final_flush), !self.bucket_is_down);
        let restorable = Backups { restorable_from_micros: Some(0), count: 1, ..Backups::default() };
        for (instance, answer) in &mut self.snapshot.answers {
            answer.final_flush = asked.clone().map(|id| FinalFlush { id, done });
            if answer.phase == Phase::Serving {
                answer.archive.get_or_insert(Archive { backups: Some(restorable.clone()), ..Archive::default() });
                let pod = self.snapshot.objects.get_mut(&Pod.named(format!("{instance}-0"))).unwrap();
                pod["status"]["podIP"] = "192.0.2.1".into();
            }
        }
    }

    pub fn wait(&mut self, seconds: i64) {
        self.snapshot.now += SignedDuration::from_secs(seconds);
    }

    /// Creates an object as someone else would. Each has its own UID.
    pub fn add(&mut self, kind: Kind, name: &str, mut object: Value) {
        let metadata = json!({
            "name": name, "uid": format!("{:x}", rand::random::<u64>()), "resourceVersion": "1",
            "creationTimestamp": self.snapshot.now,
        });
        merge_patch(&mut object, &json!({"metadata": metadata}));
        self.snapshot.objects.insert(kind.named(name), object);
    }

    pub fn names(&self, kind: Kind) -> Vec<String> {
        self.snapshot.objects.keys().filter(|key| key.kind == kind).map(|key| key.name.clone()).collect()
    }

    /// The Job that a PostgresBackup or PostgresRestore owns.
    pub fn job_of(&self, kind: Kind, name: &str) -> Option<String> {
        let uid = &self.get(kind, name)["metadata"]["uid"];
        self.names(Job).into_iter().find(|job| self.get(Job, job)["metadata"]["ownerReferences"][0]["uid"] == *uid)
    }

    pub fn run_cron_job(&mut self, cron_job: &str, job: &str) {
        self.add(Job, job, self.get(CronJob, cron_job)["spec"]["jobTemplate"].clone());
    }

    pub fn give_pod(&mut self, job: &str, status: Value) {
        let mut pod = self.get(Job, job)["spec"]["template"].clone();
        merge_patch(
            &mut pod,
            &json!({"metadata": {"labels": {"batch.kubernetes.io/job-name": job}}, "status": status}),
        );
        self.add(Pod, &format!("{job}-pod"), pod);
    }

    pub fn pulls(&self) -> Vec<String> {
        self.names(Job).into_iter().filter(|job| job.contains("-pull-")).collect()
    }

    pub fn finish_pulls(&mut self) {
        self.pulls().iter().for_each(|job| self.end_job(job, "Complete"));
    }

    /// `how` is Complete or Failed.
    pub fn end_job(&mut self, job: &str, how: &str) {
        self.edit(Job, job, json!({"status": {"conditions": [{"type": how, "status": "True"}]}}));
    }

    #[track_caller]
    pub fn expect_phase(&self, kind: Kind, name: &str, phase: &str, words: &str) {
        let status = &self.get(kind, name)["status"];
        assert_eq!(status["phase"].as_str().unwrap_or("Pending"), phase, "{status}");
        assert!(status["message"].as_str().unwrap_or_default().contains(words), "{status}");
    }

    pub fn config(&self) -> AgentConfig {
        serde_json::from_str(self.get(ConfigMap, "shop-config")["data"]["config"].as_str().unwrap()).unwrap()
    }

    /// The names in each of the Role's rules for Secrets.
    pub fn readable_secrets(&self, role: &str) -> Value {
        let rules = self.get(Role, role)["rules"].as_array().unwrap().iter();
        rules.filter(|rule| rule["resources"][0] == "secrets").map(|rule| rule["resourceNames"].clone()).collect()
    }
}
