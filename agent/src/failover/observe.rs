//! Looks at the volume and the server.
//!
//! The queries call functions and read no view, since the views join catalogs that a user can lock.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use howdah_contract::report::Problem;
use howdah_quorum::{
    Data, Feed, Lsn, Observation, Position, Primary, ReplicationMode, Sender, Server, Settings, Standby, Timeline,
};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, sleep_until, timeout};
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Row, Statement};

use super::Controls;
use crate::postgres::connections::Connections;
use crate::postgres::identify::{self, Replication};
use crate::postgres::launch::Milestone;
use crate::postgres::{args, conf, conflicts, datadir, names, slots, sql};
use crate::{Layout, problem};

/// After this, a standby that the agent cannot get into is repaired, whatever the reason.
const LONGEST_LOCKOUT: Duration = Duration::from_secs(3600);

const ROLE: &str = "
    SELECT pg_is_in_recovery(), current_setting($1, true), current_setting('synchronous_standby_names'),
           current_setting('primary_conninfo'), current_setting('primary_slot_name'),
           (SELECT count(*)::int FROM pg_stat_get_activity(NULL) WHERE backend_type = 'client backend'),
           current_setting('max_connections')::int - current_setting('superuser_reserved_connections')::int
               - coalesce(current_setting('reserved_connections', true)::int, 0)";
/// A query can still meet a lock, when it has to fill a cache. An error then shows that the server is alive.
const SETUP: &str =
    "SELECT current_database() = 'postgres', pg_is_in_recovery(), set_config('lock_timeout', '250ms', false)";

const STANDBY: &str = "
    SELECT EXISTS (SELECT FROM pg_stat_get_wal_receiver() WHERE status = 'streaming'),
           EXISTS (SELECT FROM pg_stat_get_activity(NULL)
                   WHERE backend_type = 'startup' AND wait_event = 'RecoveryRetrieveRetryInterval'),
           pg_last_wal_receive_lsn()::text, pg_last_wal_replay_lsn()::text,
           EXISTS (SELECT FROM pg_stat_get_activity(NULL) WHERE backend_type = 'startup'
                   AND (wait_event_type IN ('Lock', 'BufferPin') OR starts_with(wait_event, 'RecoveryConflict')))";

const PRIMARY: &str = "
    SELECT pg_current_wal_flush_lsn()::text, substr(pg_walfile_name(pg_current_wal_flush_lsn()), 1, 8)";

/// Every usable slot, and its walsender if it has one.
const SLOTS: &str = "
    SELECT slot_name::text, application_name, sender.state = 'streaming', flush_lsn::text, sync_priority > 0,
           (extract(epoch FROM reply_time) * 1000000)::bigint, replay_lsn::text
    FROM pg_get_replication_slots() LEFT JOIN pg_stat_get_wal_senders() sender ON sender.pid = active_pid
    LEFT JOIN pg_stat_get_activity(NULL) activity ON activity.pid = sender.pid
    WHERE wal_status IS DISTINCT FROM 'lost'";

pub struct Observer {
    controls: Arc<Controls>,
    session: Option<Session>,
    /// The last that was known. It is read again only while postgres is stopped, or not yet known.
    data: Data,
    /// The control file of a stopped server, and the position that it gave.
    clean_end: Option<(Vec<u8>, Option<Position>)>,
    stopping: bool,
    is_copy: bool,
    /// It was the primary when it last answered.
    led: bool,
    answered_at: Instant,
    complaint: String,
    /// The error with which the server turned the last look away, if it did.
    pub refusal: watch::Sender<Option<Problem>>,
    /// Changes whenever a primary that is slow to answer is seen to be at work.
    pub busy: watch::Sender<()>,
    /// How many connections clients may have, while they have them all.
    pub exhausted: watch::Sender<Option<u32>>,
}

