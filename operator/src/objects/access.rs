//! The ServiceAccounts of agents and Jobs, and what each may do.

use std::collections::BTreeSet;

use howdah_contract::backup_settings::BackupSettings;
use howdah_contract::provision::Seed;
use howdah_contract::repository::Bootstrap;
use howdah_crds::names;
use howdah_crds::network_spec::Route;
use serde_json::{Value, json};

use super::Object;
use crate::kind::Kind;
use crate::view::View;

pub fn for_agents(view: &View) -> Vec<Object> {
    let name = view.name();
    let mut secrets: BTreeSet<String> =
        view.settings.backup.iter().flat_map(|backup| backup.repository.secrets()).cloned().collect();
    match view.bootstrap() {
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
    let wal_claims = view.everyone().filter(|it| view.has_wal_volume(it)).map(|it| names::wal_claim(&it.name));
    let claims = view.everyone().map(|instance| instance.name.clone()).chain(wal_claims);
    let rules = [
        rule("configmaps", [names::config_map(name), names::leadership(name)], &["get", "list", "watch"]),
        rule("configmaps", [names::leadership(name)], &["update", "patch"]),
        rule("configmaps", maps, &["get"]),
        rule("services", [view.service(Route::ReadWrite)], &["get", "patch"]),
        rule("pods", view.everyone().map(|instance| names::pod(&instance.name)), &["patch"]),
        rule("persistentvolumeclaims", claims, &["get", "patch"]),
        rule("secrets", secrets, &["get"]),
    ];
    // An instance keeps an earlier account until its turn to get a new pod.
    let templates = view.everyone().filter_map(|it| it.set.as_ref()?.spec.as_ref()?.template.spec.as_ref());
    let pods = view.everyone().filter_map(|it| it.pod.as_ref()?.spec.as_ref());
    let earlier = templates.chain(pods).filter_map(|spec| spec.service_account_name.clone());
    grant(view, &view.account(), earlier.collect(), name, rules)
}

pub fn for_jobs(view: &View, backup: &BackupSettings) -> Vec<Object> {
    let own = |resources: &[&str], verbs: &[&str]| {
        Some(json!({"apiGroups": ["howdah.dev"], "resources": resources, "verbs": verbs}))
    };
    let rules = [
        own(&["postgresbackups"], &["create", "get", "list", "delete"]),
        own(&["postgresbackups/status", "postgresrestores/status"], &["patch"]),
        rule("configmaps", [names::drills(view.name())], &["get", "patch"]),
        rule("secrets", backup.repository.secrets().cloned(), &["get"]),
    ];
    grant(view, &job_account(view, backup), BTreeSet::new(), &names::job_role(view.name()), rules)
}

pub fn job_account(view: &View, backup: &BackupSettings) -> String {
    backup.account.name.clone().unwrap_or_else(|| names::job_account(view.name()))
}

/// None without names, because such a rule would cover every object.
fn rule(resource: &str, names: impl IntoIterator<Item = String>, verbs: &[&str]) -> Option<Value> {
    let names: BTreeSet<String> = names.into_iter().collect();
    let rule = json!({"apiGroups": [""], "resources": [resource], "resourceNames": names, "verbs": verbs});
    (!names.is_empty()).then_some(rule)
}

fn grant(
    view: &View,
    account: &str,
    mut accounts: BTreeSet<String>,
    role: &str,
    rules: impl IntoIterator<Item = Option<Value>>,
) -> Vec<Object> {
    accounts.insert(account.to_owned());
    let subject = |name| json!({"kind": "ServiceAccount", "name": name, "namespace": view.snapshot.namespace});
    let binding = json!({
        "roleRef": {"apiGroup": "rbac.authorization.k8s.io", "kind": "Role", "name": role},
        "subjects": accounts.iter().map(subject).collect::<Value>(),
    });
    let rules = json!({"rules": rules.into_iter().flatten().collect::<Value>()});
    let rights = [(Kind::Role, rules), (Kind::RoleBinding, binding)];
    let rights = rights.map(|(kind, body)| Object::owned(view.snapshot, kind.named(role), body));
    service_account(view, account).into_iter().chain(rights).collect()
}

/// None for one that someone else made. Agents and Jobs may share one, which then has the annotations of both.
pub(super) fn service_account(view: &View, name: &str) -> Option<Object> {
    let key = Kind::ServiceAccount.named(name);
    let live = view.snapshot.objects.get(&key);
    if live.is_some_and(|live| !view.snapshot.owns(live)) {
        return None;
    }
    let jobs = view.settings.backup.iter().filter(|backup| job_account(view, backup) == name);
    let agents = (view.account() == name).then_some(&view.settings.account);
    let given: Vec<_> = jobs.map(|backup| &backup.account).chain(agents).flat_map(|it| &it.annotations).collect();

    let account = Object::owned(view.snapshot, key, json!({"automountServiceAccountToken": false}));
    Some(account.with_given(view.snapshot, given))
}
