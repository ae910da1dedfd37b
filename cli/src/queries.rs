//! `queries`.

use anyhow::Result;
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use crate::kubectl::Kubectl;
use crate::output::{Format, note, table};
use crate::psql::running;
use crate::sql::{Server, database_name, excerpt};
use crate::subject;

/// Leaves a query in psql's variable `statements`.
pub const STATEMENTS: &str = include_str!("queries.sql");

#[derive(clap::Args)]
pub struct Queries {
    #[command(flatten)]
    subject: subject::Instance,
    /// What comes first
    #[arg(long, alias = "sort-by", value_enum, ignore_case = true, default_value_t)]
    sort: Order,
    /// How many are shown
    #[arg(long, alias = "top", value_name = "COUNT", default_value_t = 20)]
    limit: usize,
    /// Only those of this database
    #[arg(short, long, alias = "database", value_name = "NAME", value_parser = database_name)]
    dbname: Option<String>,
}

#[derive(Clone, Copy, Default, clap::ValueEnum)]
enum Order {
    /// The time of all its calls together
    #[default]
    Total,
    Mean,
    Max,
    Calls,
}

/// Times are in seconds.
#[derive(Deserialize, Serialize)]
pub struct Statement {
    #[serde(default)]
    instance: String,
    pub database: String,
    role: String,
    pub query: String,
    pub calls: u64,
    rows: u64,
    pub mean: f64,
    max: f64,
    pub total: f64,
}

impl Queries {
    pub async fn run(&self, kubectl: &Kubectl, format: Format) -> Result<()> {
        let (snapshot, named) = self.subject.find(kubectl).await?;
        let mut instances = vec![running(&snapshot, named.as_deref())?];
        instances.extend(snapshot.working_standbys().into_iter().filter(|_| named.is_none()));
        let sql = format!("{STATEMENTS} SELECT coalesce(json_agg(it), '[]') FROM (:statements) it;");
        let ask = async |instance| Server::in_pod(kubectl, instance).ask::<Vec<Statement>>("postgres", &sql).await;
        let mut all = Vec::new();
        for (instance, answer) in instances.iter().zip(join_all(instances.iter().copied().map(ask)).await) {
            match answer {
                Ok(found) => all.extend(
                    found.into_iter().map(|statement| Statement { instance: (*instance).to_owned(), ..statement }),
                ),
                Err(error) if *instance == instances[0] => return Err(error),
                Err(error) => note(format!("Those of {instance} are left out: {error:#}")),
            }
        }
        let chosen = self.choose(all);
        format.show(&chosen, text(&chosen))
    }

    fn choose(&self, mut all: Vec<Statement>) -> Vec<Statement> {
        let weight = |statement: &Statement| match self.sort {
            Order::Total => statement.total,
            Order::Mean => statement.mean,
            Order::Max => statement.max,
            Order::Calls => statement.calls as f64,
        };
        all.retain(|statement| self.dbname.as_ref().is_none_or(|name| statement.database == *name));
        all.sort_by(|a, b| weight(b).total_cmp(&weight(a)));
        all.truncate(self.limit);
        all
    }
}

fn text(chosen: &[Statement]) -> String {
    if chosen.is_empty() {
        return "No query is on record. It takes an image with pg_stat_statements, and a database other than postgres."
            .to_owned();
    }
    let time = |seconds: f64| match seconds {
        ..0.01 => format!("{:.2}ms", seconds * 1000.0),
        ..1.0 => format!("{:.0}ms", seconds * 1000.0),
        _ => howdah_crds::text::duration(std::time::Duration::try_from_secs_f64(seconds).unwrap_or_default()),
    };
    let row = |statement: &Statement| {
        let Statement { instance, database, role, .. } = statement;
        [
            time(statement.total),
            statement.calls.to_string(),
            time(statement.mean),
            time(statement.max),
            instance.clone(),
            database.clone(),
            role.clone(),
            excerpt(&statement.query),
        ]
    };
    table(["TOTAL", "CALLS", "MEAN", "MAX", "INSTANCE", "DATABASE", "ROLE", "QUERY"], chosen.iter().map(row))
}
