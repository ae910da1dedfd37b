//! Which cluster archives to an incarnation, and when it last said so.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::rewrite::newer;
use crate::store::Entry;
use crate::{Error, Line, Repository, Result};

/// A primary writes this again and again, so that others can tell an idle cluster from one that is gone.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Writer {
    /// `NAMESPACE/NAME`.
    pub cluster: String,
    /// The UID of its PostgresCluster.
    pub uid: String,
    pub state: WriterState,
    /// When the incarnation was created.
    pub since: Timestamp,
    pub at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriterState {
    Running,
    /// The primary's pod was told to stop. Unless the cluster is gone, another primary follows.
    Stopped,
    Hibernating,
}

impl Line {
    pub async fn put_writer(&self, writer: &Writer) -> Result<()> {
        self.rewrite(&self.writer_written, self.layout().writer(), self.layout().later_writer(writer.at), writer).await
    }

    /// None if it is damaged, or the incarnation was written by a release that stored none.
    pub async fn writer(&self) -> Result<Option<Writer>> {
        let (mut read, folder) = (self.read::<Writer>(&self.layout().writer()).await, self.layout().later_writers());
        if let Some(later) = self.store().first(&folder).await? {
            read = newer(read, self.read(&format!("{folder}/{}", later.name)).await, |writer| writer.at);
        }
        match read {
            Err(Error::Damaged { .. }) => Ok(None),
            read => read,
        }
    }

    /// Removes the later objects from before this time, but for the newest. The oldest go first, as their locks do.
    pub(crate) async fn thin_out_writers(&self, before: Timestamp) -> Result<()> {
        let folder = self.layout().later_writers();
        let mut all = self.store().fold(&folder, |all: &mut Vec<Entry>, entry| all.push(entry)).await?;
        all.sort_by(|a, b| b.name.cmp(&a.name));
        all.pop();
        all.retain(|entry| entry.modified < before);
        self.store().delete(all.into_iter().map(|entry| format!("{folder}/{}", entry.name)).collect()).await
    }

    /// Whether it has a description, be that damaged.
    pub async fn exists(&self) -> Result<bool> {
        self.store().exists(&self.layout().incarnation()).await
    }

    /// Where none is stored, the last archived commit stands in for it, with no UID.
    pub async fn last_writer(&self) -> Result<Option<Writer>> {
        if let Some(writer) = self.writer().await? {
            return Ok(Some(writer));
        }
        let incarnation = match self.description().await {
            Ok(Some(incarnation)) => incarnation,
            Ok(None) | Err(Error::Damaged { .. }) => return Ok(None),
            Err(error) => return Err(error),
        };
        let (cluster, since) = (incarnation.cluster, incarnation.created);
        let at = self.progress().await?.into_iter().filter_map(|progress| progress.time).fold(since, Timestamp::max);
        Ok(Some(Writer { cluster, uid: String::new(), state: WriterState::Running, since, at }))
    }
}

impl Repository {
    /// For each name of a cluster, the last that wrote under it.
    pub async fn writers(&self) -> Result<Vec<Writer>> {
        let mut all = Vec::new();
        for line in self.lines().await? {
            all.extend(line.last_writer().await?);
        }
        all.sort_by_key(|writer| writer.at);
        let by_name: BTreeMap<String, Writer> =
            all.into_iter().map(|writer| (writer.cluster.clone(), writer)).collect();
        Ok(by_name.into_values().collect())
    }
}
