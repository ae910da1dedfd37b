//! The ServiceAccounts of agents and Jobs, and what each may do.

use std::collections::BTreeSet;

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::provision::Seed;
use howdah_contract::repository::Bootstrap;
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use k8s_openapi::api::core::v1::ServiceAccount;
use k8s_openapi::api::rbac::v1::{PolicyRule, Role, RoleBinding, RoleRef, Subject};

use super::object::Object;
use crate::model::bootstrap;
use crate::model::instance::Instance;
use crate::model::kind::Kind;
use crate::model::labels::{COMPONENT_LABEL, is_pooler};
use crate::model::view::View;
use crate::template::identity;
use crate::template::parts::texts;

pub fn for_agents(view: &View) -> Vec<Object> {
    let (name, instances) = (view.name(), || view.instances.all());
    let mut secrets: BTreeSet<String> =
        view.settings.backup.iter().flat_map(|backup| backup.repository.secrets()).cloned().collect();
    match bootstrap::method(view) {
        Bootstrap::Restore(restore) => secrets.extend(restore.repository.secrets().cloned()),
        Bootstrap::Clone(clone) => secrets.extend([clone.certificate_secret]),
        Bootstrap::Import(import) => secrets.extend([import.connection_secret]),
        Bootstrap::InitdbIfNew | Bootstrap::Initdb | Bootstrap::Replica => {}
    }
    secrets.extend(view.settings.replica.iter().flat_map(|replica| replica.secrets()).cloned());
    secrets.insert(names::password_secret(name));
    let mut maps: BTreeSet<String> = view.settings.backup.iter().map(|_| names::drills(name)).collect();
    for seed in view.settings.provision.present_databases().flat_map(|database| &database.seeds) {
        match seed {
            Seed::ConfigMap(source) => maps.insert(source.name.clone()),
            Seed::Secret(source) => secrets.insert(source.name.clone()),
        };
    }
    let wal_pvcs = instances().filter(|instance| view.storage.has_wal_volume(instance)).map(Instance::wal_pvc_key);
    let pvcs = instances().map(Instance::pvc_key).chain(wal_pvcs).map(|key| key.name);
    let poolers = view.snapshot.all_own(Kind::Pod).filter(|(_, pod)| is_pooler(pod.label(COMPONENT_LABEL)));
    let pods = instances().map(|instance| names::pod(&instance.name)).chain(poolers.map(|(key, _)| key.name.clone()));
    let slices = named_rule("endpointslices", view.snapshot.slices.iter().cloned(), &["get", "patch"]);
    let rules = [
        named_rule("configmaps", [names::config_map(name), names::leadership(name)], &["get", "list", "watch"]),
        named_rule("configmaps", [names::leadership(name)], &["update", "patch"]),
        named_rule("configmaps", maps, &["get"]),
        named_rule("services", [view.service(Route::ReadWrite)], &["get", "patch"]),
        named_rule("pods", instances().map(|instance| names::pod(&instance.name)), &["patch"]),
        named_rule("pods/status", pods, &["get", "patch"]),
        slices.map(|rule| PolicyRule { api_groups: texts(["discovery.k8s.io"]), ..rule }),
        named_rule("persistentvolumeclaims", pvcs, &["get", "patch"]),
        named_rule("secrets", secrets, &["get"]),
    ];
    // An instance keeps an earlier account until it gets a new pod.
    let templates = instances().filter_map(|instance| instance.template()?.spec.as_ref());
    let pods = instances().filter_map(|instance| instance.pod.as_ref()?.spec.as_ref());
    let earlier = templates.chain(pods).filter_map(|spec| spec.service_account_name.clone());
    grant(view, &view.account(), earlier.collect(), name, rules)
}

pub fn for_jobs(view: &View, backup: &BackupSettings) -> Vec<Object> {
    let rules = [
        Some(rule("howdah.dev", &["postgresbackups"], &["create", "get", "list", "delete"])),
        Some(rule("howdah.dev", &["postgresbackups/status", "postgresrestores/status"], &["patch"])),
        named_rule("configmaps", [names::drills(view.name())], &["get", "patch"]),
        named_rule("configmaps", [names::config_map(view.name())], &["get"]),
        named_rule("secrets", backup.repository.secrets().cloned(), &["get"]),
    ];
    grant(view, &view.job_account(backup), BTreeSet::new(), &names::job_role(view.name()), rules)
}

fn rule(group: &str, resources: &[&str], verbs: &[&str]) -> PolicyRule {
    let owned = |all: &[&str]| all.iter().map(ToString::to_string).collect();
    PolicyRule {
        api_groups: texts([group]),
        resources: Some(owned(resources)),
        verbs: owned(verbs),
        ..PolicyRule::default()
    }
}

/// None without names, because such a rule would cover every object.
fn named_rule(resource: &str, names: impl IntoIterator<Item = String>, verbs: &[&str]) -> Option<PolicyRule> {
    let names = Vec::from_iter(BTreeSet::from_iter(names));
    (!names.is_empty()).then(|| PolicyRule { resource_names: Some(names), ..rule("", &[resource], verbs) })
}

fn grant(
    view: &View,
    account: &str,
    mut accounts: BTreeSet<String>,
    name: &str,
    rules: impl IntoIterator<Item = Option<PolicyRule>>,
) -> Vec<Object> {
    let snapshot = view.snapshot;
    accounts.insert(account.to_owned());
    let namespace = Some(snapshot.namespace.clone());
    let subject =
        |name| Subject { kind: "ServiceAccount".to_owned(), name, namespace: namespace.clone(), api_group: None };
    let role = Role { rules: Some(rules.into_iter().flatten().collect()), ..Role::default() };
    let binding = RoleBinding {
        role_ref: RoleRef {
            api_group: "rbac.authorization.k8s.io".to_owned(),
            kind: "Role".to_owned(),
            name: name.to_owned(),
        },
        subjects: Some(accounts.into_iter().map(subject).collect()),
        ..RoleBinding::default()
    };
    let rights = [
        Object::owned(snapshot, Kind::Role.named(name), role),
        Object::owned(snapshot, Kind::RoleBinding.named(name), binding),
    ];
    service_account(view, account).into_iter().chain(rights).collect()
}

/// None for one that someone else made.
fn service_account(view: &View, name: &str) -> Option<Object> {
    let (snapshot, key) = (view.snapshot, Kind::ServiceAccount.named(name));
    let account = ServiceAccount { automount_service_account_token: Some(false), ..ServiceAccount::default() };
    (!snapshot.is_foreign(&key))
        .then(|| Object::owned(snapshot, key, account).with_given(snapshot, identity::given_annotations(view, name)))
}
