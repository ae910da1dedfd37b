//! Volumes that come back under new claims, or are reverted under their own.

use std::fs;
use std::path::PathBuf;
use std::process::Command;

use howdah_proto::Phase;
use howdah_quorum::{Rebuild, Record, Verb, VolumeReport, rebuild};

use crate::harness::{Cluster, eventually};

/// Copies the volume as a power cut would leave it, and lets the instance go on.
fn snapshot(cluster: &mut Cluster, n: usize) -> PathBuf {
    let copy = cluster.dir.path().join(format!("snapshot-{n}"));
    cluster[n].crash();
    assert!(Command::new("cp").arg("-a").arg(&cluster[n].layout.volume).arg(&copy).status().unwrap().success());
    cluster[n].start();
    copy
}

/// The agent then finds that the volume was last used under another claim.
fn rebind(cluster: &mut Cluster, n: usize, snapshot: Option<&PathBuf>) {
    put_back(cluster, n, snapshot, &["volumeUid", "podUid"]);
}

/// These fields of `member.json` then name something else.
fn put_back(cluster: &mut Cluster, n: usize, snapshot: Option<&PathBuf>, changed: &[&str]) {
    cluster[n].crash();
    let volume = &cluster[n].layout.volume;
    if let Some(snapshot) = snapshot {
        fs::remove_dir_all(volume).unwrap();
        fs::rename(snapshot, volume).unwrap();
    }
    let mut file: serde_json::Value = serde_json::from_slice(&fs::read(volume.join("member.json")).unwrap()).unwrap();
    changed.iter().for_each(|field| file[field] = "former".into());
    fs::write(volume.join("member.json"), file.to_string()).unwrap();
}

/// Does what the operator does about a stale record.
async fn rebuild_record(cluster: &Cluster) {
    let mut volumes = std::collections::BTreeMap::new();
    for n in 0..3 {
        let status = eventually("a status", async || cluster[n].status().await).await;
        let record = Record::from_json(&status.record).ok().map(Box::new);
        let report = VolumeReport::Answered { has_data: status.has_data, returned: status.returned.is_some(), record };
        volumes.insert(status.instance.as_str().into(), report);
    }
    let Rebuild::Write(record) = rebuild(Some(&cluster.record()), &volumes, "unused".into()) else {
        panic!("{volumes:?}")
    };
    cluster.register.record.send_replace(record);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn snapshots_of_different_instants_start_with_every_commit_and_a_stale_one_rejoins_a_running_cluster() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let stale = cluster.record();
    let first = snapshot(&mut cluster, 1);
    cluster.assert_nothing_lost().await;
    cluster[1].crash();
    let id = cluster.id(2).await;
    let second = snapshot(&mut cluster, 2);
    cluster[1].start();
    assert_eq!(cluster.assert_nothing_lost().await, 0);

    rebind(&mut cluster, 2, Some(&second));
    cluster[2].start();
    assert_eq!((cluster.assert_nothing_lost().await, cluster.record().forced), (0, None));
    assert_ne!(cluster.id(2).await, id);
    assert_eq!([r#"action="rewind"#, r#"action="clone"#].map(|text| cluster[2].logged(text)), [0, 1]);

    // The primary's volume is of before the last commits, which only instance 2 has.
    let third = snapshot(&mut cluster, 0);
    cluster.assert_nothing_lost().await;
    (0..3).for_each(|n| cluster[n].crash());
    for (n, snapshot) in [(0, Some(&third)), (1, Some(&first)), (2, None)] {
        rebind(&mut cluster, n, snapshot);
    }
    cluster.register.record.send_replace(stale);
    cluster.register.route.send_replace(None);
    (0..3).for_each(|n| cluster[n].start());
    rebuild_record(&cluster).await;
    assert_eq!(cluster.assert_nothing_lost().await, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_force_among_rebound_volumes_elects_the_furthest_whichever_it_names() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    cluster[1].crash();
    cluster.write().await;
    cluster[2].crash();
    cluster[0].crash();
    for n in [1, 2] {
        rebind(&mut cluster, n, None);
        cluster[n].start();
        cluster.phase(n, Phase::Detached).await;
    }
    cluster.ask(Verb::Force, 1);
    cluster.record_where(|record| record.forced.is_some() && record.primary.is_some()).await;
    cluster[0].start();
    assert_eq!(cluster.assert_nothing_lost().await, 2);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn a_primary_that_is_reverted_in_place_does_not_resume_and_one_that_has_only_stopped_does() {
    let mut cluster = Cluster::running(3, |_| {}).await;
    let earlier = cluster.dir.path().join("snapshot");
    let epoch = cluster.record().epoch;
    for snapshot in [None, Some(&earlier)] {
        // With no standby to take over, the record goes on naming it.
        (1..3).for_each(|n| cluster[n].crash());
        cluster.phase(0, Phase::Blocked).await;
        cluster[0].terminate().await;
        if snapshot.is_none() {
            assert!(
                Command::new("cp").arg("-a").arg(&cluster[0].layout.volume).arg(&earlier).status().unwrap().success()
            );
        }
        put_back(&mut cluster, 0, snapshot, &["podUid"]);
        (0..3).for_each(|n| cluster[n].start());
        let primary = cluster.assert_nothing_lost().await;
        assert_eq!((primary == 0, cluster.record().epoch == epoch), (snapshot.is_none(), snapshot.is_none()));
    }
}
