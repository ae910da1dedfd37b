//! What the last postgres was started with, and how far it came.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;
use howdah_contract::config::Tuning;
use serde::{Deserialize, Serialize};

use super::matched::Levels;
use crate::problem::{self, BadSpec};
use crate::{Layout, files};

/// After so many failed starts in a row a tuning is blamed, whatever postgres said.
const MOST_FAILURES: u32 = 3;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub tuning: Tuning,
    pub levels: Levels,
    pub reached: Milestone,
    /// How many starts with this tuning had failed just before.
    failures: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Milestone {
    Spawned,
    Answering,
    /// Its libraries sort as the indexes expect.
    Vetted,
}

impl Launch {
    pub fn after(last: Option<&Self>, tuning: &Tuning, levels: Levels) -> Self {
        let failures = last.map_or(0, |last| last.failures_of(tuning));
        Self { tuning: tuning.clone(), levels, reached: Milestone::Spawned, failures }
    }

    /// Once this postgres has ended.
    fn failures_of(&self, tuning: &Tuning) -> u32 {
        if self.reached == Milestone::Spawned && self.tuning == *tuning { self.failures.saturating_add(1) } else { 0 }
    }

    /// Why the tuning should not be tried again, now that this postgres has ended with `failure`.
    pub fn objection(&self, tuning: &Tuning, failure: &str) -> Option<BadSpec> {
        let failure = if failure.is_empty() { "its container was killed, perhaps for want of memory" } else { failure };
        match self.failures_of(tuning) {
            0 => None,
            1..MOST_FAILURES => problem::blame("does not start", failure),
            _ if failure.contains(problem::FULL) => None,
            _ => Some(problem::of_parameter("does not start", failure)),
        }
    }
}

/// The launch, with a copy in the pod's memory for the next agent.
pub struct Launches {
    file: PathBuf,
    last: Mutex<Option<Launch>>,
}

impl Launches {
    pub fn open(layout: &Layout) -> Result<Self> {
        let file = layout.run.join("launch.json");
        let last = files::read(&file)?.and_then(|json| serde_json::from_slice(&json).ok());
        Ok(Self { file, last: Mutex::new(last) })
    }

    fn lock(&self) -> MutexGuard<'_, Option<Launch>> {
        self.last.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn last(&self) -> Option<Launch> {
        self.lock().clone()
    }

    pub fn note(&self, launch: Launch) -> Result<()> {
        files::replace(&self.file, serde_json::to_vec(self.lock().insert(launch))?)
    }

    pub fn lacks(&self, milestone: Milestone) -> bool {
        self.lock().as_ref().is_some_and(|launch| launch.reached < milestone)
    }

    pub fn reach(&self, reached: Milestone) -> Result<()> {
        let behind = self.last().filter(|launch| launch.reached < reached);
        behind.map_or(Ok(()), |launch| self.note(Launch { reached, ..launch }))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An agent that is updated in its pod reads what the last one wrote, and so does one that is rolled back.
    #[test]
    fn the_stored_form_is_fixed() {
        let json = serde_json::to_string(&Launch::after(None, &Tuning::default(), Levels::default())).unwrap();
        let tuning = r#"{"revision":"","parameters":{},"hba":[]}"#;
        assert_eq!(json, format!(r#"{{"tuning":{tuning},"levels":[0,0,0,0,0],"reached":"Spawned","failures":0}}"#));
    }

    #[test]
    fn a_tuning_is_blamed_at_once_for_what_a_parameter_explains_and_otherwise_at_the_third_failure() {
        let (tuning, other) = (Tuning::default(), Tuning { revision: "2".to_owned(), ..Tuning::default() });
        let next = |last: Option<&Launch>| Launch::after(last, &tuning, Levels::default());
        let (first, third) = (next(None), next(Some(&next(Some(&next(None))))));
        assert!(first.objection(&tuning, "could not access file \"x\"").is_some());
        assert!(first.objection(&tuning, "killed by signal 9").is_none());
        assert!(first.objection(&tuning, "recovery aborted because of insufficient parameter settings").is_none());
        assert!(third.objection(&tuning, "killed by signal 9").is_some());
        assert!(third.objection(&tuning, problem::FULL).is_none());
        assert!(third.objection(&other, "killed by signal 9").is_none());
        assert!(Launch { reached: Milestone::Answering, ..third }.objection(&tuning, "shared memory").is_none());
    }
}
