//! The pooler's program, with a real PgBouncer.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use howdah_agent::Layout;
use howdah_agent::pool::{self, Pooler};
use howdah_contract::network::PoolConfig;
use howdah_contract::pod::{POOL_KEY, POSTGRES_PORT, RETIRED_FILE, secret};
use howdah_quorum::Verb;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::json;
use tokio::net::{TcpSocket, TcpStream};
use tokio_postgres::{Client, Config, NoTls, SimpleQueryMessage};

use crate::harness::secrets::PASSWORD;
use crate::harness::{Cluster, eventually, old_postgres_bin, postgres_bin, provision};
use crate::provision::apply;

/// The one address from which clients may come without TLS.
const OFFICE: Ipv4Addr = Ipv4Addr::new(127, 0, 0, 2);

struct Pool {
    ip: IpAddr,
    layout: Layout,
}

impl Pool {
    /// `place` counts down from the last address of the cluster's.
    async fn start(cluster: &Cluster, place: u32, size: usize, parameters: &[(&str, &str)]) -> Self {
        let IpAddr::V4(first) = cluster[0].ip else { unreachable!() };
        let (ip, dir) =
            (Ipv4Addr::from_bits(first.to_bits() + 5 - place).into(), cluster.dir.path().join(format!("pool{place}")));
        let layout = Layout { run: dir.clone(), secrets: dir.join("secrets"), ..Layout::default() };
        std::fs::create_dir_all(&layout.secrets).unwrap();
        let same = [secret::CA_CERT, secret::SERVER_CERT, secret::SERVER_KEY].map(|name| (name, name));
        let own = [(secret::POOLER_CERT, secret::PEER_CERT), (secret::POOLER_KEY, secret::PEER_KEY)];
        for (from, to) in same.into_iter().chain(own) {
            std::fs::copy(cluster[0].layout.secrets.join(from), layout.secrets.join(to)).unwrap();
        }
        let parameters = parameters.iter().map(|(name, value)| (name.to_string(), value.to_string())).collect();
        let config = PoolConfig { parameters, max_connections: 100, instances: 1, ..PoolConfig::default() };
        std::fs::write(layout.secrets.join(POOL_KEY), json!(config).to_string()).unwrap();
        let bin = std::env::var_os("HOWDAH_TEST_POOLER_BIN");
        let bin =
            PathBuf::from(bin.expect("set HOWDAH_TEST_POOLER_BIN to a folder with pgbouncer, or run ./dev test unit"));
        let agents = (0..size).map(|n| cluster[n].ip.to_string()).collect();
        let run = pool::run(
            Pooler { pod: "pooler".to_owned(), ip, owns_network: false, agents, program: bin.join("pgbouncer") },
            layout.clone(),
        );
        tokio::spawn(async { run.await.unwrap() });
        let pool = Self { ip, layout };
        eventually("the pooler", async || pool.connect("app", "").await).await;
        pool
    }

    async fn connect(&self, database: &str, options: &str) -> Result<Client> {
        connect(OFFICE, self.ip, Config::new().user("app").dbname(database).options(options)).await
    }

    /// Over TLS. An error comes back as its text.
    async fn psql(&self, options: &str, script: &str) -> String {
        let (mut psql, file) = (tokio::process::Command::new(postgres_bin().join("psql")), self.layout.run.join("sql"));
        std::fs::write(&file, script).unwrap();
        psql.env_clear().env("PGPASSWORD", PASSWORD).arg("-wAtqf").arg(file);
        let output = psql.arg(format!("host={} user=app sslmode=require {options}", self.ip)).output().await.unwrap();
        String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).trim().to_owned()
    }
}

fn in_words(error: tokio_postgres::Error) -> anyhow::Error {
    anyhow::anyhow!("{}", error.as_db_error().map_or(error.to_string(), |it| it.message().to_owned()))
}

async fn connect(from: Ipv4Addr, to: IpAddr, config: &mut Config) -> Result<Client> {
    let socket = TcpSocket::new_v4()?;
    socket.bind((from, 0).into())?;
    let stream = socket.connect(SocketAddr::new(to, POSTGRES_PORT)).await?;
    let (client, connection) = config.password(PASSWORD).connect_raw(stream, NoTls).await.map_err(in_words)?;
    tokio::spawn(connection);
    Ok(client)
}

/// The first value, or the text of the error.
async fn ask(client: &Client, sql: &str) -> String {
    let value = |message| match message {
        SimpleQueryMessage::Row(row) => row.get(0).map(str::to_owned),
        _ => None,
    };
    match client.simple_query(sql).await {
        Ok(messages) => messages.into_iter().find_map(value).unwrap_or_default(),
        Err(error) => in_words(error).to_string(),
    }
}

