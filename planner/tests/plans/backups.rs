use howdah_contract::job::{Origin, Task};
use howdah_crds::backup::BackupType;
use howdah_crds::status::ConditionType::{Archiving, BackedUp, Healthy, Stalled};
use howdah_planner::model::kind::Kind::*;
use howdah_planner::status::requeue::interval;
use howdah_planner::template::merge::check_shape;
use serde_json::{Value, json};

use crate::stage::{job_config, repository};
use crate::world::{NOTHING, World};

fn ask(world: &mut World, name: &str) {
    world.add(PostgresBackup, name, json!({"spec": {"cluster": "shop", "type": "Incremental"}}));
    world.wait(1);
}

fn finish(world: &mut World, name: &str, phase: &str) {
    let status = json!({"phase": phase, "message": "the bucket is full", "finished": world.snapshot.now});
    world.edit(PostgresBackup, name, json!({"status": status}));
}

#[test]
fn one_repository_block_brings_schedules_and_then_the_status_rests() {
    let mut world = World::backed_up();
    assert_eq!(world.names(CronJob), ["shop-backup-daily", "shop-backup-weekly", "shop-verify"]);
    assert_eq!(world.config().archive.unwrap().cluster, "sales/shop");
    assert_eq!(
        [world.readable_secrets("shop"), world.readable_secrets("shop.backup")],
        [json!([["bucket", "shop-passwords"]]), json!([["bucket"]])]
    );
    world.expect(Archiving, "True Archiving", "");
    world.expect(BackedUp, "True Restorable", "from 2029-12-31T23:00:01Z until now");
    let status = world.snapshot.status.clone();
    let mut shown = json!({"backup": status.backup, "cronJob": world.get(CronJob, "shop-verify")["spec"]});
    shown.sort_all_objects();
    insta::assert_snapshot!(serde_yaml_ng::to_string(&shown).unwrap());

    // The status survives the API's rounding, and a primary that is silent.
    assert_eq!(serde_json::from_value(json!(status)).ok().as_ref(), Some(&status));
    world.wait(15);
    assert_eq!((world.pass(), &world.snapshot.status), (vec![], &status));
    assert_eq!(interval(&world.snapshot, &status).as_secs(), 15);
    world.silence(1);
    assert_eq!((world.pass(), &world.snapshot.status.backup), (vec![], &status.backup));
    world.expect(BackedUp, "True Restorable", "");
}

