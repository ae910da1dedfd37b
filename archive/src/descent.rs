//! Which incarnations follow one another, and which went on side by side.

use jiff::Timestamp;

use crate::{Catalog, Error, Incarnation, IncarnationId, Repository, Result};

#[derive(Clone, Debug)]
pub(crate) struct Life {
    pub incarnation: Incarnation,
    /// The last time that it is known to have archived a commit, begun a backup, or said that it runs.
    pub written: Option<Timestamp>,
}

impl Life {
    fn outlived_birth_of(&self, other: &Life) -> bool {
        self.written.is_some_and(|written| written > other.incarnation.created)
    }
}

/// Incarnations of which each had stopped writing when the next began, newest first.
pub(crate) struct Descent {
    pub lives: Vec<Life>,
    /// The one before them, if it went on writing.
    pub fork: Option<Incarnation>,
}

impl Repository {
    async fn life(&self, incarnation: Incarnation) -> Result<Life> {
        let line = self.line(&incarnation.id);
        let marks = line.progress().await?.into_iter().filter_map(|progress| progress.time);
        let marks = marks.chain(line.writer().await?.map(|writer| writer.at));
        let written = marks.chain(line.backup_ids().await?.committed.iter().map(|id| id.begun())).max();
        Ok(Life { incarnation, written })
    }

    pub(crate) async fn lives(&self) -> Result<Vec<Life>> {
        let mut lives = Vec::new();
        for incarnation in self.incarnations().await? {
            lives.push(self.life(incarnation).await?);
        }
        Ok(lives)
    }

    /// `head`, and the incarnations whose place it took. It ends before one that is gone or damaged.
    pub(crate) async fn descent(&self, head: &IncarnationId) -> Result<Descent> {
        let mut lives = vec![Life { incarnation: self.line(head).incarnation().await?, written: None }];
        while let Some(successor) = lives.last()
            && let Some(id) = &successor.incarnation.origin.succeeds
            && lives.iter().all(|life| life.incarnation.id != *id)
        {
            let read = async { self.life(self.line(id).incarnation().await?).await };
            match read.await {
                Ok(life) if life.outlived_birth_of(successor) => {
                    return Ok(Descent { lives, fork: Some(life.incarnation) });
                }
                Ok(life) => lives.push(life),
                Err(Error::Missing { .. } | Error::Damaged { .. }) => break,
                Err(error) => return Err(error),
            }
        }
        Ok(Descent { lives, fork: None })
    }

    /// The part of the descent that is `head`'s alone to delete from.
    pub(crate) async fn owned_incarnations(&self, head: &IncarnationId) -> Result<Vec<Life>> {
        let mut lives = self.descent(head).await?.lives;
        lives.truncate(self.owned(&lives).await?);
        Ok(lives)
    }

    /// How many of a descent's lives are its head's alone.
    pub(crate) async fn owned(&self, lives: &[Life]) -> Result<usize> {
        if lives.len() <= 1 {
            return Ok(lives.len());
        }
        match self.lives().await {
            Ok(all) => Ok(unshared(lives, &all)),
            Err(Error::Missing { .. } | Error::Damaged { .. } | Error::NewerFormat { .. }) => Ok(1),
            Err(error) => Err(error),
        }
    }

