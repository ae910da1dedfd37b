//! Memory and threads for bulk data, in bounded amounts.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use tokio::sync::Notify;
use tokio::task::JoinError;

use crate::{Error, Result};

/// Makes every large block go back to the system when it is freed.
///
/// Left to itself, glibc keeps blocks of any size that it has once freed, for each thread that used one: an agent at
/// rest would go on holding several of zstd's windows.
pub fn return_large_blocks() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    #[allow(unsafe_code)]
    {
        use std::ffi::c_int;
        const M_MMAP_THRESHOLD: c_int = -3;
        unsafe extern "C" {
            fn mallopt(parameter: c_int, value: c_int) -> c_int;
        }
        // SAFETY: it takes no pointer, and only changes where later blocks come from.
        unsafe { mallopt(M_MMAP_THRESHOLD, 1 << 20) };
    }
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
    idle: Mutex<Vec<T>>,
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
            if let Some(item) = self.idle().pop() {
                return Lease { item, pool: Arc::clone(self) };
            }
            returned.await;
        }
    }

    fn idle(&self) -> MutexGuard<'_, Vec<T>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub struct Lease<T: Default> {
    item: T,
    pool: Arc<Pool<T>>,
}

impl<T: Default> Drop for Lease<T> {
    fn drop(&mut self) {
        self.pool.idle().push(std::mem::take(&mut self.item));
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
