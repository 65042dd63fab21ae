//! Logins: gives out tokens, and tells who a caller is. What a caller may do is for the store to say.

pub mod jwt;
mod logged_rights;
mod passwords;
mod screening;
mod service;

use std::sync::Arc;
use std::time::Duration;

use self::jwt::Jwt;
pub(super) use self::logged_rights::LoggedRights;
pub(super) use self::passwords::Passwords;
use super::{Caller, Node, Secret};
use crate::core::error::ApiError;
use crate::core::proto::etcd::{AuthenticateRequest, AuthenticateResponse};
use crate::core::proto::store::{Identity, Login, command::Action};
use crate::core::store::Store;
use crate::core::store::auth::Rank;
use crate::core::tokens;
use crate::engine::env::Runtime;

/// In hex.
pub(super) const LOGIN_BYTES_MAX: usize = 64 << 10;
const SIMPLE_TOKEN_DIGITS: usize = 32;

#[derive(Clone, Debug)]
pub struct Config {
    /// Without it, tokens are simple ones.
    pub jwt: Option<Arc<Jwt>>,
    /// How long a simple token lasts after its last use.
    pub token_ttl: Duration,
    pub bcrypt_cost: u32,
    /// How many passwords are hashed at a time.
    pub hashing_threads: usize,
}

impl Default for Config {
    fn default() -> Self {
        Self { jwt: None, token_ttl: Duration::from_secs(300), bcrypt_cost: 10, hashing_threads: 1 }
    }
}

fn random_bits<R: Runtime>() -> u128 {
    u128::from(R::random()) << 64 | u128::from(R::random())
}

impl<R: Runtime> Node<R> {
    /// A token names the auth revision at which its password was checked. So one that races with a change of that
    /// password is void from the start.
    pub async fn authenticate(
        &self,
        caller: &Caller,
        request: AuthenticateRequest,
    ) -> Result<AuthenticateResponse, ApiError> {
        self.admit_on_learner(caller)?;
        // A login may wait long for its turn, and nobody has been let in yet.
        if request.name.len() + request.password.len() > LOGIN_BYTES_MAX {
            return Err(ApiError::AuthFailed);
        }
        self.catch_up(false).await?;
        let (header, auth_revision, hash) = self
            .read(|store| {
                let auth = Some(store.auth()).filter(|auth| auth.is_enabled()).ok_or(ApiError::AuthNotEnabled)?;
                let hash = auth.user(&request.name).ok().map(|user| user.password_hash.clone());
                let hash = hash.map(|hash| hash.ok_or(ApiError::NoPasswordUser)).transpose()?;
                Ok((store.view().header(), auth.revision(), hash))
            })
            .await?;
        self.0.passwords.verify::<R>(request.password, hash).await?;
        let token = self.issue_token(Identity::by_token(request.name, auth_revision)).await?;
        Ok(AuthenticateResponse { header: self.complete_header(header), token })
    }

    async fn issue_token(&self, identity: Identity) -> Result<String, ApiError> {
        let now = R::wall_clock();
        if let Some(jwt) = self.config().auth.jwt.clone() {
            return R::blocking(move || jwt.issue(identity, now)).await;
        }
        let token = format!("{:0SIMPLE_TOKEN_DIGITS$x}", random_bits::<R>());
        let token_digest = tokens::digest(&token).to_vec().into();
        let login = Login { token_digest, identity: Some(identity), issued_at_ms: now.as_millis() as u64 };
        self.propose(Identity::member(), Action::Login(login)).await?;
        Ok(token)
    }

    /// Admits the caller, and says who it is.
    pub(super) async fn admit_and_identify(&self, caller: &Caller) -> Result<Identity, ApiError> {
        self.admit(caller)?;
        self.identify(caller).await
    }

    /// Whether auth is on does not matter here: it may be by the time the request is served.
    pub(super) async fn identify(&self, caller: &Caller) -> Result<Identity, ApiError> {
        match (&caller.token, &caller.common_name) {
            (Some(Secret(token)), _) if !token.is_empty() => {
                Ok(Box::pin(self.owner_of(token)).await?.unwrap_or_else(Identity::bad_token))
            }
            (_, Some(name)) => Ok(Identity::by_certificate(name.to_string())),
            _ => Ok(Identity::default()),
        }
    }

    /// The token may come from a member that is further on than this one.
    async fn owner_of(&self, token: &str) -> Result<Option<Identity>, ApiError> {
        let config = &self.config().auth;
        if let Some(jwt) = &config.jwt {
            let Some(identity) = jwt.verify(token, R::wall_clock()) else { return Ok(None) };
            let is_ahead = || identity.auth_revision > self.0.summary.lock().logins.revision();
            if is_ahead() {
                self.catch_up(false).await?;
                // It is from a history that a restore has undone, and no change of password would end it.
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
        let redeem = || self.0.tokens.lock().redeem(&digest, R::wall_clock(), config.token_ttl);
        if let Some(identity) = redeem() {
            return Ok(Some(identity));
        }
        self.catch_up(false).await?;
        Ok(redeem())
    }

    /// For a method that has no command for the store to check. It goes by what this member knows.
    pub(super) async fn check_rank(&self, identity: &Identity, rank: Rank) -> Result<(), ApiError> {
        self.read_as(identity, rank, |_| ()).await
    }

    pub(super) async fn read_as<T>(
        &self,
        identity: &Identity,
        rank: Rank,
        read: impl FnOnce(&Store) -> T,
    ) -> Result<T, ApiError> {
        self.check_rank_by_log(identity, rank).await?;
        self.read(|store| Ok(store.access(identity)?.check_rank(rank).map(|()| read(store))?)).await
    }

    /// Admits only a caller who is root after every change acknowledged so far.
    pub(super) async fn admit_root(&self, caller: &Caller) -> Result<Identity, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(false).await?;
        self.check_rank(&identity, Rank::Root).await?;
        Ok(identity)
    }
}
