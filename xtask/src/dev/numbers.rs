//! Reads the numbers on a command line, and says what to type when it cannot.

use std::fmt::Display;
use std::ops::RangeInclusive;
use std::str::FromStr;

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use howdah_chaos::chaos::fault::Fault;
use jiff::SignedDuration;

pub(super) fn whole<N>(range: RangeInclusive<N>) -> impl Fn(&str) -> Result<N> + Clone
where
    N: FromStr + PartialOrd + Display + Clone,
{
    move |text| {
        let number = text.trim().parse().ok().filter(|number| range.contains(number));
        number.with_context(|| format!("give a whole number from {} to {}", range.start(), range.end()))
    }
}

pub(super) fn minutes(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<u64> + Clone {
    time(range, SignedDuration::from_mins(1), "minutes", "5, 5m or 1h")
}

pub(super) fn seconds(range: RangeInclusive<u64>) -> impl Fn(&str) -> Result<u64> + Clone {
    time(range, SignedDuration::from_secs(1), "seconds", "30, 30s or 2m")
}

fn time(
    range: RangeInclusive<u64>,
    unit: SignedDuration,
    units: &'static str,
    examples: &'static str,
) -> impl Fn(&str) -> Result<u64> + Clone {
    move |text| {
        let (text, unit) = (text.trim().to_lowercase(), unit.as_nanos());
        let with_unit = || {
            let nanos = text.parse::<SignedDuration>().ok()?.as_nanos();
            u64::try_from(nanos / unit).ok().filter(|_| nanos % unit == 0)
        };
        let count = text.parse().ok().or_else(with_unit).filter(|count| range.contains(count));
        count.with_context(|| {
            format!("give whole {units} from {} to {}, such as {examples}", range.start(), range.end())
        })
    }
}

/// `--faults` is easily taken for the place to name them.
pub(super) fn faults(text: &str) -> Result<u16> {
    let named = text.split(',').all(|name| Fault::from_str(name, true).is_ok());
    ensure!(!named, "--faults says how many. Name the faults without it: ./dev chaos {text}");
    whole(1..=2000)(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_may_have_its_unit_or_another() {
        for (text, count) in [("5", 5), ("0", 0), ("5m", 5), ("5 Min", 5), ("120s", 2), ("1h30m", 90), ("1.5h", 90)] {
            assert_eq!(minutes(0..=600)(text).unwrap(), count, "{text}");
        }
        assert_eq!(seconds(5..=3600)("2m").unwrap(), 120);
        for text in ["", "90s", "2.5", "-5m", "601", "11h", "five"] {
            let advice = minutes(0..=600)(text).unwrap_err().to_string();
            assert_eq!(advice, "give whole minutes from 0 to 600, such as 5, 5m or 1h", "{text}");
        }
    }

    #[test]
    fn a_bad_count_is_answered_with_what_to_type() {
        assert_eq!(faults("200").unwrap(), 200);
        for (text, advice) in [
            ("switchover", "without it: ./dev chaos switchover"),
            ("drain,Power-Cut", "without it: ./dev chaos drain,Power-Cut"),
            ("0", "a whole number from 1 to 2000"),
            ("70000", "a whole number from 1 to 2000"),
            ("all", "a whole number from 1 to 2000"),
        ] {
            assert!(faults(text).unwrap_err().to_string().ends_with(advice), "{text}");
        }
    }
}
