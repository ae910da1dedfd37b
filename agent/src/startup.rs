//! Brings an agent up from whatever is on its volume and in the running server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{Notify, watch};
use tokio::time::{sleep, timeout};

use crate::archiving::ArchiverHandle;
use crate::clients::peers::Addresses;
use crate::copies::Copies;
use crate::failover::Controls;
use crate::failover::driver::Driver;
use crate::grpc::{self, Service};
use crate::local::Postgres;
use crate::postgres::launch::Launches;
use crate::restore::Bootstrapper;
use crate::secrets::Secrets;
use crate::server::Server;
use crate::state::contacts::Contacts;
use crate::state::poolers::Poolers;
use crate::state::status::AgentStatus;
use crate::storage::marker::Marker;
use crate::storage::stops;
use crate::storage::volume::{MemberFile, Volume};
use crate::supervision::Tasks;
use crate::upgrade::{self, Coordinator, Runners, Upgrader};
use crate::wiring::Jobs;
use crate::{ControlPlane, Layout, Pod, config, disk};

/// Looks after one instance until a fresh start is due: something has failed, or an attempt at a major upgrade is over.
pub async fn run(pod: Pod, layout: Layout, control: Arc<dyn ControlPlane>) -> Result<()> {
    let layout = Arc::new(layout);
    let mut tasks = Tasks::default();
    let secrets = Secrets::watch(layout.clone(), &mut tasks)?;
    let (agent, statuses) = watch::channel(None::<AgentStatus>);
    let (addresses, contacts) = (Addresses::default(), Contacts::default());
    let (handle, flushes) = ArchiverHandle::new();
    let (coordinator, poolers) = (Coordinator::default(), Poolers::default());
    let service = Service {
        cluster: control.cluster(),
        layout: layout.clone(),
        statuses: statuses.clone(),
        addresses: addresses.clone(),
        handle: handle.clone(),
        coordinator: coordinator.clone(),
        poolers: poolers.clone(),
        contacts: contacts.clone(),
        control: control.clone(),
    };
    let serve = grpc::serve(pod.listen_ip(), secrets.clone(), service);
    let work = async {
        // A runner answers once it holds the volume.
        let runners = Runners::connect(&pod, &layout).await?;
        let volume = Volume::open(layout.clone()).await?;
        let member = identify(&pod, &volume, &*control).await?;
        let member = upgrade::settle(&pod, &volume, &runners, &*control, member, &agent).await?;
        let (runner, next) = runners.choose(&pod, &volume, &*control).await?;
        // A program that an earlier agent ran may still be writing there.
        runner.until(|state| state.programs == 0).await?;
        let (configuration, objections) =
            config::watch(control.configs(), layout.clone(), volume.clone(), runner.clone(), &mut tasks).await?;
        tracing::info!(instance = %pod.instance, id = member.member.id.map(|id| id.to_string()), "the agent is running");

        let copies = Arc::<Copies>::default();
        copies.note_marker(volume.with(Marker::load).await?);
        let server = Arc::new(Server {
            launches: Launches::open(&layout)?.into(),
            volumes: disk::watch(layout.clone(), configuration.clone(), &mut tasks),
            objections,
            poolers,
            copies: copies.clone(),
            source: Arc::default(),
            restarting: watch::Sender::default(),
            conflict_delay: watch::Sender::default(),
            postgres: Arc::new(Postgres {
                pod: pod.clone(),
                layout,
                volume,
                runner,
                shared_session: Arc::default(),
                configuration,
                secrets,
                control,
            }),
        });
        let postgres = server.postgres.clone();
        let mut jobs = Jobs { tasks, server: &server, statuses };
        let reports = jobs.hear_peers(&addresses, &handle);
        jobs.archive(&addresses, &handle, flushes);
        let (task, upgrade_task) = watch::channel(None);
        let controls = Controls {
            postgres: postgres.clone(),
            server: server.clone(),
            bootstrap: Bootstrapper { postgres: postgres.clone(), progress: Default::default(), copies },
            member,
            data_version: watch::Sender::default(),
            upgrade_task,
            lossy: jobs.watch_network(&contacts),
            contacts,
            logical_slots: jobs.follow_logical_slots(),
            may_stop: jobs.prepare_stops(&handle),
            provisioned: jobs.provision(),
            loaded: jobs.restart_for_parameters(),
        };
        jobs.follow_source();
        jobs.serve_clients(&handle);
        jobs.prepare_to_lead();
        let driver = Driver::new(controls.into(), handle.clone(), agent.clone());
        let upgrader = Upgrader {
            postgres,
            server: server.clone(),
            task,
            next,
            coordinator,
            addresses,
            handle,
            agent,
            halting: Notify::new(),
        };
        tokio::select! {
            result = upgrader.run(driver.run(reports)) => result,
            error = jobs.tasks.failure() => Err(error),
        }
    };
    tokio::select! {
        result = serve => result,
        result = work => result,
    }
}

/// Loads the member's state, and checks that it belongs to this pod's claim.
async fn identify(pod: &Pod, volume: &Volume, control: &dyn ControlPlane) -> Result<MemberFile> {
    let found = match volume.with(MemberFile::load).await? {
        Some(found) if found.was_checked_by(&pod.uid) => return Ok(found),
        found => found,
    };
    let claim = loop {
        match timeout(Duration::from_secs(5), control.claim()).await.map_err(Into::into).flatten() {
            Ok(claim) => break claim,
            Err(error) => tracing::warn!("cannot read this instance's PersistentVolumeClaim yet: {error:#}"),
        }
        sleep(Duration::from_secs(1)).await;
    };
    let stops = volume.with(stops::count).await?;
    let returned = found.as_ref().filter(|found| found.has_come_back(&claim, stops));
    if let Some(record) = returned.and_then(|found| found.member.record.clone()) {
        let mark = move |layout: &Layout| {
            let former = config::cached(layout)?;
            let leave = || Marker::leave(layout, &record, former.clone());
            // On a full volume, the marker takes the configuration's room.
            leave().or_else(|_| config::forget(layout).and_then(|()| leave()))
        };
        volume.with(mark).await?;
    }
    let bound = MemberFile::bind(found, &claim, stops, pod.uid.clone());
    let save = move |layout: &Layout| {
        config::forget(layout)?;
        bound.save(layout)?;
        // Only now may the volume forget that it had gone back.
        if let Err(error) = stops::save(layout, stops.max(claim.stops)) {
            tracing::warn!("cannot count this instance's stops on its volume: {error:#}");
        }
        Ok(bound)
    };
    volume.with(save).await
}
