//! The request to end.

use tokio::sync::watch;

/// Turns true when the operator is to finish what it is doing, and end.
pub type Stop = watch::Receiver<bool>;

pub async fn stopped(stop: &Stop) {
    let _or_nobody_is_left_to_ask = stop.clone().wait_for(|stop| *stop).await.map(drop);
}
