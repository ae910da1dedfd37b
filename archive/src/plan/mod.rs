//! Finds out, before anything is touched, whether and how a restore can reach its goal.

mod within;

use jiff::Timestamp;

use self::within::Miss;
use crate::descent::{self, Descent, Life};
use crate::{
    BackupId, Damage, Error, Incarnation, IncarnationId, Lineage, Lsn, Manifest, Repository, Result, Segment, Tail,
};

/// What a restore is to reach.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Goal {
    /// Unset, it is the one that was live at a time, the one that holds another target, or the head.
    pub incarnation: Option<IncarnationId>,
    /// The backup to start from, unless it is broken. Unset, it is the newest usable one that ends before the target.
    pub backup: Option<BackupId>,
    pub target: Target,
    /// Stop just after the target, not just before it.
    pub inclusive: bool,
    /// `NAMESPACE/NAME` of the cluster that asks. Its incarnations are preferred where no head is given.
    pub cluster: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum Target {
    #[default]
    Latest,
    Time(Timestamp),
    Lsn(Lsn),
    /// The commit or abort of a transaction, or of the one that this is a subtransaction of. Of 32 bits or 64.
    Xid(u64),
    /// The newest of this name.
    RestorePoint(String),
    /// The end of the backup that has this id, or the newest that was made for a PostgresBackup of this name.
    Backup(String),
}

/// Where replay stops.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stop {
    /// At the end of [`Plan::last_segment`]. If that is the tail, its last whole record starts here.
    End(Option<Lsn>),
    /// As soon as the data is consistent.
    Consistent,
    Time {
        at: Timestamp,
        inclusive: bool,
    },
    /// At the first record that starts here or later.
    Lsn {
        at: Lsn,
        inclusive: bool,
    },
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plan {
    pub incarnation: Incarnation,
    /// The full backup first. It is never empty.
    pub chain: Vec<Manifest>,
    pub lineage: Lineage,
    /// Every segment from the first to this one is stored, and the stop lies within them.
    pub last_segment: Segment,
    /// What there is of the last, unless it is whole. It is read now, since its pieces do not stay.
    pub tail: Option<Tail>,
    pub stop: Stop,
    /// The most room that unpacking and combining the chain takes at once. WAL is not counted.
    pub needed_bytes: u64,
    /// The way to the same data from the chain's full backup alone. It replays more WAL, and needs half the room.
    pub uncombined: Option<Box<Plan>>,
}

impl Plan {
    /// The backup that replay starts from.
    pub fn backup(&self) -> &Manifest {
        &self.chain[self.chain.len() - 1]
    }

    pub fn first_segment(&self) -> Segment {
        self.backup().start.lsn.segment()
    }
}

impl Repository {
    /// `head` is the current incarnation of the cluster whose backups are meant, if that cluster still exists.
    ///
    /// It fails with [`Error::Empty`] if and only if the repository was listed and holds no backup at all.
    pub async fn plan(&self, goal: &Goal, head: Option<&IncarnationId>) -> Result<Plan> {
        if !self.holds_backups().await? {
            return Err(Error::Empty);
        }
        let Descent { mut lives, fork } = self.candidates(goal, head).await?;
        match goal.target {
            Target::Latest => lives.truncate(1),
            Target::Time(at) => {
                // Before the oldest began, that one says how early a target can be.
                let unborn = lives.iter().take_while(|life| life.incarnation.created > at).count();
                lives.drain(..unborn.min(lives.len().saturating_sub(1)));
                lives.truncate(1);
            }
            Target::Lsn(_) | Target::Xid(_) | Target::RestorePoint(_) | Target::Backup(_) => {}
        }
        if let Some(backup) = &goal.backup
            && let Some(holder) = self.holder_of(backup).await?
        {
            // It says where to start, and must not choose another history unasked.
            lives.retain(|life| life.incarnation.id == holder);
            if lives.is_empty() {
                return Err(Error::Impossible(format!(
                    "fromBackup {backup} is of the incarnation {holder}, and the target is in another, as after a restore \
                     or an upgrade. Name a backup of that one, or set incarnation to {holder} to get its own history"
                )));
            }
        }
        // A restored cluster uses these numbers over again.
        let recurs = matches!(goal.target, Target::Lsn(_) | Target::Xid(_));
        let (mut found, mut misses) = (None::<Plan>, Vec::new());
        for life in lives {
            match (within::plan(self.line(&life.incarnation.id), goal, &[]).await?, &found) {
                (Ok(plan), _) if !recurs => return Ok(plan),
                (Ok(plan), None) => found = Some(plan),
                (Ok(older), Some(newer)) => {
                    return Err(Error::Impossible(format!(
                        "both incarnation {} and, from before a restore, {} have that target, and with different \
                         data. Set incarnation to the one that you mean",
                        newer.incarnation.id, older.incarnation.id
                    )));
                }
                (Err(miss), _) => misses.push(miss),
            }
        }
        if let Some(plan) = found {
            return Ok(plan);
        }
        // That a young incarnation has no backup says less than why an older one misses the target.
        misses.sort_by_key(|miss| matches!(miss, Miss::NoBackup { .. }));
        let mut text = misses.first().map(Miss::to_string).unwrap_or_default();
        if let Some(Incarnation { id, .. }) = fork {
            text +=
                &format!(". Incarnation {id} went on beside its successor, and is used only if incarnation names it");
        }
        Err(Error::Impossible(text))
    }

    /// Another way to the goal of a plan, which has met with this damage.
    pub async fn plan_round(&self, plan: &Plan, goal: &Goal, found: &[Damage]) -> Result<Plan> {
        let planned = within::plan(self.line(&plan.incarnation.id), goal, found).await?;
        planned.map_err(|miss| Error::Impossible(miss.to_string()))
    }

    async fn candidates(&self, goal: &Goal, head: Option<&IncarnationId>) -> Result<Descent> {
        let by_id = match &goal.target {
            Target::Backup(name) => name.trim().parse().ok(),
            _ => None,
        };
        let mut named = goal.incarnation.clone();
        if let Some(backup) = by_id.as_ref()
            && named.is_none()
        {
            named = self.holder_of(backup).await?;
        }
        let Some(id) = named.as_ref().or(head) else {
            return descent::presumed(self.lives().await?, goal.cluster.as_deref());
        };
        match self.line(id).description().await? {
            Some(_) if named.is_none() => self.descent(id).await,
            Some(incarnation) => Ok(Descent { lives: vec![Life { incarnation, written: None }], fork: None }),
            None => {
                let known = self.incarnations().await?;
                let known: Vec<_> = known
                    .iter()
                    .rev()
                    .take(10)
                    .map(|incarnation| format!("{} ({})", incarnation.id, incarnation.cluster))
                    .collect();
                Err(Error::Impossible(format!(
                    "the repository has no incarnation {id}. Check its url, or set incarnation to one of {}",
                    known.join(", ")
                )))
            }
        }
    }
}
