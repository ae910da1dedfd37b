//! What PostgreSQL's programs say when they fail, and the remedy.

use anyhow::{Result, anyhow};
use howdah_proto::RunResponse;

use crate::problem::Lasting;

/// No host of the URI has answered as PostgreSQL.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Silence(pub String);

/// libpq has one such line for each host that it has tried.
const ATTEMPTS: [&str; 2] = ["connection to server at", "could not translate"];
/// How it says that a server does not suit `target_session_attrs`.
const UNSUITABLE: [&str; 2] = ["hot standby mode", "read-only"];

/// Keeps the first error and drops its details, which may quote data.
pub fn judge(what: &str, output: RunResponse) -> Result<()> {
    const PASSING: [&str; 6] = [
        "closed the connection",
        "could not receive",
        "could not translate",
        "conflict with recovery",
        "terminating connection",
        "the database system is",
    ];
    const REMEDIES: [(&str, &str); 9] = [
        ("WAL sender", "Give the role the attribute REPLICATION"),
        ("walsender", "Give the role the attribute REPLICATION"),
        ("authentication failed", "Correct the uri"),
        ("no password supplied", "Add it to the uri"),
        ("pg_hba.conf", "Let the source admit this role from the pods' addresses"),
        ("certificate", "Correct ca.crt, or the host or the sslmode in the uri"),
        ("permission denied", "Use a role that can read all of it, or leave it out of databases"),
        ("extension", "Use an image that has the extension, or leave the database out of databases"),
        ("locale", "Use an image that has the locale"),
    ];
    if output.success {
        return Ok(());
    }
    let attempts = || output.stderr.lines().filter(|line| ATTEMPTS.iter().any(|sign| line.contains(sign)));
    let answer = ["FATAL:", "certificate", "password", "does not support"]
        .iter()
        .chain(&UNSUITABLE)
        .find_map(|sign| attempts().find(|line| line.contains(sign)));
    let first = output.stderr.lines().find(|line| line.to_ascii_lowercase().contains("error:"));
    let is_unconnected = first.is_some() && first == attempts().next();
    let line = if is_unconnected { answer.or(first) } else { first }.unwrap_or("it was killed");
    let reason = line.rsplit(":  ").next().unwrap_or(line);
    let text = format!("{what}: {:.400}", reason.trim_end_matches('.'));
    let is_refusal = ["ERROR:", "FATAL:"].iter().any(|sign| line.contains(sign));
    let remedy = REMEDIES.iter().find(|(sign, _)| reason.contains(sign)).map(|(_, remedy)| *remedy);
    match remedy.or(is_refusal.then_some("Fix that on the source, or correct the uri")) {
        Some(remedy) if !PASSING.iter().any(|sign| line.contains(sign)) => {
            Err(Lasting(format!("{text}. {remedy}")).into())
        }
        _ if is_unconnected && answer.is_none() => Err(Silence(text).into()),
        _ if is_unconnected && UNSUITABLE.iter().any(|sign| reason.contains(sign)) => {
            Err(anyhow!("{text}. If that is to last, take target_session_attrs out of the uri"))
        }
        _ => Err(anyhow!(text)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_refusal_lasts_and_has_a_remedy_and_no_data() {
        let cases = [
            (
                "psql: error: connection to server at \"db\" failed: Connection refused\n\tIs it running?",
                false,
                "refused",
            ),
            ("psql: error: connection failed: FATAL:  the database system is starting up", false, "starting up"),
            ("psql: error: connection failed: FATAL:  password authentication failed", true, "Correct the uri"),
            ("psql: error: connection failed: SSL error: certificate verify failed", true, "sslmode in the uri"),
            ("pg_restore: error: COPY failed: ERROR:  check violated\nDETAIL:  hush", true, "correct the uri"),
            ("", false, "it was killed"),
        ];
        for (stderr, lasts, ending) in cases {
            let error = judge("x", RunResponse { stderr: stderr.to_owned(), ..RunResponse::default() }).unwrap_err();
            assert_eq!(error.is::<Lasting>(), lasts, "{error}");
            assert!(error.to_string().ends_with(ending) && !error.to_string().contains("hush"), "{error}");
        }
    }

    #[test]
    fn a_source_is_silent_only_if_every_host_is() {
        for (second, is_silent, words) in [
            ("timeout expired", true, "Connection refused"),
            ("server closed the connection unexpectedly", true, "Connection refused"),
            ("FATAL:  the database system is starting up", false, "starting up"),
            ("FATAL:  password authentication failed", false, "Correct the uri"),
            ("server is in hot standby mode", false, "take target_session_attrs out"),
        ] {
            let stderr = format!(
                "psql: error: connection to server at \"a\", port 1 failed: Connection refused\n\tIs it running?\n\
                 connection to server at \"b\", port 1 failed: {second}\n"
            );
            let error = judge("x", RunResponse { stderr, ..RunResponse::default() }).unwrap_err();
            assert!(error.is::<Silence>() == is_silent && error.to_string().contains(words), "{error}");
        }
    }
}
