//! Stopwatches that stand outside what they time, and so treat every program alike.

use std::collections::BTreeMap;
use std::fs;
use std::io::Write;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::processes;
use crate::moment::Moment;

const TICK: Duration = Duration::from_millis(20);
/// The S3 server is at work while it reads and writes this much in a tick. A listing takes less.
const BUSY_BYTES: u64 = 1 << 20;
/// A new process is looked at for this long, since it may yet turn into another program.
const YOUTH: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
pub enum Meter {
    /// When the S3 server first and last moved data
    Bucket,
    /// The lives of Howdah's and pgBackRest's processes on this node
    Processes,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Span {
    pub first: Moment,
    pub last: Moment,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Life {
    /// The program without its folder, and its arguments.
    pub command: String,
    pub seen: Span,
    /// Whether it started after the meter did.
    pub is_new: bool,
    pub peak_kibibytes: u64,
}

impl Span {
    pub fn seconds(self) -> f64 {
        self.last.since(self.first).as_secs_f64()
    }
}

/// Prints an empty line once it measures, and its result when standard input closes.
pub fn run(meter: Meter) -> Result<()> {
    let result = match meter {
        Meter::Bucket => serde_json::to_string(&watch_bucket()?)?,
        Meter::Processes => serde_json::to_string(&watch_processes()?)?,
    };
    Ok(writeln!(std::io::stdout(), "{result}")?)
}

/// `sample` is told whether it is the first.
fn every_tick(mut sample: impl FnMut(bool) -> Result<()>) -> Result<()> {
    let (closed, input_closed) = mpsc::channel();
    std::thread::spawn(move || closed.send(std::io::stdin().lines().count()));
    sample(true)?;
    writeln!(std::io::stdout())?;
    while input_closed.recv_timeout(TICK) == Err(RecvTimeoutError::Timeout) {
        sample(false)?;
    }
    sample(false)
}

fn watch_bucket() -> Result<Option<Span>> {
    let server = processes::named(&["weed"])?.first().context("the S3 server does not run")?.as_raw_nonzero();
    let (mut busy, mut before) = (None::<Span>, (Moment::now(), 0));
    every_tick(|is_first| {
        let counters = fs::read_to_string(format!("/proc/{server}/io"))?;
        let moved = number(&counters, "rchar:").zip(number(&counters, "wchar:")).context("it has no counters")?;
        let (now, moved) = (Moment::now(), moved.0 + moved.1);
        if !is_first && moved - before.1 >= BUSY_BYTES {
            busy = Some(Span { first: busy.map_or(before.0, |busy| busy.first), last: now });
        }
        before = (now, moved);
        Ok(())
    })?;
    Ok(busy)
}

fn watch_processes() -> Result<Vec<Life>> {
    let (mut born, mut lives) = (BTreeMap::new(), BTreeMap::<_, Life>::new());
    every_tick(|is_first| {
        let now = Moment::now();
        for pid in processes::all()?.map(|pid| pid.as_raw_nonzero()) {
            let (first, is_new) = *born.entry(pid).or_insert((now, !is_first));
            if !lives.contains_key(&pid)
                && now.since(first) < YOUTH
                && let Some(command) = fs::read_to_string(format!("/proc/{pid}/cmdline")).ok().and_then(|it| ours(&it))
            {
                lives.insert(pid, Life { command, seen: Span { first: now, last: now }, is_new, peak_kibibytes: 0 });
            }
            // A process that has ended has no memory, even while it waits to be reaped.
            if let Some(life) = lives.get_mut(&pid)
                && let Ok(status) = fs::read_to_string(format!("/proc/{pid}/status"))
                && let Some(peak) = number(&status, "VmHWM:")
            {
                (life.seen.last, life.peak_kibibytes) = (now, peak.max(life.peak_kibibytes));
            }
        }
        Ok(())
    })?;
    Ok(lives.into_values().collect())
}

/// The command, if it is one that is measured.
fn ours(cmdline: &str) -> Option<String> {
    let mut words = cmdline.split_terminator('\0');
    let program = words.next()?.rsplit('/').next()?;
    let measured = program.starts_with("howdah-") || program == "pgbackrest";
    measured.then(|| [program].into_iter().chain(words).collect::<Vec<_>>().join(" "))
}

fn number(text: &str, label: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(label))?.split_whitespace().next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_is_known_by_its_program_and_not_its_arguments() {
        assert_eq!(ours("/howdah/howdah-agent\0job\0").as_deref(), Some("howdah-agent job"));
        assert_eq!(ours("pgbackrest\0backup\0").as_deref(), Some("pgbackrest backup"));
        for other in ["", "sh\0-c\0pgbackrest backup\0", "/var/cache/howdah-lab/bin/postgres\0"] {
            assert_eq!(ours(other), None, "{other:?}");
        }
    }
}
