//! Makes up for what PgBouncer lacks for clients' prepared statements.
//!
//! Some drivers, such as Go's lib/pq, prepare the unnamed statement in one round trip and run it in the next, by when a
//! reset has taken it. So it is prepared again when it is next used. Others drop a named one with SQL's `DEALLOCATE`,
//! though the server knows it only under PgBouncer's name. So that becomes a Close. The client hears of neither.

use std::collections::BTreeSet;

use super::wire::{self, Framer, Pass};

/// A longer statement is not carried over.
const MOST_BYTES: usize = 1 << 20;
/// The names of a portal and a statement.
const NAMES_BYTES: usize = 128;
const MOST_NAMES: usize = 4096;
/// It does nothing, and succeeds wherever `DEALLOCATE` would.
const NOTHING: &[u8] = b"RESET howdah.deallocated";

#[derive(Default)]
pub struct Statements {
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
    names: BTreeSet<Vec<u8>>,
    /// The type of the answer to a message that the client did not send.
    unasked: Option<u8>,
}

impl Statements {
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

fn deallocated(sql: &[u8]) -> Option<&[u8]> {
    let sql = sql.trim_ascii();
    let mut words = sql.strip_suffix(b";").unwrap_or(sql).split(|byte| *byte == b' ');
    let name = words.next().filter(|verb| verb.eq_ignore_ascii_case(b"DEALLOCATE")).and(words.next())?;
    let unquoted = name.strip_prefix(b"\"").and_then(|name| name.strip_suffix(b"\""));
    words.next().is_none().then_some(unquoted.unwrap_or(name))
}

impl Session {
    fn request(&mut self, kind: u8, head: &[u8], is_whole: bool) -> Pass {
        let mut fields = head.split(|byte| *byte == 0);
        let (first, second) = (fields.next().unwrap_or_default(), fields.next());
        let uses_unnamed = kind == b'B' && second == Some(b"") || kind == b'D' && head == b"S\0";
        // Only then is the next answer sure to be to a message that is added now.
        let is_quiet = !self.is_sending && self.unanswered == 0;
        let sql = match kind {
            b'Q' => Some(first),
            b'P' => second,
            _ => None,
        };
        let dropped = if is_whole { sql.and_then(deallocated).and_then(|name| self.names.take(name)) } else { None };
        let pass = match (dropped, &self.statement) {
            (Some(name), _) => {
                let close = is_quiet.then(|| self.add(b'C', &[b"S", &*name, b"\0"].concat(), b'3'));
                let body =
                    if kind == b'Q' { [NOTHING, b"\0"].concat() } else { [first, b"\0", NOTHING, &[0; 3]].concat() };
                Pass::Instead([close.unwrap_or_default(), wire::message(kind, &body)].concat())
            }
            (None, Some(statement)) if uses_unnamed && is_quiet && !self.is_in_transaction => {
                Pass::After(self.add(b'P', &statement.clone(), b'1'))
            }
            (None, _) => Pass::On,
        };
        match (kind, first) {
            (b'P', b"") => (self.statement, self.is_fresh) = (is_whole.then(|| head.into()), true),
            (b'P', name) if name.len() < NAMES_BYTES && self.names.len() < MOST_NAMES => {
                _ = self.names.insert(name.into())
            }
            (b'B', _) if uses_unnamed && self.is_fresh => self.statement = None,
            (b'C', b"S") | (b'Q', _) => self.statement = None,
            (b'C', [b'S', name @ ..]) => _ = self.names.remove(name),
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
        pass
    }

    fn add(&mut self, kind: u8, body: &[u8], answer: u8) -> Vec<u8> {
        self.unasked = Some(answer);
        wire::message(kind, body)
    }

    fn answer(&mut self, kind: u8, head: &[u8]) -> Pass {
        if kind == b'Z' {
            (self.has_logged_in, self.is_in_transaction) = (true, head != b"I");
            self.unanswered = self.unanswered.saturating_sub(1);
        }
        let unasked = self.unasked.take_if(|unasked| kind == *unasked || kind == b'E');
        if unasked == Some(kind) { Pass::Instead(Vec::new()) } else { Pass::On }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each word is a message: its type, and then its body in which `.~/` stand for a NUL, a blank and a dot.
    fn bytes(words: &str) -> Vec<u8> {
        let message = |word: &str| {
            wire::message(
                word.as_bytes()[0],
                word[1..].replace('.', "\0").replace('~', " ").replace('/', ".").as_bytes(),
            )
        };
        words.split_whitespace().flat_map(message).collect()
    }

    #[test]
    fn only_what_pgbouncer_would_get_wrong_is_changed_however_the_bytes_are_cut() {
        let prepare = ("P.q. DS. S", "", "1 t T ZI", "");
        // What the client sends, what PgBouncer gets if that differs, what it answers, and what the client gets.
        let talks: [&[(&str, &str, &str, &str)]; 8] = [
            &[
                ("Pa.q. Pb.q. Pc.q. CSc. S", "", "1 1 1 3 ZI", ""),
                ("Qdeallocate~a;.", "CSa. QRESET~howdah/deallocated.", "3 C ZI", "C ZI"),
                ("H P.DEALLOCATE~\"b\"... S", "H P.RESET~howdah/deallocated... S", "1 ZI", ""),
                ("QDEALLOCATE~a. QDEALLOCATE~c. QDEALLOCATE~ALL.", "", "E ZI E ZI C ZI", ""),
            ],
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
            let mut statements = Statements::default();
            for (sent, passed, answered, heard) in [("pproof", "", "R K ZI", "")].iter().chain(talk) {
                let or = |edited: &str, same| bytes(if edited.is_empty() { same } else { edited });
                let got: Vec<u8> = bytes(sent).chunks(piece).flat_map(|piece| statements.request(piece)).collect();
                assert_eq!(got, or(passed, sent), "{sent} in {talk:?}");
                let got: Vec<u8> = bytes(answered).chunks(piece).flat_map(|piece| statements.answer(piece)).collect();
                assert_eq!(got, or(heard, answered), "{answered} in {talk:?}");
            }
        }
    }
}
