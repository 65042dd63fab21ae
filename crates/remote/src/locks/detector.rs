//! Follows an election, and tells listeners of it.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::locks::detector::{Bulletins, Cursor, Field, Standing};
use quorate_state::locks::queue::Queue;
use tracing::warn;

use super::tenure::queue_of;
use crate::watch::mirror::Update;
use crate::{Client, Error};

#[derive(Default)]
struct Board {
    bulletins: Bulletins,
    /// Why the election is out of sight, if it is.
    loss: Option<Error>,
    cancelled: bool,
    done: bool,
}

/// Clones and listeners share one watch, which ends with the last of them.
#[derive(Clone)]
pub struct Detector<R>(Arc<Shared<R>>);

struct Shared<R> {
    board: Arc<Signal<Board>>,
    unstarted: Mutex<Option<BoxStream<'static, Result<Standing, Error>>>>,
    runtime: PhantomData<R>,
}

impl<R> Drop for Shared<R> {
    fn drop(&mut self) {
        self.board.modify(|board| !std::mem::replace(&mut board.cancelled, true));
    }
}

pub struct Listener<R> {
    detector: Detector<R>,
    cursor: Cursor,
}

impl<R: Runtime> Detector<R> {
    /// It connects on first use.
    pub fn new(client: &Client<R>, name: &str) -> Result<Self, Error> {
        Ok(Self::of(sightings(client, queue_of(name)?)))
    }

    /// An error says that the election is out of sight until the next item.
    pub fn of(sightings: impl Stream<Item = Result<Standing, Error>> + Send + 'static) -> Self {
        let unstarted = Mutex::new(Some(sightings.boxed()));
        Self(Arc::new(Shared { board: Arc::default(), unstarted, runtime: PhantomData }))
    }

    fn start(&self) {
        let Some(sightings) = self.0.unstarted.lock().take() else { return };
        let board = self.0.board.clone();
        R::spawn(async move {
            unless(follow(sightings, &board), board.wait_until(|board| board.cancelled)).await;
            board.modify(|board| !std::mem::replace(&mut board.done, true));
        });
    }

    /// Waits only for the first answer.
    pub async fn standing(&self) -> Result<Standing, Error> {
        self.start();
        let known = |board: &Board| match &board.loss {
            _ if board.cancelled => Some(Err(Error::Invalid("the detector has been cancelled".to_owned()))),
            Some(error) => Some(Err(error.clone())),
            None => board.bulletins.latest().cloned().map(Ok),
        };
        self.0.board.wait_for(known).await
    }

    pub fn listen(&self, wants_contenders: bool) -> Listener<R> {
        self.start();
        Listener { cursor: self.0.board.borrow().bulletins.cursor(wants_contenders), detector: self.clone() }
    }

    pub fn cancel(&self) {
        let never_started = self.0.unstarted.lock().take().is_some();
        self.0.board.modify(|board| {
            (board.cancelled, board.done) = (true, board.done || never_started);
            true
        });
    }

    /// Resolves once it has been cancelled and its watch is closed.
    pub async fn done(&self) {
        self.0.board.wait_until(|board| board.done).await;
    }
}

impl<R: Runtime> Listener<R> {
    /// Gives nothing once the detector is cancelled.
    pub async fn next(&mut self) -> Option<Standing> {
        let news =
            |board: &Board| if board.cancelled { Some(None) } else { board.bulletins.poll(&mut self.cursor).map(Some) };
        self.detector.0.board.wait_for(news).await
    }
}

fn sightings<R: Runtime>(client: &Client<R>, queue: Queue) -> impl Stream<Item = Result<Standing, Error>> + use<R> {
    let state = (client.mirror(queue.start.clone(), queue.end.clone()), Field::new(queue));
    stream::unfold(state, |(mut mirror, mut field)| async move {
        let unreadable = match mirror.next().await {
            Update::Listed(kvs) => field.handle_list(&kvs),
            Update::Changed(kvs) => field.handle_changes(&kvs),
            Update::Lost(error) => return Some((Err(error), (mirror, field))),
        };
        unreadable.iter().for_each(|record| warn!("{record}"));
        Some((Ok(field.standing()), (mirror, field)))
    })
}

async fn follow(mut sightings: BoxStream<'static, Result<Standing, Error>>, board: &Signal<Board>) {
    while let Some(sighting) = sightings.next().await {
        let (loss, standing) = (sighting.as_ref().err().cloned(), sighting.unwrap_or_default());
        board.modify(|board| {
            if let Some(error) = loss.as_ref().filter(|_| board.loss.is_none() && board.bulletins.latest().is_some()) {
                warn!("the leader is unknown: {error}");
            }
            board.loss = loss;
            board.bulletins.publish(standing);
            true
        });
    }
}
