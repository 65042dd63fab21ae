//! Calls and replies over a transport that only carries frames one way.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::FutureExt;
use parking_lot::{Mutex, RwLock};
use prost::Message;
use tokio::sync::oneshot;

use super::env::{Lane, Transport};
use super::meters::Traffic;
use crate::core::MemberId;
use crate::core::proto::peer::{Frame, Reply, Request, frame::Body, reply, request};
use crate::core::proto::raft::{MemberRecord, Seat};

/// The version of what members say to each other.
pub const PROTOCOL: u32 = 1;

#[derive(Debug, thiserror::Error)]
#[error("no reply")]
pub struct NoReply;

struct Calls {
    /// Starts at random, so that a reply to an earlier run of this member matches nothing.
    last_id: u64,
    open: BTreeMap<u64, (MemberId, oneshot::Sender<Reply>)>,
}

pub struct Peers {
    pub traffic: Traffic,
    transport: Arc<dyn Transport>,
    /// The fields that every frame of ours has.
    letterhead: Frame,
    seats: RwLock<BTreeMap<MemberId, Seat>>,
    calls: Arc<Mutex<Calls>>,
}

/// The reply to come. It has no deadline of its own.
pub struct Call {
    id: u64,
    reply: oneshot::Receiver<Reply>,
    calls: Arc<Mutex<Calls>>,
}

impl Peers {
    pub fn new(transport: Arc<dyn Transport>, record: &MemberRecord, random: u64) -> Self {
        let MemberRecord { cluster_id, member_id: from, folder_id, .. } = *record;
        let seats = record.membership.iter().flat_map(|membership| &membership.seats);
        Self {
            traffic: Traffic::default(),
            transport,
            letterhead: Frame { protocol: PROTOCOL, cluster_id, from, folder_id, ..Frame::default() },
            seats: RwLock::new(seats.map(|seat| (seat.id, seat.clone())).collect()),
            calls: Arc::new(Mutex::new(Calls { last_id: random >> 1, open: BTreeMap::new() })),
        }
    }

    pub fn locate(&self, id: MemberId, peer_urls: &[String]) {
        self.seats.write().insert(id, Seat { id, peer_urls: peer_urls.to_vec(), learner: false });
    }

    pub fn knows(&self, id: MemberId) -> bool {
        self.seats.read().contains_key(&id)
    }

    /// Returns false if the frame is known not to have left.
    pub fn send(&self, to: MemberId, lane: Lane, call: u64, body: Body) -> bool {
        let frame = Frame { to, call, body: Some(body), ..self.letterhead }.encode_to_vec();
        let bytes = frame.len();
        let left = self.seats.read().get(&to).map(|seat| self.transport.send(seat, lane, frame.into()));
        left.inspect(|&left| self.traffic.note_sent(to, bytes, left)).unwrap_or(false)
    }

    pub fn call(&self, to: MemberId, lane: Lane, request: request::Kind) -> Call {
        let (answer, reply) = oneshot::channel();
        let id = {
            let mut calls = self.calls.lock();
            calls.last_id += 1;
            let id = calls.last_id;
            calls.open.insert(id, (to, answer));
            id
        };
        if !self.send(to, lane, id, Body::Request(Request { kind: Some(request) })) {
            self.calls.lock().open.remove(&id);
        }
        Call { id, reply, calls: self.calls.clone() }
    }

    pub fn handle_reply(&self, from: MemberId, id: u64, reply: Reply) {
        let open = self.calls.lock().open.extract_if(id..=id, |_, (peer, _)| *peer == from).next();
        if let Some((_, (_, answer))) = open {
            answer.send(reply).ok();
        }
    }

    /// Fails the calls to `peer` now, rather than at their deadlines.
    pub fn handle_link_lost(&self, peer: MemberId) {
        self.calls.lock().open.retain(|_, (to, _)| *to != peer);
    }
}

impl Future for Call {
    type Output = Result<reply::Kind, NoReply>;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        self.reply.poll_unpin(context).map(|reply| reply.ok().and_then(|reply| reply.kind).ok_or(NoReply))
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        self.calls.lock().open.remove(&self.id);
    }
}
