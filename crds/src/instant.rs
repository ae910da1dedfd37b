//! Instants, as people and PostgreSQL write them.

use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::{Offset, TimeZone};

pub(crate) const NO_ZONE_ADVICE: &str = "has no time zone, and so is ambiguous: \
    write it as 2026-12-24 17:59:00+01, 2026-12-24T16:59:00Z or 2026-12-24 17:59 Europe/Berlin";
const FORM_ADVICE: &str = "must be a date, a time and a zone, \
    such as 2026-12-24 17:59:00+01, 2026-12-24T16:59:00Z or 2026-12-24 17:59 Europe/Berlin";
const ZONE_ADVICE: &str =
    "has a time zone that is unknown or ambiguous: give an offset such as +01:00, or a name such as Europe/Berlin";
const CLOCK_CHANGE_ADVICE: &str =
    "is ambiguous, because a change of clocks repeats or skips that hour: give an offset, such as +01:00";

/// PostgreSQL's log and `date` write these. Those with several common meanings, such as CST and IST, are left out.
const ABBREVIATIONS: [(i8, &[&str]); 13] = [
    (-8, &["PST"]),
    (-7, &["PDT", "MST"]),
    (-6, &["MDT"]),
    (-5, &["EST", "CDT"]),
    (-4, &["EDT"]),
    (0, &["Z", "UTC", "GMT", "WET"]),
    (1, &["CET", "WEST"]),
    (2, &["CEST", "EET", "SAST"]),
    (3, &["EEST", "MSK"]),
    (8, &["HKT", "SGT", "AWST"]),
    (9, &["JST", "KST"]),
    (10, &["AEST"]),
    (11, &["AEDT"]),
];

/// Beside ISO 8601. None has the day and the month as numbers before the year, since their order differs by country.
const DATES: [&str; 8] =
    ["%Y-%m-%d", "%Y/%m/%d", "%a, %d %b %Y", "%a %d %b %Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y", "%B %d, %Y"];
const DATES_BEFORE_YEAR: [&str; 2] = ["%a %b %d", "%a %d %b"];
const TIMES: [&str; 4] = ["%H:%M:%S%.f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];

/// The error is advice that follows a field's name.
pub fn parse_instant(text: &str) -> Result<Timestamp, &'static str> {
    let text = normalize_zone(text.trim());
    let words: Vec<&str> = text.split_whitespace().collect();
    let text = words.join(" ");
    if let Ok(instant) = text.parse() {
        return Ok(instant);
    }
    if wall_clock(&text).is_some() {
        return Err(NO_ZONE_ADVICE);
    }
    // Go writes an abbreviation after the offset.
    if let [date, time, offset, name] = words[..]
        && offset.starts_with(['+', '-'])
        && (offset.starts_with(name) || name.len() >= 3 && name.bytes().all(|c| c.is_ascii_uppercase()))
    {
        return parse_instant(&format!("{date} {time} {offset}"));
    }
    // The zone comes last, but `date` puts it before the year.
    let split = (0..words.len()).rev().take(2).find_map(|index| {
        let rest = [&words[..index], &words[index + 1..]].concat().join(" ");
        Some((wall_clock(&rest)?, words[index]))
    });
    let bracketed = || text.strip_suffix(']')?.split_once('[').and_then(|(rest, zone)| Some((wall_clock(rest)?, zone)));
    let (wall, zone) = split.or_else(bracketed).ok_or(FORM_ADVICE)?;
    time_zone(zone).ok_or(ZONE_ADVICE)?.to_ambiguous_timestamp(wall).unambiguous().map_err(|_| CLOCK_CHANGE_ADVICE)
}

/// Writes out a zone that follows the time with no space: `UTC`, or an offset of one digit.
fn normalize_zone(text: &str) -> String {
    match text.as_bytes() {
        [.., b':', _, _, sign @ (b'+' | b'-'), hour] | [.., b' ', sign @ (b'+' | b'-'), hour]
            if hour.is_ascii_digit() =>
        {
            format!("{}{}0{}", &text[..text.len() - 2], char::from(*sign), char::from(*hour))
        }
        [.., b'0'..=b'9', b'U', b'T', b'C'] => text.replace("UTC", " UTC"),
        _ => text.to_owned(),
    }
}

fn wall_clock(text: &str) -> Option<DateTime> {
    // jiff would drop an offset or a zone in silence.
    let has_zone = text.contains('[') || text.parse::<Timestamp>().is_ok();
    let iso = text.parse().ok().filter(|_| !has_zone);
    let layouts = TIMES.into_iter().flat_map(|time| {
        let year_last = DATES_BEFORE_YEAR.map(|date| format!("{date} {time} %Y"));
        DATES.map(|date| format!("{date} {time}")).into_iter().chain(year_last)
    });
    let other = || layouts.into_iter().find_map(|layout| DateTime::strptime(layout, text).ok());
    iso.or_else(other).filter(|wall: &DateTime| wall.year() >= 1970)
}

fn time_zone(word: &str) -> Option<TimeZone> {
    let upper = word.to_ascii_uppercase();
    if let Some((hours, _)) = ABBREVIATIONS.iter().find(|(_, names)| names.contains(&upper.as_str())) {
        Offset::from_hours(*hours).ok().map(TimeZone::fixed)
    } else if word.starts_with(['+', '-']) {
        jiff::fmt::temporal::DateTimeParser::new().parse_time_zone(word).ok()
    } else {
        TimeZone::get(word).ok().filter(|_| word.contains('/'))
    }
}
