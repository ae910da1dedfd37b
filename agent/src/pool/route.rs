//! Where a pooler sends its clients, given what the agents say.

use std::net::IpAddr;

use super::links::Words;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Route {
    /// The primary, and its epoch.
    To(IpAddr, u64),
    /// Clients wait.
    Hold,
}

impl Route {
    /// Silence alone changes nothing, since an agent may restart while its postgres serves.
    pub fn next(self, words: &Words) -> Self {
        let newest = words.values().map(|word| word.epoch).max().unwrap_or(0);
        let open = words.iter().find(|(_, word)| word.open && word.epoch == newest);
        match (open, self) {
            (Some((address, word)), _) => Self::To(*address, word.epoch),
            (None, Self::To(address, epoch)) if newest <= epoch && !words.contains_key(&address) => self,
            (None, _) => Self::Hold,
        }
    }
}

#[cfg(test)]
mod tests {
    use howdah_proto::SteerResponse;

    use super::*;

    #[test]
    fn clients_follow_the_newest_open_primary_and_wait_while_it_changes() {
        let to = |n: u8, epoch| Route::To([10, 0, 0, n].into(), epoch);
        let cases = [
            (Route::Hold, vec![(1, true, 4), (2, false, 4)], to(1, 4)),
            (to(1, 4), vec![], to(1, 4)),
            (to(1, 4), vec![(2, false, 4)], to(1, 4)),
            (to(1, 4), vec![(1, false, 4)], Route::Hold),
            (to(1, 4), vec![(2, false, 5)], Route::Hold),
            (to(1, 4), vec![(1, true, 4), (2, false, 5)], Route::Hold),
            (Route::Hold, vec![(1, true, 4), (2, true, 5)], to(2, 5)),
            // A restore in place counts its epochs anew.
            (to(1, 4), vec![(7, true, 1)], to(7, 1)),
        ];
        for (before, words, expected) in cases {
            let word = |(n, open, epoch): &(u8, bool, u64)| {
                ([10, 0, 0, *n].into(), SteerResponse { open: *open, epoch: *epoch, ..SteerResponse::default() })
            };
            assert_eq!(before.next(&words.iter().map(word).collect()), expected, "{before:?}, then {words:?}");
        }
    }
}
