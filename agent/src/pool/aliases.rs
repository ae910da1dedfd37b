//! The names by which PgBouncer knows databases.
//!
//! It can pass on only those startup options that PostgreSQL reports back. So each database with each set of other
//! options gets a name, and thereby pools, of its own. No alias is the name of PgBouncer's console.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use super::wire::{Parameters, Startup};

/// PgBouncer sets these itself, whenever it gives a client a connection.
const TRACKED: [&str; 6] =
    ["application_name", "client_encoding", "datestyle", "intervalstyle", "standard_conforming_strings", "timezone"];
/// Beyond this many, those that no client has are forgotten.
const REMEMBERED: usize = 256;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Target {
    pub database: Vec<u8>,
    pub options: Parameters,
}

impl Target {
    /// Leaves in `startup` what PgBouncer deals with.
    pub fn take(database: Vec<u8>, startup: &mut Startup) -> Self {
        let stays = |name: &[u8]| {
            name.starts_with(b"_pq_.") || TRACKED.iter().any(|tracked| tracked.as_bytes().eq_ignore_ascii_case(name))
        };
        let mut options: Parameters = startup.parameters.extract_if(.., |(name, _)| !stays(name)).collect();
        // Go's drivers send them in any order.
        options.sort_by_key(|(name, _)| name.to_ascii_lowercase());
        Self { database, options }
    }
}

/// It can be looked up for as long as someone holds it.
pub type Alias = Arc<str>;

#[derive(Default)]
pub struct Aliases(Mutex<Tables>);

#[derive(Default)]
struct Tables {
    targets: BTreeMap<Alias, Target>,
    /// The name that the next client of each target gets.
    current: BTreeMap<Target, String>,
    count: u64,
}

impl Aliases {
    fn tables(&self) -> MutexGuard<'_, Tables> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn of(&self, target: Target) -> Alias {
        let Tables { targets, current, count } = &mut *self.tables();
        if let Some((alias, _)) = current.get(&target).and_then(|name| targets.get_key_value(name.as_str())) {
            return alias.clone();
        }
        if targets.len() >= REMEMBERED {
            targets.retain(|alias, _| Arc::strong_count(alias) > 1);
            current.retain(|_, name| targets.contains_key(name.as_str()));
        }
        *count += 1;
        // PgBouncer takes 63 bytes, and its log shows them.
        let name = format!("{:.40}#{count}", target.database.escape_ascii().to_string());
        let alias = Alias::from(name.as_str());
        targets.insert(alias.clone(), target.clone());
        current.insert(target, name);
        alias
    }

    pub fn target(&self, alias: &str) -> Option<Target> {
        self.tables().targets.get(alias).cloned()
    }

    pub fn all_of(&self, database: &[u8]) -> Vec<Alias> {
        self.tables().targets.iter().filter(|(_, it)| it.database == database).map(|(alias, _)| alias.clone()).collect()
    }

    /// PgBouncer would tell the next client of a failed login, even if the database has been made meanwhile.
    pub fn renew(&self, alias: &str) {
        self.tables().current.retain(|_, name| name != alias);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_order_of_different_options_makes_no_other_pool() {
        let target = |options: [(&str, &str); 3]| {
            let parameters = options.map(|(name, value)| (name.into(), value.into())).into();
            Target::take(vec![], &mut Startup { version: 0, parameters })
        };
        let first = target([("b", "1"), ("a", "1"), ("b", "2")]);
        assert_eq!(first, target([("a", "1"), ("b", "1"), ("b", "2")]));
        assert_ne!(first, target([("a", "1"), ("b", "2"), ("b", "1")]));
    }

    #[test]
    fn clients_share_an_alias_that_outlasts_any_number_of_others() {
        let (aliases, target) = (Aliases::default(), |n: usize| Target { database: vec![b'd'; n], options: vec![] });
        let held = aliases.of(target(1));
        for n in 2..REMEMBERED * 3 {
            assert!(aliases.of(target(n)).len() < 64 && aliases.tables().targets.len() <= REMEMBERED);
        }
        assert_eq!(aliases.of(target(1)), held);
        aliases.renew(&held);
        assert_ne!(aliases.of(target(1)), held);
        assert_eq!(aliases.target(&held), Some(target(1)));
    }
}
