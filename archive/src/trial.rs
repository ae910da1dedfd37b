//! Tries a store for everything that archiving, backups, restores and retention rely on.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use jiff::SignedDuration;

use crate::envelope::sha256;
use crate::layout::CHECKS;
use crate::store::{Entry, Names, Store};
use crate::{Error, Repository, Result, SEGMENT_BYTES};

/// More than a page of any store's listing, but for Azure's.
const MANY: usize = 1010;
const SMALL_AT_ONCE: usize = 16;
const LARGE: usize = 3;
const PIECES: usize = 10;
/// What the shortest `archiveDelay` leaves for an upload.
const PIECE_TIME: Duration = Duration::from_secs(1);
/// Of one request to a store that limits their rate.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Outcome {
    Passed(String),
    /// Howdah works with it, and this is what that costs.
    Limited(String),
    Failed(String),
}

struct Trial<'a> {
    store: &'a Store,
    folder: String,
}

fn wrong<T>(what: &str) -> Result<T> {
    Err(Error::Refused(format!("{what}. Check the store's version, and that no cache or proxy stands before it")))
}

fn outcome(result: Result<Outcome>) -> Outcome {
    result.unwrap_or_else(|error| Outcome::Failed(error.to_string()))
}

impl Repository {
    /// Each check by its name. It touches only a new folder of its own, and stops if the store cannot be used at all.
    pub async fn try_out(&self) -> Vec<(&'static str, Outcome)> {
        let conditional_puts = match self.check().await {
            Ok(checked) => checked.conditional_puts,
            Err(error) => return vec![("Access", Outcome::Failed(error.to_string()))],
        };
        let trial = Trial { store: &self.shared.store, folder: format!("{CHECKS}/trial-{:016x}", crate::id::random()) };
        vec![
            ("Access", Outcome::Passed("it lists, reads and writes".to_owned())),
            ("Conflicts", outcome(trial.conflicts(conditional_puts).await)),
            ("Overwriting", outcome(trial.overwriting().await)),
            ("Small objects", outcome(trial.small_objects().await)),
            ("Large objects", outcome(trial.large_objects().await)),
            ("Listing", outcome(trial.listing().await)),
            ("Deleting", outcome(trial.deleting().await)),
        ]
    }
}

