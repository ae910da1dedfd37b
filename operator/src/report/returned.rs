//! Why there is no primary yet, when volumes have come back under new claims.

use howdah_crds::status::Phase;
use howdah_crds::text::in_words;
use howdah_quorum::{Holder, Instance as Name, Record};

use super::{Finding, instance, sentences};
use crate::snapshot::Instance;
use crate::view::View;

/// The reason of `Ready` while the agents can sort it out by themselves.
pub(super) const RETURNED: &str = "VolumesReturned";

/// Its data can take part in an election.
pub(super) fn is_whole(instance: &Instance) -> bool {
    instance.has_data() && instance.phase() != Phase::Cloning
}

/// What has happened, if any volume has come back.
pub(super) fn news(view: &View) -> Option<String> {
    let back = view.peers().filter(|it| is_whole(it) && it.answer.is_some_and(|answer| answer.returned.is_some()));
    let names = Some(in_words(back.map(|it| &it.name))).filter(|names| !names.is_empty())?;
    Some(format!("The data on {names} has come back under a new claim, and may be a snapshot that lacks commits."))
}

/// For a cluster with no read quorum. None if only a person can get it a primary.
pub(super) fn finding(view: &View, record: &Record) -> Option<Finding> {
    let news = news(view)?;
    let is_away = |it: &Instance| it.is_fenced || it.lost_since.is_some();
    let is_awaited =
        |it: &&Instance| !is_away(it) && (it.answer.is_none() || it.has_data() && it.phase() == Phase::Waiting);
    let awaited: Vec<&Instance> = view.peers().filter(is_awaited).collect();
    if let Some(first) = awaited.first() {
        let names = in_words(awaited.iter().map(|it| &it.name));
        let why = format!("No primary is elected yet, because there may be later commits on {names}.");
        let troubles: Vec<String> = awaited.iter().filter_map(|it| instance::trouble(view, it)).collect();
        let way_out = format!("If it cannot start, `kubectl howdah fence {}` sets its volume aside.", first.name);
        return Some(Finding::no(RETURNED, sentences([&news, &why].into_iter().chain(&troubles).chain([&way_out]))));
    }
    let whole: Vec<(Name, &Instance)> =
        view.peers().filter(|it| is_whole(it)).map(|it| (it.name.as_str().into(), it)).collect();
    let holders = whole.iter().filter_map(|(instance, it)| {
        it.answer.and_then(|answer| Some(Holder { instance, id: answer.member?, returned: answer.returned }))
    });
    let is_covered = !view.peers().any(is_away) && record.is_covered_by(&holders.collect::<Vec<_>>());
    is_covered.then(|| Finding::no(RETURNED, format!("{news} The instance with the most WAL is about to be elected.")))
}
