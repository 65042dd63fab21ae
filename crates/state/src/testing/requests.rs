//! Proptest strategies for requests. There are few distinct keys, so that requests often touch the same ones.

use bytes::Bytes;
use proptest::bool::weighted;
use proptest::collection::vec;
use proptest::option;
use proptest::prelude::*;
use proptest::sample::select;

use crate::keys::validate;
use crate::proto::etcd::compare::TargetUnion;
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::*;
use crate::proto::store::ClockStep;
use crate::proto::store::command::Action;

/// Short keys that include the least and the greatest byte, which have a meaning in `range_end` and in prefixes.
pub fn key() -> impl Strategy<Value = Bytes> + Clone {
    vec(select(&[0, b'a', b'b', 0xff][..]), 1..=3).prop_map(Bytes::from)
}

pub fn range_end() -> impl Strategy<Value = Bytes> + Clone {
    prop_oneof![2 => Just(Bytes::new()), 1 => Just(Bytes::from_static(&[0])), 3 => key()]
}

/// Whether a request's `key` and `range_end` name `candidate`.
pub fn names(key: &[u8], range_end: &[u8], candidate: &[u8]) -> bool {
    if range_end.is_empty() {
        candidate == key
    } else {
        candidate >= key && (range_end == [0] || candidate < range_end)
    }
}

/// Which values the generated requests draw from.
#[derive(Clone, Copy, PartialEq)]
pub enum ValueKind {
    /// Values that a client would send. Revisions count back from the current one until [`resolve_revisions`] converts them.
    Sensible,
    /// Sensible values, and also extremes, unknown enum values, empty keys and flags that contradict each other.
    Wild,
}

impl ValueKind {
    fn or_extreme(self, usual: impl Strategy<Value = i64> + 'static) -> BoxedStrategy<i64> {
        match self {
            Self::Sensible => usual.boxed(),
            Self::Wild => prop_oneof![4 => usual, 1 => select(&[i64::MIN, -1, i64::MAX - 1, i64::MAX][..])].boxed(),
        }
    }

    fn variant(self, count: i32) -> std::ops::Range<i32> {
        if self == Self::Wild { -1..count + 1 } else { 0..count }
    }

    fn key(self) -> BoxedStrategy<Bytes> {
        match self {
            Self::Sensible => key().boxed(),
            Self::Wild => prop_oneof![6 => key(), 1 => Just(Bytes::new())].boxed(),
        }
    }

    fn revision(self, zeros: u32) -> BoxedStrategy<i64> {
        self.or_extreme(prop_oneof![zeros => Just(0), 1 => -2..0i64, 10 => 1..25i64])
    }

    fn lease(self) -> BoxedStrategy<i64> {
        self.or_extreme(-1..3i64)
    }

    pub fn range(self) -> impl Strategy<Value = RangeRequest> {
        let keys = (self.key(), range_end(), self.or_extreme(-1..6i64), self.revision(10));
        let shape = (self.variant(3), self.variant(5), weighted(0.2), weighted(0.15));
        (keys, shape, [(); 4].map(|()| self.revision(90))).prop_map(
            |((key, range_end, limit, revision), (sort_order, sort_target, keys_only, count_only), filters)| {
                let [min_mod_revision, max_mod_revision, min_create_revision, max_create_revision] = filters;
                RangeRequest {
                    key,
                    range_end,
                    limit,
                    revision,
                    sort_order,
                    sort_target,
                    serializable: false,
                    keys_only,
                    count_only,
                    min_mod_revision,
                    max_mod_revision,
                    min_create_revision,
                    max_create_revision,
                }
            },
        )
    }

    fn put(self) -> impl Strategy<Value = PutRequest> {
        let lease = prop_oneof![Just(0), self.lease()];
        (self.key(), value(), lease, any::<bool>(), weighted(0.1), weighted(0.1)).prop_map(
            move |(key, value, lease, prev_kv, ignore_value, ignore_lease)| {
                let value = if ignore_value && self == Self::Sensible { Bytes::new() } else { value };
                let lease = if ignore_lease && self == Self::Sensible { 0 } else { lease };
                PutRequest { key, value, lease, prev_kv, ignore_value, ignore_lease }
            },
        )
    }

    fn delete(self) -> impl Strategy<Value = DeleteRangeRequest> {
        (self.key(), prop_oneof![Just(Bytes::new()), range_end()], any::<bool>())
            .prop_map(|(key, range_end, prev_kv)| DeleteRangeRequest { key, range_end, prev_kv })
    }

    fn compare(self) -> impl Strategy<Value = Compare> {
        let operand = prop_oneof![
            self.or_extreme(0..3i64).prop_map(|count| (0, TargetUnion::Version(count))),
            self.revision(5).prop_map(|revision| (1, TargetUnion::CreateRevision(revision))),
            self.revision(5).prop_map(|revision| (2, TargetUnion::ModRevision(revision))),
            value().prop_map(|value| (3, TargetUnion::Value(value))),
            self.lease().prop_map(|lease| (4, TargetUnion::Lease(lease))),
        ];
        (self.key(), range_end(), self.variant(4), operand, option::weighted(0.1, self.variant(5))).prop_map(
            |(key, range_end, result, (target, operand), other_target)| Compare {
                key,
                range_end,
                result,
                target: other_target.unwrap_or(target),
                target_union: Some(operand),
            },
        )
    }

