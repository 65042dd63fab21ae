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

use super::windows::Pauses;

/// The most bytes given to the reader at once, since its own buffer grows to that size.
const TAKE_BYTES_MAX: usize = 16 << 10;

/// The reading end of the buffer for one request's body.
pub struct Inbox(Arc<Mutex<Contents>>);

/// The writing end of an inbox. The stream's task holds it, and fills the inbox whether or not the call reads.
pub struct InboxWriter(Weak<Mutex<Contents>>);

/// A request extension with which a call holds back the rest of its body.
#[derive(Clone)]
pub struct BodyWindow(Weak<Mutex<Contents>>);

struct Contents {
    stream: RecvStream,
    /// The oldest unread bytes, kept apart from `newer` so that a body of one frame is never copied.
    oldest: Bytes,
    newer: BytesMut,
    end: Option<End>,
    reader: Option<Waker>,
    pauses: Pauses,
    /// While the body is paused: how much has been read without opening the window.
    withheld_bytes: Option<usize>,
}

#[derive(PartialEq)]
enum End {
    Whole,
    Cut,
}

impl Inbox {
    /// `oldest` is what has been taken from the stream already.
    pub(super) fn of(stream: RecvStream, oldest: Bytes, pauses: Pauses) -> (Self, InboxWriter, BodyWindow) {
        let (newer, end, reader, withheld_bytes) = Default::default();
        let contents = Arc::new(Mutex::new(Contents { stream, oldest, newer, end, reader, pauses, withheld_bytes }));
        let (writer, window) = (InboxWriter(Arc::downgrade(&contents)), BodyWindow(Arc::downgrade(&contents)));
        (Self(contents), writer, window)
    }

    pub fn is_paused(&self) -> bool {
        self.0.lock().withheld_bytes.is_some()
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
                if let Some(withheld_bytes) = &mut contents.withheld_bytes {
                    *withheld_bytes += length;
                    contents.pauses.withhold(length);
                } else {
                    contents.stream.flow_control().release_capacity(length).ok();
                }
                Poll::Ready(Some(Ok(contents.oldest.split_to(length))))
            }
        }
    }

    pub fn is_finished(&self) -> bool {
        let contents = self.0.lock();
        contents.end == Some(End::Whole) && contents.unread_bytes() == 0
    }
}

impl BodyWindow {
    /// Stops opening the stream's window as the body is read, and shrinks new streams' to at most `window_bytes`.
    pub fn pause(&self, window_bytes: usize) {
        let Some(contents) = self.0.upgrade() else { return };
        let contents = &mut *contents.lock();
        contents.withheld_bytes.get_or_insert_with(|| {
            contents.pauses.begin(window_bytes);
            0
        });
    }

    pub fn resume(&self) {
        self.0.upgrade().inspect(|contents| contents.lock().resume());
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

    fn resume(&mut self) {
        if let Some(withheld_bytes) = self.withheld_bytes.take() {
            self.stream.flow_control().release_capacity(withheld_bytes).ok();
            self.pauses.end(withheld_bytes);
        }
    }
}

/// Returns the unread bytes to the flow-control window. Other streams need it, and this one's response may last long.
impl Drop for Contents {
    fn drop(&mut self) {
        self.resume();
        if let unread @ 1.. = self.unread_bytes() {
            self.stream.flow_control().release_capacity(unread).ok();
        }
    }
}
