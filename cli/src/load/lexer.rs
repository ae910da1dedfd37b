//! Cuts a script into statements where psql would, in constant memory but for the longest statement or row.

use std::io::{BufRead, Read};

use anyhow::{Context, Result, bail, ensure};
use memchr::{memchr, memchr_iter, memmem};

use super::statement::{Kind, Statement, Token};

const BLOCK: usize = 256 << 10;
/// PostgreSQL's own limit.
const LONGEST: usize = 1 << 30;
const END_OF_ROWS: &[u8] = b"\\.\n";

#[derive(Debug, PartialEq, Eq)]
pub enum Piece {
    /// A line that begins with `--`, between statements.
    Comment(String),
    /// One of psql's own commands, without its backslash.
    Command(String),
    Statement(Statement),
    /// Whole lines of the input of a `COPY`. The last piece has the line that ends it.
    Rows(Vec<u8>),
}

pub struct Lexer<R> {
    input: R,
    /// Whole lines.
    buffer: Vec<u8>,
    /// Of the first byte that no piece has had.
    start: usize,
    line: u64,
    is_in_rows: bool,
    /// Its first line ends as on Windows, which has then done that to every line, those in strings too.
    has_crlf: Option<bool>,
}

enum Lexeme {
    Blank,
    Comment,
    Command,
    Token(Kind),
}

pub fn count_lines(bytes: &[u8]) -> u64 {
    memchr_iter(b'\n', bytes).count() as u64
}

impl<R: BufRead> Lexer<R> {
    pub fn new(input: R) -> Self {
        Self { input, buffer: Vec::new(), start: 0, line: 1, is_in_rows: false, has_crlf: None }
    }

    /// The next piece, and the line on which it begins.
    pub fn next_piece(&mut self) -> Result<Option<(u64, Piece)>> {
        if self.is_in_rows {
            return Ok(Some((self.line, Piece::Rows(self.rows()?))));
        }
        while let Some((lexeme, length)) = self.peek(0)? {
            let line = self.line;
            let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
            let piece = match lexeme {
                Lexeme::Blank => {
                    self.take(length);
                    continue;
                }
                Lexeme::Comment => Piece::Comment(text(&self.take(length)[2..])),
                Lexeme::Command => Piece::Command(text(&self.take(length)[1..])),
                Lexeme::Token(_) => Piece::Statement(self.statement()?),
            };
            return Ok(Some((line, piece)));
        }
        Ok(None)
    }

    fn rest(&self) -> &[u8] {
        &self.buffer[self.start..]
    }

    fn take(&mut self, length: usize) -> &[u8] {
        let taken = &self.buffer[self.start..][..length];
        (self.start, self.line) = (self.start + length, self.line + count_lines(taken));
        taken
    }

    /// At least doubles what is left, so that a long token is not scanned too often. False at the end of the input.
    fn fill(&mut self) -> Result<bool> {
        self.buffer.drain(..self.start);
        self.start = 0;
        let (mut more, wanted) = (Vec::with_capacity(2 * BLOCK), self.buffer.len().max(BLOCK));
        let read = self.input.by_ref().take(wanted as u64).read_to_end(&mut more);
        read.and_then(|_| self.input.by_ref().take(LONGEST as u64).read_until(b'\n', &mut more))
            .context("it is damaged or cut short")?;
        ensure!(
            self.buffer.len() < LONGEST && more.len() < wanted + LONGEST,
            "what begins on line {} is longer than 1 GiB, which PostgreSQL cannot take",
            self.line
        );
        if more.is_empty() {
            return Ok(false);
        } else if more.last() != Some(&b'\n') {
            more.push(b'\n');
        }
        let is_first = self.has_crlf.is_none();
        let mut rest = more.strip_prefix("\u{feff}".as_bytes()).filter(|_| is_first).unwrap_or(&more);
        if *self.has_crlf.get_or_insert_with(|| memchr(b'\n', rest).is_some_and(|end| rest[..end].ends_with(b"\r"))) {
            while let Some(end) = memmem::find(rest, b"\r\n") {
                self.buffer.extend_from_slice(&rest[..end]);
                rest = &rest[end + 1..];
            }
        }
        self.buffer.extend_from_slice(rest);
        Ok(true)
    }

    fn peek(&mut self, offset: usize) -> Result<Option<(Lexeme, usize)>> {
        loop {
            if let Some(found) = lexeme(&self.rest()[offset..]) {
                return Ok(Some(found));
            } else if !self.fill()? {
                let line = self.line + count_lines(&self.rest()[..offset]);
                ensure!(offset == self.rest().len(), "it is cut short: a quote or comment on line {line} never ends");
                return Ok(None);
            }
        }
    }

