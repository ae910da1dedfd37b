//! One statement of a script, as bytes in the script's own encoding, and its words.

use std::ops::Range;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Word,
    /// In double quotes.
    Name,
    Literal,
    Other,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Token {
    pub kind: Kind,
    pub range: Range<usize>,
    pub is_in_brackets: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Statement {
    /// Without the semicolon.
    pub text: Vec<u8>,
    pub tokens: Vec<Token>,
}

impl Statement {
    fn bytes(&self, token: &Token) -> &[u8] {
        &self.text[token.range.clone()]
    }

    /// Whether these keywords or signs, parted by spaces, stand at `index`.
    pub fn has_at(&self, index: usize, words: &str) -> bool {
        let matches = |(at, word): (usize, &str)| {
            self.tokens.get(at).is_some_and(|token| self.bytes(token).eq_ignore_ascii_case(word.as_bytes()))
        };
        (index..).zip(words.split(' ')).all(matches)
    }

    /// The index after the first of these beginnings that it has.
    pub fn after(&self, beginnings: &[&str]) -> Option<usize> {
        beginnings.iter().find(|words| self.has_at(0, words)).map(|words| words.split(' ').count())
    }

    pub fn begins(&self, beginnings: &[&str]) -> bool {
        self.after(beginnings).is_some()
    }

    /// The index after the first place, outside brackets, where these words stand.
    pub fn find(&self, words: &str) -> Option<usize> {
        let found = (0..self.tokens.len()).find(|at| !self.tokens[*at].is_in_brackets && self.has_at(*at, words));
        found.map(|at| at + words.split(' ').count())
    }

    /// Where a grant, a comment or a label names an object of this kind. A table may be called `role` or `database`.
    pub fn object(&self, kind: &str) -> Option<usize> {
        let on = self.after(&["GRANT", "REVOKE", "COMMENT", "SECURITY LABEL"]).and_then(|_| self.find("ON"))?;
        let at = on + kind.split(' ').count();
        let is_name = self.name(at).is_some() && !self.has_at(at, "TO") && !self.has_at(at, "FROM");
        (self.has_at(on, kind) && is_name).then_some(at)
    }

    /// An identifier as PostgreSQL reads it, or the content of a plain literal.
    pub fn name(&self, index: usize) -> Option<String> {
        let token = self.tokens.get(index)?;
        let text = String::from_utf8_lossy(self.bytes(token));
        let unquoted =
            |quote: &str| Some(text.strip_prefix(quote)?.strip_suffix(quote)?.replace(&quote.repeat(2), quote));
        match token.kind {
            Kind::Word => Some(text.to_ascii_lowercase()),
            Kind::Name => unquoted("\""),
            Kind::Literal => unquoted("'"),
            Kind::Other => None,
        }
    }

    /// The names from `index` on, for as long as commas part them.
    pub fn names(&self, index: usize) -> Vec<String> {
        let places = (index..).step_by(2).take_while(|at| *at == index || self.has_at(at - 1, ","));
        places.map_while(|at| self.name(at)).collect()
    }

    /// Its text with something else in place of these tokens.
    pub fn with(&self, tokens: Range<usize>, other: &str) -> Vec<u8> {
        let (start, end) = (self.tokens[tokens.start].range.start, self.tokens[tokens.end - 1].range.end);
        [&self.text[..start], other.as_bytes(), &self.text[end..]].concat()
    }

    pub fn part(&self, tokens: Range<usize>) -> &[u8] {
        &self.text[self.tokens[tokens.start].range.start..self.tokens[tokens.end - 1].range.end]
    }

    pub fn has_rows(&self) -> bool {
        self.has_at(0, "COPY") && self.find("FROM STDIN").is_some()
    }
}
