//! A watch channel as a stream.

use futures::Stream;
use tokio::sync::watch;

/// The present value, and then the newest at every change.
pub fn changes<T: Clone>(mut receiver: watch::Receiver<T>) -> impl Stream<Item = T> {
    receiver.mark_changed();
    futures::stream::unfold(receiver, async |mut receiver| {
        receiver.changed().await.ok()?;
        let value = receiver.borrow_and_update().clone();
        Some((value, receiver))
    })
}
