//! The agent's own files on the volume, and the one lane through which it changes anything there.

use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use howdah_quorum::Durable;
use serde::{Deserialize, Serialize};
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;

use crate::{Claim, Layout, files};

const FORMAT: u32 = 1;

/// The file `member.json`. It lies outside the data directory, so no clone or rewind carries it along.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct MemberFile {
    format: u32,
    /// The UID of the PersistentVolumeClaim that `member.id` belongs to.
    volume_uid: String,
    /// The pod that last checked `volume_uid`. A pod's claim never changes, so it need not ask the API again.
    pod_uid: String,
    pub member: Durable,
}

impl MemberFile {
    fn path(layout: &Layout) -> PathBuf {
        layout.volume.join("member.json")
    }

    pub fn load(layout: &Layout) -> Result<Option<Self>> {
        let Some(bytes) = files::read(&Self::path(layout))? else { return Ok(None) };
        let format = serde_json::from_slice::<serde_json::Value>(&bytes).ok().and_then(|json| json["format"].as_u64());
        ensure!(
            format <= Some(FORMAT.into()),
            "the volume was written by a newer release of Howdah, in format {format:?}: run that release again"
        );
        // Without its identity the volume votes no more, and its data is kept until a primary can fix it.
        let lost = |error| tracing::error!("member.json is damaged, so this volume gets a new identity: {error}");
        Ok(serde_json::from_slice(&bytes).map_err(lost).ok())
    }

    pub fn save(&self, layout: &Layout) -> Result<()> {
        // A member must be able to store a promise even when its volume is full.
        files::replace_from_spare(&Self::path(layout), &serde_json::to_vec(self)?)
    }

    pub fn was_checked_by(&self, pod_uid: &str) -> bool {
        self.pod_uid == pod_uid
    }

    /// A copy of a volume, or one that was reverted to a snapshot, may lack WAL that the member acknowledged.
    /// `stops` is [the volume's count](crate::storage::stops).
    pub fn has_come_back(&self, claim: &Claim, stops: u64) -> bool {
        self.volume_uid != claim.uid || stops < claim.stops
    }

    pub fn bind(found: Option<Self>, claim: &Claim, stops: u64, pod_uid: String) -> Self {
        let member = match found {
            Some(found) if !found.has_come_back(claim, stops) => found.member,
            other => other.map(|found| found.member).unwrap_or_default().come_back(),
        };
        Self { format: FORMAT, volume_uid: claim.uid.clone(), pod_uid, member }
    }
}

#[derive(Clone)]
pub struct Volume {
    layout: Arc<Layout>,
    lane: Arc<Mutex<()>>,
    _lock: Arc<File>,
}

impl Volume {
    pub async fn open(layout: Arc<Layout>) -> Result<Self> {
        let lock = files::lock(&layout.volume.join("agent.lock")).await?;
        Ok(Self { layout, lane: Arc::default(), _lock: Arc::new(lock) })
    }

    /// Runs blocking file work. Work that its caller gave up on still ends before the next begins.
    pub async fn with<T: Send + 'static>(&self, work: impl FnOnce(&Layout) -> Result<T> + Send + 'static) -> Result<T> {
        let (guard, volume) = (self.lane.clone().lock_owned().await, self.clone());
        spawn_blocking(move || (work(&volume.layout), guard).0).await?
    }
}

/// One call for the whole volume is far quicker than one for each file.
pub fn sync(layout: &Layout) -> Result<()> {
    layout.volumes().try_for_each(|volume| rustix::fs::syncfs(File::open(volume)?).context("cannot sync the volume"))
}

#[cfg(test)]
mod tests {
    use howdah_quorum::{Epoch, MemberId, Record};

    use super::*;

    const STORED: &str = r#"{"format":1,"volumeUid":"v1","podUid":"p1","member":{"id":"00000000000000a1","record":{"format":1,"serial":1,"incarnation":"i","founder":"a","systemId":null,"epoch":0,"timeline":0,"primary":null,"voters":[],"copies":0},"term":{"epoch":1,"timeline":1,"promoted":true,"sync":{"standbys":[{"instance":"b","id":"00000000000000b2"}],"count":1}},"follows":1,"repair":"Rewind"}}"#;

    fn load(text: &str) -> Result<Option<MemberFile>> {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout { volume: dir.path().to_owned(), ..Layout::default() };
        std::fs::write(MemberFile::path(&layout), text).unwrap();
        MemberFile::load(&layout)
    }

    #[test]
    fn the_stored_form_is_fixed() {
        assert_eq!(serde_json::to_string(&load(STORED).unwrap()).unwrap(), STORED);
    }

    #[test]
    fn damage_costs_the_identity_and_a_newer_format_is_refused() {
        assert_eq!(load("\0\0\0").unwrap(), None);
        assert!(load(r#"{"format":2}"#).unwrap_err().to_string().contains("newer release"));
    }

    #[test]
    fn neither_a_copy_of_a_volume_nor_its_earlier_state_is_the_same_member() {
        let bind = |uid: &str, stops| {
            let claim = Claim { uid: uid.to_owned(), stops: 2 };
            MemberFile::bind(load(STORED).unwrap(), &claim, stops, "p2".to_owned()).member
        };
        for same in [bind("v1", 2), bind("v1", 3)] {
            assert_eq!((same.id, same.follows), (Some(MemberId(0xa1)), Some(Epoch(1))));
        }
        for other in [bind("v2", 2), bind("v1", 1)] {
            assert_eq!((other.id, other.term, other.repair), (None, None, None));
            assert_eq!(other.returned.and_then(|returned| returned.former), Some(MemberId(0xa1)));
            assert_eq!(other.record, Some(Record::new("i".into(), "a".into())));
        }
    }
}
