//! Keeps out of the log what `apply` would refuse for lack of a right. `apply` still has the last word.

use futures_util::FutureExt;

use crate::core::error::ApiError;
use crate::core::proto::store::{Identity, command::Action};
use crate::core::store::{Response, Store};
use crate::engine::env::Runtime;
use crate::node::Node;

impl<R: Runtime> Node<R> {
    /// Every command of a client goes this way.
    pub(in crate::node) async fn propose_for(&self, identity: Identity, action: Action) -> Result<Response, ApiError> {
        // With auth off, a write does not wait for a look at the state.
        if !self.engine().status().borrow().ready || self.0.summary.lock().logins.are_required() {
            Box::pin(self.screen(&identity, &action)).await?;
        }
        self.check_local_user(&action).await?;
        self.check_space(&identity, &action).await?;
        self.propose(identity, action).await
    }

    pub(in crate::node) async fn screen(&self, identity: &Identity, action: &Action) -> Result<(), ApiError> {
        self.engine().ready().await?;
        let check = |store: &Store| Ok(store.access(identity)?.check_action(action)?);
        let verdict = match action {
            // A renewal that waited for a long command could come too late.
            Action::LeaseRenew(_) if identity.is_login() => self.read(check).now_or_never().unwrap_or(Ok(())),
            _ => self.read(check).await,
        };
        if verdict.is_ok() {
            return Ok(());
        }
        // The right may have been given through a member that is further on.
        self.catch_up(false).await?;
        self.read(check).await
    }
}
