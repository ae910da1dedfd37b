use std::sync::Arc;

use howdah_contract::pod::PEER_NAME;
use howdah_contract::pod::secret::server_name;
use howdah_planner::model::kind::Kind::Secret;
use howdah_planner::model::stored::SecretData;
use jiff::SignedDuration;
use k8s_openapi::ByteString;
use rustls::RootCertStore;
use rustls::client::WebPkiServerVerifier;
use rustls::client::danger::ServerCertVerifier;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::server::WebPkiClientVerifier;
use serde_json::json;

use crate::replacements::lose;
use crate::world::{NOTHING, World};

fn files(world: &World) -> SecretData {
    world.snapshot.secret("shop-certificates".into())
}

/// Whether the holder of `trusting` accepts the certificate: from a server of that name, or else from a client.
fn accepts(world: &World, trusting: &SecretData, certificate: &str, server: Option<&str>) -> bool {
    howdah_proto::install_crypto();
    let provider = rustls::crypto::CryptoProvider::get_default().unwrap().clone();
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(trusting["ca.crt"].as_bytes()).map(Result::unwrap));
    let (roots, der) = (Arc::new(roots), CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap());
    let now = UnixTime::since_unix_epoch(world.snapshot.now.as_duration().unsigned_abs());
    match server {
        Some(name) => {
            let verifier = WebPkiServerVerifier::builder_with_provider(roots, provider).build().unwrap();
            verifier.verify_server_cert(&der, &[], &name.try_into().unwrap(), &[], now).is_ok()
        }
        None => WebPkiClientVerifier::builder_with_provider(roots, provider)
            .build()
            .unwrap()
            .verify_client_cert(&der, &[], now)
            .is_ok(),
    }
}

#[test]
fn each_certificate_is_good_for_its_own_job_in_its_own_cluster() {
    let world = World::healthy(1);
    let (own, app) = (files(&world), world.snapshot.secret("shop-app".into()));
    for host in ["shop-rw", "shop-ro.sales", "shop-r.sales.svc", "shop-1-0.shop-pods.sales.svc.corp.example"] {
        assert!(accepts(&world, &app, &own["tls.crt"], Some(host)), "{host}");
    }
    assert!(accepts(&world, &own, &own["peer.crt"], Some(PEER_NAME)));
    assert!(accepts(&world, &own, &own["peer.crt"], None));
    assert!(!accepts(&world, &own, &own["tls.crt"], None));
    assert!(!accepts(&world, &files(&World::healthy(1)), &own["peer.crt"], None));
}

#[test]
fn every_key_is_on_the_curve_with_the_cheapest_handshake() {
    let world = World::healthy(1);
    let (own, authority) = (files(&world), world.snapshot.secret("shop-ca".into()));
    for key in [&own["tls.key"], &own["peer.key"], &authority["ca.key"]] {
        assert_eq!(rcgen::KeyPair::from_pem(key).unwrap().algorithm(), &rcgen::PKCS_ECDSA_P256_SHA256);
    }
}

#[test]
fn certificates_are_renewed_long_before_they_expire() {
    let mut world = World::healthy(1);
    let old = files(&world);
    world.snapshot.now += SignedDuration::from_hours(24 * 182);
    world.settle();
    // The operator may leave on the last day before a renewal, and stay away for 18 months.
    let mut deserted = world.clone();
    deserted.snapshot.now += SignedDuration::from_hours(24 * 547);
    assert!(files(&world) == old && accepts(&deserted, &old, &old["peer.crt"], None));

    world.snapshot.now += SignedDuration::from_hours(24);
    assert_eq!(world.settle(), ["patch Secret shop-certificates"]);
    world.snapshot.now += SignedDuration::from_hours(24 * 548);
    assert!(!accepts(&world, &old, &old["peer.crt"], None));
    assert!(accepts(&world, &old, &files(&world)["peer.crt"], None));
}

