//! Gathers a connection's writes. HTTP/2 flushes after nearly every frame, and the system calls would cost more
//! than the requests.

use std::io;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytes::{Buf, BytesMut};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

/// The size of the buffer. A write that would exceed it first sends the buffered bytes to the socket.
const BUFFER_BYTES_MAX: usize = 64 << 10;

struct Buffered<S> {
    socket: S,
    unsent: BytesMut,
}

/// A socket whose flushes are deferred until the end of each poll of its connection.
pub struct WriteBuffer<S>(Arc<Mutex<Buffered<S>>>);

/// Runs the connection that `connect` builds on the socket, and sends what it has written after each poll.
pub async fn drive<S: AsyncWrite + Unpin, F: Future>(
    socket: S,
    connect: impl FnOnce(WriteBuffer<S>) -> F,
) -> io::Result<F::Output> {
    let buffered = Arc::new(Mutex::new(Buffered { socket, unsent: BytesMut::new() }));
    let mut connection = pin!(connect(WriteBuffer(buffered.clone())));
    let output = std::future::poll_fn(|context| {
        let polled = connection.as_mut().poll(context);
        match buffered.lock().poll_send(context) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
            _ => polled.map(Ok),
        }
    })
    .await?;
    std::future::poll_fn(|context| buffered.lock().poll_send(context)).await.map(|()| output)
}

impl<S: AsyncWrite + Unpin> Buffered<S> {
    fn poll_send(&mut self, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        while !self.unsent.is_empty() {
            match ready!(Pin::new(&mut self.socket).poll_write(context, &self.unsent))? {
                0 => return Poll::Ready(Err(io::ErrorKind::WriteZero.into())),
                sent => self.unsent.advance(sent),
            }
        }
        Pin::new(&mut self.socket).poll_flush(context)
    }
}

impl<S: AsyncRead + Unpin> AsyncRead for WriteBuffer<S> {
    fn poll_read(self: Pin<&mut Self>, context: &mut Context<'_>, into: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0.lock().socket).poll_read(context, into)
    }
}

impl<S: AsyncWrite + Unpin> AsyncWrite for WriteBuffer<S> {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context<'_>, data: &[u8]) -> Poll<io::Result<usize>> {
        let mut buffered = self.0.lock();
        if buffered.unsent.len() + data.len() > BUFFER_BYTES_MAX {
            ready!(buffered.poll_send(context))?;
            if data.len() > BUFFER_BYTES_MAX / 2 {
                return Pin::new(&mut buffered.socket).poll_write(context, data);
            }
        }
        buffered.unsent.extend_from_slice(data);
        Poll::Ready(Ok(data.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        let mut buffered = self.0.lock();
        ready!(buffered.poll_send(context))?;
        Pin::new(&mut buffered.socket).poll_shutdown(context)
    }
}
