//! Draws requests from the whole grammar of etcd's API for keys and leases, valid or not.
//!
//! There are few keys, values and leases, so that requests often meet. Revisions are drawn around the latest one.

use bytes::Bytes;
use quorate_state::proto::etcd::compare::TargetUnion;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;

use super::{Call, Client, Target};
use crate::dice::Dice;
use crate::{LeaseId, Revision};

/// The keys that drawn requests write. All begin with `DRAWN_PREFIX`.
pub const KEYS: [&[u8]; 7] = [b"~a", b"~a\0", b"~b", b"~b/1", b"~b/2", b"~c", b"~\xff"];
/// Members' default limit on a transaction's operations.
const TXN_OPERATIONS_MAX: usize = 128;
/// The limit on a request's size that simulated members are given.
pub const REQUEST_BYTES_MAX: usize = 64 << 10;
const NESTING_MAX: u32 = 2;

pub(crate) async fn run<T: Target>(mut client: Client<T>) {
    while client.is_working() {
        if call_at_random(&mut client).await.is_none() || client.dice.percent(25) {
            client.rest(client.workload.mix.rest).await;
            client.switch_member();
        }
    }
}

/// Makes one drawn call. Returns `None` if it had no definite result, and otherwise the reason for a refusal, if any.
pub(crate) async fn call_at_random<T: Target>(client: &mut Client<T>) -> Option<Option<String>> {
    let (latest, compacts) = (client.latest_revision(), client.workload.mix.compacts);
    let call = Grammar { dice: &mut client.dice, latest }.call(compacts);
    match client.call_drawn(call).await.1 {
        Ok(_) => Some(None),
        Err(super::Failure::Refused(reason)) if reason.starts_with("etcdserver") => Some(Some(reason)),
        Err(_) => None,
    }
}

pub(crate) struct Grammar<'a> {
    pub dice: &'a mut Dice,
    /// The highest revision that any client has been shown.
    pub latest: Revision,
}

