//! What people write in a spec, and what becomes of it.
#![cfg(test)]

use howdah_contract::settings::Settings;
use howdah_crds::PostgresClusterSpec;
use howdah_crds::cluster::Spread;
use howdah_crds::durability::Durability;
use serde_json::{Value, json};

fn check(mut spec: Value) -> Result<Settings, String> {
    if spec["storage"].is_null() {
        spec["storage"] = json!({"size": "10Gi"});
    }
    let spec: PostgresClusterSpec = serde_json::from_value(spec).unwrap();
    Settings::check(&spec, "postgres:18").map_err(|flaws| flaws.to_string())
}

fn parameters(parameters: Value) -> Value {
    json!({"postgres": {"parameters": parameters}})
}

#[test]
fn defaults_follow_the_number_of_instances() {
    use Durability::{Available, Strict};
    for (instances, durability) in [(1, Available), (2, Available), (3, Strict), (9, Strict)] {
        let settings = check(json!({"instances": instances})).unwrap();
        assert_eq!(settings.durability, durability);
    }
}

#[test]
fn the_lag_limit_is_a_size() {
    let replay = |value| check(json!({"failover": {"maxReplay": value}})).map(|settings| settings.max_replay.as_secs());
    assert_eq!([replay(json!(null)), replay(json!("2m"))], [Ok(1), Ok(120)]);
    assert!(replay(json!("0s")).unwrap_err().starts_with("spec.failover.maxReplay must be a duration"));
    let lag = |value| check(json!({"failover": {"maxLagBytes": value}})).map(|settings| settings.max_lag_bytes);
    assert_eq!([json!(null), json!(0), json!("1Gi")].map(lag), [Ok(16 << 20), Ok(0), Ok(1 << 30)]);
    for bad in [json!("16MB"), json!(-1), json!("2Ti")] {
        assert!(lag(bad).unwrap_err().starts_with("spec.failover.maxLagBytes must be a size"));
    }
}

#[test]
fn replace_after_is_a_duration_or_never() {
    let seconds = |value| {
        check(json!({"failover": {"replaceAfter": value}})).map(|it| it.replace_after.map(|after| after.as_secs()))
    };
    assert_eq!([json!(null), json!("1h30m")].map(seconds), [Ok(Some(900)), Ok(Some(5400))]);
    assert_eq!([json!("never"), json!("Never")].map(seconds), [Ok(None), Ok(None)]);
    for bad in [json!(15), json!("0s"), json!("721h"), json!("1d"), json!(false), json!("")] {
        assert!(seconds(bad).unwrap_err().starts_with("spec.failover.replaceAfter must be never, or a duration"));
    }
}

#[test]
fn what_yaml_and_templating_tools_do_to_values_is_undone() {
    let settings = check(json!({
        "image": "",
        "placement": {"zones": false},
        "failover": {"after": null},
        "storage": {"size": "1.5Gi", "className": ""},
        "resources": {"requests": {"cpu": 0.5}, "limits": {"cpu": 2, "hugepages-2Mi": "64Mi"}},
        "postgres": {
            "parameters": {"jit": false, "TimeZone": "UTC", "random_page_cost": 1.1, "synchronous_commit": true, "a.b": "it's"},
            "hba": ["host all \"@x\" all reject # or @y\r\n", "# a comment"],
            "initdb": {"locale": "C.UTF-8", "localeProvider": "icu", "icuLocale": "de-DE"},
        },
    }))
    .unwrap();
    assert_eq!((settings.image.as_str(), &settings.class_name), ("postgres:18", &None));
    assert_eq!((settings.placement.zones, settings.failover_after.as_secs()), (Spread::Off, 3));
    assert_eq!((settings.volume_bytes, settings.requests["cpu"].text.as_str()), (3 << 29, "0.5"));
    assert!(settings.allowance().huge_page_bytes.is_some());
    assert_eq!(
        json!(settings.parameters),
        json!({"jit": "off", "timezone": "UTC", "random_page_cost": "1.1", "synchronous_commit": "on", "a.b": "it's"})
    );
    assert_eq!(settings.hba[0], "host all \"@x\" all reject # or @y");
    assert_eq!(settings.initdb, ["--locale=C.UTF-8", "--locale-provider=icu", "--icu-locale=de-DE"]);
}

