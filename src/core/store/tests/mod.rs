mod agreement;
mod budget;
mod images;
mod index;
mod leases;

use super::Store;
use super::index::Key;
use crate::core::error::StoreError;
use crate::core::proto::etcd::{HashKvResponse, RangeRequest, RangeResponse};
use crate::core::proto::store::LeaseRow;

fn everything_at(revision: i64) -> RangeRequest {
    RangeRequest { range_end: vec![0].into(), revision, ..RangeRequest::default() }
}

/// All that members must agree on, alarms aside.
#[derive(Debug, PartialEq)]
struct Fingerprint {
    hash: HashKvResponse,
    keys: RangeResponse,
    size_bytes: u64,
    leases: Vec<(LeaseRow, Vec<Key>)>,
    lease_clock: (u64, u64),
}

impl Fingerprint {
    fn of(store: &Store) -> Result<Self, StoreError> {
        let leases = store.leases();
        let with_keys = |row: LeaseRow| (row, leases.get(row.id).unwrap().keys.iter().cloned().collect());
        Ok(Self {
            hash: store.view().hash(0)?,
            keys: store.view().range(&everything_at(0))?,
            size_bytes: store.size_bytes(),
            leases: leases.rows().map(with_keys).collect(),
            lease_clock: (leases.timers().clock_ms(), leases.timers().renewals()),
        })
    }
}
