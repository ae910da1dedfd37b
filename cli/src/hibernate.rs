//! `hibernate` and `wake`, which set `spec.hibernate`.

use anyhow::{Context, Result, bail};
use howdah_crds::status::ConditionType;
use serde_json::{Value, json};

use crate::consent::Consent;
use crate::kubectl::{CLUSTERS, Kubectl, Object};
use crate::output::{Format, note};
use crate::snapshot::Snapshot;
use crate::subject;
use crate::wait::{AN_HOUR, Look, Outcome, Waiting};

/// Flux undoes what a manager has written whose name starts with `kubectl`, and leaves others' fields alone.
const MANAGER: &str = "--field-manager=howdah-plugin";
const LAST_APPLIED: &str = "kubectl.kubernetes.io/last-applied-configuration";

#[derive(clap::Args)]
pub struct Hibernate {
    #[command(flatten)]
    subject: subject::Cluster,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(clap::Args)]
pub struct Wake {
    #[command(flatten)]
    subject: subject::Cluster,
    #[command(flatten)]
    waiting: Waiting,
}

impl Hibernate {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let snapshot = self.subject.find(kubectl).await?;
        snapshot.ensure_not_paused()?;
        if !snapshot.resource.spec.hibernate {
            ensure_it_holds(kubectl, &snapshot, true).await?;
            self.consent.ask(&snapshot, "All instances and scheduled backups stop. The volumes stay.")?;
        }
        set(kubectl, format, &snapshot, &self.waiting, true).await
    }
}

impl Wake {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let snapshot = self.subject.find(kubectl).await?;
        snapshot.ensure_not_paused()?;
        if snapshot.resource.spec.hibernate {
            ensure_it_holds(kubectl, &snapshot, false).await?;
        }
        set(kubectl, format, &snapshot, &self.waiting, false).await
    }
}

async fn set(kubectl: &Kubectl, format: Format, snapshot: &Snapshot, waiting: &Waiting, hibernate: bool) -> Result<()> {
    let cluster = &snapshot.name;
    if snapshot.resource.spec.hibernate != hibernate {
        let patch = format!("--patch={}", json!({"spec": {"hibernate": hibernate.then_some(true)}}));
        kubectl.command(["patch", CLUSTERS, cluster, "--type=merge", MANAGER, &patch]).output().await?;
    }
    let look = async || Ok(progress(&snapshot.again(kubectl).await?, hibernate));
    let finished = waiting.maybe(kubectl, cluster, AN_HOUR, look).await?.is_some();
    let state = match (hibernate, finished) {
        (true, true) => "hibernates",
        (true, false) => "is stopping",
        (false, true) => "is awake",
        (false, false) => "is starting",
    };
    Outcome { cluster, instance: None, finished, message: format!("{cluster} {state}.") }.show(format)
}

/// A cluster that a sync starts again at once would have had an outage for nothing.
async fn ensure_it_holds(kubectl: &Kubectl, snapshot: &Snapshot, hibernate: bool) -> Result<()> {
    let (cluster, found) = (&snapshot.name, kubectl.get(&[CLUSTERS, &snapshot.name, "--show-managed-fields"]).await?);
    match undoer(found.first().context("the cluster has been deleted")?, hibernate) {
        None => {}
        Some("Helm") => {
            note(format!("Warning: the chart of {cluster} sets spec.hibernate, and its next upgrade may undo this."))
        }
        Some(tool) => bail!(
            "{tool} would undo this, because it sets spec.hibernate of {cluster} from Git. Make it {hibernate} there, or \
             take it out so that this verb holds. While the sync is suspended: kubectl patch pgc {cluster} --type merge \
             -p '{}'",
            json!({"spec": {"hibernate": hibernate}})
        ),
    }
    Ok(())
}