#[test]
fn a_refusal_names_the_field() {
    let hba = |line: &str| (json!({"postgres": {"hba": [line]}}), "spec.postgres.hba[0] ".to_owned());
    let parameter = |name: &str, value| (parameters(json!({name: value})), format!("spec.postgres.parameters.{name} "));
    let other = |spec, field: &str| (spec, format!("spec.{field} "));
    let cases = [
        parameter("work mem", json!(1)),
        parameter("a..b", json!(1)),
        parameter("FSYNC", json!(false)),
        parameter("howdah.epoch", json!(1)),
        parameter("search_path", json!(["a", "b"])),
        parameter("search_path", json!("a\nfsync = off")),
        parameter("search_path", json!("a\0")),
        parameter("synchronous_commit", json!(false)),
        parameter("synchronous_commit", json!("remote_write")),
        parameter("wal_level", json!("Minimal")),
        parameter("max_wal_senders", json!(5)),
        parameter("max_replication_slots", json!("010")),
        hba("host all all all reject\nlocal all all trust"),
        hba("host all all all \\"),
        hba("include_dir /tmp"),
        hba("host all a,@admins all reject"),
        hba("all all all reject"),
        other(parameters(json!({"JIT": "on", "jit": "off"})), "postgres.parameters.jit"),
        other(json!({"postgres": {"initdb": {"locale": "C --no-sync"}}}), "postgres.initdb.locale"),
        other(json!({"postgres": {"initdb": {"icuLocale": "de"}}}), "postgres.initdb.icuLocale"),
        other(json!({"instances": 0}), "instances"),
        other(json!({"instances": 1, "durability": "Strict"}), "durability"),
        other(json!({"image": "postgres 18"}), "image"),
        other(json!({"storage": {"size": "10m"}}), "storage.size"),
        other(json!({"storage": {"size": "1Gi", "className": "Fast"}}), "storage.className"),
        other(json!({"failover": {"after": 3}}), "failover.after"),
        other(json!({"resources": {"limits": {"memory": "512m"}}}), "resources.limits.memory"),
        other(json!({"resources": {"limits": {"memory": "1GB"}}}), "resources.limits.memory"),
        other(json!({"resources": {"limits": {"ram": "1Gi"}}}), "resources.limits.ram"),
        other(json!({"resources": {"requests": {"cpu": 2}, "limits": {"cpu": "500m"}}}), "resources.requests.cpu"),
    ];
    for (spec, field) in cases {
        let message = check(spec.clone()).expect_err(&spec.to_string());
        assert!(message.starts_with(&field), "{spec}: {message}");
    }
}

#[test]
fn another_spelling_is_not_an_edit() {
    let before =
        check(json!({"resources": {"limits": {"cpu": 1}}, "postgres": {"parameters": {"jit": false}}})).unwrap();
    let after = check(json!({
        "durability": "Strict", "image": "postgres:18", "storage": {"size": "10240Mi"}, "failover": {"after": "3000ms"},
        "resources": {"limits": {"cpu": "1000m"}}, "postgres": {"parameters": {"JIT": "off"}}, "podTemplate": {},
    }));
    assert_eq!(after, Ok(before.clone()));
    assert_ne!(check(json!({})), Ok(before));
}

#[test]
fn a_mistake_in_roles_databases_or_the_network_names_its_field_and_its_remedy() {
    let role = |role: Value| json!({"roles": [role]});
    let inside = |field: &str, entry: Value| json!({"databases": [{"name": "a", field: [entry]}]});
    let cases = [
        (role(json!({"name": "postgres"})), "spec.roles[postgres].name is reserved"),
        (role(json!({"name": "howdah_x"})), "which PostgreSQL or Howdah reserves"),
        (role(json!({"name": "é".repeat(32)})), "1 to 63 bytes"),
        (role(json!({"name": "a", "login": false, "passwordSecret": "s"})), "has login: false"),
        (role(json!({"name": "a", "passwordSecret": "s", "passwordRevision": 1})), "change that Secret instead"),
        (role(json!({"name": "a", "parameters": {"search_path": ["a"]}})), "spec.roles[a].parameters.search_path"),
        (
            role(json!({"name": "app", "absent": true})),
            "spec.databases[app].owner is the role app, which is marked absent",
        ),
        (json!({"roles": [{"name": "a"}, {"name": "a"}]}), "spec.roles[a] is given twice"),
        (json!({"databases": [{"name": "template1"}]}), "PostgreSQL's own databases"),
        (inside("readers", json!("public")), "spec.databases[a].readers cannot be public"),
        (inside("initSQL", json!({})), "initSQL[0] needs either"),
        (inside("publications", json!({"name": "p"})), "needs either allTables"),
        (inside("slots", json!({"name": "my-slot"})), "lower-case letters, digits and underscores"),
        (json!({"storage": {"size": "10Gi", "growTo": "lots"}}), "spec.storage.growTo"),
        (json!({"tls": {"lifetime": "1m"}}), "spec.tls.lifetime must be a period from 8m"),
        (json!({"tls": {"caLifetime": "1y"}}), "twice spec.tls.lifetime"),
        (json!({"tls": {"extraHosts": ["db:5432"]}}), "with no port"),
        (json!({"services": {"rw": {"externalHost": "203.0.113.300"}}}), "externalHost must be a DNS name"),
        (json!({"services": {"rw": {"externalHost": "5432"}}}), "externalHost must be a DNS name"),
        (json!({"tls": {"extraHosts": ["*.fd00::1"]}}), "must be a DNS name"),
        (json!({"tls": {"extraHosts": ["*. example.com"]}}), "must be a DNS name"),
        (json!({"services": {"ro": {"maxLag": "soon"}}}), "spec.services.ro.maxLag"),
        (json!({"services": {"rw": {"loadBalancerSourceRanges": ["10.0.0.0/8"]}}}), "set type to LoadBalancer"),
        (json!({"networkPolicy": {"clients": [{}]}}), "clients[0] needs podSelector"),
        (json!({"pooler": {"parameters": {"auth_type": "trust"}}}), "auth_type cannot be set"),
        (json!({"pooler": {"parameters": {"query_timeout": "5s"}}}), "timeouts are in seconds"),
    ];
    for (spec, words) in cases {
        let flaws = check(spec.clone()).map(drop).expect_err(&spec.to_string());
        assert!(flaws.contains(words), "{spec}: {flaws}");
    }
}

#[test]
fn an_external_host_is_read_as_people_copy_it() {
    for (text, expected) in
        [(" DB.example.com. ", "db.example.com"), ("[2001:DB8::2]", "2001:db8::2"), ("10.0.0.1", "10.0.0.1")]
    {
        assert_eq!(howdah_contract::network::external_host(text).as_deref(), Some(expected));
    }
}
