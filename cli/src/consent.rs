//! Asks before anything that loses data or interrupts clients.

use std::io::{IsTerminal, Write};

use anyhow::{Result, ensure};

use crate::output::note;
use crate::snapshot::Snapshot;

#[derive(clap::Args)]
pub struct Consent {
    /// Go ahead without asking
    #[arg(short, long)]
    pub yes: bool,
}

impl Consent {
    pub fn ask(&self, snapshot: &Snapshot, consequence: &str) -> Result<()> {
        note(consequence);
        if self.yes {
            return Ok(());
        }
        let stdin = std::io::stdin();
        ensure!(stdin.is_terminal(), "there is no terminal to confirm on. Nothing was changed. Add --yes to go ahead.");
        write!(std::io::stderr(), "Go ahead with {} in the namespace {}? [y/N] ", snapshot.name, snapshot.namespace)?;
        let mut answer = String::new();
        stdin.read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), "not confirmed. Nothing was changed.");
        Ok(())
    }
}
