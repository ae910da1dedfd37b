//! Renders `postgresql.conf`, `pg_hba.conf` and connection strings.

use std::fmt::Display;

use howdah_contract::config::{AgentConfig, Tuning};
use howdah_contract::pod::{self, secret};
use howdah_contract::tuning::{self, Tuned};
use howdah_quorum::{Access, Address, ReplicationMode, Settings};

use super::{names, slots, source_address};
use crate::runner::log;
use crate::secrets::SERVER_ROOTS;
use crate::{Layout, Pod};

/// Carries [`Settings`] as JSON, so that the server itself says which it has loaded.
pub const MARKER: &str = "howdah.settings";
/// Carries [`Tuning::revision`] in the same way.
pub const REVISION: &str = "howdah.revision";
/// The line of `pg_hba.conf` that holds the first of the user's rules.
pub const FIRST_USER_RULE: usize = 9;
/// The group of the role that runs an `initSQL` script.
pub const SCRIPT_GROUP: &str = "howdah_scripts";
/// The spec's value is for sessions only.
pub const LANGUAGE: &str = "lc_messages";

fn quote(value: &str) -> String {
    let mut quoted = String::from("'");
    for c in value.chars() {
        match c {
            '\\' | '\'' => quoted.extend(['\\', c]),
            _ if c.is_ascii_control() => quoted += &format!("\\{:03o}", u32::from(c)),
            _ => quoted.push(c),
        }
    }
    quoted + "'"
}

pub fn line(name: &str, value: impl Display) -> String {
    format!("{name} = {}\n", quote(&value.to_string()))
}

pub fn user_parameters(tuning: &Tuning) -> String {
    tuning.parameters.iter().map(|(name, value)| line(name, value)).collect()
}

/// How a member connects to another's PostgreSQL. Howdah's CA signs for one cluster, so its root is all the proof
/// that is needed. The root of a user's certificate may sign for anyone, and comes with the name to check.
pub fn conninfo(layout: &Layout, address: &Address, application: &str) -> String {
    let file = |name| layout.private_copy(name).display().to_string();
    let roots = std::fs::read_to_string(file(SERVER_ROOTS)).unwrap_or_default();
    let name = secret::server_name(&roots);
    let options = [
        ("host", name.map_or_else(|| address.to_string(), str::to_owned)),
        ("port", pod::POSTGRES_PORT.to_string()),
        ("user", pod::PEER_ROLE.to_owned()),
        ("dbname", "postgres".to_owned()),
        ("application_name", application.to_owned()),
        ("sslmode", if name.is_some() { "verify-full" } else { "verify-ca" }.to_owned()),
        ("sslrootcert", file(SERVER_ROOTS)),
        ("sslcert", file(secret::PEER_CERT)),
        ("sslkey", file(secret::PEER_KEY)),
        ("gssencmode", "disable".to_owned()),
        ("connect_timeout", "5".to_owned()),
        ("keepalives_idle", "5".to_owned()),
        ("keepalives_interval", "2".to_owned()),
        ("tcp_user_timeout", "30000".to_owned()),
    ];
    pairs(options.into_iter().chain(name.map(|_| ("hostaddr", address.to_string()))))
}

/// libpq's options, as a connection string.
pub fn pairs<'a>(options: impl IntoIterator<Item = (&'a str, String)>) -> String {
    let pair = |(key, value): (&str, String)| format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'"));
    options.into_iter().map(pair).collect::<Vec<_>>().join(" ")
}

/// The values of `synchronous_standby_names`, `primary_conninfo` and `primary_slot_name`. A standby leader's source is
/// left out.
pub fn replication(layout: &Layout, replication_mode: &ReplicationMode) -> [String; 3] {
    match replication_mode {
        ReplicationMode::Lead { epoch, sync } => [names::sync_names(*epoch, sync), String::new(), String::new()],
        // A standby that someone promotes by hand acknowledges nothing.
        ReplicationMode::Disconnected | ReplicationMode::StandbyLeader(_) => {
            [names::NOBODY.to_owned(), String::new(), String::new()]
        }
        ReplicationMode::Follow(upstream) => {
            let conninfo = conninfo(layout, &upstream.address, &names::application(&upstream.standby, upstream.epoch));
            // A walsender whose standby lost power holds the slot until this timeout.
            [
                names::NOBODY.to_owned(),
                conninfo + " options='-c wal_sender_timeout=10s'",
                names::slot(upstream.standby.id),
            ]
        }
    }
}

