//! Linearizable reads, by ReadIndex. No clock is trusted: after a read has arrived, a quorum confirms that it has voted
//! in no later term than the leader's. Then no other leader can have committed anything before the read.
//!
//! openraft would have the leader call every follower for each round. Here a follower's request counts as its own
//! confirmation, and the leader calls only as many others as it needs. With three members a round is one message each
//! way.

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use quorate_log::proto::peer::{ReadIndex, TermCheck, reply, request};
use quorate_log::reads::Reads;
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::task::{unless, within};
use quorate_rt::{Lane, Runtime};

use super::reply_sender::ReplySender;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::{Engine, Unavailable};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Once this resolves, the local state holds every write acknowledged anywhere before the call.
    pub async fn linearize(&self) -> Result<(), Unavailable> {
        let (reply_sender, confirmed) = ReplySender::new::<R>();
        let deadline = R::now() + self.shared.config.timing.request();
        match self.shared.reads.lock().as_mut().map(|reads| reads.push(reply_sender, deadline).ok()) {
            Some(None) => return Err(Unavailable::Overloaded),
            Some(Some(true)) => self.shared.wake_after_ready_tasks(|shared| &shared.reads_due),
            _ => {}
        }
        confirmed.await.unwrap_or(Err(Unavailable::Stopped))
    }

    pub(crate) async fn run_reader(self) -> Result<(), Fault> {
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
                    applied.iter().for_each(|applied| shared.release_reads(LogIndex(applied.index)));
                }
                None => drop(within::<R, _>(shared.config.timing.heartbeat / 2, deposed()).await),
            }
        }
    }

    async fn ask_read_index(&self, leader: MemberId) -> Option<LogIndex> {
        if leader == self.shared.id {
            return self.read_index(None).await;
        }
        self.shared.peers.request_prompt_commits();
        let call = self.shared.peers.call(
            leader,
            Lane::Control,
            request::Kind::ReadIndex(ReadIndex { term: self.voted_term().0 }),
        );
        match within::<R, _>(self.shared.config.timing.election, call).await? {
            Ok(reply::Kind::ReadIndex(index)) => Some(LogIndex(index)),
            _ => None,
        }
    }

    /// The latest term in which this member may have voted.
    /// No later vote can have been sent, since each is synced first.
    pub(crate) fn voted_term(&self) -> Term {
        let recorded = self.shared.storage.identity.record().vote.map_or(Term(0), |vote| vote.term());
        Term(recorded.max(self.shared.copy_check.forgotten_term()).0)
    }

    /// The index that a read must wait for, or `None` unless this member leads and a quorum has just confirmed that.
    /// `confirmed_by` is a member that has confirmed already, with the term of its vote.
    pub(crate) async fn read_index(&self, confirmed_by: Option<(MemberId, Term)>) -> Option<LogIndex> {
        let (shared, term) = (&self.shared, self.leading_term()?);
        if shared.status.borrow().applied_term < term {
            // Until a leader has applied an entry of its own term, it does not know how far earlier leaders committed.
            let caught_up = shared.status.wait_until(|status| status.applied_term >= term);
            Box::pin(within::<R, _>(shared.config.timing.election, caught_up)).await?;
        }
        let index = shared.commit_watermark.get();
        // The membership in force is the applied one or the next, and their quorums overlap.
        let mut unheard: Vec<_> = shared.progress.lock().meta.membership.as_ref()?.voters().collect();
        let may_stay_unheard = (unheard.len() - 1) / 2;
        for (confirmed, _) in
            confirmed_by.into_iter().chain([(self.id(), self.voted_term())]).filter(|&(_, voted)| voted <= term)
        {
            unheard.retain(|&voter| voter != confirmed);
        }
        match unheard.len().saturating_sub(may_stay_unheard) {
            0 => Some(index),
            lacking => Box::pin(self.confirm_term_with(lacking, unheard, term)).await.then_some(index),
        }
    }

    /// Whether `count` of `voters` confirm that they have voted in no term after `term`.
    /// It asks those that were quickest last time, and the rest only if one of them fails or is slow.
    async fn confirm_term_with(&self, count: usize, mut voters: Vec<MemberId>, term: Term) -> bool {
        let (shared, timing) = (&self.shared, self.shared.config.timing);
        let mut confirmed = std::mem::take(&mut *shared.quickest.lock());
        voters.sort_by_key(|voter| !confirmed.contains(voter));
        confirmed.clear();
        let ask = |peer| {
            shared
                .peers
                .call(peer, Lane::Control, request::Kind::TermCheck(TermCheck {}))
                .map(move |reply| (peer, reply))
        };
        let mut calls: FuturesUnordered<_> = voters.drain(..count).map(ask).collect();
        while confirmed.len() < count {
            let time_limit = if voters.is_empty() { timing.election } else { timing.heartbeat / 10 };
            match within::<R, _>(time_limit, calls.next()).await.flatten() {
                Some((peer, Ok(reply::Kind::Term(voted)))) if voted <= term.0 => confirmed.push(peer),
                _ if !voters.is_empty() => calls.extend(voters.drain(..).map(ask)),
                Some(_) => {}
                None => return false,
            }
        }
        *shared.quickest.lock() = confirmed;
        true
    }
}