/// A connection to one run of postgres, and what cannot change while it lasts.
struct Session {
    client: Arc<Client>,
    /// One in `template1` would keep `CREATE DATABASE` from working.
    may_stay: bool,
    connections: Connections,
    /// A standby's, for elections. No login gets past a lock on `pg_authid` that a dead primary has left in the WAL.
    replication: Option<Replication>,
    /// Whether it was last seen in recovery. Asking at once what fits that saves a round trip.
    recovering: bool,
    role: Statement,
    standby: Statement,
    primary: Statement,
    slots: Statement,
    history: Option<(Timeline, Vec<Position>)>,
    /// The end of WAL, and what had been received, for as long as no receiver can start.
    end: Option<(Position, Lsn)>,
}

impl Observer {
    pub fn new(controls: Arc<Controls>) -> Self {
        let (data, complaint) = (Data::Unreadable, String::new());
        Self {
            controls,
            session: None,
            data,
            clean_end: None,
            stopping: false,
            is_copy: false,
            led: false,
            answered_at: Instant::now(),
            busy: watch::Sender::default(),
            exhausted: watch::Sender::default(),
            complaint,
            refusal: watch::Sender::default(),
        }
    }

    pub async fn observe(&mut self) -> Observation {
        let mut exits = self.controls.postgres.runner.states();
        exits.mark_unchanged();
        let mut seen = self.look_in_time().await;
        if seen.is_err() && exits.has_changed().unwrap_or(false) {
            seen = self.look_in_time().await;
        }
        self.refusal.send_replace(seen.as_ref().err().and_then(problem::of_refusal));
        let is_locked_out = match &seen {
            Err(error) if !self.led => self.is_locked_out(error).await,
            Err(_) => false,
            Ok(_) => {
                self.answered_at = Instant::now();
                false
            }
        };
        let counted = self.session.as_ref().map(|session| session.connections);
        self.exhausted.send_modify(|limit| *limit = counted.and_then(|count| count.exhausted(*limit)));
        let mut server = seen.unwrap_or_else(|error| {
            let complaint = format!("{error:#}");
            if self.complaint != complaint {
                tracing::warn!("cannot observe postgres: {complaint}");
                self.complaint = complaint;
            }
            Server::Silent
        });
        if let Server::Primary(Primary { feed: Some(feed), .. }) = &mut server {
            *feed = *self.controls.server.source.feed.borrow();
        }
        let is_copy = self.is_copy && server.is_stopped();
        self.led = matches!(server, Server::Primary(_)) || (self.led && server == Server::Silent);
        let slot_copies = slots::usable_copies(&self.controls.logical_slots.borrow());
        let is_meant = |pid| self.controls.postgres.runner.postgres_pid().is_none_or(|running| running == pid);
        let restarting = !self.stopping && self.controls.server.restarting.borrow().is_some_and(is_meant);
        Observation {
            data: self.data.clone(),
            server,
            stopping: self.stopping || restarting,
            restarting,
            barred: is_locked_out || self.controls.server.is_barred(),
            disk: self.controls.server.volumes.borrow().disk,
            latency: self.controls.server.volumes.borrow().latency,
            slot_copies,
            is_copy,
        }
    }

    /// Whether it is a lock, a refusal or a full connection table that keeps the agent from a standby which is well.
    /// Only one that follows a primary can come to the end of a lock in its WAL.
    async fn is_locked_out(&self, error: &anyhow::Error) -> bool {
        let patience = self.controls.postgres.configuration.borrow().policy.heartbeat();
        let follows = async {
            let mut replication = Replication::connect(&self.controls.postgres.layout).await?;
            let marker = replication.query(&format!("SHOW {}", conf::MARKER)).await?.concat();
            replication.close().await;
            anyhow::Ok(matches!(
                serde_json::from_str::<Settings>(&marker)?.replication_mode,
                ReplicationMode::Follow(_)
            ))
        };
        self.answered_at.elapsed() < LONGEST_LOCKOUT
            && code(error).is_none_or(sql::is_sound_refusal)
            && matches!(timeout(patience, follows).await, Ok(Ok(true)))
    }

