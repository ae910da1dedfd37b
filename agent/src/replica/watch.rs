//! Looks at a standby leader once a second, and at its source whenever it does not stream or is to be promoted.

use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use howdah_archive::{Segment, SegmentName};
use howdah_contract::replica::ReplicaConfig;
use howdah_contract::repository::RepositoryConfig;
use howdah_quorum::{Feed, Position, Repair, SystemId, Timeline};
use tokio::sync::watch::Sender;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::Client;

use super::archive::{Archive, deliver_tail};
use super::branch::{self, Signatures};
use super::divergence::{Divergence, Timelines, divergence, objection, repair};
use super::supply::{self, Aim, Conclusion, Supply};
use super::{Follower, Server, loss, relocate, stream};
use crate::clients::remote::Remote;
use crate::copies::promotion::{self, Witness};
use crate::local::Postgres;
use crate::postgres::{DEADLINE, sql};
use crate::problem::{Lasting, is_lasting};
use crate::state::status::StatusWatch;

const PERIOD: Duration = Duration::from_secs(1);
/// A source is away for less than this when it fails over, or is demoted.
const PATIENCE: Duration = Duration::from_secs(15);
/// How often a source that shows no continuity is asked for one.
const CONTINUITY_PERIOD: Duration = Duration::from_secs(60);
/// How many segments may be fetched ahead of replay.
const WINDOW: u64 = 8;
const LOOK: &str = "
    SELECT (SELECT pid FROM pg_stat_wal_receiver WHERE status = 'streaming' AND last_msg_receipt_time > now() - '1min'::interval),
           pg_last_wal_replay_lsn()::text,
           to_char(pg_last_xact_replay_timestamp() AT TIME ZONE 'UTC', 'YYYY-MM-DD HH24:MI:SS') || ' UTC'";

/// The standby leader, at one look.
struct Here {
    system_id: SystemId,
    own: Timeline,
    /// It ends where replay is.
    timelines: Timelines,
    received: Position,
    streams: bool,
    last_commit: Option<String>,
}

pub struct Watch<'a> {
    postgres: &'a Postgres,
    follower: &'a Follower,
    config: &'a ReplicaConfig,
    statuses: StatusWatch,
    client: Option<Client>,
    /// The receiver that streamed at the last look. One that is refused shows as streaming for a moment too.
    receiver: Option<i32>,
    /// When it last streamed, or had what there is.
    well_at: Instant,
    /// Where the source's WAL ended when it first answered about a promotion.
    target: Option<Position>,
    /// Where the standby leader was when it last seemed to have forked.
    forked_at: Option<Position>,
    /// The commits between a fork and the standby leader's end, as last counted.
    counted: Option<([Position; 2], Option<u64>)>,
    /// The standby leader's timeline when the source was last asked for its continuity, and when to ask again if that
    /// failed.
    asked: Option<(Timeline, Option<Instant>)>,
    archive: Option<Archive>,
    fetched: Segment,
    /// The unfinished segment, and how much of it is here.
    pieced: Option<(SegmentName, u64)>,
}

impl<'a> Watch<'a> {
    pub fn new(follower: &'a Follower, config: &'a ReplicaConfig, statuses: StatusWatch) -> Self {
        let (well_at, fetched) = (Instant::now(), Segment(0));
        Self {
            postgres: &follower.postgres,
            follower,
            config,
            statuses,
            client: None,
            receiver: None,
            well_at,
            target: None,
            forked_at: None,
            counted: None,
            asked: None,
            archive: None,
            fetched,
            pieced: None,
        }
    }

