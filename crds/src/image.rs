//! What an image's name gives away. Only the image itself can tell for sure, so agents check again.

use std::ops::RangeInclusive;

use serde_json::Value;

use crate::advice::VERSION_ADVICE;
use crate::units::text_of;

/// The major versions of PostgreSQL that Howdah runs.
pub const MAJORS: RangeInclusive<u32> = 14..=18;

pub fn is_name(image: &str) -> bool {
    image.chars().all(|c| c.is_ascii_alphanumeric() || "._-/:@[]".contains(c))
}

/// The major version of PostgreSQL, for the images whose tags are known to show it.
pub fn major_version(image: &str) -> Option<u32> {
    let named = image.split('@').next()?;
    let (name, tag) = named.rsplit('/').next()?.split_once(':')?;
    let number = |text: &str| text.split(['.', '-']).next()?.parse().ok().filter(|major| (9..40).contains(major));
    match name {
        "postgres" | "postgresql" | "postgis" => number(tag),
        _ => tag.split('-').find_map(|word| number(word.strip_prefix("pg")?)),
    }
}

/// Templating tools write a number as text, and an empty text for one that was not given.
pub fn parse_major(given: Option<&Value>) -> Result<Option<u32>, &'static str> {
    let Some(text) = given.and_then(text_of).filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    text.trim().parse().ok().filter(|major| MAJORS.contains(major)).map(Some).ok_or(VERSION_ADVICE)
}

#[cfg(test)]
mod tests {
    #[test]
    fn only_a_well_known_tag_tells_the_version() {
        for (image, major) in [
            ("postgres:18", Some(18)),
            ("registry.example.com:5000/library/postgres:17.5-alpine3.22@sha256:00ff", Some(17)),
            ("postgis/postgis:16-3.5", Some(16)),
            ("pgvector/pgvector:0.8.0-pg17", Some(17)),
            ("postgres", None),
            ("postgres:latest", None),
            ("postgres@sha256:18", None),
            ("postgres:20260101", None),
            ("registry.example.com:18/postgres", None),
            ("example/db:15", None),
        ] {
            assert_eq!(super::major_version(image), major, "{image}");
        }
    }
}
