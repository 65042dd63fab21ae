//! Sends hello messages and refusals. These frames carry the sender's key, since the receiver may not know it yet.

use quorate_log::MemberId;
use quorate_log::peers::keys::PairKey;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::{Done, Frame, Hello, Introduction};
use quorate_log::proto::raft::{MemberInfo, PublicKey};
use quorate_log::versions::PROOFS_SINCE;
use quorate_rt::{Lane, Runtime};

use crate::Engine;
use crate::fault::Fault;
use crate::machine::StateMachine;

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Has every pair of members exchange keys and vouchers, followers too, while both are still there to do so.
    pub(crate) async fn run_introductions(self) -> Result<(), Fault> {
        while self.shared.supports_peer_keys() {
            let mut unmet = self.shared.peers.all();
            unmet.retain(|&peer| !self.shared.storage.identity.record().has_voucher_from(peer));
            unmet.into_iter().for_each(|peer| self.send_hello(peer, false));
            R::sleep(self.shared.config.timing.election / 2).await;
        }
        Ok(())
    }

    /// Whether this learner must wait for a voucher before it announces its profile, which its promotion requires.
    /// Without a voucher it could not lead a member that missed its joining.
    pub(crate) fn awaits_voucher(&self) -> bool {
        let record = self.shared.storage.identity.record();
        let is_learner = record.member().is_some_and(|member| member.learner);
        self.shared.supports_peer_keys()
            && record.cluster_version >= PROOFS_SINCE
            && is_learner
            && record.vouchers.is_empty()
    }

    pub(crate) fn send_hello(&self, peer: MemberId, newly_met: bool) {
        self.send_hello_frame(peer, newly_met, self.shared.peers.keyring.pair_key(peer), |_| {});
    }

    /// Answers a hello message, but only while one side lacks a key or a voucher, so that the exchange ends.
    /// The answer goes to the named member's known URLs, whoever really sent the message.
    pub(crate) fn answer_hello(&self, frame: &Frame, is_proven: bool, newly_met: bool) {
        let (keyring, from) = (&self.shared.peers.keyring, frame.from());
        let Some((asked, key)) = frame.introduction.as_ref().zip(self.claimed_key(frame)) else {
            if newly_met {
                self.send_hello(from, true);
            }
            return;
        };
        let vouches = is_proven && asked.wants_voucher;
        let is_due = newly_met || vouches || asked.challenge != 0 || keyring.pair_key(from).is_none();
        if is_due
            && self.shared.peers.knows(from)
            && let Some(pair_key) = keyring.pair_key(from).or_else(|| keyring.secret.pair_with(key))
        {
            self.send_hello_frame(from, newly_met, Some(pair_key), |introduction| {
                introduction.echo = asked.challenge;
                introduction.voucher = vouches.then(|| keyring.secret.vouch(self.cluster_id(), self.id(), from, key));
            });
        }
    }

    fn send_hello_frame(
        &self,
        peer: MemberId,
        newly_met: bool,
        pair_key: Option<PairKey>,
        complete: impl FnOnce(&mut Introduction),
    ) {
        let (peers, hello) =
            (&self.shared.peers, Hello { is_founding: self.is_founding_with(peer), ..self.hello(peer, newly_met) });
        let Some(member) = peers.member(peer) else { return };
        let mut frame = peers.frame(peer, 0, Body::Hello(hello.clone()));
        if self.shared.supports_peer_keys() {
            let (keyring, record) = (&peers.keyring, self.shared.storage.identity.record().clone());
            let mut introduction = Introduction {
                key: Some(keyring.secret.public()),
                challenge: if record.peer_keys.contains_key(&peer.0) { 0 } else { keyring.challenge_for(peer) },
                wants_voucher: !record.has_voucher_from(peer),
                vouchers: record.vouchers,
                peer_keys: record.peer_keys,
                cluster_version: record.cluster_version,
                ..Introduction::default()
            };
            if pair_key.is_none() {
                introduction.urls_signature = keyring.secret.sign_urls(&frame, &hello.peer_urls);
            }
            complete(&mut introduction);
            frame.introduction = Some(introduction);
        }
        peers.deliver(&member, Lane::Control, &frame, pair_key);
    }

    /// Sends a refusal to the sender of `frame`, at its known URLs. A refusal is never answered with another.
    pub(crate) fn refuse(&self, frame: &Frame, reason: Reason) {
        let peers = &self.shared.peers;
        if let Some(member) = peers.member(frame.from()).filter(|_| !matches!(frame.body, Some(Body::Refusal(_)))) {
            self.send_refusal(frame, &member, peers.frame(frame.from(), 0, reason.into()));
        }
    }

    /// Tells a removed member of its removal. Its URLs and key are forgotten, so the refusal goes to the URLs in
    /// `hello`. Anyone can send that, so the refusal reveals no folder id except the one that `hello` named.
    pub(crate) fn refuse_sender(&self, frame: &Frame, hello: &Hello) {
        let member = MemberInfo { id: frame.from, peer_urls: hello.peer_urls.clone(), ..MemberInfo::default() };
        let mut refusal = self.shared.peers.frame(frame.from(), 0, Reason::Removed(Done {}).into());
        if self.shared.supports_peer_keys() {
            refusal.folder_id = hello.peer_folders.get(&self.id().0).copied().unwrap_or_default();
        }
        self.send_refusal(frame, &member, refusal);
    }

    /// Sends a refusal with a MAC for the key that `refused` claims, so that a forged frame cannot provoke a refusal
    /// that the real member would believe.
    fn send_refusal(&self, refused: &Frame, member: &MemberInfo, mut refusal: Frame) {
        let (peers, secret) = (&self.shared.peers, &self.shared.peers.keyring.secret);
        let mut pair_key = None;
        if let Some((asked, key)) = refused.introduction.as_ref().zip(self.claimed_key(refused)) {
            let (own, echo) = (Some(secret.public()), asked.challenge);
            refusal.introduction = Some(Introduction { key: own, echo, ..Introduction::default() });
            pair_key = secret.pair_with(key);
        }
        peers.deliver(member, Lane::Control, &refusal, pair_key);
    }

    pub(crate) fn claimed_key(&self, frame: &Frame) -> Option<PublicKey> {
        frame.introduction.as_ref().filter(|_| self.shared.supports_peer_keys())?.key
    }
}