    pub async fn run(mut self, server: &Sender<Server>) -> Infallible {
        let source = &self.follower.source;
        loop {
            let server = server.borrow().clone();
            let (pause, trouble) = match self.step(server).await {
                Ok((feed, pause)) => {
                    self.well_at = Instant::now();
                    source.feed.send_replace(feed);
                    (pause, String::new())
                }
                Err(error) if is_lasting(&error) || self.well_at.elapsed() >= PATIENCE => {
                    (PERIOD * 3, format!("{error:#}"))
                }
                Err(_) => (PERIOD, String::new()),
            };
            if source.trouble.send_replace(trouble.clone()) != trouble && !trouble.is_empty() {
                tracing::warn!("cannot follow the source: {trouble}");
            }
            sleep(pause).await;
        }
    }

    /// Also says when to look again.
    async fn step(&mut self, server: Server) -> Result<(Feed, Duration)> {
        let here = timeout(DEADLINE, self.look()).await.context("postgres does not answer")??;
        let (config, soon) = (self.config, PERIOD / 10);
        if !config.promote {
            promotion::call_off(&self.follower.detacher).await?;
        }
        if here.streams && !config.promote {
            if let Some(Ok(remote)) = &server {
                self.note_continuity(remote, &here).await?;
            }
            return Ok((Feed::Open, PERIOD));
        }
        let gives_up = config.promote && !here.streams && self.well_at.elapsed() >= PATIENCE;
        let aim = if gives_up {
            Aim::PromoteRegardless
        } else if config.promote {
            Aim::Promote
        } else {
            Aim::Follow
        };
        let streamed = match (&config.connection_secret, server) {
            (None, _) => None,
            (Some(_), None) => return Ok((Feed::Open, soon)),
            (Some(_), Some(remote)) => Some(self.ask_server(&*remote?, &here).await),
        };
        let archived = match &config.repository {
            Some(repository) if supply::needs_archive(&streamed) => Some(self.ask_archive(repository, &here).await),
            _ => None,
        };
        if supply::promotes_unheard(aim, &streamed, &archived) {
            let witness = self.archive.as_ref().map_or(Witness::Publishers, |archive| {
                Witness::Repository(&archive.repository, &archive.plan.incarnation.cluster)
            });
            if !promotion::prepare(&self.follower.detacher, witness).await? {
                return Ok((Feed::Open, soon));
            }
        }
        Ok(match supply::conclude(aim, streamed, archived, here.timelines.end.lsn)? {
            Conclusion::Flowing => (Feed::Open, soon),
            Conclusion::CaughtUp => (Feed::Open, PERIOD),
            Conclusion::Drained(end) => (Feed::Drained(end), PERIOD),
            Conclusion::Lost(repair) => (Feed::Lost(repair), PERIOD),
            Conclusion::GivenUp => {
                tracing::warn!("the source does not answer, so the promotion goes ahead with what is here");
                self.follower.source.feed.send_replace(Feed::Drained(here.timelines.end.lsn));
                // Each further look would find the same, and start the wait anew.
                std::future::pending().await
            }
        })
    }

    async fn look(&mut self) -> Result<Here> {
        let client = match self.client.take() {
            Some(client) => client,
            None => sql::connect(&self.postgres.layout).await?,
        };
        let row = client.query_typed(LOOK, &[]).await?.pop().context("postgres gave no row")?;
        self.client = Some(client);
        let (receiver, replayed): (Option<i32>, &str) = (row.try_get(0)?, row.try_get(1)?);
        let streams = std::mem::replace(&mut self.receiver, receiver) == receiver && receiver.is_some();
        let report = self.statuses.borrow().as_ref().map(|agent| agent.report.clone());
        let known = report.and_then(|report| report.record.zip(report.source));
        let (record, source) = known.context("the record does not have the timeline yet")?;
        let at = |lsn| Position { timeline: record.timeline, lsn };
        Ok(Here {
            own: record.replica.map_or(Timeline(0), |replica| replica.own),
            timelines: Timelines { history: source.history, end: at(replayed.parse()?), signatures: Signatures::new() },
            last_commit: row.try_get(2)?,
            received: at(source.flushed),
            system_id: record.system_id.clone().context("the record has no systemId")?,
            streams,
        })
    }

