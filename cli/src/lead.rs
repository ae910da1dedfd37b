//! `switchover` and `promote`: requests on the record, which the agents carry out with or without the operator.

use anyhow::{Context, Result, bail, ensure};
use howdah_crds::durability::Durability;
use howdah_crds::status::{ConditionType, Phase};
use howdah_quorum::{REFUSAL_ANNOTATION, Request, Verb};
use serde_json::Value;

use crate::consent::Consent;
use crate::kubectl::{Kubectl, Object};
use crate::output::{Format, listed};
use crate::snapshot::Snapshot;
use crate::wait::{Look, MINUTES, Outcome, Waiting};
use crate::{slots, subject};

#[derive(clap::Args)]
pub struct Switchover {
    #[command(flatten)]
    candidate: subject::Instance,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

#[derive(clap::Args)]
pub struct Promote {
    #[command(flatten)]
    survivor: subject::Instance,
    /// Give up the acknowledged commits that the survivors lack
    #[arg(long)]
    accept_data_loss: bool,
    #[command(flatten)]
    consent: Consent,
    #[command(flatten)]
    waiting: Waiting,
}

impl Switchover {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, named) = self.candidate.find(kubectl).await?;
        let cluster = &snapshot.name;
        if let Some(primary) = named.as_deref().filter(|instance| snapshot.leads(instance)) {
            let message = format!("{primary} is the primary already.");
            return Outcome { cluster, instance: Some(primary), finished: true, message }.show(format);
        }
        let candidate = candidate(&snapshot, named.as_deref())?;
        if let Some(risk) = slots::risk(kubectl, &snapshot, candidate).await {
            self.consent.ask(&snapshot, &risk)?;
        }
        let request = ask(kubectl, &snapshot, Verb::Switchover, candidate).await?;
        let look = async || look(kubectl, &snapshot, Verb::Switchover, &request).await;
        let after = self.waiting.maybe(kubectl, "the switchover", MINUTES, look).await?;
        let message = match after.as_ref().and_then(Snapshot::primary) {
            None => format!("{candidate} is asked to take over."),
            Some(primary) if primary == candidate => format!("{candidate} is the primary."),
            Some(primary) => {
                bail!("{primary} is the primary, because {candidate} did not answer in time. Nothing was lost.")
            }
        };
        Outcome { cluster, instance: Some(candidate), finished: after.is_some(), message }.show(format)
    }
}

fn candidate<'a>(snapshot: &'a Snapshot, named: Option<&'a str>) -> Result<&'a str> {
    let (cluster, able) = (&snapshot.name, snapshot.working_standbys());
    ensure!(
        snapshot.instances().len() != 1,
        "{cluster} has no standby. Add one: kubectl scale pgc {cluster} --replicas 2"
    );
    ensure!(snapshot.primary().is_some(), "{cluster} has no primary. {}", snapshot.message(ConditionType::Ready));
    let is_full = |instance: &str| snapshot.reported(instance).is_some_and(|reported| reported.disk_full);
    let first = able
        .iter()
        .min_by_key(|standby| is_full(standby))
        .with_context(|| format!("no standby of {cluster} streams. {}", snapshot.news()))?;
    let candidate = named.unwrap_or(first);
    ensure!(able.contains(&candidate), "{candidate} is no voter that streams. These can take over: {}", listed(&able));
    ensure!(
        !is_full(candidate),
        "{candidate} has a full volume, and would take no writes. {}",
        snapshot.message(ConditionType::DiskLow)
    );
    Ok(candidate)
}

impl Promote {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, named) = self.survivor.find(kubectl).await?;
        let survivor = survivor(&snapshot, named.as_deref())?;
        let ready = snapshot.message(ConditionType::Ready);
        ensure!(self.accept_data_loss, "a forced election can lose commits, and so needs --accept-data-loss. {ready}");
        let consequence = format!(
            "The instances that {survivor} can reach elect the one with the most WAL. Acknowledged commits that it lacks \
             are lost for good. Make sure that the old primary is dead, and not just cut off."
        );
        self.consent.ask(&snapshot, &consequence)?;
        let request = ask(kubectl, &snapshot, Verb::Force, survivor).await?;
        let look = async || look(kubectl, &snapshot, Verb::Force, &request).await;
        let after = self.waiting.maybe(kubectl, "the election", MINUTES, look).await?;
        let message =
            after.as_ref().map_or(format!("{survivor} is asked to force an election."), |now| aftermath(now, &request));
        let instance = after.as_ref().and_then(Snapshot::primary).or(Some(survivor));
        Outcome { cluster: &snapshot.name, instance, finished: after.is_some(), message }.show(format)
    }
}

fn survivor<'a>(snapshot: &'a Snapshot, named: Option<&'a str>) -> Result<&'a str> {
    let cluster = &snapshot.name;
    // The pod on a dead node counts as ready for most of a minute.
    if let Some(primary) = snapshot
        .primary()
        .filter(|primary| snapshot.works(primary) && snapshot.reason(ConditionType::Ready) == "Serving")
    {
        bail!(
            "{primary} serves, so nothing needs to be forced. To hand over with no loss: kubectl howdah switchover {}",
            named.filter(|instance| *instance != primary).unwrap_or(cluster)
        );
    }
    let mut able = snapshot.instances();
    able.retain(|instance| snapshot.runs(instance) && !snapshot.leads(instance));
    let answers = |reported: &&str| {
        snapshot.reported(reported).is_some_and(|event| !matches!(event.phase, Phase::Pending | Phase::Silent))
    };
    let chosen = named.or_else(|| able.iter().copied().find(answers));
    let chosen =
        chosen.with_context(|| format!("no standby of {cluster} answers. Name one that runs, or restore a backup."))?;
    ensure!(able.contains(&chosen), "{chosen} is no standby whose pod runs. See `kubectl howdah status {cluster}`.");
    Ok(chosen)
}

