//! Takes out of a support bundle whatever may be a secret or an application's data.
//!
//! First the places where a user's free text can stand are withheld, in every object. Then each value that was found
//! there is struck from all other text, since an error message may quote it.

use std::collections::BTreeSet;

use howdah_contract::pod::PEER_ROLE;
use serde_json::Value;

const WITHHELD: &str = "[withheld]";
/// A shorter value, such as `on` or `true`, would strike out innocent words.
const SHORTEST: usize = 6;
/// In the name of a parameter. One with a dot belongs to an extension or an application, and is withheld too.
const TELLING_WORDS: [&str; 6] = ["command", "conninfo", "key", "passphrase", "secret", "token"];
/// Of annotations. Theirs repeat the names of clusters and namespaces, which would otherwise be struck out everywhere.
const KNOWN_DOMAINS: [&str; 5] = ["howdah.dev/", "kubernetes.io/", "helm.sh/", "argoproj.io/", "fluxcd.io/"];

#[derive(Default)]
pub struct Redactor {
    found: BTreeSet<String>,
}

fn is_private(parameter: &str) -> bool {
    let name = parameter.to_lowercase();
    name.contains('.') || TELLING_WORDS.iter().any(|word| name.contains(word))
}

impl Redactor {
    pub fn withhold(&mut self, value: &mut Value) {
        match value {
            Value::Array(items) => items.iter_mut().for_each(|item| self.withhold(item)),
            Value::Object(fields) => {
                fields.remove("managedFields");
                fields.iter_mut().for_each(|(name, value)| self.field(name, value));
            }
            _ => {}
        }
    }

    fn field(&mut self, name: &str, value: &mut Value) {
        match (name, value) {
            ("annotations", Value::Object(notes)) => {
                // These two repeat the spec and the user's annotations.
                notes.retain(|name, _| {
                    !name.ends_with("/last-applied-configuration") && name != "howdah.dev/annotations"
                });
                let foreign =
                    notes.iter_mut().filter(|(name, _)| !KNOWN_DOMAINS.iter().any(|domain| name.contains(domain)));
                foreign.for_each(|(_, value)| self.take(value));
            }
            ("env" | "httpHeaders", Value::Array(pairs)) => {
                let is_own = |name: &str| name.starts_with("HOWDAH_") || ["PGDATA", "PGHOST", "PGUSER"].contains(&name);
                self.take_values(pairs, |name| !is_own(name));
            }
            ("settings", Value::Array(pairs)) => self.take_values(pairs, is_private),
            ("args" | "command", Value::Array(words)) => {
                let is_own = |word: &Value| word.as_str().is_some_and(|text| text.starts_with("/howdah"));
                // Plain words, such as Howdah's own verbs, are too common to strike from other text.
                for word in words.iter_mut().filter(|word| !is_own(word)) {
                    match word.as_str().is_some_and(|text| text.chars().all(|c| c.is_ascii_lowercase() || c == '-')) {
                        true => *word = WITHHELD.into(),
                        false => self.take(word),
                    }
                }
            }
            ("parameters" | "formerParameters", Value::Object(parameters)) => self.parameters(parameters),
            ("hba", Value::Array(rules)) => rules.iter_mut().for_each(|rule| self.rule(rule)),
            ("volumeAttributes" | "options", Value::Object(options)) => {
                options.values_mut().for_each(|option| self.take(option))
            }
            // A ConfigMap of Howdah's has JSON in each entry.
            ("data", Value::Object(entries)) => {
                for entry in entries.values_mut() {
                    *entry = entry.as_str().and_then(|text| serde_json::from_str(text).ok()).unwrap_or(WITHHELD.into());
                    self.withhold(entry);
                }
            }
            (_, value) => self.withhold(value),
        }
    }

    fn parameters(&mut self, parameters: &mut serde_json::Map<String, Value>) {
        for (name, value) in parameters {
            match value {
                Value::Object(of_one_version) => self.parameters(of_one_version),
                _ if is_private(name) => self.take(value),
                _ => {}
            }
        }
    }

    /// The options of LDAP and RADIUS hold passwords.
    fn rule(&mut self, rule: &mut Value) {
        let Some((start, options)) = rule.as_str().and_then(|text| text.split_once('=')) else { return };
        let values = options.split('=').flat_map(|piece| {
            [piece.trim_matches('"'), piece.rsplit_once(' ').map_or(piece, |pair| pair.0).trim_matches('"')]
        });
        self.found.extend(values.map(str::to_owned));
        *rule = format!("{start}={WITHHELD}").into();
    }

    fn take_values(&mut self, pairs: &mut [Value], is_withheld: impl Fn(&str) -> bool) {
        let chosen = pairs.iter_mut().filter(|pair| pair["name"].as_str().is_none_or(&is_withheld));
        chosen.filter_map(|pair| pair.get_mut("value")).for_each(|value| self.take(value));
    }