    /// Once on each timeline, since whatever changes it also begins one.
    async fn note_continuity(&mut self, remote: &Remote, here: &Here) -> Result<()> {
        let timeline = here.timelines.end.timeline;
        if self.asked.is_some_and(|(on, again)| on == timeline && again.is_none_or(|at| Instant::now() < at)) {
            return Ok(());
        }
        let shown = loss::continuity(self.postgres, remote).await;
        let word = shown.filter(|(_, theirs)| theirs.history == here.timelines.history).map(|(word, _)| word);
        self.asked = Some((timeline, word.is_none().then(|| Instant::now() + CONTINUITY_PERIOD)));
        match word {
            Some(word) => loss::remember(self.postgres, word).await,
            None => Ok(()),
        }
    }

    /// Fails unless what the standby leader has beyond a fork can go unasked.
    async fn weigh(&mut self, here: &Here, theirs: &Timelines, fork: Timeline, remote: Option<&Remote>) -> Result<()> {
        let span @ [from, to] = [here.timelines.fork_from(theirs, fork), here.timelines.end];
        let commits = match self.counted.filter(|(counted, _)| *counted == span) {
            Some((_, commits)) => commits,
            None => self.counted.insert((span, loss::commits(self.postgres, from, to).await)).1,
        };
        // A repository has only what was acknowledged.
        let is_dispensable = match remote {
            _ if commits == Some(0) => true,
            Some(remote) => loss::is_unbroken(self.postgres, remote, theirs).await?,
            None => false,
        };
        let Some(why) = objection(&here.timelines, theirs, fork, here.own, is_dispensable) else { return Ok(()) };
        bail!(Lasting(format!(
            "{why}, so this may be the only copy of {}. To keep that, set spec.replicaOf to {{promote: true}} and \
             nothing else. To discard it and follow the source, set spec.replicaOf.allowRewind",
            loss::in_words(from, to, commits, here.last_commit.as_deref())
        )))
    }

    /// None if the standby leader has only to go on. `remote` is the server that `theirs` is from.
    async fn compare(
        &mut self,
        here: &Here,
        system_id: &SystemId,
        theirs: &Timelines,
        remote: Option<&Remote>,
    ) -> Result<Option<Supply>> {
        if *system_id != here.system_id {
            bail!(Lasting(
                "spec.replicaOf names another database than the one that this cluster holds, as after a major upgrade \
                 of the source. Correct it, or delete the cluster and its volumes and create it again"
                    .to_owned()
            ));
        }
        let mut ours = here.timelines.clone();
        if !theirs.signatures.is_empty() {
            let head = ours.end.timeline;
            let history = self.postgres.volume.with(move |layout| branch::history(layout, head)).await?;
            ours.signatures = branch::signatures(head, &history);
        }
        if remote.is_some() && ours.has_namesake_in(theirs) {
            relocate(self.follower, "")?;
        }
        Ok(match divergence(&ours, theirs) {
            Divergence::Follows => None,
            Divergence::Ahead => Some(Supply::Exhausted(here.timelines.end.lsn)),
            Divergence::Forked(fork) => {
                // Replay may have entered the source's new timeline since the standby leader's was noted.
                ensure!(
                    self.forked_at.replace(here.timelines.end) == Some(here.timelines.end),
                    "the source has forked"
                );
                let dilemma = "the source has forked, and has commits that are not here. To take those first, unset \
                               promote. To promote without them, remove connectionSecret and repository";
                ensure!(!self.config.promote, Lasting(dilemma.to_owned()));
                if !self.config.allow_rewind {
                    self.weigh(here, theirs, fork, remote).await?;
                }
                Some(Supply::Lost(repair(&ours, theirs)))
            }
        })
    }

