//! Timeline history files: those that replay follows, and the one that promotion writes.

use howdah_archive::{Lineage, Lsn, Timeline};

/// The file of each timeline but the first. Prepared transactions are looked up through those of the ancestors.
pub fn of(lineage: &Lineage) -> Vec<(Timeline, String)> {
    let mut text = String::new();
    let step = |((parent, _), (timeline, begins)): ((Timeline, Lsn), (Timeline, Lsn))| {
        text += &format!("{}\t{begins}\tpromoted\n", parent.0);
        (timeline, text.clone())
    };
    lineage.timelines().zip(lineage.timelines().skip(1)).map(step).collect()
}

/// Where replay ended, and the history that is true of the data. None if `written` does not branch from `followed`.
///
/// PostgreSQL copies the history of the timeline that it was told to follow, even if replay stopped on an ancestor.
/// The switch points then run backwards, and name timelines that the data has never been on.
pub fn fix(written: &str, followed: Timeline) -> Option<(Lsn, String)> {
    let entry = |line: &str| {
        let mut words = line.split_whitespace();
        Some((words.next()?.parse::<u32>().ok()?, words.next()?.parse::<Lsn>().ok()?))
    };
    let entries = || written.lines().filter_map(entry);
    let (_, end) = entries().find(|(timeline, _)| *timeline == followed.0)?;
    let mut fixed = String::new();
    for (timeline, switch) in entries() {
        if switch >= end {
            return Some((end, format!("{fixed}{timeline}\t{end}\trestored\n")));
        }
        fixed += &format!("{timeline}\t{switch}\tpromoted\n");
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_history_ends_on_the_timeline_where_replay_did() {
        let fixed = |end: &str| {
            let written = format!("1\t0/30\tno target\n\n4\t0/50\tno target\n\n7\t{end}\tat \"a\n9 0/1\"\n");
            fix(&written, Timeline(7)).unwrap().1
        };
        assert_eq!(fixed("0/20"), "1\t0/20\trestored\n");
        assert_eq!(fixed("0/50"), "1\t0/30\tpromoted\n4\t0/50\trestored\n");
        assert_eq!(fixed("0/60"), "1\t0/30\tpromoted\n4\t0/50\tpromoted\n7\t0/60\trestored\n");
        assert_eq!(fix("1\t0/30\tno target\n", Timeline(7)), None);
    }
}