#[test]
fn a_lost_ca_is_replaced_in_steps_that_each_trust_the_last() {
    let mut world = World::healthy(1);
    let first = files(&world);
    world.remove(Secret, "shop-ca");
    for _ in 0..3 {
        let before = files(&world);
        assert_ne!(world.settle(), NOTHING);
        let after = files(&world);
        assert!(
            accepts(&world, &before, &after["peer.crt"], None) && accepts(&world, &after, &before["peer.crt"], None)
        );
        world.snapshot.now += SignedDuration::from_mins(61);
    }
    assert_eq!(world.settle(), NOTHING);
    assert!(!accepts(&world, &files(&world), &first["peer.crt"], None));
}

#[test]
fn a_replacement_gets_its_name_into_the_certificate_and_hurries_no_change_of_ca() {
    for minutes in [None, Some(0), Some(61)] {
        let mut world = World::healthy(3);
        if let Some(minutes) = minutes {
            world.remove(Secret, "shop-ca");
            world.settle();
            world.snapshot.now += SignedDuration::from_mins(minutes);
            world.settle();
        }
        let before = files(&world);
        lose(&mut world, 2, 15);
        world.settle();
        let after = files(&world);
        assert_eq!(after["ca.crt"], before["ca.crt"]);
        assert!(accepts(&world, &before, &after["peer.crt"], None));
        if minutes == Some(0) {
            world.snapshot.now += SignedDuration::from_mins(61);
            world.settle();
        }
        assert!(accepts(&world, &after, &files(&world)["tls.crt"], Some("shop-12-0.shop-pods")), "{minutes:?}");
    }
}

#[test]
fn the_password_survives_the_loss_of_either_secret() {
    let mut world = World::healthy(1);
    let app = world.snapshot.secret("shop-app".into());
    for name in ["shop-app", "shop-passwords", "shop-app"] {
        world.remove(Secret, name);
        world.settle();
        assert_eq!(world.snapshot.secret("shop-app".into()), app);
    }
}

#[test]
fn a_chosen_password_stays_text_in_uris() {
    let mut world = World::healthy(1);
    world.edit(Secret, "shop-passwords", json!({"data": {"app": ByteString(br"a:b@c/\&".into())}}));
    world.settle();
    let app = world.snapshot.secret("shop-app".into());
    assert_eq!(app["fqdn-uri"], "postgresql://app:a%3Ab%40c%2F%5C%26@shop-rw.sales.svc.corp.example:5432/app");
    assert_eq!(app["pgpass"], "shop-rw:5432:app:app:a\\:b@c/\\\\&\n");
}

fn shown(files: &SecretData) -> &str {
    if files["user.crt"].is_empty() { &files["tls.crt"] } else { &files["user.crt"] }
}

/// Lets so many minutes pass. At each, what pods had a minute ago and what they have now trust each other.
fn pass_minutes(world: &mut World, minutes: u32) {
    for minute in 0..minutes {
        let before = files(world);
        world.snapshot.now += SignedDuration::from_mins(1);
        world.settle();
        let after = files(world);
        for (trusting, holder) in [(&before, &after), (&after, &before)] {
            assert!(accepts(world, trusting, &holder["peer.crt"], None), "minute {minute}");
            let roots =
                SecretData::from([("ca.crt".into(), format!("{}{}", trusting["ca.crt"], trusting["user-ca.crt"]))]);
            let names = server_name(&trusting["user-ca.crt"])
                .map_or(vec!["shop-rw", "db.example.com", "a.example.org"], |it| vec![it]);
            assert!(names.into_iter().any(|name| accepts(world, &roots, shown(holder), Some(name))), "minute {minute}");
        }
    }
}

#[test]
fn with_lifetimes_of_minutes_one_ca_follows_another_and_expiry_is_no_obstacle() {
    let mut world = World::healthy_with(
        1,
        json!({"tls": {"lifetime": "8m", "caLifetime": "16m", "extraHosts": ["DB.example.com"]}}),
    );
    let first = files(&world);
    pass_minutes(&mut world, 30);
    assert!(!files(&world)["ca.crt"].contains(&first["ca.crt"]));
    world.snapshot.now += SignedDuration::from_hours(1);
    world.settle();
    assert!(accepts(&world, &files(&world), &files(&world)["tls.crt"], Some("db.example.com")));
}

