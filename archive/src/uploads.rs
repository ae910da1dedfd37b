//! The memory that uploads of WAL share.

use std::sync::{Arc, Mutex, PoisonError, Weak};

use crate::buffer::Pool;
use crate::envelope::{Packer, roomy};

/// How many segments of a repository are in transfer at once.
pub(crate) const TRANSFERS: usize = 4;
const PACKERS: usize = 2;
/// What repeats in WAL lies close together. A window of 256 KiB stays in the CPU's cache, and costs at most 2% in size.
const WINDOW_LOG: u32 = 18;

pub(crate) struct Packing {
    pub buffers: Arc<Pool<Vec<u8>>>,
    pub packers: Arc<Pool<Packer>>,
}

/// Memory that passes from one upload to the next while there is a backlog, and is freed after the last.
#[derive(Default)]
pub(crate) struct UploadBuffers(Mutex<Weak<Packing>>);

impl UploadBuffers {
    pub fn open(&self) -> Arc<Packing> {
        let mut shared = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let packing = shared.upgrade().unwrap_or_else(|| {
            let packers = Pool::new(PACKERS, || Packer::new(Some(WINDOW_LOG)));
            Arc::new(Packing { buffers: Pool::new(TRANSFERS, roomy), packers })
        });
        *shared = Arc::downgrade(&packing);
        packing
    }
}
