//! The tasks that run for as long as the agent does. One that fails ends the agent, which then starts afresh.

use anyhow::{Context, Error, Result};
use tokio::task::JoinSet;

/// Dropping it ends them all.
#[derive(Default)]
pub struct Tasks(JoinSet<Result<()>>);

impl Tasks {
    pub fn spawn<T>(&mut self, name: &'static str, task: impl Future<Output = Result<T>> + Send + 'static) {
        self.0.spawn(async move { task.await.map(drop).with_context(|| format!("{name} failed")) });
    }

    /// The first error or panic. A task may also finish its work.
    pub async fn failure(&mut self) -> Error {
        while let Some(ended) = self.0.join_next().await {
            if let Err(error) = ended.map_err(Error::from).flatten() {
                return error;
            }
        }
        std::future::pending().await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn an_error_is_seen_among_tasks_that_finish_or_go_on() {
        let mut tasks = Tasks::default();
        tasks.spawn("finishing", async { Ok(()) });
        tasks.spawn("going on", std::future::pending::<Result<()>>());
        tasks.spawn("archiving", async { Err::<(), _>(anyhow::anyhow!("no channel")) });
        assert_eq!(format!("{:#}", tasks.failure().await), "archiving failed: no channel");
    }

    #[tokio::test]
    async fn a_panic_is_seen() {
        let mut tasks = Tasks::default();
        tasks.spawn::<()>("panicking", async { panic!("a bug") });
        assert!(tasks.failure().await.to_string().contains("a bug"));
    }
}