/// The last value of a parameter wins: initdb's choices, then Howdah's defaults, the user's, and what Howdah owns.
pub fn postgresql_conf(pod: &Pod, layout: &Layout, config: &AgentConfig, major: u32, settings: &Settings) -> String {
    let tuned =
        tuning::tuned(pod.allowance, config.wal_scale_bytes.unwrap_or(config.volume_bytes), &config.tuning.parameters);
    let explained = |tuned: &Tuned| format!("{} = {} # {}\n", tuned.name, quote(&tuned.value), tuned.basis);
    let path = |path: std::path::PathBuf| path.display().to_string();
    let [sync_names, conninfo, slot] = replication(layout, &settings.replication_mode);
    let slots_fail_over = slots::can_fail_over(config, major);
    let mut lines = vec![
        format!("include {}\n", quote(&path(layout.data().join("postgresql.conf")))),
        line("huge_pages", if config.huge_pages { "try" } else { "off" }),
        tuned.iter().chain(&tuning::temporary_files(config.volume_bytes)).map(explained).collect(),
        if slots_fail_over { line("hot_standby_feedback", "on") } else { String::new() },
        user_parameters(&config.tuning),
        line(REVISION, &config.tuning.revision),
        line("cluster_name", &pod.instance),
        line("listen_addresses", if pod.owns_network { "*".to_owned() } else { pod.ip.to_string() }),
        line("port", pod::POSTGRES_PORT),
        line("unix_socket_directories", layout.run.display()),
        line("unix_socket_permissions", "0700"),
        line("hba_file", path(layout.hba_conf())),
        line("ssl", "on"),
        line("ssl_ca_file", path(layout.private_copy(secret::CA_CERT))),
        line("ssl_cert_file", path(layout.private_copy(secret::SERVER_CERT))),
        line("ssl_key_file", path(layout.private_copy(secret::SERVER_KEY))),
        line("logging_collector", "off"),
        line("log_destination", "stderr"),
        line("log_line_prefix", log::PREFIX),
        line(LANGUAGE, "C"),
        // After a restart, clients are kept out until commits are safe again.
        line("restart_after_crash", "off"),
        line("hot_standby", "on"),
        line("wal_log_hints", "on"),
        line("wal_receiver_status_interval", "1s"),
        line("wal_retrieve_retry_interval", "500ms"),
        line("synchronous_standby_names", sync_names),
        line("primary_conninfo", conninfo),
        line("primary_slot_name", slot),
    ];
    if major >= 17 {
        lines.push(line("allow_alter_system", "off"));
    }
    if major >= 17 && config.archive.is_some() {
        // Incremental backups are made from these summaries.
        lines.push(line("summarize_wal", "on"));
    }
    let follows = matches!(settings.replication_mode, ReplicationMode::Follow(_));
    if matches!(settings.replication_mode, ReplicationMode::StandbyLeader(_)) {
        // A lasting slot would outlive this cluster, and be lost in the source's first failover.
        lines.extend([
            line("primary_conninfo", source_address::conninfo(layout)),
            line("wal_receiver_create_temp_slot", "on"),
        ]);
    }
    if slots_fail_over {
        let has_primary = follows && config.replica.as_ref().is_none_or(|replica| replica.promote);
        lines.push(line("sync_replication_slots", if has_primary { "on" } else { "off" }));
        lines.push(line("synchronized_standby_slots", slots::awaited_slots(&settings.replication_mode)));
    }
    if !settings.replication_mode.receives() {
        let why = "set by Howdah while it follows no primary, so that no query delays a promotion";
        lines.extend(["streaming", "archive"].map(|from| format!("max_standby_{from}_delay = '0' # {why}\n")));
    }
    lines.extend(config.final_flush.iter().map(|id| final_flush_parameters(id, &settings.replication_mode)));
    if settings.hasty {
        // The first commit of a new timeline would wait while a whole segment is filled with zeros.
        lines.push(line("wal_init_zero", "off"));
    }
    lines.push(line(MARKER, serde_json::json!(settings)));
    lines.concat()
}

/// The line that adds Howdah's own library to the spec's, of which some must come first.
pub fn with_statements(tuning: &Tuning) -> String {
    const NAME: &str = "shared_preload_libraries";
    match tuning.parameters.get(NAME).map(|given| given.trim()).filter(|given| !given.is_empty()) {
        Some(given) if given.contains(STATEMENTS) => String::new(),
        Some(given) => line(NAME, format!("{given},{STATEMENTS}")),
        None => line(NAME, STATEMENTS),
    }
}