impl Trial<'_> {
    fn object(&self, name: impl std::fmt::Display) -> String {
        format!("{}/{name}", self.folder)
    }

    async fn read(&self, object: &str) -> Result<Option<Vec<u8>>> {
        let mut bytes = Vec::new();
        Ok(self.store.get(object, &mut bytes, SEGMENT_BYTES, PATIENCE).await?.then_some(bytes))
    }

    async fn conflicts(&self, conditional_puts: bool) -> Result<Outcome> {
        let object = self.object("contested");
        if self.store.exists(&object).await? || self.read(&object).await?.is_some() {
            return wrong("it gives an object that was never written");
        }
        // An answer that is lost makes the first look like a second, so only the contents count.
        self.store.create(&object, "first".into()).await?;
        if self.store.create(&object, "second".into()).await? || self.read(&object).await?.as_deref() != Some(b"first")
        {
            return wrong("it let an object be replaced that was to stay");
        }
        Ok(match conditional_puts {
            true => Outcome::Passed("it refuses to replace WAL".to_owned()),
            false => {
                Outcome::Limited("it has no conditional writes, so each segment takes one more request".to_owned())
            }
        })
    }

    async fn overwriting(&self) -> Result<Outcome> {
        let object = self.object("changing");
        self.store.put(&object, "old".into(), PATIENCE).await?;
        let note = |written: &mut Option<_>, entry: Entry| {
            *written = written.or((entry.name == "changing").then_some(entry.modified))
        };
        let Some(written) = self.store.fold(&self.folder, note).await? else {
            return wrong("it does not list a new object");
        };
        // This waits for a second, so the two differ in the store's own clock.
        match self.store.put(&object, "new".into(), PATIENCE).await {
            Err(Error::Refused(_) | Error::Locked(_)) => {
                return Ok(Outcome::Limited(
                    "it is write-once, so progress and heartbeats pile up until they expire".to_owned(),
                ));
            }
            stored => stored?,
        }
        if self.read(&object).await?.as_deref() != Some(b"new") {
            return wrong("it gives an object's old contents");
        }
        Ok(match self.store.get_small_as_of(&object, written + SignedDuration::from_millis(999)).await {
            Ok(Some(bytes)) if bytes == b"old" => {
                Outcome::Passed("it keeps versions, and can be read as it was".to_owned())
            }
            Err(error) if error.is_transient() => return Err(error),
            Err(error) if self.store.is_versioned() => {
                Outcome::Limited(format!("asOf cannot read its versions: {error}"))
            }
            _ if self.store.is_versioned() => return wrong("it names versions, and does not give an earlier one"),
            _ => Outcome::Passed(
                "new contents show at once. With no S3 versions, asOf cannot undo a deletion".to_owned(),
            ),
        })
    }

    async fn small_objects(&self) -> Result<Outcome> {
        let mut slowest = Duration::ZERO;
        for number in 0..PIECES {
            let began = Instant::now();
            self.store.put(&self.object(format!("small-{number}")), noise(64 << 10), PATIENCE).await?;
            slowest = slowest.max(began.elapsed());
        }
        let took = format!("the slowest of {PIECES} writes took {} ms", slowest.as_millis());
        Ok(match slowest < PIECE_TIME {
            true => Outcome::Passed(took),
            false => Outcome::Limited(format!("{took}, so commits may reach it later than archiveDelay says")),
        })
    }

    async fn large_objects(&self) -> Result<Outcome> {
        let (bytes, objects) =
            (noise(SEGMENT_BYTES as usize), Vec::from_iter((0..LARGE).map(|n| self.object(format!("large-{n}")))));
        let pace = |began: Instant| (LARGE as u64 * (SEGMENT_BYTES >> 20)) as f64 / began.elapsed().as_secs_f64();
        let began = Instant::now();
        futures::future::try_join_all(objects.iter().map(|object| self.store.put(object, bytes.clone(), PATIENCE)))
            .await?;
        let (written, began) = (pace(began), Instant::now());
        for object in &objects {
            if self.read(object).await?.is_none_or(|read| read != bytes) {
                return wrong("it does not give a large object back as it was written");
            }
        }
        Ok(Outcome::Passed(format!(
            "{written:.0} MiB/s written, {LARGE} at once, and {:.0} MiB/s read, one by one",
            pace(began)
        )))
    }

    async fn listing(&self) -> Result<Outcome> {
        let (folder, names) =
            (self.object("many"), BTreeSet::from_iter((0..MANY).map(|number| format!("{number:04}"))));
        let put = |name: String| {
            let object = format!("{folder}/{name}");
            async move { self.store.put(&object, name.into(), PATIENCE).await }
        };
        stream::iter(names.clone()).map(put).buffer_unordered(SMALL_AT_ONCE).try_collect::<()>().await?;
        let note =
            |listed: &mut BTreeSet<String>, entry: Entry| listed.extend((entry.bytes == 4).then_some(entry.name));
        if self.store.fold(&folder, note).await? != names {
            return wrong("a long listing does not have each object with its size");
        }
        let later = Names { stem: "099", after: Some("0994") };
        let later = self.store.select(&folder, later, MANY, |name| name.parse::<u16>().ok()).await?;
        if !(995..1000).all(|number| later.contains(&number)) || later.len() > 10 {
            return wrong("a listing by the start of a name has other objects");
        } else if self.store.children(&self.folder).await?.folders != ["many"] {
            return wrong("a listing does not show a folder");
        }
        Ok(Outcome::Passed(format!("all of {MANY} new objects show")))
    }

    async fn deleting(&self) -> Result<Outcome> {
        for folder in [self.object("many"), self.folder.clone()] {
            match self.store.clear(&folder).await {
                Err(error @ (Error::Refused(_) | Error::Locked(_))) => return Ok(self.leaves(&error.to_string())),
                cleared => cleared?,
            }
            if self.store.first(&folder).await?.is_some() {
                return wrong("it still lists what was deleted");
            }
        }
        // The marker of a key that the end of a page has cut goes the second time.
        self.store.remove_versions(&self.folder, &|_, _| true).await?;
        let left = self.store.remove_versions(&self.folder, &|_, _| true).await?;
        Ok(match left.hindrance {
            Some(hindrance) => self.leaves(&hindrance),
            None if left.locked => self.leaves("what is deleted takes up space until its lock ends"),
            None => Outcome::Passed("retention can free space".to_owned()),
        })
    }

    fn leaves(&self, why: &str) -> Outcome {
        Outcome::Limited(format!("{why}. The 50 MiB under {} are safe to delete", self.folder))
    }
}

/// No store can compress it.
fn noise(length: usize) -> Bytes {
    let block = (0_u32..2048).flat_map(|number| sha256(&number.to_le_bytes())).collect::<Vec<u8>>();
    let mut bytes = Vec::with_capacity(length);
    for key in (0..=u8::MAX).cycle().take(length / block.len()) {
        bytes.extend(block.iter().map(|byte| byte ^ key));
    }
    bytes.into()
}
