use howdah_contract::report::{Problem, ProblemKind, Provisioned};
use howdah_crds::status::ConditionType::{Healthy, Ready, Stalled};
use howdah_planner::model::kind::Kind::Secret;
use k8s_openapi::ByteString;
use serde_json::{Value, json};

use crate::world::{NOTHING, World};

impl World {
    /// The primary has carried out what it was last told.
    pub fn provision(&mut self, problems: Vec<Problem>) {
        self.settle();
        let revision = self.config().provision.revision;
        self.answer(1).provisioned = Some(Provisioned { revision, problems });
        self.settle();
    }

    pub fn supply(&mut self, name: &str, entries: &[(&str, &str)]) {
        let data: Value = entries.iter().map(|(key, text)| (*key, json!(ByteString(text.as_bytes().into())))).collect();
        self.add(Secret, name, json!({"data": data}));
    }

    fn password(&self, secret: &str) -> String {
        self.snapshot.secret(secret.into())["password"].clone()
    }
}

fn with_roles(roles: Value) -> World {
    let mut world = World::healthy(1);
    world.edit_spec(json!({"roles": roles}));
    world.provision(vec![]);
    world
}

#[test]
fn a_password_changes_only_with_its_revision() {
    let mut world = with_roles(json!([{"name": "a"}]));
    let (app, mut last) = (world.password("shop-app"), world.password("shop-a"));
    for (roles, changes) in [
        (json!([{"name": "a", "createdb": true}]), false),
        (json!([{"name": "a", "passwordRevision": 1}]), true),
        (json!([]), false),
        (json!([{"name": "a"}]), false),
        (json!([{"name": "a", "passwordRevision": 1}]), false),
        (json!([{"name": "a", "passwordRevision": 2}]), true),
    ] {
        world.edit_spec(json!({"roles": roles}));
        world.settle();
        assert_eq!(std::mem::replace(&mut last, world.password("shop-a")) != last, changes, "{roles}");
    }
    assert_eq!(world.password("shop-app"), app);
}

#[test]
fn a_supplied_secret_is_awaited_outlived_and_never_written() {
    let mut world =
        with_roles(json!([{"name": "a", "passwordSecret": "shop-a"}, {"name": "b", "passwordSecret": "shop-a"}]));
    world.expect(Healthy, "False Provisioning", "spec.roles[a] waits for a Secret shop-a");
    world.expect(Ready, "True Serving", "");
    world.supply("shop-a", &[("username", "a"), ("password", "given\n")]);
    let given = world.get(Secret, "shop-a").clone();
    world.provision(vec![]);
    world.expect(Healthy, "True AllInstancesReady", "");
    assert_eq!((world.password("shop-b"), world.get(Secret, "shop-a")), ("given".to_owned(), &given));

    world.remove(Secret, "shop-a");
    assert_eq!((world.settle(), world.password("shop-b")), (vec![], "given".to_owned()));
    world.supply("shop-a", &[("username", "a"), ("password", "given")]);
    world.edit_spec(json!({"roles": [{"name": "a", "absent": true}, {"name": "b", "absent": true}]}));
    world.settle();
    assert_eq!(world.names(Secret), ["shop-a", "shop-app", "shop-ca", "shop-certificates", "shop-passwords"]);
    assert_eq!(Vec::from_iter(world.snapshot.secret("shop-passwords".into()).into_keys()), ["app"]);
}

#[test]
fn a_strangers_secret_holds_up_only_its_own_role() {
    let mut world = World::healthy(1);
    world.supply("shop-a", &[("token", "theirs")]);
    world.edit_spec(json!({"roles": [{"name": "a"}, {"name": "b"}]}));
    assert!(!world.settle().iter().any(|write| write.ends_with("shop-a")));
    world.expect(Stalled, "True NameTaken", "secretName");
    assert_eq!(world.password("shop-b").len(), 32);
}

#[test]
fn any_name_gets_a_secret_and_no_two_share_one() {
    let names = ["a_b", "Big Name", "é", "ü", "-", &"x".repeat(63)];
    let mut world = with_roles(names.iter().map(|name| json!({"name": name})).collect());
    world.expect(Healthy, "True AllInstancesReady", "");
    for name in names {
        let secrets = world.names(Secret).into_iter();
        let mut own =
            secrets.filter(|it| world.snapshot.secret(it.clone()).get("username").is_some_and(|it| it == name));
        assert!(
            own.next()
                .is_some_and(|it| it.split('-').all(|part| part.chars().all(|c| matches!(c, 'a'..='z' | '0'..='9')))
                    && !it.ends_with('-')),
            "{name}"
        );
    }
    world.edit_spec(json!({"roles": [{"name": "a_b"}, {"name": "A B"}]}));
    world.settle();
    world.expect(Stalled, "True InvalidSpec", "shop-a-b, whose name is taken: set its secretName");
}

#[test]
fn what_the_primary_refuses_stalls_and_what_it_awaits_does_not() {
    let mut world = with_roles(json!([{"name": "a"}]));
    let problem = |kind: ProblemKind| vec![Problem { kind: kind.into(), message: "spec.roles[a] is odd".into() }];
    world.provision(problem(ProblemKind::Retrying));
    world.expect(Healthy, "False Provisioning", "is odd");
    world.expect(Stalled, "False NotStalled", "");
    world.provision(problem(ProblemKind::BadSpec));
    world.expect(Stalled, "True InvalidSpec", "is odd");
    world.provision(vec![]);
    world.answer(1).provisioned = None;
    assert_eq!(world.settle(), NOTHING);
    world.expect(Healthy, "True AllInstancesReady", "");
}

#[test]
fn a_slot_makes_the_wal_logical_for_good() {
    let mut world = World::healthy(1);
    for databases in [json!([{"name": "app", "slots": [{"name": "feed"}]}]), json!([])] {
        world.edit_spec(json!({"databases": databases}));
        world.settle();
        assert_eq!(world.config().tuning.parameters["wal_level"], "logical");
    }
}

#[test]
fn a_secret_leads_to_the_database_that_its_role_works_in() {
    let mut world = World::healthy(1);
    let roles = ["billing", "clerk", "reader", "other"].map(|name| json!({"name": name}));
    let more = [json!({"name": "deploy", "memberOf": ["clerk"]}), json!({"name": "named", "database": "billing"})];
    let databases = json!([
        {"name": "scratch"}, {"name": "archive", "owner": "billing"}, {"name": "billing", "readers": ["clerk", "reader"]},
        {"name": "ledger", "owner": "clerk"},
    ]);
    world.edit_spec(json!({"roles": ([&roles[..], &more].concat()), "databases": databases}));
    world.provision(vec![]);
    let secret = |role| world.snapshot.secret(format!("shop-{role}"));
    let found =
        ["app", "billing", "clerk", "deploy", "reader", "other", "named"].map(|it| secret(it)["dbname"].clone());
    assert_eq!(found, ["app", "billing", "ledger", "ledger", "billing", "app", "billing"]);

    let reader = secret("reader");
    let uri = |service| format!("postgresql://reader:{}@shop-{service}.sales:5432/billing", reader["password"]);
    assert_eq!([&reader["uri"], &reader["ro-uri"], &reader["ro-host"]], [&uri("rw"), &uri("ro"), "shop-ro"]);
    assert_eq!(reader["node-uri"], uri("rw") + "?sslmode=no-verify");
    assert_eq!(reader["ro-tls-uri"], uri("ro") + "?sslmode=require");
    assert!(!reader.keys().any(|key| key.starts_with("pooler")));
}
