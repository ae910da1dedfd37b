//! Carries a client's unnamed prepared statement over the reset between two transactions.
//!
//! Some drivers, such as Go's lib/pq, prepare it in one round trip and run it in the next. PgBouncer keeps only named
//! statements. So it is prepared again when it is next used, and the client does not hear of that.

use super::wire::{self, Framer, Pass};

/// A longer statement is not carried over.
const MOST_BYTES: usize = 1 << 20;
/// The names of a portal and a statement.
const NAMES_BYTES: usize = 128;

#[derive(Default)]
pub struct Unnamed {
    requests: Framer,
    answers: Framer,
    session: Session,
}

#[derive(Default)]
struct Session {
    has_logged_in: bool,
    /// The body of the Parse, if nothing had used it by the end of its round trip.
    statement: Option<Vec<u8>>,
    /// It was prepared in the round trip that the client is still sending.
    is_fresh: bool,
    /// The client has sent something since the end of its last round trip.
    is_sending: bool,
    unanswered: usize,
    is_in_transaction: bool,
    is_preparing_again: bool,
}

impl Unnamed {
    /// What PgBouncer gets for these bytes of the client's.
    pub fn request(&mut self, bytes: &[u8]) -> Vec<u8> {
        let most = if self.session.has_logged_in { MOST_BYTES } else { 0 };
        let wanted = |kind, size| if kind == b'P' && size <= most { size } else { NAMES_BYTES };
        self.requests.pass(bytes, wanted, |kind, head, is_whole| self.session.request(kind, head, is_whole))
    }

    /// What the client gets for these bytes of PgBouncer's.
    pub fn answer(&mut self, bytes: &[u8]) -> Vec<u8> {
        self.answers.pass(bytes, |kind, _| usize::from(kind == b'Z'), |kind, head, _| self.session.answer(kind, head))
    }
}

impl Session {
    fn request(&mut self, kind: u8, head: &[u8], is_whole: bool) -> Pass {
        let uses_it = match kind {
            b'B' => head.split(|byte| *byte == 0).nth(1) == Some(b""),
            b'D' => head == b"S\0",
            _ => false,
        };
        let follows_reset = !self.is_sending && self.unanswered == 0 && !self.is_in_transaction;
        let again = self.statement.as_ref().filter(|_| uses_it && follows_reset).map(|it| wire::message(b'P', it));
        self.is_preparing_again |= again.is_some();
        match kind {
            b'P' if head.starts_with(b"\0") => (self.statement, self.is_fresh) = (is_whole.then(|| head.into()), true),
            b'B' if uses_it && self.is_fresh => self.statement = None,
            b'C' if head == b"S\0" => self.statement = None,
            b'Q' => self.statement = None,
            _ => {}
        }
        match kind {
            b'S' | b'Q' | b'F' => {
                (self.is_sending, self.is_fresh, self.unanswered) = (false, false, self.unanswered + 1)
            }
            // These belong to a login or a `COPY`.
            b'p' | b'd' | b'c' | b'f' => {}
            _ => self.is_sending = true,
        }
        again.map_or(Pass::On, Pass::After)
    }

    fn answer(&mut self, kind: u8, head: &[u8]) -> Pass {
        if kind == b'Z' {
            (self.has_logged_in, self.is_in_transaction) = (true, head != b"I");
            self.unanswered = self.unanswered.saturating_sub(1);
        }
        let ends_parse = matches!(kind, b'1' | b'E') && std::mem::take(&mut self.is_preparing_again);
        if ends_parse && kind == b'1' { Pass::Drop } else { Pass::On }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a message: its type, and then its body with dots for NULs.
    fn bytes(words: &str) -> Vec<u8> {
        let message = |word: &str| wire::message(word.as_bytes()[0], word[1..].replace('.', "\0").as_bytes());
        words.split_whitespace().flat_map(message).collect()
    }

    #[test]
    fn it_is_prepared_again_only_where_a_reset_can_have_taken_it_however_the_bytes_are_cut() {
        let prepare = ("P.q. DS. S", "", "1 t T ZI", "");
        // What the client sends, what PgBouncer gets if that differs, what it answers, and what the client gets.
        let talks: [&[(&str, &str, &str, &str)]; 7] = [
            &[
                prepare,
                ("B.. E. S", "P.q. B.. E. S", "N 1 2 D C ZI", "N 2 D C ZI"),
                ("Bp.. S", "P.q. Bp.. S", "1 2 ZI", "2 ZI"),
            ],
            &[prepare, ("B.. S", "P.q. B.. S", "E ZI", ""), ("Pn.q. S", "", "1 ZI", "")],
            &[prepare, ("B.n. E. S", "", "2 C ZI", ""), ("Qq.", "", "C ZI", ""), ("B.. S", "", "E ZI", "")],
            &[("P.q. S", "", "1 ZT", ""), ("B.. E. S", "", "2 C ZT", "")],
            &[("P.q. B.. E. S", "", "1 2 C ZI", ""), ("B.. S", "", "E ZI", "")],
            &[("P.q. S B.. S", "", "1 ZI 2 ZI", "")],
            &[("P.q. H", "", "1", ""), ("B.. S", "", "2 ZI", "")],
        ];
        for (talk, piece) in talks.into_iter().flat_map(|talk| [1, 3, 999].map(|piece| (talk, piece))) {
            let mut unnamed = Unnamed::default();
            for (sent, passed, answered, heard) in [("pproof", "", "R K ZI", "")].iter().chain(talk) {
                let or = |edited: &str, same| bytes(if edited.is_empty() { same } else { edited });
                let got: Vec<u8> = bytes(sent).chunks(piece).flat_map(|it| unnamed.request(it)).collect();
                assert_eq!(got, or(passed, sent), "{sent} in {talk:?}");
                let got: Vec<u8> = bytes(answered).chunks(piece).flat_map(|it| unnamed.answer(it)).collect();
                assert_eq!(got, or(heard, answered), "{answered} in {talk:?}");
            }
        }
    }
}
