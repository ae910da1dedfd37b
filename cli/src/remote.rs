//! Runs a program in a pod on input that it may not read to the end.
//!
//! `kubectl exec --stdin` hangs when more input is left than a pipe holds. So a shell in the pod says when the program
//! has ended and discards what is under way, and no more is sent.

use std::collections::VecDeque;
use std::fmt;
use std::io::{Read, Write};
use std::process::{ExitCode, ExitStatus, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::sync::{mpsc, oneshot};

use crate::program::{Program, exit_code};

const ENDED: &str = "kubectl-howdah wants no more input\n";
const PIECE: usize = 256 << 10;
/// Of what a program says on its standard error, the end is kept.
const MOST_REMARKS: usize = 16 << 10;

pub struct Input(mpsc::Receiver<Result<Vec<u8>>>);
pub struct Feed(mpsc::Sender<Result<Vec<u8>>>);

/// The fault is in the input, and not in the pod.
#[derive(Debug)]
pub struct BadInput(anyhow::Error);

impl fmt::Display for BadInput {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:#}", self.0)
    }
}

impl std::error::Error for BadInput {}

pub struct Answer {
    /// Empty unless it was piped.
    pub output: Vec<u8>,
    pub remarks: String,
}

/// To be followed by the program and its arguments.
pub fn watched(exec: Program) -> Program {
    exec.args(["sh", "-c", &format!("\"$@\"; status=$?; printf '{ENDED}' >&2; cat >/dev/null; exit $status"), "sh"])
}

/// The program's output is the plugin's.
pub async fn feed(watched: &Program, input: impl Read + Send + 'static) -> Result<ExitCode> {
    let say = |line: &[u8]| std::io::stderr().write_all(line);
    Ok(exit_code(attend(watched, read_aside(input), Stdio::inherit(), say).await?.0))
}

/// Its complaint is the error. It takes as long as it takes, so the caller must watch that the pod is there.
pub async fn exchange(watched: &Program, input: Input, stdout: Stdio) -> Result<Answer> {
    let mut remarks = VecDeque::new();
    let keep = |line: &[u8]| {
        remarks.extend(line.iter().take(MOST_REMARKS / 4));
        remarks.extend((line.len() > MOST_REMARKS / 4).then_some(b'\n'));
        remarks.drain(..remarks.len().saturating_sub(MOST_REMARKS));
        Ok(())
    };
    let (status, output) = attend(watched, input, stdout, keep).await?;
    let remarks = String::from_utf8_lossy(remarks.make_contiguous());
    let remarks: Vec<&str> = remarks.lines().filter(|line| !crate::program::is_kubectls_own(line)).collect();
    let remarks = remarks.join("\n").trim().to_owned();
    ensure!(status.success(), if remarks.is_empty() { format!("kubectl ended with {status}") } else { remarks });
    Ok(Answer { output, remarks })
}

async fn attend(
    watched: &Program,
    Input(mut pieces): Input,
    stdout: Stdio,
    mut hear: impl FnMut(&[u8]) -> std::io::Result<()>,
) -> Result<(ExitStatus, Vec<u8>)> {
    let mut child = watched.spawn(Stdio::piped(), stdout, Stdio::piped())?;
    let (mut stdin, stderr) = child.stdin.take().zip(child.stderr.take()).context("kubectl has no pipes")?;
    let (has_ended, ended) = oneshot::channel::<()>();
    let send = async move {
        let all = async {
            while let Some(piece) = pieces.recv().await {
                if stdin.write_all(&piece.map_err(BadInput)?).await.is_err() {
                    break;
                }
            }
            anyhow::Ok(())
        };
        tokio::select! {
            result = all => result,
            _ = ended => Ok(()),
        }
    };
    let listen = async move {
        let (mut stderr, mut line, mut has_ended) = (BufReader::new(stderr), Vec::new(), Some(has_ended));
        while stderr.read_until(b'\n', &mut line).await? > 0 {
            let rest = line.strip_suffix(ENDED.as_bytes());
            hear(rest.unwrap_or(&line))?;
            has_ended.take_if(|_| rest.is_some());
            line.clear();
        }
        anyhow::Ok(())
    };
    let mut output = Vec::new();
    let read = async {
        if let Some(stdout) = &mut child.stdout {
            stdout.read_to_end(&mut output).await?;
        }
        anyhow::Ok(())
    };
    tokio::try_join!(send, listen, read)?;
    Ok((child.wait().await?, output))
}

impl Feed {
    pub fn send(&self, piece: Vec<u8>) -> Result<()> {
        self.0.blocking_send(Ok(piece)).map_err(|_| anyhow!("no more input is wanted"))
    }
}

/// On a thread that nothing waits for, since input may never come. Its error ends the exchange.
pub fn produce<T: Send + 'static>(
    work: impl FnOnce(&Feed) -> Result<T> + Send + 'static,
) -> (Input, oneshot::Receiver<T>) {
    let ((sender, pieces), (done, result)) = (mpsc::channel(2), oneshot::channel());
    std::thread::spawn(move || {
        let feed = Feed(sender);
        match work(&feed) {
            Ok(value) => done.send(value).is_ok(),
            Err(error) => feed.0.blocking_send(Err(error)).is_ok(),
        }
    });
    (Input(pieces), result)
}

pub fn read_aside(mut input: impl Read + Send + 'static) -> Input {
    let pass_on = move |feed: &Feed| {
        let mut buffer = vec![0; PIECE];
        loop {
            match input.read(&mut buffer).context("it is damaged or cut short")? {
                0 => return Ok(()),
                size => feed.send(buffer[..size].to_vec())?,
            }
        }
    };
    produce(pass_on).0
}

/// Input that stays open for as long as the first lives.
pub fn silence() -> (Feed, Input) {
    let (sender, pieces) = mpsc::channel(1);
    (Feed(sender), Input(pieces))
}

pub fn given(bytes: impl Into<Vec<u8>>) -> Input {
    read_aside(std::io::Cursor::new(bytes.into()))
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[tokio::test]
    async fn the_status_comes_whether_the_input_ends_flows_for_ever_or_never_comes() {
        let script = |text| watched(Program::new("env", Duration::ZERO)).args(["sh", "-c", text]);
        let counts = script("test $(wc -c) = 300000 && exit 5");
        assert_eq!(feed(&counts, std::io::repeat(b'x').take(300_000)).await.unwrap(), ExitCode::from(5));
        assert_eq!(feed(&script("read line; exit 3"), std::io::repeat(b'\n')).await.unwrap(), ExitCode::from(3));
        let (silent, _open) = std::io::pipe().unwrap();
        assert_eq!(feed(&script("true"), silent).await.unwrap(), ExitCode::SUCCESS);
    }
}
