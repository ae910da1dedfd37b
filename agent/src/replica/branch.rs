//! Tells apart the timelines of two replicas that were promoted at the same LSN and drew the same id.
//!
//! PostgreSQL begins a new history file with a copy of its parent's, comments included. So a comment that is put there
//! before a promotion reaches every later timeline, every standby, and the repository.

use std::collections::BTreeMap;

use anyhow::Result;
use howdah_quorum::Timeline;

use crate::local::Postgres;
use crate::state::source::SourceState;
use crate::{Layout, files};

const PREFIX: &str = "# Howdah's timeline ";

/// A random word for each timeline that the promotion of a replica began.
pub type Signatures = BTreeMap<Timeline, String>;

pub fn history(layout: &Layout, timeline: Timeline) -> Result<String> {
    let name = howdah_archive::Timeline(timeline.0).history_name();
    Ok(String::from_utf8_lossy(&files::read(&layout.wal().join(name))?.unwrap_or_default()).into_owned())
}

/// From the history of `head`, which may also have the comment of a promotion that left it.
pub fn signatures(head: Timeline, history: &str) -> Signatures {
    let signature = |line: &str| {
        let (id, word) = line.strip_prefix(PREFIX)?.split_once(' ')?;
        Some((Timeline(id.parse().ok()?), word.trim().to_owned())).filter(|(id, _)| *id <= head)
    };
    history.lines().filter_map(signature).collect()
}

/// Does nothing for a promotion within a cluster, whose record never gives an id out twice.
pub async fn sign(postgres: &Postgres, source: &SourceState, from: Timeline, onto: Timeline) -> Result<()> {
    if source.record.borrow().as_ref().is_none_or(|record| record.branched.is_none_or(|first| first <= from)) {
        return Ok(());
    }
    let sign = move |layout: &Layout| {
        let signed = format!("{}\n{PREFIX}{onto} {:016x}\n", history(layout, from)?.trim_end(), rand::random::<u64>());
        files::replace(&layout.wal().join(howdah_archive::Timeline(from.0).history_name()), signed.trim_start())
    };
    postgres.volume.with(sign).await
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_signature_of_a_timeline_counts_and_none_of_a_later_one() {
        let history =
            "# Howdah's timeline 9 aa\n# Howdah's timeline 9 bb\n\n1\t0/30\tno target\n# Howdah's timeline 20 cc\n";
        assert_eq!(signatures(Timeline(9), history), [(Timeline(9), "bb".to_owned())].into());
    }
}
