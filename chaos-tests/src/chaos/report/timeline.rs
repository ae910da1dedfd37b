//! Faults, throughput, outages and the primary against time, in rows like lines of text.

use std::collections::BTreeSet;
use std::time::Duration;

use howdah_lab::moment::Moment;

use super::escape;
use crate::chaos::journal::{Journal, Outage, clock};

const ROW_SECONDS: usize = 180;
const WIDTH: f64 = 1080.0;
/// Room for the scale, and for a label that begins at the end of a row.
const MARGINS: (f64, f64) = (40.0, 115.0);
/// Labels take turns on three lines above this.
const TOP: f64 = 40.0;
const FLOOR: f64 = 100.0;
/// One for each of the most instances that a cluster can have.
const COLOURS: [&str; 9] =
    ["#2b6cb0", "#2f855a", "#805ad5", "#975a16", "#2c7a7b", "#b83280", "#4a5568", "#1a365d", "#5f370e"];

pub(super) fn html(journal: &Journal) -> String {
    let rates = journal.history.commits_per_second(journal.began);
    let total = rates.len().max(journal.tried_until.since(journal.began).as_secs() as usize + 1);
    let names: BTreeSet<&str> = journal.primaries.iter().filter_map(|(_, name)| name.as_deref()).collect();
    let (span, peak) = (total.min(ROW_SECONDS), rates.iter().max().copied().unwrap_or(0).max(1));
    let chart = Chart { journal, outages: journal.outages(), names: names.into_iter().collect(), rates, span, peak };
    let key: String = (chart.names.iter())
        .map(|name| format!(" <span style='white-space:nowrap;color:{}'>■ {}</span>", chart.colour(name), escape(name)))
        .collect();
    let rows: String = (0..total).step_by(span).map(|start| chart.row(start)).collect();
    format!(
        "<p class=note>The line is commits per second. A fault is shaded until the cluster was whole again, and outages \
         are <span class=bad>red</span>. The bar is the primary:{key}</p>{rows}"
    )
}

struct Chart<'a> {
    journal: &'a Journal,
    outages: Vec<Outage>,
    names: Vec<&'a str>,
    rates: Vec<usize>,
    /// Seconds in a row.
    span: usize,
    peak: usize,
}

impl Chart<'_> {
    fn colour(&self, name: &str) -> &'static str {
        COLOURS[self.names.iter().position(|known| *known == name).unwrap_or(0) % COLOURS.len()]
    }

    fn row(&self, start: usize) -> String {
        let Self { journal, span, peak, .. } = *self;
        let x_of = |second: f64| (second - start as f64) * WIDTH / span as f64;
        let x = |at: Moment| x_of(at.since(journal.began).as_secs_f64());
        // The left edge and the width of the part of a period that falls in this row.
        let clip = |from, to| {
            let (left, right) = (x(from).max(0.0), x(to).min(WIDTH));
            (left <= right).then_some((left, (right - left).max(1.0)))
        };
        let bar = |(left, width): (f64, f64), top: f64, height: f64, fill: &str, tip: &str| {
            format!(
                "<rect x={left:.1} y={top} width={width:.1} height={height} fill='{fill}'><title>{tip}</title></rect>"
            )
        };
        let mut svg = format!("<svg viewBox='-{} 0 {} {}'>", MARGINS.0, WIDTH + MARGINS.0 + MARGINS.1, FLOOR + 34.0);
        let mut labels = String::new();

        for (round, number) in journal.rounds.iter().zip(1..) {
            let Some(place) = clip(round.began, round.healed.unwrap_or(journal.tried_until).max(round.began)) else {
                continue;
            };
            let tip = format!("{number}: {}, {}", round.fault, escape(&round.target()));
            svg += &bar(place, TOP, FLOOR - TOP, "#feebc8", &tip);
            if (0.0..WIDTH).contains(&x(round.began)) {
                let (left, line) = (place.0, f64::from((number - 1) % 3) * 13.0);
                svg += &format!("<path d='M{left:.1} {line}V{FLOOR}' stroke='#d69e2e'/>");
                labels += &format!(
                    "<a href=#f{number}><text id=t{number} x={left:.1} y={line} dx=3 dy=10>{number} {}</text></a>",
                    round.fault
                );
            }
        }
        for outage in &self.outages {
            let tip = format!("outage of {:.2?}", outage.length());
            svg.extend(clip(outage.from, outage.to).map(|place| bar(place, TOP, FLOOR - TOP, "#fc8181", &tip)));
        }
        // The first and the last second are not whole, and would show as dips.
        let whole = self.rates.iter().position(|rate| *rate > 0).unwrap_or(0) + 1..self.rates.len().saturating_sub(1);
        let seconds = self.rates.iter().enumerate().skip(start).take(span).filter(|(second, _)| whole.contains(second));
        let steps = seconds.map(|(second, rate)| {
            let y = FLOOR - (FLOOR - TOP) * *rate as f64 / peak as f64;
            format!("{:.0},{y:.0} {:.0},{y:.0} ", x_of(second as f64), x_of(second as f64 + 1.0))
        });
        svg += &format!("<polyline fill=none stroke='#222' points='{}'/>", steps.collect::<String>());
        svg += &format!("<g text-anchor=end><text x=-4 y={TOP} dy=8>{peak}/s</text><text x=-4 y={FLOOR}>0</text></g>");

        let ends = journal.primaries.iter().skip(1).map(|(at, _)| *at).chain([journal.tried_until]);
        for ((from, name), to) in journal.primaries.iter().zip(ends) {
            let (Some(name), Some(place)) = (name, clip(*from, to)) else { continue };
            svg += &bar(place, FLOOR + 3.0, 15.0, self.colour(name), &escape(name));
            if place.1 > name.len() as f64 * 7.0 + 4.0 {
                svg += &format!("<text x={:.1} y={FLOOR} dx=3 dy=14 fill='#fff'>{}</text>", place.0, escape(name));
            }
        }
        for second in (start..start + span).step_by(if span > 60 { 30 } else { 5 }) {
            let time = clock(Duration::from_secs(second as u64));
            svg += &format!("<text x={:.0} y={FLOOR} dy=30 fill='#555'>{time}</text>", x_of(second as f64));
        }
        svg + &labels + "</svg>"
    }
}
