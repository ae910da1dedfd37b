//! Waits for long work, with a progress bar on a terminal and plain lines elsewhere.

use std::time::Duration;

use anyhow::{Result, bail};
use howdah_crds::text;
use indicatif::{ProgressBar, ProgressStyle};
use serde::Serialize;
use tokio::time::{Instant, sleep};

use crate::kubectl::{Kubectl, period};
use crate::output::{Format, note, printable};

pub const MINUTES: Duration = Duration::from_mins(3);
pub const AN_HOUR: Duration = Duration::from_hours(1);
/// For what takes as long as the data is large.
pub const A_DAY: Duration = Duration::from_hours(24);
/// How long the API server may keep failing.
const OUTAGE: Duration = Duration::from_mins(1);

#[derive(clap::Args)]
pub struct Waiting {
    /// With --wait=false, return as soon as the request is made
    #[arg(long, action = clap::ArgAction::Set, num_args = 0..=1, require_equals = true, value_name = "BOOL")]
    #[arg(default_value_t = true, default_missing_value = "true")]
    pub wait: bool,
    /// Stop waiting after this long, such as 10m. The work goes on
    #[arg(long, value_name = "PERIOD", value_parser = period)]
    timeout: Option<Duration>,
}

/// What one look at the work shows.
#[derive(Debug, PartialEq)]
pub enum Look<T> {
    Done(T),
    /// A percentage in the text moves the bar.
    Underway(String),
    Failed(String),
}

/// What a verb has done, for `--output json`.
#[derive(Serialize)]
pub struct Outcome<'a> {
    pub cluster: &'a str,
    pub instance: Option<&'a str>,
    /// False if the request was only made.
    pub finished: bool,
    pub message: String,
}

impl Outcome<'_> {
    pub fn show(&self, format: Format) -> Result<()> {
        format.show(self, &self.message)
    }
}

impl Waiting {
    /// None with `--wait=false`.
    pub async fn maybe<T>(
        &self,
        kubectl: &Kubectl,
        what: &str,
        patience: Duration,
        look: impl AsyncFn() -> Result<Look<T>>,
    ) -> Result<Option<T>> {
        if self.wait { self.until(kubectl, what, patience, look).await.map(Some) } else { Ok(None) }
    }

    pub async fn until<T>(
        &self,
        kubectl: &Kubectl,
        what: &str,
        patience: Duration,
        look: impl AsyncFn() -> Result<Look<T>>,
    ) -> Result<T> {
        let patience = self.timeout.filter(|timeout| !timeout.is_zero()).unwrap_or(patience);
        let (began, mut meter) = (Instant::now(), Meter::new(what));
        let mut answered = began;
        loop {
            let news = match look().await {
                Ok(Look::Done(result)) => return Ok(result),
                Ok(Look::Failed(why)) => bail!(why),
                Ok(Look::Underway(news)) => {
                    answered = Instant::now();
                    news
                }
                Err(error) if answered.elapsed() > OUTAGE => return Err(error.context(format!("lost sight of {what}"))),
                Err(error) => format!("{error:#}"),
            };
            if began.elapsed() >= patience {
                bail!(
                    "stopped waiting for {what} after {} (--timeout), but it goes on. {news}",
                    text::duration(patience)
                );
            }
            meter.show(kubectl.aim(news));
            sleep((began.elapsed() / 20).clamp(Duration::from_millis(500), Duration::from_secs(3))).await;
        }
    }
}

pub struct Meter {
    bar: ProgressBar,
    said: String,
    lines_apart: Duration,
    last_line: Option<Instant>,
}

impl Meter {
    pub fn new(what: &str) -> Self {
        let bar = ProgressBar::new(100).with_prefix(format!("Waiting for {what}"));
        Self { bar, said: String::new(), lines_apart: Duration::ZERO, last_line: None }
    }

    /// For news that never stops changing, and would flood a log.
    pub fn every(mut self, lines_apart: Duration) -> Self {
        self.lines_apart = lines_apart;
        self
    }

    pub fn show(&mut self, news: String) {
        if news == self.said || self.last_line.is_some_and(|time| time.elapsed() < self.lines_apart) {
            return;
        } else if self.bar.is_hidden() {
            note(format!("{}: {news}", self.bar.prefix()));
            self.last_line = Some(Instant::now());
        } else {
            let percent = percentage(&news);
            let bar = if percent.is_some() { "[{bar:24}] " } else { "" };
            if let Ok(style) =
                ProgressStyle::with_template(&format!("{{spinner}} {{prefix}} {bar}{{elapsed}}\n  {{msg}}"))
            {
                self.bar.set_style(style.progress_chars("=> "));
            }
            self.bar.set_position(percent.unwrap_or(0));
            self.bar.set_message(printable(&news));
            self.bar.enable_steady_tick(Duration::from_millis(120));
        }
        self.said = news;
    }
}

impl Drop for Meter {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}

fn percentage(news: &str) -> Option<u64> {
    news.split_once('%')?.0.rsplit(' ').next()?.parse().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_bar_follows_the_first_percentage() {
        let news = ["40% of shop-2 is read.", "shop-1 is getting the data: replaying WAL: 7%.", "Pending", "a%"];
        assert_eq!(news.map(percentage), [Some(40), Some(7), None, None]);
    }

    #[tokio::test]
    async fn a_wait_outlasts_an_error_and_ends_with_the_last_news() {
        let waiting = Waiting { wait: true, timeout: Some(Duration::from_millis(1)) };
        let (kubectl, looks) = (Kubectl::default(), std::cell::Cell::new(0));
        let flaky = async || if looks.replace(1) == 0 { bail!("refused") } else { Ok(Look::Done(7)) };
        assert_eq!(Waiting { timeout: None, ..waiting }.until(&kubectl, "it", AN_HOUR, flaky).await.unwrap(), 7);
        let stuck =
            waiting.until(&kubectl, "it", AN_HOUR, async || Ok(Look::<()>::Underway("No node fits.".into()))).await;
        assert!(stuck.unwrap_err().to_string().ends_with("but it goes on. No node fits."));
    }
}