    fn txn(self, depth: u32) -> BoxedStrategy<TxnRequest> {
        let single = prop_oneof![
            4 => self.put().prop_map(Request::RequestPut),
            1 => self.delete().prop_map(Request::RequestDeleteRange),
            2 => self.range().prop_map(Request::RequestRange),
        ];
        let request = match depth {
            0 => single.boxed(),
            _ => prop_oneof![6 => single, 1 => self.txn(depth - 1).prop_map(Request::RequestTxn)].boxed(),
        };
        let op = (request, weighted(0.05)).prop_map(move |(request, empty)| RequestOp {
            request: Some(request).filter(|_| !empty || self == Self::Sensible),
        });
        let branch = vec(op, 0..5).boxed();
        (vec(self.compare(), 0..3), branch.clone(), branch)
            .prop_map(|(compare, success, failure)| TxnRequest { compare, success, failure })
            .boxed()
    }

    /// A command on keys, leases or the clock. It is never an alarm.
    pub fn action(self) -> BoxedStrategy<Action> {
        let allowed = move |txn: &TxnRequest| self == Self::Wild || validate::txn(txn, 128).is_ok();
        let step = (self.or_extreme(100..700i64), self.or_extreme(0..20i64)).prop_map(|(elapsed, seen)| ClockStep {
            elapsed_ms: elapsed as u64,
            renewals_seen: seen as u64,
            znode_renewals_seen: 0,
            consul_renewals_seen: 0,
        });
        let ttl = self.or_extreme(prop_oneof![9 => 0..3i64, 1 => 9_000_000_000..9_000_000_002i64]);
        prop_oneof![
            16 => self.put().prop_map(Action::Put),
            3 => self.delete().prop_map(Action::DeleteRange),
            8 => self.txn(2).prop_filter("a key is written twice", allowed).prop_map(Action::Txn),
            3 => self.revision(1).prop_map(|revision| Action::Compact(CompactionRequest { revision, physical: false })),
            4 => (self.lease(), ttl).prop_map(|(id, ttl)| Action::LeaseGrant(LeaseGrantRequest { id, ttl })),
            1 => self.lease().prop_map(|id| Action::LeaseRevoke(LeaseRevokeRequest { id })),
            2 => self.lease().prop_map(|id| Action::LeaseRenew(LeaseKeepAliveRequest { id })),
            6 => step.prop_map(Action::ClockStep),
        ]
        .boxed()
    }

    /// An alarm request. Most of them disarm, since little happens under an alarm.
    pub fn alarm(self) -> impl Strategy<Value = Action> {
        (prop_oneof![self.variant(3), Just(2)], 1..3u64, self.variant(3))
            .prop_map(|(action, member_id, alarm)| Action::Alarm(AlarmRequest { action, member_id, alarm }))
    }
}

fn value() -> impl Strategy<Value = Bytes> {
    (b'x'..=b'z', select(&[0, 1, 1, 40][..])).prop_map(|(byte, length)| vec![byte; length].into())
}

/// Converts a drawn revision to a real one: 1 becomes the revision after `current`, 2 becomes `current`, and so on into
/// the past.
pub fn resolve_revision(revision: &mut i64, current: i64) {
    if (1..100).contains(revision) {
        *revision = (current + 2 - *revision).max(1);
    }
}

pub fn resolve_range_revisions(range: &mut RangeRequest, current: i64) {
    let RangeRequest { revision, min_mod_revision, max_mod_revision, min_create_revision, max_create_revision, .. } =
        range;
    for revision in [revision, min_mod_revision, max_mod_revision, min_create_revision, max_create_revision] {
        resolve_revision(revision, current);
    }
}

pub fn resolve_revisions(action: &mut Action, current: i64) {
    match action {
        Action::Compact(compaction) => resolve_revision(&mut compaction.revision, current),
        Action::Txn(txn) => resolve_txn_revisions(txn, current),
        _ => {}
    }
}

fn resolve_txn_revisions(txn: &mut TxnRequest, current: i64) {
    for operand in txn.compare.iter_mut().flat_map(|compare| &mut compare.target_union) {
        if let TargetUnion::CreateRevision(revision) | TargetUnion::ModRevision(revision) = operand {
            resolve_revision(revision, current);
        }
    }
    for request in txn.success.iter_mut().chain(&mut txn.failure).flat_map(|op| &mut op.request) {
        match request {
            Request::RequestRange(range) => resolve_range_revisions(range, current),
            Request::RequestTxn(nested) => resolve_txn_revisions(nested, current),
            _ => {}
        }
    }
}
