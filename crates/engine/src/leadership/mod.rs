//! Tracks who the leader is, and runs heartbeats, the quorum check and leadership transfers.

pub(crate) mod campaign;
pub(crate) mod failover;

use std::time::Duration;

use quorate_log::leadership::LeaderFacts;
use quorate_log::proto::peer::Hello;
use quorate_log::proto::raft::{LogId, MemberRecord, Membership};
use quorate_log::{LogIndex, MemberId, Term};
use quorate_rt::task::within;
use quorate_rt::{Event, Runtime};
use tracing::{info, warn};

use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::peers::merge_urls;
use crate::requests::reply_sender::time_out;
use crate::{Engine, Status};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub fn leading_term(&self) -> Option<Term> {
        let status = self.shared.status.borrow();
        (status.leader == Some(self.shared.id)).then_some(status.term)
    }

    /// Copies each change in Raft's view of the term, the leader and the members to the status and the peers' URLs.
    pub(crate) async fn run_observer(self) -> Result<(), Fault> {
        let (mut changes, mut located) = (self.raft.role_changes(), None);
        loop {
            // Raft reports several changes for each write, and the members are seldom among them.
            let versions = (changes.membership_id(), self.shared.storage.identity.record().membership_index());
            if located.replace(versions) != Some(versions) {
                let (membership, index) = changes.latest_membership();
                self.locate(membership, index);
            }
            self.refresh_status();
            if !changes.next().await {
                return Err(self.raft.fault());
            }
        }
    }

    fn locate(&self, latest: Membership, index: LogIndex) {
        let record = self.shared.storage.identity.record().clone();
        // A member that replays an old log passes through memberships that it knows to be outdated, and ignores those.
        for member in latest.members.into_iter().filter(|_| index >= record.membership_index()) {
            let applied = record.membership.as_ref().and_then(|applied| applied.member(member.id()));
            self.shared
                .peers
                .locate(member.id(), merge_urls(&member.peer_urls, applied.map_or(&[], |member| &member.peer_urls)));
        }
    }

    pub(crate) async fn run_ticker(self) -> Result<(), Fault> {
        let shared = &self.shared;
        loop {
            self.announce();
            shared.proposals_due.notify_one();
            R::sleep(shared.config.timing.heartbeat).await;
            let now = R::now();
            time_out(shared.proposals.lock().as_mut().map_or_else(Vec::new, |proposals| proposals.handle_timeout(now)));
            time_out(shared.reads.lock().as_mut().map_or_else(Vec::new, |reads| reads.handle_timeout(now)));
            shared.storage.wal.seal_if_idle(now, shared.config.timing.election);
            shared.peers.handle_heartbeat_passed();
            if shared.machine.peek(M::is_watched) != Some(false) {
                shared.peers.request_prompt_commits();
            }
            self.note_quorum();
            self.refresh_status();
        }
    }

    /// Sends the leader's heartbeats, or steps down.
    /// It is a separate task from the ticker, which must keep running while Raft waits for a stalled disk.
    pub(crate) async fn run_heartbeats(self) -> Result<(), Fault> {
        loop {
            let term =
                self.shared.status.wait_for(|status| status.leader.eq(&Some(self.id())).then_some(status.term)).await;
            self.note_quorum();
            if let Some(reason) = self.leader_facts(term).reason_to_step_down(&self.shared.config.timing) {
                warn!(term = term.0, "stepping down: {reason}");
                self.raft.step_down(term).await;
            } else {
                self.send_hello_to_silent(self.shared.config.timing.election / 2);
                self.raft.send_heartbeats().await;
            }
            R::sleep(self.shared.config.timing.heartbeat).await;
        }
    }

    /// Sends a hello message to each peer that has been silent for that long.
    /// Such a peer may not know this member, may know that it has been removed, or may be new and waiting for a leader.
    pub(crate) fn send_hello_to_silent(&self, silence: Duration) {
        let silent = self.shared.peers.silent_since(R::now().saturating_sub(silence));
        silent.into_iter().for_each(|peer| self.send_hello(peer, false));
    }

    pub(crate) fn hello(&self, peer: MemberId, newly_met: bool) -> Hello {
        let MemberRecord { membership, membership_index, peer_folders, .. } =
            self.shared.storage.identity.record().clone();
        let (leads, peer_urls) = (self.leading_term().is_some(), self.shared.peers.own_urls());
        // This member's URLs may have been changed while it was down, and then only its flags have the new ones.
        let is_lost = self.shared.status.borrow().leaderless;
        let peer_urls = merge_urls(&peer_urls, if is_lost { &self.shared.config.peer_urls } else { &[] });
        Hello {
            membership,
            membership_index,
            leads,
            peer_folders,
            peer_urls,
            newly_met,
            machine: M::KIND.to_owned(),
            has_older_data: self.has_older_data(),
            is_founding: false,
            progress: self.progress_for(peer),
        }
    }

    fn leader_facts(&self, term: Term) -> LeaderFacts {
        let (shared, now) = (&self.shared, R::now());
        let quorum_silence = now.saturating_sub(*shared.last_contact.lock());
        let transfer = shared.transfer_began.lock().filter(|&(begun_in, _)| begun_in == term);
        LeaderFacts {
            quorum_silence,
            disk_stall: shared.storage.wal.stalled_for(now),
            is_sole_voter: self.raft.voters().len() <= 1,
            transferring_for: transfer.map(|(_, began)| now.saturating_sub(began)),
        }
    }

    fn note_quorum(&self) {
        if self.leading_term().is_some() {
            self.raft.last_heard_by_quorum().into_iter().for_each(|at| self.shared.note_contact(at));
        }
    }

    pub(crate) fn heard_from_leader(&self) {
        self.shared.note_contact(R::now());
        if self.shared.status.borrow().leaderless {
            self.refresh_status();
        }
    }

    /// The status as of now, which [`status`](Self::status) can trail by a heartbeat.
    pub fn current_status(&self) -> Status {
        self.refresh_status();
        self.shared.status.get()
    }

    fn refresh_status(&self) {
        let shared = &self.shared;
        let (mut before, mut after) = Default::default();
        let changed = shared.status.update(|status| {
            before = *status;
            let (term, leader) = self.raft.term_and_leader();
            status.term = status.term.max(term);
            if leader == Some(shared.id) && (before.term, before.leader) != (status.term, leader) {
                // Winning an election counts as hearing from a quorum.
                shared.note_contact(R::now());
            }
            status.leaderless = R::now() >= *shared.last_contact.lock() + shared.config.timing.leaderless();
            status.leader = leader.filter(|&leader| leader == shared.id || !status.leaderless);
            after = *status;
        });
        if !changed {
            return;
        }
        shared.proposals_due.notify_one();
        after.leader.iter().for_each(|_| shared.meters.note_leader(after.term));
        match after.leader.filter(|_| (before.term, before.leader) != (after.term, after.leader)) {
            Some(leader) if leader == shared.id => {
                *shared.leading_since.lock() = R::now();
                info!(term = after.term.0, "this member is the leader");
                R::observe(Event::Leading(after.term));
            }
            Some(leader) => info!(term = after.term.0, "following {leader:x}"),
            None if after.leaderless && !before.leaderless && shared.is_repairing() => {
                let LogId { term, index } = shared.storage.wal.log().last().unwrap_or_default();
                warn!(
                    last_term = term,
                    last_index = index,
                    "no leader: this member cannot vote until it has its lost data back, so start all the others"
                );
            }
            None if after.leaderless && !before.leaderless && self.has_met_no_peer() => warn!(
                "no leader: this member has reached no other founder yet, so start them or check --initial-cluster; \
                 if all of them have been removed, remove this member too, and add it again with an empty folder"
            ),
            None if after.leaderless && !before.leaderless => {
                let LogId { term, index } = shared.storage.wal.log().last().unwrap_or_default();
                warn!(
                    last_term = term,
                    last_index = index,
                    "no leader: a quorum of members is not reachable, or is in repair"
                );
            }
            None => {}
        }
    }

    fn has_met_no_peer(&self) -> bool {
        self.shared.storage.identity.record().peer_folders.is_empty()
    }

    /// If this member leads, transfers leadership to the follower that is furthest ahead, and waits
    /// for it to take over.
    pub async fn transfer_leadership(&self) {
        if let Some(successor) = self.successors().into_iter().next() {
            self.transfer_leadership_to(successor, self.shared.config.timing.election).await;
        }
    }

    /// Transfers leadership to `successor`.
    /// Returns the member that took over in time, if any, which may be another one.
    pub async fn transfer_leadership_to(&self, successor: MemberId, time_limit: Duration) -> Option<MemberId> {
        info!("transferring leadership to {successor:x}");
        if let Some(term) = self.leading_term() {
            let mut known = self.shared.transfer_began.lock();
            *known = known.filter(|&(begun_in, _)| begun_in == term).or(Some((term, R::now())));
        }
        let handed_over = async {
            self.raft.transfer_leadership_to(successor).await;
            self.shared.status.wait_for(|status| status.leader.filter(|&leader| leader != self.id())).await
        };
        within::<R, _>(time_limit, handed_over).await
    }

    /// If this member leads, the voters that could take over, the furthest ahead first.
    pub fn successors(&self) -> Vec<MemberId> {
        let able = self.shared.peers.responsive_since(R::now().saturating_sub(self.shared.config.timing.election / 2));
        let (matched, voters) = (self.raft.matched(), self.raft.voters().into_iter().filter(|id| able.contains(id)));
        let mut ranked: Vec<_> = voters.filter_map(|id| Some((*matched.get(&id)?, id))).collect();
        ranked.sort_unstable();
        ranked.into_iter().rev().map(|(_, id)| id).collect()
    }
}
