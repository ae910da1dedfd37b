//! Memory and threads for bulk data, in bounded amounts.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio::task::JoinError;

use crate::{Error, Result};

/// A buffer that goes back to the system when it is dropped. Only the pages that are written take memory.
///
/// glibc maps a block of over 32 MiB by itself. After it has freed a smaller one, it keeps such blocks for reuse.
pub fn roomy() -> Vec<u8> {
    Vec::with_capacity(33 << 20)
}

/// Runs what takes a core or waits for a disk, off the thread that serves the network.
pub async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    joined(tokio::task::spawn_blocking(work).await)
}

pub fn joined<T>(outcome: Result<Result<T>, JoinError>) -> Result<T> {
    outcome.unwrap_or_else(|_| Err(Error::Local("a transfer was cut short".to_owned())))
}

/// A fixed number of things that take turns, so that a long transfer holds as much memory as a short one.
pub struct Pool<T> {
    idle: Mutex<VecDeque<T>>,
    returned: Notify,
}

impl<T: Default> Pool<T> {
    pub fn new(count: usize, make: impl FnMut() -> T) -> Arc<Self> {
        let idle = Mutex::new(std::iter::repeat_with(make).take(count).collect());
        Arc::new(Self { idle, returned: Notify::new() })
    }

    pub async fn take(self: &Arc<Self>) -> Lease<T> {
        loop {
            let mut returned = std::pin::pin!(self.returned.notified());
            returned.as_mut().enable();
            if let Some(item) = self.idle().pop_front() {
                return Lease { item, pool: Arc::clone(self) };
            }
            returned.await;
        }
    }

    fn idle(&self) -> MutexGuard<'_, VecDeque<T>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Lease<T: Default> {
    item: T,
    pool: Arc<Pool<T>>,
}

impl<T: Default> Drop for Lease<T> {
    fn drop(&mut self) {
        self.pool.idle().push_back(std::mem::take(&mut self.item));
        self.pool.returned.notify_one();
    }
}

impl<T: Default> Deref for Lease<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.item
    }
}

impl<T: Default> DerefMut for Lease<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.item
    }
}

impl AsRef<[u8]> for Lease<Vec<u8>> {
    fn as_ref(&self) -> &[u8] {
        &self.item
    }
}
