//! The first process of a pooler's pod. It runs PgBouncer, and keeps it pointed at the primary or paused.

mod bouncer;
mod course;
mod links;

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use howdah_crds::network::PoolConfig;
use howdah_crds::pod::POOL_KEY;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use self::bouncer::Bouncer;
use self::course::Course;
use self::links::Words;
use crate::secrets::Secrets;
use crate::{Layout, files};

const POLL: Duration = Duration::from_secs(5);
/// For Services to stop sending clients to a pod that is going.
const FAREWELL: Duration = Duration::from_secs(3);

fn config(layout: &Layout) -> Result<PoolConfig> {
    let json = files::read(&layout.secrets.join(POOL_KEY))?.context("the pooler's configuration is missing")?;
    serde_json::from_slice(&json).context("the pooler's configuration is damaged")
}

/// `agents` is a DNS name that has the addresses of all instances.
pub async fn run(layout: Layout, agents: String) -> Result<()> {
    let (layout, stop) = (Arc::new(layout), crate::stop_signal()?);
    let secrets = Secrets::watch(layout.clone())?;
    let (paused, words) = (watch::Sender::new(true), watch::Sender::<Words>::default());
    tokio::spawn(links::keep(agents, secrets.clone(), paused.subscribe(), words.clone()));
    let mut bouncer = None;
    let farewell = async {
        stop.await;
        sleep(FAREWELL).await;
    };
    tokio::select! {
        result = steer(&layout, &mut bouncer, secrets, words.subscribe(), &paused) => result,
        () = farewell => match bouncer {
            Some(bouncer) => bouncer.stop().await,
            None => Ok(()),
        },
    }
}

async fn steer(
    layout: &Arc<Layout>,
    bouncer: &mut Option<Bouncer>,
    mut secrets: watch::Receiver<Arc<Secrets>>,
    mut words: watch::Receiver<Words>,
    paused: &watch::Sender<bool>,
) -> Result<()> {
    let has_primary = |words: &Words| Course::Hold.next(words) != Course::Hold;
    let mut course = Course::Hold.next(&*words.wait_for(has_primary).await?);
    let Course::To(first, _) = course else { bail!("there is no primary") };
    paused.send_replace(false);
    let bouncer = bouncer.insert(Bouncer::start(layout.clone(), config(layout)?, first).await?);
    loop {
        course = course.next(&words.borrow_and_update());
        match course {
            Course::To(primary, _) => {
                paused.send_if_modified(|paused| std::mem::replace(paused, false));
                bouncer.lead_to(primary).await?;
            }
            Course::Hold => bouncer.begin_pause().await?,
        }
        let change = async {
            tokio::select! {
                changed = words.changed() => changed.map(|()| false),
                changed = secrets.changed() => changed.map(|()| true),
            }
        };
        tokio::select! {
            result = bouncer.until_paused() => {
                result?;
                paused.send_replace(true);
            }
            has_new_keys = timeout(POLL, change) => {
                bouncer.configure(config(layout).ok(), has_new_keys.unwrap_or(Ok(false))?).await?;
            }
        }
    }
}
