//! Turns PostgreSQL's log into JSON lines. Its own JSON format needs version 15, and goes only to files.

use std::io::{BufRead, BufReader, Read, Write};

use serde::Serialize;

/// The value of `log_line_prefix` that [`parse`] reads: process, SQLSTATE, user and database, each ended by the
/// ASCII unit separator.
pub const PREFIX: &str = "%p\x1f%e\x1f%u\x1f%d\x1f";
/// A longer message is split.
const LONGEST: u64 = 64 << 10;

#[derive(Debug, Default, PartialEq, Serialize)]
struct Entry<'a> {
    level: &'static str,
    message: &'a str,
    target: &'static str,
    #[serde(skip_serializing_if = "str::is_empty")]
    severity: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    pid: Option<u32>,
    #[serde(skip_serializing_if = "str::is_empty")]
    sqlstate: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    user: &'a str,
    #[serde(skip_serializing_if = "str::is_empty")]
    database: &'a str,
}

fn parse(text: &str) -> Entry<'_> {
    let fields: Vec<&str> = text.splitn(5, '\x1f').collect();
    let (mut entry, rest) = match fields[..] {
        [pid, sqlstate, user, database, rest] => {
            (Entry { pid: pid.parse().ok(), sqlstate, user, database, ..Entry::default() }, rest)
        }
        // Before it has read its settings, postgres uses the prefix "time [pid] ".
        _ => (Entry::default(), text.split_once("] ").map_or(text, |(_, rest)| rest)),
    };
    (entry.severity, entry.message) =
        rest.split_once(":  ").filter(|(word, _)| !word.contains(' ')).unwrap_or(("", text));
    entry.target = "postgres";
    entry.level = match entry.severity {
        "ERROR" | "FATAL" | "PANIC" => "ERROR",
        "WARNING" => "WARN",
        "DEBUG" => "DEBUG",
        "LOG" | "INFO" | "NOTICE" | "DETAIL" | "HINT" | "QUERY" | "CONTEXT" | "LOCATION" | "STATEMENT" => "INFO",
        // A session's severities are in its own language.
        _ if entry.sqlstate >= "03" => "ERROR",
        _ => "INFO",
    };
    entry
}

/// A statement that is slow or fails is logged whole, so it is cut where it gives a password: after the word, or in a URI.
fn without_password(mut text: String) -> String {
    let lower = text.to_ascii_lowercase();
    let has_value = |rest: &str| {
        let value = rest.trim_start_matches(['"', '=', ':', ' ', '\t', '\r', '\n']);
        let is_parameter = value.strip_prefix('$').is_some_and(|rest| rest.starts_with(|c: char| c.is_ascii_digit()));
        let is_assigned = rest.trim_start_matches(['"', ' ']).starts_with(['=', ':']);
        !is_parameter && (is_assigned || ["'", "e'", "u&'", "$"].iter().any(|quote| value.starts_with(quote)))
    };
    let has_login =
        |rest: &str| rest.split(['/', '\'', ' ']).next().is_some_and(|word| word.contains(':') && word.contains('@'));
    let after = |word: &str, gives: &dyn Fn(&str) -> bool| {
        lower.match_indices(word).map(|(at, _)| at + word.len()).find(|end| gives(&lower[*end..]))
    };
    if let Some(end) = [after("password", &has_value), after("://", &has_login)].into_iter().flatten().min() {
        text.replace_range(end.., " (the rest is left out)");
    }
    text
}

/// The next message, with the tab-indented lines that continue it. PostgreSQL writes a message in one piece.
fn next_message(input: &mut BufReader<impl Read>) -> Option<String> {
    let mut bytes = Vec::new();
    loop {
        let room = LONGEST.saturating_sub(bytes.len() as u64);
        if input.by_ref().take(room).read_until(b'\n', &mut bytes).ok()? == 0 || !input.buffer().starts_with(b"\t") {
            break;
        }
        input.consume(1);
    }
    (!bytes.is_empty()).then(|| String::from_utf8_lossy(bytes.trim_ascii_end()).into_owned())
}

/// Copies the log to standard output until it ends, and passes on each error that may explain an exit.
pub fn forward(input: impl Read, on_fatal: impl Fn(String)) {
    #[derive(Serialize)]
    struct Line<'a> {
        timestamp: jiff::Timestamp,
        #[serde(flatten)]
        entry: &'a Entry<'a>,
    }
    let mut input = BufReader::with_capacity(16 << 10, input);
    let mut fatal: Option<String> = None;
    while let Some(text) = next_message(&mut input).map(without_password) {
        let entry = parse(&text);
        fatal = match entry.severity {
            // A session's error may quote a user's data.
            "FATAL" if !entry.user.is_empty() => None,
            "FATAL" | "PANIC" => Some(entry.message.to_owned()),
            "DETAIL" if entry.user.is_empty() => fatal.map(|fatal| format!("{fatal}: {}", entry.message)),
            _ => None,
        };
        if let Some(fatal) = &fatal {
            on_fatal(fatal.chars().take(400).collect());
        }
        if let Ok(line) = serde_json::to_string(&Line { timestamp: jiff::Timestamp::now(), entry: &entry }) {
            let _nowhere_to_say_so = std::io::stdout().write_all((line + "\n").as_bytes());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_kind_of_line_becomes_one_entry() {
        let log: &[u8] = b"7\x1f42601\x1fapp\x1fshop\x1fSTATEMENT:  select\n\t  1,\n\
            2026-01-01 00:00:00.000 GMT [9] FATAL:  configuration file contains errors\n\
            sh: [x] not \xff found";
        let mut input = BufReader::new(log);
        let entries: Vec<_> = std::iter::from_fn(|| next_message(&mut input))
            .map(|text| serde_json::to_string(&parse(&text)).unwrap())
            .collect();
        assert_eq!(
            entries,
            [
                r#"{"level":"INFO","message":"select\n  1,","target":"postgres","severity":"STATEMENT","pid":7,"sqlstate":"42601","user":"app","database":"shop"}"#,
                r#"{"level":"ERROR","message":"configuration file contains errors","target":"postgres","severity":"FATAL"}"#,
                "{\"level\":\"INFO\",\"message\":\"sh: [x] not \u{fffd} found\",\"target\":\"postgres\"}",
            ]
        );
    }

    #[test]
    fn no_password_is_logged() {
        for text in [
            "duration: 1200 ms  statement: ALTER ROLE ann PASSWORD 'hush'",
            "create user ann password\n  E'hush'",
            "ALTER ROLE ann PASSWORD $$hush$$",
            "UPDATE users SET password = crypt('hush', gen_salt('bf'))",
            "SELECT '{\"password\": \"hush\"}'::json",
            "CREATE SUBSCRIPTION s CONNECTION 'host=db password=hush'",
            "SELECT dblink_connect('postgres://ann:hush@db/shop')",
            "UPDATE users SET \"password\" = 'hush'",
        ] {
            assert!(!without_password(text.to_owned()).contains("hush"), "{text}");
        }
        for text in ["password authentication failed for user \"ann\"", "SET password=$1 WHERE url = 'http://a:80/@'"] {
            assert_eq!(without_password(text.to_owned()), text);
        }
    }

    #[test]
    fn an_endless_line_is_split() {
        let log = vec![b'x'; 100 << 10];
        let mut input = BufReader::new(&log[..]);
        let lengths: Vec<_> = std::iter::from_fn(|| next_message(&mut input)).map(|text| text.len()).collect();
        assert_eq!(lengths, [64 << 10, 36 << 10]);
    }
}