    /// A primary gets longer for as long as it is busy, and any server for as long as a lock is in the way.
    async fn look_in_time(&mut self) -> Result<Server> {
        let (controls, busy, led) = (self.controls.clone(), self.busy.clone(), self.led);
        let policy = controls.postgres.configuration.borrow().policy.clone();
        let patience = async {
            let (began, pause) = (Instant::now(), policy.heartbeat());
            let mut deadline = began + policy.after;
            let mut signs = busy.subscribe();
            while Instant::now() + pause < deadline {
                sleep(pause).await;
                if led && controls.postgres.runner.postgres_is_busy(pause).await {
                    busy.send_replace(());
                }
                if signs.borrow_and_update().has_changed() {
                    deadline = (Instant::now() + policy.after).min(began + policy.strain());
                }
            }
            sleep_until(deadline).await;
        };
        tokio::select! {
            biased;
            server = self.look() => server,
            () = patience => bail!("it gave no answer"),
        }
    }

    async fn look(&mut self) -> Result<Server> {
        // A stale answer is harmless only if it says that postgres runs.
        let runner = match self.controls.postgres.runner.state().filter(|state| state.postgres_pid.is_some()) {
            Some(state) => state,
            None => self.controls.postgres.runner.current().await?,
        };
        self.stopping = runner.stopping && *self.controls.may_stop.borrow();
        if runner.postgres_pid.is_none() {
            self.session = None;
            return self.look_at_files().await;
        }
        if !matches!(self.data, Data::Present(_)) {
            self.read_control().await?;
        }
        // A session that fails or is given up on is dropped. Its failure may be a promotion or a shutdown, so ask anew.
        if let Some(mut session) = self.session.take() {
            loop {
                match session.look(&self.controls.postgres.layout).await {
                    Ok(server) => {
                        self.session = Some(session);
                        return Ok(server);
                    }
                    Err(error) if code(&error) == Some(&SqlState::LOCK_NOT_AVAILABLE) => self.busy.send_replace(()),
                    Err(_) => break,
                }
            }
        }
        if !read(&self.controls.postgres.layout, |layout| Ok(datadir::is_accepting(layout))).await? {
            return Ok(Server::Starting);
        }
        let mut session = Session::open(&self.controls.postgres.layout).await?;
        self.controls.server.launches.reach(Milestone::Answering)?;
        self.controls.postgres.shared_session.offer(&session.client);
        let server = session.look(&self.controls.postgres.layout).await?;
        self.session = session.may_stay.then_some(session);
        Ok(server)
    }

    async fn read_control(&mut self) -> Result<Vec<u8>> {
        let both = |layout: &Layout| Ok((datadir::control(layout)?, datadir::major(layout)));
        let (control, major) = read(&self.controls.postgres.layout, both).await?;
        self.controls.data_version.send_replace(major);
        self.data = match &control {
            None => Data::Absent,
            Some(control) => datadir::system_id(control).map_or(Data::Unreadable, Data::Present),
        };
        Ok(control.unwrap_or_default())
    }

    async fn look_at_files(&mut self) -> Result<Server> {
        let control = self.read_control().await?;
        if !matches!(self.data, Data::Present(_)) {
            return Ok(Server::Stopped { end: None });
        }
        self.is_copy =
            read(&self.controls.postgres.layout, |layout| Ok(datadir::standby_signal(layout).try_exists()?)).await?;
        if self.clean_end.as_ref().is_none_or(|(known, _)| *known != control) {
            let output = self
                .controls
                .postgres
                .runner
                .run("pg_controldata", args![self.controls.postgres.layout.data().display()], "")
                .await;
            self.clean_end = output.ok().map(|output| (control, datadir::clean_end(&output.stdout)));
        }
        Ok(Server::Stopped { end: self.clean_end.as_ref().and_then(|(_, end)| *end) })
    }
}

