//! `restart`, `rebuild`, `fence` and `unfence`. None of them edits the spec.

use anyhow::{Result, ensure};
use howdah_crds::durability::Durability;
use howdah_crds::names;
use howdah_crds::status::ConditionType;
use serde_json::Value;

use crate::consent::Consent;
use crate::kubectl::{Kubectl, Object};
use crate::output::{Format, listed};
use crate::snapshot::Snapshot;
use crate::wait::{A_DAY, AN_HOUR, Look, MINUTES, Outcome, Waiting};
use crate::{slots, subject};

/// The arguments of a verb that stops an instance.
#[derive(clap::Args)]
pub struct Stop {
    #[command(flatten)]
    subject: subject::Instance,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(clap::Args)]
pub struct Unfence {
    #[command(flatten)]
    subject: subject::Instance,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

impl Stop {
    pub async fn restart(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, named) = self.subject.find(kubectl).await?;
        let order = restart_order(&snapshot, named.as_deref())?;
        ensure!(
            self.waiting.wait || order.len() == 1,
            "--wait=false needs one instance, since each waits for the last"
        );
        let last = order.last().copied().unwrap_or_default();
        let consequence =
            format!("Restarting {} closes the connections there. {}", listed(&order), cost(&snapshot, last));
        self.consent.ask(&snapshot, consequence.trim_end())?;
        for instance in &order {
            let before = snapshot.again(kubectl).await?;
            restart_order(&before, named.as_deref())?;
            kubectl.delete("pod", &names::pod(instance)).await?;
            let look = async || {
                let now = snapshot.again(kubectl).await?;
                let is_new = now.pod(instance).map(Value::uid) != before.pod(instance).map(Value::uid);
                let awaited = if named.is_some() { &[*instance][..] } else { &order };
                Ok(working(&now, instance, is_new && awaited.iter().all(|other| now.works(other))))
            };
            self.waiting.maybe(kubectl, instance, AN_HOUR, look).await?;
        }
        let finished = self.waiting.wait;
        let message = format!("{} {}.", if finished { "Restarted" } else { "Restarting" }, listed(&order));
        Outcome { cluster: &snapshot.name, instance: named.as_deref(), finished, message }.show(format)
    }
}

/// The primary comes last, so that it hands over once.
fn restart_order<'a>(snapshot: &'a Snapshot, named: Option<&'a str>) -> Result<Vec<&'a str>> {
    let mut order = named.map_or_else(|| snapshot.instances(), |instance| vec![instance]);
    ensure!(!order.is_empty(), "{} has no instance yet. {}", snapshot.name, snapshot.news());
    for instance in &order {
        ensure_may_stop(snapshot, instance)?;
        ensure_may_run(snapshot, instance)?;
        ensure!(
            order.len() == 1 || snapshot.works(instance),
            "{instance} does not work, and the others are not restarted meanwhile. To restart it alone: \
             kubectl howdah restart {instance}"
        );
    }
    order.sort_by_key(|instance| snapshot.leads(instance));
    Ok(order)
}

fn ensure_may_stop(snapshot: &Snapshot, instance: &str) -> Result<()> {
    let is_held = snapshot.claims(instance).iter().any(|claim| claim.is_deleted());
    ensure!(!is_held, "the claim of {instance} was deleted, so its data would go with its pod. {}", snapshot.news());
    let is_busy = snapshot.status.restore.is_some() || snapshot.reason(ConditionType::Ready) == "Upgrading";
    ensure!(!is_busy, "{} is being restored or upgraded. Wait for the end of that.", snapshot.name);
    Ok(())
}

fn ensure_may_run(snapshot: &Snapshot, instance: &str) -> Result<()> {
    ensure!(!snapshot.spec.hibernate, "{0} hibernates. To start it: kubectl howdah wake {0}", snapshot.name);
    ensure!(!snapshot.is_fenced(instance), "{instance} is fenced. To start it: kubectl howdah unfence {instance}");
    Ok(())
}

/// What the absence of an instance means for clients.
fn cost(snapshot: &Snapshot, instance: &str) -> String {
    let left = snapshot.instances().into_iter().filter(|other| *other != instance && snapshot.works(other)).count();
    let copies = snapshot.record.as_ref().map_or(0, |record| record.voter_set.copies);
    if left == 0 && snapshot.works(instance) {
        "No other instance works, so the cluster is down meanwhile.".to_owned()
    } else if left < copies && snapshot.status.durability == Some(Durability::Strict) {
        "Too few instances are left to commit, so writes stop meanwhile.".to_owned()
    } else if snapshot.leads(instance) {
        format!("{instance} hands over to a standby. {}", slots::reported_risk(snapshot).unwrap_or_default())
    } else {
        String::new()
    }
}

