//! This member's secret key, and the pair key shared with each peer whose public key is in the member record.

use std::collections::BTreeMap;

use parking_lot::RwLock;
use quorate_log::MemberId;
use quorate_log::peers::keys::{PairKey, SecretKey};
use quorate_log::proto::raft::MemberRecord;

pub struct Keyring {
    pub secret: SecretKey,
    /// A random number drawn at each start, so that no challenge is reused after a restart.
    salt: u64,
    pair_keys: RwLock<BTreeMap<MemberId, PairKey>>,
}

impl Keyring {
    pub fn new(secret: SecretKey, salt: u64, record: &MemberRecord) -> Self {
        let keyring = Self { secret, salt, pair_keys: RwLock::default() };
        keyring.learn(record);
        keyring
    }

    /// Derives the pair keys that are missing. A peer's key never changes, so existing ones are not derived again.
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

    /// The challenge for `peer`. It is sent only to that peer's known URLs, so whoever echoes it listens there.
    pub fn challenge_for(&self, peer: MemberId) -> u64 {
        self.secret.challenge_for(peer, self.salt)
    }
}
