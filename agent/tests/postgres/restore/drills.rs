//! What a drill records.

use howdah_agent::job::GaveUp;
use howdah_crds::backup::BackupType;
use howdah_crds::job::{DrillOutcome, Task};

use super::faults::{Tampered, first_part};
use crate::harness::Cluster;

async fn drill(source: &Cluster) -> DrillOutcome {
    let job = source.job(Task::Verify);
    let result = job.run().await;
    let drills = std::mem::take(&mut source.results.lock().unwrap().drills);
    let [running, ended] = &drills[..] else { panic!("{drills:?}") };
    assert_eq!((&running.outcome, &ended.job), (&DrillOutcome::Running, &job.name));
    let failed = matches!(ended.outcome, DrillOutcome::Failed { .. });
    assert_eq!(result.as_ref().err().map(|error| error.is::<GaveUp>()), failed.then_some(true), "{result:?}");
    assert!(!job.layout.volume.join("pgdata.new").exists());
    ended.outcome.clone()
}

/// Returns the backup that it restored.
pub async fn passes(source: &Cluster) -> String {
    match drill(source).await {
        DrillOutcome::Passed { backup, restore_millis: 1.., .. } => backup,
        other => panic!("{other:?}"),
    }
}

pub async fn fails(source: &Cluster, mentioning: &str) {
    let outcome = drill(source).await;
    assert!(matches!(&outcome, DrillOutcome::Failed { message, .. } if message.contains(mentioning)), "{outcome:?}");
}

pub async fn finds_damage(source: &Cluster) {
    // The older backup is sound, and must not stand in.
    let newest = source.backup(BackupType::Full).await.id.unwrap();
    let fault = Tampered::removed(&first_part(source, &newest));
    fails(source, "missing").await;
    drop(fault);

    // An index that is out of order, which only the WAL has, in a database that would keep a checker out.
    let spoil = "CREATE INDEX misordered ON t (v); \
                 UPDATE pg_index SET indoption = '3' WHERE indexrelid = 'misordered'::regclass; \
                 ALTER DATABASE app SET session_preload_libraries = absent; \
                 UPDATE pg_database SET datallowconn = false WHERE datname = 'app'";
    source[0].sql(spoil).await.unwrap();
    source.flush().await;
    fails(source, "misordered").await;
}
