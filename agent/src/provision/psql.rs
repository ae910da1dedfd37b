//! Runs a script through psql so that it cannot leave its transaction unnoticed, and says why it failed.

use std::convert::Infallible;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use anyhow::{Context, Result};
use howdah_contract::pod::POSTGRES_PORT;
use tokio::net::{UnixListener, UnixStream};

use super::Provisioner;
use crate::files;
use crate::postgres::args;

/// psql prints it once the script's transaction has begun.
const BEGUN: &str = "howdah: begun";

pub struct Script<'a> {
    pub text: &'a str,
    /// PostgreSQL's messages quote the script, so only their codes are asked for.
    pub is_secret: bool,
    pub role: &'a str,
    pub database: &'a str,
    /// The statements that come before and after it.
    pub frame: [String; 2],
}

#[derive(Debug, PartialEq)]
pub enum Failure {
    /// It never ran, for this reason.
    NotBegun(String),
    /// Where and why, with the remedy.
    InScript(String),
}

/// Returns the failure that psql's output shows. Its exit code shows none if the script unsets `ON_ERROR_STOP`.
pub async fn run(provisioner: &Provisioner, script: &Script<'_>) -> Result<Failure> {
    let verbosity = if script.is_secret { "VERBOSITY=sqlstate" } else { "VERBOSITY=verbose" };
    let [before, after] = &script.frame;
    let mut options =
        args!["--no-psqlrc", "--quiet", "--single-transaction", "--output=/dev/null", "-v", "ON_ERROR_STOP=1"];
    options.extend(args!["-v", verbosity, "-c", before, "-c", format!("\\echo {BEGUN}"), "-f", "-", "-c", after]);
    let folder = provisioner.layout.run.join("script");
    files::remove(&folder)?;
    std::fs::DirBuilder::new().mode(0o700).create(&folder)?;
    let listener = UnixListener::bind(folder.join(format!(".s.PGSQL.{POSTGRES_PORT}")))?;
    let host = folder.display().to_string();
    let env =
        [("PGHOST", &*host), ("PGUSER", script.role), ("PGDATABASE", script.database), ("PGCLIENTENCODING", "UTF8")];
    let (mut has_reconnected, socket) = (false, provisioner.layout.postgres_socket());
    let output = tokio::select! {
        output = provisioner.runner.run_with("psql", options, script.text, &env) => output?,
        Err(error) = relay_one(listener, &socket, &mut has_reconnected) => return Err(error),
    };
    // The runner keeps only the end of a long output.
    let has_begun = !output.stdout.is_empty();
    Ok(explain(&output.stderr, has_begun, has_reconnected, script.is_secret))
}

/// After `\connect`, psql would commit each statement by itself, again at every attempt. So it gets one connection,
/// and asking for another ends that.
async fn relay_one(listener: UnixListener, socket: &Path, has_reconnected: &mut bool) -> Result<Infallible> {
    let (mut client, _) = listener.accept().await?;
    let mut server = UnixStream::connect(socket).await.context("cannot connect for a script")?;
    let second = tokio::select! {
        _ended = tokio::io::copy_bidirectional(&mut client, &mut server) => None,
        second = listener.accept() => Some(second?),
    };
    *has_reconnected = second.is_some();
    drop((client, server, listener, second));
    std::future::pending().await
}

/// A line of psql's that reports an error: the line of the script, if it names one, and the rest.
fn error_in(text: &str) -> Option<(Option<u32>, &str)> {
    let (line, rest) = match text.strip_prefix("psql:<stdin>:").and_then(|rest| rest.split_once(": ")) {
        Some((line, rest)) => (Some(line.parse().ok()?), rest),
        None => (None, text.strip_prefix("psql: ").unwrap_or(text)),
    };
    let starts = |words: &[&str]| words.iter().any(|word| rest.starts_with(word));
    let is_remark = starts(&["DEBUG:", "LOG:", "INFO:", "NOTICE:", "WARNING:", "warning:"]);
    (starts(&["ERROR:", "FATAL:", "error:"]) || line.is_some() && !is_remark).then_some((line, rest))
}

fn explain(stderr: &str, has_begun: bool, has_reconnected: bool, is_secret: bool) -> Failure {
    let (line, error) = stderr.lines().find_map(error_in).unwrap_or_default();
    let of_server = error.strip_prefix("ERROR:  ").or(error.strip_prefix("FATAL:  "));
    let (code, message) = of_server.map_or(("", ""), |rest| rest.split_once(": ").unwrap_or((rest, rest)));
    if !has_begun {
        return Failure::NotBegun(format!("{:.300}", error.rsplit(":  ").next().unwrap_or_default()));
    }
    let place = line.map_or("as it ends".to_owned(), |line| format!("at line {line}"));
    let cause = match of_server {
        Some(_) => format!(" with ERROR: {message:.300}"),
        None if is_secret || error.is_empty() => String::new(),
        None => format!(" with {error:.300}"),
    };
    Failure::InScript(match code {
        _ if has_reconnected => format!(
            "{place} with \\connect, or another second connection. A script runs in one transaction in its own \
             database: remove that line, and list what is for another database under that database"
        ),
        "25001" => format!("{place}{cause}. Put COMMIT; before that statement, since a script is one transaction"),
        "25006" => format!(
            "{place}{cause}. Nothing can be written after a ROLLBACK, which undoes the whole script: use a SAVEPOINT"
        ),
        "42501" => {
            format!("{place}{cause}. A script has the owner's rights: list roles, databases and extensions in the spec")
        }
        _ => format!("{place}{cause}. Correct the script, which is then tried again"),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_error_is_told_and_a_secret_is_never_quoted() {
        for (stderr, is_secret, expected) in [
            (
                "psql:<stdin>:1: WARNING:  25001: x\npsql:<stdin>:2: ERROR:  22012: a: b\nLOCATION:  c\nERROR:  25P02: d",
                false,
                "at line 2 with ERROR: a: b. Correct",
            ),
            ("psql:<stdin>:3: ERROR:  22P02", true, "at line 3 with ERROR: 22P02. Correct"),
            ("psql:<stdin>:4: error: invalid command \\hunter2", true, "at line 4. Correct"),
            (
                "psql:<stdin>:4: error: invalid command \\x9",
                false,
                "at line 4 with error: invalid command \\x9. Correct",
            ),
            ("ERROR:  23505", true, "as it ends with ERROR: 23505. Correct"),
            ("", false, "as it ends. Correct"),
        ] {
            let failure = explain(stderr, true, false, is_secret);
            assert!(matches!(&failure, Failure::InScript(text) if text.starts_with(expected)), "{failure:?}");
        }
    }
}
