//! Finds another way to a goal when a restore meets with damage.

use anyhow::Result;
use howdah_archive::{Damage, Error, Goal, Lsn, Plan, Repository};
use howdah_contract::provision::Provision;
use tokio::time::timeout;

use super::{Site, fitting};
use crate::postgres::DEADLINE;
use crate::problem::{self, Lasting};

/// The context of an error that a backup's contents have caused, though its parts are as they were written.
#[derive(Debug, thiserror::Error)]
#[error("{0} is unsound")]
pub struct Unsound(pub Damage);

/// What an error shows to be wrong in the repository.
pub fn damage_behind(error: &anyhow::Error) -> Option<Damage> {
    let unsound = if format!("{error:#}").contains(problem::FULL) { None } else { error.downcast_ref::<Unsound>() };
    unsound.map(|Unsound(damage)| damage.clone()).or_else(|| Damage::of(error.downcast_ref()?))
}

/// It writes nothing to the repository, which may be another cluster's.
pub struct Detour<'a> {
    repository: &'a Repository,
    goal: &'a Goal,
    found: Vec<Damage>,
}

impl<'a> Detour<'a> {
    pub fn new(repository: &'a Repository, goal: &'a Goal) -> Self {
        Self { repository, goal, found: Vec::new() }
    }

    /// Clears the site for the plan that it returns. With no other way, the error stands.
    pub async fn after(&mut self, site: &Site, failed: &Plan, error: anyhow::Error) -> Result<Plan> {
        let Some(damage) = damage_behind(&error).filter(|damage| !self.found.contains(damage)) else {
            return Err(error);
        };
        self.found.push(damage);
        let plan = match self.repository.plan_round(failed, self.goal, &self.found).await {
            Ok(plan) => plan,
            Err(Error::Impossible(advice)) => return Err(Lasting(format!("{error:#}. Until then {advice}")).into()),
            Err(other) if other.is_transient() => return Err(other.into()),
            Err(_) => return Err(error),
        };
        tracing::warn!(backup = %plan.backup().id, "starting over from another backup: {error:#}");
        timeout(DEADLINE, site.runner.until(|state| state.programs == 0)).await??;
        site.begin().await.map(|()| plan)
    }
}

impl Site {
    /// Restores in at most `most_bytes`, by this plan or by whichever other goes round the damage that it meets.
    pub(super) async fn restore_somehow(
        &self,
        repository: &Repository,
        goal: &Goal,
        mut plan: Plan,
        most_bytes: u64,
        copy: Option<&Provision>,
    ) -> Result<Lsn> {
        let (line, mut detour) = (repository.line(&plan.incarnation.id), Detour::new(repository, goal));
        loop {
            plan = fitting(plan, self.free_bytes().await?.min(most_bytes));
            match self.restore(&line, &plan, copy).await {
                Ok(end) => return Ok(end),
                Err(error) => plan = detour.after(self, &plan, error).await?,
            }
        }
    }
}
