//! A connection's socket, with buffers for received and unsent bytes.

use std::collections::VecDeque;
use std::io;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use quorate_rt::task::within;
use quorate_rt::{Runtime, Socket};
use tokio::io::{AsyncReadExt, AsyncWrite, AsyncWriteExt};

/// The smallest read buffer. It is small because most connections are idle.
const READ_BYTES_MIN: usize = 512;
const READ_BYTES_MAX: usize = 64 << 10;
/// How long closing waits for the client to read the last bytes.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(2);

pub struct BufferedSocket {
    socket: Socket,
    pub input: BytesMut,
    last_read_bytes: usize,
    unsent: VecDeque<Bytes>,
    unsent_bytes: usize,
}

impl BufferedSocket {
    pub fn new(socket: Socket) -> Self {
        Self { socket, input: BytesMut::new(), last_read_bytes: 0, unsent: VecDeque::new(), unsent_bytes: 0 }
    }

    pub fn unsent_bytes(&self) -> usize {
        self.unsent_bytes
    }

    pub fn send(&mut self, bytes: Bytes) {
        self.unsent_bytes += bytes.len();
        self.unsent.extend((!bytes.is_empty()).then_some(bytes));
    }

    /// Reads into `input`, and returns whether any bytes came. `false` means that the input has ended.
    pub fn poll_read(&mut self, context: &mut Context<'_>) -> Poll<bool> {
        // Free an empty buffer that still has the capacity of a large frame.
        if self.input.is_empty() && self.input.try_reclaim(2 * READ_BYTES_MAX) {
            self.input = BytesMut::new();
        }
        self.input.reserve((2 * self.last_read_bytes).clamp(READ_BYTES_MIN, READ_BYTES_MAX));
        self.last_read_bytes = ready!(pin!(self.socket.read_buf(&mut self.input)).poll(context)).unwrap_or(0);
        Poll::Ready(self.last_read_bytes > 0)
    }

    /// Writes the unsent bytes. It is ready once all are written and flushed.
    pub fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while let Some(first) = self.unsent.front_mut() {
            let sent = ready!(Pin::new(&mut self.socket).poll_write(context, first))?;
            if sent == 0 {
                return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
            }
            first.advance(sent);
            self.unsent_bytes -= sent;
            self.unsent.pop_front_if(|first| first.is_empty());
        }
        Pin::new(&mut self.socket).poll_flush(context)
    }

    /// Sends what is left and closes. It reads until the client closes too, since unread bytes would cause a TCP reset
    /// that destroys the last replies.
    pub async fn close<R: Runtime>(mut self) {
        let closing = async {
            std::future::poll_fn(|context| self.poll_send(context)).await?;
            self.socket.shutdown().await?;
            while std::future::poll_fn(|context| self.poll_read(context)).await {
                self.input.clear();
            }
            io::Result::Ok(())
        };
        within::<R, _>(CLOSE_TIMEOUT, closing).await;
    }
}
