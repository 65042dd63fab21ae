//! Calls and replies over a transport that only carries frames one way.

pub(crate) mod authentication;
pub(crate) mod hello;
pub(crate) mod inbound;
pub(crate) mod keyring;
pub(crate) mod queries;
pub(crate) mod snapshot_receiving;
pub(crate) mod snapshot_sending;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::FutureExt;
use parking_lot::{Mutex, RwLock};
use prost::Message;
use quorate_log::membership::changes::MEMBERS_MAX;
use quorate_log::peers::keys::{PROOF_FIELD_BYTES, PairKey};
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Reply, Request, reply, request};
use quorate_log::proto::raft::{FolderState, MemberInfo, MemberRecord, Repair};
use quorate_log::versions::{PROOFS_SINCE, PROTOCOL_MIN};
use quorate_log::{MemberId, Term};
use quorate_rt::{Lane, Transport};
use tokio::sync::oneshot;

use self::keyring::Keyring;
use crate::meters::Traffic;

const EAGER_HEARTBEATS: u8 = 10;

#[derive(Debug, thiserror::Error)]
#[error("no reply")]
pub struct NoReply;

struct Calls {
    /// The id of the last call. It starts at random, so that a reply from before a restart matches no call.
    last_id: u64,
    open: BTreeMap<u64, (MemberId, oneshot::Sender<Reply>)>,
}

#[derive(Default)]
struct Contact {
    /// The peer, with both its logged and its claimed URLs.
    /// Either list may be stale during a URL change, so all are tried.
    member: MemberInfo,
    logged_urls: Vec<String>,
    claimed_urls: Vec<String>,
    /// When a frame last came from the peer, or `None` if none has since its link was lost.
    heard_at: Option<Duration>,
    lost_at: Option<Duration>,
    /// Whether a connection to the peer has been refused since a frame last came from it.
    is_refused: bool,
    repairing: bool,
    eager: bool,
}

/// A member's view of its peers: their URLs and keys, when each was last heard, and the calls that await replies.
pub struct Peers {
    pub traffic: Traffic,
    pub keyring: Keyring,
    /// The latest known state of each peer's data folder.
    pub known_states: RwLock<BTreeMap<u64, FolderState>>,
    transport: Arc<dyn Transport>,
    /// The header fields that are the same in all of this member's frames.
    frame_template: Frame,
    first_term: AtomicU64,
    own_urls: Mutex<Vec<String>>,
    repairing: AtomicBool,
    /// For how many more heartbeats this member's frames ask to be told of each commit at once.
    eager_for: AtomicU8,
    contacts: RwLock<BTreeMap<MemberId, Contact>>,
    calls: Arc<Mutex<Calls>>,
}

/// The future of a peer's reply. It has no timeout of its own.
pub struct Call {
    id: u64,
    reply: oneshot::Receiver<Reply>,
    calls: Arc<Mutex<Calls>>,
}

impl Peers {
    pub fn new(
        transport: Arc<dyn Transport>,
        record: &MemberRecord,
        protocol: u32,
        keyring: Keyring,
        random: u64,
    ) -> Self {
        let MemberRecord { cluster_id, member_id: from, folder_id, .. } = *record;
        let peers = Self {
            traffic: Traffic::default(),
            keyring,
            known_states: RwLock::new(record.peer_states.clone()),
            transport,
            frame_template: Frame {
                protocol,
                protocol_min: PROTOCOL_MIN,
                cluster_id,
                from,
                folder_id,
                ..Frame::default()
            },
            repairing: AtomicBool::new(record.repair() != Repair::None),
            eager_for: AtomicU8::new(0),
            first_term: record.first_term().0.into(),
            own_urls: Mutex::default(),
            contacts: RwLock::default(),
            calls: Arc::new(Mutex::new(Calls { last_id: random >> 1, open: BTreeMap::new() })),
        };
        let members = record.membership.iter().flat_map(|membership| &membership.members);
        members.for_each(|member| peers.locate(member.id(), member.peer_urls.clone()));
        peers
    }

    /// Sets a member's peer URLs as this member's own log gives them.
    pub fn locate(&self, id: MemberId, urls: Vec<String>) {
        if id == self.frame_template.from() {
            *self.own_urls.lock() = urls;
        } else {
            self.edit(id, |contact| contact.logged_urls = urls);
        }
    }

    /// Sets the peer URLs that a peer claims for itself.
    /// A lagging member needs them to answer a leader that was added or has moved since.
    pub fn introduce(&self, id: MemberId, urls: &[String]) {
        if id != self.frame_template.from() && (self.knows(id) || self.contacts.read().len() < 4 * MEMBERS_MAX) {
            self.edit(id, |contact| contact.claimed_urls = urls.to_vec());
        }
    }

    fn edit(&self, id: MemberId, change: impl FnOnce(&mut Contact)) {
        let mut contacts = self.contacts.write();
        let contact = contacts.entry(id).or_default();
        change(contact);
        contact.member = MemberInfo {
            id: id.0,
            peer_urls: merge_urls(&contact.logged_urls, &contact.claimed_urls),
            ..MemberInfo::default()
        };
    }

