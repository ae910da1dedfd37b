//! `serviceAccount`, `bootstrap` and `onDelete`.

use howdah_contract::job::Task;
use howdah_contract::repository::Bootstrap;
use howdah_crds::status::ConditionType::{Ready, Stalled};
use howdah_crds::status::Phase;
use howdah_planner::model::kind::Kind::*;
use howdah_planner::model::snapshot::Deletion;
use serde_json::json;

use crate::stage::{job_config, repository};
use crate::world::{NOTHING, World, member};

#[test]
fn an_account_that_exists_is_used_untouched_and_howdahs_own_follow_the_spec() {
    let jobs = json!({"repository": repository(), "serviceAccount": {"annotations": {"a": "1", "b": "2"}}});
    let mut world =
        World::new(json!({"serviceAccount": {"name": "theirs", "annotations": {"a": "1"}}, "backup": jobs}));
    world.add(ServiceAccount, "theirs", json!({}));
    assert!(world.settle().iter().all(|write| !write.contains("theirs")));
    assert_eq!(world.get(StatefulSet, "shop-1")["spec"]["template"]["spec"]["serviceAccountName"], "theirs");
    assert_eq!(world.get(RoleBinding, "shop")["subjects"][0]["name"], "theirs");
    world.edit(ServiceAccount, "shop-backup", json!({"metadata": {"annotations": {"c": "3"}}}));
    world.edit_spec(json!({"backup": {"serviceAccount": {"annotations": {"a": null}}}}));
    assert_eq!(world.settle(), ["patch ServiceAccount shop-backup"]);
    let annotations = &world.get(ServiceAccount, "shop-backup")["metadata"]["annotations"];
    assert_eq!(json!([annotations["a"], annotations["b"], annotations["c"]]), json!([null, "2", "3"]));
}

#[test]
fn bootstrap_can_be_corrected_and_is_dropped_once_there_is_data() {
    let mut world = World::started(1);
    world.edit_spec(json!({"bootstrap": {"clone": {"cluster": "shop"}}}));
    world.settle();
    world.expect(Stalled, "True InvalidSpec", "names this cluster itself");
    world.edit_spec(json!({"bootstrap": {"clone": {"cluster": "staging"}}}));
    world.settle();
    assert!(matches!(world.config().bootstrap, Bootstrap::Clone(it) if it.host == "staging-r.sales.svc.corp.example"));
    assert_eq!(world.readable_secrets("shop"), json!([["shop-passwords", "staging-certificates"]]));

    world.edit_spec(json!({"bootstrap": {"clone": null, "import": {"connectionSecret": "old"}}}));
    world.settle();
    assert_eq!(world.readable_secrets("shop"), json!([["old", "shop-passwords"]]));

    let restore = json!({"repository": {"volumeClaim": "nfs", "encryptionSecret": "key"}});
    world.edit_spec(json!({"bootstrap": {"import": null, "restore": restore}}));
    assert!(world.settle().contains(&"delete Pod shop-1-0".to_owned()));
    assert_eq!(world.readable_secrets("shop"), json!([["key", "shop-passwords"]]));
    world.start(1);
    let founder = world.answer(1);
    (founder.phase, founder.progress) = (Phase::Initializing, Some("40% of the backup".into()));
    world.settle();
    world.expect(Ready, "False Starting", "shop-1 is getting the data: 40% of the backup");

    world.answer(1).has_data = true;
    world.publish(&world.record().unwrap().founded(member(1), "7001".into()));
    assert!(!world.settle().contains(&"delete Pod shop-1-0".to_owned()));
    assert_eq!(
        (world.config().bootstrap, world.readable_secrets("shop")),
        (Bootstrap::InitdbIfNew, json!([["shop-passwords"]]))
    );
    world.edit_spec(json!({"bootstrap": null}));
    assert_eq!(world.settle(), NOTHING);
    world.expect(Stalled, "False NotStalled", "");
}

fn deleted(volumes: &str, backups: &str, deletion: Deletion) -> World {
    let mut world = World::backed_up();
    assert!(!world.snapshot.has_finalizer);
    world.edit_spec(json!({"onDelete": {"volumes": volumes, "backups": backups}}));
    world.settle();
    assert!(world.snapshot.has_finalizer);
    world.snapshot.deletion = Some(deletion);
    world
}

