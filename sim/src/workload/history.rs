//! The record of what clients asked and were told.

use std::fmt;
use std::time::Duration;

use bytes::Bytes;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;

use crate::Revision;

macro_rules! calls {
    ($($name:ident($request:ty) -> $response:ty;)*) => {
        #[derive(Clone, Debug)]
        pub enum Call { $($name($request),)* }

        #[derive(Clone, Debug)]
        pub enum Answer { $($name($response),)* }

        impl Answer {
            pub fn header(&self) -> ResponseHeader {
                match self { $(Answer::$name(response) => response.header.unwrap_or_default(),)* }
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
    Hash(HashKvRequest) -> HashKvResponse;
    Alarm(AlarmRequest) -> AlarmResponse;
    Add(MemberAddRequest) -> MemberAddResponse;
    Remove(MemberRemoveRequest) -> MemberRemoveResponse;
    Update(MemberUpdateRequest) -> MemberUpdateResponse;
    Promote(MemberPromoteRequest) -> MemberPromoteResponse;
    Members(MemberListRequest) -> MemberListResponse;
    MoveLeader(MoveLeaderRequest) -> MoveLeaderResponse;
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
        const DEFINITE_CODES: [i32; 5] = [3, 5, 8, 9, 11];
        let definite = DEFINITE_CODES.contains(&code)
            || ["etcdserver: no leader", "etcdserver: rpc not supported for learner"].contains(&message.as_str());
        if definite { Self::Refused(message) } else { Self::Unknown(message) }
    }
}

impl Call {
    /// The value that this call writes, which is unique and so identifies the write.
    pub fn value_written(&self) -> Option<&Bytes> {
        match self {
            Call::Put(put) => Some(&put.value),
            Call::Txn(txn) => txn.success.iter().find_map(|operation| match &operation.request {
                Some(Request::RequestPut(put)) => Some(&put.value),
                _ => None,
            }),
            _ => None,
        }
    }

    pub fn is_linearizable(&self) -> bool {
        !matches!(self, Call::Range(RangeRequest { serializable: true, .. }) | Call::Hash(_))
    }
}

/// One call by a client, with its times and its result.
#[derive(Clone, Debug)]
pub struct Operation {
    pub client: usize,
    pub member: usize,
    pub call: Call,
    /// Set for the operations that the linearizability checker puts in order.
    pub intent: Option<(Pair, Intent)>,
    pub began: Duration,
    pub ended: Duration,
    pub result: Result<Answer, Failure>,
}

impl Operation {
    pub fn revision(&self) -> Option<Revision> {
        // Responses about members carry no revision.
        let has_one = !matches!(
            self.call,
            Call::Add(_)
                | Call::Remove(_)
                | Call::Update(_)
                | Call::Promote(_)
                | Call::Members(_)
                | Call::MoveLeader(_)
        );
        self.result.as_ref().ok().filter(|_| has_one).map(|answer| answer.header().revision)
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
            Call::Range(range) if range.serializable => format!("serializable get {}", text(&range.key)),
            Call::Range(range) => format!("get {}", text(&range.key)),
            Call::Put(put) => format!("put {}={}", text(&put.key), text(&put.value)),
            Call::Delete(delete) => format!("delete {}", text(&delete.key)),
            Call::Txn(_) => format!("txn writing {}", self.call.value_written().map(text).unwrap_or_default()),
            other => format!("{other:?}"),
        };
        let result = match &self.result {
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
    pub began: Duration,
    pub request: WatchCreateRequest,
    /// Whether this watch continues from where an earlier one broke off.
    pub resumed: bool,
    pub responses: Vec<(Duration, WatchResponse)>,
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

    pub fn begin(
        &mut self,
        client: usize,
        member: usize,
        call: Call,
        intent: Option<(Pair, Intent)>,
        now: Duration,
    ) -> usize {
        if let Call::Compact(compaction) = &call {
            self.allow_compaction(now, compaction.revision);
        }
        let result = Err(Failure::Unknown("the run ended".to_owned()));
        self.operations.push(Operation { client, member, call, intent, began: now, ended: now, result });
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
