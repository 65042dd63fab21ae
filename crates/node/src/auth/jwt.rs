//! Signed tokens (JWTs) with etcd's claims. Any member that has the key can verify one, so no token table is needed.

use std::time::Duration;

use jsonwebtoken::{Algorithm, DecodingKey, EncodingKey, Header, Validation};
use quorate_state::error::ApiError;
use quorate_state::proto::store::Identity;
use serde::{Deserialize, Serialize};

/// Issues and verifies JWTs with one algorithm and its keys.
pub struct Jwt {
    /// The signing key, or `None` on a member that only verifies tokens.
    signing: Option<EncodingKey>,
    verifying: DecodingKey,
    algorithm: Algorithm,
    validation: Validation,
    ttl: Duration,
}

#[derive(Serialize, Deserialize)]
struct Claims {
    username: String,
    revision: u64,
    /// The expiry time, in seconds since 1970.
    exp: Option<u64>,
    #[serde(skip_serializing)]
    nbf: Option<u64>,
}

impl Jwt {
    pub fn new(algorithm: Algorithm, signing: Option<EncodingKey>, verifying: DecodingKey, ttl: Duration) -> Self {
        let mut validation = Validation::new(algorithm);
        // `verify` checks the times itself, because the library would read the system clock.
        (validation.validate_exp, validation.validate_nbf, validation.validate_aud) = (false, false, false);
        validation.required_spec_claims.clear();
        Self { signing, verifying, algorithm, validation, ttl }
    }

    pub fn issue(&self, identity: Identity, now: Duration) -> Result<String, ApiError> {
        let key = self.signing.as_ref();
        let key = key.ok_or(ApiError::Unsupported("this member has no priv-key to sign tokens; log in at another"))?;
        let exp = Some(now.saturating_add(self.ttl).as_secs().saturating_add(1));
        let claims = Claims { username: identity.user, revision: identity.auth_revision, exp, nbf: None };
        let token = jsonwebtoken::encode(&Header::new(self.algorithm), &claims, key);
        token.map_err(|_| ApiError::Unsupported("the priv-key cannot sign with this sign-method"))
    }

    pub fn verify(&self, token: &str, now: Duration) -> Option<Identity> {
        let Claims { username, revision, exp, nbf } =
            jsonwebtoken::decode(token, &self.verifying, &self.validation).ok()?.claims;
        let current = (nbf.unwrap_or(0)..exp.unwrap_or(u64::MAX)).contains(&now.as_secs());
        current.then(|| Identity::by_token(username, revision))
    }
}

impl std::fmt::Debug for Jwt {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Jwt").field("algorithm", &self.algorithm).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn keyed(algorithm: Algorithm, secret: &[u8]) -> Jwt {
        let signing = Some(EncodingKey::from_secret(secret));
        Jwt::new(algorithm, signing, DecodingKey::from_secret(secret), Duration::from_secs(60))
    }

    #[test]
    fn a_token_counts_until_it_expires_and_only_under_its_own_key_and_method() {
        let (jwt, ann, at) = (keyed(Algorithm::HS256, b"k"), Identity::by_token("ann".into(), 7), Duration::from_secs);
        let token = jwt.issue(ann.clone(), at(1000)).unwrap();
        assert_eq!(jwt.verify(&token, at(1060)), Some(ann));
        assert_eq!(jwt.verify(&token, at(1061)), None);
        assert_eq!(keyed(Algorithm::HS256, b"other").verify(&token, at(1000)), None);
        assert_eq!(keyed(Algorithm::HS384, b"k").verify(&token, at(1000)), None);
        // The header says {"alg":"none"}.
        let unsigned = format!("eyJhbGciOiJub25lIn0.{}.", token.split('.').nth(1).unwrap());
        assert_eq!(jwt.verify(&unsigned, at(1000)), None);
    }
}