/// The socket is open to the pod's own UID alone.
pub fn hba_conf(config: &AgentConfig, access: Access) -> String {
    let access = if config.final_flush.is_some() { Access::Closed } else { access };
    let (role, pooler) = (pod::PEER_ROLE, pod::POOLER_ROLE);
    // People write `all` and mean their applications. The superuser gets a network login only from a rule that names it.
    let names_superuser = |rule: &String| {
        rule.split_whitespace().nth(2).is_some_and(|users| users.split(',').any(|user| user == "postgres"))
    };
    let bar = if config.tuning.hba.iter().any(names_superuser) { "" } else { "host all postgres all reject" };
    let scripts = if access == Access::Open { format!("local all +{SCRIPT_GROUP} trust") } else { String::new() };
    let own = format!(
        "local all postgres trust\n\
         local replication postgres trust\n\
         {scripts}\n\
         hostssl replication {role} all cert\n\
         hostssl postgres {role} all cert\n\
         hostssl postgres {pooler} all cert\n\
         host all {role},{pooler} all reject\n\
         {bar}\n"
    );
    let user_rules: String = config.tuning.hba.iter().map(|rule| format!("{rule}\n")).collect();
    match access {
        Access::Closed => own,
        Access::Open => {
            own + &user_rules + "local all all trust\nhost all postgres all reject\nhostssl all all all scram-sha-256\n"
        }
    }
}

/// A session that has this parameter was forked after `pg_hba.conf` had stopped admitting clients.
pub const FINAL_FLUSH: &str = "howdah.final_flush";
/// For `postgresql.conf`. They stop the writers that `pg_hba.conf` does not: scheduled jobs, and subscriptions, whose
/// workers are started again only after the retry interval.
pub fn final_flush_parameters(id: &str, replication_mode: &ReplicationMode) -> String {
    let mut lines = vec![line(FINAL_FLUSH, id), line("default_transaction_read_only", "on")];
    lines.extend(
        matches!(replication_mode, ReplicationMode::Lead { .. }).then(|| line("wal_retrieve_retry_interval", "20d")),
    );
    lines.concat()
}

pub const STATEMENTS: &str = "pg_stat_statements";

#[cfg(test)]
mod tests {
    use howdah_quorum::{Epoch, Member, MemberId, Upstream};

    use super::*;

    fn config() -> AgentConfig {
        AgentConfig {
            format: 1,
            instances: [].into(),
            quorum_size: None,
            durability: howdah_crds::durability::Durability::Strict,
            max_lag_bytes: 0,
            failover_after_millis: 3000,
            volume_bytes: 10 << 30,
            wal_scale_bytes: None,
            huge_pages: false,
            tuning: Tuning {
                revision: "r1".to_owned(),
                parameters: [("search_path".to_owned(), "it's\\\nssl = off".to_owned())].into(),
                hba: vec!["hostssl app app 10.0.0.0/8 scram-sha-256".to_owned()],
            },
            fallbacks: vec![],
            restart: None,
            final_flush: None,
            leaving: [].into(),
            cordoned: [].into(),
            allow_collation_change: false,
            version: None,
            initdb: vec![],
            archive: None,
            bootstrap: Default::default(),
            replica: None,
            provision: Default::default(),
            service: None,
            max_lag_millis: None,
            max_replay_millis: None,
            zones: [].into(),
            identity: None,
        }
    }

    #[test]
    fn a_standbys_configuration() {
        let pod = Pod {
            instance: "shop-2".into(),
            uid: String::new(),
            ip: [10, 0, 0, 2].into(),
            owns_network: true,
            upgrade_to: None,
            allowance: tuning::Allowance { memory_bytes: Some(8 << 30), millicores: Some(2000), ..Default::default() },
        };
        let standby = Member { instance: pod.instance.clone(), id: MemberId(0xb2) };
        let replication_mode =
            ReplicationMode::Follow(Upstream { epoch: Epoch(4), address: "fd00::1".into(), standby });
        insta::assert_snapshot!(postgresql_conf(
            &pod,
            &Layout::default(),
            &config(),
            18,
            &Settings { access: Access::Open, replication_mode, hasty: false }
        ));
    }

    #[test]
    fn only_a_rule_that_names_the_superuser_can_admit_it() {
        let barred = |rule: &str| {
            let tuning = Tuning { hba: vec![rule.to_owned()], ..Tuning::default() };
            let text = hba_conf(&AgentConfig { tuning, ..config() }, Access::Open);
            text.find("host all postgres all reject") < text.find(rule)
        };
        assert!(barred("host all all all trust") && barred("host postgres app all trust"));
        assert!(!barred("hostssl all admin,postgres all scram-sha-256"));
    }

    #[test]
    fn the_users_rules_count_only_while_the_access_is_open() {
        assert_eq!(
            hba_conf(&config(), Access::Open).lines().nth(FIRST_USER_RULE - 1),
            Some(config().tuning.hba[0].as_str())
        );
        assert_eq!(hba_conf(&config(), Access::Closed).lines().count(), FIRST_USER_RULE - 1);
    }
}
