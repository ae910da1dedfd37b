//! What a drill records.

use howdah_agent::job::GaveUp;
use howdah_contract::job::{DrillOutcome, Task};
use howdah_contract::repository::Goal;
use howdah_crds::backup::BackupType;

use super::copies::{assert_holds, founder, rows};
use super::faults::{Tampered, first_part};
use crate::harness::Cluster;

async fn drill(source: &Cluster) -> DrillOutcome {
    source.results.lock().unwrap().drills.clear();
    let job = source.job(Task::Verify);
    let result = job.run().await;
    let drills = source.results.lock().unwrap().drills.clone();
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

    // A restore does go round what only reading shows, though it was told to start there.
    let fault = Tampered::flipped(&first_part(source, &newest));
    source.write().await;
    source.flush().await;
    let mut copy = founder(source, 1, Goal { backup: Some(newest.clone()), ..Goal::default() });
    assert_holds(&mut copy, &rows(&source[0]).await).await;
    assert_eq!(copy[0].logged("starting over from another backup"), 1);
    drop(copy);

    // The next backup tells the repository what the drill has found.
    fails(source, "is damaged").await;
    source.backup(BackupType::Full).await;
    assert!(source.catalog().await.broken.keys().map(ToString::to_string).eq([newest]));
    drop(fault);
    loads_the_clusters_libraries(source).await;

    // An index that is out of order, which only the WAL has, in a database that would keep a checker out.
    let spoil = "CREATE INDEX misordered ON t (v); \
                 UPDATE pg_index SET indoption = '3' WHERE indexrelid = 'misordered'::regclass; \
                 ALTER DATABASE app SET session_preload_libraries = absent; \
                 UPDATE pg_database SET datallowconn = false WHERE datname = 'app'";
    source[0].sql(spoil).await.unwrap();
    source.flush().await;
    fails(source, "misordered").await;
}

/// An index that can be checked only where a library is loaded, with its parameter.
async fn loads_the_clusters_libraries(source: &Cluster) {
    let index = "CREATE FUNCTION compare(bigint, bigint) RETURNS int LANGUAGE sql AS $$ \
                   SELECT btint8cmp($1, $2) * (SELECT 1 FROM pg_settings \
                     WHERE name = 'auto_explain.log_min_duration' AND setting = '77000') $$; \
                 CREATE OPERATOR CLASS picky FOR TYPE bigint USING btree AS OPERATOR 1 <, OPERATOR 2 <=, OPERATOR 3 =, \
                   OPERATOR 4 >=, OPERATOR 5 >, FUNCTION 1 compare(bigint, bigint); \
                 LOAD 'auto_explain'; SET auto_explain.log_min_duration = 77000; \
                 CREATE TABLE few AS SELECT generate_series(1, 3)::bigint v; CREATE INDEX ON few (v picky)";
    source[0].sql(index).await.unwrap();
    source.flush().await;
    for (library, is_there) in [("absent", false), ("auto_explain", true)] {
        let mut job = source.job(Task::Verify);
        let parameters = [("shared_preload_libraries", library), ("auto_explain.log_min_duration", "77000")];
        job.config.libraries = parameters.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let failure = job.run().await.err().map(|error| error.to_string());
        assert_eq!(failure.is_none(), is_there, "{failure:?}");
        assert!(failure.is_none_or(|failure| failure.contains("all of shared_preload_libraries")));
    }
    source[0].sql("DROP TABLE few").await.unwrap();
}
