//! What the agent tells the operator is wrong.

use howdah_contract::report::{Problem, ProblemKind};
use tokio_postgres::error::Severity;

pub const FULL: &str = "No space left on device";

/// A failure that only an edit of the spec cures. Its text names the field and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, serde::Serialize, serde::Deserialize)]
#[error("{0}")]
pub struct BadSpec(pub String);

fn problem(kind: ProblemKind, message: String) -> Problem {
    Problem { kind: kind.into(), message }
}

pub fn of_error(error: &anyhow::Error) -> Problem {
    (error.downcast_ref().map(of_spec).or_else(|| of_refusal(error))).unwrap_or_else(|| retrying(format!("{error:#}")))
}

/// None unless the error is the server's ending or refusing a session.
pub fn of_refusal(error: &anyhow::Error) -> Option<Problem> {
    let error = error.downcast_ref::<tokio_postgres::Error>()?.as_db_error()?;
    (error.parsed_severity() == Some(Severity::Fatal)).then(|| of_postgres("refuses connections", error.message()))
}

pub fn of_spec(bad: &BadSpec) -> Problem {
    problem(ProblemKind::BadSpec, bad.to_string())
}

pub fn failed_volume() -> Problem {
    let message = "its volume takes no writes. Check the disk and the node, or delete its PersistentVolumeClaim";
    problem(ProblemKind::FailedVolume, message.to_owned())
}

pub fn foreign_data() -> Problem {
    let message = "its volume holds the data of another cluster, which Howdah neither starts nor erases. \
                   If that data is not needed, delete the instance's PersistentVolumeClaim";
    problem(ProblemKind::ForeignData, message.to_owned())
}

pub fn of_postgres(what: &str, error: &str) -> Problem {
    let other = || retrying(format!("postgres {what}: {}", error.trim_end_matches('.')));
    blame(what, error).as_ref().map_or_else(other, of_spec)
}

/// Some parameters pass `postgres -C`, and fail only when the server starts or a session does.
pub fn blame(what: &str, error: &str) -> Option<BadSpec> {
    const SIGNS: [&str; 8] = [
        "could not access file",
        "could not load library",
        "shared memory",
        "semaphores",
        "must be less than",
        "parameter",
        "SSL",
        "cipher",
    ];
    // A standby that has met higher values in the WAL gets them at its next start.
    const OTHERS: [&str; 2] = [FULL, "insufficient parameter settings"];
    let says = |signs: &[&str]| signs.iter().any(|sign| error.contains(sign));
    if error.contains("maximum number of prepared transactions") {
        Some(BadSpec(format!(
            "spec.postgres.parameters: postgres {what}: {}. The data holds prepared transactions: raise \
             max_prepared_transactions",
            error.trim_end_matches('.')
        )))
    } else {
        (says(&SIGNS) && !says(&OTHERS)).then(|| of_parameter(what, error))
    }
}

pub fn of_parameter(what: &str, error: &str) -> BadSpec {
    let error = error.trim_end_matches('.');
    BadSpec(format!("spec.postgres.parameters: postgres {what}: {error}. Correct or remove the parameter"))
}

fn retrying(message: String) -> Problem {
    let advice = match (message.contains(FULL), message.contains("pg_wal")) {
        (true, true) => ". The volume is full: raise spec.storage.size, or spec.storage.wal.size if it is set",
        (true, false) => ". The volume is full: raise spec.storage.size",
        (false, _) => "",
    };
    problem(ProblemKind::Retrying, message + advice)
}

/// A failure that the same attempt would meet again. Its text gives the remedy.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Lasting(pub String);

pub fn is_lasting(error: &anyhow::Error) -> bool {
    error.is::<Lasting>()
        || error.is::<BadSpec>()
        || error.downcast_ref::<howdah_archive::Error>().is_some_and(|error| !error.is_transient())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_is_blamed_on_the_spec_only_when_a_parameter_explains_it() {
        let of_exit = |error| of_postgres("exited", error);
        for error in [
            r#"could not access file "nope""#,
            "could not map anonymous shared memory",
            "could not set the cipher list",
        ] {
            assert_eq!(of_exit(error).kind(), ProblemKind::BadSpec, "{error}");
        }
        assert_eq!(of_exit("killed by signal 9").kind(), ProblemKind::Retrying);
        assert!(
            of_exit("could not resize shared memory: No space left on device").message.contains("The volume is full")
        );
    }
}
