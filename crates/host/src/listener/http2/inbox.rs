//! What has arrived of a request's body, and waits for the call to read it.
//!
//! h2 keeps each frame apart, at many times the size of a lease's renewal. Here they are joined as they come, and the
//! window opens only as they are read, so the window alone bounds the memory.

use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};

use bytes::{Bytes, BytesMut};
use h2::RecvStream;
use parking_lot::Mutex;
use tonic::Status;

/// The reader's own buffer grows to what it is given at once.
const TAKE_BYTES_MAX: usize = 16 << 10;

pub struct Inbox(Arc<Mutex<Contents>>);

/// The stream's task holds this, and fills the inbox whether or not the call reads.
pub struct InboxWriter(Weak<Mutex<Contents>>);

struct Contents {
    stream: RecvStream,
    /// A body of one frame is never copied.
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
    /// Call it each time that the task wakes, before the call is polled.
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

/// A call may read its requests in a task of its own, which must not wait for ever.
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

/// The connection's other streams need the window, and this one's response may go on for long.
impl Drop for Contents {
    fn drop(&mut self) {
        if let unread @ 1.. = self.unread_bytes() {
            self.stream.flow_control().release_capacity(unread).ok();
        }
    }
}