    /// It ends before an ancestor that cannot be read, which must not hold up its successor.
    pub(crate) async fn catalogs(&self, lives: Vec<Life>) -> Result<Vec<Catalog>> {
        let mut catalogs = Vec::new();
        for life in lives {
            match self.line(&life.incarnation.id).catalog().await {
                Ok(catalog) => catalogs.push(catalog),
                Err(error @ (Error::Missing { .. } | Error::Damaged { .. })) if !catalogs.is_empty() => {
                    tracing::warn!(%error, "passing over an earlier incarnation");
                    break;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(catalogs)
    }
}

/// How many of a descent come before the first that also has a living successor outside it.
fn unshared(descent: &[Life], all: &[Life]) -> usize {
    let parent_of = |id: &IncarnationId| {
        all.iter().find(|life| life.incarnation.id == *id).and_then(|life| life.incarnation.origin.succeeds.as_ref())
    };
    let outsiders = || all.iter().filter(|life| descent.iter().all(|ours| ours.incarnation.id != life.incarnation.id));
    let shared = |successor: &Life, ancestor: &Life| {
        outsiders().filter(|rival| rival.outlived_birth_of(successor)).any(|rival| {
            let ancestry = std::iter::successors(parent_of(&rival.incarnation.id), |id| parent_of(id));
            ancestry.take(all.len()).any(|id| *id == ancestor.incarnation.id)
        })
    };
    1 + descent.windows(2).take_while(|pair| !shared(&pair[0], &pair[1])).count()
}

/// What a restore may choose from when nobody says which incarnation is current. `all` is oldest first.
///
/// Those of `cluster` are preferred. Only one that bears the same name, or was restored from it, follows another.
pub(crate) fn presumed(mut all: Vec<Life>, cluster: Option<&str>) -> Result<Descent> {
    let is_own = |life: &Life| Some(life.incarnation.cluster.as_str()) == cluster;
    if let Some(newest_own) = all.iter().rposition(is_own) {
        all.truncate(newest_own + 1);
    }
    let Some(head) = all.pop() else { return Err(Error::Empty) };
    let (settled, mut lives) = (is_own(&head), vec![head]);
    while let Some(earlier) = all.pop() {
        let related = lives.iter().any(|Life { incarnation: later, .. }| {
            let source = later.origin.restored_from.as_ref().map(|from| &from.incarnation);
            later.cluster == earlier.incarnation.cluster || source == Some(&earlier.incarnation.id)
        });
        if earlier.written.is_none() || (settled && !related) {
            continue;
        }
        let overlaps = |later: &Life| earlier.outlived_birth_of(later);
        let renamed = earlier.incarnation.cluster != lives[0].incarnation.cluster;
        if !related || (overlaps(&lives[0]) && !(settled && renamed)) {
            return Err(ambiguous(&lives[0].incarnation, &earlier.incarnation));
        }
        if lives.last().is_some_and(overlaps) {
            return Ok(Descent { lives, fork: Some(earlier.incarnation) });
        }
        lives.push(earlier);
    }
    Ok(Descent { lives, fork: None })
}

fn ambiguous(one: &Incarnation, other: &Incarnation) -> Error {
    let name = |incarnation: &Incarnation| {
        format!("{} (of {}, since {:.0})", incarnation.id, incarnation.cluster, incarnation.created)
    };
    Error::Impossible(format!(
        "the repository holds incarnations {} and {}, and neither took the other's place. Set incarnation to the one \
         to restore",
        name(one),
        name(other)
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Lsn, Origin, RestoredFrom};

    /// `parent` is what it was restored from and succeeds.
    fn life(id: &str, cluster: &str, lived: (i64, i64), parent: Option<&str>) -> Life {
        let at = |second| Timestamp::from_second(second).unwrap();
        let succeeds: Option<IncarnationId> = parent.map(|id| id.parse().unwrap());
        let restored_from = succeeds.clone().map(|incarnation| RestoredFrom { incarnation, lsn: Lsn(0) });
        let (id, cluster, origin) =
            (id.parse().unwrap(), cluster.into(), Origin { restored_from, succeeds, presumed: false });
        let incarnation = Incarnation { id, cluster, system_id: 1, major: 18, created: at(lived.0), origin };
        Life { incarnation, written: Some(at(lived.1)) }
    }

    #[test]
    fn the_head_is_presumed_only_where_there_is_no_doubt() {
        let a = || life("a", "x", (0, 10), None);
        for (all, asker, expected) in [
            (vec![a(), life("b", "x", (11, 20), Some("a"))], None, Some("ba")),
            (vec![a(), life("b", "x", (11, 20), None)], None, Some("ba")),
            (vec![a(), life("b", "y", (11, 20), Some("a"))], None, Some("ba")),
            (vec![a(), life("b", "x", (9, 20), Some("a"))], Some("x"), None),
            (vec![a(), life("b", "y", (11, 20), None)], None, None),
            (vec![a(), life("b", "y", (5, 20), None)], Some("x"), Some("a")),
            (vec![a(), life("b", "y", (5, 20), None)], Some("y"), Some("b")),
            (vec![a(), life("b", "y", (5, 20), Some("a"))], Some("y"), Some("b")),
            (vec![a(), life("b", "y", (5, 20), Some("a"))], Some("z"), None),
            (vec![a(), life("b", "x", (5, 20), Some("a")), life("c", "x", (21, 30), Some("b"))], None, Some("cb")),
        ] {
            let chosen = presumed(all.clone(), asker).ok();
            let ids = chosen.map(|descent| descent.lives.iter().map(|l| l.incarnation.id.as_str()).collect::<String>());
            assert_eq!(ids.as_deref(), expected, "{all:?} for {asker:?}");
        }
    }

    #[test]
    fn an_ancestor_with_another_living_successor_is_not_ours_to_delete() {
        let descent = [life("c", "x", (30, 40), Some("a")), life("a", "x", (0, 10), None)];
        let with = |others: &[Life]| unshared(&descent, &[&descent[..], others].concat());
        let dead = life("b", "x", (11, 20), Some("a"));
        assert_eq!(with(&[dead.clone(), life("z", "y", (0, 50), None)]), 2);
        assert_eq!(with(&[life("b", "x", (11, 35), Some("a"))]), 1);
        assert_eq!(with(&[dead, life("d", "x", (21, 35), Some("b"))]), 1);
    }
}
