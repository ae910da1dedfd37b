//! The parameters of which a standby must have at least as much as its primary.
//!
//! A standby starts with the higher of what the spec asks for and what it has seen in the WAL. So these can be raised
//! on the standbys first, and fall there only after they have fallen on the primary.

use anyhow::Result;
use howdah_contract::config::Tuning;
use howdah_contract::pod::MATCHED_PARAMETERS;
use serde::{Deserialize, Serialize};

use super::{args, conf};
use crate::Layout;
use crate::runner::client::Runner;

/// In the order of [`MATCHED_PARAMETERS`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Levels([u32; MATCHED_PARAMETERS.len()]);

impl Levels {
    pub fn wanted(tuning: &Tuning) -> Self {
        let given = |name| tuning.parameters.get(name)?.trim().parse().ok();
        Self(MATCHED_PARAMETERS.map(|matched| given(matched.name).unwrap_or(matched.default)))
    }

    /// The primary's, as of the WAL that has been replayed here.
    pub async fn recorded(runner: &Runner, layout: &Layout) -> Result<Self> {
        Ok(Self::parse(&runner.run("pg_controldata", args![layout.data().display()], "").await?.stdout))
    }

    fn parse(controldata: &str) -> Self {
        let field = |name| controldata.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(" setting:"));
        Self(
            MATCHED_PARAMETERS
                .map(|parameter| field(parameter.control_name).and_then(|text| text.trim().parse().ok()).unwrap_or(0)),
        )
    }

    pub fn at_least(self, floor: Self) -> Self {
        Self(std::array::from_fn(|index| self.0[index].max(floor.0[index])))
    }

    pub fn covers(self, other: Self) -> bool {
        self.at_least(other) == self
    }

    /// The names and values of those that differ from `other`.
    pub fn unlike(self, other: Self) -> impl Iterator<Item = (&'static str, u32)> {
        let all = MATCHED_PARAMETERS.iter().zip(self.0).zip(other.0);
        all.filter(|((_, ours), theirs)| ours != theirs).map(|((matched, ours), _)| (matched.name, ours))
    }

    /// What to append to a `postgresql.conf` that has `wanted`.
    pub fn lines(self, wanted: Self) -> String {
        self.unlike(wanted).map(|(name, value)| conf::line(name, value)).collect()
    }
}

pub fn is_matched(name: &str) -> bool {
    MATCHED_PARAMETERS.iter().any(|matched| matched.name == name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_standby_gets_the_higher_of_the_specs_and_the_primarys() {
        let parameters = [("max_connections", "50"), ("max_worker_processes", "20")];
        let parameters = parameters.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        let wanted = Levels::wanted(&Tuning { parameters, ..Tuning::default() });
        let recorded = Levels::parse(
            "max_connections setting:      200\nmax_worker_processes setting: 8\nmax_locks_per_xact setting:   128\n",
        );
        assert_eq!(
            wanted.at_least(recorded).lines(wanted),
            "max_connections = '200'\nmax_locks_per_transaction = '128'\n"
        );
    }
}
