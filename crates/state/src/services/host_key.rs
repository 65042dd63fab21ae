//! The key by which one copy of an agent's folder, on one boot of one machine, is told from every other.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use serde::{Deserialize, Serialize};

use super::keys::Place;

pub struct HostKey(SigningKey);

/// In base64.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicKey(Arc<str>);

impl HostKey {
    /// `secret` is in the folder, and a copy has it too. `location` is what a copy cannot share while both are in use.
    pub fn derive(secret: &str, location: &str) -> Self {
        Self(SigningKey::from_bytes(&blake3::derive_key("quorate host key", format!("{secret} {location}").as_bytes())))
    }

    pub fn public(&self) -> PublicKey {
        PublicKey(BASE64_STANDARD_NO_PAD.encode(self.0.verifying_key()).into())
    }

    pub fn sign_exit(&self, place: &Place) -> String {
        BASE64_STANDARD_NO_PAD.encode(self.0.sign(&exit_statement(place)).to_bytes())
    }
}

impl PublicKey {
    pub fn has_signed_exit(&self, place: &Place, signature: &str) -> bool {
        let decode = |text: &str| BASE64_STANDARD_NO_PAD.decode(text).unwrap_or_default();
        match (VerifyingKey::try_from(&decode(&self.0)[..]), Signature::from_slice(&decode(signature))) {
            (Ok(key), Ok(signature)) => key.verify_strict(&exit_statement(place), &signature).is_ok(),
            _ => false,
        }
    }
}

fn exit_statement(place: &Place) -> bytes::Bytes {
    place.key("quorate exit ")
}
