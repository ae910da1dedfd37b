//! Finishes an attempt at a major upgrade, or takes it back, before the agent does anything else.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use howdah_proto::{Phase, StatusResponse};
use howdah_quorum::{Address, Condition, Incarnation, MemberId, Record, Report};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use super::{Runners, read_record, staging, swap};
use crate::clients::wire;
use crate::state::status::AgentStatus;
use crate::storage::volume::{MemberFile, Volume};
use crate::{ControlPlane, Layout, Pod, files};

const FORMAT: u32 = 1;

/// The file `upgrade.json`. While it exists, postgres is started in neither version.
#[derive(Serialize, Deserialize)]
pub(super) struct Journal {
    format: u32,
    from: Incarnation,
    into: Incarnation,
}

/// What a record says of the attempt that a journal is of.
#[derive(Debug, PartialEq)]
enum Verdict {
    Upgraded,
    Abandoned,
    UnderWay,
    Unrelated,
}

impl Journal {
    pub fn new(from: Incarnation, into: Incarnation) -> Self {
        Self { format: FORMAT, from, into }
    }

    fn verdict(&self, incarnation: &Incarnation, upgrading_into: Option<&Incarnation>) -> Verdict {
        if *incarnation == self.into {
            Verdict::Upgraded
        } else if upgrading_into == Some(&self.into) {
            Verdict::UnderWay
        } else if *incarnation == self.from {
            Verdict::Abandoned
        } else {
            Verdict::Unrelated
        }
    }

    fn path(layout: &Layout) -> PathBuf {
        layout.volume.join("upgrade.json")
    }

    pub fn save(&self, layout: &Layout) -> Result<()> {
        files::replace(&Self::path(layout), serde_json::to_vec(self)?)
    }

    fn load(layout: &Layout) -> Result<Option<Self>> {
        let Some(json) = files::read(&Self::path(layout))? else { return Ok(None) };
        let journal: Self = serde_json::from_slice(&json).context("upgrade.json is damaged")?;
        ensure!(journal.format <= FORMAT, "a newer release of Howdah began this upgrade: run that release again");
        Ok(Some(journal))
    }
}

/// What an agent says while the protocol does not run. The operator needs it to rebuild a lost record.
pub(super) fn halted(pod: &Pod, id: Option<MemberId>, record: Option<Record>) -> AgentStatus {
    let report = Report {
        instance: pod.instance.clone(),
        address: Address(pod.ip.to_string()),
        id,
        record,
        condition: Condition::Down,
        need: None,
        stopping: false,
        has_room: false,
        latency: None,
        slot_copies: 0,
        sees_primary: false,
        received: None,
        disconnected_at: None,
        source: None,
        returned: None,
    };
    let status = StatusResponse {
        instance: pod.instance.to_string(),
        member_id: id.map(|id| id.to_string()).unwrap_or_default(),
        has_data: true,
        record: wire::record_text(&report),
        phase: Phase::Upgrading.into(),
        ..StatusResponse::default()
    };
    AgentStatus { report, status, secured: None, starving_at: None, replay_backlog: None, archived: None }
}

pub async fn settle(
    pod: &Pod,
    volume: &Volume,
    runners: &Runners,
    control: &dyn ControlPlane,
    mut file: MemberFile,
    agent: &watch::Sender<Option<AgentStatus>>,
) -> Result<MemberFile> {
    let Some(journal) = volume.with(Journal::load).await? else { return Ok(file) };
    let mut record = file.member.record.clone();
    agent.send_replace(Some(halted(pod, file.member.id, record.clone())));
    let is_done = |record: &Record| journal.verdict(&record.incarnation, record.upgrading_into()) == Verdict::Upgraded;
    if !record.as_ref().is_some_and(is_done) {
        record = Some(decision(pod, &journal, control).await);
    }
    runners.stop_everything().await?;
    let done = record.filter(is_done);
    tracing::info!(upgraded = done.is_some(), "a major upgrade has ended");
    let work = move |layout: &Layout| {
        if let Some(record) = done {
            // First, so that what follows is finished whatever becomes of the record.
            file.member = file.member.upgraded(record);
            file.save(layout)?;
            adopt(layout)?;
        } else {
            revive(layout)?;
        }
        files::remove(&Journal::path(layout)).map(|()| file)
    };
    volume.with(work).await
}

/// A record of either incarnation, in which this upgrade is no longer under way.
async fn decision(pod: &Pod, journal: &Journal, control: &dyn ControlPlane) -> Record {
    loop {
        let record = read_record(control).await;
        match journal.verdict(&record.incarnation, record.upgrading_into()) {
            Verdict::Upgraded | Verdict::Abandoned => return record,
            Verdict::UnderWay => {
                swap(control, &record, &record.abandoned(&format!("{}: it restarted", pod.instance), false)).await;
            }
            Verdict::Unrelated => {
                tracing::warn!("the record is another cluster's, and does not say how this one's upgrade ended");
                tokio::time::sleep(Duration::from_secs(30)).await;
            }
        }
        tokio::time::sleep(Duration::from_millis(50)).await;
    }
}

/// The old data is left in the staging folder, which is cleared once clients are served.
fn adopt(layout: &Layout) -> Result<()> {
    let staging = staging::layout(layout);
    if !staging.data().try_exists()? {
        return Ok(());
    }
    if layout.data().try_exists()? {
        files::rename(&layout.data(), &staging.volume.join("replaced"))?;
    }
    files::rename(&staging.data(), &layout.data())
}

/// `pg_upgrade` renames the control file before it links, and no server has touched a linked file since.
fn revive(layout: &Layout) -> Result<()> {
    let control = layout.data().join("global/pg_control");
    let disabled = control.with_extension("old");
    if disabled.try_exists()? && !control.try_exists()? {
        files::rename(&disabled, &control)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_stored_form_is_fixed() {
        let json = serde_json::to_string(&Journal::new("a".into(), "b".into())).unwrap();
        assert_eq!(json, r#"{"format":1,"from":"a","into":"b"}"#);
    }

    #[test]
    fn only_the_record_of_either_incarnation_ends_an_attempt() {
        let journal = Journal::new("old".into(), "new".into());
        for (incarnation, upgrading_into, expected) in [
            ("new", None, Verdict::Upgraded),
            ("new", Some("newer"), Verdict::Upgraded),
            ("old", Some("new"), Verdict::UnderWay),
            ("old", None, Verdict::Abandoned),
            ("old", Some("another attempt's"), Verdict::Abandoned),
            ("a stranger's", None, Verdict::Unrelated),
        ] {
            let verdict = journal.verdict(&incarnation.into(), upgrading_into.map(Incarnation::from).as_ref());
            assert_eq!(verdict, expected, "{incarnation} into {upgrading_into:?}");
        }
    }

    #[test]
    fn the_new_data_is_adopted_from_wherever_a_kill_left_it() {
        for renames in 0..3 {
            let dir = tempfile::tempdir().unwrap();
            let layout = Layout { volume: dir.path().to_owned(), ..Layout::default() };
            let staging = staging::layout(&layout);
            let (data, draft, replaced) = (layout.data(), staging.data(), staging.volume.join("replaced"));
            let (old, new) = [(&data, &draft), (&replaced, &draft), (&replaced, &data)][renames];
            std::fs::create_dir_all(old.join("old")).unwrap();
            std::fs::create_dir_all(new.join("new")).unwrap();
            adopt(&layout).unwrap();
            assert!(data.join("new").exists() && replaced.join("old").exists() && !draft.exists());
        }
    }
}
