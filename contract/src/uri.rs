//! A login, in the forms that drivers take.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
/// As a role's Secret calls them.
pub const KEYS: [&str; 4] = ["uri", "jdbc-uri", "tls-uri", "node-uri"];

/// It has no `Debug`, so that it cannot be logged.
pub struct Credentials<'a> {
    pub role: &'a str,
    pub password: Option<&'a str>,
    pub database: &'a str,
}

impl Credentials<'_> {
    /// In the order of [`KEYS`].
    pub fn uris(&self, host: &str, port: u16) -> [String; 4] {
        let [user, path] = [self.role, self.database].map(|name| utf8_percent_encode(name, ESCAPED_IN_NAMES));
        let password = self.password.map(|password| utf8_percent_encode(password, NON_ALPHANUMERIC));
        let (login, option) =
            password.map(|password| (format!(":{password}"), format!("password={password}&"))).unwrap_or_default();
        let uri = format!("postgresql://{user}{login}@{host}:{port}/{path}");
        // No one mode suits all: node-postgres takes `require` for `verify-full`, and nothing else knows `no-verify`.
        let [tls, node] = ["require", "no-verify"].map(|mode| format!("{uri}?sslmode={mode}"));
        [uri, format!("jdbc:postgresql://{host}:{port}/{path}?{option}user={user}"), tls, node]
    }
}
