//! Generates client requests, both valid and invalid.

use bytes::Bytes;
use quorate_state::keys::validate::TXN_DEPTH_MAX;
use quorate_state::proto::etcd::compare::TargetUnion;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command};

use crate::input::Input;

impl Input<'_> {
    pub fn key(&mut self) -> Bytes {
        self.bytes(2)
    }

    /// A value for a protobuf enum, which may name no variant.
    fn variant(&mut self) -> i32 {
        self.below(6) as i32
    }

    pub fn range(&mut self) -> RangeRequest {
        let [min_mod_revision, max_mod_revision, min_create_revision, max_create_revision] =
            self.maybe(|input| [(); 4].map(|()| input.signed())).unwrap_or_default();
        RangeRequest {
            key: self.key(),
            range_end: self.key(),
            limit: self.signed(),
            revision: self.signed(),
            sort_order: self.variant(),
            sort_target: self.variant(),
            serializable: self.flag(),
            keys_only: self.flag(),
            count_only: self.flag(),
            min_mod_revision,
            max_mod_revision,
            min_create_revision,
            max_create_revision,
        }
    }

    fn put(&mut self) -> PutRequest {
        let flags = self.byte();
        let [prev_kv, ignore_value, ignore_lease] = [1, 2, 4].map(|bit| flags & bit != 0);
        PutRequest { key: self.key(), value: self.bytes(3), lease: self.signed(), prev_kv, ignore_value, ignore_lease }
    }

    fn delete(&mut self) -> DeleteRangeRequest {
        DeleteRangeRequest { key: self.key(), range_end: self.key(), prev_kv: self.flag() }
    }

    fn compare(&mut self) -> Compare {
        let target_union = match self.below(6) {
            0 => Some(TargetUnion::Version(self.signed())),
            1 => Some(TargetUnion::CreateRevision(self.signed())),
            2 => Some(TargetUnion::ModRevision(self.signed())),
            3 => Some(TargetUnion::Value(self.bytes(3))),
            4 => Some(TargetUnion::Lease(self.signed())),
            _ => None,
        };
        Compare { result: self.variant(), target: self.variant(), key: self.key(), range_end: self.key(), target_union }
    }

    fn txn(&mut self, depth: usize) -> TxnRequest {
        let operation = |input: &mut Self| RequestOp {
            request: match input.below(5) {
                0 => Some(Request::RequestPut(input.put())),
                1 => Some(Request::RequestRange(input.range())),
                2 => Some(Request::RequestDeleteRange(input.delete())),
                3 if depth <= TXN_DEPTH_MAX => Some(Request::RequestTxn(input.txn(depth + 1))),
                _ => None,
            },
        };
        TxnRequest {
            compare: self.list(2, Self::compare),
            success: self.list(4, operation),
            failure: self.list(2, operation),
        }
    }

    pub fn command(&mut self) -> Command {
        let action = match self.below(12) {
            0..3 => Action::Put(self.put()),
            3 => Action::DeleteRange(self.delete()),
            4 => Action::Txn(self.txn(1)),
            5 => Action::Compact(CompactionRequest { revision: self.signed(), physical: false }),
            6 => Action::LeaseGrant(LeaseGrantRequest { ttl: self.signed(), id: self.signed() }),
            7 if self.flag() => Action::LeaseRevoke(LeaseRevokeRequest { id: self.signed() }),
            7 => Action::LeaseRenew(LeaseKeepAliveRequest { id: self.signed() }),
            8 => Action::ClockStep(ClockStep {
                elapsed_ms: self.number(),
                renewals_seen: self.number(),
                znode_renewals_seen: self.number(),
                consul_renewals_seen: self.number(),
            }),
            9 => {
                Action::Alarm(AlarmRequest { action: self.variant(), member_id: self.number(), alarm: self.variant() })
            }
            10 => return Command { quota_bytes: 4096 + 8 * u64::from(self.byte()), ..self.command() },
            _ => return self.message(),
        };
        Command { action: Some(action), quota_bytes: u64::MAX, proposer: 1, ..Command::default() }
    }

    pub fn watch_request(&mut self) -> WatchRequest {
        let request = match self.below(4) {
            0 => RequestUnion::CreateRequest(WatchCreateRequest {
                key: self.key(),
                range_end: self.key(),
                start_revision: self.signed(),
                progress_notify: self.flag(),
                filters: self.list(2, Self::variant),
                prev_kv: self.flag(),
                watch_id: self.signed(),
                fragment: self.flag(),
            }),
            1 => RequestUnion::CancelRequest(WatchCancelRequest { watch_id: self.signed() }),
            2 => RequestUnion::ProgressRequest(WatchProgressRequest {}),
            _ => return self.message(),
        };
        WatchRequest { request_union: Some(request) }
    }
}
