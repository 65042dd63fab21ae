//! Without auth, loopback is open to every user of the machine. Only root and the member's own may direct the hosts.

use crate::core::error::{ApiError, Code};
use crate::core::proto::etcd::request_op::Request;
use crate::core::proto::store::{auth_change::Change, command::Action};
use crate::core::services::keys::{self, HOSTS, KNOWN_HOSTS, SERVICES};
use crate::engine::env::Runtime;
use crate::node::Node;

const REFUSAL: &str = "services are commands that hosts run, so without auth only root and the user who runs the member may \
    change them, or the members and logins of a cluster that has them; use sudo, or turn on auth";

/// A client on this machine that has shown no certificate.
pub trait LocalClient: std::fmt::Debug + Send + Sync {
    /// Whether it is known to run as root, or as this member's user. It blocks.
    fn is_own_user(&self) -> bool;
}

impl<R: Runtime> Node<R> {
    pub(in crate::node) async fn check_local_user(&self, action: &Action) -> Result<(), ApiError> {
        let is_directing =
            |request: &Request| matches!(request, Request::RequestPut(put) if keys::directs_hosts(&put.key));
        let has_auth = || self.0.summary.lock().logins.are_required();
        let needs_own_user = match action {
            Action::Put(put) => keys::directs_hosts(&put.key) && !has_auth(),
            Action::Txn(txn) => txn.any_operation(&is_directing) && !has_auth(),
            // Otherwise a user could turn auth on, write a spec as its root, and turn it off again.
            Action::Auth(auth) if matches!(auth.change, Some(Change::Disable(_))) || !has_auth() => {
                Box::pin(self.has_keys_in(&[SERVICES, HOSTS, KNOWN_HOSTS])).await
            }
            _ => false,
        };
        if needs_own_user { Box::pin(self.require_own_user()).await } else { Ok(()) }
    }

    /// A member can write any key.
    pub(in crate::node) async fn check_local_user_for_members(&self) -> Result<(), ApiError> {
        let has_auth = self.0.summary.lock().logins.are_required();
        if !has_auth && self.has_keys_in(&[SERVICES, HOSTS, KNOWN_HOSTS]).await {
            self.require_own_user().await
        } else {
            Ok(())
        }
    }

    async fn require_own_user(&self) -> Result<(), ApiError> {
        let Some(client) = self.1.as_ref().and_then(|connection| connection.local_client.clone()) else {
            return Ok(());
        };
        if self.in_bulk(move || Ok::<_, ApiError>(client.is_own_user())).await? {
            Ok(())
        } else {
            Err(ApiError::explained(Code::PermissionDenied, REFUSAL))
        }
    }
}
