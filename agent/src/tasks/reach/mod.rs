//! Notices pods that have fallen silent, and links that lose packets.
//!
//! Kubernetes takes most of a minute to see that a node is gone, and its Services lead there meanwhile. A heartbeat that
//! is late may only mean a busy process. So the agent then knocks: it begins TCP connections, which the pod's kernel
//! answers whatever its processes do. At rest it sends nothing.

mod links;

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use futures::StreamExt;
use futures::stream::FuturesUnordered;
use howdah_proto::Phase;
use howdah_quorum::Instance;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};

use self::links::{KNOCK_DEADLINE, Knock, Links, Standing, Verdict};
use crate::control::within_deadline;
use crate::local::Postgres;
use crate::state::contacts::Contacts;
use crate::state::status::StatusWatch;

const FIRST_RETRY: Duration = Duration::from_millis(250);
const LONGEST_RETRY: Duration = Duration::from_secs(30);

pub async fn keep(
    postgres: Arc<Postgres>,
    statuses: StatusWatch,
    contacts: Contacts,
    lossy: watch::Sender<BTreeSet<Instance>>,
) -> Result<Infallible> {
    let verdicts = watch::Sender::default();
    tokio::select! {
        never = watch(&postgres, statuses, contacts, lossy, &verdicts) => match never {},
        result = carry_out(&postgres, verdicts.subscribe()) => result,
    }
}

async fn watch(
    postgres: &Postgres,
    statuses: StatusWatch,
    contacts: Contacts,
    lossy: watch::Sender<BTreeSet<Instance>>,
    verdicts: &watch::Sender<Verdict>,
) -> Infallible {
    let (mut links, mut knocks) = (Links::default(), FuturesUnordered::new());
    loop {
        let (policy, now) = (postgres.configuration.borrow().policy.clone(), Instant::now());
        contacts.take().into_iter().for_each(|(address, (who, at))| links.note_heard(address, who, at));
        let standing = statuses.borrow().as_ref().map_or_else(Standing::default, |agent| Standing {
            primary: agent.report.record.as_ref().and_then(|record| Some(record.primary.as_ref()?.instance.clone())),
            serves: agent.status.phase() == Phase::Serving,
        });
        let (due, next) = links.step(standing, &policy, now);
        knocks.extend(due.into_iter().map(knock));
        let (verdict, found) = (links.verdict(&policy, now), links.lossy(&policy, now));
        verdicts.send_if_modified(|known| std::mem::replace(known, verdict) != *known);
        if lossy.send_if_modified(|known| std::mem::replace(known, found) != *known) {
            tracing::warn!(instances = ?*lossy.borrow(), "the links that lose many packets have changed");
        }
        loop {
            tokio::select! {
                biased;
                Some((knock, is_answered)) = knocks.next() => links.note_answer(knock, is_answered),
                () = sleep_until(next.into()) => break,
            }
        }
    }
}

async fn knock(knock: Knock) -> (Knock, bool) {
    (knock, answers((knock.address, knock.port).into()).await)
}

/// A reset takes the place of the handshake's last packet. So the peer's process has nothing to accept, and its queue,
/// which drops SYNs once it is full, stays empty however busy that process is.
async fn answers(address: SocketAddr) -> bool {
    let connect = async {
        let socket = crate::tcp::socket_for(address.ip())?;
        socket2::SockRef::from(&socket).set_tcp_quickack(false)?;
        socket.set_zero_linger()?;
        socket.connect(address).await
    };
    let answer = timeout(KNOCK_DEADLINE, connect).await;
    answer.is_ok_and(|answer| answer.err().is_none_or(|error| error.kind() == ErrorKind::ConnectionRefused))
}

/// Each pod is marked once. If it lives after all, its kubelet has the last word.
async fn carry_out(postgres: &Postgres, mut verdicts: watch::Receiver<Verdict>) -> Result<Infallible> {
    let (mut marked, mut declared, mut retry) = (BTreeMap::<IpAddr, String>::new(), None, FIRST_RETRY);
    loop {
        let Verdict { unready, silent, answering, known } = verdicts.borrow_and_update().clone();
        marked.retain(|address, _| known.contains(address));
        let gone = unready.into_iter().filter(|(address, _)| !marked.contains_key(address)).map(|pod| (pod, false));
        let back = marked.clone().into_iter().filter(|(address, _)| answering.contains(address)).map(|pod| (pod, true));
        let mark = async |((address, pod), is_back): ((IpAddr, String), bool)| {
            within_deadline("mark a pod's readiness", postgres.control.mark(&pod, address, is_back)).await?;
            tracing::info!(pod, %address, "a pod {}", if is_back { "answers again" } else { "has fallen silent" });
            Some((address, pod, is_back))
        };
        // All at once, for kube-proxy's sake.
        let outcomes = futures::future::join_all(gone.chain(back).map(mark)).await;
        let mut is_done = outcomes.iter().all(Option::is_some);
        for (address, pod, is_back) in outcomes.into_iter().flatten() {
            _ = if is_back { marked.remove(&address) } else { marked.insert(address, pod) };
        }
        let wanted = silent.map(|silent| (silent, answering));
        if let Some((silent, answering)) = wanted.as_ref().filter(|_| wanted != declared) {
            let service = postgres.configuration.borrow().latest.service.clone();
            let declare = postgres.control.declare_silent(service.as_deref(), silent, answering);
            is_done &= within_deadline("list the silent pods", declare).await.is_some();
        }
        if is_done {
            (declared, retry) = (wanted, FIRST_RETRY);
        }
        tokio::select! {
            changed = verdicts.changed() => changed?,
            () = sleep(retry), if !is_done => retry = (retry * 2).min(LONGEST_RETRY),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_process_that_accepts_nothing_has_every_knock_answered() {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        // Its queue has room for 128.
        for knock in 0..1000 {
            assert!(answers(listener.local_addr().unwrap()).await, "knock {knock}");
        }
    }
}
