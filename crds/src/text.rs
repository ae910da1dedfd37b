//! Text that people give, and amounts and lists as they are shown to them.

use std::time::Duration;

/// Such as `1.2Gi`.
pub fn size(bytes: u64) -> String {
    let units = ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip(1..);
    match units.map(|(unit, power)| (unit, bytes as f64 / 1024f64.powi(power))).filter(|(_, n)| *n >= 1.0).last() {
        Some((unit, amount)) if amount < 10.0 => format!("{amount:.1}{unit}"),
        Some((unit, amount)) => format!("{amount:.0}{unit}"),
        None => bytes.to_string(),
    }
}

/// Such as `2m 5s`.
pub fn duration(duration: Duration) -> String {
    match duration.as_secs() {
        0..10 => format!("{:.1}s", duration.as_secs_f32()),
        seconds @ 10..60 => format!("{seconds}s"),
        seconds @ 60..3600 => format!("{}m {}s", seconds / 60, seconds % 60),
        seconds => format!("{}h {}m", seconds / 3600, seconds / 60 % 60),
    }
}

/// Templating tools write an empty string for a value that was not given.
pub fn given(text: &Option<String>) -> Option<&str> {
    text.as_deref().map(str::trim).filter(|text| !text.is_empty())
}

/// Enough of a user's text to recognise it in a message.
pub fn excerpt(text: &str) -> String {
    text.chars().take(64).flat_map(char::escape_debug).collect()
}

/// Such as "shop-1, shop-2 and shop-3".
pub fn in_words<T: ToString>(items: impl IntoIterator<Item = T>) -> String {
    let mut items: Vec<String> = items.into_iter().map(|item| item.to_string()).collect();
    match items.pop() {
        Some(last) if !items.is_empty() => format!("{} and {last}", items.join(", ")),
        last => last.unwrap_or_default(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn amounts_keep_two_or_three_digits() {
        assert_eq!([0, 1023, 1536, 700 << 20, 10 << 40].map(size), ["0", "1023", "1.5Ki", "700Mi", "10Ti"]);
        let durations = [1_250, 59_900, 125_000, 93_780_000].map(Duration::from_millis).map(duration);
        assert_eq!(durations, ["1.2s", "59s", "2m 5s", "26h 3m"]);
    }
}
