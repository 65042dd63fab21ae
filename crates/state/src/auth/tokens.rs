//! The simple tokens that one member knows.
//!
//! Logins reach every member through the log, but each member expires a token by itself, counting from its last use on
//! that member. So the table is no part of the replicated state, and a client whose token is gone logs in again.

use std::collections::BTreeMap;
use std::time::Duration;

use sha2::{Digest, Sha256};

use crate::proto::store::{Identity, Login};

/// The most tokens kept. At this limit, the least recently used quarter is dropped.
pub const TOKENS_MAX: usize = if cfg!(test) { 8 } else { 1 << 16 };

/// The SHA-256 of a token. Only the digest is logged and kept, so no file holds a token that works.
pub type TokenDigest = [u8; 32];

pub fn digest(token: &str) -> TokenDigest {
    Sha256::digest(token).into()
}

struct Token {
    identity: Identity,
    /// When the token was last used. It is wall-clock time, so that a replay of the log revives no old login.
    used_at: Duration,
}

/// The simple tokens that this member knows, by digest.
#[derive(Default)]
pub struct Tokens(BTreeMap<TokenDigest, Token>);

impl Tokens {
    pub fn insert(&mut self, login: &Login) {
        let (Ok(digest), Some(identity)) = (login.token_digest[..].try_into(), login.identity.clone()) else { return };
        if self.0.len() >= TOKENS_MAX {
            let mut by_use: Vec<_> = self.0.iter().map(|(&digest, token)| (token.used_at, digest)).collect();
            let (oldest, ..) = by_use.select_nth_unstable(TOKENS_MAX / 4);
            oldest.iter().for_each(|(_, digest)| _ = self.0.remove(digest));
        }
        self.0.insert(digest, Token { identity, used_at: Duration::from_millis(login.issued_at_ms) });
    }

    /// Returns the token's identity and gives it another `ttl`, or a bad-token identity if it has expired. `None` means
    /// that this member does not know the token, or not yet.
    pub fn validate_and_renew(&mut self, digest: &TokenDigest, now: Duration, ttl: Duration) -> Option<Identity> {
        let token = self.0.get_mut(digest)?;
        if now.saturating_sub(token.used_at) > ttl {
            return Some(Identity::bad_token());
        }
        token.used_at = now;
        Some(token.identity.clone())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TTL: Duration = Duration::from_secs(10);

    fn log_in(tokens: &mut Tokens, name: &str, at_seconds: u64) {
        let (token_digest, identity) = (digest(name).to_vec().into(), Some(Identity::by_token(name.to_owned(), 1)));
        tokens.insert(&Login { token_digest, identity, issued_at_ms: at_seconds * 1000 });
    }

    fn user(tokens: &mut Tokens, name: &str, at_seconds: u64) -> Option<String> {
        tokens.validate_and_renew(&digest(name), Duration::from_secs(at_seconds), TTL).map(|identity| identity.user)
    }

    #[test]
    fn a_token_lasts_while_it_is_used_and_a_late_use_does_not_revive_it() {
        let mut tokens = Tokens::default();
        log_in(&mut tokens, "ann", 100);
        let seen = [110, 120, 131, 132].map(|at| user(&mut tokens, "ann", at).unwrap());
        assert_eq!(seen, ["ann", "ann", "", ""]);
        assert_eq!(user(&mut tokens, "bob", 100), None);
    }

    #[test]
    fn a_flood_of_logins_leaves_a_token_in_use_alone() {
        let mut tokens = Tokens::default();
        log_in(&mut tokens, "ann", 0);
        for at in 1..100 {
            log_in(&mut tokens, &at.to_string(), at);
            assert_eq!(user(&mut tokens, "ann", at).unwrap(), "ann");
            assert!(tokens.0.len() <= TOKENS_MAX);
        }
    }
}