async fn cluster(bin: PathBuf, size: usize, hba: &[&str]) -> Cluster {
    let fields = json!({"pooler": {}, "roles": [{"name": "app", "createdb": true}]});
    let cluster = Cluster::running_from(&bin, size, |config| {
        config.provision = provision(fields.clone());
        config.tuning.hba = hba.iter().map(|rule| rule.to_string()).collect();
    });
    let cluster = cluster.await;
    assert_eq!(apply(&cluster, fields).await, []);
    cluster
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn each_client_has_its_startup_options_and_nothing_of_anothers() {
    let cluster = cluster(old_postgres_bin(), 1, &["hostnossl all all 127.0.0.2/32 scram-sha-256"]).await;
    cluster[0].sql("REVOKE CONNECT ON DATABASE postgres FROM PUBLIC").await.unwrap();
    cluster[0].sql("ALTER DATABASE postgres SET statement_timeout = 1").await.unwrap();
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum.map(|it| it - 1), maximum }).unwrap();
    let pool = Pool::start(&cluster, 0, 1, &[("default_pool_size", "1")]).await;
    assert_eq!(getrlimit(Resource::Nofile).current, maximum);

    let mut crowd = Vec::new();
    for _ in 0..990 {
        crowd.push(pool.connect("app", "").await.unwrap());
    }
    for client in crowd {
        assert_eq!(ask(&client, "SELECT 1").await, "1");
    }

    let (first, second) = (pool.connect("app", "").await.unwrap(), pool.connect("app", "").await.unwrap());
    let prepared = second.prepare("SELECT count(*) FROM t").await.unwrap();
    let slow_to_reset =
        "DO $$ BEGIN FOR n IN 1..300 LOOP EXECUTE format('CREATE TEMP TABLE t%s ()', n); END LOOP; END $$;
                         SET statement_timeout = 1";
    for (state, trace) in [
        ("SET statement_timeout = '7s'", "SELECT current_setting('statement_timeout') <> '0'"),
        ("SELECT set_config('search_path', '', false)", "SELECT to_regclass('t') IS NULL"),
        ("SET my.tenant = 7", "SELECT coalesce(current_setting('my.tenant', true) = '7', false)"),
        ("CREATE TEMP TABLE own ()", "SELECT to_regclass('own') IS NOT NULL"),
        ("SELECT pg_advisory_lock(1)", "SELECT count(*) > 0 FROM pg_locks WHERE locktype = 'advisory'"),
        ("LISTEN news", "SELECT count(*) > 0 FROM pg_listening_channels()"),
        ("PREPARE own AS SELECT", "SELECT count(*) > 0 FROM pg_prepared_statements WHERE from_sql"),
        ("DECLARE own CURSOR WITH HOLD FOR SELECT", "SELECT count(*) > 0 FROM pg_cursors"),
        (slow_to_reset, "SELECT to_regclass('t1') IS NOT NULL"),
    ] {
        // The last can time out itself.
        eventually(state, async || Ok(first.batch_execute(state).await?)).await;
        assert_eq!(ask(&second, trace).await, "f", "{state}");
        assert_eq!(second.query_one(&prepared, &[]).await.unwrap().get::<_, i64>(0), 20);
    }

    // In two round trips, as Go's lib/pq sends every query that has parameters.
    assert_eq!(pool.psql("", "SELECT $1::int + 1 \\parse ''\n\\bind_named '' 6 \\g").await, "7");

    // As psycopg before 3.2 and PHP's PDO drop a statement of the protocol.
    let twice = "SELECT 8 \\parse own\n\\bind_named own \\g\nBEGIN;\nDEALLOCATE own;\nCOMMIT;\n".repeat(2);
    assert_eq!(pool.psql("", &twice).await, "8\n8");

    let options = r"-c search_path=a,\ b -c statement_timeout=5s --my.tenant=8";
    let (own, settings) = (
        pool.connect("app", options).await.unwrap(),
        "SELECT concat_ws('|', \
        current_setting('search_path'), current_setting('statement_timeout'), nullif(current_setting('my.tenant', true), ''))",
    );
    for _ in 0..2 {
        assert_eq!(ask(&own, settings).await, "a, b|5s|8");
        assert_eq!(ask(&first, settings).await, "\"$user\", public|0");
    }
    assert_eq!(pool.psql("options=-clock_timeout=3s sslnegotiation=direct", "SHOW lock_timeout").await, "3s");
    let refusal = pool.connect("app", "-c lock_timeot=1").await.unwrap_err().to_string();
    assert_eq!(refusal, "unrecognized configuration parameter \"lock_timeot\"");

    // A Service may lead the request to another pooler.
    let other = Pool::start(&cluster, 1, 1, &[]).await;
    let cancel = async {
        cluster.answers(0, "SELECT count(*) FROM pg_stat_activity WHERE wait_event = 'PgSleep'", "1").await;
        first.cancel_token().cancel_query_raw(TcpStream::connect((other.ip, POSTGRES_PORT)).await.unwrap(), NoTls).await
    };
    let (answer, _) = tokio::join!(ask(&first, "SELECT pg_sleep(100)"), cancel);
    assert_eq!(answer, "canceling statement due to user request");

    // As a test runner does, twice.
    for _ in 0..2 {
        let absent = async { anyhow::Ok(ask(&pool.connect("test", "").await?, "SELECT").await) };
        assert_eq!(absent.await.unwrap_or_else(|error| error.to_string()), "database \"test\" does not exist");
        assert_eq!(ask(&first, "CREATE DATABASE test").await, "");
        assert_eq!(ask(&pool.connect("test", "").await.unwrap(), "SELECT current_database()").await, "test");
        assert_eq!(ask(&first, "DROP DATABASE test").await, "");
    }

    // A connection outlasts a lull, or a client whose password has changed would be cut off at once.
    let backend = ask(&first, "SELECT pg_backend_pid()").await;
    cluster[0].sql("SELECT pg_sleep(3)").await.unwrap();
    assert_eq!(ask(&first, "SELECT pg_backend_pid()").await, backend);

    let postgres = cluster[0].connect_to("postgres", "postgres").await.unwrap();
    let damage = "SET statement_timeout = 0; REVOKE ALL ON SCHEMA howdah FROM howdah_pooler;
                  ALTER ROLE howdah_pooler CONNECTION LIMIT 0; ALTER DATABASE postgres CONNECTION LIMIT 0";
    eventually("the damage", async || Ok(postgres.batch_execute(damage).await?)).await;
    assert_eq!(apply(&cluster, json!({"pooler": {}})).await, []);
    eventually("a login", async || pool.connect("app", "").await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run ./dev test unit"]
async fn the_rules_meet_the_clients_own_address_through_a_switchover_and_a_failover() {
    let rules = [
        "host all +barred all reject",
        "host /^secret all all reject",
        "hostnossl all all 127.0.0.2/32 scram-sha-256",
        "host all all all reject",
    ];
    let mut cluster = cluster(postgres_bin(), 3, &rules).await;
    let roles = format!(
        "CREATE ROLE barred; CREATE ROLE staff IN ROLE barred; CREATE ROLE bob LOGIN PASSWORD $${PASSWORD}$$ IN ROLE staff"
    );
    cluster[0].sql(&roles).await.unwrap();
    // Neither may reach the session in which the pooler looks passwords up.
    let traps = "CREATE FUNCTION boom() RETURNS event_trigger LANGUAGE plpgsql AS 'BEGIN RAISE $$boom$$; END';
                 CREATE EVENT TRIGGER boom ON login EXECUTE FUNCTION boom();
                 ALTER DATABASE postgres SET session_preload_libraries = absent";
    cluster[0].connect_to("postgres", "postgres").await.unwrap().batch_execute(traps).await.unwrap();
    let pool = Pool::start(&cluster, 0, 3, &[]).await;
    for (from, user, database, gets_in) in [
        (OFFICE, "app", "app", true),
        (Ipv4Addr::new(127, 0, 0, 3), "app", "app", false),
        (OFFICE, "bob", "app", false),
        (OFFICE, "app", "secrets", false),
    ] {
        let refusal = async |to| connect(from, to, Config::new().user(user).dbname(database)).await.err();
        let [direct, pooled] =
            [refusal(cluster[0].ip).await, refusal(pool.ip).await].map(|it| it.map(|it| it.to_string()));
        assert_eq!((pooled.is_none(), &pooled), (gets_in, &direct), "{user} in {database} from {from}");
    }
    assert!(pool.psql("", "SELECT").await.contains("pg_hba.conf rejects connection"));
    for (user, database) in [("pgbouncer", "pgbouncer"), ("howdah_pooler", "postgres")] {
        assert!(connect(OFFICE, pool.ip, Config::new().user(user).dbname(database)).await.is_err());
    }

    let client = pool.connect("app", "-c lock_timeout=9s").await.unwrap();
    let place = "SELECT current_setting('cluster_name') || ' ' || current_setting('lock_timeout')";
    cluster.ask(Verb::Switchover, 1);
    loop {
        match ask(&client, place).await.as_str() {
            "db-1 9s" => break,
            answer => assert_eq!(answer, "db-0 9s"),
        }
    }

    // A primary that falls silent holds up a transaction only until there is another.
    cluster.healthy().await;
    let busy = pool.connect("app", "").await.unwrap();
    assert_eq!(ask(&busy, "BEGIN").await, "");
    cluster[1].kill_agent();
    cluster[1].signal_postgres(rustix::process::Signal::STOP);
    assert!(busy.batch_execute("COMMIT").await.is_err());
    assert!(["db-0 9s", "db-2 9s"].contains(&ask(&client, place).await.as_str()));

    std::fs::write(pool.layout.secrets.join(RETIRED_FILE), "now").unwrap();
    assert_eq!(ask(&client, "SELECT pg_sleep(5)").await, "");
    assert_eq!(ask(&client, "SELECT 1").await, "1");
    drop(client);
    eventually("the pooler to close", async || {
        let refusal = TcpStream::connect((pool.ip, POSTGRES_PORT)).await.err().context("it listens")?;
        ensure!(refusal.kind() == std::io::ErrorKind::ConnectionRefused);
        Ok(())
    })
    .await;
}
