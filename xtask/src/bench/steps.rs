//! Breaks an outage into steps, by what the agents and PostgreSQL logged.

use std::ops::Range;
use std::time::Duration;

use howdah_chaos::cluster::Record;
use howdah_lab::api::Object;
use howdah_lab::moment::Moment;
use serde_json::Value;

use super::moment;
use super::verdict::median;

/// Each step is named after what ends it.
const STEPS: [&str; 7] = ["detected", "opened", "chosen", "promoted", "admitted", "Service", "commit"];

/// A line of a container's log.
#[derive(Clone, Debug)]
pub struct Line {
    pub at: Moment,
    pod: String,
    container: String,
    text: String,
    /// Null unless the text is JSON.
    fields: Value,
}

/// How long each step took. One whose end no log shows is counted in the next.
pub type Steps = [Option<Duration>; STEPS.len()];

impl Line {
    /// Reads a line of `kubectl logs --prefix --timestamps`. A program's own timestamp is the more exact.
    pub fn parse(line: &str) -> Option<Self> {
        let (source, rest) = line.strip_prefix("[pod/")?.split_once("] ")?;
        let ((pod, container), (stamp, text)) = (source.split_once('/')?, rest.split_once(' ')?);
        let fields: Value = serde_json::from_str(text).unwrap_or_default();
        let time: jiff::Timestamp = fields.text("/timestamp").parse().or_else(|_| stamp.parse()).ok()?;
        let at = moment(time.as_microsecond().try_into().ok()?).ok()?;
        Some(Self { at, pod: pod.to_owned(), container: container.to_owned(), text: text.to_owned(), fields })
    }

    /// The line as a person reads it, with its time in seconds from `origin`.
    pub fn show(&self, origin: Moment) -> String {
        let seconds = self.at.since(origin).as_secs_f64() - origin.since(self.at).as_secs_f64();
        let text = self.fields.as_object().map_or(self.text.clone(), |fields| {
            let telling = |name: &str| !matches!(name, "timestamp" | "level" | "target" | "message");
            let details = fields.iter().filter(|(name, _)| telling(name)).map(|(name, value)| {
                format!(" {name}={}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
            });
            self.fields.text("/message").to_owned() + &details.collect::<String>()
        });
        format!("{seconds:+8.3} {} {:8} {text}", self.pod, self.container)
    }

    fn says(&self, message: &str) -> bool {
        self.fields["message"] == message
    }

    fn entered(&self, phase: &str) -> bool {
        self.says("entered a phase") && self.fields["phase"] == phase
    }

    fn record(&self) -> Option<Record> {
        serde_json::from_str(self.fields.text("/record")).ok().filter(|_| self.says("saw a record"))
    }
}

/// `log` is in order of time, and begins with the fault.
pub fn split(gap: &Range<Moment>, log: &[Line]) -> Steps {
    let first = |after: Option<usize>, wanted: &dyn Fn(&Line) -> bool| {
        let from = after?;
        log[from..].iter().position(wanted).map(|offset| from + offset)
    };
    let detected = first(Some(0), &|line| line.says("entered a phase"));
    let opened = first(Some(0), &|line| line.record().is_some_and(|record| record.primary.is_none()));
    let epoch = opened.and_then(|index| log[index].record()).map(|record| record.epoch);
    let chosen = first(opened, &|line| line.record().is_some_and(|it| it.primary.is_some() && Some(it.epoch) >= epoch));
    let promoted = first(chosen, &|line| line.says("database system is ready to accept connections"));
    let access = first(promoted.or(detected), &|line| line.entered("Serving") || line.entered("Blocked"));
    let routed = first(access, &|line| line.says("the read-write Service leads here"));

    let ends = [detected, opened, chosen, promoted, access, routed].map(|index| index.map(|index| log[index].at));
    let mut ends = ends.into_iter().chain([Some(gap.end)]);
    let mut previous = gap.start;
    STEPS.map(|_| {
        // What is done while commits still go on, or again, costs no time.
        let end = ends.next().flatten()?.min(gap.end).max(previous);
        Some(end.since(std::mem::replace(&mut previous, end)))
    })
}

/// A table of each step's median, with a row for each kind of outage.
pub fn table(rows: &[(&str, Vec<Steps>)]) -> String {
    let title = "Median of each step, in ms";
    let width = rows.iter().map(|(name, _)| name.len()).fold(title.len(), usize::max);
    let row = |name: &str, cells: [String; STEPS.len()]| {
        format!("{name:width$}{}", cells.map(|cell| format!("{cell:>10}")).concat())
    };
    let medians = |runs: &[Steps]| {
        std::array::from_fn(|step| {
            let millis: Vec<_> = runs.iter().filter_map(|run| run[step]).map(|it| it.as_secs_f64() * 1e3).collect();
            median(&millis).map_or("-".to_owned(), |median| format!("{median:.0}"))
        })
    };
    let body = rows.iter().map(|(name, runs)| row(name, medians(runs)));
    [row(title, STEPS.map(str::to_owned))].into_iter().chain(body).collect::<Vec<_>>().join("\n")
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn line(millis: u32, mut fields: Value) -> Line {
        fields["timestamp"] = format!("1970-01-01T00:00:00.{millis:03}Z").into();
        Line::parse(&format!("[pod/shop-2-0/agent] 1970-01-01T00:00:09Z {fields}")).unwrap()
    }

    fn phase(millis: u32, phase: &str) -> Line {
        line(millis, json!({"message": "entered a phase", "phase": phase}))
    }

    fn record(millis: u32, epoch: u64, primary: Option<&str>) -> Line {
        let primary = primary.map(|instance| json!({"instance": instance, "id": "a1"}));
        let record = json!({"epoch": epoch, "primary": primary, "voters": [], "copies": 2});
        line(millis, json!({"message": "saw a record", "record": record.to_string()}))
    }

    fn millis(gap: Range<u64>, log: &[Line]) -> [Option<u128>; 7] {
        let gap = moment(gap.start * 1000).unwrap()..moment(gap.end * 1000).unwrap();
        split(&gap, log).map(|step| step.map(|step| step.as_millis()))
    }

    #[test]
    fn the_steps_of_an_election_add_up_to_the_outage() {
        let log = [
            phase(110, "Detached"),
            record(130, 2, None),
            record(135, 1, Some("shop-1")),
            record(140, 2, None),
            record(160, 2, Some("shop-2")),
            line(170, json!({"message": "database system is ready to accept read-only connections"})),
            line(200, json!({"message": "database system is ready to accept connections"})),
            phase(250, "Serving"),
            line(310, json!({"message": "the read-write Service leads here"})),
        ];
        assert_eq!(millis(100..380, &log), [10, 20, 30, 40, 50, 60, 70].map(Some));
        assert_eq!(millis(120..300, &log), [0, 10, 30, 40, 50, 50, 0].map(Some));
    }

    #[test]
    fn a_primary_that_resumes_has_no_election() {
        let log = [phase(110, "Waiting"), phase(300, "Serving")];
        assert_eq!(millis(100..380, &log), [Some(10), None, None, None, Some(190), None, Some(80)]);
    }

    #[test]
    fn a_line_that_is_not_json_has_the_runtimes_time() {
        let line = Line::parse("[pod/a-0/postgres] 1970-01-01T00:00:01.5Z LOG: ready").unwrap();
        assert_eq!(line.show(moment(2_000_000).unwrap()), "  -0.500 a-0 postgres LOG: ready");
    }
}
