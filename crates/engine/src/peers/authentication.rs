//! Authenticates frames: checks that each is from the member that it names, and refuses a member whose data folder has
//! been wiped or replaced.
//!
//! A frame is accepted if its MAC is valid for the sender's key. That key is recorded once, beside the sender's folder
//! id. It comes from the log, from the leader that added this member, from a path of vouchers, or from whoever answers
//! a challenge at the sender's peer URL in the membership.
//!
//! Protocol 1 has no MAC. While the cluster is at that version, a frame is also accepted if it shows a folder id that
//! only members have been told.

use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::{Frame, Hello, Refusal, Request, TermCheck, request};
use quorate_log::proto::raft::{MemberRecord, PublicKey};
use quorate_log::versions::PROOFS_SINCE;
use quorate_rt::{Lane, Runtime};
use tokio::sync::oneshot;

use crate::fault::Fault;
use crate::machine::StateMachine;
use crate::{Engine, Rejected};

impl<R: Runtime, M: StateMachine> Engine<R, M> {
    /// Authenticates the sender of `frame`, and answers a hello message. `encoded` is the frame as it was received.
    pub(crate) async fn check_sender(&self, frame: &Frame, encoded: &[u8]) -> Result<(), Rejected> {
        let (peers, from) = (&self.shared.peers, frame.from());
        let hello = if let Some(Body::Hello(hello)) = &frame.body { Some(hello) } else { None };
        let is_removed = self.shared.storage.identity.record().removed.contains(&from.0);
        if let Some(hello) = hello.filter(|_| is_removed) {
            self.refuse_sender(frame, hello);
        }
        if is_removed || from == self.id() || (hello.is_none() && !peers.knows(from)) {
            return Err(Rejected::UnknownSender(from));
        }
        self.check_folder(frame)?;
        let key = self.trusted_key(frame);
        let pair_key = peers.keyring.pair_key(from).or_else(|| peers.keyring.secret.pair_with(key?));
        let is_proven = pair_key.is_some_and(|pair_key| pair_key.proves(encoded));
        let is_accepted = is_proven || self.is_accepted_without_mac(frame);
        let newly_met = is_accepted && self.record_peer(frame, key.filter(|_| is_proven)).await?;
        if let Some(hello) = hello {
            let was_unknown = !peers.knows(from);
            let signature = frame.introduction.as_ref().map_or(&[][..], |introduction| &introduction.urls_signature);
            if is_accepted || key.is_some_and(|key| key.has_signed_urls(frame, &hello.peer_urls, signature)) {
                peers.introduce(from, &hello.peer_urls);
            } else if self.is_this_member_shown_to_be_wiped(hello) {
                self.shared.fail(Fault::Wiped(from.0));
            }
            self.answer_hello(frame, is_proven, was_unknown || newly_met);
        } else if newly_met {
            self.send_hello(from, true);
        }
        match is_accepted {
            true if peers.knows(from) => Ok(()),
            true => Err(Rejected::UnknownSender(from)),
            false => Err(self.drop_unproven(frame)),
        }
    }

    /// Refuses a sender whose folder id or key has changed.
    /// A wiped member has lost its votes and its log, so it must not pass for its old self.
    fn check_folder(&self, frame: &Frame) -> Result<(), Rejected> {
        let is_other = {
            let record = self.shared.storage.identity.record();
            let keys = record.peer_keys.get(&frame.from).zip(self.claimed_key(frame));
            record.peer_folders.get(&frame.from).is_some_and(|&folder_id| folder_id != frame.folder_id)
                || keys.is_some_and(|(&recorded, claimed)| recorded != claimed)
        };
        if is_other {
            self.refuse(frame, Reason::FolderId(frame.folder_id));
            return Err(Rejected::OtherFolder(frame.from()));
        }
        Ok(())
    }

    /// The sender's public key, if it is recorded, vouched for, or comes with the answer to a challenge.
    /// The frame's MAC has yet to be checked against it.
    fn trusted_key(&self, frame: &Frame) -> Option<PublicKey> {
        let recorded = self.shared.storage.identity.record().peer_keys.get(&frame.from).copied();
        recorded.or_else(|| {
            let (key, vouchers) = (self.claimed_key(frame)?, &frame.introduction.as_ref()?.vouchers);
            let is_vouched_for = || self.shared.storage.identity.record().is_vouched_for(frame.from(), key, vouchers);
            (self.answers_challenge(frame) || is_vouched_for()).then_some(key)
        })
    }

    /// Whether the frame echoes this member's challenge, and so is from whoever listens at its sender's peer URL. That
    /// holds even for a frame from another cluster. A plain reply has no `echo` field, and echoes it as its call id.
    pub(crate) fn answers_challenge(&self, frame: &Frame) -> bool {
        let echo = match (&frame.introduction, &frame.body) {
            (Some(introduction), _) => introduction.echo,
            (None, Some(Body::Reply(_))) => frame.call,
            _ => return false,
        };
        echo == self.shared.peers.keyring.challenge_for(frame.from())
    }

