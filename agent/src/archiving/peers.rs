//! Passes finished segments from one instance's `pg_wal` to another's, so that the archive gets no gap while any has them.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use futures::StreamExt;
use futures::future::join_all;
use futures::stream::BoxStream;
use howdah_archive::{Lineage, Segment, SegmentName, Timeline};
use howdah_proto::agent_client::AgentClient;
use howdah_proto::{ListWalRequest, ListWalResponse, ReadWalRequest, ReadWalResponse};
use howdah_quorum::{Incarnation, Instance};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::sync::watch;
use tokio::task::spawn_blocking;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Code, Status};

use super::{Archiver, copies};
use crate::Layout;
use crate::clients::peers::{self, Addresses};
use crate::secrets::Secrets;
use crate::state::status::StatusWatch;

const LIST_DEADLINE: Duration = Duration::from_secs(5);
const READ_DEADLINE: Duration = Duration::from_secs(60);
const CHUNK_BYTES: usize = 256 << 10;
/// Where a page's header has its position in the WAL.
const PAGE_ADDRESS_OFFSET: u64 = 8;

/// How the archiver reaches the other instances.
pub struct Peers {
    pub own: Instance,
    pub addresses: Addresses,
    pub secrets: watch::Receiver<Arc<Secrets>>,
}

/// The finished segments of a lineage that other instances have.
#[derive(Default)]
pub struct Offers {
    incarnation: String,
    holders: BTreeMap<SegmentName, AgentClient<Channel>>,
    /// The instances that did not answer.
    pub silent: Vec<String>,
}

impl Archiver {
    pub(super) async fn offers(&self, incarnation: &Incarnation, lineage: &Lineage) -> Offers {
        let mut names: Vec<String> = self.configuration.borrow().latest.instances.keys().cloned().collect();
        names.retain(|name| *name != self.peers.own.0);
        let mut offers = Offers { incarnation: incarnation.0.clone(), ..Offers::default() };
        let asks = names.iter().map(|name| timeout(LIST_DEADLINE, self.peers.ask(name, incarnation, lineage)));
        let answers = join_all(asks.collect::<Vec<_>>()).await;
        for (name, answer) in names.into_iter().zip(answers) {
            match answer {
                Ok(Ok((client, whole))) => offers.holders.extend(whole.into_iter().map(|name| (name, client.clone()))),
                Ok(Err(_)) | Err(_) => offers.silent.push(name),
            }
        }
        offers
    }
}

impl Peers {
    async fn ask(
        &self,
        name: &str,
        incarnation: &Incarnation,
        ours: &Lineage,
    ) -> Result<(AgentClient<Channel>, Vec<SegmentName>)> {
        let ip = self.addresses.of(&name.into()).context("its address is not known")?;
        let endpoint = peers::endpoint(ip, &self.secrets.borrow())?;
        let mut client = AgentClient::new(endpoint.connect().await?);
        let listed = match client.list_wal(ListWalRequest { incarnation: incarnation.0.clone() }).await {
            Err(status) if matches!(status.code(), Code::Unimplemented | Code::FailedPrecondition) => {
                return Ok((client, vec![]));
            }
            listed => listed?.into_inner(),
        };
        let theirs = Lineage::parse(Timeline(listed.timeline), &listed.history)?;
        Ok((client, whole(ours, &theirs, &listed.segments.iter().filter_map(|name| name.parse().ok()).collect())))
    }
}

impl Offers {
    pub fn names(&self) -> impl Iterator<Item = SegmentName> + '_ {
        self.holders.keys().copied()
    }

    /// Writes a segment to `path`, and syncs it. After a failure there is no such file.
    pub async fn fetch(&self, name: SegmentName, path: &Path) -> Result<()> {
        let fetch = async {
            let request = ReadWalRequest { incarnation: self.incarnation.clone(), segment: name.to_string() };
            let mut holder = self.holders.get(&name).context("none has it")?.clone();
            let mut chunks = holder.read_wal(request).await?.into_inner();
            // No more than that, since the data directory may be on its way out.
            let _may_exist = tokio::fs::create_dir(path.parent().unwrap_or(path)).await;
            let mut file = tokio::fs::File::create(path).await?;
            while let Some(chunk) = chunks.message().await? {
                file.write_all(&chunk.data).await?;
            }
            file.flush().await?;
            anyhow::Ok(file.sync_all().await?)
        };
        let fetched = timeout(READ_DEADLINE, fetch).await.map_err(Into::into).flatten();
        if fetched.is_err() {
            let _may_not_exist = tokio::fs::remove_file(path).await;
        }
        fetched.with_context(|| format!("cannot copy WAL segment {name} from another instance"))
    }
}

/// Of the segments that an instance has begun, those that belong to our lineage and are finished. One that is only
/// half received looks like one that was ended early, so the next must have been begun too.
fn whole(ours: &Lineage, theirs: &Lineage, begun: &BTreeSet<SegmentName>) -> Vec<SegmentName> {
    let until = |lineage: &Lineage, segment: Segment| {
        lineage.timelines().filter(|(_, begins)| *begins < segment.end()).collect::<Vec<_>>()
    };
    let is_whole = |name: &SegmentName| {
        let successors = [SegmentName { segment: name.segment.next(), ..*name }, theirs.name_of(name.segment.next())];
        ours.name_of(name.segment) == *name
            && until(ours, name.segment) == until(theirs, name.segment)
            && successors.iter().any(|next| begun.contains(next))
    };
    begun.iter().copied().filter(is_whole).collect()
}

