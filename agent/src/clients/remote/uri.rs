//! A connection URI, as libpq's options. No error quotes it.

use std::collections::BTreeMap;

use percent_encoding::percent_decode_str;

/// What a URI's query may set. The rest of libpq's options name files or sessions of another kind.
const OPTIONS: [&str; 12] = [
    "application_name",
    "channel_binding",
    "connect_timeout",
    "dbname",
    "host",
    "options",
    "password",
    "port",
    "sslmode",
    "sslnegotiation",
    "target_session_attrs",
    "user",
];
/// With these, a server that falls silent ends the connection within a minute.
const DEFAULTS: [(&str, &str); 6] = [
    ("application_name", "howdah"),
    ("connect_timeout", "10"),
    ("dbname", "postgres"),
    ("keepalives_count", "4"),
    ("keepalives_idle", "20"),
    ("keepalives_interval", "10"),
];

/// libpq's options. It has no `Debug`, so that it cannot be logged.
pub struct Options(pub BTreeMap<String, String>);

impl Options {
    pub fn of_uri(uri: &str) -> Result<Self, &'static str> {
        let rest = ["postgresql://", "postgres://"].iter().find_map(|scheme| uri.trim().strip_prefix(scheme));
        let rest = rest.ok_or("must have the form postgresql://USER:PASSWORD@HOST:PORT/DATABASE")?;
        // As in libpq, the login ends at an @ that comes before the path.
        let (login, rest) = rest[..rest.find('/').unwrap_or(rest.len())]
            .rfind('@')
            .map_or(("", rest), |at| (&rest[..at], &rest[at + 1..]));
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (servers, database) = rest.split_once('/').unwrap_or((rest, ""));
        // The password goes on there, and a part of it would show as the host.
        if database.contains('@') {
            return Err("has an @ after a /: in a password, write / as %2F and @ as %40");
        }
        let (user, password) = login.split_once(':').unwrap_or((login, ""));
        let (hosts, ports): (Vec<_>, Vec<_>) = servers.split(',').map(host_and_port).unzip();
        let (hosts, ports) = (hosts.join(","), ports.join(","));
        let mut given =
            vec![("user", user), ("password", password), ("host", hosts.as_str()), ("port", ports.as_str())];
        // CloudNativePG writes a star for any database.
        given.extend((database != "*").then_some(("dbname", database)));
        for pair in query.split('&').filter(|pair| !pair.is_empty()) {
            let known = pair.split_once('=').filter(|(name, _)| OPTIONS.contains(name));
            given.push(
                known.ok_or(
                    "has an unknown option: keep sslmode, and give certificates as ca.crt, tls.crt and tls.key",
                )?,
            );
        }
        let mut options: BTreeMap<_, _> = DEFAULTS.map(|(name, value)| (name.to_owned(), value.to_owned())).into();
        for (name, value) in given.into_iter().filter(|(_, value)| !value.is_empty()) {
            let value = percent_decode_str(value).decode_utf8().map_err(|_| "must be text in UTF-8")?;
            if value.contains('\0') || name != "password" && value.contains(char::is_control) {
                return Err("must be one line");
            }
            options.insert(name.to_owned(), value.into_owned());
        }
        let is_port = |port: &str| port.is_empty() || port.parse::<u16>().is_ok();
        if !options.get("port").is_none_or(|ports| ports.split(',').all(is_port)) {
            return Err("has a port that is no number: in a password, write / as %2F and % as %25");
        }
        // With none, libpq would take the pod's own socket.
        let is_host = |host: &str| !host.is_empty() && !host.starts_with(['/', '@']);
        match options.get("host").is_some_and(|hosts| hosts.split(',').all(is_host)) && options.contains_key("user") {
            true => Ok(Self(options)),
            false => Err("must name a user and a host, as in postgresql://USER:PASSWORD@HOST:PORT/DATABASE"),
        }
    }
}

fn host_and_port(server: &str) -> (&str, &str) {
    match server.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, port)) => (address, port.trim_start_matches(':')),
        None => server.split_once(':').unwrap_or((server, "")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(uri: &str) -> Result<String, &'static str> {
        let options = Options::of_uri(uri)?.0;
        Ok(["user", "password", "host", "port", "dbname", "sslmode"]
            .map(|key| options.get(key).map_or("", |value| value))
            .join("|"))
    }

    #[test]
    fn the_uris_that_people_have_are_read() {
        for (uri, expected) in [
            ("postgresql://app:pw@db.shop:5432/app\n", "app|pw|db.shop|5432|app|"),
            ("postgres://postgres:pw@db:5432/*", "postgres|pw|db|5432|postgres|"),
            ("postgres://me@db?sslmode=require", "me||db||postgres|require"),
            ("postgres://a%40b:p@s:s?%2F%0A@db/a%20b", "a@b|p@s:s?/\n|db||a b|"),
            ("postgres://me@[::1]:6432,two/x", "me||::1,two|6432,|x|"),
            ("postgres:///x?host=db&user=me&password=a@b", "me|a@b|db||x|"),
        ] {
            assert_eq!(read(uri).as_deref(), Ok(expected), "{uri}");
        }
    }

    #[test]
    fn any_other_is_refused_with_its_remedy() {
        for (uri, expected) in [
            ("host=db user=me", "must have the form"),
            ("jdbc:postgresql://db/x", "must have the form"),
            ("postgres://me:a/b@db/x", "write / as %2F"),
            ("postgres://me:a@b/c@db/x", "write / as %2F"),
            ("postgres://db/x", "must name a user and a host"),
            ("postgres://me@/x", "must name a user and a host"),
            ("postgres://me@%2Frun%2Fhowdah/x", "must name a user and a host"),
            ("postgres://me@db/x?sslrootcert=/etc/ca", "unknown option"),
            ("postgres://me%0Apassfile=x@db/x", "one line"),
            ("postgres://me@db/%FF", "UTF-8"),
        ] {
            assert!(read(uri).unwrap_err().contains(expected), "{uri}");
        }
    }
}
