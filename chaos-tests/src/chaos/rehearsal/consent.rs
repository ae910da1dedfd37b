//! Says what a rehearsal will do, and asks for the cluster's name.

use std::io::IsTerminal;

use anyhow::{Result, ensure};
use howdah_lab::api::Object;
use serde_json::Value;

use super::OwnCluster;
use super::fitness::effect;
use super::scratch::Scratch;
use crate::chaos::fault::Fault;
use crate::chaos::{Plan, say};
use crate::workload::client::{MAX_LOGINS, MAX_SESSIONS_PER_SERVER, RETRY};

pub(super) fn describe(cluster: &OwnCluster, resource: &Value, plan: &Plan, scratch: &Scratch) -> String {
    let OwnCluster { name, kubectl } = cluster;
    let durability = resource.text("/status/durability");
    let count = plan.count.map(|count| format!("{count} fault{}", if count == 1 { "" } else { "s" }));
    let time = plan.duration.map(|duration| format!("for {} min", duration.as_secs() / 60));
    let extent = match (count, time) {
        (Some(count), Some(time)) => format!("up to {count} {time}"),
        (None, Some(time)) => format!("faults {time}"),
        (count, None) => count.unwrap_or_default(),
    };
    let faults: String =
        plan.faults.iter().filter_map(|fault| Some(format!("       {fault:14} {}\n", effect(*fault)?))).collect();
    let loss = if durability == "Async" && plan.faults.contains(&Fault::KillPostgres) {
        "The cluster is Async: a failover after a crash can lose your applications' commits.\n"
    } else {
        ""
    };
    format!(
        "This rehearses failover on the PostgresCluster {name}: {} instances, {durability}, led by {}.\n\n  \
           API server  {}\n  context     {}\n  namespace   {}\n\n\
         It will:\n  \
           1. Create the database and the role {}, and the pod {}.\n     \
              The pod writes up to 200 rows a second to that database. No other database's tables are read or written.\n     \
              While its writes get no answer, it opens a new connection to {name}-rw every {RETRY:?}. A slow primary gets\n     \
              at most {MAX_LOGINS} of those logins at once, and {MAX_SESSIONS_PER_SERVER} sessions. It also tries a write on each standby twice a second.\n  \
           2. Cause {extent}, each once the cluster is healthy, in random order from:\n{faults}  \
           3. Check that database, and then remove it, the role and the pod, also after Ctrl-C or a failure.\n\n\
         Each fault is real. It closes your applications' connections to the primary and stops their writes for a time.\n\
         A change of primary or a crash empties unlogged tables. The primary may end up on another instance.\n{loss}\n",
        resource["spec"]["instances"],
        resource.text("/status/primary"),
        kubectl.server,
        kubectl.context,
        kubectl.namespace,
        scratch.database,
        scratch.pod,
    )
}

/// A pipe is no consent: `yes` or a stray line of a script could be on it.
pub(super) fn obtain(name: &str, given: Option<&str>) -> Result<()> {
    if let Some(given) = given {
        ensure!(given == name, "--confirm says {given:?}, but the cluster is {name}. Nothing was changed.");
        return Ok(());
    }
    ensure!(
        std::io::stdin().is_terminal(),
        "there is no terminal to confirm on. To go ahead from a script, add --confirm {name}. Nothing was changed."
    );
    say(&format!("To go ahead, type the cluster's name ({name}): "));
    let mut answer = String::new();
    std::io::stdin().read_line(&mut answer)?;
    ensure!(answer.trim() == name, "{:?} is not {name}. Nothing was changed.", answer.trim());
    Ok(())
}
