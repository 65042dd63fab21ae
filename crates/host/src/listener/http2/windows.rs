//! Sizes a connection's flow-control windows while requests on it are paused.
//!
//! A client sends a whole stream window of each new request unasked, and h2 has one size for all streams. So that size
//! shrinks as more requests wait. What they have sent is added to the connection's window, so they hold up no others.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Waker};
use std::time::Duration;

use bytes::Buf;
use h2::server::Connection;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::time::{Sleep, sleep};

pub const STREAM_WINDOW_BYTES: u32 = 4 << 20;
pub const CONNECTION_WINDOW_BYTES: u32 = 16 << 20;
const STREAM_WINDOW_BYTES_MIN: usize = 1 << 10;
/// The windows of all of a connection's paused requests add up to about this.
const PAUSED_BYTES_TARGET: usize = 8 << 20;
/// A request keeps its window in its turn, and a narrower one than this makes it arrive in many costly steps. So the
/// windows may add up to `PAUSED_BYTES_MAX` before they go below it.
const EFFICIENT_WINDOW_BYTES: usize = 64 << 10;
const PAUSED_BYTES_MAX: usize = 32 << 20;
/// The connection's window follows the withheld bytes in steps of this size, up to the maximum.
const WITHHELD_STEP_BYTES: usize = 1 << 20;
const WITHHELD_BYTES_MAX: usize = 1 << 30;
/// The stream window shrinks at once, but grows only at this interval, since each change visits every stream.
const WIDENING_INTERVAL: Duration = Duration::from_secs(1);

/// The paused requests of one connection.
#[derive(Clone, Default)]
pub struct Pauses(Arc<Mutex<PauseCounts>>);

#[derive(Default)]
struct PauseCounts {
    requests: usize,
    /// What has been read of those requests, and not been returned to their windows.
    withheld_bytes: usize,
    /// The stream window that the latest pause calls for, until the connection has seen it.
    wanted_window: Option<u32>,
    connection_task: Option<Waker>,
}

impl Pauses {
    pub fn begin(&self, window_bytes_max: usize) {
        self.change(|counts| {
            counts.requests += 1;
            let shares = counts.requests.next_power_of_two();
            let share = (PAUSED_BYTES_TARGET / shares).max(EFFICIENT_WINDOW_BYTES);
            let share = share.min(PAUSED_BYTES_MAX / shares).min(window_bytes_max);
            counts.wanted_window = Some(share.clamp(STREAM_WINDOW_BYTES_MIN, STREAM_WINDOW_BYTES as usize) as u32);
        });
    }

    pub fn withhold(&self, bytes: usize) {
        self.change(|counts| counts.withheld_bytes += bytes);
    }

    pub fn end(&self, withheld_bytes: usize) {
        self.change(|counts| {
            (counts.requests, counts.withheld_bytes) = (counts.requests - 1, counts.withheld_bytes - withheld_bytes);
        });
    }

    fn change(&self, change: impl FnOnce(&mut PauseCounts)) {
        let mut counts = self.0.lock();
        change(&mut counts);
        counts.connection_task.take().into_iter().for_each(Waker::wake);
    }
}

/// The connection's side of its [`Pauses`].
pub struct Windows {
    pub pauses: Pauses,
    connection_bytes: u32,
    /// The stream window that the client has been told, and the one that it is to be told.
    announced_bytes: u32,
    stream_bytes: u32,
    /// What the latest pause since the last widening has called for.
    recently_wanted: Option<u32>,
    widening: Option<Pin<Box<Sleep>>>,
}

impl Windows {
    pub fn new() -> Self {
        Self {
            pauses: Pauses::default(),
            connection_bytes: CONNECTION_WINDOW_BYTES,
            announced_bytes: STREAM_WINDOW_BYTES,
            stream_bytes: STREAM_WINDOW_BYTES,
            recently_wanted: None,
            widening: None,
        }
    }

    /// Brings the windows up to date. Call it each time that the connection's task wakes.
    pub fn adjust<S: AsyncRead + AsyncWrite + Unpin>(
        &mut self,
        connection: &mut Connection<S, impl Buf>,
        context: &mut Context<'_>,
    ) {
        let (is_any_paused, withheld_bytes, wanted) = {
            let mut counts = self.pauses.0.lock();
            counts.connection_task.get_or_insert_with(|| context.waker().clone());
            (counts.requests > 0, counts.withheld_bytes, counts.wanted_window.take())
        };
        if let Some(wanted) = wanted {
            (self.stream_bytes, self.recently_wanted) = (self.stream_bytes.min(wanted), Some(wanted));
        }
        while self.stream_bytes < STREAM_WINDOW_BYTES
            && self.widening.get_or_insert_with(|| Box::pin(sleep(WIDENING_INTERVAL))).as_mut().poll(context).is_ready()
        {
            let unasked = if is_any_paused { self.stream_bytes } else { STREAM_WINDOW_BYTES };
            (self.stream_bytes, self.widening) = (self.recently_wanted.take().unwrap_or(unasked), None);
        }
        // h2 refuses this until the client has acknowledged the last change, and that wakes the task again.
        if self.announced_bytes != self.stream_bytes && connection.set_initial_window_size(self.stream_bytes).is_ok() {
            self.announced_bytes = self.stream_bytes;
            context.waker().wake_by_ref();
        }
        let extra_bytes = withheld_bytes.min(WITHHELD_BYTES_MAX) / WITHHELD_STEP_BYTES * WITHHELD_STEP_BYTES;
        let connection_bytes = CONNECTION_WINDOW_BYTES + extra_bytes as u32;
        if std::mem::replace(&mut self.connection_bytes, connection_bytes) != connection_bytes {
            connection.set_target_window_size(connection_bytes);
            context.waker().wake_by_ref();
        }
    }
}
