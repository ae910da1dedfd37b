//! What the agent tells the operator is wrong.

use howdah_proto::{Problem, ProblemKind};

/// A failure that only an edit of the spec cures. Its text names the field and the remedy.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct BadSpec(pub String);

fn problem(kind: ProblemKind, message: String) -> Problem {
    Problem { kind: kind.into(), message }
}

pub fn of_error(error: &anyhow::Error) -> Problem {
    match error.downcast_ref::<BadSpec>() {
        Some(bad) => of_spec(bad),
        None => problem(ProblemKind::Retrying, format!("{error:#}")),
    }
}

pub fn of_spec(bad: &BadSpec) -> Problem {
    problem(ProblemKind::BadSpec, bad.to_string())
}

pub fn foreign_data() -> Problem {
    let message = "its volume holds the data of another cluster, which Howdah neither starts nor erases. \
                   If that data is not needed, delete the instance's PersistentVolumeClaim";
    problem(ProblemKind::ForeignData, message.to_owned())
}

/// Some parameters pass `postgres -C` and fail only when the server starts.
pub fn of_exit(failure: &str) -> Problem {
    const SIGNS: [&str; 6] = [
        "could not access file",
        "could not load library",
        "shared memory",
        "semaphores",
        "must be less than",
        "parameter",
    ];
    if SIGNS.iter().any(|sign| failure.contains(sign)) {
        of_spec(&BadSpec(format!(
            "spec.postgres.parameters: postgres cannot start: {failure}. Correct or remove the parameter"
        )))
    } else {
        problem(ProblemKind::Retrying, format!("postgres exited: {failure}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exit_is_blamed_on_the_spec_only_when_a_parameter_explains_it() {
        assert_eq!(of_exit(r#"could not access file "nope": No such file or directory"#).kind(), ProblemKind::BadSpec);
        assert_eq!(
            of_exit("could not map anonymous shared memory: Cannot allocate memory").kind(),
            ProblemKind::BadSpec
        );
        assert_eq!(of_exit("killed by signal 9").kind(), ProblemKind::Retrying);
    }
}
