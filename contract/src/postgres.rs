//! Checks `spec.postgres` as far as is possible without PostgreSQL. The agent asks the real binary about the rest.

use std::collections::{BTreeMap, BTreeSet};

use howdah_crds::cluster::{Initdb, LocaleProvider};
use howdah_crds::text::excerpt;
use howdah_crds::units::text_of;
use serde_json::Value;

use crate::flaws::Flaws;
use crate::pod::{MATCHED_PARAMETERS, OWNED_PARAMETERS};

const MAX_NAME: usize = 127;
const MAX_VALUE: usize = 4096;
const MAX_INITDB_VALUE: usize = 128;

pub fn parameters(given: &BTreeMap<String, Value>, instances: usize, flaws: &mut Flaws) -> BTreeMap<String, String> {
    checked("spec.postgres.parameters", given, flaws, |name, value| objection(name, value, instances))
}

/// Those of a role. It may lower `synchronous_commit`, as any session may.
pub fn session_parameters(path: &str, given: &BTreeMap<String, Value>, flaws: &mut Flaws) -> BTreeMap<String, String> {
    checked(path, given, flaws, |_, _| None)
}

fn checked(
    path: &str,
    given: &BTreeMap<String, Value>,
    flaws: &mut Flaws,
    objection: impl Fn(&str, &str) -> Option<String>,
) -> BTreeMap<String, String> {
    let (mut seen, mut checked) = (BTreeSet::new(), BTreeMap::new());
    for (spelling, value) in given {
        let name = spelling.to_ascii_lowercase();
        let outcome = if seen.insert(name.clone()) {
            parameter(&name, value)
                .and_then(|text| objection(&name, &text.trim().to_ascii_lowercase()).map_or(Ok(text), Err))
        } else {
            Err("is given twice, since PostgreSQL ignores case: keep one".to_owned())
        };
        match outcome {
            Ok(text) => drop(checked.insert(name, text)),
            Err(advice) => flaws.add(format!("{path}.{}", excerpt(spelling)), advice),
        }
    }
    checked
}

fn parameter(name: &str, value: &Value) -> Result<String, String> {
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && word.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
    };
    if name.len() > MAX_NAME || !name.split('.').all(is_word) {
        return Err(format!(
            "is not a parameter's name: use at most {MAX_NAME} letters, digits and underscores, as in work_mem or \
             pg_stat_statements.max"
        ));
    }
    if OWNED_PARAMETERS.contains(&name) || name.starts_with("howdah.") {
        return Err("is set by Howdah, which depends on it: remove it".to_owned());
    }
    let text = match value {
        Value::Bool(on) => if *on { "on" } else { "off" }.to_owned(),
        _ => text_of(value)
            .ok_or("must be a string, a number, on or off: write a list as one string, such as \"a,b\"")?,
    };
    if text.len() > MAX_VALUE || text.contains(['\0', '\n', '\r']) {
        return Err(format!("must be one line of at most {MAX_VALUE} bytes, with no NUL: in YAML, use >- and not |"));
    }
    Ok(text)
}

/// Values that PostgreSQL would take, and that would break replication or the promise about commits.
fn objection(name: &str, value: &str, instances: usize) -> Option<String> {
    // Each standby may be cloning, which takes two of each.
    let needed = 2 * instances;
    // PostgreSQL reads a leading zero as octal.
    let count = value.parse().ok().filter(|count: &usize| count.to_string() == value);
    match name {
        "synchronous_commit" if !["on", "true", "yes", "1", "remote_apply"].contains(&value) => Some(
            "must be on or remote_apply, or a failover could lose commits: lower it in the sessions that can afford to"
                .to_owned(),
        ),
        "wal_level" if value == "minimal" => Some("must be replica or logical, for standbys to follow".to_owned()),
        "max_wal_senders" | "max_replication_slots" if count.is_none_or(|count| count < needed) => {
            Some(format!("must be a whole number of at least {needed}, two for each instance: raise it or remove it"))
        }
        _ if count.is_none() && MATCHED_PARAMETERS.iter().any(|matched| matched.name == name) => {
            Some("must be a whole number, such as 200".to_owned())
        }
        _ => None,
    }
}