impl Grammar<'_> {
    fn call(&mut self, compacts: bool) -> Call {
        match self.dice.below(100) {
            0..18 => Call::Put(self.put()),
            18..24 => Call::Delete(self.delete()),
            24..42 => Call::Range(self.range()),
            42..66 => Call::Txn(self.txn(NESTING_MAX, true)),
            66..74 => Call::Txn(self.txn(NESTING_MAX, false)),
            74..80 => {
                let ttl = self.dice.pick(&[0, 1, 2, 3, 3, 4, 9_000_000_001]);
                Call::Grant(LeaseGrantRequest { id: self.lease(), ttl })
            }
            80..82 => Call::Revoke(LeaseRevokeRequest { id: self.lease() }),
            82..86 => Call::Renew(LeaseKeepAliveRequest { id: self.lease() }),
            86..91 => Call::TimeToLive(LeaseTimeToLiveRequest { id: self.lease(), keys: self.dice.percent(60) }),
            91..93 => Call::Leases(LeaseLeasesRequest {}),
            93..96 => Call::Status(StatusRequest {}),
            96 => Call::HashAll(HashRequest {}),
            97 if compacts => Call::Compact(CompactionRequest { revision: self.revision(), physical: false }),
            // None of these raises an alarm, which would stop the other clients. The operator does that.
            _ => {
                let (action, alarm) = self.dice.pick(&[(0, 0), (0, 1), (0, 2), (1, 0), (2, 2), (7, 1)]);
                Call::Alarm(AlarmRequest { action, member_id: self.dice.within(0..3), alarm })
            }
        }
    }

    /// True once in that many times.
    fn seldom(&mut self, times: usize) -> bool {
        self.dice.below(times) == 0
    }

    fn key(&mut self) -> Bytes {
        if self.seldom(150) { Bytes::new() } else { self.dice.pick(&KEYS).into() }
    }

    /// A key and a range end: one key, an open-ended range, a prefix, or two keys in any order.
    pub fn span(&mut self) -> (Bytes, Bytes) {
        match self.dice.below(8) {
            0..3 => (self.key(), Bytes::new()),
            3 => (self.key(), vec![0].into()),
            4 => (self.dice.pick(&["~", "~a"]).into(), "\x7f".into()),
            5 => ("~b/".into(), "~b0".into()),
            _ => (self.key(), self.dice.pick(&KEYS).into()),
        }
    }

    fn value(&mut self) -> Bytes {
        vec![self.dice.pick(b"xyz"); self.dice.pick(&[0, 1, 1, 2, 40])].into()
    }

    /// A lease's id. The other clients' leases have higher ones.
    pub fn lease(&mut self) -> LeaseId {
        self.dice.pick(&[-1, 0, 1, 1, 2, 2])
    }

    /// A recent revision, a future one, one that may be compacted, or a negative one.
    fn revision(&mut self) -> Revision {
        match self.dice.below(12) {
            0 => self.latest + self.dice.pick(&[1, 2, 1000]),
            1 => self.dice.pick(&[-1, 1, 2]),
            _ => (self.latest - self.dice.pick(&[0, 0, 1, 2, 5, 12, 30, 100])).max(1),
        }
    }

    fn revision_or_zero(&mut self, times: usize) -> Revision {
        if self.seldom(times) { self.revision() } else { 0 }
    }

    pub fn range(&mut self) -> RangeRequest {
        let (key, range_end) = if self.seldom(12) { ("l/".into(), "s".into()) } else { self.span() };
        let is_sorted = self.seldom(2);
        RangeRequest {
            key,
            range_end,
            limit: self.dice.pick(&[0, 0, 0, 1, 2, 3, -1]),
            revision: self.revision_or_zero(3),
            sort_order: if is_sorted { self.dice.below(3) as i32 } else { 0 } + 3 * i32::from(self.seldom(150)),
            sort_target: if is_sorted { self.dice.below(5) as i32 } else { 0 },
            serializable: self.seldom(2),
            keys_only: self.seldom(5),
            count_only: self.seldom(7),
            min_mod_revision: self.revision_or_zero(9),
            max_mod_revision: self.revision_or_zero(9),
            min_create_revision: self.revision_or_zero(9),
            max_create_revision: self.revision_or_zero(9),
        }
    }

    pub fn put(&mut self) -> PutRequest {
        let (ignore_value, ignore_lease) = (self.seldom(8), self.seldom(8));
        let value = match self.dice.below(400) {
            0 => vec![b'x'; REQUEST_BYTES_MAX].into(),
            draw if ignore_value && draw > 20 => Bytes::new(),
            _ => self.value(),
        };
        let lease = if self.seldom(if ignore_lease { 15 } else { 4 }) { self.lease() } else { 0 };
        PutRequest { key: self.key(), value, lease, prev_kv: self.seldom(2), ignore_value, ignore_lease }
    }

    pub fn delete(&mut self) -> DeleteRangeRequest {
        let (key, range_end) = if self.seldom(2) { self.span() } else { (self.key(), Bytes::new()) };
        DeleteRangeRequest { key, range_end, prev_kv: self.seldom(2) }
    }

    fn compare(&mut self) -> Compare {
        let (key, range_end) = if self.seldom(3) { self.span() } else { (self.key(), Bytes::new()) };
        let kind = self.dice.below(5) as i32;
        let operand = match kind {
            0 => TargetUnion::Version(self.dice.below(4) as i64),
            1 => TargetUnion::CreateRevision(self.revision_or_zero(2)),
            2 => TargetUnion::ModRevision(self.revision_or_zero(2)),
            3 => TargetUnion::Value(self.value()),
            _ => TargetUnion::Lease(self.lease()),
        };
        let target = if self.seldom(12) { self.dice.below(5) as i32 } else { kind };
        Compare { result: self.dice.below(4) as i32, target, key, range_end, target_union: Some(operand) }
    }

    pub fn txn(&mut self, nesting: u32, writes: bool) -> TxnRequest {
        let mut compare = Vec::from_iter((0..self.dice.below(3)).map(|_| self.compare()));
        if self.seldom(150) {
            compare.resize(TXN_OPERATIONS_MAX + 1 - self.dice.below(4), self.compare());
        }
        let [success, failure] =
            [4, 3].map(|end| (0..self.dice.below(end)).map(|_| self.step(nesting, writes)).collect());
        TxnRequest { compare, success, failure }
    }

    fn step(&mut self, nesting: u32, writes: bool) -> RequestOp {
        let request = match self.dice.below(12) {
            0 | 1 if nesting > 0 => Request::RequestTxn(self.txn(nesting - 1, writes)),
            2..7 if writes => Request::RequestPut(self.put()),
            7 if writes => Request::RequestDeleteRange(self.delete()),
            _ => Request::RequestRange(self.range()),
        };
        RequestOp { request: Some(request).filter(|_| !self.seldom(200)) }
    }
}
