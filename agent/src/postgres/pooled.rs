//! The lines of `pg_hba.conf` for poolers. These apply the user's rules to their clients' own addresses, so the rules
//! must not meet a pooler's address as well.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use howdah_contract::config::AgentConfig;
use howdah_quorum::Door;
use rustix::process::Signal;
use tokio::time::{Instant, timeout};

use super::{Postgres, conf, datadir};
use crate::net::poolers::Admission;
use crate::{Layout, files};

/// No rule of the user's starts with a blank.
const HEADING: &str = " # Poolers\n";
const START: &str = " hostssl all,replication all ";
/// How long a pooler keeps its line when its stream to this agent has ended. Its address may then be another pod's.
const GRACE: Duration = Duration::from_secs(10);

fn is_added(line: &str) -> bool {
    line == HEADING || line.starts_with(START)
}

fn block(poolers: &BTreeSet<IpAddr>) -> String {
    let line = |ip: &IpAddr| {
        format!("{START}{ip}/{} scram-sha-256 clientcert=verify-ca\n", if ip.is_ipv4() { 32 } else { 128 })
    };
    HEADING.to_owned() + &poolers.iter().map(line).collect::<String>()
}

/// A file that lacks the user's rules keeps clients out, whatever its reason, and so keeps poolers out too.
fn added(text: &str, rules: &[String], poolers: &BTreeSet<IpAddr>) -> String {
    let (mut lines, block) = (Vec::from_iter(text.split_inclusive('\n')), block(poolers));
    let first = conf::FIRST_USER_RULE - 1;
    if rules.first().zip(lines.get(first)).is_some_and(|(rule, line)| line.trim_end() == rule.trim_end()) {
        lines.insert(first, &block);
    }
    lines.concat()
}

/// Puts the poolers' lines in the place of the earlier ones. A file that has none needs none.
fn renewed(text: &str, poolers: &BTreeSet<IpAddr>) -> String {
    let kept: String = text.split_inclusive('\n').filter(|line| !line.starts_with(START)).collect();
    kept.replacen(HEADING, &block(poolers), 1)
}

fn listed(text: &str) -> BTreeSet<IpAddr> {
    text.lines().filter_map(|line| line.strip_prefix(START)?.split_once('/')?.0.parse().ok()).collect()
}

fn read(layout: &Layout) -> Result<String> {
    Ok(String::from_utf8(files::read(&layout.hba_conf())?.unwrap_or_default())?)
}

/// By how many lines the user's rules come after [`conf::FIRST_USER_RULE`].
pub fn shift(layout: &Layout) -> Result<usize> {
    Ok(read(layout)?.split_inclusive('\n').filter(|line| is_added(line)).count())
}

impl Postgres {
    pub(super) fn write_hba(&self, config: &AgentConfig, door: Door) -> Result<()> {
        let poolers = self.poolers.admission.borrow().as_ref().map(|it| it.addresses.clone());
        let poolers = poolers.map_or_else(|| read(&self.layout).map(|text| listed(&text)), Ok)?;
        files::replace(&self.layout.hba_conf(), added(&conf::hba_conf(config, door), &config.tuning.hba, &poolers))
    }
}

pub async fn keep(postgres: Arc<Postgres>) {
    let mut connected = postgres.poolers.connected.subscribe();
    let earlier = listed(&read(&postgres.layout).unwrap_or_default());
    let mut seen: BTreeMap<_, _> = earlier.into_iter().map(|ip| (ip, Instant::now())).collect();
    loop {
        seen.extend(connected.borrow_and_update().values().filter_map(|it| Some((it.address?, Instant::now()))));
        seen.retain(|_, at| at.elapsed() < GRACE);
        if let Err(error) = admit(&postgres, seen.keys().copied().collect()).await {
            tracing::debug!("cannot admit the poolers yet: {error:#}");
        }
        let pause = if seen.is_empty() { GRACE } else { Duration::from_secs(1) };
        let _a_second_has_passed = timeout(pause, connected.changed()).await;
    }
}

async fn admit(postgres: &Postgres, addresses: BTreeSet<IpAddr>) -> Result<()> {
    let admission = &postgres.poolers.admission;
    if admission.borrow().as_ref().is_some_and(|it| it.addresses == addresses) {
        return Ok(());
    }
    let before = read(&postgres.layout)?;
    let after = renewed(&before, &addresses);
    // After a restart of the agent, the rules in force are those that it starts with.
    let rules = match &*admission.borrow() {
        Some(known) => known.rules.clone(),
        None => postgres.config()?.0.tuning.hba.clone(),
    };
    if after != before {
        files::replace(&postgres.layout.hba_conf(), &after)?;
    }
    // Nothing may come between the file and this, or the next to write the file would use the old addresses.
    admission.send_replace(Some(Admission { addresses, rules }));
    // A server that is still starting reloads before it serves as the primary.
    let reloads = after != before && datadir::is_accepting(&postgres.layout);
    if reloads { postgres.runner.signal(Signal::HUP).await } else { Ok(()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_closed_door_is_closed_to_poolers() {
        let (own, rules) = ("own\n".repeat(conf::FIRST_USER_RULE - 1), ["rule".to_owned()]);
        let poolers = [[10, 0, 0, 1].into()].into();
        assert_eq!(added(&own, &rules, &poolers), own);
        assert_eq!(added(&format!("{own}rule\n"), &rules, &poolers), format!("{own}{}rule\n", block(&poolers)));
    }

    #[test]
    fn only_the_poolers_lines_change() {
        let (one, two) = ([[10, 0, 0, 1].into()].into(), [[10, 0, 0, 2].into(), "fd00::2".parse().unwrap()].into());
        let file = |poolers| format!("own\n{}hostssl all,replication all 10.0.0.9/32 md5\n", block(poolers));
        assert_eq!(renewed(&file(&one), &two), file(&two));
        assert_eq!(listed(&file(&two)), two);
        assert_eq!(renewed("own\n", &two), "own\n");
    }
}