/// Reads files off the runtime's thread, and outside the volume's lane, where a long removal may be under way.
async fn read<T: Send + 'static>(
    layout: &Arc<Layout>,
    read: impl FnOnce(&Layout) -> Result<T> + Send + 'static,
) -> Result<T> {
    let layout = layout.clone();
    tokio::task::spawn_blocking(move || read(&layout)).await?
}

fn code(error: &anyhow::Error) -> Option<&SqlState> {
    error.downcast_ref().and_then(tokio_postgres::Error::code)
}

fn lsn(row: &Row, index: usize) -> Result<Lsn> {
    Ok(row.try_get::<_, Option<&str>>(index)?.map(str::parse).transpose()?.unwrap_or_default())
}

impl Session {
    async fn open(layout: &Layout) -> Result<Self> {
        let client = sql::connect(layout).await?;
        let (setup, role, standby, primary, slots) = tokio::try_join!(
            client.query_one(SETUP, &[]),
            client.prepare(ROLE),
            client.prepare(STANDBY),
            client.prepare(PRIMARY),
            client.prepare(SLOTS)
        )?;
        let (client, may_stay, connections) = (client.into(), setup.try_get(0)?, Connections::default());
        let replication = if may_stay && setup.try_get(1)? { Replication::connect(layout).await.ok() } else { None };
        Ok(Self {
            client,
            may_stay,
            replication,
            connections,
            recovering: true,
            role,
            standby,
            primary,
            slots,
            history: None,
            end: None,
        })
    }

    async fn look(&mut self, layout: &Arc<Layout>) -> Result<Server> {
        // These are sent together, and run in this order.
        let (row, details) =
            tokio::try_join!(biased; self.client.query_one(&self.role, &[&conf::MARKER]), self.details())?;
        let mut actual: [String; 3] = [row.try_get(2)?, row.try_get(3)?, row.try_get(4)?];
        let count = |index| row.try_get::<_, i32>(index).map(i32::unsigned_abs);
        self.connections = Connections { used: count(5)?, limit: count(6)? };
        let marked = row.try_get::<_, Option<&str>>(1)?.and_then(|json| serde_json::from_str::<Settings>(json).ok());
        let is_standby_leader = marked
            .as_ref()
            .is_some_and(|settings| matches!(settings.replication_mode, ReplicationMode::StandbyLeader(_)));
        if is_standby_leader {
            actual[1].clear();
        }
        let settings = marked.filter(|settings| conf::replication(layout, &settings.replication_mode) == actual);
        let guess = std::mem::replace(&mut self.recovering, row.try_get(0)?);
        let (row, slot_rows) = if guess == self.recovering { details } else { self.details().await? };
        if !self.recovering {
            if let Some(replication) = self.replication.take() {
                replication.close().await;
            }
            let end = Position { timeline: Timeline(u32::from_str_radix(row.try_get(1)?, 16)?), lsn: lsn(&row, 0)? };
            self.as_primary(layout, settings, end, &slot_rows).await.map(Server::Primary)
        } else if is_standby_leader && settings.is_some() {
            self.as_standby_leader(layout, settings, &row).await.map(Server::Primary)
        } else {
            self.as_standby(layout, settings, &row).await.map(Server::Standby)
        }
    }

    async fn as_standby_leader(
        &mut self,
        layout: &Arc<Layout>,
        settings: Option<Settings>,
        row: &Row,
    ) -> Result<Primary> {
        self.end = None;
        // Replay can be on no timeline whose history file is not there.
        let newest = read(layout, datadir::newest_history).await?;
        let timeline = match &self.history {
            Some((known, _)) if *known == newest => newest,
            _ => Replication::connect(layout).await?.identify().await?.timeline,
        };
        let (end, slot_rows) =
            (Position { timeline, lsn: lsn(row, 2)?.max(lsn(row, 3)?) }, self.client.query(&self.slots, &[]).await?);
        Ok(Primary { feed: Some(Feed::Open), ..self.as_primary(layout, settings, end, &slot_rows).await? })
    }