    fn statement(&mut self) -> Result<Statement> {
        let (mut tokens, mut offset, mut nesting) = (Vec::<Token>::new(), 0, Nesting::default());
        while let Some((lexeme, length)) = self.peek(offset)? {
            let (range, rest) = (offset..offset + length, self.rest());
            offset = range.end;
            match lexeme {
                Lexeme::Blank | Lexeme::Comment => {}
                Lexeme::Command => bail!("the statement on line {} has a backslash command within it", self.line),
                Lexeme::Token(_) if rest[range.start] == b';' && nesting.is_flat() => break,
                Lexeme::Token(kind) => {
                    nesting.follow(&rest[range.clone()], tokens.len());
                    // Rows can be many, and nothing looks at them.
                    if nesting.inserts && tokens.len() > 1 {
                        tokens.pop();
                    }
                    tokens.push(Token { kind, range, is_in_brackets: nesting.brackets > 0 });
                }
            }
        }
        let text = self.take(offset)[..tokens.last().map_or(0, |last| last.range.end)].to_vec();
        let statement = Statement { text, tokens };
        self.is_in_rows = statement.has_rows();
        if self.is_in_rows {
            self.take(memchr(b'\n', self.rest()).map_or(0, |end| end + 1));
        }
        Ok(statement)
    }

    fn rows(&mut self) -> Result<Vec<u8>> {
        ensure!(
            !self.rest().is_empty() || self.fill()?,
            "it is cut short: it ends in the middle of a table's rows. Copy or dump it again"
        );
        let rest = self.rest();
        let end = memmem::find_iter(rest, END_OF_ROWS).find(|at| *at == 0 || rest[at - 1] == b'\n');
        let length = end.map_or(rest.len(), |at| at + END_OF_ROWS.len());
        self.is_in_rows = end.is_none();
        Ok(self.take(length).to_vec())
    }
}

/// What keeps a semicolon from ending the statement.
#[derive(Default)]
struct Nesting {
    brackets: usize,
    /// Of `BEGIN ATOMIC`, and of each `CASE` within it.
    blocks: usize,
    follows_begin: bool,
    inserts: bool,
}

impl Nesting {
    fn is_flat(&self) -> bool {
        self.brackets == 0 && self.blocks == 0
    }

    fn follow(&mut self, token: &[u8], index: usize) {
        let is = |word: &str| token.eq_ignore_ascii_case(word.as_bytes());
        self.inserts |= index == 0 && is("INSERT");
        match token {
            b"(" => self.brackets += 1,
            b")" => self.brackets = self.brackets.saturating_sub(1),
            _ if self.brackets > 0 => {}
            _ if self.follows_begin && is("ATOMIC") || self.blocks > 0 && is("CASE") => self.blocks += 1,
            _ if is("END") => self.blocks = self.blocks.saturating_sub(1),
            _ => {}
        }
        self.follows_begin = is("BEGIN");
    }
}

fn is_letter(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || byte == b'_' || !byte.is_ascii()
}

/// What these whole lines begin with, and its length. None if it goes on beyond them.
fn lexeme(bytes: &[u8]) -> Option<(Lexeme, usize)> {
    let run =
        |from: usize, belongs: fn(u8) -> bool| from + bytes[from..].iter().take_while(|byte| belongs(**byte)).count();
    let token = |kind, length| (Lexeme::Token(kind), length);
    Some(match bytes {
        [] => return None,
        [b'-', b'-', ..] => (Lexeme::Comment, memchr(b'\n', bytes)?),
        [b'/', b'*', ..] => (Lexeme::Blank, comment(bytes)?),
        [b'\\', ..] => (Lexeme::Command, memchr(b'\n', bytes)?),
        [b'"', ..] => token(Kind::Name, quoted(bytes, false)?),
        [b'\'', ..] => token(Kind::Literal, quoted(bytes, false)?),
        [b'e' | b'E', b'\'', ..] => token(Kind::Literal, 1 + quoted(&bytes[1..], true)?),
        [b'$', next, ..] if !next.is_ascii_digit() && bytes.get(run(1, is_letter)) == Some(&b'$') => {
            let (tag, rest) = bytes.split_at(run(1, is_letter) + 1);
            token(Kind::Literal, memmem::find(rest, tag)? + 2 * tag.len())
        }
        [first, ..] if first.is_ascii_whitespace() => (Lexeme::Blank, run(0, |byte| byte.is_ascii_whitespace())),
        [first, ..] if is_letter(*first) => token(Kind::Word, run(0, |version| is_letter(version) || version == b'$')),
        _ => token(Kind::Other, 1),
    })
}

