//! Paces a connection's reading, and closes a connection whose client has stopped reading its responses.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::Instant;

use super::bodies::Unsent;
use super::stall::Stall;

/// A connection yields after reading this much, so that its calls get to run.
/// That bounds the queued frames and cancelled calls, without refusing any client.
const READ_BYTES_PER_YIELD: usize = 128 << 10;
/// While the socket's send buffer is full, a client may send only this much more than half of what it reads.
/// A frame can call for an answer that flow control does not cover.
const READ_AHEAD_BYTES_MAX: usize = 1 << 20;

/// The reads and writes since the connection's task last woke.
#[derive(Default)]
struct BytesSinceYield {
    read_bytes_max: usize,
    read_bytes: usize,
    written_bytes: usize,
    was_read_put_off: bool,
    was_socket_full: bool,
}

#[derive(Clone)]
pub(super) struct Throttle(Arc<Shared>);

struct Shared {
    turn: Mutex<BytesSinceYield>,
    last_heard: Mutex<Instant>,
}

impl Throttle {
    pub fn new() -> Self {
        let turn = BytesSinceYield { read_bytes_max: READ_BYTES_PER_YIELD, ..BytesSinceYield::default() };
        Self(Arc::new(Shared { turn: Mutex::new(turn), last_heard: Mutex::new(Instant::now()) }))
    }

    pub fn around<S>(&self, socket: S) -> Throttled<S> {
        Throttled { socket, throttle: self.clone() }
    }

    pub fn last_heard(&self) -> Instant {
        *self.0.last_heard.lock()
    }

    /// Runs the connection that uses the throttled socket. Returns `None` if the client stalls.
    pub async fn drive<F: Future>(&self, stall_timeout: Duration, unsent: &Unsent, connection: F) -> Option<F::Output> {
        let (mut connection, mut stall, mut lead_bytes) = (pin!(connection), Stall::after(stall_timeout), 0);
        std::future::poll_fn(|context| {
            if let Poll::Ready(output) = connection.as_mut().poll(context) {
                return Poll::Ready(Some(output));
            }
            let mut next = self.0.turn.lock();
            let turn = std::mem::take(&mut *next);
            lead_bytes = (lead_bytes + turn.read_bytes).saturating_sub(turn.written_bytes / 2);
            if !turn.was_socket_full {
                lead_bytes = 0;
            }
            if lead_bytes < READ_AHEAD_BYTES_MAX {
                next.read_bytes_max = READ_BYTES_PER_YIELD;
                if turn.was_read_put_off {
                    context.waker().wake_by_ref();
                }
            }
            if turn.written_bytes > 0 || !turn.was_socket_full {
                stall.note_progress();
            }
            while turn.was_socket_full && stall.poll(context).is_ready() {
                if unsent.is_any() {
                    return Poll::Ready(None);
                }
            }
            Poll::Pending
        })
        .await
    }
}

pub(super) struct Throttled<S> {
    socket: S,
    throttle: Throttle,
}

impl<S: AsyncRead + Unpin> AsyncRead for Throttled<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        let Self { socket, throttle } = self.get_mut();
        let (mut turn, before) = (throttle.0.turn.lock(), into.filled().len());
        if turn.read_bytes >= turn.read_bytes_max {
            // No waker is registered here, since `drive` wakes the task.
            turn.was_read_put_off = true;
            return Poll::Pending;
        }
        ready!(Pin::new(socket).poll_read(context, into))?;
        turn.read_bytes += into.filled().len() - before;
        *throttle.0.last_heard.lock() = Instant::now();
        Poll::Ready(Ok(()))
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for Throttled<S> {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let polled = Pin::new(&mut self.socket).poll_write(context, data);
        let mut turn = self.throttle.0.turn.lock();
        match polled {
            Poll::Ready(Ok(written)) => turn.written_bytes += written,
            _ => turn.was_socket_full = true,
        }
        polled
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