pub fn hba(given: &[String], flaws: &mut Flaws) -> Vec<String> {
    let lines: Vec<String> = given.iter().map(|line| line.trim().to_owned()).collect();
    for (index, line) in lines.iter().enumerate() {
        if let Some(advice) = hba_objection(line) {
            flaws.add(format!("spec.postgres.hba[{index}]"), advice);
        }
    }
    lines
}

fn hba_objection(line: &str) -> Option<&'static str> {
    const TYPES: [&str; 6] = ["local", "host", "hostssl", "hostnossl", "hostgssenc", "hostnogssenc"];
    let words = hba_words(line);
    let first = words.first().map(|word| word.replace('"', ""));
    if line.contains(|c: char| c.is_control() && c != '\t') {
        Some("must be one line: give each rule its own entry")
    } else if line.ends_with('\\') {
        Some("ends in a backslash, which would join it to the next rule: write the rule on one line")
    } else if first.as_ref().is_some_and(|word| word.starts_with("include")) {
        Some("includes a file: list the rules themselves")
    } else if first.is_some_and(|word| !TYPES.contains(&word.as_str())) {
        Some("must start with a connection type, as in \"hostssl all all 10.0.0.0/8 scram-sha-256\"")
    } else if words.iter().any(|word| word.starts_with('@')) {
        Some("names a file with @: list the names themselves, with commas between them")
    } else {
        None
    }
}

/// Splits at blanks and commas outside double quotes, up to a comment. The quotes stay.
fn hba_words(line: &str) -> Vec<String> {
    let (mut words, mut word, mut quoted) = (Vec::new(), String::new(), false);
    for c in line.chars() {
        quoted ^= c == '"';
        match c {
            '#' if !quoted => break,
            ' ' | '\t' | ',' if !quoted => words.push(std::mem::take(&mut word)),
            _ => word.push(c),
        }
    }
    words.push(word);
    words.retain(|word| !word.is_empty());
    words
}

pub fn initdb(given: &Initdb, flaws: &mut Flaws) -> Vec<String> {
    let provider = given.locale_provider.map(|provider| match provider {
        LocaleProvider::Libc => "libc",
        LocaleProvider::Icu => "icu",
        LocaleProvider::Builtin => "builtin",
    });
    let options = [
        ("locale", "locale", given.locale.as_deref(), None),
        ("encoding", "encoding", given.encoding.as_deref(), None),
        ("lcCollate", "lc-collate", given.lc_collate.as_deref(), None),
        ("lcCtype", "lc-ctype", given.lc_ctype.as_deref(), None),
        ("localeProvider", "locale-provider", provider, None),
        ("icuLocale", "icu-locale", given.icu_locale.as_deref(), Some("icu")),
        ("builtinLocale", "builtin-locale", given.builtin_locale.as_deref(), Some("builtin")),
    ];
    let mut arguments = Vec::new();
    for (field, option, value, needs) in options {
        let Some(value) = value.map(str::trim).filter(|value| !value.is_empty()) else { continue };
        let field = format!("spec.postgres.initdb.{field}");
        if value.len() > MAX_INITDB_VALUE || !value.chars().all(|c| c.is_ascii_alphanumeric() || "-_.@=;".contains(c)) {
            flaws.add(field, format!("must be a name such as C.UTF-8, of at most {MAX_INITDB_VALUE} characters"));
        } else if let Some(needs) = needs.filter(|needs| provider != Some(needs)) {
            flaws.add(field, format!("has no effect alone: set localeProvider to {needs}"));
        }
        arguments.push(format!("--{option}={value}"));
    }
    arguments
}
