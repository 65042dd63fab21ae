//! Buffers the part of a request's body that has arrived, until the call reads it.
//!
//! h2 stores each frame separately, at many times the size of a lease renewal. Here frames are joined as they arrive,
//! and the flow-control window opens only as they are read, so the window alone bounds the memory.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use parking_lot::Mutex;
use tonic::Status;

/// The most bytes given to the reader at once, since its own buffer grows to that size.
const TAKE_BYTES_MAX: usize = 16 << 10;

/// The reading end of the buffer for one request's body.
pub struct Inbox(Arc<Mutex<Contents>>);

/// The writing end of an inbox. The stream's task holds it, and fills the inbox whether or not the call reads.
pub struct InboxWriter(Weak<Mutex<Contents>>);

struct Contents {
    stream: RecvStream,
    /// The oldest unread bytes, kept apart from `newer` so that a body of one frame is never copied.
    oldest: Bytes,
    newer: BytesMut,
    end: Option<End>,
    reader: Option<Waker>,
}

#[derive(PartialEq)]
enum End {
    Whole,
    Cut,
}

impl Inbox {
    pub(super) fn of(stream: RecvStream) -> (Self, InboxWriter) {
        let contents = Contents { stream, oldest: Bytes::new(), newer: BytesMut::new(), end: None, reader: None };
        let contents = Arc::new(Mutex::new(contents));
        let writer = InboxWriter(Arc::downgrade(&contents));
        (Self(contents), writer)
    }

    pub fn poll_take(&self, context: &Context<'_>) -> Poll<Option<Result<Bytes, Status>>> {
        let contents = &mut *self.0.lock();
        if contents.oldest.is_empty() {
            contents.oldest = std::mem::take(&mut contents.newer).freeze();
        }
        match (contents.oldest.len().min(TAKE_BYTES_MAX), &contents.end) {
            (0, Some(End::Whole)) => Poll::Ready(None),
            (0, Some(End::Cut)) => Poll::Ready(Some(Err(Status::cancelled("quorate: the call has ended")))),
            (0, None) => {
                contents.reader = Some(context.waker().clone());
                Poll::Pending
            }
            (length, _) => {
                contents.stream.flow_control().release_capacity(length).ok();
                Poll::Ready(Some(Ok(contents.oldest.split_to(length))))
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        let contents = self.0.lock();
        contents.end == Some(End::Whole) && contents.unread_bytes() == 0
    }
}

impl InboxWriter {
    /// Moves newly arrived data into the inbox. Call it each time that the task wakes, before the call is polled.
    pub fn fill(&self, context: &mut Context<'_>) {
        let Some(contents) = self.0.upgrade() else { return };
        let contents = &mut *contents.lock();
        while contents.end.is_none()
            && let Poll::Ready(data) = contents.stream.poll_data(context)
        {
            match data {
                Some(Ok(data)) if contents.unread_bytes() == 0 => contents.oldest = data,
                Some(Ok(data)) => contents.newer.extend_from_slice(&data),
                Some(Err(_)) => contents.end = Some(End::Cut),
                None => contents.end = Some(End::Whole),
            }
            if let Some(reader) = contents.reader.take().filter(|reader| !reader.will_wake(context.waker())) {
                reader.wake();
            }
        }
    }
}

/// Ends the body, since a call may read it in a separate task, which must not wait for ever.
impl Drop for InboxWriter {
    fn drop(&mut self) {
        if let Some(contents) = self.0.upgrade() {
            let mut contents = contents.lock();
            contents.end.get_or_insert(End::Cut);
            contents.reader.take().into_iter().for_each(Waker::wake);
        }
    }
}

impl Contents {
    fn unread_bytes(&self) -> usize {
        self.oldest.len() + self.newer.len()
    }
}

/// Returns the unread bytes to the flow-control window. Other streams need it, and this one's response may last long.
impl Drop for Contents {
    fn drop(&mut self) {
        if let unread @ 1.. = self.unread_bytes() {
            self.stream.flow_control().release_capacity(unread).ok();
        }
    }
}
