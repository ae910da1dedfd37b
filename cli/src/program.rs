//! Runs another program, with a deadline. No error repeats the arguments, which may hold a token.

use std::ffi::{OsStr, OsString};
use std::process::{ExitCode, ExitStatus, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use howdah_crds::text;
use tokio::io::AsyncWriteExt;
use tokio::process::{Child, Command};

#[derive(Clone)]
#[must_use]
pub struct Program {
    name: OsString,
    arguments: Vec<OsString>,
    deadline: Duration,
}

impl Program {
    pub fn new(name: impl Into<OsString>, deadline: Duration) -> Self {
        Self { name: name.into(), arguments: Vec::new(), deadline }
    }

    pub fn args(mut self, arguments: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.arguments.extend(arguments.into_iter().map(|argument| argument.as_ref().to_owned()));
        self
    }

    pub fn within(self, deadline: Duration) -> Self {
        Self { deadline, ..self }
    }

    pub fn spawn(&self, stdin: Stdio, stdout: Stdio, stderr: Stdio) -> Result<Child> {
        self.start(Command::new(&self.name).stdin(stdin).stdout(stdout).stderr(stderr))
    }

    /// Out of the reach of the terminal's Ctrl-C, with its output piped.
    pub fn spawn_apart(&self) -> Result<Child> {
        let mut command = Command::new(&self.name);
        #[cfg(unix)]
        command.process_group(0);
        #[cfg(windows)]
        command.creation_flags(0x200); // CREATE_NEW_PROCESS_GROUP
        self.start(command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()))
    }

    fn start(&self, command: &mut Command) -> Result<Child> {
        let child = command.args(&self.arguments).kill_on_drop(true).spawn();
        child.with_context(|| format!("cannot run {}, which must be on the PATH", self.name.display()))
    }

    pub async fn output(&self) -> Result<String> {
        self.feed("").await
    }

    /// What the program prints when it is given `input`. Its complaint is the error.
    pub async fn feed(&self, input: &str) -> Result<String> {
        let mut child = self.spawn(Stdio::piped(), Stdio::piped(), Stdio::piped())?;
        let mut stdin = child.stdin.take().context("the program has no standard input")?;
        // One that stops reading early explains itself through its exit status.
        let feeding = async move { stdin.write_all(input.as_bytes()).await.ok() };
        let both = tokio::time::timeout(self.deadline, async { tokio::join!(feeding, child.wait_with_output()) });
        let late = |_| anyhow!("{} gave no answer within {}", self.name.display(), text::duration(self.deadline));
        let output = both.await.map_err(late)?.1?;
        if !output.status.success() {
            let said = complaint(&String::from_utf8_lossy(&output.stderr));
            bail!(if said.is_empty() { format!("{} ended with {}", self.name.display(), output.status) } else { said });
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Gives the program the terminal for as long as the user likes, and passes its exit status on.
    pub async fn attend(&self) -> Result<ExitCode> {
        Ok(exit_code(self.spawn(Stdio::inherit(), Stdio::inherit(), Stdio::inherit())?.wait().await?))
    }
}

pub fn exit_code(status: ExitStatus) -> ExitCode {
    status.code().and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// A signal other than Ctrl-C, for a verb that has something to clear up.
#[cfg(unix)]
pub async fn told_to_end() -> std::io::Result<()> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut hang_up) = (signal(SignalKind::terminate())?, signal(SignalKind::hangup())?);
    tokio::select! {
        _ = terminate.recv() => Ok(()),
        _ = hang_up.recv() => Ok(()),
    }
}

#[cfg(windows)]
pub async fn told_to_end() -> std::io::Result<()> {
    tokio::signal::windows::ctrl_close()?.recv().await;
    Ok(())
}

/// Such as `E1228 07:40:24.1 ...`, which repeat the error several times.
pub fn is_kubectls_own(line: &str) -> bool {
    matches!(line.as_bytes(), [b'E' | b'W' | b'I', b'0' | b'1', _, _, _, b' ', ..])
        || line.starts_with("command terminated with exit code")
}

pub fn complaint(stderr: &str) -> String {
    let lines = stderr.lines().filter(|line| !is_kubectls_own(line));
    lines.map(|line| line.trim().trim_start_matches("error: ")).collect::<Vec<_>>().join(" ").trim().to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_failure_has_the_complaint_and_not_the_arguments() {
        let shell = Program::new("sh", Duration::from_secs(60)).args(["-s", "--", "--token=hush"]);
        let script = "echo 'E1228 07:40:24.1 memcache.go' >&2; echo 'error: no such context' >&2; exit 1";
        assert_eq!(shell.feed(script).await.unwrap_err().to_string(), "no such context");
        let late = shell.within(Duration::from_millis(100)).feed("exec sleep 60").await.unwrap_err();
        assert_eq!(late.to_string(), "sh gave no answer within 0.1s");
    }
}