#[test]
fn schedules_follow_the_spec_and_the_version_with_no_restart() {
    let mut world = World::backed_up();
    world.snapshot.status.postgres_version = Some(16);
    assert_eq!(world.settle(), ["reset CronJob shop-backup-daily", "delete CronJob shop-backup-weekly"]);
    let long = |last: &str| json!({"name": format!("{}{last}", "x".repeat(39)), "cron": "0 2 * * 7", "timeZone": "asia/tokyo"});
    world.snapshot.status.backup = None;
    world.edit_spec(json!({"backup": {"schedules": [long("a"), long("b")], "verify": {"suspend": true}}}));
    world.settle();
    let status = world.snapshot.status.backup.clone().unwrap();
    assert_eq!(status.next_drill, None);
    assert_eq!(status.schedules[0].next_run.as_ref().unwrap().0.to_string(), "2030-01-05T17:00:00Z");
    let spec = &world.get(CronJob, &status.schedules[1].cron_job)["spec"];
    assert_eq!(
        [&spec["schedule"], &spec["timeZone"], &spec["concurrencyPolicy"]],
        ["0 2 * * 0", "Asia/Tokyo", "Forbid"]
    );
    assert_eq!(world.names(CronJob).len(), 3);
    let key = |schedule| howdah_planner::model::naming::cron_job_key(&"c".repeat(40), schedule).name;
    assert!(key("nightly-a").len() == 52 && key("nightly-a") != key("nightly-b"));

    world.edit_spec(json!({"backup": null}));
    assert!(world.settle().iter().all(|write| !write.contains("StatefulSet") && !write.contains("Pod")));
    assert_eq!((world.names(CronJob), world.names(Role)), (vec![], vec!["shop".to_owned()]));
    assert_eq!(world.readable_secrets("shop"), json!([["shop-passwords"]]));
    world.expect(BackedUp, "False NotConfigured", "");
    world.edit_spec(json!({"backup": {"repository": {"volumeClaim": "nfs"}}}));
    assert!(world.settle().contains(&"delete Pod shop-3-0".to_owned()));
    assert!(world.get(StatefulSet, "shop-3").to_string().contains(r#""claimName":"nfs""#));
}

#[test]
fn trouble_with_backups_holds_up_nothing_else() {
    let mut world = World::backed_up();
    world.add(CronJob, "shop-verify", json!({}));
    world.remove(Service, "shop-ro");
    let archive = world.answer(1).archive.as_mut().unwrap();
    (archive.failure, archive.archived_until_micros) = ("the bucket is gone".into(), Some(1_893_455_940_900_000));
    assert_eq!(world.settle(), ["create Service shop-ro"]);
    world.expect(BackedUp, "False CannotRun", "CronJob shop-verify");
    world.expect(Archiving, "False Failing", "the bucket is gone");
    world.expect(Healthy, "True AllInstancesReady", "");
    world.expect(Stalled, "False NotStalled", "");
    assert_eq!(json!(world.snapshot.status.backup)["restorableUntil"], "2029-12-31T23:59:00Z");

    world.answer(1).archive.as_mut().unwrap().backups = None;
    world.remove(CronJob, "shop-verify");
    world.settle();
    world.expect(BackedUp, "False NoBackup", "see the condition Archiving");

    world.snapshot.sees_backups = false;
    world.remove(CronJob, "shop-backup-daily");
    world.remove(Service, "shop-ro");
    assert_eq!(world.settle(), ["create Service shop-ro"]);
}

#[test]
fn requests_run_one_at_a_time_and_say_what_they_wait_for() {
    let mut world = World::healthy(3);
    let long = format!("b.{}", "x".repeat(200));
    ask(&mut world, &long);
    ask(&mut world, "a");
    world.settle();
    world.expect_phase(PostgresBackup, "a", "Pending", "set its spec.backup.repository");
    world.edit_spec(json!({"backup": {"repository": repository(), "retention": "1d"}}));
    let primary = world.silence(1);
    world.settle();
    world.expect_phase(PostgresBackup, "a", "Pending", "to take writes");
    world.snapshot.answers.insert("shop-1".into(), primary);
    world.settle();
    world.expect_phase(PostgresBackup, "a", "Pending", "Waiting for the backup b.");
    let job = world.job_of(PostgresBackup, &long).unwrap();
    assert!(job.len() <= 63 && world.names(Job).len() == 1);
    let task = Task::Backup {
        origin: Origin::Request(long.clone()),
        kind: BackupType::Incremental,
        retention_seconds: 86_400,
    };
    assert_eq!(job_config(world.get(Job, &job)).task, task);

    let unscheduled = json!({"type": "PodScheduled", "status": "False", "message": "Insufficient cpu."});
    world.give_pod(&job, json!({"phase": "Pending", "conditions": [unscheduled]}));
    world.wait(120);
    world.settle();
    world.expect_phase(PostgresBackup, &long, "Pending", "cannot be scheduled: Insufficient cpu.");
    world.expect(BackedUp, "False CannotRun", "Insufficient cpu.");
    finish(&mut world, &long, "Succeeded");
    world.settle();
    assert!(world.job_of(PostgresBackup, "a").is_some());
}

#[test]
fn a_job_that_leaves_no_verdict_fails_its_backup() {
    let ended = |phase: &str, reason: &str| {
        let ending = json!({"exitCode": 137, "reason": reason, "finishedAt": "2030-01-01T00:00:00Z"});
        json!({"phase": phase, "containerStatuses": [{"name": "job", "state": {"terminated": ending}}]})
    };
    type Fault = fn(&mut World, &str);
    let cases: [(Value, Fault, &str); 4] = [
        (ended("Failed", "OOMKilled"), |world, job| world.end_job(job, "Failed"), "ran out of memory"),
        (ended("Running", "Error"), |_, _| {}, "a sidecar kept its pod running"),
        (json!({"phase": "Running"}), |world, job| world.remove(Job, job), "was deleted"),
        (
            json!({"phase": "Running"}),
            |world, job| {
                world.edit(Pod, &format!("{job}-pod"), json!({"metadata": {"deletionTimestamp": world.snapshot.now}}))
            },
            "lost its pod's node",
        ),
    ];
    for (pod, fault, words) in cases {
        let mut world = World::backed_up();
        ask(&mut world, "a");
        world.settle();
        let job = world.job_of(PostgresBackup, "a").unwrap();
        world.edit(PostgresBackup, "a", json!({"status": {"phase": "Running", "lastError": "no bucket"}}));
        world.give_pod(&job, pod);
        fault(&mut world, &job);
        world.wait(120);
        world.settle();
        world.expect_phase(PostgresBackup, "a", "Failed", words);
        world.expect_phase(PostgresBackup, "a", "Failed", "Its last error: no bucket.");
        world.expect(BackedUp, "False BackupFailed", words);
        assert_eq!(world.names(Job).len(), usize::from(words.contains("memory")));
    }
}

#[test]
fn a_schedule_that_fails_unheard_or_stops_running_shows() {
    let mut world = World::backed_up();
    world.run_cron_job("shop-backup-daily", "shop-backup-daily-1");
    assert_eq!(world.settle(), NOTHING);
    world.end_job("shop-backup-daily-1", "Failed");
    world.settle();
    world.expect(BackedUp, "False BackupFailed", "shop-backup-daily-1");
    world.wait(60);
    world.report_backup(world.snapshot.now.as_microsecond());
    assert_eq!(world.settle(), NOTHING);
    world.expect(BackedUp, "True Restorable", "");
    world.wait(4 * 86_400);
    world.settle();
    world.expect(BackedUp, "False Overdue", "daily");
}

#[test]
fn a_wanted_backup_is_asked_for_again_with_backoff() {
    let mut world = World::backed_up();
    world.report_want("first");
    for (attempt, wait) in (1..=5).zip([15, 30, 60, 120, 240]) {
        let name = format!("shop-first-{attempt}");
        assert_eq!(world.settle()[0], format!("create PostgresBackup {name}"));
        assert!(world.job_of(PostgresBackup, &name).is_some());
        world.end_job(&world.job_of(PostgresBackup, &name).unwrap(), "Failed");
        finish(&mut world, &name, "Failed");
        world.wait(wait - 1);
        assert!(world.settle().iter().all(|write| write.starts_with("delete PostgresBackup")));
        world.expect(BackedUp, "False NoBackup", "there is no backup yet. The backup shop-first");
        world.wait(1);
    }
    assert_eq!(world.names(PostgresBackup), ["shop-first-3", "shop-first-4", "shop-first-5"]);
    world.report_want("gap");
    world.answer(1).archive.as_mut().unwrap().failure = "down".into();
    assert_eq!(world.settle(), NOTHING);
    world.report_want("gap");
    assert_eq!(world.settle()[0], "create PostgresBackup shop-gap-1");
}

#[test]
fn a_drill_that_failed_or_was_killed_shows_until_one_passes() {
    let mut world = World::backed_up();
    let record = |world: &mut World, job: &str, outcome: Value| {
        let drill = json!({"format": 1, "job": job, "started": world.snapshot.now, "outcome": outcome}).to_string();
        world.edit(ConfigMap, "shop-drills", json!({"data": {"last": drill}}));
        world.settle();
        world.wait(5);
    };
    world.run_cron_job("shop-verify", "one");
    record(&mut world, "one", json!("running"));
    world.expect(BackedUp, "True Restorable", "");
    world.remove(Job, "one");
    world.settle();
    world.expect(BackedUp, "False DrillFailed", "The Job one was deleted");
    world.run_cron_job("shop-verify", "two");
    record(&mut world, "two", json!("running"));
    world.expect(BackedUp, "False DrillFailed", "one");
    record(
        &mut world,
        "two",
        json!({"passed": {"backup": "b", "finished": "2030-01-01T00:00:10.5Z", "restoreMillis": 125_000}}),
    );
    world.expect(BackedUp, "True Restorable", "");
    assert_eq!(json!(world.snapshot.status.backup)["lastDrill"]["restoreTime"], "2m 5s");
    world.run_cron_job("shop-verify", "three");
    world.end_job("three", "Failed");
    world.settle();
    world.expect(BackedUp, "False DrillFailed", "three");
}

#[test]
fn a_job_runs_where_the_instances_do_and_matches_no_service() {
    let mut world = World::new(json!({
        "instances": 1,
        "resources": {"limits": {"memory": "128Mi"}},
        "podTemplate": {
            "metadata": {"annotations": {"mesh": "off"}},
            "spec": {"securityContext": {"runAsUser": 70}, "imagePullSecrets": [{"name": "pull"}], "containers": [{"name": "x", "image": "x"}]},
        },
        "backup": {"repository": {"volumeClaim": "nfs"}, "podTemplate": {"spec": {"nodeSelector": {"a": "b"}}}},
    }));
    (world.snapshot.status.system_id, world.snapshot.status.postgres_version) = (Some("7001".into()), Some(18));
    world.settle();
    let template = &world.get(CronJob, "shop-verify")["spec"]["jobTemplate"]["spec"]["template"];
    let mut flaws = Default::default();
    check_shape(template, "template", &mut flaws);
    assert_eq!(flaws.or(()), Ok(()));
    let spec = &template["spec"];
    let seen = json!([
        template["metadata"]["annotations"]["mesh"],
        spec["securityContext"]["fsGroup"],
        spec["imagePullSecrets"],
        spec["nodeSelector"]
    ]);
    assert_eq!(seen, json!(["off", 70, [{"name": "pull"}], {"a": "b"}]));
    assert_eq!(spec["containers"].as_array().unwrap().len(), 1);
    assert_eq!(spec["containers"][0]["resources"]["limits"], json!({"memory": "256Mi"}));
    let instance = &world.get(StatefulSet, "shop-1")["spec"]["template"]["spec"];
    for container in [&spec["containers"][0], &instance["initContainers"][1]] {
        assert!(container["volumeMounts"].to_string().contains("/var/lib/howdah-repositories/nfs"));
    }
    for service in world.names(Service) {
        let selector = world.get(Service, &service)["spec"]["selector"].as_object().unwrap();
        assert!(selector.iter().any(|(label, value)| template["metadata"]["labels"][label] != *value));
    }
    let template = json!({"spec": {"restartPolicy": "Always"}});
    let mut world = World::new(json!({"backup": {"repository": repository(), "podTemplate": template}}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "True InvalidSpec", "spec.backup.podTemplate.spec.restartPolicy");
}

#[test]
fn a_failed_drill_gets_one_full_backup_and_then_another_drill() {
    let mut world = World::backed_up();
    world.edit_spec(json!({"postgres": {"parameters": {"shared_preload_libraries": "pg_cron", "cron.timezone": "UTC", "jit": "off"}}}));
    let record = |world: &mut World, entry: &str, job: &str, outcome: Value| {
        let drill = json!({"format": 1, "job": job, "started": world.snapshot.now, "outcome": outcome}).to_string();
        world.edit(ConfigMap, "shop-drills", json!({"data": {entry: drill}}));
        world.wait(60);
    };
    let fail = |world: &mut World, job: &str| {
        let outcome = json!({"failed": {"finished": world.snapshot.now, "message": "a part is damaged"}});
        record(world, "last", job, outcome);
        world.settle();
    };
    fail(&mut world, "one");
    let [backup] = &world.names(PostgresBackup)[..] else { panic!("{:?}", world.names(PostgresBackup)) };
    assert_eq!(world.get(PostgresBackup, backup)["spec"]["type"], "Full");
    let status =
        json!({"phase": "Succeeded", "type": "Full", "started": world.snapshot.now, "finished": world.snapshot.now});
    world.edit(PostgresBackup, backup, json!({"status": status}));
    world.end_job(&world.job_of(PostgresBackup, backup).unwrap(), "Complete");
    world.wait(60);
    world.settle();
    let again = world.names(Job).into_iter().find(|job| job.starts_with("shop-verify-")).unwrap();
    let config = job_config(world.get(Job, &again));
    assert_eq!(config.task, Task::Verify);
    assert_eq!(json!(config.libraries), json!({"shared_preload_libraries": "pg_cron", "cron.timezone": "UTC"}));

    // That one fails too, so the backups are not to blame. Only next week's drill has it tried again.
    world.end_job(&again, "Failed");
    fail(&mut world, &again);
    world.wait(3 * 86_400);
    world.settle();
    world.expect(BackedUp, "False DrillFailed", &again);
    assert_eq!((world.names(PostgresBackup).len(), world.names(Job).len()), (1, 2));
    fail(&mut world, "two");
    assert_eq!(world.names(PostgresBackup).len(), 2);
}

#[test]
fn the_window_is_the_true_one_while_the_repository_is_too_slow() {
    let mut world = World::backed_up();
    let ago = |world: &World, minutes: i64| world.snapshot.now.as_microsecond() - minutes * 60_000_000;
    let (from_micros, until_micros, stopped) = (ago(&world, 60), ago(&world, 30), ago(&world, 90));
    let archive = world.answer(1).archive.as_mut().unwrap();
    (archive.failure, archive.archived_until_micros) = ("the repository is too slow".into(), Some(stopped));
    world.settle();
    world.expect(BackedUp, "True Restorable", "from 2029-12-31T23:00:01Z until 2029-12-31T23:00:01Z");

    let backups = world.answer(1).archive.as_mut().unwrap().backups.as_mut().unwrap();
    (backups.restorable_from_micros, backups.severed) =
        (None, Some(howdah_contract::report::Window { from_micros, until_micros }));
    let window = "Only the instants from 2029-12-31T23:00:00Z until 2029-12-31T23:30:00Z";
    world.settle();
    world.expect(BackedUp, "False NoBackup", window);
    world.silence(1);
    world.settle();
    world.expect(BackedUp, "False NoBackup", window);
}

#[test]
fn what_keeps_retention_from_freeing_space_shows_on_the_cluster() {
    let mut world = World::backed_up();
    ask(&mut world, "a");
    let why = "the credentials may not delete";
    world.edit(PostgresBackup, "a", json!({"status": {"phase": "Succeeded", "retentionError": why}}));
    world.settle();
    world.expect(BackedUp, "True Restorable", "restored. Retention frees no space: the credentials may not delete.");
}

#[test]
fn only_a_volume_that_was_made_for_a_drill_is_deleted_in_spite_of_its_class() {
    let world = World::backed_up();
    let volumes =
        world.get(CronJob, "shop-verify")["spec"]["jobTemplate"]["spec"]["template"]["spec"]["volumes"].clone();
    let scratch = volumes.as_array().unwrap().iter().find(|volume| volume["ephemeral"].is_object()).unwrap();
    let drills = format!("shop-verify-1-abcde-{}", scratch["name"].as_str().unwrap());
    for (name, claim, policy, expected) in [
        ("pvc-4711", drills.as_str(), "Retain", true),
        ("pvc-4711", drills.as_str(), "Delete", false),
        ("made-by-hand", drills.as_str(), "Retain", false),
        ("pvc-4711", "shop-1", "Retain", false),
        ("pvc-4711", &format!("{drills}-1"), "Retain", false),
    ] {
        let spec = json!({"claimRef": {"name": claim, "uid": "4711"}, "persistentVolumeReclaimPolicy": policy});
        let volume = serde_json::from_value(json!({"metadata": {"name": name}, "spec": spec})).unwrap();
        assert_eq!(howdah_planner::decide::reclaim::is_retained_drill_volume(&volume), expected, "{name} {claim}");
    }
}
