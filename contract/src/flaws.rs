//! What is wrong with a spec, and the checks that its blocks share.

use std::fmt;

use howdah_crds::names::is_object_name;
use howdah_crds::text::{excerpt, given};

/// What is wrong with a spec. Each entry names a field and the remedy.
#[derive(Clone, Debug, Default, PartialEq, Eq, thiserror::Error)]
pub struct Flaws(Vec<String>);

impl Flaws {
    const SHOWN: usize = 8;

    pub fn add(&mut self, field: impl fmt::Display, advice: impl fmt::Display) {
        self.0.push(format!("{field} {advice}."));
    }

    pub(crate) fn take<T>(&mut self, field: impl fmt::Display, checked: Result<T, impl fmt::Display>) -> Option<T> {
        checked.map_err(|advice| self.add(field, advice)).ok()
    }

    pub fn or<T>(self, value: T) -> Result<T, Self> {
        if self.0.is_empty() { Ok(value) } else { Err(self) }
    }

    /// Those that `known` lacks.
    pub fn beyond(mut self, known: &Self) -> Self {
        self.0.retain(|flaw| !known.0.contains(flaw));
        self
    }
}

impl fmt::Display for Flaws {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (shown, rest) = self.0.split_at(self.0.len().min(Self::SHOWN));
        f.write_str(&shown.join(" "))?;
        if rest.is_empty() { Ok(()) } else { write!(f, " There are {} more.", rest.len()) }
    }
}

pub(crate) fn name(text: &Option<String>, field: &str, kind: &str, flaws: &mut Flaws) -> Option<String> {
    let name = given(text)?;
    if !is_object_name(name) {
        flaws.add(field, format!("must be the name of a {kind}: lower-case letters, digits, hyphens and dots"));
    }
    Some(name.to_owned())
}

/// The name of something in a repository.
pub(crate) fn id(text: &Option<String>, field: &str, flaws: &mut Flaws) -> Option<String> {
    let id = given(text)?;
    if id.starts_with('.') || !id.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c)) {
        flaws.add(field, "must be letters, digits, hyphens and dots, as the status shows it");
    }
    Some(id.to_owned())
}

pub(crate) fn check_annotations(
    annotations: &std::collections::BTreeMap<String, String>,
    field: &str,
    flaws: &mut Flaws,
) {
    for key in annotations.keys() {
        let (prefix, rest) = key.split_once('/').unwrap_or(("none", key));
        let is_word = rest.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c));
        if !is_object_name(&prefix.to_ascii_lowercase()) || !is_word || !(1..=63).contains(&rest.len()) {
            flaws.add(format!("{field}.annotations.{}", excerpt(key)), "must be a key such as example.com/role");
        } else if prefix == "howdah.dev" {
            flaws.add(format!("{field}.annotations.{key}"), "has Howdah's prefix: rename it");
        }
    }
}

/// How messages name an entry of a list.
pub fn entry(list: &str, name: &str) -> String {
    format!("{list}[{}]", excerpt(name))
}