/// The tool whose source says otherwise. None of them touches a field that its source leaves out.
fn undoer(cluster: &Value, hibernate: bool) -> Option<&'static str> {
    let notes = &cluster["metadata"]["annotations"];
    let applied: Value =
        notes[LAST_APPLIED].as_str().and_then(|json| serde_json::from_str(json).ok()).unwrap_or_default();
    // Argo CD's usual apply leaves this note. With `Replace` it writes the whole object.
    let argo_differs = applied["spec"]["hibernate"] == !hibernate
        || hibernate
            && notes["argocd.argoproj.io/sync-options"]
                .as_str()
                .is_some_and(|options| options.contains("Replace=true"));
    let tools = [("argocd", "Argo CD"), ("kustomize-controller", "Flux"), ("helm", "Helm")];
    cluster.items("/metadata/managedFields").iter().find_map(|entry| {
        let (_, tool) = tools.into_iter().find(|(manager, _)| entry.text("/manager").starts_with(manager))?;
        (entry["fieldsV1"]["f:spec"]["f:hibernate"].is_object() || tool == "Argo CD" && argo_differs).then_some(tool)
    })
}

fn keeper(snapshot: &Snapshot) -> Option<&'static str> {
    let metadata = &snapshot.resource.metadata;
    let marks = || metadata.labels.iter().chain(&metadata.annotations).flatten().map(|(name, _)| name);
    let tools = [("argocd.argoproj.io/", "Argo CD"), ("toolkit.fluxcd.io/", "Flux"), ("meta.helm.sh/", "Helm")];
    tools.into_iter().find(|(domain, _)| marks().any(|mark| mark.contains(domain))).map(|(_, tool)| tool)
}

fn progress(now: &Snapshot, hibernate: bool) -> Look<()> {
    let is_stopped = now.instances().iter().all(|instance| now.pod(instance).is_none());
    if now.resource.spec.hibernate != hibernate {
        Look::Failed(format!("{} has set spec.hibernate back", keeper(now).unwrap_or("someone")))
    } else if now.is_current() && now.spec.hibernate != hibernate {
        Look::Failed(format!("the spec is not accepted. {}", now.news()))
    } else if now.is_current() && if hibernate { is_stopped } else { now.status.is(ConditionType::Ready) } {
        Look::Done(())
    } else {
        Look::Underway(now.news())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::sample::healthy;

    #[test]
    fn only_a_source_that_has_the_field_undoes_it() {
        let cluster = |manager: &str, field: &str, applied: Value| {
            let notes = json!({LAST_APPLIED: json!({"spec": {"hibernate": applied}}).to_string()});
            let managed = json!([{"manager": manager, "fieldsV1": {"f:spec": {field: {}}}}]);
            json!({"metadata": {"annotations": notes, "managedFields": managed}})
        };
        for (manager, field, applied, expected) in [
            ("argocd-controller", "f:storage", Value::Null, None),
            ("argocd-controller", "f:storage", json!(true), None),
            ("argocd-controller", "f:storage", json!(false), Some("Argo CD")),
            ("argocd-controller", "f:hibernate", Value::Null, Some("Argo CD")),
            ("kustomize-controller", "f:hibernate", Value::Null, Some("Flux")),
            ("kubectl-client-side-apply", "f:hibernate", json!(false), None),
        ] {
            assert_eq!(undoer(&cluster(manager, field, applied), true), expected, "{manager} {field}");
        }
    }

    #[test]
    fn an_edit_that_is_undone_or_refused_ends_the_wait() {
        let mut now = healthy().saying("Stalled", true, "InvalidSpec", "spec.image is bad.");
        now.resource.metadata.labels = Some([("kustomize.toolkit.fluxcd.io/name".into(), "apps".into())].into());
        assert_eq!(progress(&now, true), Look::Failed("Flux has set spec.hibernate back".into()));
        now.resource.spec.hibernate = true;
        assert_eq!(progress(&now, true), Look::Failed("the spec is not accepted. spec.image is bad.".into()));
    }
}