    async fn details(&self) -> Result<(Row, Vec<Row>), tokio_postgres::Error> {
        if self.recovering {
            Ok((self.client.query_one(&self.standby, &[]).await?, vec![]))
        } else {
            tokio::try_join!(biased; self.client.query_one(&self.primary, &[]), self.client.query(&self.slots, &[]))
        }
    }

    async fn as_standby(&mut self, layout: &Arc<Layout>, settings: Option<Settings>, row: &Row) -> Result<Standby> {
        let (streaming, starved, received, replayed) = (row.try_get(0)?, row.try_get(1)?, lsn(row, 2)?, lsn(row, 3)?);
        let mut newest_history = Timeline::default();
        if settings.as_ref().is_none_or(|settings| matches!(settings.replication_mode, ReplicationMode::Follow(_))) {
            self.end = None;
        } else {
            if row.try_get(4)? {
                conflicts::end(&self.client).await?;
            }
            self.end = self.end.filter(|(end, had)| *had == received && end.lsn >= replayed);
            if self.end.is_none() && starved {
                self.end = self.find_end(layout).await?;
            }
            newest_history = read(layout, datadir::newest_history).await?;
        }
        Ok(Standby {
            settings,
            streaming,
            received,
            replayed,
            starved,
            end: self.end.map(|(end, _)| end),
            newest_history,
        })
    }

    /// Where WAL ends, on a standby whose `primary_conninfo` is empty.
    ///
    /// The postmaster forks the new connection only after it has passed the reload on. The startup process enters its
    /// retry wait only with the receiver stopped, and reloads as it leaves. So if it is seen waiting after that fork,
    /// no receiver runs or can start, and it has found all the WAL that an earlier run left in `pg_wal`.
    async fn find_end(&mut self, layout: &Layout) -> Result<Option<(Position, Lsn)>> {
        identify::knock(layout).await?;
        let row = self.client.query_one(&self.standby, &[]).await?;
        let (starved, received) = (row.try_get(1)?, lsn(&row, 2)?);
        let end = match &mut self.replication {
            Some(replication) => replication.position().await?,
            None => Replication::connect(layout).await?.identify().await?,
        };
        // If it has received more, that is on a newer timeline, which replay is about to enter.
        Ok((starved && end.lsn >= received).then_some((end, received)))
    }

    async fn as_primary(
        &mut self,
        layout: &Arc<Layout>,
        settings: Option<Settings>,
        Position { timeline, lsn: flushed }: Position,
        slot_rows: &[Row],
    ) -> Result<Primary> {
        let history = match self.history.take().filter(|(known, _)| *known == timeline) {
            Some((_, history)) => history,
            None => read(layout, move |layout| datadir::history(layout, timeline)).await?,
        };
        self.history = Some((timeline, history.clone()));
        let mut primary =
            Primary { settings, timeline, flushed, history, slots: [].into(), senders: vec![], feed: None };
        for row in slot_rows {
            let Some(id) = names::parse_slot(row.try_get(0)?) else { continue };
            primary.slots.insert(id);
            let application = row.try_get::<_, Option<&str>>(1)?.and_then(names::parse_application);
            if let Some((_, epoch)) = application.filter(|(named, _)| *named == id) {
                let flag = |index| row.try_get::<_, Option<bool>>(index).map(Option::unwrap_or_default);
                let reply = row.try_get::<_, Option<i64>>(5)?.unwrap_or_default();
                primary.senders.push(Sender {
                    id,
                    epoch,
                    streaming: flag(2)?,
                    flushed: lsn(row, 3)?,
                    replayed: lsn(row, 6)?,
                    counted: flag(4)?,
                    reply,
                });
            }
        }
        Ok(primary)
    }
}