fn check_incarnation(statuses: &StatusWatch, incarnation: &str) -> Result<(), Status> {
    match statuses.borrow().as_ref().and_then(|agent| agent.report.record.as_ref()) {
        Some(record) if record.archived_as().0 == incarnation => Ok(()),
        Some(_) => Err(Status::failed_precondition("this instance is of another incarnation")),
        None => Err(Status::unavailable("this instance has no record yet")),
    }
}

/// Where this instance has a segment, or would.
pub fn path_of(layout: &Layout, name: SegmentName) -> PathBuf {
    let copy = copies::folder(layout).join(name.to_string());
    if copy.exists() { copy } else { layout.wal().join(name.to_string()) }
}

/// Those in `pg_wal`, and the copies.
pub fn file_names(layout: &Layout) -> std::io::Result<Vec<String>> {
    let entries = fs::read_dir(layout.wal())?.chain(fs::read_dir(copies::folder(layout)).into_iter().flatten());
    entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
}

pub async fn list(
    layout: Arc<Layout>,
    statuses: &StatusWatch,
    request: ListWalRequest,
) -> Result<ListWalResponse, Status> {
    check_incarnation(statuses, &request.incarnation)?;
    let list = move || {
        let mut names = match file_names(&layout) {
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => vec![],
            names => names?,
        };
        let mut timelines: Vec<Timeline> = names.iter().filter_map(|name| Timeline::from_history_name(name)).collect();
        timelines.sort();
        // An empty file stands for an id that was skipped.
        let read = |timeline: &Timeline| Some((*timeline, fs::read(layout.wal().join(timeline.history_name())).ok()?));
        let newest = timelines.iter().rev().filter_map(read).find(|(_, history)| !history.is_empty());
        let (timeline, history) = newest.unwrap_or((Timeline::FIRST, vec![]));
        names.retain(|name| name.parse().is_ok_and(|name| is_begun(&path_of(&layout, name), name)));
        Ok(ListWalResponse { segments: names, timeline: timeline.0, history })
    };
    spawn_blocking(list).await.map_err(|error| Status::internal(error.to_string()))?
}

/// A file that PostgreSQL has made or recycled for later use has another position in its first page.
fn is_begun(path: &Path, name: SegmentName) -> bool {
    let mut address = [0; 8];
    let read = File::open(path).and_then(|file| file.read_exact_at(&mut address, PAGE_ADDRESS_OFFSET));
    read.is_ok() && u64::from_ne_bytes(address) == name.segment.start().0
}

pub async fn read(
    layout: Arc<Layout>,
    statuses: &StatusWatch,
    request: ReadWalRequest,
) -> Result<BoxStream<'static, Result<ReadWalResponse, Status>>, Status> {
    check_incarnation(statuses, &request.incarnation)?;
    let name = request.segment.parse().map_err(|_| Status::invalid_argument("segment must name a WAL segment"))?;
    let opened = spawn_blocking(move || File::open(path_of(&layout, name))).await;
    let file = tokio::fs::File::from_std(opened.map_err(|error| Status::internal(error.to_string()))??);
    let chunks = futures::stream::try_unfold(file, async |mut file| {
        let mut data = Vec::with_capacity(CHUNK_BYTES);
        Ok((file.read_buf(&mut data).await? > 0).then_some((ReadWalResponse { data }, file)))
    });
    Ok(chunks.boxed())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_finished_segment_of_the_same_history_is_taken() {
        let lineage = |head, history: &str| Lineage::parse(Timeline(head), history.as_bytes()).unwrap();
        let name = |(timeline, segment)| SegmentName { timeline: Timeline(timeline), segment: Segment(segment) };
        let ours = lineage(3, "1 0/5000100");
        for (theirs, begun, expected) in [
            // A standby that is still receiving its last, and one that has followed the promotion.
            (lineage(1, ""), vec![(1, 2), (1, 3), (1, 4)], vec![(1, 2), (1, 3)]),
            (ours.clone(), vec![(1, 4), (3, 5), (3, 6)], vec![(1, 4), (3, 5)]),
            // The former primary, which went on beyond the fork.
            (lineage(1, ""), vec![(1, 4), (1, 5), (1, 6), (1, 7)], vec![(1, 4)]),
            // One that left for an abandoned timeline half way through a segment.
            (lineage(2, "1 0/3000100"), vec![(1, 2), (1, 3), (2, 3), (2, 4)], vec![(1, 2)]),
            // Another timeline under the same id.
            (lineage(3, "1 0/5000200"), vec![(3, 5), (3, 6), (3, 7)], vec![]),
        ] {
            let expected: Vec<_> = expected.into_iter().map(name).collect();
            assert_eq!(whole(&ours, &theirs, &begun.into_iter().map(name).collect()), expected, "{theirs:?}");
        }
    }
}
