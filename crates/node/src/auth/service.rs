//! The Auth service: logging in, and managing users and roles.

use std::sync::Arc;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_state::auth::{Access, Auth, Privilege, tokens};
use quorate_state::command::Response;
use quorate_state::error::ApiError;
use quorate_state::proto::authpb::User;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{AuthChange, Identity, Login, NewPassword};

use super::passwords::decode_hash;
use super::{LOGIN_BYTES_MAX, SIMPLE_TOKEN_DIGITS};
use crate::auth::logins::Logins;
use crate::member::proposer::Proposer;
use crate::member::{Caller, Member, Requester};

type Header = Option<ResponseHeader>;

/// Defines the Auth methods whose request is proposed unchanged.
macro_rules! changes {
    ($($method:ident($request:ty) as $change:ident -> $response:ident;)*) => {$(
        pub async fn $method(&self, caller: &Caller, request: $request) -> Result<$response, ApiError> {
            let requester = self.logins.admit_and_identify(caller).await?;
            Ok($response { header: self.change_auth(requester, Change::$change(request)).await? })
        }
    )*};
}

/// etcd's Auth service.
#[derive(Clone)]
pub struct AuthService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
}

impl<R: Runtime> AuthService<R> {
    /// Checks a password and issues a token. The token records the auth revision of the check, so one that races with a
    /// change of that password is never valid.
    pub async fn authenticate(
        &self,
        caller: &Caller,
        request: AuthenticateRequest,
    ) -> Result<AuthenticateResponse, ApiError> {
        self.member.admit_even_on_learner(caller)?;
        // Limit the size first: an unauthenticated request may wait long in the hashing queue.
        if request.name.len() + request.password.len() > LOGIN_BYTES_MAX {
            return Err(ApiError::AuthFailed);
        }
        self.member.catch_up(false).await?;
        let (header, auth_revision, hash) = self
            .member
            .read(|store| {
                let auth = Some(store.auth()).filter(|auth| auth.is_enabled()).ok_or(ApiError::AuthNotEnabled)?;
                let hash = auth.user(&request.name).ok().map(|user| user.password_hash.clone());
                let hash = hash.map(|hash| hash.ok_or(ApiError::NoPasswordUser)).transpose()?;
                Ok((store.view().header(), auth.revision(), hash))
            })
            .await?;
        self.logins.passwords.verify::<R>(request.password, hash).await?;
        let token = self.issue_token(Identity::by_token(request.name, auth_revision)).await?;
        Ok(AuthenticateResponse { header: self.member.complete_header(header), token })
    }

    async fn issue_token(&self, identity: Identity) -> Result<String, ApiError> {
        let now = R::wall_clock();
        if let Some(jwt) = self.logins.config.jwt.clone() {
            return R::blocking(move || jwt.issue(identity, now)).await;
        }
        let token = format!("{:0SIMPLE_TOKEN_DIGITS$x}", super::random_bits::<R>());
        let token_digest = tokens::digest(&token).to_vec().into();
        let login = Login { token_digest, identity: Some(identity), issued_at_ms: now.as_millis() as u64 };
        self.proposer.propose(Identity::member(), Action::Login(login)).await?;
        Ok(token)
    }

    changes! {
        auth_enable(AuthEnableRequest) as Enable -> AuthEnableResponse;
        auth_disable(AuthDisableRequest) as Disable -> AuthDisableResponse;
        user_delete(AuthUserDeleteRequest) as DeleteUser -> AuthUserDeleteResponse;
        user_grant_role(AuthUserGrantRoleRequest) as GrantRole -> AuthUserGrantRoleResponse;
        user_revoke_role(AuthUserRevokeRoleRequest) as RevokeRole -> AuthUserRevokeRoleResponse;
        role_add(AuthRoleAddRequest) as AddRole -> AuthRoleAddResponse;
        role_delete(AuthRoleDeleteRequest) as DeleteRole -> AuthRoleDeleteResponse;
        role_grant_permission(AuthRoleGrantPermissionRequest) as GrantPermission -> AuthRoleGrantPermissionResponse;
        role_revoke_permission(AuthRoleRevokePermissionRequest) as RevokePermission -> AuthRoleRevokePermissionResponse;
    }

    pub async fn user_add(
        &self,
        caller: &Caller,
        request: AuthUserAddRequest,
    ) -> Result<AuthUserAddResponse, ApiError> {
        // The store checks for root too, but only after the password has been hashed.
        let requester = self.logins.admit_root(caller).await?;
        let password = match (request.password, request.hashed_password) {
            _ if request.options.is_some_and(|options| options.no_password) => Bytes::new(),
            (password, hash) if password.is_empty() && !hash.is_empty() => decode_hash(&hash)?,
            (password, _) => self.logins.passwords.hash::<R>(password).await?,
        };
        let user = User { name: request.name.into(), password, roles: Vec::new(), options: request.options };
        Ok(AuthUserAddResponse { header: self.change_auth(requester, Change::AddUser(user)).await? })
    }