    fn is_accepted_without_mac(&self, frame: &Frame) -> bool {
        if !self.shared.supports_peer_keys() {
            return true;
        } else if self.cluster_version() >= PROOFS_SINCE || is_refusal_for_claimed_key(frame) {
            return false;
        }
        let record = self.shared.storage.identity.record();
        let is_known = |(id, folder_id): (&u64, &u64)| {
            Some(folder_id)
                == if *id == record.member_id { Some(&record.folder_id) } else { record.peer_folders.get(id) }
        };
        is_known((&frame.from, &frame.folder_id))
            || match &frame.body {
                Some(Body::Hello(hello)) => hello.peer_folders.iter().any(is_known),
                Some(Body::Refusal(Refusal { reason: Some(Reason::FolderId(own)) })) => *own == record.folder_id,
                _ => frame.protocol < PROOFS_SINCE && self.answers_challenge(frame),
            }
    }

    fn drop_unproven(&self, frame: &Frame) -> Rejected {
        let peers = &self.shared.peers;
        if frame.protocol < PROOFS_SINCE && self.cluster_version() >= PROOFS_SINCE {
            return Rejected::NoProofs(frame.protocol);
        } else if frame.protocol < PROOFS_SINCE {
            // Protocol 1 has no challenge field, but a reply echoes the id of its call.
            let check = Body::Request(Request { kind: Some(request::Kind::TermCheck(TermCheck {})) });
            peers.send(frame.from(), Lane::Control, peers.keyring.challenge_for(frame.from()), check);
        }
        Rejected::Unproven(frame.from())
    }

    /// Records the sender's folder id, and its key and vouchers if authenticated, before the frame is acted on.
    /// Returns whether the two members may have dropped each other's frames until now.
    async fn record_peer(&self, frame: &Frame, proven_key: Option<PublicKey>) -> Result<bool, Rejected> {
        let (from, folder_id) = (frame.from(), frame.folder_id);
        let introduction = frame.introduction.as_ref().filter(|_| proven_key.is_some());
        let vouchers =
            introduction.and_then(|introduction| Some((introduction.voucher.clone()?, introduction.vouchers.clone())));
        let (is_new, is_vouched_for) = {
            let record = self.shared.storage.identity.record();
            let is_new_key = proven_key.is_some() && !record.peer_keys.contains_key(&from.0);
            (
                is_new_key || !record.peer_folders.contains_key(&from.0),
                vouchers.is_some() && !record.has_voucher_from(from),
            )
        };
        if !is_new && !is_vouched_for {
            return Ok(false);
        }
        let note = move |record: &mut MemberRecord| {
            if *record.peer_folders.entry(from.0).or_insert(folder_id) == folder_id {
                proven_key.into_iter().for_each(|key| _ = record.peer_keys.entry(from.0).or_insert(key));
                vouchers.iter().for_each(|(given, signers_own)| record.keep_vouchers(given, signers_own));
            }
        };
        let (shared, (done, recorded)) = (self.shared.clone(), oneshot::channel());
        // Write in a separate task, because the caller is cancelled if its connection closes.
        self.shared.halt.spawn::<R>(async move {
            shared.storage.identity.update(note).await?;
            shared.peers.keyring.learn(&shared.storage.identity.record());
            done.send(()).ok();
            Ok(())
        });
        recorded.await.map_err(|_| Rejected::Stopped)?;
        // Another folder id or key may have been recorded for the sender meanwhile.
        self.check_folder(frame)?;
        let newly_met = is_new && self.shared.supports_peer_keys();
        if newly_met {
            self.handle_link_lost(from);
        }
        Ok(newly_met)
    }

    /// Whether to believe an unauthenticated hello message which says that this member was wiped. A wiped founder knows
    /// no peer's key, and no member may be left at the URLs in its flags. So it believes anyone, but only while it has
    /// no data to lose, and either is the sole member or its founders have not all agreed on a version with keys.
    fn is_this_member_shown_to_be_wiped(&self, hello: &Hello) -> bool {
        let (shared, record) = (&self.shared, self.shared.storage.identity.record().clone());
        let is_alone = record.membership.is_some_and(|membership| membership.members.len() == 1);
        hello.peer_folders.get(&shared.id.0).is_some_and(|&folder_id| folder_id != record.folder_id)
            && shared.holds_no_data()
            && (is_alone || self.cluster_version() < PROOFS_SINCE)
    }
}

/// Whether the frame is a refusal addressed to one key.
/// It is meant for whoever claimed this member's id with that key, and that may have been someone else.
fn is_refusal_for_claimed_key(frame: &Frame) -> bool {
    frame.introduction.is_some() && matches!(frame.body, Some(Body::Refusal(_)))
}
