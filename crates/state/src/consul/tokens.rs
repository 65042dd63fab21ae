//! Tokens, each of which stands for a user until it is revoked or the user is deleted.

use std::sync::Arc;

use bytes::Bytes;

use super::{Consul, Refusal};
use crate::auth::Auth;
use crate::proto::consul::Token;

const TOKENS_MAX: usize = 10_000;
const DESCRIPTION_BYTES_MAX: usize = 256;

impl Consul {
    pub(super) fn add_token(&mut self, token: &Token, auth: &Auth) -> Result<(), Refusal> {
        if auth.user(&token.user).is_err() {
            return Err(Refusal::not_found(format!("there is no user {:?}", token.user)));
        } else if token.description.len() > DESCRIPTION_BYTES_MAX {
            return Err(Refusal::bad(format!("a description has at most {DESCRIPTION_BYTES_MAX} bytes")));
        } else if self.view.tokens.len() >= TOKENS_MAX {
            return Err(Refusal::bad(format!("there are {TOKENS_MAX} tokens, which is the limit; revoke some")));
        }
        self.store_token(token.clone());
        Ok(())
    }

    pub(super) fn store_token(&mut self, token: Token) {
        // The copy keeps no file mapped.
        let digest = Bytes::copy_from_slice(&token.digest);
        self.view.tokens.insert(digest.to_vec(), Arc::new(Token { digest, ..token }));
    }

    pub(super) fn revoke_token(&mut self, id: &str) -> Result<(), Refusal> {
        match self.revoke_where(|token| token.id == id) {
            0 => Err(Refusal::not_found(format!("there is no token with the id {id:?}"))),
            _ => Ok(()),
        }
    }

    /// Revokes the tokens of deleted users, so that none of them stands for a later user of the same name.
    pub(crate) fn revoke_tokens_without_user(&mut self, auth: &Auth) {
        self.revoke_where(|token| auth.user(&token.user).is_err());
    }

    fn revoke_where(&mut self, is_revoked: impl Fn(&Token) -> bool) -> usize {
        let revoked =
            Vec::from_iter(self.view.tokens().filter(|token| is_revoked(token)).map(|token| token.digest.to_vec()));
        revoked.iter().for_each(|digest| _ = self.view.tokens.remove(digest));
        revoked.len()
    }
}
