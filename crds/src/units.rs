//! Quantities and durations, read exactly.

use std::time::Duration;

use jiff::{SignedDuration, Span, SpanRelativeTo};
use serde_json::Value;

/// A Kubernetes quantity that is not negative, in thousandths, so that `1Gi` equals `1024Mi`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Amount(u128);

impl Amount {
    pub fn parse(text: &str) -> Option<Self> {
        let (number, unit) = split_number(text);
        let thousandths: u128 = match unit {
            "m" => 1,
            "" => 1000,
            "k" => 10u128.pow(6),
            "M" => 10u128.pow(9),
            "G" => 10u128.pow(12),
            "T" => 10u128.pow(15),
            "P" => 10u128.pow(18),
            "Ki" => 1000 << 10,
            "Mi" => 1000 << 20,
            "Gi" => 1000 << 30,
            "Ti" => 1000 << 40,
            "Pi" => 1000 << 50,
            _ => 10u128.checked_pow(u32::from(unit.strip_prefix(['e', 'E'])?.parse::<u8>().ok()?) + 3)?,
        };
        times(number, thousandths).map(Self)
    }

    pub fn thousandths(self) -> u128 {
        self.0
    }

    /// Rounded up to whole bytes or cores.
    pub fn whole(self) -> u64 {
        u64::try_from(self.0.div_ceil(1000)).unwrap_or(u64::MAX)
    }
}

/// A duration as Kubernetes writes one, such as `3s`, `1500ms` or `1m30s`.
pub fn parse_duration(text: &str) -> Option<Duration> {
    let (mut rest, mut millis) = (text, 0u128);
    loop {
        let (number, tail) = split_number(rest);
        let (unit, tail) = tail.split_at(tail.find(|c: char| !c.is_ascii_alphabetic()).unwrap_or(tail.len()));
        let scale = match unit {
            "ms" => 1,
            "s" => 1000,
            "m" => 60_000,
            "h" => 3_600_000,
            _ => return None,
        };
        millis = millis.checked_add(times(number, scale)?)?;
        if tail.is_empty() {
            return u64::try_from(millis).ok().map(Duration::from_millis);
        }
        rest = tail;
    }
}

/// A period as people write one, such as `24h`, `30d`, `4 weeks` or `1y`. Months and years get their longest length.
///
/// `1M` and `1y6m` are refused, since months may be meant and minutes would be read.
pub fn parse_period(text: &str) -> Option<Duration> {
    let has = |units: &[&str]| text.split(|c: char| !c.is_ascii_alphabetic()).any(|unit| units.contains(&unit));
    let is_clock_time_or_iso = has(&["h", "H", "s", "S", "P", "PT"]);
    if !is_clock_time_or_iso && (has(&["M"]) || has(&["m"]) && has(&["y", "Y", "yr", "yrs", "year", "years"])) {
        return None;
    }
    let span: Span = text.trim().to_ascii_lowercase().parse().ok()?;
    let days = i64::from(span.get_years()) * 366 + i64::from(span.get_months()) * 31;
    let rest = span.years(0).months(0).to_duration(SpanRelativeTo::days_are_24_hours()).ok()?;
    rest.checked_add(SignedDuration::from_hours(days * 24))?.try_into().ok()
}

/// A string or a number, as text.
pub fn text_of(value: &Value) -> Option<String> {
    match value {
        Value::String(text) => Some(text.clone()),
        Value::Number(number) => Some(number.to_string()),
        Value::Null | Value::Bool(_) | Value::Array(_) | Value::Object(_) => None,
    }
}

fn split_number(text: &str) -> (&str, &str) {
    text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()))
}

/// A decimal number times `scale`, rounded up.
fn times(number: &str, scale: u128) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    Some(digits.checked_mul(scale)?.div_ceil(10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_m_that_may_mean_months_is_no_period() {
        for text in ["1M", "1 M", "1y6m", "1Y6M", "2 years 3m"] {
            assert_eq!(parse_period(text), None, "{text}");
        }
        for (text, minutes) in [("30m", 30), ("1H30M", 90), ("PT5M", 5), ("P1M", 31 * 24 * 60), ("1mo", 31 * 24 * 60)] {
            assert_eq!(parse_period(text), Some(Duration::from_secs(60 * minutes)), "{text}");
        }
    }

    #[test]
    fn quantities_are_exact() {
        let cases = [
            ("10Gi", 10 << 30),
            ("10G", 10_000_000_000),
            ("1.5Gi", 3 << 29),
            ("1.1Gi", 1_181_116_007),
            ("1181116006400m", 1_181_116_007),
            ("129e6", 129_000_000),
            (".5", 1),
        ];
        for (text, whole) in cases {
            assert_eq!(Amount::parse(text).map(Amount::whole), Some(whole), "{text}");
        }
        assert_eq!(Amount::parse("0.5"), Amount::parse("500m"));
        for text in ["", "Gi", ".", "10GB", "10gi", "10 Gi", "1,5Gi", "-1Gi", "1.2.3", "1e", "1e99"] {
            assert_eq!(Amount::parse(text), None, "{text}");
        }
    }

    #[test]
    fn durations_need_a_unit() {
        for (text, millis) in [("3s", 3000), ("1.5s", 1500), ("1500ms", 1500), ("1m30s", 90_000), ("1h", 3_600_000)] {
            assert_eq!(parse_duration(text), Some(Duration::from_millis(millis)), "{text}");
        }
        for text in ["", "3", "s", "3 s", "3sec", "3S", "-3s", "1m30", "3s "] {
            assert_eq!(parse_duration(text), None, "{text}");
        }
    }

    proptest! {
        #[test]
        fn a_number_with_stray_text_is_never_read(number in "[0-9.]{0,45}", unit in "[a-zA-Z]{0,2}", stray in "[ ,é_]") {
            let text = format!("{number}{unit}{stray}");
            prop_assert_eq!((Amount::parse(&text), parse_duration(&text)), (None, None));
        }

        #[test]
        fn binary_units_agree(count in 0u64..1 << 30) {
            prop_assert_eq!(Amount::parse(&format!("{count}Gi")), Amount::parse(&format!("{}Mi", count * 1024)));
        }
    }
}