fn working(now: &Snapshot, instance: &str, is_done: bool) -> Look<()> {
    if is_done && now.works(instance) && now.is_routed() {
        Look::Done(())
    } else if !now.instances().contains(&instance) {
        Look::Failed(format!("{instance} is no longer part of the cluster. See `kubectl howdah status {}`.", now.name))
    } else {
        Look::Underway(now.news())
    }
}

impl Stop {
    pub async fn rebuild(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, instance) = &self.subject.find_named(kubectl).await?;
        let primary = source(snapshot, instance)?;
        let consequence =
            format!("The volume of {instance} is deleted, and it copies {primary}. {}", cost(snapshot, instance));
        self.consent.ask(snapshot, consequence.trim_end())?;
        // A deletion cannot be taken back, and the answer may have been long in coming.
        let before = snapshot.again(kubectl).await?;
        source(&before, instance)?;
        for claim in before.claims(instance) {
            kubectl.delete("persistentvolumeclaim", claim.name()).await?;
        }
        let look = async || {
            let now = snapshot.again(kubectl).await?;
            let is_new = |claim: &&Value| before.claims(instance).iter().all(|old| old.uid() != claim.uid());
            let is_another = now.voter(instance) != before.voter(instance) && now.claims(instance).iter().all(is_new);
            Ok(working(&now, instance, is_another))
        };
        let finished = self.waiting.maybe(kubectl, instance, A_DAY, look).await?.is_some();
        let message = format!("{instance} is {}.", if finished { "rebuilt, and votes" } else { "being rebuilt" });
        Outcome { cluster: &snapshot.name, instance: Some(instance), finished, message }.show(format)
    }
}

/// The primary that an instance would copy.
fn source<'a>(snapshot: &'a Snapshot, instance: &str) -> Result<&'a str> {
    let cluster = &snapshot.name;
    ensure_may_run(snapshot, instance)?;
    snapshot.ensure_not_paused()?;
    ensure!(
        snapshot.instances().len() > 1,
        "{instance} has the only copy of the data. To go back to a backup, use restore."
    );
    ensure!(
        !snapshot.leads(instance),
        "{instance} is the primary. Hand over first: kubectl howdah switchover {cluster}"
    );
    let primary = snapshot.primary().filter(|primary| snapshot.works(primary)).unwrap_or_default();
    ensure!(!primary.is_empty(), "{cluster} has no primary to copy, and may need this volume. {}", snapshot.news());
    ensure_may_stop(snapshot, primary)?;
    Ok(primary)
}

impl Stop {
    pub async fn fence(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, instance) = &self.subject.find_named(kubectl).await?;
        snapshot.ensure_not_paused()?;
        ensure_may_stop(snapshot, instance)?;
        if !snapshot.is_fenced(instance) {
            let consequence =
                format!("{instance} stops, and stays stopped until you unfence it. {}", cost(snapshot, instance));
            self.consent.ask(snapshot, consequence.trim_end())?;
            snapshot.annotate(kubectl, &names::fence_annotation(instance), Some("true".to_owned())).await?;
        }
        let look = async || {
            let now = snapshot.again(kubectl).await?;
            let is_lost = now.reported(instance).is_some_and(|reported| reported.lost_since.is_some());
            let is_stopped = now.pod(instance).is_none_or(|pod| pod.is_deleted() && is_lost);
            Ok(if is_stopped { Look::Done(()) } else { Look::Underway(now.news()) })
        };
        let finished = self.waiting.maybe(kubectl, &format!("{instance} to stop"), MINUTES, look).await?.is_some();
        let state = if finished { "fenced" } else { "being fenced" };
        let message =
            kubectl.aim(format!("{instance} is {state}. To start it again: kubectl howdah unfence {instance}"));
        Outcome { cluster: &snapshot.name, instance: Some(instance), finished, message }.show(format)
    }
}

/// The fence may have been all that kept an instance that was scaled away or replaced. The result then says so.
fn unfenced(now: &Snapshot, instance: &str) -> Look<String> {
    match working(now, instance, true) {
        Look::Done(()) => Look::Done(String::new()),
        Look::Underway(news) => Look::Underway(news),
        Look::Failed(_) => Look::Done(format!(" {instance} is removed, and its volume deleted.")),
    }
}

fn risk_of_removal(snapshot: &Snapshot, freed: &[&str]) -> Option<String> {
    // The operator may have yet to accept an edit.
    let wanted = usize::try_from(snapshot.spec.instances.min(snapshot.resource.spec.instances)).ok()?;
    let held = snapshot.instances().len();
    (held > wanted && !freed.is_empty()).then(|| {
        format!(
            "{} has {held} instances and is to have {wanted}. With no fence, {} may be removed, and the volume deleted.",
            snapshot.name,
            listed(freed)
        )
    })
}

