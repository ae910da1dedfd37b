//! The instant that someone means by "10 minutes ago" or "yesterday 17:00 CET".

use howdah_crds::instant::parse_instant;
use howdah_crds::units::parse_period;
use jiff::tz::TimeZone;
use jiff::{Timestamp, ToSpan};

const ADVICE: &str = "must be an instant, such as \"10 minutes ago\", \"yesterday 17:00 CET\", \
    \"2026-12-24 17:59:00+01\" or latest";
const ZONE_ADVICE: &str = "has no time zone, and so is ambiguous: add one, such as UTC, +01:00 or Europe/Berlin";
const NUMBERS: [&str; 12] =
    ["one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"];

/// None for the latest commit. The error is advice that follows the flag's name.
pub fn parse(text: &str, now: Timestamp) -> Result<Option<Timestamp>, &'static str> {
    let lower = text.to_lowercase();
    let words: Vec<&str> = lower.split_whitespace().collect();
    let as_typed: Vec<&str> = text.split_whitespace().collect();
    let time = match words[..] {
        ["latest" | "now"] => return Ok(None),
        [ref period @ .., "ago"] => before(&period.join(" "), now).ok_or(ADVICE)?,
        [day @ ("today" | "yesterday"), ..] => on_day(i32::from(day == "yesterday"), &as_typed[1..], now)?,
        [clock, ..] if is_clock(clock) => on_day(0, &as_typed, now)?,
        _ => match before(words.join(" ").trim_start_matches("now").trim_start_matches([' ', '-']), now) {
            Some(time) => time,
            None => parse_instant(text).map_err(|advice| if advice.starts_with("must") { ADVICE } else { advice })?,
        },
    };
    if time > now { Err("is in the future: check its time zone, or use latest") } else { Ok(Some(time)) }
}

fn is_clock(word: &str) -> bool {
    word.split_once(':').is_some_and(|(hour, _)| hour.len() <= 2 && hour.parse::<u8>().is_ok())
}

fn before(period: &str, now: Timestamp) -> Option<Timestamp> {
    let in_digits = |word: &str| match NUMBERS.iter().position(|number| *number == word) {
        Some(index) => (index + 1).to_string(),
        None if word == "a" || word == "an" => "1".to_owned(),
        None => word.to_owned(),
    };
    let period = period.replace("half an hour", "30m");
    let words: Vec<String> = period.split(' ').filter(|word| *word != "and").map(in_digits).collect();
    // 01:30:00 would be read as a period, and a time of day may be meant.
    now.checked_sub(parse_period(&words.join(" ")).filter(|_| !period.contains(':'))?).ok()
}

/// `words` are a time of day and its zone, by whose calendar the days are counted.
fn on_day(days_ago: i32, words: &[&str], now: Timestamp) -> Result<Timestamp, &'static str> {
    let words: Vec<&str> = words.iter().copied().filter(|word| !word.eq_ignore_ascii_case("at")).collect();
    let (zone, clock) = match words[..] {
        [] => return Err("names a whole day: add a time and its zone, such as 17:00 UTC"),
        [_] => return Err(ZONE_ADVICE),
        [.., last] if ["am", "pm"].contains(&last.to_lowercase().as_str()) => return Err(ZONE_ADVICE),
        [ref clock @ .., zone] => (zone, clock.join(" ")),
    };
    let in_utc = now.to_zoned(TimeZone::UTC).date();
    let noon = parse_instant(&format!("{in_utc} 12:00 {zone}"))?;
    let shift = (now.duration_since(noon).as_secs() + 12 * 3600).div_euclid(24 * 3600);
    let day = in_utc.checked_add((shift - i64::from(days_ago)).days()).map_err(|_| ADVICE)?;
    parse_instant(&format!("{day} {clock} {zone}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> String {
        let time = parse(text, "2030-01-10T23:30:00Z".parse().unwrap());
        time.map_or_else(str::to_owned, |time| time.map_or("latest".to_owned(), |time| time.to_string()))
    }

    #[test]
    fn what_people_type_is_understood() {
        let cases: [(&str, &[&str]); 8] = [
            ("latest", &["latest", "Now"]),
            (
                "2030-01-10T23:20:00Z",
                &["10 minutes ago", " 10  Minutes AGO\r", "ten mins ago", "10m ago", "10m", "-10m"],
            ),
            (
                "2030-01-10T23:20:00Z",
                &["now-10m", "600 seconds ago", "23:20 UTC", "today at 23:20:00 utc", "11:20 PM GMT"],
            ),
            (
                "2030-01-10T23:20:00Z",
                &["2030-01-10 23:20:00 UTC", "2030-01-11T00:20:00+01:00", "today 00:20 Europe/Berlin"],
            ),
            (
                "2030-01-10T22:00:00Z",
                &["1h30m ago", "1.5 hours ago", "1 hour and 30 minutes ago", "yesterday 23:00 CET"],
            ),
            ("2030-01-10T23:00:00Z", &["half an hour ago", "15:00 PST"]),
            ("2030-01-09T23:30:00Z", &["a day ago", "Yesterday 23:30 UTC"]),
            ("2030-01-09T09:05:00Z", &["yesterday 9:05 UTC"]),
        ];
        for (expected, texts) in cases {
            texts.iter().for_each(|text| assert_eq!(read(text), expected, "{text}"));
        }
    }

    #[test]
    fn what_is_ambiguous_is_refused() {
        let cases: [(&str, &[&str]); 5] = [
            ("has no time zone", &["2030-01-10 17:00", "17:00", "01:30:00", "today 5:00 pm", "yesterday 17:00"]),
            ("names a whole day", &["yesterday"]),
            ("is in the future", &["23:40 UTC", "2031-01-01T00:00:00Z"]),
            ("has a time zone that is unknown", &["17:00 CST"]),
            (
                "must be an instant",
                &["", "ago", "10 ago", "10", "1:30:00 ago", "-5m ago", "in 10 minutes", "01/02/2030 10:00 UTC"],
            ),
        ];
        for (expected, texts) in cases {
            texts.iter().for_each(|text| assert!(read(text).starts_with(expected), "{text}: {}", read(text)));
        }
    }
}
