//! Findings about one database's tables and indexes. Their names come quoted for SQL.

use anyhow::Result;
use futures::future::try_join_all;
use serde::Deserialize;

use super::{Check, Finding, Limits, Severity};
use crate::output::bytes;
use crate::sql::Server;

const LEAST_DEAD_ROWS: u64 = 10_000;
const LEAST_WASTE: u64 = 10 << 20;

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Facts {
    tables: Vec<Table>,
    invalid_indexes: Vec<InvalidIndex>,
    unused_indexes: Vec<UnusedIndex>,
}

#[derive(Deserialize)]
struct Table {
    name: String,
    bytes: u64,
    live: u64,
    dead: u64,
    /// The bytes that its rows would take if they were packed, by the planner's statistics.
    needed: Option<u64>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct InvalidIndex {
    name: String,
    is_partitioned: bool,
    /// Of a REINDEX CONCURRENTLY that failed.
    is_leftover: bool,
}

#[derive(Deserialize)]
struct UnusedIndex {
    name: String,
    bytes: u64,
    /// For how long its uses have been counted.
    seconds: f64,
}

pub async fn examine(primary: &Server, standbys: &[Server], database: &str, limits: Limits) -> Vec<Finding> {
    match read(primary, standbys, database, limits).await {
        Ok(facts) => {
            let bloated = facts.tables.iter().filter_map(|table| table.finding(database));
            let invalid = facts.invalid_indexes.iter().map(|index| index.finding(database));
            bloated.chain(invalid).chain(facts.unused_indexes.iter().map(|index| index.finding(database))).collect()
        }
        Err(error) => vec![Finding::unchecked(&format!("the database {database}"), error)],
    }
}

/// Each instance counts its own scans, and an index may serve only the standbys.
async fn read(primary: &Server, standbys: &[Server], database: &str, limits: Limits) -> Result<Facts> {
    let ask = async |server: &Server| {
        let mut facts = server.ask::<Facts>(database, include_str!("database.sql")).await?;
        facts.unused_indexes.retain(|index| index.seconds >= limits.unused.as_secs_f64());
        anyhow::Ok(facts)
    };
    let mut facts = ask(primary).await?;
    if !facts.unused_indexes.is_empty() {
        for other in try_join_all(standbys.iter().map(ask)).await? {
            facts.unused_indexes.retain_mut(|index| {
                let there = other.unused_indexes.iter().find(|twin| twin.name == index.name);
                there.map(|twin| index.seconds = index.seconds.min(twin.seconds)).is_some()
            });
        }
    }
    Ok(facts)
}

impl Table {
    fn finding(&self, database: &str) -> Option<Finding> {
        let Self { name, live, dead, .. } = self;
        if *dead >= LEAST_DEAD_ROWS && *dead > live / 4 {
            let problem = format!("The table {name} in {database} has {dead} dead rows beside {live} live ones.");
            let remedy =
                "End any long transaction, and see that autovacuum is on for the table. Then, in that database:";
            return Some(
                Check::Bloat.finds(Severity::Warning, problem, remedy).by(format!("VACUUM (ANALYZE) {name};")),
            );
        }
        let waste =
            self.bytes.checked_sub(self.needed?).filter(|waste| *waste >= LEAST_WASTE && *waste > self.bytes / 2)?;
        let problem = format!(
            "The table {name} in {database} takes {}, of which about {} is empty.",
            bytes(self.bytes),
            bytes(waste)
        );
        let remedy = "New rows will fill the room. To give it back, which locks the table meanwhile, in that database:";
        Some(Check::Bloat.finds(Severity::Advice, problem, remedy).by(format!("VACUUM (FULL, ANALYZE) {name};")))
    }
}

impl InvalidIndex {
    fn finding(&self, database: &str) -> Finding {
        let name = &self.name;
        let problem = format!("The index {name} in {database} is invalid, so no query can use it.");
        let finding = |remedy| Check::InvalidIndex.finds(Severity::Warning, &problem, remedy);
        if self.is_partitioned {
            finding("Give each partition a valid index, and attach it with ALTER INDEX ... ATTACH PARTITION.")
        } else if self.is_leftover {
            finding("A REINDEX that failed has left it behind. In that database:")
                .by(format!("DROP INDEX CONCURRENTLY {name};"))
        } else {
            finding("Remove what made its build fail, such as duplicates. Then, in that database:")
                .by(format!("REINDEX INDEX CONCURRENTLY {name};"))
        }
    }
}

impl UnusedIndex {
    fn finding(&self, database: &str) -> Finding {
        let (name, size, days) = (&self.name, bytes(self.bytes), (self.seconds / 86_400.0).floor());
        let problem = format!(
            "The index {name} in {database} takes {size} and slows writes, and no instance has used it in {days:.0} days."
        );
        let remedy = "If that covers your rarest report, then in that database:";
        Check::UnusedIndex.finds(Severity::Advice, problem, remedy).by(format!("DROP INDEX CONCURRENTLY {name};"))
    }
}
