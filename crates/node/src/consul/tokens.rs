//! Making, listing and revoking tokens. Each needs root.

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_state::auth::tokens::digest;
use quorate_state::consul::api::uuid;
use quorate_state::error::ApiError;
use quorate_state::proto::consul::command::Kind;
use quorate_state::proto::consul::{AddTokenResponse, Empty, RevokeTokenRequest, Token, TokensResponse};

use super::{ConsulService, Credentials};
use crate::member::Caller;
use crate::services::local_users::check_local_user_for_members;

impl<R: Runtime> ConsulService<R> {
    pub async fn add_token(&self, caller: &Caller, token: Token) -> Result<AddTokenResponse, ApiError> {
        let requester = self.logins.admit_root(caller).await?;
        // A token that is made while auth is off is a login once it is on.
        check_local_user_for_members(&self.member, &requester).await?;
        let (id, secret) = (format!("{:016x}", R::random()), uuid([R::random(), R::random()]));
        let (digest, created_ms) = (Bytes::copy_from_slice(&digest(&secret)), R::wall_clock().as_millis() as u64);
        let token = Token { id: id.clone(), digest, created_ms, ..token };
        self.propose(Kind::AddToken(token), Credentials::of(requester.identity)).await??;
        Ok(AddTokenResponse { id, secret })
    }

    /// Lists the tokens, the oldest first.
    pub async fn list_tokens(&self, caller: &Caller, _: Empty) -> Result<TokensResponse, ApiError> {
        self.logins.admit_root(caller).await?;
        let view = self.member.read_data(|store| Ok(store.consul().view().clone())).await?;
        let mut tokens = Vec::from_iter(view.tokens().map(|token| Token { digest: Bytes::new(), ..token.clone() }));
        tokens.sort_by_key(|token| token.created_ms);
        Ok(TokensResponse { tokens })
    }

    pub async fn revoke_token(&self, caller: &Caller, request: RevokeTokenRequest) -> Result<Empty, ApiError> {
        let requester = self.logins.admit_root(caller).await?;
        self.propose(Kind::RevokeToken(request.id), Credentials::of(requester.identity)).await??;
        Ok(Empty {})
    }
}
