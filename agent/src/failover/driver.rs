//! The loop around the protocol: events in, effects out. It decides nothing.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use howdah_contract::report::Problem;
use howdah_proto::{Detached, StatusResponse};
use howdah_quorum::{Action, Address, Answer, Call, Condition, Effect, Event, Node, Outcome, Report};
use tokio::sync::{Mutex, mpsc, oneshot, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use super::Controls;
use super::observe::Observer;
use crate::archiving::{ArchiverHandle, final_flush};
use crate::clients::wire;
use crate::control::within_deadline;
use crate::disk::Squeeze;
use crate::postgres::probe;
use crate::state::contacts::Who;
use crate::state::status::AgentStatus;
use crate::{ControlPlane, problem};

pub struct Driver {
    node: Node,
    started: Instant,
    controls: Arc<Controls>,
    observer: Arc<Mutex<Observer>>,
    refusal: watch::Receiver<Option<Problem>>,
    exhausted: watch::Receiver<Option<u32>>,
    handle: ArchiverHandle,
    /// Each task ends with its effect's answer, and an action's with the reason if it failed.
    effects: JoinSet<(Event, Option<Problem>)>,
    abort: Option<oneshot::Sender<()>>,
    failure: Option<Problem>,
    agent: watch::Sender<Option<AgentStatus>>,
    published: Instant,
}

impl Driver {
    pub fn new(controls: Arc<Controls>, handle: ArchiverHandle, agent: watch::Sender<Option<AgentStatus>>) -> Self {
        let (instance, address) =
            (controls.postgres.pod.instance.clone(), Address(controls.postgres.pod.ip.to_string()));
        let policy = controls.postgres.configuration.borrow().policy.clone();
        let node = Node::new(instance, address, policy, controls.member.member.clone(), rand::random(), Duration::ZERO);
        let observer = Observer::new(controls.clone());
        let exhausted = observer.exhausted.subscribe();
        let (refusal, observer) = (observer.refusal.subscribe(), Arc::new(Mutex::new(observer)));
        let now = Instant::now();
        let effects = JoinSet::new();
        Self {
            node,
            started: now,
            controls,
            observer,
            refusal,
            exhausted,
            handle,
            effects,
            abort: None,
            failure: None,
            agent,
            published: now,
        }
    }

    pub async fn run(mut self, mut reports: mpsc::Receiver<Report>) -> Result<()> {
        let mut records = self.controls.postgres.control.records();
        let mut runner = self.controls.postgres.runner.states();
        let mut configuration = self.controls.postgres.configuration.clone();
        let mut secrets = self.controls.postgres.secrets.clone();
        let mut busy = self.observer.lock().await.busy.subscribe();
        let mut restarting = self.controls.server.restarting.subscribe();
        let mut may_stop = self.controls.may_stop.clone();
        let mut relocated = self.controls.server.source.relocated.subscribe();
        let mut marker = self.controls.server.copies.marker.subscribe();
        let (mut volumes, mut squeeze) = (self.controls.server.volumes.clone(), Squeeze::None);
        let mut latencies = self.controls.server.volumes.clone();
        let mut conflict_delay = self.controls.server.conflict_delay.subscribe();
        let mut lossy = self.controls.lossy.clone();
        let mut event = Event::Tick;
        loop {
            let looked = matches!(event, Event::Observed(_));
            for effect in self.node.step(self.started.elapsed(), event) {
                self.launch(effect);
            }
            self.publish(looked);
            let (policy, squeezed) = (|| self.controls.postgres.configuration.borrow().policy.clone(), squeeze);
            let latency = latencies.borrow().latency;
            event = tokio::select! {
                Some(finished) = self.effects.join_next() => {
                    let (event, failure) = finished.context("an effect's task failed")?;
                    if matches!(event, Event::Acted(_)) {
                        self.failure = failure;
                    }
                    event
                }
                Some(report) = reports.recv() => {
                    if let Ok(address) = report.address.0.parse() {
                        self.controls.contacts.note(address, Who::Instance(report.instance.clone()));
                    }
                    Event::Heard(report)
                }
                Some((record, requests)) = records.next() => Event::Watched(record, requests),
                Ok(()) = busy.changed() => Event::Busy,
                Ok(()) = runner.changed() => Event::Changed,
                Ok(()) = restarting.changed() => Event::Changed,
                Ok(()) = may_stop.changed() => Event::Changed,
                Ok(()) = async { latencies.wait_for(|volumes| volumes.latency != latency).await.map(drop) } => Event::Changed,
                Ok(()) = lossy.changed() => Event::Lossy(lossy.borrow_and_update().clone()),
                Ok(()) = conflict_delay.changed() => Event::Configured(policy()),
                Ok(()) = configuration.changed() => Event::Configured(policy()),
                Ok(()) = secrets.changed() => Event::Configured(policy()),
                Ok(()) = relocated.changed() => Event::Configured(policy()),
                Ok(()) = marker.changed() => Event::Configured(policy()),
                Ok(now) = async { volumes.wait_for(|volumes| volumes.squeeze != squeezed).await.map(|volumes| volumes.squeeze) } => {
                    squeeze = now;
                    Event::Configured(policy())
                }
                () = sleep(self.node.pace()) => Event::Tick,
            };
        }
    }

    fn launch(&mut self, effect: Effect) {
        let (controls, control) = (self.controls.clone(), self.controls.postgres.control.clone());
        match effect {
            Effect::Observe => {
                let observer = self.observer.clone();
                self.answer(async move { Event::Observed(observer.lock().await.observe().await) });
            }
            Effect::Act(action) => {
                let (abort, aborted) = oneshot::channel();
                self.abort = Some(abort);
                self.effects.spawn(act(controls, action, aborted));
            }
            Effect::Dismiss(verb, request, refusal) => self.answer(async move {
                let why = format!("{}={request} is refused, because {refusal}.", verb.annotation());
                tracing::warn!("{why}");
                within_deadline("remove a refused request", control.dismiss(verb, &why)).await;
                Event::Tick
            }),
            Effect::Abort => self.abort = None,
            Effect::Call(request) => self.answer(async move { Event::Answered(call(&*control, request).await) }),
            Effect::Probe(address) => {
                let policy = controls.postgres.configuration.borrow().policy.clone();
                let secrets = controls.postgres.secrets.borrow().clone();
                self.answer(async move { Event::Probed(probe::is_primary(&policy, &secrets, &address).await) })
            }
            Effect::Route(epoch) => self.answer(async move {
                let service = controls.postgres.configuration.borrow().latest.service.clone();
                let route = control.route(service.as_deref(), epoch);
                let routed = within_deadline("point the read-write Service here", route).await;
                routed.inspect(|()| tracing::info!(%epoch, "the read-write Service leads here"));
                Event::Routed(routed.map_or(Outcome::Failed, |()| Outcome::Done))
            }),
        }
    }

    fn answer(&mut self, event: impl Future<Output = Event> + Send + 'static) {
        self.effects.spawn(async { (event.await, None) });
    }

    /// Heartbeats come from this loop, so that peers hear nothing from a node that is no longer being driven.
    /// One that is nearly due goes out with a fresh look, which saves waking for it.
    fn publish(&mut self, looked: bool) {
        if !self.node.has_looked() {
            return;
        }
        let period =
            self.controls.postgres.configuration.borrow().policy.heartbeat().mul_f32(if looked { 0.5 } else { 1.1 });
        let report = self.node.report();
        let previous = self.agent.borrow();
        let known = previous.as_ref().filter(|previous| previous.report.record == report.record);
        let record = known.map_or_else(|| wire::record_text(&report), |known| known.status.record.clone());
        let agent = AgentStatus {
            status: self.status(&report, record),
            secured: self.node.secured(),
            starving_at: self.node.starving_at(),
            replay_backlog: self.node.replay_backlog(),
            archived: if report.source.is_some() { *self.handle.archived.borrow() } else { None },
            report,
        };
        if previous.as_ref() == Some(&agent) && self.published.elapsed() < period {
            return;
        }
        if previous.as_ref().is_none_or(|previous| previous.status.phase != agent.status.phase) {
            tracing::info!(phase = ?agent.status.phase(), "entered a phase");
        }
        if known.is_none() {
            tracing::info!(record = agent.status.record, "saw a record");
            self.controls.server.source.record.send_replace(agent.report.record.clone());
        }
        drop(previous);
        self.published = Instant::now();
        self.agent.send_replace(Some(agent));
    }

    fn status(&self, report: &Report, record: String) -> StatusResponse {
        let health = self.node.health();
        let configuration = self.controls.postgres.configuration.borrow();
        let exit = || {
            let failure = self.controls.postgres.runner.state()?.failure;
            let explains = report.condition == Condition::Down && report.need.is_none() && !failure.is_empty();
            explains.then(|| problem::of_postgres("exited", &failure))
        };
        let problem = (health.foreign.then(problem::foreign_data))
            .or_else(|| (report.condition == Condition::Failed).then(problem::failed_volume))
            .or_else(|| configuration.refusal.as_ref().map(problem::of_spec))
            .or_else(|| self.controls.bootstrap.progress.problem())
            .or_else(|| if health.ready { None } else { self.failure.clone() })
            .or_else(exit)
            .or_else(|| self.refusal.borrow().clone());
        StatusResponse {
            instance: report.instance.to_string(),
            member_id: report.id.map(|id| id.to_string()).unwrap_or_default(),
            has_data: health.has_data,
            returned: wire::returned(report),
            final_flush: final_flush::status(&configuration.latest, &self.handle),
            record,
            phase: wire::phase(health.phase).into(),
            ready: health.ready,
            exhausted_connections: *self.exhausted.borrow(),
            problem,
            postgres_version: configuration.good.as_ref().map(|(_, version)| version.text.clone()).unwrap_or_default(),
            logical_slots: self.controls.logical_slots.borrow().clone(),
            archive: self.handle.status.borrow().clone(),
            detached: self.controls.server.copies.detached.borrow().clone().map(|sentences| Detached { sentences }),
            progress: self.controls.bootstrap.progress.stage().to_string(),
            loaded: self.controls.loaded.borrow().clone(),
            data_version: self.controls.data_version.borrow().or(self.controls.bootstrap.progress.source_version()),
            upgrade_task: self.controls.upgrade_task.borrow().clone(),
            provisioned: self.controls.provisioned.borrow().clone(),
            volumes: self.controls.server.volumes.borrow().uses.clone(),
            source_trouble: self.controls.server.source.trouble.borrow().clone(),
        }
    }
}

/// Carries out an action, unless `aborted` ends first.
async fn act(controls: Arc<Controls>, action: Action, aborted: oneshot::Receiver<()>) -> (Event, Option<Problem>) {
    let started = Instant::now();
    let name = super::actions::describe(&action);
    let result = tokio::select! {
        result = controls.perform(action) => Some(result),
        _ = aborted => None,
    };
    let millis = started.elapsed().as_millis() as u64;
    let (outcome, problem) = match result {
        Some(Ok(())) => {
            tracing::info!(action = name, millis, "acted");
            (Outcome::Done, None)
        }
        Some(Err(error)) => {
            tracing::warn!(action = name, millis, "an action failed: {error:#}");
            (Outcome::Failed, Some(problem::of_error(&error)))
        }
        None => {
            tracing::info!(action = name, millis, "gave up an action");
            (Outcome::Aborted, None)
        }
    };
    if outcome != Outcome::Done {
        controls.postgres.quiesce().await;
    }
    (Event::Acted(outcome), problem)
}

async fn call(control: &dyn ControlPlane, call: Call) -> Answer {
    let answer = match &call {
        Call::Read => within_deadline("read the record", control.read()).await.map(Answer::Current),
        Call::Swap { from, to } => {
            let refusal = within_deadline("swap the record", control.swap(*from, to)).await;
            tracing::info!(serial = %to.serial, won = refusal.as_ref().map(Option::is_none), "tried a swap");
            refusal.map(|stored| stored.map_or(Answer::Swapped, Answer::Current))
        }
    };
    answer.unwrap_or(Answer::Unknown)
}
