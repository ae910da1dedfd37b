//! What the doctor has to say.

use std::fmt::Display;

use serde::Serialize;

use crate::sql::excerpt;

/// Of one kind, in the text.
const MOST_SHOWN: usize = 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Severity {
    /// Data or service is being lost, or soon will be.
    Critical,
    Warning,
    Advice,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Check {
    Health,
    Disk,
    Backups,
    Wraparound,
    Connections,
    BlockedTransaction,
    LongTransaction,
    Slot,
    SharedNode,
    Resetter,
    BackupKey,
    Volumes,
    InvalidIndex,
    Bloat,
    UnusedIndex,
    SlowQuery,
    Unchecked,
}

#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct Finding {
    pub severity: Severity,
    pub check: Check,
    pub problem: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub query: Option<String>,
    /// The last query of the session that this one waits for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub blocking_query: Option<String>,
    pub remedy: String,
    /// The statement that carries the remedy out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sql: Option<String>,
}

impl Check {
    pub(super) fn finds(self, severity: Severity, problem: impl Into<String>, remedy: impl Into<String>) -> Finding {
        Finding {
            severity,
            check: self,
            problem: problem.into(),
            query: None,
            blocking_query: None,
            remedy: remedy.into(),
            sql: None,
        }
    }
}

impl Finding {
    pub(super) fn unchecked(what: &str, why: impl Display) -> Self {
        let remedy = "Run the doctor again once that is fixed, or as someone who has the right.";
        Check::Unchecked.finds(Severity::Warning, format!("Cannot examine {what}: {why:#}"), remedy)
    }

    pub(super) fn by(self, sql: String) -> Self {
        Self { sql: Some(sql), ..self }
    }

    pub(super) fn blocked_by(self, query: &str) -> Self {
        Self { blocking_query: Some(excerpt(query)).filter(|query| !query.is_empty()), ..self }
    }

    pub(super) fn quoting(self, query: &str) -> Self {
        Self { query: Some(excerpt(query)).filter(|query| !query.is_empty()), ..self }
    }
}

/// `findings` are sorted.
pub fn text(cluster: &str, findings: &[Finding]) -> String {
    let mut lines = Vec::new();
    for alike in findings.chunk_by(|a, b| (a.severity, a.check) == (b.severity, b.check)) {
        for finding in alike.iter().take(MOST_SHOWN) {
            lines.push(format!("{:9} {}", format!("{:?}", finding.severity).to_uppercase(), finding.problem));
            lines.extend(finding.query.iter().map(|query| format!("   Query: {query}")));
            lines.extend(finding.blocking_query.iter().map(|query| format!(" Blocker: {query}")));
            lines.push(format!("      Do: {}", finding.remedy));
            lines.extend(finding.sql.iter().map(|sql| format!("          {sql}")));
            lines.push(String::new());
        }
        let more = alike.len().checked_sub(MOST_SHOWN).filter(|more| *more > 0);
        lines.extend(more.map(|more| format!("There are {more} more like this: see --output json.\n")));
    }
    let count = |severity| findings.iter().filter(|finding| finding.severity == severity).count();
    let [critical, warning, advice] = [Severity::Critical, Severity::Warning, Severity::Advice].map(count);
    lines.push(match findings {
        [] => format!("Found nothing wrong with {cluster}."),
        _ => format!("Findings in {cluster}: {critical} critical, {warning} warning, {advice} advice."),
    });
    lines.join("\n")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_query_is_quoted_without_its_literals() {
        let cases = [
            ("SELECT *\n  FROM été WHERE id = $1", "SELECT * FROM été WHERE id = $1"),
            ("ALTER ROLE a PASSWORD E'hu\\'sh'", "ALTER ROLE a PASSWORD E..."),
            ("ALTER ROLE a PASSWORD $x$hush$x$", "ALTER ROLE a PASSWORD ..."),
            ("SELECT $", "SELECT ..."),
        ];
        cases.into_iter().for_each(|(query, expected)| assert_eq!(excerpt(query), expected));
        assert_eq!(excerpt(&"é".repeat(999)).chars().count(), crate::sql::LONGEST_QUERY + 3);
    }
}
