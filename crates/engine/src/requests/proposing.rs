//! Takes commands to the leader's log, from this member and from its followers.

use bytes::Bytes;
use quorate_log::Term;
use quorate_log::proposals::Priority;
use quorate_log::proto::peer::Proposal;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::raft::Profile;
use quorate_rt::task::within;
use quorate_rt::{Event, Lane, Runtime};
use tokio::sync::oneshot;

use super::reply_sender::{ReplySender, answer_all};
use crate::config::Config;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::storage::{Claim, Demand};
use crate::{Engine, Unavailable};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Proposes a command, and resolves once a quorum has it on disk and this member has applied it. It takes effect at
    /// most once. Commands of one priority are queued in the order of the calls, even if the futures are not polled.
    pub fn propose(
        &self,
        priority: Priority,
        command: Bytes,
    ) -> impl Future<Output = Result<M::Outcome, Unavailable>> + use<R, M> {
        let (reply_sender, outcome) = ReplySender::new::<R>();
        let deadline = R::now() + self.shared.config.timing.request();
        let queued = self.shared.proposals.lock().as_mut().map(|proposals| {
            proposals
                .push(priority, command, reply_sender, deadline)
                .map(|first| first && proposals.can_send_batch(priority))
        });
        match queued {
            Some(Ok(true)) => self.shared.wake_after_ready_tasks(|shared| &shared.proposals_due),
            Some(Err(reply_sender)) => answer_all([(reply_sender, Err(Unavailable::Overloaded))]),
            _ => {}
        }
        let pending = self.shared.meters.begin_proposal();
        async move { outcome.await.unwrap_or(Err(Unavailable::Stopped)).inspect_err(|_| pending.fail()) }
    }

    /// Appends a command only if this member still leads `term`, and never retries.
    /// Resolves to true once the command is applied, or to false once it is given up.
    pub async fn propose_as_leader(&self, term: Term, command: Bytes) -> bool {
        let Some(batch) =
            self.shared.proposals.lock().as_mut().map(|proposals| proposals.encode_untracked_batch(command))
        else {
            return false;
        };
        let (done, applied) = oneshot::channel();
        self.raft.append(term, batch, |applied| done.send(applied).unwrap_or_default()).await;
        applied.await.unwrap_or(false)
    }

    pub(crate) async fn run_proposer(self) -> Result<(), Fault> {
        let resend_after = self.shared.config.timing.election / 2;
        loop {
            self.shared.proposals_due.notified().await;
            let status = self.shared.status.get();
            // A leader takes no proposal until its first entry is committed.
            let Some(leader) = status.leader.filter(|_| status.applied_term == status.term) else { continue };
            let due =
                self.shared.proposals.lock().as_mut().map(|due| due.poll_send(status.term, R::now(), resend_after));
            for proposal in due.into_iter().flatten() {
                if leader == self.shared.id {
                    self.accept(proposal).await;
                } else {
                    self.shared.peers.request_prompt_commits();
                    self.shared.peers.send(leader, Lane::Entries, 0, Body::Proposal(proposal));
                }
            }
        }
    }

    pub(crate) async fn accept(&self, proposal: Proposal) {
        if self.leading_term() != Some(proposal.term()) {
            return;
        }
        if !self.shared.accepted.lock().admit(&proposal) {
            return R::observe(Event::DuplicateProposalDropped);
        }
        let Proposal { term, session, sequence, batch, .. } = proposal;
        let accepted = self.shared.accepted.clone();
        // An appended entry fails only once this member has lost the term, and then no duplicate can be appended.
        let forget_if_refused = move |applied: bool| {
            if !applied {
                accepted.lock().forget(Term(term), session, sequence);
            }
        };
        let demand = Demand { bytes: batch.len(), is_committed: false };
        if let Some(claim) = self.free_space.admit(demand) {
            return self.raft.append(Term(term), batch, holding(claim, forget_if_refused)).await;
        }
        // Wait for disk space in a separate task, so that lease renewals can overtake this batch.
        let engine = self.clone();
        self.shared.halt.spawn::<R>(async move {
            match within::<R, _>(engine.shared.config.timing.request(), engine.free_space.wait_for(demand)).await {
                Some(claim) => engine.raft.append(Term(term), batch, holding(claim, forget_if_refused)).await,
                None => forget_if_refused(false),
            }
            Ok(())
        });
    }

    /// Proposes this member's profile, unless it has been applied since the member started.
    pub(crate) fn announce(&self) {
        if self.awaits_voucher() {
            return;
        }
        let Config { name, client_urls, datacenter, .. } = &self.shared.config;
        let profile = Profile {
            id: self.shared.id.0,
            name: name.clone(),
            client_urls: client_urls.clone(),
            folder_id: self.shared.storage.identity.record().folder_id,
            datacenter: datacenter.clone(),
            protocol: self.shared.config.protocol,
            key: self.shared.supports_peer_keys().then(|| self.shared.peers.keyring.secret.public()),
        };
        if self.shared.status.borrow().ready && self.shared.progress.lock().meta.profiles.contains(&profile) {
            return;
        }
        if let Some(proposals) = self.shared.proposals.lock().as_mut() {
            proposals.announce(profile);
        }
    }
}

/// Keeps an entry's disk space claimed until `done` is called.
fn holding(claim: Claim, done: impl FnOnce(bool)) -> impl FnOnce(bool) {
    move |applied| {
        drop(claim);
        done(applied);
    }
}
