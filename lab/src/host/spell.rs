//! The time for which a fault lasts that a process must keep up.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;

const LONGEST: Duration = Duration::from_secs(600);

pub struct Spell(Instant);

fn marker() -> PathBuf {
    format!("{}/spell", super::RUN).into()
}

impl Spell {
    pub fn begin() -> Result<Self> {
        fs::write(marker(), "")?;
        Ok(Self(Instant::now()))
    }

    pub fn lasts(&self) -> bool {
        marker().exists() && self.0.elapsed() < LONGEST
    }

    pub fn end_all() {
        let _there_may_be_none = fs::remove_file(marker());
    }
}
