//! The file format of a member's secret key, which is kept in two copies. It is stored apart from the member record,
//! because a release without keys would rewrite that record and drop the key.

use ed25519_dalek::SigningKey;

use super::SecretKey;
use crate::checksum;

pub const COPIES: [&str; 2] = ["key.0", "key.1"];
const MAGIC: &[u8; 8] = b"QRTPRKEY";

pub fn encode(key: &SecretKey) -> Vec<u8> {
    let seed = key.0.as_bytes();
    [MAGIC.as_slice(), seed, &checksum(&[MAGIC, seed]).to_le_bytes()].concat()
}

/// Decodes one copy of the key file, or returns `None` if it is damaged.
pub fn decode(bytes: &[u8]) -> Option<SecretKey> {
    let key = SecretKey(SigningKey::from_bytes(bytes.get(MAGIC.len()..)?.first_chunk()?));
    (encode(&key) == bytes).then_some(key)
}
