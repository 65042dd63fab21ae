//! Bounds the memory held by requests that are still arriving, and by responses that clients have not yet read.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use quorate_log::memory::admission::{HeldBytes, NoMemory};

/// Messages up to this size need no reservation, since a call costs about this much memory anyway.
pub const UNCOUNTED_BYTES: usize = 2 << 10;
/// What memory is held for: a request that is arriving, or a response that is not yet sent.
#[derive(Clone, Copy)]
pub enum Direction {
    Arriving,
    Unsent,
}

/// The bytes held in each direction, by a server or by one connection.
#[derive(Clone, Debug, Default)]
pub struct Usage(Arc<[AtomicUsize; 2]>);

/// The memory that one message holds against a server's budget. Dropping the reservation releases it.
pub struct Reservation {
    bytes: usize,
    direction: Direction,
    bytes_max: usize,
    all: Usage,
    connection: Usage,
}

impl Reservation {
    pub fn new(direction: Direction, bytes_max: usize, all: Usage, connection: Usage) -> Self {
        Self { bytes: 0, direction, bytes_max, all, connection }
    }

    /// Attaches the reservation to `bytes`, so that it is released when the last view of them is dropped.
    pub fn around(self, bytes: impl AsRef<[u8]> + Send + 'static) -> Bytes {
        Bytes::from_owner(Counted { bytes, _reservation: self })
    }

    pub fn grow_to(&mut self, bytes: usize) -> Result<(), NoMemory> {
        let more = bytes.saturating_sub(self.bytes);
        let [by_process, by_connection] = self.counters().map(|used| used.fetch_add(more, Relaxed) + more);
        self.bytes += more;
        HeldBytes { by_message: self.bytes, by_connection, by_process }.admit(self.bytes_max)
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

/// One server's memory budgets for requests and responses, and how much of them its connections hold.
#[derive(Clone)]
pub struct Reservations {
    pub arriving_bytes_max: usize,
    pub unsent_bytes_max: usize,
    pub usage: Usage,
}

impl Reservations {
    /// Opens a reservation of zero bytes. `connection` is the usage of the call's connection, if it has one.
    pub fn open(&self, direction: Direction, connection: Option<&Usage>) -> Reservation {
        let bytes_max = match direction {
            Direction::Arriving => self.arriving_bytes_max,
            Direction::Unsent => self.unsent_bytes_max,
        };
        Reservation::new(direction, bytes_max, self.usage.clone(), connection.cloned().unwrap_or_default())
    }

    pub fn reserve_to_send(&self, bytes: usize, connection: Option<&Usage>) -> Result<Reservation, NoMemory> {
        let mut reservation = self.open(Direction::Unsent, connection);
        reservation.grow_to(bytes).map(|()| reservation)
    }
}
