//! Follows an election, and tells listeners of it.

use std::marker::PhantomData;
use std::sync::Arc;

use futures_util::stream::{self, BoxStream};
use futures_util::{Stream, StreamExt};
use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::unless;
use quorate_state::locks::detector::{Contenders, Cursor, Standing, StandingHistory};
use quorate_state::locks::queue::Queue;
use tracing::warn;

use super::tenure::queue_of;
use crate::watch::mirror::Update;
use crate::{Client, Error};

#[derive(Default)]
struct Published {
    history: StandingHistory,
    /// Why the election cannot be observed at present, if it cannot.
    loss: Option<Error>,
    cancelled: bool,
    done: bool,
}

/// Follows an election. Its clones and listeners share one watch, which ends when the last of them is dropped.
#[derive(Clone)]
pub struct Detector<R>(Arc<Shared<R>>);

struct Shared<R> {
    published: Arc<Signal<Published>>,
    unstarted: Mutex<Option<BoxStream<'static, Result<Standing, Error>>>>,
    runtime: PhantomData<R>,
}

impl<R> Drop for Shared<R> {
    fn drop(&mut self) {
        self.published.modify(|published| !std::mem::replace(&mut published.cancelled, true));
    }
}

/// Receives the changes in a detector's election.
pub struct Listener<R> {
    detector: Detector<R>,
    cursor: Cursor,
}

impl<R: Runtime> Detector<R> {
    /// Creates a detector for the election `name`. It connects on first use.
    pub fn new(client: &Client<R>, name: &str) -> Result<Self, Error> {
        Ok(Self::of(observations(client, queue_of(name)?)))
    }

    /// Creates a detector from a stream of election states.
    /// An error means that the state is unknown until the next item.
    pub fn of(observations: impl Stream<Item = Result<Standing, Error>> + Send + 'static) -> Self {
        let unstarted = Mutex::new(Some(observations.boxed()));
        Self(Arc::new(Shared { published: Arc::default(), unstarted, runtime: PhantomData }))
    }

    fn start(&self) {
        let Some(observations) = self.0.unstarted.lock().take() else { return };
        let published = self.0.published.clone();
        R::spawn(async move {
            unless(follow(observations, &published), published.wait_until(|published| published.cancelled)).await;
            published.modify(|published| !std::mem::replace(&mut published.done, true));
        });
    }

    /// The election's latest known state. It waits only if there has been no answer yet.
    pub async fn standing(&self) -> Result<Standing, Error> {
        self.start();
        let known = |published: &Published| match &published.loss {
            _ if published.cancelled => Some(Err(Error::Invalid("the detector has been cancelled".to_owned()))),
            Some(error) => Some(Err(error.clone())),
            None => published.history.latest().cloned().map(Ok),
        };
        self.0.published.wait_for(known).await
    }

    pub fn listen(&self, wants_contenders: bool) -> Listener<R> {
        self.start();
        Listener { cursor: self.0.published.borrow().history.cursor(wants_contenders), detector: self.clone() }
    }

    pub fn cancel(&self) {
        let never_started = self.0.unstarted.lock().take().is_some();
        self.0.published.modify(|published| {
            (published.cancelled, published.done) = (true, published.done || never_started);
            true
        });
    }

    /// Resolves once the detector has been cancelled and its watch is closed.
    pub async fn done(&self) {
        self.0.published.wait_until(|published| published.done).await;
    }
}

impl<R: Runtime> Listener<R> {
    /// Waits for the next change in the election. Returns `None` once the detector is cancelled.
    pub async fn next(&mut self) -> Option<Standing> {
        let news = |published: &Published| {
            if published.cancelled { Some(None) } else { published.history.poll(&mut self.cursor).map(Some) }
        };
        self.detector.0.published.wait_for(news).await
    }
}

fn observations<R: Runtime>(client: &Client<R>, queue: Queue) -> impl Stream<Item = Result<Standing, Error>> + use<R> {
    let state = (client.mirror(queue.start.clone(), queue.end.clone()), Contenders::new(queue));
    stream::unfold(state, |(mut mirror, mut contenders_seen)| async move {
        let unreadable = match mirror.next().await {
            Update::Listed(kvs) => contenders_seen.handle_list(&kvs),
            Update::Changed(kvs) => contenders_seen.handle_changes(&kvs),
            Update::Lost(error) => return Some((Err(error), (mirror, contenders_seen))),
        };
        unreadable.iter().for_each(|record| warn!("{record}"));
        Some((Ok(contenders_seen.standing()), (mirror, contenders_seen)))
    })
}

async fn follow(mut observations: BoxStream<'static, Result<Standing, Error>>, published: &Signal<Published>) {
    while let Some(observation) = observations.next().await {
        let (loss, standing) = (observation.as_ref().err().cloned(), observation.unwrap_or_default());
        published.modify(|published| {
            if let Some(error) =
                loss.as_ref().filter(|_| published.loss.is_none() && published.history.latest().is_some())
            {
                warn!("the leader is unknown: {error}");
            }
            published.loss = loss;
            published.history.publish(standing);
            true
        });
    }
}
