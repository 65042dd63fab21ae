//! Lets large writes arrive a few at a time. If all arrived at once, each would get a sliver of the network, memory would
//! run out, and most would be refused after much of them had been read.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{Either, select};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::Runtime;
use crate::connection::Connection;
use crate::task::{unless, within};

/// Only a longer request waits for a turn.
pub const UNQUEUED_BYTES_MAX: usize = 16 << 10;
/// A request that takes longer to arrive, or of which nothing comes for this long, goes on without its turn. So slow
/// and stopped clients hold up the others only briefly.
const ARRIVAL_TIME_MAX: Duration = Duration::from_secs(1);
const SILENCE_MAX: Duration = Duration::from_millis(200);
/// The parts of the budget for arriving requests that are for those in their turn, and for those that wait.
const TURN_PARTS: usize = 16;
const WAITING_PARTS: usize = 4;

/// A request of which only the start has been read.
pub trait Upload: Send {
    type Error;

    /// Reads the next part, if there is one, and returns whether more is to come. Cancelling it loses nothing.
    fn read_more(&mut self) -> impl Future<Output = Result<bool, Self::Error>> + Send;
    /// Asks the client to send no more for now, and to begin its next requests with at most `start_bytes`.
    fn pause(&mut self, start_bytes: usize);
    fn resume(&mut self);
}

async fn finish<U: Upload>(upload: &mut U) -> Result<(), U::Error> {
    while upload.read_more().await? {}
    Ok(())
}

#[derive(Debug, PartialEq, Eq)]
pub enum UploadError<E> {
    /// The request's turn did not come in time.
    Overloaded,
    Failed(E),
}

/// A request's turn, which it holds until it is answered.
pub struct Turn {
    _of_connection: Option<OwnedSemaphorePermit>,
    _of_member: OwnedSemaphorePermit,
}

/// One member's queue of large writes.
pub struct UploadQueue {
    arriving_bytes_max: usize,
    turns: Arc<Semaphore>,
    waiting: AtomicUsize,
}

struct Waiting<'a>(&'a AtomicUsize);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}

impl UploadQueue {
    pub fn new(arriving_bytes_max: usize) -> Self {
        let turns = Arc::new(Semaphore::new(arriving_bytes_max / TURN_PARTS));
        Self { arriving_bytes_max, turns, waiting: AtomicUsize::new(0) }
    }

    /// Reads a request of `bytes` when its turn comes, unless that takes longer than `patience`.
    pub async fn receive<R: Runtime, U: Upload>(
        &self,
        upload: &mut U,
        bytes: usize,
        connection: Option<&Connection>,
        patience: Duration,
    ) -> Result<Option<Turn>, UploadError<U::Error>> {
        let mut queued = pin!(self.wait_for_turn(bytes, connection));
        let turn = match queued.as_mut().now_or_never() {
            Some(turn) => turn,
            None => {
                let (waiting, _counted) = (self.waiting.fetch_add(1, Relaxed) + 1, Waiting(&self.waiting));
                upload.pause(self.arriving_bytes_max / WAITING_PARTS / waiting.next_power_of_two());
                // What the client has sent already is read meanwhile, so that it counts against the budget.
                let turn = match select(pin!(within::<R, _>(patience, queued)), pin!(finish(upload))).await {
                    Either::Left((turn, _)) => turn,
                    Either::Right((Ok(()), queued)) => queued.await,
                    Either::Right((Err(error), _)) => return Err(UploadError::Failed(error)),
                };
                let turn = turn.ok_or(UploadError::Overloaded)?;
                upload.resume();
                turn
            }
        };
        let deadline = R::now() + ARRIVAL_TIME_MAX;
        while let Some(has_more) =
            unless(R::sleep_until(deadline.min(R::now() + SILENCE_MAX)), upload.read_more()).await
        {
            if !has_more.map_err(UploadError::Failed)? {
                return Ok(Some(turn));
            }
        }
        drop(turn);
        finish(upload).await.map(|()| None).map_err(UploadError::Failed)
    }

    /// Waits first among the connection's own requests, which may have half of the turns, and then among all.
    async fn wait_for_turn(&self, bytes: usize, connection: Option<&Connection>) -> Turn {
        let share = (self.arriving_bytes_max / TURN_PARTS / 2).min(u32::MAX as usize);
        let take = async |turns: &Arc<Semaphore>| {
            turns.clone().acquire_many_owned(bytes.min(share) as u32).await.expect("no semaphore is ever closed")
        };
        let _of_connection = match connection {
            Some(connection) => Some(take(connection.upload_turns.get_or_init(|| Semaphore::new(share).into())).await),
            None => None,
        };
        Turn { _of_connection, _of_member: take(&self.turns).await }
    }
}
