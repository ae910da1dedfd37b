//! Tries the cluster's repository from an instance's pod, and so with its keys, its identity and its network.

use std::io::Write;

use anyhow::{Context, Result};
use howdah_archive::Outcome;
use howdah_contract::repository::{StoreFinding, StoreResult};

use crate::clients::repository;
use crate::{Layout, SecretSource, config};

pub async fn run(layout: &Layout, secrets: &dyn SecretSource) -> Result<()> {
    let open = async {
        let archive = config::cached(layout)?.and_then(|config| config.archive);
        let archive = archive.context("the instance does not know of spec.backup.repository yet. Try again")?;
        repository::open(&archive.repository, layout, secrets).await
    };
    let outcomes = match open.await {
        Ok(repository) => repository.try_out().await,
        Err(error) => vec![("Settings", Outcome::Failed(format!("{error:#}")))],
    };
    let finding = |(check, outcome): (&str, Outcome)| {
        let (result, detail) = match outcome {
            Outcome::Passed(detail) => (StoreResult::Passed, detail),
            Outcome::Limited(detail) => (StoreResult::Limited, detail),
            Outcome::Failed(detail) => (StoreResult::Failed, detail),
        };
        StoreFinding { check: check.to_owned(), result, detail }
    };
    let findings: Vec<_> = outcomes.into_iter().map(finding).collect();
    Ok(writeln!(std::io::stdout(), "{}", serde_json::to_string(&findings)?)?)
}
