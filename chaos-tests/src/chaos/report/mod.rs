//! One self-contained page about a run.

mod timeline;

use std::collections::BTreeMap;
use std::time::Duration;

use howdah_lab::moment::Moment;

use super::journal::{self, Journal, Outage, Role, SHORTEST_OUTAGE, clock};

const STYLE: &str = "body{font:15px/1.4 system-ui,sans-serif;margin:2em auto;padding:0 1em;max-width:1200px;color:#222}\
    h1{margin-bottom:.3em}h2{margin:1.4em 0 .4em}svg{display:block;width:100%;margin-bottom:6px}svg text{font-size:11px}\
    table{border-collapse:collapse}td,th{padding:.2em 1.4em .2em 0;border-bottom:1px solid #ddd;text-align:left;vertical-align:top;white-space:nowrap}\
    th{position:sticky;top:0;background:#fff}.n{text-align:right;font-variant-numeric:tabular-nums}tr:target{background:#fefcbf}\
    .verdict{padding:.6em 1em;font-weight:600;border-radius:4px;background:#fefcbf}.passed{background:#c6f6d5}.failed{background:#fed7d7}\
    .bad{color:#c53030;white-space:pre-wrap;overflow-wrap:anywhere}.note{color:#555;white-space:normal}";

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

fn plural(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

/// The run in a sentence.
pub(super) fn summary(journal: &Journal) -> String {
    let outages = journal.outages();
    let seconds = journal.tried_until.since(journal.began).as_secs();
    let longest = outages.iter().max_by_key(|outage| outage.length());
    format!(
        "{} in {} min {} s, with seed {}. The read-write Service acknowledged {}, and had {}{}.",
        plural(journal.rounds.len(), "fault"),
        seconds / 60,
        seconds % 60,
        journal.seed,
        plural(journal.history.acknowledged(), "commit"),
        plural(outages.len(), "outage"),
        longest.map_or(String::new(), |longest| format!(", the longest {}", journal::list(&[*longest]))),
    )
}

pub(super) fn html(journal: &Journal) -> String {
    let (class, verdict) = match (journal.problems().len(), journal.checks.is_empty(), journal.interrupted) {
        (0, true, _) => ("", "Unfinished: the data has not been checked.".to_owned()),
        (0, false, true) => ("", "Interrupted, with no violation so far.".to_owned()),
        (0, false, false) => ("passed", "Passed: no violation, and the cluster healed after every fault.".to_owned()),
        (count, ..) => ("failed", format!("Failed, with {}.", plural(count, "problem"))),
    };
    let failures: String = journal.failures.iter().map(|text| format!("<p class=bad>{}</p>", escape(text))).collect();
    let checks = journal.checks.iter().map(|check| {
        let ((verdict, detail), class) = (check.outcome.words(), if check.outcome.is_bad() { "bad" } else { "note" });
        format!(
            "<tr><td>{}<td class={class} style='white-space:nowrap'><b>{verdict}</b><td class={class}>{}",
            check.claim,
            escape(detail)
        )
    });
    let (subject, outages) = (escape(&journal.subject), journal.outages_by_round());
    format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content='width=device-width'>\
         <title>Chaos run: {subject}</title><style>{STYLE}</style>\
         <h1>Chaos run: {subject}</h1><p>{}</p><p class='verdict {class}'>{verdict}</p>{failures}<table>{}</table>\
         <h2>Outages by fault</h2><p class=note>An outage is a gap of {} ms or more between two commits acknowledged \
         through the read-write Service. Each fault counts with its longest.</p>{}\
         <h2>Timeline</h2>{}<h2>Every fault</h2>{}",
        summary(journal),
        checks.collect::<String>(),
        SHORTEST_OUTAGE.as_millis(),
        by_fault(journal, &outages),
        timeline::html(journal),
        rounds(journal, &outages),
    )
}

fn by_fault(journal: &Journal, outages: &[Vec<Outage>]) -> String {
    let mut kinds: BTreeMap<_, [Vec<(Duration, usize)>; 2]> = BTreeMap::new();
    for (index, (round, outages)) in journal.rounds.iter().zip(outages).enumerate() {
        let longest = outages.iter().map(|outage| outage.length()).max().unwrap_or_default();
        kinds.entry(round.fault).or_default()[usize::from(round.role == Role::Standby)].push((longest, index + 1));
    }
    let roles = 1 + usize::from(journal.rounds.iter().any(|round| round.role == Role::Standby));
    let show =
        |length: Duration| if length.is_zero() { "none".to_owned() } else { format!("{:.2} s", length.as_secs_f64()) };
    let mut table = "<table><tr><th>Fault".to_owned();
    for role in ["the primary", "a standby"].iter().take(roles) {
        table += &format!("<th class=n>Times at {role}<th class=n>Median<th class=n>Worst");
    }
    for (fault, by_role) in kinds {
        table += &format!("<tr><td>{fault}");
        for mut lengths in by_role.into_iter().take(roles) {
            lengths.sort();
            table += &match lengths.last() {
                None => "<td><td><td>".to_owned(),
                Some((worst, number)) => {
                    let (count, median) = (lengths.len(), show(lengths[lengths.len() / 2].0));
                    let worst =
                        if worst.is_zero() { show(*worst) } else { format!("<a href=#f{number}>{}</a>", show(*worst)) };
                    format!("<td class=n>{count}<td class=n>{median}<td class=n>{worst}")
                }
            };
        }
    }
    table + "</table>"
}

