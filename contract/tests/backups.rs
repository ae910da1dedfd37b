//! Schedules, times, repositories and restores, as people write them.
#![cfg(test)]

use std::time::Duration;

use howdah_contract::backup_settings::Source;
use howdah_contract::repository::{Location, Target};
use howdah_contract::restore::Destination;
use howdah_contract::settings::Settings;
use howdah_crds::instant::parse_instant;
use howdah_crds::restore::PostgresRestoreSpec;
use howdah_crds::schedule::{Cron, Zone};
use howdah_crds::unknown_spec_fields;
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

fn check(mut spec: Value) -> Result<Settings, String> {
    spec["storage"] = json!({"size": "10Gi"});
    Settings::check(&serde_json::from_value(spec).unwrap(), "postgres:18").map_err(|flaws| flaws.to_string())
}

fn backup(field: &str, value: Value) -> Value {
    let mut spec = json!({"backup": {"repository": {"url": "s3://backups/shop"}}});
    spec["backup"][field] = value;
    spec
}

fn runs(cron: &str, zone: &str, after: &str) -> String {
    let (cron, zone) = (Cron::parse(cron).unwrap(), Zone::named(zone).unwrap());
    let times = std::iter::successors(after.parse().ok(), |time| cron.next_after(*time, &zone));
    times.skip(1).take(3).map(|time| time.strftime("%a %m-%d %H:%M").to_string()).collect::<Vec<_>>().join(", ")
}

#[test]
fn a_schedule_runs_when_a_cronjob_would() {
    let cases = [
        ("0 2 * * 0", "Sun 12-27 02:00, Sun 01-03 02:00, Sun 01-10 02:00"),
        ("0 2 * * 1-5", "Mon 12-28 02:00, Tue 12-29 02:00, Wed 12-30 02:00"),
        ("0 2 ? * SAT,sun", "Sat 12-26 02:00, Sun 12-27 02:00, Sat 01-02 02:00"),
        ("0 2 * * 1/2", "Mon 12-28 02:00, Wed 12-30 02:00, Fri 01-01 02:00"),
        ("0 2 1 * mon", "Mon 12-28 02:00, Fri 01-01 02:00, Mon 01-04 02:00"),
        ("0 2 */15 * mon", "Mon 12-28 02:00, Thu 12-31 02:00, Fri 01-01 02:00"),
        ("  10/20   12 * * * ", "Fri 12-25 12:10, Fri 12-25 12:30, Fri 12-25 12:50"),
        ("0 0 1 Jan-mar/2,7 *", "Fri 01-01 00:00, Mon 03-01 00:00, Thu 07-01 00:00"),
        ("0 0 29 2 *", "Tue 02-29 00:00, Sun 02-29 00:00, Fri 02-29 00:00"),
        ("@midnight", "Sat 12-26 00:00, Sun 12-27 00:00, Mon 12-28 00:00"),
        ("@annually", "Fri 01-01 00:00, Sat 01-01 00:00, Mon 01-01 00:00"),
    ];
    for (cron, expected) in cases {
        assert_eq!(runs(cron, "UTC", "2026-12-25T12:00:00Z"), expected, "{cron}");
    }
    let spring = runs("30 2 * * *", "Europe/Berlin", "2027-03-27T00:00:00Z");
    assert_eq!(spring, "Sat 03-27 01:30, Mon 03-29 00:30, Tue 03-30 00:30");
    assert_eq!(Cron::parse("0 2 * * 5-7").unwrap().as_str(), "0 2 * * 5,6,0");
    assert_eq!(Cron::parse("@Daily").unwrap().as_str(), "@daily");
    assert_eq!(Zone::named("europe/berlin").unwrap().name(), "Europe/Berlin");
}

#[test]
fn a_schedule_that_a_cronjob_would_refuse_or_never_run_is_refused() {
    let cases = [
        ("0 0 2 * * *", "five fields"),
        ("@every 1h", "five fields"),
        ("", "five fields"),
        ("CRON_TZ=UTC 0 2 * * *", "timeZone"),
        ("60 2 * * *", "minute"),
        ("*/0 2 * * *", "minute"),
        ("0 22-2 * * *", "hour"),
        ("0 2 0 * *", "day"),
        ("0 2 L * *", "day"),
        ("0 2 * january *", "month"),
        ("0 2 * * 8", "weekday"),
        ("0 2 * * monday", "weekday"),
        ("0 2 30 2 *", "never run"),
    ];
    for (cron, words) in cases {
        assert!(Cron::parse(cron).unwrap_err().contains(words), "{cron}");
    }
}

