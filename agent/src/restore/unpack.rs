//! From a chain of backups to a draft that is ready for replay.

use std::path::{Path, PathBuf};

use anyhow::Result;
use howdah_archive::{BackupId, Damage, Line, Plan};

use super::detour::Unsound;
use super::progress::{Stage, percent};
use super::{Site, needed_bytes};
use crate::files;
use crate::postgres::args;
use crate::problem::Lasting;
use crate::runner::client::last_lines;

impl Site {
    /// `inspect` sees each backup of the chain as it was taken.
    pub async fn unpack(&self, line: &Line, plan: &Plan, inspect: impl AsyncFn(&Path) -> Result<()>) -> Result<()> {
        self.check_major("the backup", plan.incarnation.major)?;
        self.check_room(needed_bytes(plan)).await?;
        let backup = &plan.backup().id;
        tracing::info!(incarnation = %plan.incarnation.id, %backup, stop = ?plan.stop, "restoring");
        self.progress.reach(Stage::Fetching(0));

        let scratch = self.new_scratch().await?;
        let total = plan.chain.iter().map(|manifest| manifest.data_bytes).sum();
        let (mut pieces, mut before) = (Vec::new(), 0);
        for manifest in &plan.chain {
            let piece = scratch.join(manifest.id.as_str());
            let report = move |bytes| self.progress.reach(Stage::Fetching(percent(before + bytes, total)));
            line.extract(manifest, &piece, report).await?;
            inspect(&piece).await.map_err(|error| blame(&manifest.id, error))?;
            pieces.push(piece);
            before += manifest.data_bytes;
        }
        let whole = match &pieces[..] {
            [full] => full.clone(),
            chain => self.combine(chain, scratch.join("whole")).await.map_err(|error| blame(backup, error))?,
        };
        let draft = self.draft();
        self.volume.with(move |_| files::rename(&whole, &draft).and_then(|()| files::remove(&scratch))).await
    }

    async fn combine(&self, chain: &[PathBuf], whole: PathBuf) -> Result<PathBuf> {
        self.progress.reach(Stage::Combining);
        let mut options = args!["--output", whole.display(), "--no-sync", "--no-manifest"];
        if self.major >= 18 {
            options.push("--link".to_owned());
        }
        options.extend(chain.iter().map(|piece| piece.display().to_string()));
        let output = self.runner.run("pg_combinebackup", options, "").await?;
        match last_lines(&output.stderr) {
            _ if output.success => Ok(whole),
            reason if reason.contains("error:") => {
                Err(Lasting(format!("the incremental backups do not fit: {reason}. Take a full backup")).into())
            }
            _ => anyhow::bail!("pg_combinebackup was killed"),
        }
    }
}

fn blame(backup: &BackupId, error: anyhow::Error) -> anyhow::Error {
    if error.is::<Lasting>() { error.context(Unsound(Damage::Backup(backup.clone()))) } else { error }
}
