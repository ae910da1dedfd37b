//! Brings an agent up from whatever is on its volume and in the running server.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use tokio::sync::{mpsc, watch};
use tokio::time::{sleep, timeout};

use crate::archiving::peers::Peers;
use crate::archiving::{Archiver, Desk};
use crate::copies::marker::Marker;
use crate::copies::{self, Copies};
use crate::driver::Driver;
use crate::net::peers::{self, Addresses};
use crate::net::poolers::Poolers;
use crate::net::server::{self, Outlook, Service};
use crate::postgres::launch::Launches;
use crate::postgres::{Postgres, logical, pending, restraint};
use crate::secrets::Secrets;
use crate::upgrade::{self, Relay, Runners, Upgrader};
use crate::volume::{MemberFile, Volume};
use crate::{ControlPlane, Layout, Pod, config, disk, metrics, parting, provision, replica, stops};

/// Looks after one instance until a fresh start is due: something has failed, or an attempt at a major upgrade is over.
pub async fn run(pod: Pod, layout: Layout, control: Arc<dyn ControlPlane>) -> Result<()> {
    let layout = Arc::new(layout);
    let secrets = Secrets::watch(layout.clone())?;
    let (outlook, outlooks) = watch::channel(None::<Outlook>);
    let addresses = Addresses::default();
    let (desk, flushes) = Desk::new();
    let (relay, poolers) = (Relay::default(), Poolers::default());
    let service = Service {
        cluster: control.cluster(),
        layout: layout.clone(),
        outlooks: outlooks.clone(),
        addresses: addresses.clone(),
        desk: desk.clone(),
        relay: relay.clone(),
        poolers: poolers.clone(),
        control: control.clone(),
    };
    let serve = server::serve(pod.listen_ip(), secrets.clone(), service);
    let work = async {
        // A runner answers once it holds the volume.
        let runners = Runners::connect(&pod, &layout).await?;
        let volume = Volume::open(layout.clone()).await?;
        let member = identify(&pod, &volume, &*control).await?;
        let member = upgrade::settle(&pod, &volume, &runners, &*control, member, &outlook).await?;
        let (runner, next) = runners.choose(&pod, &volume, &*control).await?;
        // A program that an earlier agent ran may still be writing there.
        runner.until(|state| state.programs == 0).await?;
        let (configuration, objections) =
            config::watch(control.configs(), layout.clone(), volume.clone(), runner.clone()).await?;
        tracing::info!(instance = %pod.instance, id = member.member.id.map(|id| id.to_string()), "the agent is running");

        let (heard, reports) = mpsc::channel(64);
        let archived = desk.archived.clone();
        tokio::spawn(peers::listen(
            pod.clone(),
            control.cluster(),
            configuration.clone(),
            secrets.clone(),
            addresses.clone(),
            heard,
            archived,
        ));
        let copies = Arc::<Copies>::default();
        copies.note_marker(volume.with(Marker::load).await?);
        let archiver = Archiver {
            copies: copies.clone(),
            layout: layout.clone(),
            volume: volume.clone(),
            secrets: control.clone(),
            configuration: configuration.clone(),
            outlooks: outlooks.clone(),
            desk: desk.clone(),
            peers: Peers { own: pod.instance.clone(), addresses: addresses.clone(), secrets: secrets.clone() },
        };
        tokio::spawn(archiver.run(flushes));
        tokio::spawn(crate::role_label::keep(control.clone(), outlooks.clone()));
        let (found, logical_slots) = watch::channel(vec![]);
        tokio::spawn(logical::keep(layout.clone(), secrets.clone(), outlooks.clone(), found));
        let (pod, standing) = (pod.clone(), Arc::default());
        let postgres = Arc::new(Postgres {
            pod,
            launches: Launches::open(&layout)?,
            volumes: disk::watch(layout.clone(), configuration.clone()),
            poolers,
            provisioned: watch::Sender::default(),
            layout,
            volume,
            runner,
            standing,
            member,
            configuration,
            objections,
            loaded: watch::Sender::default(),
            data_version: watch::Sender::default(),
            upgrade_task: watch::Sender::default(),
            restarting: watch::Sender::default(),
            has_parted: watch::Sender::default(),
            secrets,
            logical_slots,
            control,
            progress: Default::default(),
            source: Default::default(),
            copies,
        });
        tokio::spawn(parting::keep(postgres.clone(), desk.clone(), outlooks.clone()));
        tokio::spawn(provision::keep(postgres.clone(), outlooks.clone()));
        tokio::spawn(copies::keep(postgres.clone(), outlooks.clone()));
        tokio::spawn(crate::postgres::pooled::keep(postgres.clone()));
        tokio::spawn(crate::withdrawal::keep(postgres.clone(), outlooks.clone()));
        tokio::spawn(replica::keep(postgres.clone(), outlooks.clone()));
        tokio::spawn(metrics::serve(postgres.clone(), outlooks.clone()));
        tokio::spawn(restraint::keep(postgres.clone(), outlooks.clone()));
        tokio::spawn(pending::keep(postgres.clone(), outlooks));
        let driver = Driver::new(postgres.clone(), desk.clone(), outlook.clone());
        Upgrader::new(postgres, next, relay, addresses, desk, outlook).run(driver.run(reports)).await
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
