//! Linearizable reads, by ReadIndex. No clock is trusted: the leader hears from a quorum after the read arrives.

use openraft::ReadPolicy;
use tokio::sync::oneshot;

use super::env::{Lane, Runtime};
use super::fault::Fault;
use super::machine::StateMachine;
use super::task::{unless, within};
use super::{Engine, Unavailable};
use crate::core::proto::peer::{ReadIndex, reply, request};
use crate::core::reads::Reads;
use crate::core::{LogIndex, MemberId};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Once this resolves, the local state holds every write acknowledged anywhere before the call.
    pub async fn linearize(&self) -> Result<(), Unavailable> {
        let (waiter, confirmed) = oneshot::channel();
        let deadline = R::now() + self.shared.config.timing.request();
        let queued = self.shared.reads.lock().as_mut().map(|reads| reads.push(waiter, deadline).is_ok());
        if queued == Some(false) {
            return Err(Unavailable::Overloaded);
        }
        self.shared.reads_due.notify_one();
        confirmed.await.unwrap_or(Err(Unavailable::Stopped))
    }

    pub(super) async fn run_reader(self) -> Result<(), Fault> {
        let shared = &self.shared;
        loop {
            let (term, leader) = shared.status.wait_for(|status| Some((status.term, status.leader?))).await;
            if !shared.reads.lock().as_mut().is_some_and(Reads::begin_round) {
                shared.reads_due.notified().await;
                continue;
            }
            let deposed = || shared.status.wait_until(|status| (status.term, status.leader) != (term, Some(leader)));
            match unless(deposed(), self.ask_read_index(leader)).await.flatten() {
                Some(index) => {
                    shared.reads.lock().iter_mut().for_each(|reads| reads.handle_read_index(index));
                    let applied = shared.progress.lock().meta.last;
                    applied.iter().for_each(|applied| shared.release_reads(applied.index));
                }
                None => drop(within::<R, _>(shared.config.timing.heartbeat / 2, deposed()).await),
            }
        }
    }

    async fn ask_read_index(&self, leader: MemberId) -> Option<LogIndex> {
        if leader == self.shared.id {
            return self.read_index().await;
        }
        let call = self.shared.peers.call(leader, Lane::Control, request::Kind::ReadIndex(ReadIndex {}));
        match within::<R, _>(self.shared.config.timing.election, call).await? {
            Ok(reply::Kind::ReadIndex(index)) => Some(index),
            _ => None,
        }
    }

    /// Nothing, unless this member leads and a quorum has just said so.
    pub(super) async fn read_index(&self) -> Option<LogIndex> {
        let linearizer = self.raft.get_read_linearizer(ReadPolicy::ReadIndex).await.ok()?;
        Some(linearizer.read_log_id().index())
    }
}
