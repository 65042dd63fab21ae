//! Keeps members that have lost their data folders from founding an empty cluster in place of one that has data.
//!
//! If the existing cluster has the id that their flags give, it refuses them by their folder ids. After a restore or
//! `--force-new-cluster` it has another id. So hello messages from other clusters are heeded here, and no other frames.

use quorate_log::MemberId;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Hello, Introduction};
use quorate_log::proto::raft::{MemberInfo, MemberRecord};
use quorate_log::versions::RESTORES_SINCE;
use quorate_rt::{Lane, Runtime};

use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::{Engine, Rejected};

/// The answers to all founders go under this id and share one stream, so that unknown peers cannot have many opened.
const ANY_FOUNDER: MemberId = MemberId(0);

fn members(record: &MemberRecord) -> impl Iterator<Item = &MemberInfo> {
    record.membership.iter().flat_map(|membership| &membership.members)
}

/// The other founding members that this one has not met. Members added later are learners until they have been met.
fn unmet_founders(record: &MemberRecord) -> impl Iterator<Item = &MemberInfo> {
    let is_unmet =
        |member: &&MemberInfo| member.id() != record.member_id() && !record.peer_folders.contains_key(&member.id);
    members(record).filter(|member| record.is_founder && !member.learner).filter(is_unmet)
}

fn is_at(member: &MemberInfo, urls: &[String]) -> bool {
    member.peer_urls.iter().any(|url| urls.contains(url))
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    pub(crate) fn is_founding_with(&self, peer: MemberId) -> bool {
        let record = self.shared.storage.identity.record();
        self.config().protocol >= RESTORES_SINCE && unmet_founders(&record).any(|member| member.id() == peer)
    }

    pub(crate) fn has_older_data(&self) -> bool {
        let record = self.shared.storage.identity.record();
        self.config().protocol >= RESTORES_SINCE && (record.restored.is_some() || record.was_forced)
    }

    /// Delays a founder's first election until each other founder has answered or is down, or a time limit has passed.
    pub(crate) async fn await_founders(&self) {
        let (shared, timing) = (&self.shared, self.config().timing);
        let is_waiting = || {
            let record = shared.storage.identity.record().clone();
            record.vote.is_none() && unmet_founders(&record).any(|member| !shared.peers.is_cut_off(member.id()))
        };
        let deadline = R::now() + timing.leaderless();
        while is_waiting() && R::now() < deadline {
            R::sleep(timing.heartbeat / 10).await;
        }
    }

    /// Sends hello messages to silent peers while there is no leader to do so. A wiped sole founder has no peer to ask,
    /// and waits only a few heartbeats to be told, so they go out at every heartbeat.
    pub(crate) async fn run_hellos_without_leader(self) -> Result<(), Fault> {
        let (shared, timing) = (&self.shared, self.config().timing);
        loop {
            if shared.status.get().leader.is_none_or(|leader| shared.peers.is_cut_off(leader)) {
                self.send_hello_to_silent(timing.election / 2);
            }
            R::sleep(timing.heartbeat).await;
        }
    }

    pub(crate) fn handle_other_cluster(&self, frame: &Frame) -> Rejected {
        let mismatch = Rejected::OtherCluster { sender: frame.cluster_id, receiver: self.cluster_id() };
        let Some(Body::Hello(hello)) = frame.body.as_ref().filter(|_| self.config().protocol >= RESTORES_SINCE) else {
            return mismatch;
        };
        let record = self.shared.storage.identity.record().clone();
        if frame.cluster_id != 0 && self.is_displaced(&record, frame, hello) {
            self.shared.fail(Fault::Displaced(frame.cluster_id));
            return mismatch;
        }
        let had_other_folder = |member: &MemberInfo| {
            is_at(member, &hello.peer_urls)
                && record.peer_folders.get(&member.id).is_some_and(|&id| id != frame.folder_id)
        };
        if !hello.is_founding || !(self.has_older_data() || members(&record).any(had_other_folder)) {
            return mismatch;
        }
        // The answer uses the member id by which the founder knows this address, and reveals only this cluster's id.
        let (peers, echo) = (&self.shared.peers, frame.introduction.as_ref().map_or(0, |asked| asked.challenge));
        let answer = Frame {
            from: frame.to,
            folder_id: 0,
            introduction: Some(Introduction { echo, ..Introduction::default() }),
            ..peers.frame(frame.from(), 0, Body::Hello(Hello { has_older_data: true, ..Hello::default() }))
        };
        let founder = MemberInfo { id: ANY_FOUNDER.0, peer_urls: hello.peer_urls.clone(), ..MemberInfo::default() };
        peers.deliver(&founder, Lane::Control, &answer, None);
        // This error keeps the stream open. Otherwise the founder would think that this member is down.
        Rejected::UnknownSender(frame.from())
    }

    /// Whether a hello message from another cluster shows that this member has founded its cluster in that one's place.
    fn is_displaced(&self, record: &MemberRecord, frame: &Frame, hello: &Hello) -> bool {
        let is_named =
            unmet_founders(record).any(|member| member.id() == frame.from() || is_at(member, &hello.peer_urls));
        if is_named && hello.has_older_data && self.answers_challenge(frame) {
            return true;
        }
        // Any other hello message could be forged, so it is believed only while this member has no data to lose.
        let had_other_folder = hello.peer_folders.get(&frame.to).is_some_and(|&folder| folder != record.folder_id);
        let is_for_this_member = is_named || frame.to() == record.member_id() || members(record).count() == 1;
        record.is_founder && had_other_folder && is_for_this_member && self.shared.holds_no_data()
    }
}
