//! The first process of the agent's container. It restarts the agent at once, where the kubelet's backoff would keep a
//! voter away for minutes.
//!
//! It is a program of its own, with no runtime, because a second process of the agent's would cost megabytes.

use std::io;
use std::process::Command;
use std::time::{Duration, Instant};

use nix::sys::signal::{SigSet, Signal};

/// An agent that keeps failing is started no more often than this.
const SPACING: Duration = Duration::from_millis(500);

fn main() -> io::Result<()> {
    let signals = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGINT, Signal::SIGTERM]);
    signals.thread_block()?;
    let program = std::env::current_exe()?.with_file_name("howdah-agent");
    loop {
        let started = Instant::now();
        let mut agent = Command::new(&program).arg("run").spawn()?;
        let status = loop {
            if signals.wait()? != Signal::SIGCHLD {
                // The agent may be killed at any instant, so that is also how it is stopped.
                return agent.kill();
            }
            if let Some(status) = agent.try_wait()? {
                break status;
            }
        };
        if !status.success() {
            println!(r#"{{"level":"WARN","message":"the agent exited, and is started again","status":"{status}"}}"#);
        }
        std::thread::sleep(SPACING.saturating_sub(started.elapsed()));
    }
}
