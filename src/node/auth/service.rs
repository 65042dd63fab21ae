//! The methods of the Auth service that manage users and roles.

use bytes::Bytes;

use super::passwords::decode_hash;
use crate::core::error::ApiError;
use crate::core::proto::authpb::User;
use crate::core::proto::etcd::*;
use crate::core::proto::store::{AuthChange, Identity, NewPassword, auth_change::Change, command::Action};
use crate::core::store::Response;
use crate::core::store::auth::{Access, Auth, Rank};
use crate::engine::env::Runtime;
use crate::node::{Caller, Node};

type Header = Option<ResponseHeader>;

/// The methods whose request goes into the log as it is.
macro_rules! changes {
    ($($method:ident($request:ty) as $change:ident -> $response:ident;)*) => {$(
        pub async fn $method(&self, caller: &Caller, request: $request) -> Result<$response, ApiError> {
            let identity = self.admit_and_identify(caller).await?;
            Ok($response { header: self.change_auth(identity, Change::$change(request)).await? })
        }
    )*};
}

impl<R: Runtime> Node<R> {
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
        // The store checks again, but only after the work of hashing.
        let identity = self.admit_root(caller).await?;
        let password = match (request.password, request.hashed_password) {
            _ if request.options.is_some_and(|options| options.no_password) => Bytes::new(),
            (password, hash) if password.is_empty() && !hash.is_empty() => decode_hash(&hash)?,
            (password, _) => self.0.passwords.hash::<R>(password).await?,
        };
        let user = User { name: request.name.into(), password, roles: Vec::new(), options: request.options };
        Ok(AuthUserAddResponse { header: self.change_auth(identity, Change::AddUser(user)).await? })
    }

    pub async fn user_change_password(
        &self,
        caller: &Caller,
        request: AuthUserChangePasswordRequest,
    ) -> Result<AuthUserChangePasswordResponse, ApiError> {
        let identity = self.admit_root(caller).await?;
        let hash = match (request.password, request.hashed_password) {
            (password, _) if !password.is_empty() => self.0.passwords.hash::<R>(password).await?,
            (_, hash) if !hash.is_empty() => decode_hash(&hash)?,
            // As in etcd, no password matches from now on.
            _ => Bytes::new(),
        };
        let change = Change::SetPassword(NewPassword { user: request.name, hash });
        Ok(AuthUserChangePasswordResponse { header: self.change_auth(identity, change).await? })
    }

    /// As in etcd, it needs no login, so that a client can ask whether to log in. A bad token is still refused.
    pub async fn auth_status(&self, caller: &Caller, _: AuthStatusRequest) -> Result<AuthStatusResponse, ApiError> {
        let identity = Some(self.admit_and_identify(caller).await?).filter(|identity| *identity != Identity::default());
        self.catch_up(false).await?;
        let (header, (auth_revision, enabled)) = self
            .read(|store| {
                identity.iter().try_for_each(|identity| store.access(identity).map(drop))?;
                Ok((store.view().header(), store.auth().edition()))
            })
            .await?;
        Ok(AuthStatusResponse { header: self.complete_header(header), enabled, auth_revision })
    }

    pub async fn user_list(&self, caller: &Caller, _: AuthUserListRequest) -> Result<AuthUserListResponse, ApiError> {
        let (header, users) = self.read_auth_as_root(caller, Auth::user_names).await?;
        Ok(AuthUserListResponse { header, users })
    }

    pub async fn role_list(&self, caller: &Caller, _: AuthRoleListRequest) -> Result<AuthRoleListResponse, ApiError> {
        let (header, roles) = self.read_auth_as_root(caller, Auth::role_names).await?;
        Ok(AuthRoleListResponse { header, roles })
    }

    /// Users may look themselves up.
    pub async fn user_get(
        &self,
        caller: &Caller,
        request: AuthUserGetRequest,
    ) -> Result<AuthUserGetResponse, ApiError> {
        let roles_of_user = |identity: &Identity, access: Access, auth: &Auth| {
            access.check_rank(if identity.user == request.name { Rank::LoggedIn } else { Rank::Root })?;
            Ok(auth.user(&request.name)?.roles.iter().cloned().collect())
        };
        let (header, roles) = self.read_auth(caller, roles_of_user).await?;
        Ok(AuthUserGetResponse { header, roles })
    }

    /// Users may look up their own roles.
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

    async fn change_auth(&self, identity: Identity, change: Change) -> Result<Header, ApiError> {
        match self.propose_for(identity, Action::Auth(AuthChange { change: Some(change) })).await? {
            Response::Auth(header) => Ok(self.complete_header(header)),
            _ => unreachable!("the store answers each action in kind"),
        }
    }

    async fn read_auth_as_root<T>(&self, caller: &Caller, read: fn(&Auth) -> T) -> Result<(Header, T), ApiError> {
        self.read_auth(caller, |_, access, auth| access.check_rank(Rank::Root).map(|()| read(auth))).await
    }

    async fn read_auth<T>(
        &self,
        caller: &Caller,
        read: impl FnOnce(&Identity, Access, &Auth) -> Result<T, ApiError>,
    ) -> Result<(Header, T), ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.catch_up(false).await?;
        let (header, found) = self
            .read(|store| Ok((store.view().header(), read(&identity, store.access(&identity)?, store.auth())?)))
            .await?;
        Ok((self.complete_header(header), found))
    }
}
