//! Vouchers: signatures with which a member proves its key to a peer that has never heard of it.
//! A leader needs them for a follower that missed its joining.
//!
//! Members sign the keys of the peers that they meet, and pass on the vouchers that they hold themselves.
//! So each member holds a path of vouchers to itself from every member that has been there since before it joined.

use std::collections::BTreeMap;

use bytes::Bytes;

use super::SecretKey;
use crate::MemberId;
use crate::membership::changes::MEMBERS_MAX;
use crate::proto::raft::{MemberRecord, PublicKey, Voucher};

/// The most vouchers that a member keeps. Beyond this, those from the members that were met longest ago are dropped.
pub const VOUCHERS_MAX: usize = 4 * MEMBERS_MAX;

fn statement(cluster_id: u64, subject: MemberId, key: PublicKey) -> Vec<u8> {
    [b"quorate voucher".as_slice(), &cluster_id.to_le_bytes(), &subject.0.to_le_bytes(), &key.bytes()].concat()
}

impl SecretKey {
    pub fn vouch(&self, cluster_id: u64, signer: MemberId, subject: MemberId, key: PublicKey) -> Voucher {
        let signature = self.sign(&statement(cluster_id, subject, key));
        Voucher { signer: signer.0, signer_key: Some(self.public()), subject: subject.0, signature }
    }
}

impl MemberRecord {
    pub fn has_voucher_from(&self, peer: MemberId) -> bool {
        self.vouchers.iter().any(|voucher| (voucher.signer(), voucher.subject()) == (peer, self.member_id()))
    }

    /// Stores a peer's voucher for this member, and the vouchers that the peer holds.
    /// One voucher per signer is kept, and its subject must be this member or a signer that is already kept.
    pub fn keep_vouchers(&mut self, given: &Voucher, signers_own: &[Voucher]) {
        if given.subject() != self.member_id() || self.has_voucher_from(given.signer()) {
            return;
        }
        let before = std::mem::take(&mut self.vouchers);
        for voucher in [given].into_iter().chain(&before).chain(signers_own) {
            let is_new = |id| id != self.member_id() && self.vouchers.iter().all(|kept| kept.signer() != id);
            if self.vouchers.len() < VOUCHERS_MAX && is_new(voucher.signer()) && !is_new(voucher.subject()) {
                // Copy the signature, so that it does not keep a network buffer alive.
                self.vouchers.push(Voucher { signature: Bytes::copy_from_slice(&voucher.signature), ..*voucher });
            }
        }
    }

    /// Whether a path of vouchers leads from a key in this record to `key` as that of `member`. It may not pass
    /// through a member that is known to have been removed.
    pub fn is_vouched_for(&self, member: MemberId, key: PublicKey, vouchers: &[Voucher]) -> bool {
        let usable = vouchers.iter().take(VOUCHERS_MAX).filter(|voucher| !self.removed.contains(&voucher.signer));
        let by_signer: BTreeMap<_, _> = usable.map(|voucher| (voucher.signer(), voucher)).collect();
        let leads_there = |(&root, &root_key): (&u64, &PublicKey)| {
            let (mut signer, mut signer_key) = (MemberId(root), root_key);
            // A path with more steps than there are signers is a cycle.
            for _ in 0..by_signer.len() {
                let voucher = by_signer.get(&signer)?;
                let subject = voucher.subject();
                let subject_key = if subject == member { key } else { by_signer.get(&subject)?.signer_key? };
                if !signer_key.has_signed(&statement(self.cluster_id, subject, subject_key), &voucher.signature) {
                    return None;
                } else if subject == member {
                    return Some(());
                }
                (signer, signer_key) = (subject, subject_key);
            }
            None
        };
        self.peer_keys.iter().find_map(leads_there).is_some()
    }
}