    pub fn own_urls(&self) -> Vec<String> {
        self.own_urls.lock().clone()
    }

    pub fn set_first_term(&self, term: Term) {
        self.first_term.store(term.0, Ordering::Relaxed);
    }

    pub fn forget(&self, id: MemberId) {
        self.contacts.write().remove(&id);
        self.keyring.forget(id);
    }

    pub fn all(&self) -> Vec<MemberId> {
        self.those(|_| true)
    }

    /// The peer `id`, with all the URLs that are known for it.
    pub fn member(&self, id: MemberId) -> Option<MemberInfo> {
        self.contacts.read().get(&id).map(|contact| contact.member.clone())
    }

    pub fn knows(&self, id: MemberId) -> bool {
        self.contacts.read().contains_key(&id)
    }

    pub fn note_heard(&self, frame: &Frame, now: Duration) {
        if let Some(contact) = self.contacts.write().get_mut(&frame.from()) {
            (contact.heard_at, contact.repairing, contact.eager) = (Some(now), frame.repairing, frame.eager);
            contact.is_refused = false;
        }
    }

    /// The peers that have been heard from since that time, and are not in repair.
    pub fn responsive_since(&self, since: Duration) -> Vec<MemberId> {
        self.those(|contact| contact.heard_at >= Some(since) && !contact.repairing)
    }

    pub fn silent_since(&self, since: Duration) -> Vec<MemberId> {
        self.those(|contact| contact.heard_at < Some(since))
    }

    pub fn was_lost_since(&self, id: MemberId, since: Duration) -> bool {
        self.contacts.read().get(&id).is_some_and(|contact| contact.lost_at >= Some(since))
    }

    /// Whether the link to the peer has broken, and nothing has come from it since.
    pub fn is_cut_off(&self, id: MemberId) -> bool {
        self.contacts.read().get(&id).is_some_and(|contact| contact.lost_at.is_some() && contact.heard_at.is_none())
    }

    pub fn is_refused(&self, id: MemberId) -> bool {
        self.contacts.read().get(&id).is_some_and(|contact| contact.is_refused)
    }

    pub fn note_refused(&self, id: MemberId) {
        self.contacts.write().entry(id).and_modify(|contact| contact.is_refused = true);
    }

    fn those(&self, test: impl Fn(&Contact) -> bool) -> Vec<MemberId> {
        self.contacts.read().values().filter(|contact| test(contact)).map(|contact| contact.member.id()).collect()
    }

    pub fn is_eager(&self, id: MemberId) -> bool {
        self.contacts.read().get(&id).is_some_and(|contact| contact.eager)
    }

    /// Notes that a client waits for this member to apply something, so the leader should report commits at once.
    pub fn request_prompt_commits(&self) {
        self.eager_for.store(EAGER_HEARTBEATS, Ordering::Relaxed);
    }

    pub fn handle_heartbeat_passed(&self) {
        self.eager_for.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |left| left.checked_sub(1)).ok();
    }

    pub fn handle_repaired(&self) {
        self.repairing.store(false, Ordering::Relaxed);
    }

    /// Sends a frame to a peer. Returns false if the frame is known not to have been sent.
    pub fn send(&self, to: MemberId, lane: Lane, call: u64, body: Body) -> bool {
        let (frame, pair_key) = (self.frame(to, call, body), self.keyring.pair_key(to));
        self.contacts.read().get(&to).is_some_and(|contact| self.deliver(&contact.member, lane, &frame, pair_key))
    }

    pub fn frame(&self, to: MemberId, call: u64, body: Body) -> Frame {
        let (repairing, eager) = (self.repairing.load(Ordering::Relaxed), self.eager_for.load(Ordering::Relaxed) > 0);
        let first_term = self.first_term.load(Ordering::Relaxed);
        let known_state = self.known_states.read().get(&to.0).copied();
        Frame {
            to: to.0,
            call,
            first_term,
            known_state,
            body: Some(body),
            repairing,
            eager,
            ..self.frame_template.clone()
        }
    }

    pub fn deliver(&self, member: &MemberInfo, lane: Lane, frame: &Frame, pair_key: Option<PairKey>) -> bool {
        let mut encoded = Vec::with_capacity(frame.encoded_len() + PROOF_FIELD_BYTES);
        frame.encode_raw(&mut encoded);
        pair_key.iter().filter(|_| frame.protocol >= PROOFS_SINCE).for_each(|key| key.append_proof(&mut encoded));
        let bytes = encoded.len();
        let left = self.transport.send(member, lane, encoded.into());
        self.traffic.note_sent(member.id(), bytes, left);
        left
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
    pub fn handle_link_lost(&self, peer: MemberId, now: Duration) {
        self.calls.lock().open.retain(|_, (to, _)| *to != peer);
        self.contacts.write().entry(peer).and_modify(|contact| (contact.heard_at, contact.lost_at) = (None, Some(now)));
    }
}

/// The union of two lists of URLs, in order.
pub fn merge_urls(first: &[String], second: &[String]) -> Vec<String> {
    first.iter().chain(second.iter().filter(|url| !first.contains(url))).cloned().collect()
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
