//! Counts which fields of requests, and which errors, a run has used. A sweep fails on any that it has never used.
//!
//! The lists name every field and every error, so a new one does not compile until it is listed.

use quorate_state::error::ApiError;
use quorate_state::proto::etcd::compare::TargetUnion;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;

use crate::journal::{self, Usage};
use crate::workload::{Call, History};
use crate::zookeeper::usage as znode_usage;

fn count(usage: &mut Usage, name: &'static str) {
    *usage.entry(name).or_default() += 1;
}

trait Fields {
    /// Counts each field that differs from its default.
    fn count_fields(&self, usage: &mut Usage);
}

fn is_set<T: Default + PartialEq>(field: &T) -> bool {
    *field != T::default()
}

macro_rules! fields {
    ($($message:ident { $($field:ident),* })*) => {
        const FIELDS: &[&str] = &[$(stringify!($message), $(concat!(stringify!($message), ".", stringify!($field)),)*)*];
        $(impl Fields for $message {
            fn count_fields(&self, usage: &mut Usage) {
                let $message { $($field),* } = self;
                count(usage, stringify!($message));
                $(if is_set($field) { count(usage, concat!(stringify!($message), ".", stringify!($field))) })*
            }
        })*
    };
}

fields! {
    RangeRequest {
        key, range_end, limit, revision, sort_order, sort_target, serializable, keys_only, count_only,
        min_mod_revision, max_mod_revision, min_create_revision, max_create_revision
    }
    PutRequest { key, value, lease, prev_kv, ignore_value, ignore_lease }
    DeleteRangeRequest { key, range_end, prev_kv }
    TxnRequest { compare, success, failure }
    Compare { result, target, key, range_end, target_union }
    CompactionRequest { revision, physical }
    WatchCreateRequest { key, range_end, start_revision, progress_notify, filters, prev_kv, watch_id, fragment }
    LeaseGrantRequest { ttl, id }
    LeaseRevokeRequest { id }
    LeaseKeepAliveRequest { id }
    LeaseTimeToLiveRequest { id, keys }
    LeaseLeasesRequest {}
    HashKvRequest { revision }
    HashRequest {}
    StatusRequest {}
    AlarmRequest { action, member_id, alarm }
    MemberAddRequest { peer_ur_ls, is_learner }
    MemberRemoveRequest { id }
    MemberUpdateRequest { id, peer_ur_ls }
    MemberPromoteRequest { id }
    MemberListRequest { linearizable }
    MoveLeaderRequest { target_id }
    AuthenticateRequest { name, password }
    AuthStatusRequest {}
    AuthEnableRequest {}
    AuthDisableRequest {}
    AuthUserAddRequest { name, password, options, hashed_password }
    AuthUserDeleteRequest { name }
    AuthUserChangePasswordRequest { name, password, hashed_password }
    AuthUserGrantRoleRequest { user, role }
    AuthUserRevokeRoleRequest { name, role }
    AuthUserGetRequest { name }
    AuthUserListRequest {}
    AuthRoleAddRequest { name }
    AuthRoleDeleteRequest { role }
    AuthRoleGrantPermissionRequest { name, perm }
    AuthRoleRevokePermissionRequest { role, key, range_end }
    AuthRoleGetRequest { role }
    AuthRoleListRequest {}
}

/// The alternatives within fields, which [`count_txn`] and [`count_requests`] tell apart.
const ALTERNATIVES: [&str; 10] = [
    "Compare.version",
    "Compare.create_revision",
    "Compare.mod_revision",
    "Compare.value",
    "Compare.lease",
    "RequestOp.request_range",
    "RequestOp.request_put",
    "RequestOp.request_delete_range",
    "RequestOp.request_txn",
    "WatchRequest.cancel_request",
];

macro_rules! errors {
    (used: $($used:ident),*; $($reason:literal: $($unused:ident),*;)*) => {
        const ERRORS: &[&str] = &[$(concat!("error ", stringify!($used))),*];

        /// Counts an error that a member has given a client.
        pub(crate) fn note_error(error: &ApiError) {
            let name = match error {
                $(ApiError::$used { .. } => concat!("error ", stringify!($used)),)*
                $($(ApiError::$unused { .. })|* => return,)*
            };
            journal::with(|journal| count(&mut journal.usage, name));
        }
    };
}

