//! A newcomer's data and tools, through the plugin.

use anyhow::{Result, ensure};
use howdah_chaos::cluster::Cluster;
use howdah_chaos::laptop::Laptop;
use howdah_lab::api::Object;
use howdah_lab::machine::{Cache, packages};
use serde_json::json;

use crate::harness::beside_others;

/// It has PostgreSQL's clients in `pg`.
pub async fn laptop_for(cluster: &Cluster) -> Result<Laptop> {
    let laptop = Laptop::new(&cluster.namespace).await?;
    let programs = packages::POSTGRES.folder(&Cache::locate()?).join("bin");
    laptop.script("ln -s \"$PROGRAMS\" pg").env("PROGRAMS", programs).done().await?;
    Ok(laptop)
}

#[test]
fn a_newcomer_dumps_loads_connects_and_finds_a_slow_query() {
    beside_others(async |test| {
        let shop = test
            .cluster(
                json!({"instances": 2, "roles": [{"name": "ann"}], "databases": [{"name": "app", "readers": ["ann"]}]}),
            )
            .await?;
        let laptop = laptop_for(&shop).await?;
        laptop.howdah("connect shop -- pg/pgbench --initialize --quiet").await?;
        // Every client that leaves resets its connection, and the others must not notice.
        let bench =
            laptop.howdah("connect -- sh -c 'pg/pgbench -n -c 3 -t 200 & pg/pgbench -n -C -t 5 && wait $!'").await?;
        ensure!(bench.contains("processed: 600/600"), "{bench}");
        assert_eq!(laptop.run("kubectl howdah connect -- sh -c 'exit 7' || echo $?").await?, "7");
        let switch = "kubectl config set-context --current --namespace other && kubectl config unset current-context";
        let meanwhile =
            format!("KUBECONFIG=switched kubectl howdah connect -- sh -c '{switch} && pg/pgbench -nSC -t 3'");
        laptop.run(&format!("cp config switched && {meanwhile}")).await?;

        let sum = "-- sh -c 'pg/psql -Atc \"SELECT user, count(*) FROM pgbench_history\" \"$DATABASE_URL\"'";
        for file in ["shop.dump", "shop.sql.gz", "folder/"] {
            laptop.says(&format!("dump shop -f {file} --standby"), "has the database app of shop").await?;
            laptop.refuses(&format!("load shop -f {file}"), "--replace").await?;
            laptop.says(&format!("load shop -f {file} --replace --yes"), "The database app of shop is loaded.").await?;
            assert_eq!(laptop.howdah(&format!("connect -U ann {sum}")).await?, "ann|605");
        }
        shop.ensure_instances_agree("SELECT count(*) FROM pg_database").await?;
        shop.wait_healthy().await?;

        let slow = "SELECT pg_sleep(1.1) WHERE $1 <> $2 \\bind hush-value other \\g\nDO $$BEGIN PERFORM pg_sleep(1.1); END$$ \\; \
            ALTER ROLE app PASSWORD 'hush-password' \\; ROLLBACK;";
        laptop.script("kubectl howdah connect -- pg/psql -v ON_ERROR_STOP=1").input(slow).done().await?;
        let queries = laptop.json("queries --sort max --limit 1").await?;
        ensure!(queries[0].text("/query").starts_with("SELECT pg_sleep") && queries[0]["role"] == "app", "{queries}");
        let log = laptop.howdah("logs shop -c postgres").await?;
        ensure!(
            log.contains("SELECT pg_sleep(1.1)") && log.contains("ALTER ROLE app") && !log.contains("hush"),
            "{log}"
        );
        Ok(())
    });
}
