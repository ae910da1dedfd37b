//! A PostgresRestore's spec, checked.

use std::time::Duration;

use howdah_crds::advice::{
    CLUSTER_NAME_ADVICE, DESTINATION_ADVICE, LSN_ADVICE, NO_TARGET_ADVICE, ONE_TARGET_ADVICE, OVERRIDES_ADVICE,
    SAME_NAME_ADVICE,
};
use howdah_crds::instant::parse_instant;
use howdah_crds::names::is_cluster_name;
use howdah_crds::restore::{PostgresRestoreSpec, RestoreTarget};
use howdah_crds::text::given;
use howdah_crds::units::{parse_period, text_of};

use crate::flaws::{Flaws, id};
use crate::repository::{Goal, Target};

pub(crate) const LONGEST_PERIOD: Duration = Duration::from_hours(3650 * 24);
const KEEP_ADVICE: &str = "must be a period from 0s to 3650d, with its unit, such as 30m, 24h, 7d or 1 month";
const DEFAULT_KEEP: Duration = Duration::from_secs(24 * 3600);

/// Where a restore puts the data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Destination {
    Into(String),
    InPlace { incarnation: String, keep: Duration },
}

pub fn check(spec: &PostgresRestoreSpec) -> Result<(Goal, Destination), Flaws> {
    let mut flaws = Flaws::default();
    let incarnation = id(&spec.incarnation, "spec.incarnation", &mut flaws);
    let backup = id(&spec.from_backup, "spec.fromBackup", &mut flaws);
    let goal = Goal {
        incarnation,
        backup,
        ..spec.target.as_ref().map(|target| self::goal(target, "spec.target", &mut flaws)).unwrap_or_default()
    };
    let destination = match (given(&spec.into), &spec.in_place) {
        (Some(name), None) => {
            if !is_cluster_name(name) {
                flaws.add("spec.into", CLUSTER_NAME_ADVICE);
            } else if name == spec.cluster {
                flaws.add("spec.into", SAME_NAME_ADVICE);
            }
            Destination::Into(name.to_owned())
        }
        (None, Some(in_place)) => {
            if !spec.overrides.is_null() {
                flaws.add("spec.overrides", OVERRIDES_ADVICE);
            }
            let keep = match text_of(&in_place.keep_old_volumes).as_deref() {
                None | Some("") => Some(DEFAULT_KEEP),
                Some("0") => Some(Duration::ZERO),
                Some(text) => parse_period(text).filter(|keep| *keep <= LONGEST_PERIOD),
            };
            let keep = flaws.take("spec.inPlace.keepOldVolumes", keep.ok_or(KEEP_ADVICE)).unwrap_or_default();
            Destination::InPlace { incarnation: in_place.incarnation.trim().to_owned(), keep }
        }
        (Some(_), Some(_)) | (None, None) => {
            flaws.add("spec", DESTINATION_ADVICE);
            return Err(flaws);
        }
    };
    flaws.or((goal, destination))
}

/// A blank value is refused: a template that lost its time must not restore the latest commit instead.
pub(crate) fn goal(spec: &RestoreTarget, path: &str, flaws: &mut Flaws) -> Goal {
    let xid = |value| text_of(value).and_then(|text| text.trim().parse().ok()).filter(|xid| *xid >= 3);
    let point = |name: &String| {
        let fits = (1..=63).contains(&name.len()) && !name.contains(char::is_control);
        fits.then(|| Target::RestorePoint(name.clone())).ok_or("must be one line of 1 to 63 bytes")
    };
    let backup = |_| id(&spec.backup, &format!("{path}.backup"), flaws).map(Target::Backup);
    let xid = Some(&spec.xid).filter(|value| !value.is_null()).map(xid);
    let choices = [
        ("time", spec.time.as_ref().map(|text| parse_instant(text).map(Target::Time))),
        ("lsn", spec.lsn.as_ref().map(|text| parse_lsn(text).map(Target::Lsn).ok_or(LSN_ADVICE))),
        ("xid", xid.map(|xid| xid.map(Target::Xid).ok_or("must be a transaction's id, such as 7421"))),
        ("restorePoint", spec.restore_point.as_ref().map(point)),
        ("backup", spec.backup.as_ref().map(backup).map(|backup| backup.ok_or("must be a backup's id or name"))),
    ];
    let mut chosen = choices.into_iter().filter_map(|(field, target)| Some((field, target?)));
    let first = chosen.next();
    if first.is_none() {
        flaws.add(path, NO_TARGET_ADVICE);
    }
    let target = first.and_then(|(field, target)| flaws.take(format!("{path}.{field}"), target));
    if chosen.next().is_some() {
        flaws.add(path, ONE_TARGET_ADVICE);
    }
    Goal { target: target.unwrap_or_default(), inclusive: spec.inclusive, ..Goal::default() }
}

fn parse_lsn(text: &str) -> Option<u64> {
    let (high, low) = text.trim().split_once('/')?;
    let half = |digits| u32::from_str_radix(digits, 16).ok().map(u64::from);
    Some(half(high)? << 32 | half(low)?)
}
