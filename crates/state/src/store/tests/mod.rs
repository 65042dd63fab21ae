//! Tests of the store as a whole, and the helpers that they share.

mod agreement;
mod budget;
mod images;
mod leases;

use crate::error::StoreError;
use crate::keys::key_range::Key;
use crate::proto::etcd::{HashKvResponse, RangeRequest, RangeResponse};
use crate::proto::store::LeaseRow;
use crate::testing::put;
use crate::{LeaseId, Revision, Store};

fn everything_at(revision: i64) -> RangeRequest {
    RangeRequest { range_end: vec![0].into(), revision, ..RangeRequest::default() }
}

/// Everything in a store that members must agree on.
#[derive(Debug, PartialEq)]
struct Fingerprint {
    hash: HashKvResponse,
    keys: RangeResponse,
    size_bytes: u64,
    leases: Vec<(LeaseRow, Vec<Key>)>,
    all_sections: u32,
}

impl Fingerprint {
    fn of(store: &Store) -> Result<Self, StoreError> {
        let leases = store.leases();
        let with_keys = |row: LeaseRow| (row, leases.get(LeaseId(row.id)).unwrap().keys.iter().cloned().collect());
        Ok(Self {
            hash: store.view().hash(Revision(0))?,
            keys: store.view().range(&everything_at(0))?,
            size_bytes: store.size_bytes(),
            leases: leases.rows().map(with_keys).collect(),
            all_sections: store.hash()?,
        })
    }
}

/// A member refuses new data by this estimate, so it has to follow both the keys and their history.
#[test]
fn the_estimate_of_memory_grows_with_keys_and_with_changes() {
    let bytes_for_each_put = |keys: u64| {
        let mut store = Store::default();
        (0..1000).for_each(|number| _ = store.apply(&put(format!("key {}", number % keys), "v"), false).unwrap());
        store.memory_bytes() / 1000
    };
    let (for_change, for_new_key) = (bytes_for_each_put(1), bytes_for_each_put(1000));
    assert!(
        (5..20).contains(&for_change) && (80..100).contains(&(for_new_key - for_change)),
        "{for_change} {for_new_key}"
    );
}
