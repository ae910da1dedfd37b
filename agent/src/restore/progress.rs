//! How far a restore or a clone has come, and what stopped the last attempt.

use std::fmt;

use howdah_contract::report::Problem;
use tokio::sync::watch;

/// In the order in which they come. Each number is a percentage.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    /// Nothing large has been transferred, so another attempt costs little.
    #[default]
    Preparing,
    Cloning(u8),
    Importing(u8),
    Fetching(u8),
    Combining,
    Replaying(u8),
    Finishing,
}

pub fn percent(done: u64, total: u64) -> u8 {
    (u128::from(done) * 100 / u128::from(total.max(1))).min(99) as u8
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Preparing => Ok(()),
            Self::Cloning(percent) => write!(f, "copying the source: {percent}%"),
            Self::Importing(percent) => write!(f, "importing the databases: {percent}%"),
            Self::Fetching(percent) => write!(f, "fetching the backup: {percent}%"),
            Self::Combining => f.write_str("combining incremental backups"),
            Self::Replaying(percent) => write!(f, "replaying WAL: {percent}%"),
            Self::Finishing => f.write_str("writing the data to disk"),
        }
    }
}

#[derive(Clone, Default)]
pub struct Progress(watch::Sender<State>);

#[derive(Default)]
struct State {
    stage: Stage,
    /// It is shown until an attempt gets further, so that it does not come and go with each.
    setback: Option<(Stage, Problem)>,
    /// The major version of what is restored or cloned.
    source_version: Option<u32>,
}

impl Progress {
    pub fn stage(&self) -> Stage {
        self.0.borrow().stage
    }

    pub fn problem(&self) -> Option<Problem> {
        self.0.borrow().setback.as_ref().map(|(_, problem)| problem.clone())
    }

    pub fn source_version(&self) -> Option<u32> {
        self.0.borrow().source_version
    }

    pub(super) fn note_source(&self, major: u32) {
        self.0.send_modify(|state| state.source_version = Some(major));
    }

    pub(super) fn reach(&self, stage: Stage) {
        self.0.send_modify(|state| {
            if std::mem::discriminant(&stage) != std::mem::discriminant(&state.stage) {
                tracing::info!("{stage}");
            }
            state.stage = state.stage.max(stage);
            state.setback.take_if(|(failed_at, _)| stage > *failed_at);
        });
    }

    /// Ends an attempt, and returns how far it came.
    pub(super) fn fail(&self, problem: Problem) -> Stage {
        let stage = self.stage();
        if self.problem().as_ref() != Some(&problem) {
            tracing::error!("cannot get the cluster's first data: {}", problem.message);
        }
        self.0.send_modify(|state| (state.stage, state.setback) = (Stage::Preparing, Some((stage, problem))));
        stage
    }

    pub(super) fn reset(&self) {
        self.0.send_replace(State::default());
    }
}