    pub async fn user_change_password(
        &self,
        caller: &Caller,
        request: AuthUserChangePasswordRequest,
    ) -> Result<AuthUserChangePasswordResponse, ApiError> {
        let requester = self.logins.admit_root(caller).await?;
        let hash = match (request.password, request.hashed_password) {
            (password, _) if !password.is_empty() => self.logins.passwords.hash::<R>(password).await?,
            (_, hash) if !hash.is_empty() => decode_hash(&hash)?,
            // As in etcd, an empty hash means that no password matches from now on.
            _ => Bytes::new(),
        };
        let change = Change::SetPassword(NewPassword { user: request.name, hash });
        Ok(AuthUserChangePasswordResponse { header: self.change_auth(requester, change).await? })
    }

    /// Reports whether auth is on. As in etcd, this needs no login, so that a client can ask whether to log in. A bad
    /// token is still refused.
    pub async fn auth_status(&self, caller: &Caller, _: AuthStatusRequest) -> Result<AuthStatusResponse, ApiError> {
        let identity = Some(self.logins.admit_and_identify(caller).await?.identity)
            .filter(|identity| *identity != Identity::default());
        self.member.catch_up(false).await?;
        let (header, (auth_revision, enabled)) = self
            .member
            .read(|store| {
                identity.iter().try_for_each(|identity| store.access(identity).map(drop))?;
                Ok((store.view().header(), store.auth().change_stamp()))
            })
            .await?;
        Ok(AuthStatusResponse { header: self.member.complete_header(header), enabled, auth_revision })
    }

    pub async fn user_list(&self, caller: &Caller, _: AuthUserListRequest) -> Result<AuthUserListResponse, ApiError> {
        let (header, users) = self.read_auth_as_root(caller, Auth::user_names).await?;
        Ok(AuthUserListResponse { header, users })
    }

    pub async fn role_list(&self, caller: &Caller, _: AuthRoleListRequest) -> Result<AuthRoleListResponse, ApiError> {
        let (header, roles) = self.read_auth_as_root(caller, Auth::role_names).await?;
        Ok(AuthRoleListResponse { header, roles })
    }

    /// Returns a user's roles. Root may look up anyone, and other users only themselves.
    pub async fn user_get(
        &self,
        caller: &Caller,
        request: AuthUserGetRequest,
    ) -> Result<AuthUserGetResponse, ApiError> {
        let roles_of_user = |identity: &Identity, access: Access, auth: &Auth| {
            access.check_privilege(if identity.user == request.name {
                Privilege::LoggedIn
            } else {
                Privilege::Root
            })?;
            Ok(auth.user(&request.name)?.roles.iter().cloned().collect())
        };
        let (header, roles) = self.read_auth(caller, roles_of_user).await?;
        Ok(AuthUserGetResponse { header, roles })
    }

    /// Returns a role's permissions. Root may look up any role, and other users only their own.
    pub async fn role_get(
        &self,
        caller: &Caller,
        request: AuthRoleGetRequest,
    ) -> Result<AuthRoleGetResponse, ApiError> {
        let permissions = |_: &Identity, access: Access, auth: &Auth| {
            access.check_role(&request.role)?;
            Ok(auth.role(&request.role)?.permissions.clone())
        };
        let (header, perm) = self.read_auth(caller, permissions).await?;
        Ok(AuthRoleGetResponse { header, perm })
    }

    async fn change_auth(&self, requester: Requester, change: Change) -> Result<Header, ApiError> {
        match self.proposer.propose_for(requester, Action::Auth(AuthChange { change: Some(change) })).await? {
            Response::Auth(header) => Ok(self.member.complete_header(header)),
            _ => unreachable!("the store answers each action in kind"),
        }
    }

    async fn read_auth_as_root<T>(&self, caller: &Caller, read: fn(&Auth) -> T) -> Result<(Header, T), ApiError> {
        self.read_auth(caller, |_, access, auth| access.check_privilege(Privilege::Root).map(|()| read(auth))).await
    }

    async fn read_auth<T>(
        &self,
        caller: &Caller,
        read: impl FnOnce(&Identity, Access, &Auth) -> Result<T, ApiError>,
    ) -> Result<(Header, T), ApiError> {
        let identity = self.logins.admit_and_identify(caller).await?.identity;
        self.member.catch_up(false).await?;
        let (header, found) = self
            .member
            .read(|store| Ok((store.view().header(), read(&identity, store.access(&identity)?, store.auth())?)))
            .await?;
        Ok((self.member.complete_header(header), found))
    }
}
