//! Elects at once when the leader's process is seen to be gone.
//!
//! A follower takes it for gone when their connection has broken and a heartbeat is overdue as well. It then asks the
//! other voters whether they see the same. Asking changes nothing, so a leader that a quorum hears keeps its place.

use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use openraft::raft::TransferLeaderRequest;
use tracing::info;

use super::Engine;
use super::env::{Event, Lane, Runtime};
use super::fault::Fault;
use super::machine::StateMachine;
use super::task::within;
use crate::core::MemberId;
use crate::core::proto::peer::{Ballot, BallotResult, reply, request};
use crate::core::proto::raft::{LogId, Vote};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(super) async fn run_failover(self) -> Result<(), Fault> {
        let (shared, timing) = (&self.shared, self.shared.config.timing);
        loop {
            shared.link_lost.notified().await;
            // Beyond an election timeout, the ordinary election takes over.
            let lost_at = R::now();
            let is_in_doubt = |leader: &Vote| {
                shared.peers.was_lost_since(leader.member, lost_at - timing.heartbeat)
                    && R::now() < lost_at + timing.election
                    && !self.heard_since(lost_at + timing.heartbeat)
            };
            while let Some(leader) = self.followed().filter(is_in_doubt) {
                // If the process is gone, this breaks the link again, whatever frames of its were still on their way.
                self.greet(leader.member, false);
                R::sleep(timing.heartbeat / 4).await;
                if self.is_gone(leader) && !shared.is_repairing() {
                    self.succeed(leader).await;
                }
            }
        }
    }

    fn heard_since(&self, time: Duration) -> bool {
        *self.shared.last_contact.lock() > time
    }

    fn followed(&self) -> Option<Vote> {
        self.shared.storage.identity.record().vote.filter(|vote| vote.won && vote.member != self.id())
    }

    fn is_gone(&self, leader: Vote) -> bool {
        let overdue = !self.heard_since(R::now() - self.shared.config.timing.heartbeat * 3 / 2);
        overdue && self.followed() == Some(leader) && self.shared.peers.is_cut_off(leader.member)
    }

    async fn succeed(&self, leader: Vote) {
        let (shared, heartbeat) = (&self.shared, self.shared.config.timing.heartbeat);
        let voters: Vec<MemberId> = self.raft.voter_ids().collect();
        let survivors = || voters.iter().copied().filter(|&id| id != leader.member);
        let Some(rank) = survivors().position(|id| id == self.id()) else { return };
        // All see the leader go at the same moment, and would split the vote.
        R::sleep(heartbeat / 2 * rank as u32).await;
        if !self.is_gone(leader) || R::now() < *shared.last_vote.lock() + heartbeat {
            return;
        }
        let vote = Some(Vote { term: leader.term + 1, member: self.id(), won: false });
        let ballot =
            Ballot { vote, last: shared.storage.wal.log().last(), trial: true, hand_over: false, leader_gone: true };
        let ask = |peer| shared.peers.call(peer, Lane::Control, request::Kind::Ballot(ballot));
        let replies: FuturesUnordered<_> = survivors().filter(|&id| id != self.id()).map(ask).collect();
        let grants = replies
            .filter(|reply| std::future::ready(matches!(reply, Ok(reply::Kind::Ballot(result)) if result.granted)));
        let needed = voters.len() / 2;
        if within::<R, _>(heartbeat, grants.take(needed).count()).await == Some(needed) && self.is_gone(leader) {
            info!("the leader {:x} is gone, so an election is called at once", leader.member);
            R::observe(Event::FastElection);
            // As if the leader had asked for it, which is the one election that its followers do not wait out.
            self.raft.handle_transfer_leader(TransferLeaderRequest::new(leader.into(), self.id(), None)).await.ok();
        }
    }

    pub(super) fn answer_leader_gone(&self, ballot: Ballot) -> Option<reply::Kind> {
        let (leader, last) = (self.followed()?, self.shared.storage.wal.log().last());
        let rank = |id: Option<LogId>| id.map(|id| (id.term, id.index));
        let granted = self.is_gone(leader) && ballot.vote?.term == leader.term + 1 && rank(ballot.last) >= rank(last);
        if granted {
            *self.shared.last_vote.lock() = R::now();
        }
        Some(reply::Kind::Ballot(BallotResult { vote: Some(leader), last, granted }))
    }
}
