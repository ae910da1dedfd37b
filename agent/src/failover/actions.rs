//! Carries out the protocol's actions.

use anyhow::{Context, Result};
use howdah_quorum::{Action, ReplicationMode, Settings};
use tokio::time::timeout;

use super::Controls;
use crate::postgres::{CHECKPOINT_DEADLINE, DEADLINE, given_up, names, sql};

impl Controls {
    pub async fn perform(&self, action: Action) -> Result<()> {
        match action {
            Action::Store(member) => {
                let mut file = self.member.clone();
                file.member = *member;
                briefly(self.postgres.volume.with(move |layout| file.save(layout))).await
            }
            Action::Initdb => self.bootstrap.found().await,
            Action::Clone(upstream) => self.postgres.clone_primary(&upstream).await,
            Action::Rewind(upstream) => self.postgres.rewind_to(&upstream).await,
            Action::KeepWal { forced, timeline, history } => {
                let volume_bytes = self.postgres.configuration.borrow().latest.volume_bytes;
                self.postgres
                    .volume
                    .with(move |layout| given_up::keep(layout, volume_bytes, forced, timeline, &history))
                    .await
            }
            Action::Resync(repair, system_id) => self.bootstrap.resync(repair, &system_id).await,
            Action::Start(role, settings) => briefly(self.server.start(role, &settings)).await,
            Action::Stop(shutdown) => self.server.stop(shutdown).await,
            Action::Apply(settings) => briefly(self.server.apply(&settings)).await,
            Action::Forget(timeline) => self.server.forget(timeline).await,
            Action::Promote { from, onto, slots } => briefly(self.server.promote(from, onto, &slots)).await,
            Action::Slots(members) => {
                briefly(async {
                    sql::keep_slots(&*self.postgres.shared_session.unless_new(&self.postgres.layout).await?, &members)
                        .await
                })
                .await
            }
            Action::Mark => {
                briefly(async {
                    sql::mark(&*self.postgres.shared_session.unless_new(&self.postgres.layout).await?).await
                })
                .await
            }
            Action::Checkpoint => timeout(CHECKPOINT_DEADLINE, sql::checkpoint(&self.postgres.layout)).await?,
            Action::Exit => {
                self.server.restarting.send_replace(None);
                self.postgres.runner.exit().await
            }
        }
    }
}

async fn briefly(work: impl Future<Output = Result<()>>) -> Result<()> {
    timeout(DEADLINE, work).await.context("it took too long")?
}

/// An action in a few words, for the log.
pub fn describe(action: &Action) -> String {
    let settings = |Settings { access, replication_mode, .. }: &Settings| match replication_mode {
        ReplicationMode::Disconnected => format!("disconnected, access {access:?}"),
        ReplicationMode::Follow(upstream) => {
            format!("follow {} in epoch {}, access {access:?}", upstream.address, upstream.epoch)
        }
        ReplicationMode::StandbyLeader(epoch) => format!("standby leader in epoch {epoch}, access {access:?}"),
        ReplicationMode::Lead { epoch, sync } => {
            format!("lead with sync [{}], access {access:?}", names::sync_names(*epoch, sync))
        }
    };
    match action {
        Action::Store(_) => "store".to_owned(),
        Action::Initdb => "initdb".to_owned(),
        Action::Clone(upstream) => format!("clone {}", upstream.address),
        Action::Rewind(upstream) => format!("rewind to {}", upstream.address),
        Action::KeepWal { forced, .. } => format!("keep the WAL that epoch {forced} gave up"),
        Action::Resync(repair, _) => format!("resync with the source: {repair:?}"),
        Action::Start(role, wanted) => format!("start as {role:?}: {}", settings(wanted)),
        Action::Stop(shutdown) => format!("stop: {shutdown:?}"),
        Action::Apply(wanted) => format!("apply: {}", settings(wanted)),
        Action::Forget(timeline) => format!("forget the timelines after {timeline}"),
        Action::Promote { from, onto, .. } => format!("promote from timeline {from} onto {onto}"),
        Action::Slots(members) => format!("keep {} slots", members.len()),
        Action::Mark => "mark".to_owned(),
        Action::Checkpoint => "checkpoint".to_owned(),
        Action::Exit => "exit".to_owned(),
    }
}