fn aftermath(after: &Snapshot, request: &Request) -> String {
    let (primary, record) = (after.primary().unwrap_or_default(), after.record.as_ref());
    if record.is_none_or(|record| record.forced <= Some(request.epoch)) {
        format!("{primary} is the primary. The election did not have to be forced, and nothing was lost.")
    } else if stands_alone(after) {
        format!(
            "{primary} is the primary, and admits clients once a standby has copied it. To have the instances on lost \
             nodes rebuilt now, lower spec.failover.replaceAfter."
        )
    } else {
        format!("{primary} is the primary. An instance that returns is rewound, unless you fence it first.")
    }
}

fn stands_alone(snapshot: &Snapshot) -> bool {
    let is_alone = snapshot.record.as_ref().is_some_and(|record| record.voter_set.voters.len() == 1);
    is_alone && snapshot.status.durability == Some(Durability::Strict)
}

async fn ask(kubectl: &Kubectl, snapshot: &Snapshot, verb: Verb, instance: &str) -> Result<Request> {
    let record =
        snapshot.record.as_ref().with_context(|| format!("there is no leadership record. {}", snapshot.news()))?;
    let request = Request { instance: instance.into(), epoch: record.epoch };
    snapshot.annotate(kubectl, verb.annotation(), Some(request.to_string())).await?;
    Ok(request)
}

async fn look(kubectl: &Kubectl, before: &Snapshot, verb: Verb, request: &Request) -> Result<Look<Snapshot>> {
    let now = before.again(kubectl).await?;
    if let Some(look) = election(&now, verb, request) {
        return Ok(look);
    }
    // The operator turns the primary's reason into an event.
    let subject = format!("{}={request}", verb.annotation());
    let events = kubectl.get::<Value>(&["events", "--field-selector=reason=RequestRefused"]).await.unwrap_or_default();
    let mut reasons =
        now.annotation(REFUSAL_ANNOTATION).into_iter().chain(events.iter().rev().map(|record| record.text("/message")));
    let reason = reasons.find_map(|reason| reason.strip_prefix(&subject)?.strip_prefix(' '));
    Ok(Look::Failed(format!("the request {}", reason.unwrap_or("was removed. See `kubectl events`."))))
}

/// None if the request was removed before it had acted.
fn election(now: &Snapshot, verb: Verb, request: &Request) -> Option<Look<Snapshot>> {
    let Some(record) = &now.record else { return Some(Look::Underway(now.news())) };
    let news = match now.primary() {
        _ if record.epoch <= request.epoch => {
            now.annotation(verb.annotation()).filter(|text| text.parse().as_ref() == Ok(request))?;
            format!("{} is asked.", request.instance)
        }
        None => "The election is open.".to_owned(),
        Some(_) if now.is_routed() || stands_alone(now) => return Some(Look::Done(now.clone())),
        Some(primary) => format!("{primary} is elected, and {} is being moved.", now.write_service()),
    };
    Some(Look::Underway(news))
}

#[cfg(test)]
mod tests {
    use howdah_crds::names::INSTANCE_LABEL;

    use super::*;
    use crate::snapshot::sample::healthy;

    fn said(result: Result<&str>) -> String {
        result.map_or_else(|error| error.to_string(), str::to_owned)
    }

    #[test]
    fn only_a_standby_that_works_is_asked_to_take_over() {
        let one_down = healthy().unready("shop-2");
        assert_eq!(said(candidate(&healthy(), Some("shop-3"))), "shop-3");
        assert_eq!(said(candidate(&one_down, None)), "shop-3");
        assert!(said(candidate(&one_down, Some("shop-2"))).ends_with("These can take over: shop-3"));
        assert!(said(candidate(&one_down.unready("shop-3"), None)).starts_with("no standby of shop streams"));
        let mut one_full = healthy();
        one_full.status.instances[1].disk_full = true;
        assert_eq!(said(candidate(&one_full, None)), "shop-3");
        assert!(said(candidate(&one_full, Some("shop-2"))).starts_with("shop-2 has a full volume"));
    }

    #[test]
    fn nothing_is_forced_while_the_primary_serves() {
        assert!(said(survivor(&healthy(), Some("shop-2"))).ends_with("kubectl howdah switchover shop-2"));
        let mut refused = healthy().saying("Ready", false, "NoReadQuorum", "");
        refused.status.instances[1].phase = Phase::Silent;
        assert_eq!(said(survivor(&refused, None)), "shop-3");
        assert!(said(survivor(&refused, Some("shop-1"))).starts_with("shop-1 is no standby"));
    }

    #[test]
    fn an_election_is_over_once_the_service_has_moved() {
        let (verb, request) = (Verb::Switchover, "shop-2@4".parse().unwrap());
        let news = |now: &Snapshot| match election(now, verb, &request) {
            Some(Look::Underway(news) | Look::Failed(news)) => news,
            Some(Look::Done(after)) => aftermath(&after, &request),
            None => "removed".to_owned(),
        };
        assert_eq!(news(&healthy()), "removed");
        assert_eq!(news(&healthy().annotated(verb.annotation(), "shop-2@4")), "shop-2 is asked.");
        let won = healthy().recording(|service| service.opened().won_by(healthy().voter("shop-2").unwrap().clone()));
        assert_eq!(news(&won), "shop-2 is elected, and shop-rw is being moved.");
        let routed = won.editing("shop-rw", |rest| rest["spec"]["selector"][INSTANCE_LABEL] = "shop-2".into());
        assert!(news(&routed).ends_with("nothing was lost."));
    }
}
