//! Decides what the answers of a source's server and of its repository mean together. It does no I/O.

use anyhow::{Result, bail};
use howdah_quorum::{Lsn, Repair};

use crate::clients::remote::Silence;
use crate::problem::is_lasting;

/// What one way to the source has to give.
pub enum Supply {
    /// More is on its way.
    Flowing,
    /// The leader has all of it, which ends here.
    Exhausted(Lsn),
    Lost(Repair),
}

/// None if the spec names no such way, or it was not asked.
pub type Answer = Option<Result<Supply>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aim {
    Follow,
    Promote,
    /// A server that is silent has been waited for long enough.
    PromoteRegardless,
}

#[derive(Debug, PartialEq)]
pub enum Conclusion {
    Flowing,
    CaughtUp,
    /// A promotion may go ahead once replay is here.
    Drained(Lsn),
    Lost(Repair),
    /// A promotion goes ahead with what is here.
    GivenUp,
}

/// A repository may still have the WAL that a server has removed.
pub fn needs_archive(streamed: &Answer) -> bool {
    !matches!(streamed, Some(Ok(Supply::Flowing | Supply::Exhausted(_) | Supply::Lost(Repair::Rewind))))
}

fn is_given_up(aim: Aim, error: &anyhow::Error) -> bool {
    aim == Aim::PromoteRegardless && error.is::<Silence>()
}

/// Whether a promotion is on its way with no word from the source's server.
pub fn promotes_unheard(aim: Aim, streamed: &Answer, archived: &Answer) -> bool {
    let is_unheard = streamed.as_ref().is_none_or(|answer| answer.as_ref().is_err_and(|error| is_given_up(aim, error)));
    aim != Aim::Follow && is_unheard && archived.as_ref().is_none_or(Result::is_ok)
}

pub fn conclude(aim: Aim, streamed: Answer, archived: Answer, replayed: Lsn) -> Result<Conclusion> {
    let all_until = |end| if aim == Aim::Follow { Conclusion::CaughtUp } else { Conclusion::Drained(end) };
    Ok(match (streamed, archived) {
        (_, Some(Ok(Supply::Flowing))) | (Some(Ok(Supply::Flowing)), _) => Conclusion::Flowing,
        (Some(Ok(Supply::Lost(repair))), _) | (None, Some(Ok(Supply::Lost(repair)))) => Conclusion::Lost(repair),
        (Some(Ok(Supply::Exhausted(end))), _) | (None, Some(Ok(Supply::Exhausted(end)))) => all_until(end),
        (None, None) => all_until(replayed),
        // A source that refuses, or is on its way up, has not said its last word.
        (Some(Err(error)), _) if !is_given_up(aim, &error) => return Err(error),
        (_, Some(Err(error))) if aim != Aim::Follow && !is_lasting(&error) => {
            bail!("{error:#}. To promote without what it holds, remove spec.replicaOf.repository")
        }
        (_, Some(Err(error))) => return Err(error),
        (Some(Err(_)), _) => Conclusion::GivenUp,
    })
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::Aim::{Follow, Promote, PromoteRegardless};
    use super::Conclusion::{CaughtUp, Drained, Flowing, GivenUp, Lost};
    use super::*;

    fn answer(word: &str) -> Answer {
        Some(match word {
            "-" => return None,
            "flows" => Ok(Supply::Flowing),
            "ends" => Ok(Supply::Exhausted(Lsn(9))),
            "forked" => Ok(Supply::Lost(Repair::Rewind)),
            "removed" => Ok(Supply::Lost(Repair::Clone)),
            "silent" => Err(Silence(word.to_owned()).into()),
            _ => Err(anyhow!("{word}")),
        })
    }

    #[test]
    fn a_promotion_waits_for_all_that_either_way_could_still_give() {
        for (aim, server, repository, expected) in [
            (Follow, "ends", "-", Some(CaughtUp)),
            (Follow, "silent", "flows", Some(Flowing)),
            (Follow, "removed", "flows", Some(Flowing)),
            (Follow, "removed", "ends", Some(Lost(Repair::Clone))),
            (Follow, "forked", "-", Some(Lost(Repair::Rewind))),
            (Follow, "silent", "ends", None),
            (Promote, "-", "-", Some(Drained(Lsn(5)))),
            (Promote, "-", "ends", Some(Drained(Lsn(9)))),
            (Promote, "ends", "-", Some(Drained(Lsn(9)))),
            (Promote, "silent", "ends", None),
            (PromoteRegardless, "silent", "-", Some(GivenUp)),
            (PromoteRegardless, "silent", "ends", Some(GivenUp)),
            (PromoteRegardless, "silent", "flows", Some(Flowing)),
            (PromoteRegardless, "silent", "down", None),
            (PromoteRegardless, "refuses", "ends", None),
        ] {
            let concluded = conclude(aim, answer(server), answer(repository), Lsn(5));
            assert_eq!(concluded.ok(), expected, "{aim:?} with {server} and {repository}");
        }
    }

    #[test]
    fn the_repository_is_asked_when_the_server_cannot_help() {
        let asks = ["-", "silent", "removed", "flows", "ends", "forked"].map(|server| needs_archive(&answer(server)));
        assert_eq!(asks, [true, true, true, false, false, false]);
    }

    #[test]
    fn only_a_server_that_is_unnamed_or_given_up_goes_unheard() {
        for (aim, server, repository, expected) in [
            (Follow, "-", "ends", false),
            (Promote, "-", "ends", true),
            (Promote, "-", "down", false),
            (Promote, "silent", "-", false),
            (PromoteRegardless, "silent", "-", true),
            (PromoteRegardless, "refuses", "-", false),
        ] {
            assert_eq!(promotes_unheard(aim, &answer(server), &answer(repository)), expected, "{aim:?} with {server}");
        }
    }
}
