//! Argo CD's health checks, run by Lua on the statuses that the operator writes.

use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::{PersistentVolumeClaim, Pod, PostgresBackup, PostgresRestore, Secret};
use serde_json::{Value, json};

use crate::live::Live;
use crate::tools::{Workdir, shipped};
use crate::world::World;

fn lua(value: &Value) -> String {
    let table = |entries: Vec<String>| format!("{{{}}}", entries.join(","));
    match value {
        Value::Null => "nil".to_owned(),
        Value::Array(entries) => table(entries.iter().map(lua).collect()),
        Value::Object(fields) => table(fields.iter().map(|(name, it)| format!("[{name:?}]={}", lua(it))).collect()),
        Value::Bool(_) | Value::Number(_) | Value::String(_) => value.to_string(),
    }
}

/// The status and the message. As in Argo CD, the script has few libraries, and none for strings.
fn judge(kind: &str, object: &Value) -> String {
    let (workdir, settings) = (Workdir::new(), shipped("deploy/argocd/argocd-cm.yaml").remove(0));
    workdir.write(
        "check.lua",
        settings["data"][format!("resource.customizations.health.howdah.dev_{kind}")].as_str().unwrap(),
    );
    let program = format!(
        "getmetatable('').__index = nil
         local health = setfenv(assert(loadfile('check.lua')), {{obj = {}, ipairs = ipairs}})()
         io.write(health.status .. ': ' .. health.message)",
        lua(object)
    );
    workdir.tool("lua", &["-e", &program]).unwrap()
}

fn health(world: &World) -> String {
    judge(
        "PostgresCluster",
        &json!({"metadata": {"generation": world.snapshot.generation}, "status": world.snapshot.status}),
    )
}

#[track_caller]
fn expect(health: &str, status: &str, words: &str) {
    assert!(health.starts_with(status) && health.contains(words), "{health}");
}

#[test]
#[ignore = "needs Lua: run ./dev test unit"]
fn a_cluster_progresses_until_it_is_healthy_and_again_from_the_instant_of_an_edit() {
    expect(&judge("PostgresCluster", &json!({"metadata": {"generation": 1}})), "Progressing", "operator");
    let mut world = World::started(3);
    world.settle();
    expect(&health(&world), "Progressing", "shop-1");
    let mut world = World::healthy(3);
    expect(&health(&world), "Healthy", "Every instance is up");
    world.edit_spec(json!({"postgres": {"parameters": {"fsync": false}}}));
    expect(&health(&world), "Progressing", "operator");
    world.settle();
    expect(&health(&world), "Degraded", "fsync");
}

#[test]
#[ignore = "needs Lua: run ./dev test unit"]
fn no_good_edit_is_ever_degraded_or_healthy_too_early() {
    let mut live = Live::new(3);
    let edits = [
        (json!({"image": "postgres:18.7"}), "Healthy"),
        (json!({"instances": 4}), "Healthy"),
        (json!({"hibernate": true}), "Suspended"),
        (json!({"hibernate": null}), "Healthy"),
    ];
    for (edit, end) in edits {
        live.world.edit_spec(edit.clone());
        let (mut seen, mut last) = (Vec::new(), None);
        for _ in 0..80 {
            live.round();
            if last.replace(live.world.snapshot.status.clone()).as_ref() != Some(&live.world.snapshot.status) {
                seen.push(health(&live.world).split(':').next().unwrap().to_owned());
            }
        }
        seen.dedup();
        assert_eq!(seen, ["Progressing", end], "{edit}");
    }
}

#[test]
#[ignore = "needs Lua: run ./dev test unit"]
fn an_edit_that_waits_for_the_window_holds_up_no_sync() {
    let mut live = Live::new(3);
    live.edit(json!({"maintenanceWindow": {"cron": "0 3 * * *", "duration": "1h"}, "image": "postgres:18.7"}));
    expect(&health(&live.world), "Healthy", "opens at");
}

#[test]
#[ignore = "needs Lua: run ./dev test unit"]
fn a_failover_progresses_and_an_outage_is_degraded() {
    let mut world = World::healthy(3);
    world.silence(1);
    (2..=3).for_each(|ordinal| world.answer(ordinal).phase = Phase::Detached);
    world.pass();
    expect(&health(&world), "Progressing", "shop-1");
    world.silence(3);
    world.pass();
    expect(&health(&world), "Degraded", "No primary can be elected");

    let mut world = World::healthy(1);
    world.silence(1);
    world.edit(Pod, "shop-1-0", json!({"status": {"conditions": [{"type": "Ready", "status": "False"}]}}));
    world.pass();
    expect(&health(&world), "Degraded", "shop-1");
}

#[test]
#[ignore = "needs Lua: run ./dev test unit"]
fn backups_and_restores_follow_their_phase() {
    let mut world = World::backed_up();
    let requests = [
        (PostgresBackup, "PostgresBackup", json!({"cluster": "shop"})),
        (PostgresRestore, "PostgresRestore", json!({"cluster": "shop", "into": "copy"})),
    ];
    for (kind, name, spec) in requests {
        world.add(kind, "one", json!({"spec": spec}));
        expect(&judge(name, world.get(kind, "one")), "Progressing", "operator");
        world.settle();
        expect(&judge(name, world.get(kind, "one")), "Progressing", "");
        world.end_job(&world.job_of(kind, "one").unwrap(), "Failed");
        world.settle();
        let failed = world.get(kind, "one");
        expect(&judge(name, failed), "Degraded", failed["status"]["message"].as_str().unwrap());
        expect(&judge(name, &json!({"status": {"phase": "Succeeded"}})), "Healthy", "Succeeded");
    }
}

#[test]
fn an_application_with_the_clusters_name_can_prune_nothing_of_it() {
    let world = World::backed_up();
    let unowned = world.snapshot.objects.iter().filter(|(_, it)| it["metadata"]["ownerReferences"].is_null());
    let data: Vec<_> = unowned.filter(|(key, _)| [PersistentVolumeClaim, Secret].contains(&key.kind)).collect();
    assert_eq!(data.len(), 5);
    for (key, object) in data {
        let options = &object["metadata"]["annotations"]["argocd.argoproj.io/sync-options"];
        assert_eq!(options, "Prune=false,Delete=false", "{key}");
    }
}
