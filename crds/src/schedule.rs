//! Schedules in CronJob's syntax, and when they next run.
//!
//! The cron crate speaks another dialect: it wants seconds, counts Sunday as 1, and needs both the day of the month
//! and the weekday to match where CronJob takes either.

use std::collections::BTreeSet;

use jiff::Timestamp;
use jiff::tz::{AmbiguousOffset, Offset, TimeZone};

pub(crate) const CRON_ADVICE: &str = "must have five fields (minute, hour, day of the month, month, weekday), \
    as in \"0 2 * * *\", or be one of @hourly, @daily, @weekly, @monthly and @yearly";

const WEEKDAYS: [&str; 7] = ["sun", "mon", "tue", "wed", "thu", "fri", "sat"];
const MONTHS: [&str; 12] = ["jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec"];

#[derive(Clone, Debug, PartialEq)]
pub struct Cron {
    text: String,
    /// It runs when any of these does.
    alternatives: Vec<cron::Schedule>,
}

impl Cron {
    /// The error is advice that follows a field's name.
    pub fn parse(text: &str) -> Result<Self, String> {
        if text.contains("TZ=") {
            return Err("cannot name a time zone: put it in timeZone".to_owned());
        }
        let mut written: Vec<String> = text.split_whitespace().map(str::to_owned).collect();
        let lower = written.join(" ").to_ascii_lowercase();
        let spelt_out = match lower.as_str() {
            "@yearly" | "@annually" => "0 0 1 1 *",
            "@monthly" => "0 0 1 * *",
            "@weekly" => "0 0 * * 0",
            "@daily" | "@midnight" => "0 0 * * *",
            "@hourly" => "0 * * * *",
            fields => fields,
        }
        .replace('?', "*");
        let [minute, hour, day, month, weekday] = spelt_out.split(' ').collect::<Vec<_>>()[..] else {
            return Err(CRON_ADVICE.to_owned());
        };
        let bad = |what: &str| format!("has a bad {what}: use values, ranges and steps, as in \"30 2 * * 1-5\"");
        let month = numbered(month, &MONTHS, 1);
        let weekday = numbered(weekday, &WEEKDAYS, 0);
        let fields = [minute, hour, day, &month];
        for (index, what) in ["minute (0-59)", "hour (0-23)", "day (1-31)", "month (1-12)"].into_iter().enumerate() {
            let mut alone = ["*"; 4];
            alone[index] = fields[index];
            schedule(alone, "*").ok_or_else(|| bad(what))?;
        }
        let days = weekdays(&weekday)
            .ok_or_else(|| bad("weekday (0-7, or sun to sat; a range cannot wrap, so write sat,sun)"))?;
        let names = days.iter().map(|day| WEEKDAYS[day % 7]).collect::<Vec<_>>().join(",");
        let is_any = |field: &str| field.split(',').any(|part| part == "*" || part == "*/1");
        let alternatives = if is_any(day) || is_any(&weekday) {
            vec![schedule(fields, &names)]
        } else {
            vec![schedule(fields, "*"), schedule([minute, hour, "*", &month], &names)]
        };
        // Most crons take 7 for Sunday, but CronJob does not.
        if let Some(last) = written.last_mut().filter(|_| days.contains(&7)) {
            *last = days.iter().map(|day| (day % 7).to_string()).collect::<Vec<_>>().join(",");
        }
        let text = if lower.starts_with('@') { lower } else { written.join(" ") };
        let cron = Self { text, alternatives: alternatives.into_iter().flatten().collect() };
        match cron.next_after(Timestamp::UNIX_EPOCH, &Zone::default()) {
            Some(_) => Ok(cron),
            None => Err("names a day that its months do not have, and would never run: choose another".to_owned()),
        }
    }

    /// As a CronJob takes it.
    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Like CronJob, it passes over a time that a change of clocks skips.
    pub fn next_after(&self, time: Timestamp, zone: &Zone) -> Option<Timestamp> {
        // The crate is given the zone's wall clock as if it were UTC.
        let wall = Offset::UTC.to_timestamp(zone.0.to_datetime(time)).ok()?;
        let wall = chrono::DateTime::from_timestamp(wall.as_second(), 0)?;
        let instant = |run: chrono::DateTime<chrono::Utc>| {
            let run = Offset::UTC.to_datetime(Timestamp::from_second(run.timestamp()).ok()?);
            let offsets = match zone.0.to_ambiguous_timestamp(run).offset() {
                AmbiguousOffset::Unambiguous { offset } => [offset, offset],
                AmbiguousOffset::Fold { before, after } => [before, after],
                AmbiguousOffset::Gap { .. } => return None,
            };
            offsets.into_iter().filter_map(|offset| offset.to_timestamp(run).ok()).find(|run| *run > time)
        };
        self.alternatives.iter().filter_map(|schedule| schedule.after(&wall).find_map(instant)).min()
    }
}

fn schedule(fields: [&str; 4], weekday: &str) -> Option<cron::Schedule> {
    let is_plain = |field: &&str| !field.is_empty() && field.chars().all(|c| c.is_ascii_digit() || "*,-/".contains(c));
    fields.iter().all(is_plain).then(|| format!("0 {} {weekday}", fields.join(" ")).parse().ok())?
}

/// Replaces names by numbers.
fn numbered(field: &str, names: &[&str], first: usize) -> String {
    let parts = field.split_inclusive([',', '-', '/']).map(|part| {
        let word = part.trim_end_matches([',', '-', '/']);
        let number = names.iter().position(|name| *name == word);
        number.map_or(part.to_owned(), |index| part.replacen(word, &(index + first).to_string(), 1))
    });
    parts.collect()
}

/// From 0 to 7, both of which are Sunday.
fn weekdays(field: &str) -> Option<BTreeSet<usize>> {
    let mut days = BTreeSet::new();
    for part in field.split(',') {
        let (range, step) = match part.split_once('/') {
            Some((range, step)) => (range, Some(step.parse().ok().filter(|step| *step > 0)?)),
            None => (part, None),
        };
        let (first, last): (usize, usize) = match range.split_once('-') {
            _ if range == "*" => (0, 6),
            Some((first, last)) => (first.parse().ok()?, last.parse().ok()?),
            None => range.parse().ok().map(|day| (day, if step.is_some() { 6 } else { day }))?,
        };
        if first > last || last > 7 {
            return None;
        }
        days.extend((first..=last).step_by(step.unwrap_or(1)));
    }
    Some(days)
}

#[derive(Clone, Debug, PartialEq)]
pub struct Zone(TimeZone);

impl Default for Zone {
    fn default() -> Self {
        Self(TimeZone::UTC)
    }
}

impl Zone {
    pub fn named(name: &str) -> Result<Self, &'static str> {
        let zone = TimeZone::get(name).ok().filter(|zone| zone.iana_name().is_some());
        zone.map(Self).ok_or("must be a time zone's name, such as Europe/Berlin or UTC")
    }

    /// In the case that Kubernetes demands.
    pub fn name(&self) -> &str {
        self.0.iana_name().unwrap_or("UTC")
    }
}
