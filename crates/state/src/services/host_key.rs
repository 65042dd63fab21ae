//! A host's signing key. It differs between copies of an agent's data folder, and between boots of one machine.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use super::keys::PlacementId;

/// The key with which an agent identifies its host, and signs the exits of `at_most_one` instances.
pub struct HostKey(SigningKey);

/// The public half of a host key, in base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(Arc<str>);

impl HostKey {
    /// Derives the key from `secret`, which is stored in the data folder and so is shared by its copies, and from
    /// `location`, which two copies cannot share while both are in use.
    pub fn derive(secret: &str, location: &str) -> Self {
        Self(SigningKey::from_bytes(&blake3::derive_key("quorate host key", format!("{secret} {location}").as_bytes())))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(BASE64_STANDARD_NO_PAD.encode(self.0.verifying_key()).into())
    }

    pub fn sign_exit(&self, placement_id: &PlacementId) -> String {
        BASE64_STANDARD_NO_PAD.encode(self.0.sign(&exit_statement(placement_id)).to_bytes())
    }
}

impl PublicKey {
    pub fn has_signed_exit(&self, placement_id: &PlacementId, signature: &str) -> bool {
        let decode = |text: &str| BASE64_STANDARD_NO_PAD.decode(text).unwrap_or_default();
        match (VerifyingKey::try_from(&decode(&self.0)[..]), Signature::from_slice(&decode(signature))) {
            (Ok(key), Ok(signature)) => key.verify_strict(&exit_statement(placement_id), &signature).is_ok(),
            _ => false,
        }
    }
}

fn exit_statement(placement_id: &PlacementId) -> bytes::Bytes {
    placement_id.key("quorate exit ")
}
