//! The record of what clients asked and were told.

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;

use crate::Revision;

/// Requests that are drawn from the whole grammar write only keys with this prefix. It sorts after all other keys, so
/// they can delete open-ended ranges.
pub const DRAWN_PREFIX: &[u8] = b"~";

macro_rules! calls {
    ($($name:ident($request:ty) -> $response:ty;)*) => {
        #[derive(Clone, Debug)]
        pub enum Call { $($name($request),)* }

        #[derive(Clone, Debug, PartialEq)]
        pub enum Answer { $($name($response),)* }

        impl Answer {
            pub fn header(&self) -> ResponseHeader {
                match self { $(Answer::$name(response) => response.header.unwrap_or_default(),)* }
            }

            /// Replaces the header with one that names only `revision`.
            pub fn at(mut self, revision: Revision) -> Self {
                let header = Some(ResponseHeader { revision, ..ResponseHeader::default() });
                match &mut self { $(Answer::$name(response) => response.header = header,)* }
                self
            }
        }
    };
}

calls! {
    Range(RangeRequest) -> RangeResponse;
    Put(PutRequest) -> PutResponse;
    Delete(DeleteRangeRequest) -> DeleteRangeResponse;
    Txn(TxnRequest) -> TxnResponse;
    Compact(CompactionRequest) -> CompactionResponse;
    Grant(LeaseGrantRequest) -> LeaseGrantResponse;
    Revoke(LeaseRevokeRequest) -> LeaseRevokeResponse;
    Renew(LeaseKeepAliveRequest) -> LeaseKeepAliveResponse;
    TimeToLive(LeaseTimeToLiveRequest) -> LeaseTimeToLiveResponse;
    Leases(LeaseLeasesRequest) -> LeaseLeasesResponse;
    Hash(HashKvRequest) -> HashKvResponse;
    HashAll(HashRequest) -> HashResponse;
    Status(StatusRequest) -> StatusResponse;
    Alarm(AlarmRequest) -> AlarmResponse;
    Add(MemberAddRequest) -> MemberAddResponse;
    Remove(MemberRemoveRequest) -> MemberRemoveResponse;
    Update(MemberUpdateRequest) -> MemberUpdateResponse;
    Promote(MemberPromoteRequest) -> MemberPromoteResponse;
    Members(MemberListRequest) -> MemberListResponse;
    MoveLeader(MoveLeaderRequest) -> MoveLeaderResponse;
    Authenticate(AuthenticateRequest) -> AuthenticateResponse;
    AuthStatus(AuthStatusRequest) -> AuthStatusResponse;
    EnableAuth(AuthEnableRequest) -> AuthEnableResponse;
    DisableAuth(AuthDisableRequest) -> AuthDisableResponse;
    AddUser(AuthUserAddRequest) -> AuthUserAddResponse;
    DeleteUser(AuthUserDeleteRequest) -> AuthUserDeleteResponse;
    SetPassword(AuthUserChangePasswordRequest) -> AuthUserChangePasswordResponse;
    GrantRole(AuthUserGrantRoleRequest) -> AuthUserGrantRoleResponse;
    RevokeRole(AuthUserRevokeRoleRequest) -> AuthUserRevokeRoleResponse;
    GetUser(AuthUserGetRequest) -> AuthUserGetResponse;
    Users(AuthUserListRequest) -> AuthUserListResponse;
    AddRole(AuthRoleAddRequest) -> AuthRoleAddResponse;
    DeleteRole(AuthRoleDeleteRequest) -> AuthRoleDeleteResponse;
    GrantPermission(AuthRoleGrantPermissionRequest) -> AuthRoleGrantPermissionResponse;
    RevokePermission(AuthRoleRevokePermissionRequest) -> AuthRoleRevokePermissionResponse;
    GetRole(AuthRoleGetRequest) -> AuthRoleGetResponse;
    Roles(AuthRoleListRequest) -> AuthRoleListResponse;
}

