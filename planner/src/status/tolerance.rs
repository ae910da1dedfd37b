//! Whether losing any one node or zone would block neither writes nor failover.

use std::collections::BTreeSet;

use howdah_crds::durability::Durability;
use howdah_crds::text::in_words;
use howdah_quorum::Member;

use super::finding::Finding;
use crate::decide::readiness::Readiness;
use crate::model::instance::Instance;
use crate::model::reason::Reason;
use crate::model::view::View;

pub fn fault_tolerant(view: &View, readiness: &Readiness) -> Finding {
    if view.instances.current.len() == 1 {
        return Finding::no(Reason::SingleInstance, "There is no standby to take over.");
    }
    let (Some(record), Some(primary), true) =
        (view.leadership.founded(), view.instances.primary(), readiness.is_ready())
    else {
        return Finding::no(Reason::NotReady, "The cluster is not known to take writes.");
    };
    let up: Vec<&Instance> = view.instances.streaming_voters().chain([primary]).collect();
    let to_commit = if view.settings.durability == Durability::Strict { view.full_copies() } else { 1 };
    let survives = |lost: &[&Instance]| {
        let is_left = |name: &String| up.iter().any(|it| it.name == *name) && lost.iter().all(|it| it.name != *name);
        let can_elect = view.settings.durability == Durability::Async
            || record.voter_set.has_read_quorum(|voter: &Member| is_left(&voter.instance.0));
        up.len() - lost.len() >= to_commit && (can_elect || is_left(&primary.name))
    };
    if !survives(&[primary]) {
        let message = format!("Too few voters are up to do without {}: see the condition Healthy.", primary.name);
        return Finding::no(Reason::TooFewVoters, message);
    }
    let remedy = match &view.snapshot.status.spread_retry_at {
        Some(time) => format!("No free node took a standby, and the next try is at {:.0}.", time.0),
        None if view.snapshot.platform.nodes.is_empty() => "Rebuild a standby while another node is free.".to_owned(),
        None => "A standby moves once another node is free, if spec.placement prefers that.".to_owned(),
    };
    let node = |instance: &Instance| instance.node().map(|node| format!("node {node}"));
    let zone = |instance: &Instance| view.zone_of(instance).map(|zone| format!("zone {zone}"));
    for (reason, place_of) in
        [(Reason::SharedNode, &node as &dyn Fn(&Instance) -> Option<String>), (Reason::SharedZone, &zone)]
    {
        for place in up.iter().filter_map(|instance| place_of(instance)).collect::<BTreeSet<_>>() {
            let lost: Vec<&Instance> =
                up.iter().copied().filter(|instance| place_of(instance).as_ref() == Some(&place)).collect();
            if !survives(&lost) {
                let names = in_words(lost.iter().map(|instance| &instance.name).collect::<BTreeSet<_>>());
                return Finding::no(reason, format!("{names} would be lost together with {place}. {remedy}"));
            }
        }
    }
    Finding::yes(
        Reason::Spread,
        format!("Any one {} can be lost.", if view.spans_zones() { "node or zone" } else { "node" }),
    )
}
