//! Waiting, with a deadline that only a hang should reach.

use std::panic::Location;
use std::time::Duration;

pub const TIMEOUT: Duration = Duration::from_secs(90);
pub const POLL_INTERVAL: Duration = Duration::from_millis(20);

#[track_caller]
pub fn in_time<T>(what: &str, future: impl Future<Output = T>) -> impl Future<Output = T> {
    let caller = Location::caller();
    async move {
        let outcome = tokio::time::timeout(TIMEOUT, future).await;
        outcome.unwrap_or_else(|_| panic!("{caller}: waited {TIMEOUT:?} for {what}"))
    }
}

/// Retries `attempt` until it returns `Some`. Panics at the deadline.
#[track_caller]
pub fn eventually<T>(what: &str, mut attempt: impl AsyncFnMut() -> Option<T>) -> impl Future<Output = T> {
    in_time(what, async move {
        loop {
            match attempt().await {
                Some(found) => return found,
                None => tokio::time::sleep(POLL_INTERVAL).await,
            }
        }
    })
}

#[track_caller]
pub fn until(what: &str, mut holds: impl FnMut() -> bool) -> impl Future<Output = ()> {
    eventually(what, async move || holds().then_some(()))
}
