//! Checks permissions before proposing, so that forbidden commands stay out of the log. `apply` checks them again.

use futures_util::FutureExt;
use quorate_rt::Runtime;
use quorate_state::Store;
use quorate_state::error::ApiError;
use quorate_state::proto::store::Identity;
use quorate_state::proto::store::command::Action;

use crate::member::Member;

pub async fn check_rights<R: Runtime>(
    member: &Member<R>,
    identity: &Identity,
    action: &Action,
) -> Result<(), ApiError> {
    member.engine().ready().await?;
    let check = |store: &Store| Ok(store.access(identity)?.check_action(action)?);
    let verdict = match action {
        // Skip the check if the state is busy: a renewal that waited for a long command could come too late.
        Action::LeaseRenew(_) if identity.is_login() => member.read(check).now_or_never().unwrap_or(Ok(())),
        _ => member.read(check).await,
    };
    if verdict.is_ok() {
        return Ok(());
    }
    // Catch up and retry: the permission may have been granted through a member that is ahead of this one.
    member.catch_up(false).await?;
    member.read(check).await
}