    fn take(&mut self, value: &mut Value) {
        self.found.insert(value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        *value = WITHHELD.into();
    }

    pub fn scrub(&self, value: &mut Value) {
        match value {
            Value::String(text) => *text = self.text(text),
            Value::Array(items) => items.iter_mut().for_each(|item| self.scrub(item)),
            Value::Object(fields) => fields.values_mut().for_each(|field| self.scrub(field)),
            Value::Null | Value::Bool(_) | Value::Number(_) => {}
        }
    }

    pub fn text(&self, text: &str) -> String {
        let mut secrets: Vec<&String> =
            self.found.iter().filter(|secret| secret.len() >= SHORTEST && text.contains(*secret)).collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        without_logins(&secrets.into_iter().fold(text.to_owned(), |text, secret| text.replace(secret, WITHHELD)))
    }

    /// `line` comes from `kubectl logs --timestamps`.
    pub fn log_line(&self, line: &str) -> String {
        let (time, text) = line.split_once(' ').unwrap_or(("", line));
        let Ok(mut entry @ Value::Object(_)) = serde_json::from_str(text) else { return self.text(line) };
        if entry["target"] == "postgres" {
            entry["message"] = postgres_message(&entry).into();
        }
        self.scrub(&mut entry);
        format!("{time} {entry}")
    }
}

/// What a session logs may quote its queries and rows, and so may anyone's error. The SQLSTATE stays to tell what happened.
fn postgres_message(entry: &Value) -> String {
    let text = |name: &str| entry[name].as_str().unwrap_or_default();
    let (message, is_session) = (text("message"), !["", PEER_ROLE].contains(&text("user")));
    let is_about_data = ["22", "23", "P0"].iter().any(|class| text("sqlstate").starts_with(class));
    if is_session || is_about_data || !["LOG", "WARNING", "ERROR", "FATAL", "PANIC", "HINT"].contains(&text("severity"))
    {
        return WITHHELD.to_owned();
    }
    // A parameter's earlier value is in no object any more.
    let mut quoted = message.split('"').skip(1).step_by(2);
    match quoted.next().filter(|name| message.contains("parameter \"") && is_private(name)) {
        Some(name) => format!("parameter \"{name}\" {WITHHELD}"),
        None if message.contains("statement: ") || message.contains("plan:") => WITHHELD.to_owned(),
        None => message.to_owned(),
    }
}

/// Without the `user:password` of any URL.
fn without_logins(text: &str) -> String {
    let mut pieces = text.split("://");
    let start = pieces.next().unwrap_or_default().to_owned();
    pieces.fold(start, |done, rest| match rest.split(char::is_whitespace).next().and_then(|url| url.rfind('@')) {
        Some(at) if rest[..at].split('/').next().is_some_and(|login| login.contains(':') || login.len() == at) => {
            format!("{done}://{WITHHELD}{}", &rest[at..])
        }
        _ => format!("{done}://{rest}"),
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_secret_is_withheld_wherever_it_can_stand_and_the_rest_is_kept() {
        let spec = json!({
            "postgres": {
                "parameters": {"app.jwt": "hush-01", "work_mem": "kept-1", "ssl_passphrase_command": "echo hush-02"},
                "hba": ["host all kept-2 all ldap ldapbindpasswd=\"hush-03\" ldapport=389"],
            },
            "roles": [{"parameters": {"app.pin": 11_223_344}}],
            "backup": {"repository": {"endpoint": "https://ann:hush/04@kept-3.example.com"}},
            "podTemplate": {
                "metadata": {"annotations": {"vault.example.com/token": "hush-05"}},
                "spec": {"containers": [{"args": ["--key=hush-06", "hush"], "env": [{"name": "kept-4", "value": "hush-07"}]}]},
            },
        });
        let mut objects = json!([
            {
                "metadata": {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": spec.to_string()}},
                "spec": spec,
                "status": {"formerParameters": {"17": {"app.jwt": "hush-08"}}, "message": "kept-5: hush-03, hush-07, 11223344"},
            },
            {"data": {"config": spec["postgres"].to_string(), "other": "hush-09"}},
            {"settings": [{"name": "primary_conninfo", "value": "password=hush-10"}, {"name": "jit", "value": "kept-6"}]},
        ]);
        let mut redactor = Redactor::default();
        redactor.withhold(&mut objects);
        redactor.scrub(&mut objects);
        let log = [
            json!({"severity": "STATEMENT", "message": "ALTER ROLE a PASSWORD 'hush-11'", "user": "app"}),
            json!({"severity": "ERROR", "message": "syntax error at hush-12", "user": "app", "sqlstate": "kept-7"}),
            json!({"severity": "DETAIL", "message": "Failed process was running: SELECT 'hush-13'"}),
            json!({"severity": "ERROR", "message": "invalid input syntax: hush-14", "sqlstate": "22P02"}),
            json!({"severity": "LOG", "message": "parameter \"app.jwt\" changed to \"hush-15\""}),
            json!({"severity": "LOG", "message": "kept-8 hush-01"}),
        ];
        let log = log.map(|mut entry| {
            entry["target"] = "postgres".into();
            redactor.log_line(&format!("2030-01-01T00:00:00Z {entry}"))
        });
        let all = format!("{objects} {log:?} {}", redactor.log_line("2030-01-01T00:00:00Z kept-9 hush-05"));
        assert!(!all.contains("hush") && !all.contains("11223344"), "{all}");
        (1..=9).for_each(|number| assert!(all.contains(&format!("kept-{number}")), "kept-{number} in {all}"));
    }
}
