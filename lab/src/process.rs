//! Runs other programs, with a deadline and with errors that show what the program said.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

use crate::wait::stretched;

const DEFAULT_DEADLINE: Duration = Duration::from_secs(120);
const ERROR_LINES: usize = 30;

/// One run of a program. Dropping it while it runs kills the program.
#[must_use]
pub struct Run {
    command: Command,
    input: Vec<u8>,
    deadline: Duration,
}

impl Run {
    pub fn new(program: impl AsRef<OsStr>) -> Self {
        let mut command = Command::new(program);
        command.kill_on_drop(true);
        Self { command, input: Vec::new(), deadline: DEFAULT_DEADLINE }
    }

    /// A program and its arguments, split at spaces. Only for text that the lab itself wrote.
    pub fn line(line: &str) -> Self {
        let (program, arguments) = line.split_once(' ').unwrap_or((line, ""));
        Self::new(program).words(arguments)
    }

    /// Adds arguments, split at spaces. Only for text that the lab itself wrote.
    pub fn words(self, words: &str) -> Self {
        self.args(words.split_whitespace())
    }

    pub fn arg(self, argument: impl AsRef<OsStr>) -> Self {
        self.args([argument])
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.command.args(arguments);
        self
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.command.env(name, value);
        self
    }

    pub fn input(mut self, input: impl Into<Vec<u8>>) -> Self {
        self.input = input.into();
        self
    }

    pub fn deadline(mut self, deadline: Duration) -> Self {
        self.deadline = deadline;
        self
    }

    /// Waits for success, and returns the standard output without its trailing white space.
    pub async fn output(mut self) -> Result<String> {
        let (shown, deadline, input) = (self.shown(), stretched(self.deadline), std::mem::take(&mut self.input));
        let mut child = self.spawn(Stdio::piped(), Stdio::piped(), Stdio::piped())?;
        let mut stdin = child.stdin.take().context("the program has no standard input")?;
        // A program that stops reading early explains itself through its exit status.
        let feed = async move { stdin.write_all(&input).await.ok() };
        let (_, output) = tokio::time::timeout(deadline, async { tokio::join!(feed, child.wait_with_output()) })
            .await
            .with_context(|| format!("`{shown}` took more than {deadline:?}"))?;
        let output = output?;
        let stdout = String::from_utf8_lossy(&output.stdout);
        if !output.status.success() {
            let said = format!("{stdout}{}", String::from_utf8_lossy(&output.stderr));
            let lines: Vec<_> = said.lines().collect();
            let tail = lines[lines.len().saturating_sub(ERROR_LINES)..].join("\n");
            bail!("`{shown}` failed ({}):\n{tail}", output.status);
        }
        Ok(stdout.trim_end().to_owned())
    }

    /// Waits for success, and discards the output.
    pub async fn done(self) -> Result<()> {
        self.output().await.map(drop)
    }

    pub async fn succeeds(self) -> bool {
        self.output().await.is_ok()
    }

    /// Waits for success with the program's output on our own, and with no deadline: the user is watching.
    pub async fn in_view(self) -> Result<()> {
        let shown = self.shown();
        let status = self.spawn(Stdio::null(), Stdio::inherit(), Stdio::inherit())?.wait().await?;
        ensure!(status.success(), "`{shown}` failed ({status})");
        Ok(())
    }

    pub fn spawn(mut self, stdin: Stdio, stdout: Stdio, stderr: Stdio) -> Result<Child> {
        let shown = self.shown();
        self.command.stdin(stdin).stdout(stdout).stderr(stderr).spawn().with_context(|| format!("cannot run `{shown}`"))
    }

    fn shown(&self) -> String {
        let command = self.command.as_std();
        let words = [command.get_program()].into_iter().chain(command.get_args());
        words.map(OsStr::to_string_lossy).collect::<Vec<_>>().join(" ")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_shows_what_the_program_said() {
        let error = Run::new("sh").input("echo no such disk >&2; exit 3").output().await.unwrap_err();
        assert_eq!(error.to_string(), "`sh` failed (exit status: 3):\nno such disk");
    }

    #[tokio::test]
    async fn a_program_that_outlasts_its_deadline_fails() {
        let error = Run::line("sleep 60").deadline(Duration::from_millis(10)).output().await.unwrap_err();
        assert_eq!(error.to_string(), "`sleep 60` took more than 10ms");
    }
}
