//! The file format of a member's secret key. It is kept in two copies, and apart from the member's record, which a
//! release that knows no keys would write again without it.

use ed25519_dalek::SigningKey;

use super::SecretKey;
use crate::checksum;

pub const COPIES: [&str; 2] = ["key.0", "key.1"];
const MAGIC: &[u8; 8] = b"QRTPRKEY";

pub fn encode(key: &SecretKey) -> Vec<u8> {
    let seed = key.0.as_bytes();
    [MAGIC.as_slice(), seed, &checksum(&[MAGIC, seed]).to_le_bytes()].concat()
}

/// Nothing, if the copy is damaged.
pub fn decode(bytes: &[u8]) -> Option<SecretKey> {
    let key = SecretKey(SigningKey::from_bytes(bytes.get(MAGIC.len()..)?.first_chunk()?));
    (encode(&key) == bytes).then_some(key)
}