/// How a client proves who it is.
#[derive(Clone, Debug, PartialEq)]
pub enum Login {
    Anonymous,
    Certificate(&'static str),
    /// `issued_by` is the index in the history of the call that returned the token.
    Token {
        user: &'static str,
        token: String,
        issued_by: usize,
    },
}

impl Login {
    /// The login of every client that is not there to test permissions.
    pub const ROOT: Self = Self::Certificate("root");

    pub fn token(&self) -> Option<Arc<str>> {
        if let Self::Token { token, .. } = self { Some(token.as_str().into()) } else { None }
    }

    pub fn user(&self) -> &'static str {
        match self {
            Self::Anonymous => "",
            Self::Certificate(user) | Self::Token { user, .. } => user,
        }
    }
}

/// Why a call did not succeed: it was refused, or its outcome is unknown.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Failure {
    /// The request was refused, so the client may assume that it had no effect.
    Refused(String),
    Unknown(String),
}

impl Failure {
    /// Classifies a gRPC status as clients do. "No leader" is a refusal, since it comes only before any proposal.
    pub fn from_status(code: i32, message: String) -> Self {
        const DEFINITE_CODES: [i32; 7] = [3, 5, 7, 8, 9, 11, 16];
        let definite = DEFINITE_CODES.contains(&code)
            || ["etcdserver: no leader", "etcdserver: rpc not supported for learner"].contains(&message.as_str());
        if definite { Self::Refused(message) } else { Self::Unknown(message) }
    }
}

impl Call {
    /// The value that this call writes, which is unique and so identifies the write. Drawn requests have none, since
    /// they repeat values.
    pub fn value_written(&self) -> Option<&Bytes> {
        let put = match self {
            Call::Put(put) => put,
            Call::Txn(txn) => txn.success.iter().find_map(|operation| match &operation.request {
                Some(Request::RequestPut(put)) => Some(put),
                _ => None,
            })?,
            _ => return None,
        };
        Some(&put.value).filter(|_| !put.key.is_empty() && !put.key.starts_with(DRAWN_PREFIX))
    }

    pub fn is_about_members(&self) -> bool {
        use Call::*;
        matches!(self, Add(_) | Remove(_) | Update(_) | Promote(_) | Members(_) | MoveLeader(_))
    }

    pub fn is_linearizable(&self) -> bool {
        match self {
            Call::Range(range) => !range.serializable,
            Call::Txn(txn) => {
                let is_stale_read = |step: &Request| matches!(step, Request::RequestRange(range) if range.serializable);
                let steps = steps_of(txn);
                steps.is_empty() || !steps.into_iter().all(is_stale_read)
            }
            Call::Hash(_) | Call::HashAll(_) | Call::Status(_) => false,
            _ => true,
        }
    }
}

/// The reads, puts and deletes of a transaction, in both branches and at every depth.
pub fn steps_of(txn: &TxnRequest) -> Vec<&Request> {
    let mut steps = Vec::new();
    for request in txn.success.iter().chain(&txn.failure).flat_map(|operation| &operation.request) {
        match request {
            Request::RequestTxn(nested) => steps.extend(steps_of(nested)),
            single => steps.push(single),
        }
    }
    steps
}

/// One call by a client, with its times and its result.
#[derive(Clone, Debug)]
pub struct Operation {
    pub client: usize,
    pub member: usize,
    pub login: Login,
    pub call: Call,
    /// Whether the call was drawn from the whole grammar. Only the model of the log can judge such a call.
    pub is_drawn: bool,
    /// Set for the operations that the linearizability checker puts in order.
    pub intent: Option<(Pair, Intent)>,
    pub began: Duration,
    pub ended: Duration,
    pub result: Result<Answer, Failure>,
}

impl Operation {
    pub fn revision(&self) -> Option<Revision> {
        // Responses about members carry no revision, nor does the status of a member that has not caught up.
        let has_one = !self.call.is_about_members();
        self.result.as_ref().ok().map(|answer| answer.header().revision).filter(|&revision| has_one && revision > 0)
    }

