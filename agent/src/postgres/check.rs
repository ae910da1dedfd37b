//! Has the image's own postgres judge the spec before anything depends on it.

use std::ops::RangeInclusive;

use anyhow::{Result, bail};
use howdah_crds::pod::AgentConfig;

use super::{args, conf};
use crate::problem::BadSpec;
use crate::runner::client::Runner;
use crate::{Layout, files};

const MAJORS: RangeInclusive<u32> = 14..=18;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Version {
    pub major: u32,
    pub text: String,
}

/// Fails with a [`BadSpec`] if the image or a parameter will not do.
pub async fn check(runner: &Runner, layout: &Layout, config: &AgentConfig) -> Result<Version> {
    let version = image_version(runner).await?;
    if !config.parameters.is_empty() {
        let candidate = layout.run.join("candidate.conf");
        files::replace(&candidate, conf::user_parameters(config))?;
        let config_file = format!("--config-file={}", candidate.display());
        let output = runner.run("postgres", args!["-C", "port", "-D", layout.run.display(), config_file], "").await?;
        if !output.success {
            bail!(refusal(&output.stderr));
        }
    }
    Ok(version)
}

pub async fn image_version(runner: &Runner) -> Result<Version> {
    Ok(match runner.run("postgres", args!["--version"], "").await {
        Err(status) if status.code() == tonic::Code::NotFound => version("")?,
        output => version(&output?.stdout)?,
    })
}

fn version(output: &str) -> Result<Version, BadSpec> {
    let text = output.split_whitespace().nth(2).unwrap_or_default().to_owned();
    let major = text.split(|c: char| !c.is_ascii_digit()).next().and_then(|digits| digits.parse().ok());
    let found = match major {
        Some(major) if MAJORS.contains(&major) => return Ok(Version { major, text }),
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
        let major = |output| version(output).map(|version| version.major).map_err(|bad| bad.0);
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
