//! The keys with which members authenticate each other.
//!
//! Each data folder has one Ed25519 key. Two members derive a shared pair key from theirs by X25519, and each frame
//! between them ends with a MAC under it. The Ed25519 key also signs vouchers and peer URLs, for a member that has no
//! pair key yet.

pub mod file;
pub mod vouchers;

#[cfg(test)]
mod tests;

use bytes::Bytes;
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use prost::Message;

use crate::MemberId;
use crate::proto::peer::Frame;
use crate::proto::raft::{MemberInfo, PublicKey};

/// The tag and the length of `Frame::proof`, as protobuf writes them.
const PROOF_HEAD: [u8; 3] = [0xca, 0x01, blake3::OUT_LEN as u8];
pub const PROOF_FIELD_BYTES: usize = PROOF_HEAD.len() + blake3::OUT_LEN;

/// The private Ed25519 key of a member's data folder.
#[derive(Clone)]
pub struct SecretKey(SigningKey);

/// The MAC key for the frames between two members. Only those two know it.
#[derive(Clone, Copy)]
pub struct PairKey([u8; 32]);

fn bytes_of(words: [u64; 4]) -> [u8; 32] {
    std::array::from_fn(|at| words[at / 8].to_le_bytes()[at % 8])
}

impl SecretKey {
    pub fn from_random(words: [u64; 4]) -> Self {
        Self(SigningKey::from_bytes(&bytes_of(words)))
    }

    pub fn public(&self) -> PublicKey {
        let bytes = self.0.verifying_key().to_bytes();
        let [first, second, third, fourth] = std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at]));
        PublicKey { first, second, third, fourth }
    }

    /// Derives the pair key shared with `peer`.
    /// Returns `None` if `peer` is not a valid key, or is a weak one with which anyone could compute the result.
    pub fn pair_with(&self, peer: PublicKey) -> Option<PairKey> {
        let shared = peer.point()?.to_montgomery().mul_clamped(self.0.to_scalar_bytes());
        let mut both = [self.public().bytes(), peer.bytes()];
        both.sort_unstable();
        Some(PairKey(blake3::derive_key("quorate pair key", [shared.to_bytes(), both[0], both[1]].as_flattened())))
    }

    /// A challenge for `peer`: a number that nobody can compute without this key. It is never zero.
    pub fn challenge_for(&self, peer: MemberId, salt: u64) -> u64 {
        let material = [self.0.as_bytes().as_slice(), &peer.0.to_le_bytes(), &salt.to_le_bytes()].concat();
        u64::from_le_bytes(blake3::derive_key("quorate challenge", &material).as_chunks().0[0]).max(1)
    }

    /// Signs the peer URLs of the sender of `frame`. The signature is valid only for that frame's receiver.
    pub fn sign_urls(&self, frame: &Frame, urls: &[String]) -> Bytes {
        self.sign(&urls_statement(frame, urls))
    }

    fn sign(&self, statement: &[u8]) -> Bytes {
        self.0.sign(statement).to_bytes().to_vec().into()
    }
}

impl PublicKey {
    pub fn has_signed_urls(self, frame: &Frame, urls: &[String], signature: &[u8]) -> bool {
        self.has_signed(&urls_statement(frame, urls), signature)
    }

    fn has_signed(self, statement: &[u8], signature: &[u8]) -> bool {
        let Ok(signature) = Signature::from_slice(signature) else { return false };
        self.point().is_some_and(|key| key.verify_strict(statement, &signature).is_ok())
    }

    fn bytes(self) -> [u8; 32] {
        bytes_of([self.first, self.second, self.third, self.fourth])
    }

    fn point(self) -> Option<VerifyingKey> {
        VerifyingKey::from_bytes(&self.bytes()).ok().filter(|key| !key.is_weak())
    }
}

fn urls_statement(frame: &Frame, urls: &[String]) -> Vec<u8> {
    let member = MemberInfo { id: frame.from, peer_urls: urls.to_vec(), ..MemberInfo::default() }.encode_to_vec();
    [b"quorate urls".as_slice(), &frame.cluster_id.to_le_bytes(), &frame.to.to_le_bytes(), &member].concat()
}

impl PairKey {
    /// Appends the field `proof` to an encoded frame: a MAC of all the bytes before it.
    /// Those name the cluster, the sender and the receiver, so the frame is valid for no others.
    pub fn append_proof(&self, encoded: &mut Vec<u8>) {
        let proof = blake3::keyed_hash(&self.0, encoded);
        encoded.extend_from_slice(&PROOF_HEAD);
        encoded.extend_from_slice(proof.as_bytes());
    }

    pub fn proves(&self, encoded: &[u8]) -> bool {
        let Some((rest, proof)) = encoded.split_last_chunk::<{ blake3::OUT_LEN }>() else { return false };
        // `blake3::Hash` compares in constant time.
        rest.strip_suffix(&PROOF_HEAD).is_some_and(|covered| blake3::keyed_hash(&self.0, covered) == *proof)
    }
}