    /// The revision that the operation created according to its response, if it wrote anything.
    pub fn revision_written(&self) -> Option<Revision> {
        self.revision().filter(|_| match &self.result {
            Ok(Answer::Put(_)) => true,
            Ok(Answer::Txn(txn)) => txn.succeeded && self.call.value_written().is_some(),
            Ok(Answer::Delete(delete)) => delete.deleted > 0,
            _ => false,
        })
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let text = |bytes: &Bytes| String::from_utf8_lossy(bytes).trim_end_matches('_').to_owned();
        let call = match &self.call {
            drawn if self.is_drawn => format!("{drawn:?} as {:?}", self.login),
            Call::Range(range) if range.serializable => format!("serializable get {}", text(&range.key)),
            Call::Range(range) => format!("get {}", text(&range.key)),
            Call::Put(put) => format!("put {}={}", text(&put.key), text(&put.value)),
            Call::Delete(delete) => format!("delete {}", text(&delete.key)),
            Call::Txn(_) => format!("txn writing {}", self.call.value_written().map(text).unwrap_or_default()),
            other => format!("{other:?}"),
        };
        let result = match &self.result {
            Ok(answer) if self.is_drawn => format!("{answer:?}"),
            Ok(Answer::Hash(answer)) => format!("hash {:x}", answer.hash),
            Ok(answer) => format!("revision {}", answer.header().revision),
            Err(failure) => format!("{failure:?}"),
        };
        let Self { client, member, began, ended, .. } = self;
        write!(formatter, "[client {client} on member {member}, {began:.3?} to {ended:.3?}: {call} → {result}]")
    }
}

/// One watch on one connection.
#[derive(Clone, Debug)]
pub struct WatchSession {
    /// The member that serves the watch, or `None` for the proxy.
    pub member: Option<usize>,
    pub login: Login,
    pub began: Duration,
    pub request: WatchCreateRequest,
    /// Whether this watch continues from where an earlier one broke off.
    pub resumed: bool,
    pub responses: Vec<(Duration, WatchResponse)>,
    /// When the client asked to cancel the watch, if it did.
    pub cancelled_at: Option<Duration>,
}

/// Every call and watch of a workload's clients.
#[derive(Clone, Debug, Default)]
pub struct History {
    /// Every call, in the order in which they began.
    pub operations: Vec<Operation>,
    pub watches: Vec<WatchSession>,
    /// The time and revision of each compaction that a client or the retention setting asked for.
    compactions: Vec<(Duration, Revision)>,
    clients: usize,
}

impl History {
    pub(super) fn new_client(&mut self) -> usize {
        self.clients += 1;
        self.clients
    }

    /// Records a call that has begun, and returns its index.
    pub fn begin(&mut self, operation: Operation) -> usize {
        if let Call::Compact(compaction) = &operation.call {
            self.allow_compaction(operation.began, compaction.revision);
        }
        self.operations.push(operation);
        self.operations.len() - 1
    }

    pub fn end(&mut self, at: usize, result: Result<Answer, Failure>, now: Duration) -> &Operation {
        let operation = &mut self.operations[at];
        (operation.result, operation.ended) = (result, now);
        operation
    }

    pub fn allow_compaction(&mut self, from: Duration, revision: Revision) {
        self.compactions.push((from, revision));
    }

    /// The highest revision whose compaction was asked for by `time`. No member may have compacted further.
    pub fn compaction_asked_by(&self, time: Duration) -> Revision {
        self.compactions.iter().filter(|&&(at, _)| at <= time).map(|&(_, revision)| revision).max().unwrap_or(0)
    }
}

/// The index of a pair of keys, each of which the workload uses as a register.
pub type Pair = usize;

/// An operation on a pair of keys, as the linearizability checker models it.
#[derive(Clone, Debug)]
pub enum Intent {
    Read,
    Put {
        side: usize,
        value: Bytes,
    },
    /// If the first key holds `expected`, sets the second to `value`, and sets or deletes the first.
    Swap {
        expected: Option<Bytes>,
        value: Bytes,
        keeps_first: bool,
    },
}
