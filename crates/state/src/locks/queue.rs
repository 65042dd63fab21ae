//! The queue behind a lock or an election: a key `<name>/<lease in hex>` for each contender, oldest first.
//!
//! etcd's `concurrency` package, and so `etcdctl lock` and `elect`, use the same keys.

use bytes::Bytes;

use crate::keys::key_range::prefix_end;
use crate::proto::etcd::RangeRequest;
use crate::proto::etcd::range_request::{SortOrder, SortTarget};
use crate::{LeaseId, Revision};

/// The key range that holds the contenders for one lock or election.
#[derive(Clone)]
pub struct Queue {
    pub start: Bytes,
    pub end: Bytes,
}

impl Queue {
    pub fn named(name: &[u8]) -> Self {
        let start = [name, b"/"].concat();
        Self { end: prefix_end(&start).into(), start: start.into() }
    }

    pub fn key_of(&self, lease: LeaseId) -> Bytes {
        let sign = if lease < 0 { "-" } else { "" };
        [&self.start, format!("{sign}{:x}", lease.0.unsigned_abs()).as_bytes()].concat().into()
    }

    /// Whether `key` is a contender's. Other keys under the name may be anything, such as contenders for
    /// `<name>/other`.
    pub fn is_contender(&self, key: &[u8]) -> bool {
        let lease = key.strip_prefix(&self.start[..]).unwrap_or_default();
        let digits = lease.strip_prefix(b"-").unwrap_or(lease);
        (1..=16).contains(&digits.len()) && digits.iter().all(u8::is_ascii_hexdigit)
    }

    pub fn head(&self) -> RangeRequest {
        RangeRequest {
            key: self.start.clone(),
            range_end: self.end.clone(),
            sort_target: SortTarget::Create.into(),
            sort_order: SortOrder::Ascend.into(),
            limit: 1,
            ..RangeRequest::default()
        }
    }

    /// A request for the contender just ahead of the one created at `created`. Each contender waits only for that one,
    /// so a release wakes one waiter.
    pub fn last_before(&self, created: Revision) -> RangeRequest {
        RangeRequest { sort_order: SortOrder::Descend.into(), max_create_revision: (created - 1).0, ..self.head() }
    }
}
