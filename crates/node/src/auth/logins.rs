//! Identifies callers by token or certificate. The store decides what they may do.

use std::sync::Arc;

use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_state::Store;
use quorate_state::auth::tokens::Tokens;
use quorate_state::auth::{Privilege, tokens};
use quorate_state::error::ApiError;
use quorate_state::proto::store::Identity;

use super::logged_rights::LoggedRights;
use super::passwords::Passwords;
use super::{Config, SIMPLE_TOKEN_DIGITS};
use crate::member::{Caller, Member, Requester, Secret};

/// Identifies callers, and checks whether they are logged in or root.
pub struct Logins<R: Runtime> {
    member: Arc<Member<R>>,
    pub config: Config,
    pub passwords: Passwords,
    tokens: Arc<Mutex<Tokens>>,
    logged_rights: LoggedRights,
}

impl<R: Runtime> Logins<R> {
    pub fn new(member: Arc<Member<R>>, config: Config, tokens: Arc<Mutex<Tokens>>) -> Self {
        let passwords = Passwords::new(config.bcrypt_cost, config.hashing_threads);
        Self { member, config, passwords, tokens, logged_rights: LoggedRights::default() }
    }

    /// Checks that `identity` has `rank` according to the auth changes in the log, if the member has yet to apply them.
    pub async fn check_privilege_by_log(&self, identity: &Identity, rank: Privilege) -> Result<(), ApiError> {
        self.logged_rights.check_privilege(&self.member, identity, rank).await
    }

    /// Checks that this member can serve the call, and identifies the caller.
    pub async fn admit_and_identify(&self, caller: &Caller) -> Result<Requester, ApiError> {
        self.member.admit(caller)?;
        self.identify(caller).await
    }

    /// Identifies the caller even while auth is off, since auth may be on by the time the request is served.
    pub async fn identify(&self, caller: &Caller) -> Result<Requester, ApiError> {
        let identity = match (&caller.token, &caller.common_name) {
            (Some(Secret(token)), _) if !token.is_empty() => {
                Box::pin(self.owner_of(token)).await?.unwrap_or_else(Identity::bad_token)
            }
            (_, Some(name)) => Identity::by_certificate(name.to_string()),
            _ => Identity::default(),
        };
        Ok(Requester { identity, connection: caller.connection.clone() })
    }

    /// Returns the identity behind a valid token. It catches up if needed, since the member that issued the token may
    /// be ahead of this one.
    async fn owner_of(&self, token: &str) -> Result<Option<Identity>, ApiError> {
        let config = &self.config;
        if let Some(jwt) = &config.jwt {
            let Some(identity) = jwt.verify(token, R::wall_clock()) else { return Ok(None) };
            let is_ahead = || identity.auth_revision > self.member.summary().logins.revision();
            if is_ahead() {
                self.member.catch_up(false).await?;
                // The token is from a history that a restore has undone, so no password change would revoke it.
                if is_ahead() {
                    return Ok(None);
                }
            }
            return Ok(Some(identity));
        }
        if token.len() != SIMPLE_TOKEN_DIGITS {
            return Ok(None);
        }
        let digest = tokens::digest(token);
        let validate_and_renew = || self.tokens.lock().validate_and_renew(&digest, R::wall_clock(), config.token_ttl);
        if let Some(identity) = validate_and_renew() {
            return Ok(Some(identity));
        }
        self.member.catch_up(false).await?;
        Ok(validate_and_renew())
    }

    /// Checks that `identity` has `rank` in the local state, for methods with no command for the store to check.
    pub async fn check_privilege(&self, identity: &Identity, rank: Privilege) -> Result<(), ApiError> {
        self.read_as(identity, rank, |_| ()).await
    }

    pub async fn read_as<T>(
        &self,
        identity: &Identity,
        rank: Privilege,
        read: impl FnOnce(&Store) -> T,
    ) -> Result<T, ApiError> {
        self.check_privilege_by_log(identity, rank).await?;
        self.member.read(|store| Ok(store.access(identity)?.check_privilege(rank).map(|()| read(store))?)).await
    }

    /// Admits the caller only if it is root according to every change acknowledged so far.
    pub async fn admit_root(&self, caller: &Caller) -> Result<Requester, ApiError> {
        let requester = self.admit_and_identify(caller).await?;
        self.member.catch_up(false).await?;
        self.check_privilege(&requester.identity, Privilege::Root).await?;
        Ok(requester)
    }
}