/// The key, the certificate and its root.
fn issue(until_year: i32) -> [String; 3] {
    issue_for(&new_root(), &["shop-rw"], until_year)
}

fn new_root() -> rcgen::CertifiedIssuer<'static, rcgen::KeyPair> {
    let mut root = rcgen::CertificateParams::new([]).unwrap();
    root.distinguished_name.push(rcgen::DnType::CommonName, rand::random::<u64>().to_string());
    root.is_ca = rcgen::IsCa::Ca(rcgen::BasicConstraints::Unconstrained);
    rcgen::CertifiedIssuer::self_signed(root, rcgen::KeyPair::generate().unwrap()).unwrap()
}

fn issue_for(root: &rcgen::CertifiedIssuer<rcgen::KeyPair>, names: &[&str], until_year: i32) -> [String; 3] {
    let names: Vec<String> = names.iter().map(|name| name.to_string()).collect();
    let (mut leaf, key) = (rcgen::CertificateParams::new(names).unwrap(), rcgen::KeyPair::generate().unwrap());
    leaf.not_after = rcgen::date_time_ymd(until_year, 1, 1);
    [key.serialize_pem(), leaf.signed_by(&key, root).unwrap().pem(), root.pem()]
}

fn supply(world: &mut World, [key, certificate, root]: [&str; 3]) {
    world.supply("own", &[("tls.key", key), ("tls.crt", certificate), ("ca.crt", root)]);
}

#[test]
fn the_users_certificate_is_trusted_before_it_is_shown_and_until_it_is_gone() {
    let mut world = World::healthy(1);
    world.edit_spec(json!({"tls": {"serverSecret": "own"}}));
    for [key, certificate, root] in [issue(2040), issue(2040)] {
        supply(&mut world, [&key, &certificate, &root]);
        pass_minutes(&mut world, 7);
        let roots = format!("# name: shop-rw\n{root}");
        assert_eq!((shown(&files(&world)), &files(&world)["user-ca.crt"]), (certificate.as_str(), &roots));
        assert!(accepts(&world, &world.snapshot.secret("shop-app".into()), &certificate, Some("shop-rw")));
    }
    world.edit_spec(json!({"tls": null}));
    pass_minutes(&mut world, 7);
    assert_eq!([&files(&world)["user.key"], &files(&world)["user-ca.crt"]], ["", ""]);
}

#[test]
fn standbys_check_a_name_of_the_users_certificate_that_a_renewal_keeps() {
    let (mut world, root) = (World::healthy(1), new_root());
    world.edit_spec(json!({"tls": {"serverSecret": "own"}}));
    for (names, expected) in [
        (&["localhost", "db.example.com", "*.longer.example.com"][..], "db.example.com"),
        (&["another.example.com", "db.example.com"], "db.example.com"),
        (&["*.example.org"], "howdah.example.org"),
    ] {
        let [key, certificate, root] = issue_for(&root, names, 2040);
        supply(&mut world, [&key, &certificate, &root]);
        pass_minutes(&mut world, 7);
        assert_eq!(shown(&files(&world)), certificate);
        assert_eq!(server_name(&files(&world)["user-ca.crt"]), Some(expected));
        assert_eq!(server_name(&world.snapshot.secret("shop-app".into())["ca.crt"]), None);
    }
}

#[test]
fn a_certificate_that_would_not_work_is_not_shown() {
    let ([key, certificate, root], other, old) = (issue(2040), issue(2040), issue(2020));
    let mut world = World::healthy(1);
    world.edit_spec(json!({"tls": {"serverSecret": "own"}}));
    for (entries, words) in [
        ([&*other[0], &certificate, &root], "tls.key is not the key"),
        ([&key, &certificate, &other[2]], "Put the self-signed root in ca.crt"),
        ([&key, "text", &root], "has no certificate"),
        ([&old[0], &old[1], &old[2]], "has expired"),
    ] {
        supply(&mut world, entries);
        assert_eq!(world.settle(), NOTHING);
        world.expect(howdah_crds::status::ConditionType::Stalled, "True InvalidSpec", words);
    }
}