fn quoted(bytes: &[u8], has_escapes: bool) -> Option<usize> {
    let (quote, mut at) = (bytes[0], 1);
    loop {
        at += memchr::memchr2(quote, if has_escapes { b'\\' } else { quote }, bytes.get(at..)?)?;
        if bytes[at] == quote && bytes.get(at + 1) != Some(&quote) {
            return Some(at + 1);
        }
        at += 2;
    }
}

/// They nest.
fn comment(bytes: &[u8]) -> Option<usize> {
    let (mut depth, mut at) = (1, 2);
    while depth > 0 {
        (depth, at) = match bytes.get(at..at + 2)? {
            b"/*" => (depth + 1, at + 2),
            b"*/" => (depth - 1, at + 2),
            _ => (depth, at + 1),
        };
    }
    Some(at)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pieces(script: &[u8]) -> Result<Vec<String>> {
        let (mut lexer, mut all) = (Lexer::new(script), Vec::new());
        while let Some((line, piece)) = lexer.next_piece()? {
            all.push(match piece {
                Piece::Comment(text) => format!("{line} --{text}"),
                Piece::Command(text) => format!("{line} \\{text}"),
                Piece::Statement(Statement { text, .. }) | Piece::Rows(text) => {
                    format!("{line} {}", String::from_utf8_lossy(&text))
                }
            });
        }
        Ok(all)
    }

    #[test]
    fn a_semicolon_ends_a_statement_only_where_psql_takes_it_so() {
        for statement in [
            "SELECT ';', 'it''s;', \"a;\"\"b\", '\\'",
            "SELECT E'\\';', e'\\\\'",
            "DO $a$ $$;\n\\connect x\n$b$; $a$",
            "SELECT a$b$, $1 /* ; /* ; */ ; */ -- ;\n + 1",
            "CREATE RULE r AS ON INSERT TO t DO (SELECT 1; SELECT 2)",
            "CREATE FUNCTION f() RETURNS int BEGIN ATOMIC SELECT CASE WHEN true THEN 1 END; SELECT 2; END",
            "INSERT INTO t VALUES (1, ';'), (2, ')')",
            "BEGIN",
        ] {
            let last = 2 + count_lines(statement.as_bytes());
            let found = pieces(format!("{statement};\nEND -- of all").as_bytes()).unwrap();
            assert_eq!(found, [format!("1 {statement}"), format!("{last} END")]);
        }
    }

    #[test]
    fn rows_are_not_read_as_sql_and_windows_changes_nothing() {
        let script =
            "-- one\n\\connect a\nCOPY t (a) FROM stdin;\n'; a\\\\.\n\\.\nSELECT 'a\nb';\nCOPY u FROM stdin;\n\\.";
        let expected = [
            "1 --one",
            "2 \\connect a",
            "3 COPY t (a) FROM stdin",
            "4 '; a\\\\.\n\\.\n",
            "6 SELECT 'a\nb'",
            "8 COPY u FROM stdin",
            "9 \\.\n",
        ];
        assert_eq!(pieces(script.as_bytes()).unwrap(), expected);
        assert_eq!(pieces(format!("\u{feff}{}", script.replace('\n', "\r\n")).as_bytes()).unwrap(), expected);
        assert_eq!(pieces(b"\nSELECT 'a\r\nb'").unwrap(), ["2 SELECT 'a\r\nb'"]);
    }

    #[test]
    fn a_piece_may_be_longer_than_a_block() {
        let lines = "a;\n".repeat(BLOCK);
        let found = pieces(format!("SELECT $${lines}$$;COPY t FROM stdin;\n{lines}\\.\nEND").as_bytes()).unwrap();
        assert_eq!(found[0], format!("1 SELECT $${lines}$$"));
        assert_eq!(found.last().unwrap(), &format!("{} END", 2 * BLOCK + 3));
    }

    #[test]
    fn an_end_in_the_middle_is_an_error() {
        for script in ["COPY t FROM stdin;\n1\n", "SELECT 'a", "DO $$ a", "/* a"] {
            assert!(pieces(script.as_bytes()).unwrap_err().to_string().contains("cut short"), "{script}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..Default::default() })]
        #[test]
        fn any_text_ends_in_pieces_or_an_error(script in "([-'\"$;()\\\\/*.eE\r\n é]|COPY t FROM stdin;){0,30}") {
            prop_assert!(pieces(script.as_bytes()).map_or(0, |all| all.len()) <= script.len());
        }
    }
}
