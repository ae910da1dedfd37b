//! What the instances of a cluster share: what agents are told, the record, and the disruption budget.

use std::collections::BTreeSet;

use howdah_contract::config::Tuning;
use howdah_crds::durability::Durability;

use super::annotations::{self, VoidRequest};
use super::change::needs::Need;
use super::change::next::Next;
use super::change::tuning;
use super::final_flush;
use super::membership::moves;
use super::record::{self, RecordAction};
use crate::model::index::Index;
use crate::model::instance::Instance;
use crate::model::view::View;

pub struct Shared<'v> {
    pub hibernates: bool,
    pub peers: Vec<&'v Instance<'v>>,
    /// The voters that the primary is to do without.
    pub leaving: Vec<&'v Instance<'v>>,
    pub quorum_size: usize,
    pub tuning: Tuning,
    pub fallbacks: Vec<Tuning>,
    /// The one that may restart PostgreSQL now.
    pub restart: Option<&'v Instance<'v>>,
    /// The id of the one that is asked for.
    pub final_flush: Option<&'v str>,
    pub record: RecordAction,
    pub void_request: Option<VoidRequest>,
    /// For the disruption budget. One instance has none.
    pub min_available: Option<usize>,
}

pub fn decide<'v>(view: &'v View, next: &Next<'v>) -> Shared<'v> {
    let leaving: Vec<_> =
        view.instances.extra.iter().filter(|extra| extra.is_listed && moves::may_leave(view, extra)).collect();
    let stays = |instance: &Instance| leaving.iter().all(|leaving| leaving.name != instance.name);
    let restart = match next {
        Next::Renew(all) => all.iter().find(|(_, need)| *need == Need::Restart).map(|(instance, _)| *instance),
        _ => None,
    };
    Shared {
        hibernates: final_flush::hibernates(view),
        peers: peers(view).collect(),
        quorum_size: quorum_size(view, stays),
        tuning: tuning::wanted(view),
        fallbacks: tuning::fallbacks(view),
        restart,
        final_flush: final_flush::asked(view),
        record: record::decide(view),
        void_request: annotations::void_request(view),
        min_available: (view.settings.instances > 1).then(|| min_available(view, stays)),
        leaving,
    }
}

/// The instances that agents are told of. They heed no other, so no other can clone or become a voter. Without a
/// record, any extra instance may be a voter.
pub fn peers<'v>(view: &'v View) -> impl Iterator<Item = &'v Instance<'v>> {
    let may_vote =
        |extra: &&Instance| view.leadership.founded().is_none() || extra.is_listed || moves::is_successor(view, extra);
    view.instances.current.iter().chain(view.instances.extra.iter().filter(may_vote))
}

/// The size that a commit's number of copies follows from. An instance counts once it has voted, so that scaling up
/// does not make commits wait for more of the instances that are there already.
fn quorum_size(view: &View, stays: impl Fn(&Instance) -> bool) -> usize {
    let before = if view.snapshot.status.established {
        view.snapshot.config().and_then(|config| config.quorum_size)
    } else {
        None
    };
    let voters = view.instances.all().filter(|instance| instance.is_listed && stays(instance));
    let indexes: BTreeSet<Index> = voters.map(|voter| Index::of(voter.ordinal)).collect();
    before.unwrap_or(usize::MAX).min(view.settings.instances).max(indexes.len())
}

/// One voter may be evicted at a time, if the rest can commit. Kubernetes counts ready pods, whether they vote or not.
fn min_available(view: &View, stays: impl Fn(&Instance) -> bool) -> usize {
    let is_strict = view.settings.durability == Durability::Strict;
    let to_commit = if is_strict { view.full_copies().max(view.leadership.copies()) } else { 1 };
    let is_idle = |instance: &&Instance| {
        instance.role.is_some() && instance.pod_is_ready() && !(instance.is_voter && stays(instance))
    };
    to_commit.max(view.settings.instances - 1) + view.instances.all().filter(is_idle).count()
}
