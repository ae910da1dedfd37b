//! One self-contained page about a run.

use std::collections::BTreeSet;

use super::Journal;
use crate::workload::Moment;

/// The chart scrolls sideways, so that a second is always this many pixels.
const SECOND: f64 = 4.0;
const CHART_HEIGHT: f64 = 120.0;
const COLOURS: [&str; 3] = ["#2b6cb0", "#2f855a", "#805ad5"];
const STYLE: &str = "body{font:15px system-ui,sans-serif;margin:2em;color:#222}.chart{overflow-x:auto}\
    svg text{font-size:11px}table{border-collapse:collapse}td,th{padding:.2em .8em;border-bottom:1px solid #ddd;text-align:right}\
    td:nth-child(2),th:nth-child(2){text-align:left}.bad{color:#c53030;white-space:pre-wrap}";

fn escape(text: &str) -> String {
    text.replace('&', "&amp;").replace('<', "&lt;")
}

pub(super) fn html(title: &str, journal: &Journal) -> String {
    let origin = journal.primaries.first().map_or_else(Moment::now, |(at, _)| *at);
    let verdict = if journal.violations.is_empty() {
        "<p>No violation.</p>".to_owned()
    } else {
        journal.violations.iter().map(|violation| format!("<p class=bad>{}</p>", escape(violation))).collect()
    };
    let rows = journal.rounds.iter().enumerate().map(|(index, round)| {
        let [at, outage, whole] = [
            round.began.since(origin),
            journal.history.outage_within(round.began, round.ended),
            round.ended.since(round.began),
        ]
        .map(|duration| duration.as_secs_f64());
        format!("<tr><td>{}<td>{}<td>{at:.0} s<td>{outage:.2} s<td>{whole:.0} s", index + 1, escape(&round.title))
    });
    format!(
        "<!doctype html><meta charset=utf-8><title>Howdah chaos run</title><style>{STYLE}</style>\
         <h1>{}</h1>{verdict}<p>{} faults, and {} commits acknowledged through the read-write Service.</p>\
         <h2>Faults, commits per second, and the primary</h2><div class=chart>{}</div>\
         <h2>Outages</h2><table><tr><th>#<th>Fault<th>At<th>Outage<th>Whole again after{}</table>",
        escape(title),
        journal.rounds.len(),
        journal.history.acknowledged(),
        chart(journal, origin),
        rows.collect::<String>(),
    )
}

fn chart(journal: &Journal, origin: Moment) -> String {
    let x = |at: Moment| at.since(origin).as_secs_f64() * SECOND;
    let rates = journal.history.commits_per_second(origin);
    let (width, peak) = (rates.len() as f64 * SECOND, rates.iter().max().copied().unwrap_or(0).max(1));
    let floor = 20.0 + CHART_HEIGHT;
    let mut svg = format!("<svg width={:.0} height={}>", width + 70.0, floor + 45.0);
    for (index, round) in journal.rounds.iter().enumerate() {
        let (left, span) = (x(round.began), x(round.ended) - x(round.began));
        svg += &format!(
            "<rect x={left:.0} y=0 width={:.0} height={floor} fill=#feebc8><title>{}</title></rect>\
             <text x={left:.0} y=13 dx=2>{}</text>",
            (span - 2.0).max(1.0),
            escape(&round.title),
            index + 1,
        );
    }
    let point = |(second, rate): (usize, &usize)| {
        let (left, y) = (second as f64 * SECOND, floor - CHART_HEIGHT * *rate as f64 / peak as f64);
        format!("{left},{y:.0} {},{y:.0} ", left + SECOND)
    };
    let points: String = rates.iter().enumerate().map(point).collect();
    svg += &format!("<polyline fill=none stroke=#222 points='{points}'/><text x={width:.0} y=28 dx=4>{peak}/s</text>");

    let names: BTreeSet<&String> = journal.primaries.iter().filter_map(|(_, name)| name.as_ref()).collect();
    let ends = journal.primaries.iter().skip(1).map(|(at, _)| x(*at)).chain([width]);
    for ((at, name), right) in journal.primaries.iter().zip(ends) {
        let Some(name) = name else { continue };
        let colour = COLOURS[names.iter().position(|known| *known == name).unwrap_or(0) % COLOURS.len()];
        let (left, top) = (x(*at), floor + 4.0);
        svg += &format!(
            "<rect x={left:.0} y={top} width={:.0} height=18 fill='{colour}'/><text x={left:.0} y={top} dx=3 dy=13 fill=#fff>{}</text>",
            (right - left).max(1.0),
            escape(name),
        );
    }
    for second in (0..rates.len()).step_by(30) {
        svg += &format!("<text x={} y={}>{second} s</text>", second as f64 * SECOND, floor + 38.0);
    }
    svg + "</svg>"
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_violation_is_shown_as_text() {
        let page = html("run", &Journal { violations: vec!["<b> & lost".to_owned()], ..Journal::default() });
        assert!(page.contains("&lt;b> &amp; lost") && !page.contains("No violation"));
    }
}
