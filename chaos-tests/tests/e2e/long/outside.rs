//! Clients outside Kubernetes, behind a load balancer whose targets are the pods.

use anyhow::ensure;
use howdah_chaos::cluster::PATIENCE_SECONDS;
use howdah_chaos::namespace::Namespace;
use howdah_lab::api::{Kind, Object};
use howdah_lab::machine::images::Image;
use howdah_lab::wait::until;
use serde_json::json;

use crate::harness::beside_others;

const BALANCER: &str = "
defaults
  timeout connect 1s
  timeout client 1h
  timeout server 1h
listen primary
  bind :5432
  option httpchk GET /primary
  default-server check port 7433 inter 200ms fall 2 rise 1 on-marked-down shutdown-sessions
";

/// Each driver says which instance it has reached.
const CLIENTS: &str = r#"set -e; cd /tmp; export QUERY="SELECT current_setting('cluster_name')" PGSSLROOTCERT=/secret/ca.crt
for key in uri libpq-uri; do python3 -c "import os, psycopg
print(psycopg.connect(open('/secret/external-$key').read()).execute(os.environ['QUERY']).fetchone()[0])"; done
python3 -c "import asyncio, asyncpg, os
async def ask(): print(await (await asyncpg.connect(open('/secret/external-uri').read())).fetchval(os.environ['QUERY']))
asyncio.run(ask())"
NODE_EXTRA_CA_CERTS=/secret/ca.crt node -e "
const pool = new (require('pg').Pool)({connectionString: require('fs').readFileSync('/secret/external-uri', 'utf8')})
pool.query(process.env.QUERY).then(it => { console.log(it.rows[0].current_setting); pool.end() })"
echo 'class Ask { public static void main(String[] it) throws Exception {
  var rows = java.sql.DriverManager.getConnection(it[0]).createStatement().executeQuery(System.getenv("QUERY"));
  rows.next(); System.out.println(rows.getString(1)); } }' > Ask.java
java Ask.java "$(cat /secret/external-jdbc-uri)&sslrootcert=/secret/ca.crt"
"#;

#[test]
fn every_driver_verifies_the_primary_through_a_balancer_that_follows_its_health_check() {
    beside_others(async |test| {
        test.lab.provide(Image::Drivers).await?;
        let shop = test.cluster(json!({"services": {"rw": {"type": "LoadBalancer"}}})).await?;
        assert!(!shop.secret().await?.contains_key("external-uri"));
        let (record, mut config) = (shop.record().await?, BALANCER.to_owned());
        for voter in &record.voters {
            let address = shop.pod(&voter.instance).await?.text("/status/podIP").to_owned();
            config += &format!("  server {} {address}:5432\n", voter.instance);
        }
        let pod = |command: [&str; 3]| {
            Namespace::application_pod(json!({"image": Image::Drivers.name(), "command": command}))
        };
        let script = format!("echo '{config}' > /tmp/balancer.cfg && exec haproxy -db -n 100 -f /tmp/balancer.cfg");
        let balancer = shop.api().create(Kind::POD, pod(["sh", "-c", &script])).await?;
        let address = until("the balancer to run", PATIENCE_SECONDS, || async {
            let pod = shop.api().get(Kind::POD, balancer.name()).await?;
            ensure!(pod.is("Ready"), "{}", pod["status"]);
            Ok(pod.text("/status/podIP").to_owned())
        })
        .await?;
        // As a cloud's controller would.
        let status = json!({"status": {"loadBalancer": {"ingress": [{"ip": address, "ipMode": "Proxy"}]}}});
        let assign = shop.namespace.kubectl().words("patch service shop-rw --subresource status --type merge --patch");
        assign.arg(status.to_string()).done().await?;

        let mut clients = pod(["sh", "-c", CLIENTS]);
        clients["spec"]["volumes"] = json!([{"name": "secret", "secret": {"secretName": "shop-app"}}]);
        clients["spec"]["containers"][0]["volumeMounts"] = json!([{"name": "secret", "mountPath": "/secret"}]);
        for primary in [record.leader()?, &record.standbys()[0].instance] {
            if primary != record.leader()? {
                shop.switch_over(primary).await?;
            }
            until("every driver to reach the primary", PATIENCE_SECONDS, || async {
                let said = shop.namespace.run_pod(clients.clone()).await?;
                ensure!(said.lines().eq([primary; 5]), "{said}");
                Ok(())
            })
            .await?;
        }
        Ok(())
    });
}
