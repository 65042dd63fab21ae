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
    /// There is no such key.
    pub fn absent(key: impl AsRef<[u8]>) -> Self {
        Self::unchanged(key, 0)
    }

    /// The key last changed at `mod_revision`.
    pub fn unchanged(key: impl AsRef<[u8]>, mod_revision: i64) -> Self {
        Self(modified_at(owned(key), Revision(mod_revision)))
    }

    /// The key is there, with this value.
    pub fn equals(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        let (target, target_union) = (CompareTarget::Value.into(), Some(TargetUnion::Value(owned(value))));
        Self(Compare { key: owned(key), target, target_union, ..Compare::default() })
    }
}

/// One step of a [`Txn`].
#[derive(Clone, Debug)]
pub struct Operation(Request);

impl Operation {
    /// As [`Client::put`].
    pub fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Self {
        Self(Request::RequestPut(put(key, value, None)))
    }

    /// As [`Client::put_leased`].
    pub fn put_leased(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, lease: &Lease) -> Self {
        Self(Request::RequestPut(put(key, value, Some(lease))))
    }

    /// As [`Client::delete`].
    pub fn delete(keys: impl Into<Keys>) -> Self {
        Self(Request::RequestDeleteRange(keys.into().deletion()))
    }

    /// As [`Client::list`].
    pub fn list(query: impl Into<Query>) -> Self {
        Self(Request::RequestRange(query.into().0))
    }
}

/// Conditions and operations that take effect together, in one revision.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Txn(TxnRequest);

impl Txn {
    /// With no conditions, it succeeds.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a condition.
    pub fn when(mut self, condition: Condition) -> Self {
        self.0.compare.push(condition.0);
        self
    }

    /// Adds a step for when all conditions hold.
    pub fn then(mut self, operation: Operation) -> Self {
        self.0.success.push(RequestOp { request: Some(operation.0) });
        self
    }

    /// Adds a step for when one does not.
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
    /// The cluster's revision after it.
    pub revision: i64,
    /// One for each [`Operation::list`] that ran.
    pub listings: Vec<Listing>,
}

impl Client {
    /// A condition that does not hold is no error.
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
