//! Tasks and time from tokio.

use std::sync::LazyLock;
use std::time::{Duration, Instant, UNIX_EPOCH};

use quorate_rt::{Runtime, ThreadSpawner};

static ORIGIN: LazyLock<Instant> = LazyLock::new(Instant::now);
const HEAD_START: Duration = Duration::from_secs(24 * 3600);
/// The cap on deadlines, since a later time might overflow an `Instant`.
const NEVER: Duration = Duration::from_secs(1 << 40);

/// The production runtime, on tokio and the system's clocks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Tokio;

impl Runtime for Tokio {
    type Sleep = tokio::time::Sleep;

    fn now() -> Duration {
        HEAD_START + ORIGIN.elapsed()
    }

    fn wall_clock() -> Duration {
        UNIX_EPOCH.elapsed().unwrap_or_default()
    }

    fn sleep_until(deadline: Duration) -> Self::Sleep {
        tokio::time::sleep_until((*ORIGIN + deadline.saturating_sub(HEAD_START).min(NEVER)).into())
    }

    fn spawn(task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }

    fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> impl Future<Output = T> + Send {
        let running = tokio::task::spawn_blocking(work);
        async move {
            match running.await.map_err(|error| error.try_into_panic()) {
                Ok(output) => output,
                Err(Ok(panic)) => std::panic::resume_unwind(panic),
                // The runtime is shutting down, and is about to drop this task too.
                Err(Err(_)) => std::future::pending().await,
            }
        }
    }

    fn thread_spawner() -> Option<ThreadSpawner> {
        crate::workers::thread_spawner()
    }

    fn random() -> u64 {
        rand::random()
    }
}
