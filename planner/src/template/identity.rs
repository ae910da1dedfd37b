//! Who an instance's pod runs as: its UID, and its identities towards a cloud and the API server.

use jiff::SignedDuration;

use crate::model::instance::Instance;
use crate::model::kind::Kind;
use crate::model::labels::{self, GIVEN_ANNOTATION, Labels, container};
use crate::model::naming::fingerprint;
use crate::model::snapshot::Snapshot;
use crate::model::stored::Stored;
use crate::model::view::View;

const NO_IDENTITY: &str = "none";
/// Webhooks read these annotations of a ServiceAccount when a pod is made, and never again. GKE's are read at each use.
const CLOUD_PREFIXES: [&str; 4] =
    ["eks.amazonaws.com/", "azure.workload.identity/", "cloud.google.com/", "pod-identity.alibabacloud.com/"];
/// The `postgres` user of the stock Debian image.
const DEFAULT_USER: i64 = 999;
/// By then the kubelet has renewed every pod's token.
const TOKEN_RENEWAL: SignedDuration = SignedDuration::from_hours(1);

pub fn user(view: &View) -> i64 {
    chosen_user(view).unwrap_or_else(|| default_user(view))
}

fn chosen_user(view: &View) -> Option<i64> {
    view.settings.pod_template["spec"]["securityContext"]["runAsUser"].as_i64()
}

/// The data belongs to the UID that made it.
pub fn default_user(view: &View) -> i64 {
    let status = &view.snapshot.status;
    let settled = match status.system_id {
        Some(_) => status.run_as_user.or(chosen_user(view).is_none().then_some(DEFAULT_USER)),
        None => None,
    };
    settled.or(view.snapshot.platform.assigned_user).unwrap_or(DEFAULT_USER)
}

/// Of the containers, only the agent talks to a repository.
pub(super) fn withheld_from_postgres() -> Labels {
    let containers = [container::INSTALL, container::POSTGRES, container::OLD_POSTGRES];
    labels::from_pairs([
        ("eks.amazonaws.com/skip-containers", &*containers.join(",")),
        ("azure.workload.identity/skip-containers", &containers.join(";")),
    ])
}

/// What the spec gives the ServiceAccount of this name. Agents and Jobs may share one, which then has the annotations of both.
pub fn given_annotations<'v>(view: &'v View, account: &str) -> Vec<(&'v String, &'v String)> {
    let jobs = view.settings.backup.iter().filter(|backup| view.job_account(backup) == account);
    let agents = (view.account() == account).then_some(&view.settings.account);
    jobs.map(|backup| &backup.account).chain(agents).flat_map(|account| &account.annotations).collect()
}

/// The value for [`CLOUD_ANNOTATION`], once this reconcile has written the ServiceAccount.
pub fn cloud(view: &View) -> String {
    let key = Kind::ServiceAccount.named(view.account());
    let mut annotations = view.snapshot.get(&key).map(Stored::all_annotations).unwrap_or_default();
    if !view.snapshot.is_foreign(&key) {
        let given_before = annotations.remove(GIVEN_ANNOTATION).unwrap_or_default();
        annotations.retain(|name, _| given_before.split_whitespace().all(|given| given != name));
        annotations
            .extend(given_annotations(view, &key.name).into_iter().map(|(name, value)| (name.clone(), value.clone())));
    }
    annotations.retain(|name, _| CLOUD_PREFIXES.iter().any(|prefix| name.starts_with(prefix)));
    if annotations.is_empty() { NO_IDENTITY.to_owned() } else { fingerprint(annotations) }
}

/// The same, unless the ServiceAccount was not seen.
pub fn known_cloud(view: &View) -> Option<String> {
    view.snapshot.objects.contains_key(&Kind::ServiceAccount.named(view.account())).then(|| cloud(view))
}

/// Whether a pod with this [`CLOUD_ANNOTATION`] lacks the identity. One that was taken away is no reason for a new pod.
pub fn lacks_cloud(view: &View, made_with: &str) -> bool {
    known_cloud(view).is_some_and(|wanted| wanted != NO_IDENTITY && wanted != made_with)
}

/// The ServiceAccount of an agent whose token may be of an earlier one of that name.
pub fn recreated_account<'a>(snapshot: &Snapshot, instance: &'a Instance) -> Option<&'a str> {
    if !instance.runs(container::AGENT) || instance.lost_since.is_some() {
        return None;
    }
    let pod = instance.pod.as_ref()?;
    let name = pod.spec.as_ref()?.service_account_name.as_deref()?;
    let created = snapshot.get(&Kind::ServiceAccount.named(name))?.created()?;
    let is_later = created > pod.metadata.creation_timestamp.as_ref()?.0;
    (is_later && snapshot.now.duration_since(created) < TOKEN_RENEWAL).then_some(name)
}
