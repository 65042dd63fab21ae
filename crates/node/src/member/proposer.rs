//! Checks, encodes and proposes commands. Every command reaches the log through this module.

use std::sync::Arc;

use prost::Message;
use quorate_log::proposals::Priority;
use quorate_log::{Term, Unavailable};
use quorate_rt::Runtime;
use quorate_rt::uploads::UNQUEUED_BYTES_MAX;
use quorate_state::command::Response;
use quorate_state::error::{ApiError, Code};
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{Command, Identity};

use super::machine::Outcome;
use super::{Member, Requester};
use crate::alarms::quota::Quota;
use crate::auth::screening::check_rights;
use crate::services::local_users::check_local_user;

/// Turns actions into commands, proposes them, and waits for their responses.
pub struct Proposer<R: Runtime> {
    pub member: Arc<Member<R>>,
    pub quota: Arc<Quota<R>>,
    pub request_bytes_max: usize,
    pub read_limits: ReadLimits,
}

/// Size limits on what a write may return from the reads that are done after it is applied.
#[derive(Clone, Copy)]
pub struct ReadLimits {
    pub txn_bytes: usize,
    pub other_bytes: usize,
}

impl<R: Runtime> Proposer<R> {
    /// Proposes a client's command, unless it is sure to be refused. It resolves once this member has applied it.
    pub async fn propose_for(&self, requester: Requester, action: Action) -> Result<Response, ApiError> {
        // With auth off, skip the permission check, so that a write does not wait to read the state.
        if !self.member.engine().status().borrow().ready || self.member.summary().logins.are_required() {
            Box::pin(check_rights(&self.member, &requester.identity, &action)).await?;
        }
        check_local_user(&self.member, &requester, &action).await?;
        self.quota.check_space(&requester.identity, &action).await?;
        self.propose(requester.identity, action).await
    }

    /// Proposes a command. It is queued before the future is polled, so small ones keep the order of the calls.
    pub fn propose(
        &self,
        identity: Identity,
        action: Action,
    ) -> impl Future<Output = Result<Response, ApiError>> + use<R> {
        let bytes = action.encoded_len();
        let too_large = bytes > self.request_bytes_max;
        let priority = match action {
            // Behind a backlog of puts, a renewal could come too late for a lease whose holder is alive.
            Action::LeaseRenew(_) => Priority::Urgent,
            Action::Consul(ref consul) if consul.is_renewal() && bytes <= UNQUEUED_BYTES_MAX => Priority::Urgent,
            _ if bytes > UNQUEUED_BYTES_MAX => Priority::Bulk,
            _ => Priority::Normal,
        };
        let command =
            if too_large { Err(ApiError::RequestTooLarge) } else { self.check_allowed_while_corrupt(&action) };
        let command = command.and_then(|()| self.encode_command(identity, action));
        let proposed = command.map(|command| self.member.engine().propose(priority, command));
        self.response_to(proposed)
    }

    /// Proposes one of the member's own commands, which needs no permission.
    pub fn propose_as_member(
        &self,
        priority: Priority,
        action: Action,
    ) -> impl Future<Output = Result<Response, ApiError>> + use<R> {
        let command = self.encode_command(Identity::member(), action);
        let proposed = command.map(|command| self.member.engine().propose(priority, command));
        self.response_to(proposed)
    }

    fn response_to<F: Future<Output = Result<Outcome, Unavailable>>>(
        &self,
        proposed: Result<F, ApiError>,
    ) -> impl Future<Output = Result<Response, ApiError>> + use<R, F> {
        let (member, read_limits) = (self.member.clone(), self.read_limits);
        async move {
            match proposed?.await?? {
                (response, reads) if reads.is_empty() => Ok(response),
                (response, reads) => {
                    let is_txn = matches!(response, Response::Txn(_));
                    let bytes_max = if is_txn { read_limits.txn_bytes } else { read_limits.other_bytes };
                    member.run_large_read(move || reads.complete(response, bytes_max as u64)).await
                }
            }
        }
    }

    /// Proposes one of the member's own commands, only while it leads `term`. Returns whether it was applied.
    pub async fn propose_as_leader(&self, term: Term, action: Action) -> bool {
        let Ok(command) = self.encode_command(Identity::member(), action) else { return false };
        self.member.engine().propose_as_leader(term, command).await
    }

    /// Encodes a command, and checks it against the cluster version so that none is logged before all members know it.
    fn encode_command(&self, identity: Identity, action: Action) -> Result<bytes::Bytes, ApiError> {
        self.check_memory(&action)?;
        let caller = Some(identity).filter(|identity| *identity != Identity::default());
        let (quota_bytes, proposer) = self.quota.in_force();
        let mut command = Command { action: Some(action), caller, quota_bytes, proposer: proposer.0, version: 0 };
        self.quota.drop_refused_data(&mut command);
        Ok(command.for_cluster(|| self.member.engine().cluster_version())?.encode_to_vec().into())
    }

    /// Refuses an action that would grow a store that already fills its share of this member's memory.
    fn check_memory(&self, action: &Action) -> Result<(), ApiError> {
        if self.member.store_fills_memory() && action.grows() {
            let cause = "the store fills this member's memory; delete keys and compact, or give it more";
            return Err(ApiError::explained(Code::ResourceExhausted, cause));
        }
        Ok(())
    }

    /// Refuses actions while CORRUPT names this member. It still renews leases, and lets an operator log in and disarm
    /// the alarm.
    fn check_allowed_while_corrupt(&self, action: &Action) -> Result<(), ApiError> {
        match action {
            Action::Alarm(_) | Action::Login(_) | Action::LeaseRenew(_) => Ok(()),
            Action::Consul(consul) if consul.is_renewal() => Ok(()),
            _ => self.member.check_not_corrupt(),
        }
    }
}

/// Proposes an action, and completes the header of its response.
macro_rules! propose {
    ($service:expr, $requester:expr, $action:ident($request:expr) -> $response:ident) => {
        match $service.proposer.propose_for($requester, Action::$action($request)).await? {
            Response::$response(mut response) => {
                response.header = $service.member.complete_header(response.header);
                Ok(response)
            }
            _ => unreachable!("the store answers each action in kind"),
        }
    };
}
pub(crate) use propose;