impl Unfence {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, named) = &self.subject.find(kubectl).await?;
        snapshot.ensure_not_paused()?;
        let mut freed = snapshot.instances();
        freed.retain(|instance| snapshot.is_fenced(instance) && named.as_ref().is_none_or(|named| named == instance));
        if let Some(risk) = risk_of_removal(snapshot, &freed) {
            self.consent.ask(snapshot, &risk)?;
        }
        for instance in &freed {
            snapshot.annotate(kubectl, &names::fence_annotation(instance), None).await?;
        }
        let finished = self.waiting.wait && !snapshot.spec.hibernate;
        let mut removals = String::new();
        for instance in freed.iter().filter(|_| finished) {
            let look = async || Ok(unfenced(&snapshot.again(kubectl).await?, instance));
            removals += &self.waiting.until(kubectl, instance, AN_HOUR, look).await?;
        }
        let message = match freed.is_empty() {
            true => format!("{} is not fenced.", named.as_ref().unwrap_or(&snapshot.name)),
            false => format!("Unfenced {}.{removals}", listed(&freed)),
        };
        Outcome { cluster: &snapshot.name, instance: named.as_deref(), finished, message }.show(format)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::snapshot::sample::healthy;

    #[test]
    fn no_volume_is_deleted_that_the_operator_would_not_replace() {
        assert_eq!(source(&healthy(), "shop-2").unwrap(), "shop-1");
        assert!(source(&healthy().paused(), "shop-2").unwrap_err().to_string().starts_with("shop is paused"));
    }

    #[test]
    fn an_unfenced_instance_is_awaited_until_it_works_or_is_removed() {
        let snapshot = healthy().unready("shop-3");
        assert_eq!(unfenced(&snapshot, "shop-2"), Look::Done(String::new()));
        assert!(matches!(unfenced(&snapshot, "shop-3"), Look::Underway(_)));
        assert!(matches!(unfenced(&snapshot, "shop-4"), Look::Done(said) if said.contains("shop-4 is removed")));
    }

    #[test]
    fn unfencing_asks_only_where_it_may_cost_a_volume() {
        let mut snapshot = healthy();
        assert_eq!(risk_of_removal(&snapshot, &["shop-2"]), None);
        for accepted_and_written in [(2, 2), (3, 2), (2, 3)] {
            (snapshot.spec.instances, snapshot.resource.spec.instances) = accepted_and_written;
            assert!(risk_of_removal(&snapshot, &["shop-2"]).unwrap().contains("shop-2 may be removed"));
        }
        assert_eq!(risk_of_removal(&snapshot, &[]), None);
    }

    fn deleted_claim(instance: &str) -> Snapshot {
        healthy().editing(instance, |claim| claim["metadata"]["deletionTimestamp"] = "2030-01-01T00:00:00Z".into())
    }

    #[test]
    fn a_restart_takes_the_primary_last_and_never_the_data() {
        let cases = [
            (healthy(), None, "shop-2, shop-3, shop-1"),
            (healthy().unready("shop-2"), None, "shop-2 does not work"),
            (healthy().unready("shop-2"), Some("shop-2"), "shop-2"),
            (deleted_claim("shop-1"), Some("shop-1"), "the claim of shop-1 was deleted"),
            (healthy().annotated(&names::fence_annotation("shop-3"), "true"), None, "shop-3 is fenced"),
            (healthy().saying("Ready", false, "Upgrading", ""), Some("shop-2"), "shop is being restored or upgraded"),
        ];
        for (snapshot, named, expected) in cases {
            let said = restart_order(&snapshot, named).map_or_else(|error| error.to_string(), listed);
            assert!(said.starts_with(expected), "{said}");
        }
    }

    #[test]
    fn a_volume_is_given_up_only_while_the_primary_has_a_lasting_copy() {
        let cases = [
            (healthy().unready("shop-2"), "shop-2", "shop-1"),
            (healthy(), "shop-1", "shop-1 is the primary"),
            (healthy().unready("shop-1"), "shop-2", "shop has no primary to copy"),
            (healthy().recording(|record| record.opened()), "shop-2", "shop has no primary to copy"),
            (deleted_claim("shop-1"), "shop-2", "the claim of shop-1 was deleted"),
        ];
        for (snapshot, instance, expected) in cases {
            let said = source(&snapshot, instance).map_or_else(|error| error.to_string(), str::to_owned);
            assert!(said.starts_with(expected), "{said}");
        }
    }

    #[test]
    fn the_question_says_what_clients_will_notice() {
        assert_eq!(cost(&healthy(), "shop-2"), "");
        assert!(cost(&healthy(), "shop-1").starts_with("shop-1 hands over"));
        assert!(cost(&healthy().unready("shop-3"), "shop-2").contains("writes stop"));
        assert!(cost(&healthy().unready("shop-3").unready("shop-2"), "shop-1").contains("the cluster is down"));
    }
}
