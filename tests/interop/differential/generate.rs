//! Generates random requests, valid or not, over few keys so that they collide.
//!
//! | Never generated | Why |
//! | --- | --- |
//! | An unknown sort target or order | etcd crashes on the one and ignores the other; Quorate refuses both |
//! | `ignore_value` or `ignore_lease` in a transaction that deletes | etcd crashes if it deleted that key |
//! | More than 12 keys | Beyond that, Go's sort leaves ties in no set order; Quorate's are in key order |
//! | Watch id -1 | etcd takes it, though it also marks refusals and progress; Quorate refuses it |

use bytes::Bytes;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::proto::etcd::compare::TargetUnion;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

const KEYS: [&[u8]; 12] =
    [b"\0", b"a", b"a/", b"a/1", b"a/2", b"ab", b"b", b"b\0", b"b\xff", b"c", b"\xff", b"\xff\xff"];
const VALUES: [&[u8]; 6] = [b"", b"x", b"xx", b"y", b"\0", b"\xfe\xff"];
const LEASES: [i64; 5] = [1, 2, 3, -4, i64::MAX];
const WATCH_IDS: [i64; 6] = [1, 2, 3, 40, -7, i64::MAX];

pub struct Generator {
    random: StdRng,
    /// The servers' latest revision. With `compacted`, it lets generated revisions fall on both sides of each boundary.
    pub revision: i64,
    pub compacted: i64,
}

impl Generator {
    pub fn new(seed: u64) -> Self {
        Self { random: StdRng::seed_from_u64(seed), revision: 1, compacted: 0 }
    }

    pub fn below(&mut self, bound: usize) -> usize {
        self.random.random_range(0..bound)
    }

