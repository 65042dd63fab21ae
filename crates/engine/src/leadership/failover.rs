//! Carries out a [`Failover`] when the connection to the leader breaks.

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use quorate_log::leadership::{Failover, LeaderLink};
use quorate_log::proto::peer::{RequestVote, RequestVoteReply, reply, request};
use quorate_log::proto::raft::Vote;
use quorate_rt::task::within;
use quorate_rt::{Event, Lane, Runtime};
use tracing::info;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(crate) async fn run_failover(self) -> Result<(), Fault> {
        let (shared, timing) = (&self.shared, self.shared.config.timing);
        loop {
            shared.link_lost.notified().await;
            let lost_at = R::now();
            let is_in_doubt = |link: &LeaderLink| {
                shared.peers.was_lost_since(link.leader.member(), lost_at - timing.heartbeat)
                    && link.is_in_doubt(lost_at, R::now(), &timing)
            };
            while let Some(LeaderLink { leader, .. }) = self.leader_link().filter(is_in_doubt) {
                // If the leader's process is dead, this send breaks the link again, even if late
                // frames from it have arrived.
                self.send_hello(leader.member(), false);
                R::sleep(timing.heartbeat / 4).await;
                let last = shared.storage.wal.log().last();
                if self.is_gone(leader) && self.may_support(last) {
                    self.try_to_replace(leader).await;
                }
            }
        }
    }

    /// The state of the link to the leader, or `None` unless this member follows another.
    fn leader_link(&self) -> Option<LeaderLink> {
        let leader =
            self.shared.storage.identity.record().vote.filter(|vote| vote.won && vote.member() != self.id())?;
        let (peers, last_contact) = (&self.shared.peers, *self.shared.last_contact.lock());
        let (is_cut_off, is_refused) = (peers.is_cut_off(leader.member()), peers.is_refused(leader.member()));
        Some(LeaderLink { leader, last_contact, is_cut_off, is_refused })
    }

    fn is_gone(&self, leader: Vote) -> bool {
        self.leader_link()
            .is_some_and(|link| link.leader == leader && link.is_gone(R::now(), &self.shared.config.timing))
    }

    async fn try_to_replace(&self, leader: Vote) {
        let (shared, timing) = (&self.shared, self.shared.config.timing);
        let Some(plan) = Failover::plan(self.id(), leader.member(), &self.raft.voters(), &timing) else { return };
        R::sleep(plan.delay).await;
        if !self.is_gone(leader) || R::now() < *shared.last_vote.lock() + timing.heartbeat {
            return;
        }
        let vote = Some(Vote { term: leader.term + 1, member: self.id().0, won: false });
        let vote_request = RequestVote {
            vote,
            last: shared.storage.wal.log().last(),
            pre_vote: true,
            is_transfer: false,
            leader_gone: true,
        };
        let ask = |peer| shared.peers.call(peer, Lane::Control, request::Kind::RequestVote(vote_request));
        let replies: FuturesUnordered<_> = plan.peers_to_ask.into_iter().map(ask).collect();
        let agreements = replies.filter(|reply| {
            std::future::ready(matches!(reply, Ok(reply::Kind::RequestVoteReply(result)) if result.granted))
        });
        let agreed = within::<R, _>(timing.heartbeat, agreements.take(plan.agreements_needed).count()).await;
        if agreed == Some(plan.agreements_needed) && self.is_gone(leader) {
            info!("the leader {:x} is gone, so an election is called at once", leader.member());
            R::observe(Event::FastElection);
            self.raft.campaign_at_once(leader).await;
        }
    }

    pub(crate) fn answer_leader_gone(&self, vote_request: RequestVote) -> Option<reply::Kind> {
        let (link, last) = (self.leader_link()?, self.shared.storage.wal.log().last());
        let granted = link.agrees_to(&vote_request, last, R::now(), &self.shared.config.timing);
        if granted {
            *self.shared.last_vote.lock() = R::now();
        }
        Some(reply::Kind::RequestVoteReply(RequestVoteReply { vote: Some(link.leader), last, granted }))
    }
}
