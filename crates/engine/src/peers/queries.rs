//! Lets the layer above the engine send a query to the same layer on another member, outside the log.

use std::time::Duration;

use bytes::Bytes;
use quorate_log::MemberId;
use quorate_log::proto::peer::{reply, request};
use quorate_rt::task::within;
use quorate_rt::{Lane, Runtime};
use tokio::sync::{Mutex, mpsc, oneshot};

use crate::Engine;
use crate::machine::StateMachine;

type PeerQuery = (Bytes, oneshot::Sender<Bytes>);

/// The most queries that may wait for an answer. Further queries are dropped.
const WAITING_MAX: usize = 64;

pub struct PeerQueries {
    asked: mpsc::Sender<PeerQuery>,
    waiting: Mutex<mpsc::Receiver<PeerQuery>>,
}

impl Default for PeerQueries {
    fn default() -> Self {
        let (asked, waiting) = mpsc::channel(WAITING_MAX);
        Self { asked, waiting: Mutex::new(waiting) }
    }
}

impl PeerQueries {
    pub(crate) async fn answer(&self, query: Bytes) -> Option<reply::Kind> {
        let (answer, answered) = oneshot::channel();
        self.asked.try_send((query, answer)).ok()?;
        answered.await.ok().map(reply::Kind::Answer)
    }
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub async fn ask(&self, peer: MemberId, query: Bytes, time_limit: Duration) -> Option<Bytes> {
        let call = self.shared.peers.call(peer, Lane::Control, request::Kind::PeerQuery(query));
        if let Ok(reply::Kind::Answer(answer)) = within::<R, _>(time_limit, call).await? { Some(answer) } else { None }
    }

    /// Waits for a peer's next query, and returns it with the sender for its answer. Dropping that declines the query.
    pub async fn next_peer_query(&self) -> PeerQuery {
        self.shared.peer_queries.waiting.lock().await.recv().await.expect("the sender lives as long as the receiver")
    }
}