    pub fn one_in(&mut self, odds: usize) -> bool {
        self.below(odds) == 0
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    fn sometimes<T: Default>(&mut self, odds: usize, make: impl FnOnce(&mut Self) -> T) -> T {
        if self.one_in(odds) { make(self) } else { T::default() }
    }

    fn several<T>(&mut self, count_max: usize, mut make: impl FnMut(&mut Self) -> T) -> Vec<T> {
        (0..self.below(count_max + 1)).map(|_| make(self)).collect()
    }

    pub fn valid_key(&mut self) -> Bytes {
        self.pick(&KEYS).into()
    }

    fn key(&mut self) -> Bytes {
        if self.one_in(100) { Bytes::new() } else { self.valid_key() }
    }

    /// A random key and range end: one key, a prefix, an open end, or two bounds in either order.
    fn keys(&mut self) -> (Bytes, Bytes) {
        let key = self.key();
        let end = match self.below(6) {
            0 | 1 => Bytes::new(),
            2 => prefix_end(&key).into(),
            3 => Bytes::from_static(b"\0"),
            _ => self.valid_key(),
        };
        (key, end)
    }

    fn some_revision(&mut self) -> i64 {
        match self.below(10) {
            0 => self.pick(&[-1, i64::MIN, i64::MAX, 1]),
            1 | 2 => self.compacted + self.pick(&[-1, 0, 0, 1]),
            3 => self.revision + self.pick(&[0, 1, 2]),
            4..=6 => self.random.random_range(self.compacted..=self.revision),
            _ => self.revision - self.below(12) as i64,
        }
    }

    pub fn lease(&mut self) -> i64 {
        if self.one_in(20) { 0 } else { self.pick(&LEASES) }
    }

    pub fn range(&mut self) -> RangeRequest {
        let (key, range_end) = self.keys();
        RangeRequest {
            key,
            range_end,
            limit: self.sometimes(2, |this| this.pick(&[1, 1, 2, 3, 5, 100, -1])),
            revision: self.sometimes(3, Self::some_revision),
            sort_order: self.sometimes(2, |this| this.below(3) as i32),
            sort_target: self.sometimes(2, |this| this.below(5) as i32),
            serializable: self.one_in(4),
            keys_only: self.one_in(6),
            count_only: self.one_in(8),
            min_mod_revision: self.sometimes(8, Self::some_revision),
            max_mod_revision: self.sometimes(8, Self::some_revision),
            min_create_revision: self.sometimes(8, Self::some_revision),
            max_create_revision: self.sometimes(8, Self::some_revision),
        }
    }

    pub fn put(&mut self) -> PutRequest {
        self.put_that(true)
    }

    fn put_that(&mut self, may_keep: bool) -> PutRequest {
        let ignore_value = may_keep && self.one_in(10);
        PutRequest {
            key: self.key(),
            value: self.sometimes(if ignore_value { 5 } else { 1 }, |this| this.pick(&VALUES).into()),
            lease: self.sometimes(5, Self::lease),
            prev_kv: self.one_in(2),
            ignore_value,
            ignore_lease: may_keep && self.one_in(10),
        }
    }

    /// A put that exceeds the request size limit, and sometimes gRPC's message size limit too.
    pub fn oversized_put(&mut self) -> PutRequest {
        let value = vec![0; self.pick(&[1600 << 10, 2100 << 10])].into();
        PutRequest { key: self.valid_key(), value, ..PutRequest::default() }
    }

    pub fn delete(&mut self) -> DeleteRangeRequest {
        let (key, range_end) = if self.one_in(2) { self.keys() } else { (self.key(), Bytes::new()) };
        DeleteRangeRequest { key, range_end, prev_kv: self.one_in(2) }
    }

    pub fn compaction(&mut self) -> CompactionRequest {
        CompactionRequest { revision: self.some_revision(), physical: self.one_in(2) }
    }

    pub fn txn(&mut self) -> TxnRequest {
        let may_delete = self.one_in(2);
        let mut txn = self.nested_txn(3, may_delete);
        if self.one_in(25) {
            // Pad to about the limit on operations, which nested transactions share.
            let read = RangeRequest { key: self.valid_key(), ..RangeRequest::default() };
            txn.failure.resize(125 + self.below(6), RequestOp { request: Some(Request::RequestRange(read)) });
        }
        txn
    }

    fn nested_txn(&mut self, depth_max: usize, may_delete: bool) -> TxnRequest {
        let operation = |this: &mut Self| RequestOp {
            request: match this.below(200) {
                0 => None,
                1..=30 if depth_max > 0 => Some(Request::RequestTxn(this.nested_txn(depth_max - 1, may_delete))),
                31..=75 if may_delete => Some(Request::RequestDeleteRange(this.delete())),
                76..=140 => Some(Request::RequestPut(this.put_that(!may_delete))),
                _ => Some(Request::RequestRange(this.range())),
            },
        };
        TxnRequest {
            compare: self.several(2, Self::compare),
            success: self.several(4, operation),
            failure: self.several(3, operation),
        }
    }

    /// A random comparison. Sometimes its operand is of the wrong kind, or its target or result is an unknown number.
    fn compare(&mut self) -> Compare {
        let (key, range_end) = if self.one_in(4) { self.keys() } else { (self.key(), Bytes::new()) };
        let kind = self.below(5) as i32;
        let operand = match kind {
            0 => TargetUnion::Version(self.below(4) as i64),
            1 => TargetUnion::CreateRevision(self.sometimes(2, Self::some_revision)),
            2 => TargetUnion::ModRevision(self.some_revision()),
            3 => TargetUnion::Value(self.pick(&VALUES).into()),
            _ => TargetUnion::Lease(self.sometimes(2, Self::lease)),
        };
        Compare {
            key,
            range_end,
            result: if self.one_in(40) { 9 } else { self.below(4) as i32 },
            target: if self.one_in(15) { self.below(6) as i32 } else { kind },
            target_union: (!self.one_in(30)).then_some(operand),
        }
    }

    /// A lease grant whose TTL either is refused or outlasts the test.
    pub fn long_grant(&mut self) -> LeaseGrantRequest {
        let ttl = self.pick(&[3600, 3600, 86_400, 9_000_000_000, 9_000_000_001, i64::MAX]);
        LeaseGrantRequest { id: self.pick(&LEASES), ttl }
    }

    pub fn watch_id(&mut self) -> i64 {
        self.pick(&WATCH_IDS)
    }

    pub fn watch(&mut self) -> WatchCreateRequest {
        let (key, range_end) = self.keys();
        WatchCreateRequest {
            key,
            range_end,
            // A watch reports no progress until its start is reached, so a start in the future is kept close.
            start_revision: self.sometimes(2, Self::some_revision).min(self.revision + 5),
            progress_notify: self.one_in(4),
            filters: self.sometimes(3, |this| this.several(2, |this| this.pick(&[0, 0, 1, 1, 7]))),
            prev_kv: self.one_in(2),
            watch_id: self.sometimes(2, Self::watch_id),
            fragment: self.one_in(4),
        }
    }
}