fn rounds(journal: &Journal, outages: &[Vec<Outage>]) -> String {
    let unhealed = if journal.interrupted { "interrupted" } else { "<span class=bad>not healed</span>" };
    let rows = journal.rounds.iter().zip(outages).zip(1..).map(|((round, outages), number)| {
        let seconds = |healed: Moment| format!("{:.0} s", healed.since(round.began).as_secs_f64());
        format!(
            "<tr id=f{number}><td class=n><a href=#t{number}>{number}</a><td class=n>{}<td>{}<td>{}<td class=n>{}<td class=n>{}<td class=note>{}",
            clock(round.began.since(journal.began)),
            round.fault,
            escape(&round.target()),
            journal::list(outages),
            round.healed.map_or(unhealed.to_owned(), seconds),
            escape(round.detail.as_deref().unwrap_or_default()),
        )
    });
    format!(
        "<table><tr><th class=n>#<th class=n>At<th>Fault<th>Aimed at<th class=n>Outages<th class=n>Whole after<th>{}</table>",
        rows.collect::<String>()
    )
}

#[cfg(test)]
mod tests {
    use clap::ValueEnum;

    use super::*;
    use crate::chaos::fault::Fault;
    use crate::chaos::journal::{Check, Outcome, Round};
    use crate::workload::Event;

    fn at(millis: u64) -> Moment {
        serde_json::from_value((millis * 1000).into()).unwrap()
    }

    /// A fault every 13 s. Those at the primary stop commits for a time that grows with their place among the faults.
    fn journal(count: u64) -> Journal {
        let mut journal = Journal::new("test", 1, at(0));
        for (index, (place, fault)) in (0..count).zip((0..).zip(Fault::value_variants()).cycle()) {
            let (start, role) = (index * 13_000 + 1_000, if index % 3 == 2 { Role::Standby } else { Role::Primary });
            let outage = if role == Role::Primary { 1_000 + place * 200 } else { 100 };
            let (instance, healed) = ("shop-1".to_owned(), Some(at(start + 12_500)));
            journal.rounds.push(Round { fault: *fault, instance, role, detail: None, began: at(start), healed });
            journal.primaries.push((at(start + outage), Some(format!("shop-{}", index / 2 % 3 + 1))));
            for time in [start].into_iter().chain((start + outage..start + 13_000).step_by(100)) {
                journal.history.add(Event::Acknowledged { value: time, began: at(time), at: at(time), timeline: 1 });
            }
            journal.tried_until = at(start + 13_000);
        }
        journal.checks.push(Check { claim: "All is well", outcome: Outcome::Held(String::new()) });
        journal
    }

    #[test]
    fn a_long_run_shows_every_fault_and_wraps_its_timeline() {
        let page = html(&journal(200));
        assert!(page.contains("Passed") && page.contains("134 outages, the longest 5.20 s"));
        assert_eq!(page.matches("<svg").count(), 15);
        for number in 1..=200 {
            assert!(page.contains(&format!("<tr id=f{number}>")) && page.contains(&format!(" id=t{number} ")));
        }
    }

    #[test]
    fn an_outage_that_never_ended_is_shown() {
        let mut journal = journal(2);
        journal.tried_until = at(60_000);
        assert_eq!(journal::list(&journal.outages_by_round()[1]), "at least 33.10 s, 1.20 s");
    }

    #[test]
    fn only_a_finished_run_with_every_check_made_passes() {
        let spoilers: [fn(&mut Journal); 5] = [
            |journal| journal.interrupted = true,
            |journal| journal.checks.clear(),
            |journal| journal.failures.push("<b> & stuck".to_owned()),
            |journal| journal.checks[0].outcome = Outcome::Violated("<b>".to_owned()),
            |journal| journal.checks[0].outcome = Outcome::Unknown("<b>".to_owned()),
        ];
        for (spoil, verdict) in
            spoilers.iter().zip(["Interrupted", "Unfinished", "&lt;b> &amp; stuck", "Failed", "Failed"])
        {
            let mut journal = journal(1);
            spoil(&mut journal);
            let page = html(&journal);
            assert!(page.contains(verdict) && !page.contains("Passed"), "{verdict}");
        }
    }
}
