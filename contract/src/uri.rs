//! A login, in the forms that drivers take.

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'_').remove(b'-').remove(b'.');
/// As a role's Secret calls them.
pub const KEYS: [&str; 5] = ["uri", "jdbc-uri", "tls-uri", "node-uri", "libpq-uri"];
/// Those for clients outside Kubernetes, after `external-`.
pub const EXTERNAL_KEYS: [&str; 3] = ["uri", "jdbc-uri", "libpq-uri"];
/// A server that is gone is given up after 10 s, however long a query may take. Other drivers refuse these, or pass
/// them on to the server, which does.
const LIBPQ_TIMEOUTS: &str =
    "connect_timeout=5&keepalives_idle=5&keepalives_interval=1&keepalives_count=5&tcp_user_timeout=10000";
/// pgjdbc takes the times of its keepalives from the system, and its `socketTimeout` would end long queries.
const JDBC_TIMEOUTS: &str = "connectTimeout=5&loginTimeout=15&tcpKeepAlive=true";

/// It has no `Debug`, so that it cannot be logged.
pub struct Credentials<'a> {
    pub role: &'a str,
    pub password: Option<&'a str>,
    pub database: &'a str,
}

impl Credentials<'_> {
    /// In the order of [`KEYS`].
    pub fn uris(&self, host: &str, port: u16) -> [String; 5] {
        let host = if host.contains(':') { format!("[{host}]") } else { host.to_owned() };
        let [user, path] = [self.role, self.database].map(|name| utf8_percent_encode(name, ESCAPED_IN_NAMES));
        let password = self.password.map(|password| utf8_percent_encode(password, NON_ALPHANUMERIC));
        let (login, option) =
            password.map(|password| (format!(":{password}"), format!("password={password}&"))).unwrap_or_default();
        let uri = format!("postgresql://{user}{login}@{host}:{port}/{path}");
        // No one mode suits all: node-postgres takes `require` for `verify-full`, and nothing else knows `no-verify`.
        let [tls, node] = ["require", "no-verify"].map(|mode| format!("{uri}?sslmode={mode}"));
        let libpq = format!("{tls}&{LIBPQ_TIMEOUTS}");
        [uri, format!("jdbc:postgresql://{host}:{port}/{path}?{option}user={user}"), tls, node, libpq]
    }

    /// In the order of [`EXTERNAL_KEYS`]. They cross networks that are not the cluster's, and so verify the server.
    pub fn external_uris(&self, host: &str, port: u16) -> [String; 3] {
        let [uri, jdbc, ..] = self.uris(host, port);
        let uri = format!("{uri}?sslmode=verify-full");
        let libpq = format!("{uri}&{LIBPQ_TIMEOUTS}");
        [uri, format!("{jdbc}&sslmode=verify-full&{JDBC_TIMEOUTS}"), libpq]
    }
}
