//! Results go to the standard output, and all else to the standard error.

use std::fmt::Display;
use std::io::{ErrorKind, Write};

use anyhow::Result;
use jiff::Timestamp;
use serde::Serialize;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Format {
    #[default]
    #[value(alias = "wide")]
    Text,
    Json,
    Yaml,
}

impl Format {
    pub fn render(self, data: &impl Serialize, text: impl Display) -> Result<String> {
        Ok(match self {
            Self::Text => printable(&text.to_string()),
            Self::Json => serde_json::to_string_pretty(data)?,
            // By way of JSON, so that an enum gets no YAML tag.
            Self::Yaml => serde_yaml_ng::to_string(&serde_json::to_value(data)?)?,
        })
    }

    pub fn show(self, data: &impl Serialize, text: impl Display) -> Result<()> {
        print(self.render(data, text)?.trim_end())
    }
}

/// A reader that has seen enough, as `head` has, ends the program.
pub fn print(line: impl Display) -> Result<()> {
    match writeln!(std::io::stdout(), "{line}") {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => std::process::exit(0),
        result => Ok(result?),
    }
}

pub fn note(line: impl Display) {
    let _nowhere_to_say_so = writeln!(std::io::stderr(), "{}", printable(&line.to_string()));
}

/// Names, queries and log lines are other people's text, and must not control the terminal.
pub fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n' && c != '\t', "\u{fffd}")
}

pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let rows: Vec<[String; N]> = [header.map(str::to_owned)].into_iter().chain(rows).collect();
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0);
    let widths: [usize; N] = std::array::from_fn(width);
    let line = |row: &[String; N]| {
        let cells = row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}   "));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}

pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map_or_else(|| "-".to_owned(), |value| value.to_string())
}

/// In a form that `restore --to` reads.
pub fn instant(time: Timestamp) -> String {
    time.strftime("%Y-%m-%d %H:%M:%S UTC").to_string()
}

pub fn bytes(count: u64) -> String {
    howdah_crds::text::size(count) + if count < 1024 { "B" } else { "" }
}

pub fn listed(items: impl IntoIterator<Item = impl Display>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(", ")
}
