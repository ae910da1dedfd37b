//! Starts the jobs that run beside the protocol, and gives each the handles and channels that it needs.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::FutureExt;
use howdah_contract::report::{Loaded, LogicalSlot, Provisioned};
use howdah_quorum::{Instance, Report};
use tokio::sync::{mpsc, watch};

use crate::archiving::peers::Peers;
use crate::archiving::{Archiver, ArchiverHandle, Flush};
use crate::clients::peers::{self, Addresses};
use crate::copies::{self, Detacher};
use crate::metrics;
use crate::provision::{self, Provisioner};
use crate::replica::{self, Follower};
use crate::server::Server;
use crate::state::contacts::Contacts;
use crate::state::status::StatusWatch;
use crate::supervision::Tasks;
use crate::tasks::pending_restart::{self, Restarter};
use crate::tasks::restraint::{self, Restraint};
use crate::tasks::{
    before_stop, conflict_delay, endpoints, logical_slots, pooler_access, reach, role_label, warming, withdrawal,
};

pub struct Jobs<'a> {
    pub tasks: Tasks,
    pub server: &'a Server,
    pub statuses: StatusWatch,
}

impl Jobs<'_> {
    pub fn hear_peers(&mut self, addresses: &Addresses, handle: &ArchiverHandle) -> mpsc::Receiver<Report> {
        let postgres = &self.server.postgres;
        let (heard, reports) = mpsc::channel(64);
        let listen = peers::listen(
            postgres.pod.clone(),
            postgres.control.cluster(),
            postgres.configuration.clone(),
            postgres.secrets.clone(),
            addresses.clone(),
            heard,
            handle.archived.clone(),
        );
        self.tasks.spawn("listening to peers", listen.map(Ok));
        reports
    }

    pub fn archive(&mut self, addresses: &Addresses, handle: &ArchiverHandle, flushes: mpsc::Receiver<Flush>) {
        let (server, postgres) = (self.server, &self.server.postgres);
        let peers = Peers {
            own: postgres.pod.instance.clone(),
            addresses: addresses.clone(),
            secrets: postgres.secrets.clone(),
        };
        let archiver = Archiver {
            copies: server.copies.clone(),
            layout: postgres.layout.clone(),
            volume: postgres.volume.clone(),
            configuration: postgres.configuration.clone(),
            secrets: postgres.control.clone(),
            statuses: self.statuses.clone(),
            handle: handle.clone(),
            peers,
        };
        self.tasks.spawn("archiving", archiver.run(flushes));
    }

    pub fn follow_logical_slots(&mut self) -> watch::Receiver<Vec<LogicalSlot>> {
        let postgres = &self.server.postgres;
        let (found, slots) = watch::channel(vec![]);
        let follow =
            logical_slots::keep(postgres.layout.clone(), postgres.secrets.clone(), self.statuses.clone(), found);
        self.tasks.spawn("following the logical slots", follow);
        slots
    }

    pub fn prepare_stops(&mut self, handle: &ArchiverHandle) -> watch::Receiver<bool> {
        let (done, is_done) = watch::channel(false);
        let prepare = before_stop::keep(self.server.postgres.clone(), handle.clone(), self.statuses.clone(), done);
        self.tasks.spawn("preparing for a stop", prepare);
        is_done
    }

    pub fn provision(&mut self) -> watch::Receiver<Option<Provisioned>> {
        let (server, postgres) = (self.server, &self.server.postgres);
        let (provisioned, news) = watch::channel(None);
        let provisioner = Provisioner {
            layout: postgres.layout.clone(),
            volume: postgres.volume.clone(),
            runner: postgres.runner.clone(),
            shared_session: postgres.shared_session.clone(),
            configuration: postgres.configuration.clone(),
            control: postgres.control.clone(),
            volumes: server.volumes.clone(),
            provisioned,
        };
        self.tasks.spawn("keeping roles and databases", provision::keep(provisioner, self.statuses.clone()));
        news
    }

    pub fn restart_for_parameters(&mut self) -> watch::Receiver<Option<Loaded>> {
        let (server, postgres) = (self.server, &self.server.postgres);
        let (loaded, news) = watch::channel(None);
        let restarter = Restarter {
            pod: postgres.pod.clone(),
            layout: postgres.layout.clone(),
            runner: postgres.runner.clone(),
            configuration: postgres.configuration.clone(),
            launches: server.launches.clone(),
            objections: server.objections.clone(),
            restarting: server.restarting.clone(),
            loaded,
        };
        self.tasks.spawn("following the parameters", pending_restart::keep(restarter, self.statuses.clone()));
        news
    }

    /// The cluster that this one is a copy or a replica of.
    pub fn follow_source(&mut self) {
        let (server, postgres) = (self.server, &self.server.postgres);
        let detacher = Arc::new(Detacher {
            layout: postgres.layout.clone(),
            volume: postgres.volume.clone(),
            runner: postgres.runner.clone(),
            configuration: postgres.configuration.clone(),
            secrets: postgres.secrets.clone(),
            control: postgres.control.clone(),
            copies: server.copies.clone(),
            source: server.source.clone(),
            restarting: server.restarting.clone(),
        });
        self.tasks.spawn("detaching a copy", copies::keep(detacher.clone(), self.statuses.clone()));
        let follower = Follower { postgres: postgres.clone(), source: server.source.clone(), detacher };
        self.tasks.spawn("following the source", replica::keep(follower, self.statuses.clone()));
    }

    /// Returns the instances whose links are lossy.
    pub fn watch_network(&mut self, contacts: &Contacts) -> watch::Receiver<BTreeSet<Instance>> {
        let (found, lossy) = watch::channel(BTreeSet::new());
        let watch = reach::keep(self.server.postgres.clone(), self.statuses.clone(), contacts.clone(), found);
        self.tasks.spawn("watching the other pods", watch);
        lossy
    }

    pub fn prepare_to_lead(&mut self) {
        let (server, postgres, statuses) = (self.server, &self.server.postgres, &self.statuses);
        let bound =
            conflict_delay::keep(postgres.configuration.clone(), statuses.clone(), server.conflict_delay.clone());
        self.tasks.spawn("bounding replay's waits", bound);
        self.tasks.spawn("warming the cache", warming::keep(postgres.clone(), statuses.clone()));
    }

    pub fn serve_clients(&mut self, handle: &ArchiverHandle) {
        let (server, postgres, statuses) = (self.server, &self.server.postgres, &self.statuses);
        let restraint = Restraint {
            layout: postgres.layout.clone(),
            shared_session: postgres.shared_session.clone(),
            volumes: server.volumes.clone(),
            configuration: postgres.configuration.clone(),
        };
        self.tasks.spawn("restraining writers", restraint::keep(restraint, statuses.clone()));
        self.tasks.spawn("labelling the pod", role_label::keep(postgres.control.clone(), statuses.clone()));
        self.tasks.spawn("admitting poolers", pooler_access::keep(postgres.clone(), server.poolers.clone()));
        self.tasks.spawn("withdrawing from the Service", withdrawal::keep(postgres.clone(), statuses.clone()));
        self.tasks.spawn("mending the endpoints", endpoints::keep(postgres.clone(), statuses.clone()));
        self.tasks.spawn("serving metrics", metrics::serve(postgres.clone(), statuses.clone(), handle.clone()).map(Ok));
    }
}
