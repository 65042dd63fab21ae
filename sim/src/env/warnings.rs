//! Collects the warnings that members log.

use std::cell::RefCell;
use std::io;
use std::sync::LazyLock;

use tracing::subscriber::NoSubscriber;
use tracing::{Dispatch, Level};

/// While a process has only one subscriber, tracing may cache another thread's lack of interest in a line for all.
static SECOND_SUBSCRIBER: LazyLock<Dispatch> = LazyLock::new(|| Dispatch::new(NoSubscriber::new()));

thread_local! {
    static LOGGED: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

struct Collector;

impl io::Write for Collector {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOGGED.with_borrow_mut(|logged| logged.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Runs `script`, and returns its result with the warnings that were logged meanwhile. `--log` shows no line then.
pub async fn during<T>(script: impl Future<Output = T>) -> (T, String) {
    LazyLock::force(&SECOND_SUBSCRIBER);
    let subscriber = tracing_subscriber::fmt().with_max_level(Level::WARN).without_time().with_writer(|| Collector);
    let _guard = tracing::subscriber::set_default(subscriber.finish());
    (script.await, String::from_utf8_lossy(&LOGGED.take()).into_owned())
}