#[test]
fn a_time_is_read_as_it_was_meant() {
    let meant: Timestamp = "2026-12-24T16:59:00Z".parse().unwrap();
    let spellings = [
        "2026-12-24 05:59:00 +0100 PM",
        "2026-12-24T17:59:00+01:00",
        "2026-12-24 17:59:00+01",
        " 2026-12-24  17:59 +0100 ",
        "2026-12-24 22:29:00 +05:30",
        "2026-12-24t16:59z",
        "2026-12-24 16:59:00 utc",
        "2026-12-24 17:59:00.000 CET",
        "2026-12-24 18:59:00 CEST",
        "2026-12-24 11:59 America/New_York",
        "2026-12-24T17:59[Europe/Berlin]",
        "2026-12-24T17:59+01:00[Europe/Berlin]",
        "2026-12-24 17:59:00 +0100 CET",
        "2026/12/24 16:59:00 GMT",
        "Thu Dec 24 16:59:00 UTC 2026",
        "Thu Dec 24 08:59:00.000 2026 PST",
        "Thu, 24 Dec 2026 17:59:00 +0100",
        "Thu Dec 24 04:59:00 PM UTC 2026",
        "Thu 24 Dec 2026 04:59:00 PM UTC",
        "2026-12-24 5:59 PM +0100",
        "24 Dec 2026 16:59:00 UTC",
        "December 24, 2026 16:59 UTC",
        "2026/12/24 16:59 UTC",
        "2026-12-24 16:59:00UTC",
        "2026-12-24 17:59:00+1",
        "2026-12-24 19:59:00 +0300 +03",
    ];
    for text in spellings {
        assert_eq!(parse_instant(text), Ok(meant), "{text}");
    }
    assert_eq!(parse_instant("2026-12-24 17:59:00.123456+01").unwrap().subsec_microsecond(), 123_456);
    let refusals = [
        ("2026-12-24 17:59:00", "no time zone"),
        ("2026-12-24", "no time zone"),
        ("Thu Dec 24 16:59:00 2026", "no time zone"),
        ("2026-12-24 17:59 CST", "ambiguous"),
        ("2026-12-24 17:59 UTC+1", "ambiguous"),
        ("2026-12-24 17:59 Etc/GMT+1 x", "must be"),
        ("2026-12-24 05:59 PM", "ambiguous"),
        ("2026-10-25 02:30 Europe/Berlin", "change of clocks"),
        ("2026-03-29 02:30 Europe/Berlin", "change of clocks"),
        ("12/11/2026 17:59 UTC", "must be"),
        ("10/11/12 17:59:00 UTC", "must be"),
        ("2026-02-30 17:59 UTC", "must be"),
        ("2026-12-24 05:59:00 +0100 garbage", "must be"),
        ("yesterday", "must be"),
        ("", "must be"),
    ];
    for (text, words) in refusals {
        assert!(parse_instant(text).expect_err(text).contains(words), "{text}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(5), cases: 64, ..ProptestConfig::default() })]

    #[test]
    fn an_offset_is_never_dropped(second in 0..4_000_000_000i64, quarters in -48..56i32, gap in " ?") {
        let instant = Timestamp::from_second(second + 86_400).unwrap();
        let zone = jiff::tz::Offset::from_seconds(quarters * 900).unwrap().to_time_zone();
        let text = instant.to_zoned(zone).strftime(&format!("%Y-%m-%d %H:%M:%S{gap}%:z")).to_string();
        prop_assert_eq!(parse_instant(&text), Ok(instant));
    }

    #[test]
    fn a_schedule_that_is_accepted_has_a_next_run(cron in "(([0-9]{1,2}|[*])(-[0-9])?(/[0-9])? ){5}") {
        let now = Timestamp::from_second(1_800_000_000).unwrap();
        let next = Cron::parse(&cron).map(|cron| cron.next_after(now, &Zone::default()));
        prop_assert!(next.map_or_else(|advice| !advice.is_empty(), |next| next > Some(now)));
    }
}

#[test]
fn retention_is_a_period_and_never_a_bare_m() {
    let days =
        |value| check(backup("retention", value)).map(|it| it.backup.unwrap().retention.as_secs_f64() / 86_400.0);
    let cases = [
        (json!(null), 30.0),
        (json!("36h"), 1.5),
        (json!("4w"), 28.0),
        (json!("7 Days"), 7.0),
        (json!("6 months"), 186.0),
        (json!("1y"), 366.0),
    ];
    for (value, expected) in cases {
        assert_eq!(days(value), Ok(expected));
    }
    for bad in
        [json!(30), json!("30"), json!("6m"), json!("6 M"), json!("0d"), json!("-1d"), json!("11y"), json!("forever")]
    {
        assert!(days(bad).unwrap_err().starts_with("spec.backup.retention must be a period"));
    }
}

#[test]
fn the_archives_delay_is_read_as_people_write_it() {
    let seconds = |value| check(backup("archiveDelay", value)).map(|it| it.backup.unwrap().archive_delay.as_secs());
    for (text, expected) in [("", 2), ("2s", 2), (" 30 Seconds ", 30), ("1m30s", 90), ("5000ms", 5), ("10 min", 600)] {
        assert_eq!(seconds(json!(text)), Ok(expected), "{text}");
    }
    for bad in ["1s", "30", "11m", "-5s", "soon"] {
        assert!(seconds(json!(bad)).unwrap_err().starts_with("spec.backup.archiveDelay must be a duration"), "{bad}");
    }
}

#[test]
fn an_azure_address_may_name_its_account() {
    check(backup("repository", json!({"url": "az://backups@acme/shop"}))).unwrap();
}

#[test]
fn a_refusal_names_the_field_and_quotes_no_address() {
    let repository =
        |fields: Value, field: &str| (backup("repository", fields), format!("spec.backup.repository{field} "));
    let other = |spec, field: &str| (spec, format!("spec.{field} "));
    let schedule = json!({"name": "a", "cron": "@daily"});
    let as_of = |url, time, if_empty| json!({"bootstrap": {"restore": {"repository": {"url": url}, "asOf": time, "ifEmpty": if_empty}}});
    let cases = [
        repository(json!({}), ""),
        repository(json!({"url": "s3://a", "volumeClaim": "b"}), ""),
        repository(json!({"url": "https://backups/shop"}), ".url"),
        repository(json!({"url": "s3://key:hunter2@backups"}), ".url"),
        repository(json!({"url": "s3://backups/../shop"}), ".url"),
        repository(json!({"url": "s3://"}), ".url"),
        repository(json!({"url": "s3://backups@acme"}), ".url"),
        repository(json!({"url": "az://key:hunter2@acme"}), ".url"),
        repository(json!({"url": "s3://a", "endpoint": "s3.example.com"}), ".endpoint"),
        repository(json!({"url": "s3://a", "endpoint": "https://key:hunter2@example.com"}), ".endpoint"),
        repository(json!({"url": "s3://a", "credentialsSecret": "My Secret"}), ".credentialsSecret"),
        repository(json!({"url": "gs://a", "checksum": "SHA256"}), ".checksum"),
        repository(json!({"volumeClaim": "a", "endpoint": "https://example.com"}), ".endpoint"),
        other(backup("schedules", json!([schedule, schedule])), "backup.schedules[1].name"),
        other(
            backup("schedules", json!([{"name": "a", "cron": "@daily", "timeZone": "Local"}])),
            "backup.schedules[0].timeZone",
        ),
        repository(json!({"url": "gs://a", "kmsKey": "alias/a"}), ".kmsKey"),
        repository(json!({"url": "s3://a", "kmsKey": "alias/a\r\nx: hunter2"}), ".kmsKey"),
        other(backup("keep", json!({"weekly": -1})), "backup.keep.weekly"),
        other(backup("keep", json!({"held": vec!["a"; 101]})), "backup.keep.held"),
        other(as_of("gs://a", "2026-12-24 17:59Z", "Fail"), "bootstrap.restore.asOf"),
        other(as_of("s3://a", "2026-12-24 17:59", "Fail"), "bootstrap.restore.asOf"),
        other(as_of("s3://a", "", "Fail"), "bootstrap.restore.asOf"),
        other(as_of("s3://a", "2026-12-24 17:59Z", "Initialize"), "bootstrap.restore.ifEmpty"),
        other(
            json!({"backup": {"repository": {"url": "s3://a"}}, "bootstrap": {"restore": {"asOf": "2026-12-24 17:59Z"}}}),
            "backup.repository",
        ),
        other(backup("verify", json!({"cron": "weekly"})), "backup.verify.cron"),
        other(json!({"serviceAccount": {"annotations": {"a b": ""}}}), "serviceAccount.annotations.a b"),
        other(json!({"bootstrap": {"initdb": {}, "clone": {"cluster": "a"}}}), "bootstrap"),
        other(json!({"bootstrap": {"restore": {}}}), "bootstrap.restore.repository"),
    ];
    for (spec, field) in cases {
        let message = check(spec.clone()).expect_err(&spec.to_string());
        assert!(message.starts_with(&field) && !message.contains("hunter2"), "{spec}: {message}");
    }
}

#[test]
fn a_restore_from_the_clusters_own_url_gets_its_credentials() {
    let from = |repository: Value| {
        let mut spec =
            backup("repository", json!({"url": "s3://backups/shop/", "credentialsSecret": "bucket", "region": ""}));
        spec["bootstrap"] = json!({"restore": {"repository": repository}});
        let Source::Restore(restore) = check(spec).unwrap().source else { panic!() };
        (restore.repository.location, restore.repository.credentials_secret)
    };
    let own = (Location::Url("s3://backups/shop".into()), Some("bucket".to_owned()));
    assert_eq!([json!(null), json!({"url": "s3://backups/shop"})].map(from), [own.clone(), own]);
    assert_eq!(from(json!({"url": "s3://other"})), (Location::Url("s3://other".into()), None));
}

#[test]
fn a_restore_has_one_target_and_a_blank_one_is_not_the_latest() {
    let restore =
        |spec: Value| howdah_contract::restore::check(&serde_json::from_value::<PostgresRestoreSpec>(spec).unwrap());
    let target = |target| {
        restore(json!({"cluster": "a", "into": "b", "target": target}))
            .map(|it| it.0.target)
            .map_err(|it| it.to_string())
    };
    assert_eq!(target(json!(null)), Ok(Target::Latest));
    assert!(target(json!({})).unwrap_err().starts_with("spec.target names nothing"));
    assert_eq!(target(json!({"lsn": "1/a0"})), Ok(Target::Lsn(0x1_0000_00a0)));
    assert_eq!([json!({"xid": 742}), json!({"xid": "742"})].map(target), [Ok(Target::Xid(742)), Ok(Target::Xid(742))]);
    assert_eq!(target(json!({"restorePoint": "it's $(x)"})), Ok(Target::RestorePoint("it's $(x)".into())));
    for field in ["time", "lsn", "xid", "restorePoint", "backup"] {
        assert!(target(json!({field: ""})).unwrap_err().starts_with(&format!("spec.target.{field} ")));
    }
    assert!(target(json!({"xid": 742, "lsn": "0/1"})).unwrap_err().contains("at most one"));

    let in_place =
        |keep: Value| restore(json!({"cluster": "a", "inPlace": {"incarnation": "i", "keepOldVolumes": keep}}));
    for (keep, seconds) in [(json!(null), 86_400), (json!(0), 0), (json!("0s"), 0), (json!("30m"), 1800)] {
        let expected = Destination::InPlace { incarnation: "i".into(), keep: Duration::from_secs(seconds) };
        assert_eq!(in_place(keep).unwrap().1, expected);
    }
    assert!(in_place(json!(24)).is_err());
    assert!(restore(json!({"cluster": "a"})).is_err() && restore(json!({"cluster": "a", "into": "a"})).is_err());
}

#[test]
fn fields_that_the_api_would_drop_are_found() {
    let spec = json!({"storage": {"sise": 1}, "podTemplate": {"x": 1}, "backup": {"schedules": [{"when": 1}]}});
    let mut unknown = unknown_spec_fields(&spec);
    unknown.sort();
    assert_eq!(unknown, [".backup.schedules[0].when", ".storage.sise"]);
}