errors! {
    used: EmptyKey, KeyNotFound, ValueProvided, LeaseProvided, TooManyOps, DuplicateKey, InvalidSortOption,
        RequestTooLarge, Compacted, FutureRevision, NoSpace, LeaseNotFound, LeaseExists, LeaseTtlTooLarge,
        TooManyRequests, NoLeader, Timeout, Stopped, MemberNotFound, PeerUrlExists, BadMemberUrls, NotLearner,
        LearnerBehind, TooManyLearners, NotEnoughMembers, Unhealthy, NotForLearner, NotLeader, BadTransferee, UserEmpty,
        UserExists, UserNotFound, RoleEmpty, RoleExists, RoleNotFound, RoleNotGranted, PermissionNotGiven,
        PermissionNotGranted, PermissionDenied, NoRootUser, NoRootRole, InvalidAuthChange, AuthNotEnabled, AuthFailed,
        InvalidToken, NoPasswordUser, SessionExpired, NobodyElected, NotElected, LeaderKeyMissing, Invalid, Unavailable,
        Explained, NeedsClusterVersion;
    "only members whose data differs give it": Corrupt;
    "they need more data than a run has": AuthFull, ResponseTooLarge, ComparesTooMuch, ResponseLost, RangeTooLarge,
        ResponseDropped;
    "no state decides them": PasswordTooLong, Unsupported;
}

pub fn never_used(usage: &Usage) -> Vec<&'static str> {
    FIELDS
        .iter()
        .chain(&ALTERNATIVES)
        .chain(ERRORS)
        .chain(znode_usage::USED)
        .copied()
        .filter(|name| !usage.contains_key(name))
        .collect()
}

/// Counts the fields of the requests that got an answer.
pub fn count_requests(history: &History, usage: &mut Usage) {
    macro_rules! each {
        ($call:expr, $($variant:ident)*) => {
            match $call {
                Call::Txn(txn) => count_txn(txn, usage),
                $(Call::$variant(request) => request.count_fields(usage),)*
            }
        };
    }
    for operation in history.operations.iter().filter(|operation| operation.result.is_ok()) {
        each!(
            &operation.call, Range Put Delete Compact Grant Revoke Renew TimeToLive Leases Hash HashAll Status Alarm Add
            Remove Update Promote Members MoveLeader Authenticate AuthStatus EnableAuth DisableAuth AddUser DeleteUser
            SetPassword GrantRole RevokeRole GetUser Users AddRole DeleteRole GrantPermission RevokePermission GetRole Roles
        );
    }
    for watch in history.watches.iter().filter(|watch| watch.responses.len() > 1) {
        watch.request.count_fields(usage);
        watch.cancelled_at.inspect(|_| count(usage, "WatchRequest.cancel_request"));
    }
}

fn count_txn(txn: &TxnRequest, usage: &mut Usage) {
    txn.count_fields(usage);
    for compare in &txn.compare {
        compare.count_fields(usage);
        match compare.target_union {
            Some(TargetUnion::Version(_)) => count(usage, "Compare.version"),
            Some(TargetUnion::CreateRevision(_)) => count(usage, "Compare.create_revision"),
            Some(TargetUnion::ModRevision(_)) => count(usage, "Compare.mod_revision"),
            Some(TargetUnion::Value(_)) => count(usage, "Compare.value"),
            Some(TargetUnion::Lease(_)) => count(usage, "Compare.lease"),
            None => {}
        }
    }
    for step in txn.success.iter().chain(&txn.failure).flat_map(|step| &step.request) {
        let name = match step {
            Request::RequestRange(_) => "RequestOp.request_range",
            Request::RequestPut(_) => "RequestOp.request_put",
            Request::RequestDeleteRange(_) => "RequestOp.request_delete_range",
            Request::RequestTxn(nested) => {
                count_txn(nested, usage);
                "RequestOp.request_txn"
            }
        };
        count(usage, name);
    }
}
