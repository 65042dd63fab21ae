//! Receives frames from peers: checks their sender and their form, and answers requests.

use bytes::Bytes;
use futures_util::StreamExt;
use prost::Message;
use quorate_log::MemberId;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::{Append, Done, Frame, Proposal, Refusal, Reply, reply, request};
use quorate_log::versions::{PROTOCOL, PROTOCOL_MIN, REBUILDS_SINCE};
use quorate_rt::task::within;
use quorate_rt::{Lane, Runtime};
use tokio::sync::mpsc;

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::storage::Demand;

/// Beyond this many requests in progress, and as many waiting, peers are made to wait.
pub const REQUESTS_MAX: usize = 256;

/// A peer's request or proposal, queued for the member's own task so that a closing connection cannot
/// cancel it halfway.
pub enum Inbound {
    Request { from: MemberId, call: u64, request: request::Kind },
    Proposal(Proposal),
}

/// Why a frame was dropped. The transport reports it to the sender.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Rejected {
    #[error("the frame is malformed")]
    Malformed,
    #[error(
        "the sender speaks peer protocol {0}, and the receiver {PROTOCOL_MIN} to {PROTOCOL}; upgrade by one release at a time"
    )]
    OtherProtocol(u32),
    #[error(
        "cluster ID mismatch: the sender is in {sender:x} and the receiver in {receiver:x}; \
         a member that joins needs an empty folder, and all founders need the same --initial-cluster and --initial-cluster-token"
    )]
    OtherCluster { sender: u64, receiver: u64 },
    #[error(
        "the two come from different restores of one backup; find the one that has your data before you delete any folder"
    )]
    OtherRestore,
    #[error("the frame is for member {0:x}, and another listens at that address")]
    OtherMember(MemberId),
    /// The sender is not a known member. The stream stays open, since it may be about to send a hello message.
    #[error("member {0:x} is not in the receiver's cluster")]
    UnknownSender(MemberId),
    /// The frame has no valid MAC. The stream stays open, since the two members may be about to exchange keys.
    #[error("the frame does not prove that it is from member {0:x}")]
    Unproven(MemberId),
    #[error("the sender speaks peer protocol {0}, and the cluster has moved on from it; run a later release")]
    NoProofs(u32),
    #[error("member {0:x} has another data folder than it had before")]
    OtherFolder(MemberId),
    #[error("the receiver has stopped")]
    Stopped,
}

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Handles one encoded frame from a peer. It waits while too many requests are queued.
    pub async fn receive(&self, encoded: Bytes) -> Result<(), Rejected> {
        let (bytes, frame) = (encoded.len(), Frame::decode(encoded.clone()).map_err(|_| Rejected::Malformed)?);
        self.admit(&frame, &encoded).await?;
        self.check_histories(&frame).map_err(|fault| self.shared.fail(fault)).map_err(|_| Rejected::Stopped)?;
        self.shared.peers.traffic.note_received(frame.from(), bytes);
        if matches!(&frame.body, Some(Body::Hello(hello)) if hello.newly_met) {
            self.handle_link_lost(frame.from());
        }
        self.shared.peers.note_heard(&frame, R::now());
        let (from, call) = (frame.from(), frame.call);
        match frame.body.ok_or(Rejected::Malformed)? {
            Body::Request(request) => {
                let request = request.kind.ok_or(Rejected::Malformed)?;
                self.inbox.send(Inbound::Request { from, call, request }).await.map_err(|_| Rejected::Stopped)?;
            }
            Body::Reply(reply) => self.shared.peers.handle_reply(from, call, reply),
            Body::Proposal(proposal) => {
                self.inbox.send(Inbound::Proposal(proposal)).await.map_err(|_| Rejected::Stopped)?
            }
            Body::Refusal(Refusal { reason: Some(Reason::Removed(_)) }) => drop(self.shared.fail(Fault::Removed)),
            Body::Refusal(Refusal { reason: Some(Reason::FolderId(refused)) }) => {
                if refused == self.shared.storage.identity.record().folder_id {
                    self.shared.fail(Fault::Wiped(from.0));
                }
            }
            Body::Refusal(Refusal { reason: None }) | Body::Hello(_) => {}
        }
        Ok(())
    }

    /// Reports that the transport has lost its connection to `peer`, and with it any frames in flight.
    pub fn handle_link_lost(&self, peer: MemberId) {
        self.shared.peers.handle_link_lost(peer, R::now());
        self.shared.link_lost.notify_one();
    }

    /// Reports, beside the loss of the link, that nothing listens at any of the peer's URLs.
    pub fn note_link_refused(&self, peer: MemberId) {
        self.shared.peers.note_refused(peer);
    }

    /// Accepts a frame only if it is for this member, is well formed, and is from the member that it names.
    async fn admit(&self, frame: &Frame, encoded: &[u8]) -> Result<(), Rejected> {
        let shared = &self.shared;
        if !frame.is_compatible() {
            return Err(Rejected::OtherProtocol(frame.protocol));
        } else if frame.cluster_id != shared.cluster_id {
            return Err(self.handle_other_cluster(frame));
        } else if frame.to() != shared.id {
            return Err(Rejected::OtherMember(frame.to()));
        } else if shared.halt.is_requested() {
            return Err(Rejected::Stopped);
        } else if !frame.is_well_formed() {
            return Err(Rejected::Malformed);
        }
        self.check_same_restore(frame)?;
        self.check_sender(frame, encoded).await
    }

    /// Serves peers' requests. They begin in the order of arrival, so pipelined appends reach Raft in order.
    pub(crate) async fn run_server(self, mut inbox: mpsc::Receiver<Inbound>) -> Result<(), Fault> {
        let requests = futures_util::stream::poll_fn(|context| inbox.poll_recv(context));
        let answer = async |inbound| match inbound {
            Inbound::Proposal(proposal) => self.accept(proposal).await,
            Inbound::Request { from, call, request } => {
                let is_bulky = matches!(request, request::Kind::FetchEntries(_) | request::Kind::FetchBlocks(_));
                let reply = Reply { kind: self.answer(from, request).await };
                self.shared.peers.send(
                    from,
                    if is_bulky { Lane::Snapshot } else { Lane::Control },
                    call,
                    Body::Reply(reply),
                );
            }
        };
        requests.for_each_concurrent(REQUESTS_MAX, answer).await;
        Ok(())
    }

    async fn answer(&self, from: MemberId, request: request::Kind) -> Option<reply::Kind> {
        match request {
            request::Kind::Append(_) | request::Kind::SnapshotChunk(_) if self.shared.rebuild.holds_off_leader() => {
                None
            }
            request::Kind::Append(append) => self.answer_append(append).await,
            request::Kind::TransferLeader(_) if self.shared.is_repairing() => None,
            request::Kind::RequestVote(vote_request) if !self.may_support(vote_request.last) => None,
            request::Kind::RequestVote(vote_request) if vote_request.leader_gone => {
                self.answer_leader_gone(vote_request)
            }
            request::Kind::RequestVote(vote_request) => Box::pin(self.raft.answer_vote_request(vote_request)).await,
            request::Kind::TransferLeader(transfer) => Box::pin(self.raft.answer_transfer_leader(transfer)).await,
            request::Kind::ReadIndex(asked) => {
                self.read_index(Some((from, asked.term()))).await.map(|index| reply::Kind::ReadIndex(index.0))
            }
            request::Kind::TermCheck(_) => Some(reply::Kind::Term(self.voted_term().0)),
            request::Kind::MemberChange(change) => Box::pin(self.answer_member_change(change)).await,
            request::Kind::PeerQuery(query) => Box::pin(self.shared.peer_queries.answer(query)).await,
            request::Kind::SnapshotChunk(chunk) => Box::pin(self.receive_chunk(chunk)).await,
            request::Kind::SnapshotInstall(install) => Box::pin(self.install_received(install)).await,
            request::Kind::ListHoldings(_) => Some(reply::Kind::Holdings(self.holdings())),
            request::Kind::FetchEntries(fetch) => self.entries_for(fetch).map(reply::Kind::Entries),
            request::Kind::FetchBlocks(fetch) => {
                Some(reply::Kind::Blocks(Box::pin(self.blocks_for(fetch, false)).await))
            }
        }
    }

    pub(crate) async fn answer_append(&self, append: Append) -> Option<reply::Kind> {
        let bytes = append.entries.iter().map(Message::encoded_len).sum();
        let is_committed = append.entries.last().map(|last| last.index) <= append.committed.map(|last| last.index);
        // A leader of the previous release would not send a snapshot in place of the entries.
        let demand = Demand { bytes, is_committed: is_committed && self.cluster_version() >= REBUILDS_SINCE };
        let mut claim = if bytes > 0 { self.free_space.admit(demand) } else { None };
        if bytes > 0 && claim.is_none() {
            claim =
                Box::pin(within::<R, _>(self.shared.config.timing.election, self.free_space.wait_for(demand))).await;
            if claim.is_none() {
                return (!self.free_space.space_plan().is_freeing).then_some(reply::Kind::NoSpace(Done {}));
            }
        }
        if !self.may_append(&append) {
            return None;
        }
        let reply = self.raft.answer_append(append).await?;
        drop(claim);
        if !matches!(reply, reply::Kind::Vote(_)) {
            self.heard_from_leader();
        }
        Some(reply)
    }
}