    async fn ask_server(&mut self, remote: &Remote, here: &Here) -> Result<Supply> {
        let (system_id, theirs) = stream::identify(remote, &self.postgres.runner).await?;
        let supply = self.compare(here, &system_id, &theirs, Some(remote)).await?;
        if self.config.promote
            && self.target.is_none()
            && !promotion::prepare(&self.follower.detacher, Witness::Server(remote)).await?
        {
            return Ok(Supply::Flowing);
        } else if let Some(supply) = supply {
            return Ok(supply);
        }
        let target = if self.config.promote { *self.target.get_or_insert(theirs.end) } else { theirs.end };
        if here.received >= target {
            Ok(Supply::Exhausted(target.lsn))
        } else if here.streams {
            Ok(Supply::Flowing)
        } else if self.well_at.elapsed() < PATIENCE {
            bail!("the source answers, and sends no WAL yet")
        } else if !stream::has_removed(remote, self.postgres, here.received).await? {
            bail!(Lasting(
                "the source answers, and sends no WAL. See the log of postgres, and the source's max_replication_slots"
                    .to_owned()
            ))
        } else if self.config.promote {
            bail!(Lasting(
                "the source has removed WAL that is missing here. To promote without it, remove connectionSecret"
                    .to_owned()
            ))
        } else {
            Ok(Supply::Lost(Repair::Clone))
        }
    }

    async fn ask_archive(&mut self, config: &RepositoryConfig, here: &Here) -> Result<Supply> {
        let mut archive = match self.archive.take().filter(Archive::is_fresh) {
            Some(archive) => archive,
            None => Archive::open(config, self.postgres).await.context("spec.replicaOf.repository")?,
        };
        let supply = self.take_from(&mut archive, here).await;
        self.archive = Some(archive);
        supply
    }

    async fn take_from(&mut self, archive: &mut Archive, here: &Here) -> Result<Supply> {
        let (extent, replayed) = (archive.extent(self.config.promote).await?, here.timelines.end.lsn);
        let (replaying, unfinished) = (howdah_archive::Lsn(replayed.0).segment(), extent.unfinished());
        // After a piece that ends a segment, replay goes on though the file may end in recycled pages.
        let left = self.pieced.map(|(name, _)| name.segment).filter(|segment| segment.next() == replaying);
        let wanted = left.unwrap_or(replaying).max(self.fetched)..unfinished.segment.min(Segment(replaying.0 + WINDOW));
        let from = self.pieced.filter(|(name, _)| *name == unfinished).map_or(0, |(_, end)| end);
        let tail = if wanted.start >= unfinished.segment { Some(archive.tail(&extent, from).await?) } else { None };
        let (theirs, pieced) =
            (extent.timelines(tail.as_ref()), tail.as_ref().map(|tail| (tail.name, tail.end().offset())));
        match (self.compare(here, &archive.system_id(), &theirs, None).await?, tail) {
            (Some(Supply::Lost(_)), _) => Ok(Supply::Lost(Repair::Clone)),
            (Some(supply), _) => {
                self.pieced = pieced.or(self.pieced);
                Ok(supply)
            }
            (None, Some(tail)) if tail.is_empty() => {
                tail.fault.map_or(Ok(Supply::Exhausted(replayed)), |fault| Err(anyhow!("{fault}")))
            }
            (None, Some(tail)) => {
                self.pieced = None;
                deliver_tail(self.postgres, &extent.lineage, tail).await?;
                self.pieced = pieced;
                Ok(if self.config.promote { Supply::Flowing } else { Supply::Exhausted(replayed) })
            }
            (None, None) if wanted.is_empty() => Ok(Supply::Flowing),
            (None, None) => {
                self.fetched = archive.deliver(self.postgres, &extent.lineage, wanted.clone()).await?;
                match self.fetched == wanted.start {
                    false => Ok(Supply::Flowing),
                    true if self.config.promote => Ok(Supply::Exhausted(replayed)),
                    true if archive.plan.first_segment() > self.fetched => Ok(Supply::Lost(Repair::Clone)),
                    true => Err(anyhow!("the source's repository lacks WAL, and has no backup from after the gap yet")),
                }
            }
        }
    }
}
