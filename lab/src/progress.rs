//! Shows what the lab is doing, on standard error: spinners on a terminal, plain lines elsewhere.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use indicatif::{MultiProgress, ProgressBar, ProgressDrawTarget, ProgressStyle};

static SPINNERS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);

/// Gives up spinners, which would garble the output of another program on the same terminal.
pub fn use_plain_lines() {
    SPINNERS.set_draw_target(ProgressDrawTarget::hidden());
}

pub fn note(line: &str) {
    SPINNERS.suspend(|| eprintln!("{line}"));
}

/// Does `work` under a title, and says how long it took.
pub async fn step<T>(title: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let started = Instant::now();
    let style = ProgressStyle::with_template("   {spinner} {msg} ({elapsed})")?;
    let spinner = SPINNERS.add(ProgressBar::new_spinner().with_style(style).with_message(title.to_owned()));
    if SPINNERS.is_hidden() {
        note(&format!(" ... {title}"));
    } else {
        spinner.enable_steady_tick(Duration::from_millis(120));
    }
    let result = work.await;
    spinner.finish_and_clear();
    let verdict = if result.is_ok() { "done" } else { "FAIL" };
    note(&format!("{verdict} {title} ({:.1} s)", started.elapsed().as_secs_f64()));
    result.with_context(|| title.to_owned())
}
