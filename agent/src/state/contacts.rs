//! When each of the cluster's other pods was last heard from.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use howdah_quorum::Instance;

/// More than any cluster has pods, and has lately had.
const MOST_CONTACTS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Who {
    Instance(Instance),
    /// By the name of its pod.
    Pooler(String),
}

/// The news since it was last taken.
#[derive(Clone, Default)]
pub struct Contacts(Arc<Mutex<BTreeMap<IpAddr, (Who, Instant)>>>);

impl Contacts {
    pub fn note(&self, address: IpAddr, who: Who) {
        let mut news = self.news();
        if news.len() < MOST_CONTACTS {
            news.insert(address, (who, Instant::now()));
        }
    }

    pub fn take(&self) -> BTreeMap<IpAddr, (Who, Instant)> {
        std::mem::take(&mut self.news())
    }

    fn news(&self) -> MutexGuard<'_, BTreeMap<IpAddr, (Who, Instant)>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