#[test]
fn backups_are_purged_once_nobody_writes_and_then_the_volumes_go() {
    let mut world = deleted("Delete", "Delete", Deletion::Alone);
    // A deletion in the foreground has taken these already.
    world.remove(Role, "shop.backup");
    world.remove(ServiceAccount, "shop-backup");
    world.settle();
    assert_eq!((world.names(StatefulSet), world.names(CronJob), world.names(Job)), (vec![], vec![], vec![]));
    world.names(Pod).iter().for_each(|pod| world.remove(Pod, pod));
    world.settle();
    let job = world.names(Job).remove(0);
    let incarnation = world.snapshot.status.incarnation.clone().unwrap();
    assert_eq!(job_config(world.get(Job, &job)).task, Task::Purge { incarnation });
    for (kind, name) in
        [(Job, job.as_str()), (Role, "shop.backup"), (RoleBinding, "shop.backup"), (ServiceAccount, "shop-backup")]
    {
        assert!(world.get(kind, name)["metadata"]["ownerReferences"].is_null());
    }
    assert!(world.snapshot.has_finalizer && world.names(PersistentVolumeClaim).len() == 3);
    world.end_job(&job, "Complete");
    world.settle();
    assert!(!world.snapshot.has_finalizer && world.names(PersistentVolumeClaim).is_empty());
    assert_eq!(
        (world.names(Secret).join(" "), world.names(Role).join(" ")),
        ("shop-app shop-certificates".into(), "shop".into())
    );
}

#[test]
fn no_backup_is_purged_while_one_is_held() {
    let mut world = deleted("Delete", "Delete", Deletion::Alone);
    world.edit_spec(json!({"backup": {"keep": {"held": ["audit"]}}}));
    world.settle();
    world.flush_finally();
    world.settle();
    assert!(!world.snapshot.has_finalizer && world.names(Job).is_empty());
}

#[test]
fn volumes_go_only_once_the_backups_that_stay_have_their_last_commit() {
    let play = |world: &mut World| {
        world.settle();
        world.flush_finally();
        world.settle();
        (world.snapshot.has_finalizer, world.names(PersistentVolumeClaim).len())
    };
    let mut world = deleted("Delete", "Retain", Deletion::Alone);
    world.bucket_is_down = true;
    assert_eq!(play(&mut world), (true, 3));
    world.expect(Ready, "False Deleting", "Clients are kept out");

    let mut late = world.clone();
    late.wait(900);
    assert_eq!(play(&mut late), (false, 3));
    assert!(late.names(Secret).contains(&"shop-passwords".to_owned()));

    // A voter that has not heard could yet be elected, and admit clients.
    world.bucket_is_down = false;
    let standby = world.silence(2);
    assert_eq!(play(&mut world), (true, 3));
    world.snapshot.answers.insert("shop-2".into(), standby);
    assert_eq!(play(&mut world), (false, 0));
}

#[test]
fn instances_that_are_not_running_are_started_for_their_last_commits() {
    let mut world = deleted("Delete", "Retain", Deletion::Foreground);
    world.edit_spec(json!({"hibernate": true}));
    world.snapshot.objects.retain(|key, it| key.kind != Pod && it["metadata"]["ownerReferences"].is_null());
    world.snapshot.answers.clear();
    assert_eq!((world.settle(), world.snapshot.has_finalizer), (vec![], true));
    world.snapshot.deletion = Some(Deletion::Alone);
    world.settle();
    assert_eq!(world.get(StatefulSet, "shop-1")["spec"]["replicas"], 1);
    assert!(world.config().final_flush.is_some() && world.snapshot.has_finalizer);
}

#[test]
fn the_finalizer_is_let_go_in_time_and_deletes_no_more_than_was_asked() {
    let mut world = deleted("Retain", "Delete", Deletion::Alone);
    for (wait, jobs, held) in [(0, 0, true), (120, 1, true), (779, 1, true), (1, 0, false)] {
        world.wait(wait);
        world.settle();
        assert_eq!((world.names(Job).len(), world.snapshot.has_finalizer), (jobs, held));
    }
    assert_eq!(world.names(PersistentVolumeClaim).len(), 3);

    for deletion in [Deletion::Wholesale, Deletion::Orphaning, Deletion::Alone] {
        let mut world = deleted("Delete", "Delete", deletion);
        if deletion == Deletion::Alone {
            world.edit(StatefulSet, "shop-2", json!({"metadata": {"ownerReferences": null}}));
        }
        assert_eq!((world.settle(), world.snapshot.has_finalizer), (vec![], false));
    }

    let mut world = deleted("Delete", "Delete", Deletion::Alone);
    world.edit_spec(json!({"instances": 5, "onDelete": null}));
    world.settle();
    assert!(!world.snapshot.has_finalizer && world.names(Job).is_empty());
    assert_eq!(world.names(PersistentVolumeClaim).len(), 3);

    // It never had data, so the repository's backups are another's.
    let mut world = World::new(json!({"backup": {"repository": repository()}, "onDelete": {"backups": "Delete"}}));
    world.settle();
    world.start(1);
    world.settle();
    world.snapshot.deletion = Some(Deletion::Alone);
    world.settle();
    assert!(!world.snapshot.has_finalizer && world.names(Job).is_empty());
}
