//! This member's key, and the pair key for each peer whose key is in its record.

use std::collections::BTreeMap;

use parking_lot::RwLock;
use quorate_log::MemberId;
use quorate_log::peers::keys::{PairKey, SecretKey};
use quorate_log::proto::raft::MemberRecord;

pub struct Keyring {
    pub secret: SecretKey,
    /// Drawn at each start, so that no challenge is used in two runs.
    salt: u64,
    pair_keys: RwLock<BTreeMap<MemberId, PairKey>>,
}

impl Keyring {
    pub fn new(secret: SecretKey, salt: u64, record: &MemberRecord) -> Self {
        let keyring = Self { secret, salt, pair_keys: RwLock::default() };
        keyring.learn(record);
        keyring
    }

    /// A peer's key never changes, so only the new ones cost anything.
    pub fn learn(&self, record: &MemberRecord) {
        for (&peer, &key) in record.peer_keys.iter().filter(|&(&peer, _)| self.pair_key(MemberId(peer)).is_none()) {
            let pair_key = self.secret.pair_with(key);
            self.pair_keys.write().extend(pair_key.map(|pair_key| (MemberId(peer), pair_key)));
        }
    }

    pub fn forget(&self, peer: MemberId) {
        self.pair_keys.write().remove(&peer);
    }

    pub fn pair_key(&self, peer: MemberId) -> Option<PairKey> {
        self.pair_keys.read().get(&peer).copied()
    }

    /// It is sent only to where `peer` is known to be, so whoever echoes it listens there.
    pub fn challenge_for(&self, peer: MemberId) -> u64 {
        self.secret.challenge_for(peer, self.salt)
    }
}
