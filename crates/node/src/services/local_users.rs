//! Restricts which local users may change what hosts run. Without auth, loopback is open to every user of the machine,
//! so only root and the user who runs the member are allowed.

use quorate_rt::Runtime;
use quorate_state::error::{ApiError, Code};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::store::auth_change::Change;
use quorate_state::proto::store::command::Action;
use quorate_state::services::keys;
use quorate_state::services::keys::{HOSTS, KNOWN_HOSTS, SERVICES};

use crate::member::{Member, Requester};

const REFUSAL: &str = "services are commands that hosts run, so without auth only root and the user who runs the member may \
    change them, or the members and logins of a cluster that has them; use sudo, or turn on auth";

pub async fn check_local_user<R: Runtime>(
    member: &Member<R>,
    requester: &Requester,
    action: &Action,
) -> Result<(), ApiError> {
    let is_directing = |request: &Request| matches!(request, Request::RequestPut(put) if keys::directs_hosts(&put.key));
    let has_auth = || member.summary().logins.are_required();
    let needs_own_user = match action {
        Action::Put(put) => keys::directs_hosts(&put.key) && !has_auth(),
        Action::Txn(txn) => txn.any_operation(&is_directing) && !has_auth(),
        // Otherwise a user could turn auth on, write a spec as its root, and turn it off again.
        Action::Auth(auth) if matches!(auth.change, Some(Change::Disable(_))) || !has_auth() => {
            Box::pin(member.has_keys_in(&[SERVICES, HOSTS, KNOWN_HOSTS])).await
        }
        _ => false,
    };
    if needs_own_user { Box::pin(require_own_user(member, requester)).await } else { Ok(()) }
}

/// Restricts membership changes to root and the member's own user, if the cluster has services or hosts but no auth. An
/// added member could write any key.
pub async fn check_local_user_for_members<R: Runtime>(
    member: &Member<R>,
    requester: &Requester,
) -> Result<(), ApiError> {
    let has_auth = member.summary().logins.are_required();
    if !has_auth && member.has_keys_in(&[SERVICES, HOSTS, KNOWN_HOSTS]).await {
        require_own_user(member, requester).await
    } else {
        Ok(())
    }
}

async fn require_own_user<R: Runtime>(member: &Member<R>, requester: &Requester) -> Result<(), ApiError> {
    let Some(client) = requester.connection.as_ref().and_then(|connection| connection.local_client.clone()) else {
        return Ok(());
    };
    if member.run_bulk_read(move || Ok::<_, ApiError>(client.is_own_user())).await? {
        Ok(())
    } else {
        Err(ApiError::explained(Code::PermissionDenied, REFUSAL))
    }
}
