//! Bounds the memory of the requests that are still arriving, and of the responses that are not yet taken.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;

use super::{Connection, Node};
use crate::core::error::ApiError;
use crate::engine::env::Runtime;

/// About what a call costs anyway.
pub const UNCOUNTED_BYTES: usize = 2 << 10;
/// A connection that holds less than this is never refused, so stalled clients cannot shut the others out.
const ASSURED_BYTES: usize = 256 << 10;
/// One that holds this part of all the room gets no more.
const SHARES: usize = 4;

#[derive(Clone, Copy)]
pub enum Direction {
    Arriving,
    Unsent,
}

/// The bytes held in each direction, by a server or by one connection.
#[derive(Clone, Debug, Default)]
pub struct Usage(Arc<[AtomicUsize; 2]>);

/// Gives its bytes back when it is dropped.
pub struct Reservation {
    bytes: usize,
    direction: Direction,
    bytes_max: usize,
    all: Usage,
    connection: Usage,
}

impl<R: Runtime> Node<R> {
    /// A handle whose calls count against the connection too.
    pub fn for_connection(&self, connection: Arc<Connection>) -> Self {
        Self(self.0.clone(), Some(connection))
    }

    /// It starts out empty.
    pub fn reservation(&self, direction: Direction) -> Reservation {
        let bytes_max = match direction {
            Direction::Arriving => self.config().arriving_bytes_max,
            Direction::Unsent => self.config().unsent_bytes_max,
        };
        Reservation::new(
            direction,
            bytes_max,
            self.0.usage.clone(),
            self.1.as_ref().map(|connection| connection.usage.clone()).unwrap_or_default(),
        )
    }

    pub fn reserve_to_send(&self, bytes: usize) -> Result<Reservation, ApiError> {
        let mut reservation = self.reservation(Direction::Unsent);
        reservation.grow_to(bytes).map(|()| reservation)
    }
}

impl Reservation {
    pub fn new(direction: Direction, bytes_max: usize, all: Usage, connection: Usage) -> Self {
        Self { bytes: 0, direction, bytes_max, all, connection }
    }

    /// The room is given back with the last view of the bytes.
    pub fn around(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(Counted { bytes, _reservation: self })
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<(), ApiError> {
        let more = bytes.saturating_sub(self.bytes);
        let [all, own] = self.counters().map(|used| used.fetch_add(more, Relaxed));
        let beside_this = own - self.bytes;
        self.bytes += more;
        let fits = all + more <= self.bytes_max && beside_this < self.bytes_max / SHARES;
        if fits || own + more <= ASSURED_BYTES { Ok(()) } else { Err(ApiError::TooManyRequests) }
    }

    fn counters(&self) -> [&AtomicUsize; 2] {
        [&self.all, &self.connection].map(|usage| &usage.0[self.direction as usize])
    }
}

struct Counted<T> {
    bytes: T,
    _reservation: Reservation,
}

impl<T: AsRef<[u8]>> AsRef<[u8]> for Counted<T> {
    fn as_ref(&self) -> &[u8] {
        self.bytes.as_ref()
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.counters().iter().for_each(|used| _ = used.fetch_sub(self.bytes, Relaxed));
    }
}
