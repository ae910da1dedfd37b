//! Has the image's own postgres judge the spec before anything depends on it.

use anyhow::{Result, bail};
use howdah_contract::config::Tuning;
use howdah_crds::image::MAJORS;
use serde::{Deserialize, Serialize};
use tokio::time::timeout;

use super::conf::{self, STATEMENTS};
use super::{DEADLINE, args, plugins, sql};
use crate::problem::{self, BadSpec};
use crate::runner::client::Runner;
use crate::{Layout, files};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub major: u32,
    pub text: String,
    pub libc: Libc,
    /// Whether the image has [`STATEMENTS`].
    pub has_statements: bool,
    /// Whether it has [`plugins::PARAMETER`], which came with a minor release.
    pub lists_plugins: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Libc {
    Glibc,
    /// Or any other.
    Musl,
}

/// Fails with a [`BadSpec`] if a parameter will not do.
pub async fn tuning(runner: &Runner, layout: &Layout, tuning: &Tuning) -> Result<()> {
    if tuning.parameters.is_empty() {
        return Ok(());
    }
    let candidate = layout.run.join("candidate.conf");
    files::replace(&candidate, conf::user_parameters(tuning))?;
    let config_file = format!("--config-file={}", candidate.display());
    let output = runner.run("postgres", args!["-C", "port", "-D", layout.run.display(), config_file], "").await?;
    if !output.success {
        bail!(refusal(&output.stderr));
    }
    Ok(sessions(layout, tuning).await.map_or(Ok(()), Err)?)
}

/// Why no session could start under this tuning. It takes a running server to tell.
pub async fn sessions(layout: &Layout, tuning: &Tuning) -> Option<BadSpec> {
    let given = sql::SESSION_PARAMETERS.iter().filter_map(|name| Some((*name, tuning.parameters.get(*name)?.as_str())));
    let given: Vec<(&str, &str)> = given.collect();
    if given.is_empty() {
        return None;
    }
    let error = timeout(DEADLINE, sql::connect_with(layout, "postgres", &given)).await.ok()?.err()?;
    // These classes say that the server is full, starting or stopping, or that the login or the database is gone.
    let error = error
        .as_db_error()
        .filter(|error| !["53", "57", "28", "3D", "55"].iter().any(|class| error.code().code().starts_with(class)))?;
    Some(problem::of_parameter("refuses connections", error.message()))
}

/// Fails with a [`BadSpec`] if the image will not do.
pub async fn image_version(runner: &Runner) -> Result<Version> {
    let banner = match runner.run("postgres", args!["--version"], "").await {
        Err(status) if status.code() == tonic::Code::NotFound => String::new(),
        output => output?.stdout,
    };
    let (major, text) = version(&banner)?;
    // With this, glibc's loader lists the libraries in place of running the program. musl's ignores it.
    let traced = runner.run_with("postgres", args!["--version"], "", &[("LD_TRACE_LOADED_OBJECTS", "1")]).await?;
    let libc = if traced.stdout.contains("libc.so.6") { Libc::Glibc } else { Libc::Musl };
    // Given no value for it, postgres prints its default.
    let asked = args!["-C", plugins::PARAMETER, "-D", "/", "--config-file=/dev/null"];
    let lists_plugins = runner.run("postgres", asked, "").await?.success;
    Ok(Version { major, text, libc, has_statements: has_extension(runner, STATEMENTS).await?, lists_plugins })
}

/// An image need have no shell and no `pg_config`. So postgres is given the extension's control file for its
/// configuration, and complains of that file's fields only if it exists.
async fn has_extension(runner: &Runner, name: &str) -> Result<bool> {
    let shown = match runner.run("initdb", args!["--show", "--pgdata=none"], "").await {
        Err(status) if status.code() == tonic::Code::NotFound => return Ok(false),
        output => output?.stderr,
    };
    let Some(share) = shown.lines().find_map(|line| line.strip_prefix("share_path=")) else { return Ok(false) };
    let options = args!["-C", "port", "-D", share, format!("--config-file={share}/extension/{name}.control")];
    Ok(runner.run("postgres", options, "").await?.stderr.contains("\"default_version\""))
}

fn version(output: &str) -> Result<(u32, String), BadSpec> {
    let text = output.split_whitespace().nth(2).unwrap_or_default().to_owned();
    let major = text.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok());
    let found = match major {
        Some(major) if MAJORS.contains(&major) => return Ok((major, text)),
        Some(_) => format!("PostgreSQL {text}"),
        None => "no postgres program that runs".to_owned(),
    };
    let (oldest, newest) = MAJORS.into_inner();
    Err(BadSpec(format!(
        "spec.image: the image has {found}. Use one with PostgreSQL {oldest} to {newest}, such as postgres:{newest}"
    )))
}

/// Keeps PostgreSQL's reasons, without the times, process ids and paths that would differ between instances.
fn refusal(stderr: &str) -> BadSpec {
    let messages = stderr.lines().map(|line| line.split_once(":  ").map_or(line, |(_, message)| message));
    let reasons: Vec<&str> = messages
        .filter(|message| !message.ends_with("contains errors") && !message.starts_with("skipping missing"))
        .map(|message| message.split(" in file \"").next().unwrap_or(message).trim_end_matches('.'))
        .take(6)
        .collect();
    BadSpec(format!("spec.postgres.parameters: {}. Correct or remove the parameter", reasons.join("; ")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_supported_versions_pass() {
        let major = |output| version(output).map(|(major, _)| major).map_err(|bad| bad.0);
        assert_eq!(major("postgres (PostgreSQL) 17.5 (Debian 17.5-1)\n"), Ok(17));
        assert_eq!(major("postgres (PostgreSQL) 18rc1\n"), Ok(18));
        assert!(
            major("postgres (PostgreSQL) 13.2\n")
                .unwrap_err()
                .starts_with("spec.image: the image has PostgreSQL 13.2.")
        );
        assert!(major("").unwrap_err().contains("no postgres program"));
    }
}
