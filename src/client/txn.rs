//! Transactions.

use quorate_state::keys::requests::modified_at;
use quorate_state::proto::etcd::compare::{CompareTarget, TargetUnion};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::{Compare, RequestOp, TxnRequest};
use quorate_state::{Revision, methods};

use super::keys::{listing, owned, put};
use super::{Client, Error, Keys, Lease, Listing, Query};

/// Something that has to hold for a [`Txn`] to succeed.
#[derive(Clone, Debug)]
pub struct Condition(pub(super) Compare);

impl Condition {
    /// Holds if the key does not exist.
    pub fn absent(key: impl AsRef<[u8]>) -> Self {
        Self::unchanged(key, 0)
    }

    /// Holds if the key last changed at `mod_revision`.
    pub fn unchanged(key: impl AsRef<[u8]>, mod_revision: i64) -> Self {
        Self(modified_at(owned(key), Revision(mod_revision)))
    }

    /// Holds if the key exists and has this value.
    pub fn equals(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        let (target, target_union) = (CompareTarget::Value.into(), Some(TargetUnion::Value(owned(value))));
        Self(Compare { key: owned(key), target, target_union, ..Compare::default() })
    }
}

/// One step of a [`Txn`].
#[derive(Clone, Debug)]
pub struct Operation(Request);

impl Operation {
    /// Sets a key to a value, like [`Client::put`].
    pub fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self(Request::RequestPut(put(key, value, None)))
    }

    /// Sets a key to a value and attaches it to `lease`, like [`Client::put_leased`].
    pub fn put_leased(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, lease: &Lease) -> Self {
        Self(Request::RequestPut(put(key, value, Some(lease))))
    }

    /// Deletes a key or a range of keys, like [`Client::delete`].
    pub fn delete(keys: impl Into<Keys>) -> Self {
        Self(Request::RequestDeleteRange(keys.into().deletion()))
    }

    /// Reads keys, like [`Client::list`]. The result is in [`TxnOutcome::listings`].
    pub fn list(query: impl Into<Query>) -> Self {
        Self(Request::RequestRange(query.into().0))
    }
}

/// A transaction: conditions and operations that take effect atomically, in one revision.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Txn(TxnRequest);

impl Txn {
    /// Creates an empty transaction. One with no conditions always succeeds.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a condition.
    pub fn when(mut self, condition: Condition) -> Self {
        self.0.compare.push(condition.0);
        self
    }

    /// Adds an operation to run if all conditions hold.
    pub fn then(mut self, operation: Operation) -> Self {
        self.0.success.push(RequestOp { request: Some(operation.0) });
        self
    }

    /// Adds an operation to run if any condition does not hold.
    pub fn otherwise(mut self, operation: Operation) -> Self {
        self.0.failure.push(RequestOp { request: Some(operation.0) });
        self
    }
}

/// What a [`Txn`] did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TxnOutcome {
    /// Whether all conditions held.
    pub succeeded: bool,
    /// The cluster's revision after the transaction.
    pub revision: i64,
    /// The result of each [`Operation::list`] that ran, in order.
    pub listings: Vec<Listing>,
}

impl Client {
    /// Runs a transaction. A condition that does not hold is not an error: see [`TxnOutcome::succeeded`].
    pub async fn txn(&self, Txn(request): Txn) -> Result<TxnOutcome, Error> {
        let response = match request.is_read_only() {
            true => self.0.read(methods::TXN, request).await?,
            false => self.0.write(methods::TXN, request).await?,
        };
        let listings = response.responses.into_iter().filter_map(|step| match step.response {
            Some(Response::ResponseRange(range)) => Some(listing(range)),
            _ => None,
        });
        let revision = response.header.unwrap_or_default().revision;
        Ok(TxnOutcome { succeeded: response.succeeded, revision, listings: listings.collect() })
    }
}
