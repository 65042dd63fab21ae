//! Transactions. Every comparison and check comes before the first write, so a transaction is all or nothing.

use std::cmp::Ordering;

use quorate_log::storage::damage::Damage;

use super::Keys;
use super::index::Version;
use super::key_range::{KeyRange, RangeSet};
use super::view::View;
use crate::error::{ApiError, StoreError};
use crate::leases::Leases;
use crate::proto::etcd::compare::{CompareResult, CompareTarget, TargetUnion};
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::response_op::Response;
use crate::proto::etcd::{Compare, RangeRequest, RequestOp, ResponseHeader, ResponseOp, TxnRequest, TxnResponse};

/// The most bytes that a transaction may read. A request of a few kilobytes can ask for the whole store thousands of
/// times over.
pub const READ_BYTES_MAX: u64 = if cfg!(test) { 1 << 20 } else { 256 << 20 };
/// The most keys that a transaction's comparisons, or its reads, may visit. A small request can visit every key
/// thousands of times and return nothing, while all writes wait.
pub const KEYS_VISITED_MAX: usize = if cfg!(test) { 1 << 14 } else { 1 << 24 };
/// Comparing this many bytes of a value takes about as long as visiting a key.
const VALUE_BYTES_PER_VISIT: usize = 64;

/// What a transaction's reads have used of their limits on bytes and keys.
pub(super) struct Budget {
    bytes_left: u64,
    keys_visited: usize,
    exceeded: bool,
}

impl Budget {
    pub fn of(bytes_left: u64) -> Self {
        Self { bytes_left, keys_visited: 0, exceeded: false }
    }
}

/// The branches that a transaction takes.
struct Path<'a> {
    succeeded: bool,
    steps: Vec<Step<'a>>,
}

enum Step<'a> {
    Single(&'a Request),
    Nested(Path<'a>),
}

impl TxnRequest {
    /// Whether `test` holds for any operation, in any branch at any depth.
    pub fn any_operation(&self, test: &impl Fn(&Request) -> bool) -> bool {
        self.success.iter().chain(&self.failure).filter_map(|op| op.request.as_ref()).any(|request| match request {
            Request::RequestTxn(nested) => nested.any_operation(test),
            single => test(single),
        })
    }

    /// Whether the transaction names only single keys, with no range, no nesting and no read at a given revision.
    pub fn names_single_keys(&self) -> bool {
        let is_single = |operation: &RequestOp| match &operation.request {
            Some(Request::RequestPut(_)) => true,
            Some(Request::RequestRange(range)) => range.range_end.is_empty() && range.revision() == 0,
            Some(Request::RequestDeleteRange(delete)) => delete.range_end.is_empty(),
            _ => false,
        };
        self.compare.iter().all(|compare| compare.range_end.is_empty())
            && self.success.iter().chain(&self.failure).all(is_single)
    }

    pub fn is_read_only(&self) -> bool {
        !self.any_operation(&|request| !matches!(request, Request::RequestRange(_)))
    }

    /// Whether the transaction has reads, and all are serializable. Comparisons alone do not ask for a stale answer.
    pub fn is_serializable(&self) -> bool {
        let reads = |serializable| {
            self.any_operation(&|op| matches!(op, Request::RequestRange(range) if range.serializable == serializable))
        };
        reads(true) && !reads(false)
    }
}

impl<'a> Path<'a> {
    fn choose(view: &View, txn: &'a TxnRequest, visited: &mut usize) -> Result<Self, StoreError> {
        let mut succeeded = true;
        for compare in &txn.compare {
            succeeded = succeeded && view.holds(compare, visited)?;
        }
        let branch = if succeeded { &txn.success } else { &txn.failure };
        let steps = branch.iter().filter_map(|op| op.request.as_ref()).map(|request| match request {
            Request::RequestTxn(nested) => Self::choose(view, nested, visited).map(Step::Nested),
            single => Ok(Step::Single(single)),
        });
        Ok(Self { succeeded, steps: steps.collect::<Result<_, _>>()? })
    }

    fn check(&self, check: &mut impl FnMut(&'a Request) -> Result<(), ApiError>) -> Result<(), ApiError> {
        self.steps.iter().try_for_each(|step| match step {
            Step::Single(request) => check(request),
            Step::Nested(path) => path.check(check),
        })
    }

    fn check_revisions(&self, view: &View) -> Result<(), ApiError> {
        self.check(&mut |request| match request {
            // etcd checks a negative revision against the compaction point here, though not in a plain range request.
            Request::RequestRange(range) if range.revision() != 0 && range.revision() < view.compacted => {
                Err(ApiError::Compacted)
            }
            Request::RequestRange(range) => view.check_readable(range.revision()).map(drop),
            _ => Ok(()),
        })
    }

    fn run(
        &self,
        perform: &mut impl FnMut(&Request) -> Result<Option<Response>, StoreError>,
    ) -> Result<TxnResponse, StoreError> {
        let responses = self.steps.iter().map(|step| {
            let response = match step {
                Step::Single(request) => perform(request)?,
                Step::Nested(path) => Some(Response::ResponseTxn(path.run(perform)?)),
            };
            Ok(ResponseOp { response })
        });
        let responses = responses.collect::<Result<_, StoreError>>()?;
        Ok(TxnResponse { header: Some(ResponseHeader::default()), succeeded: self.succeeded, responses })
    }
}

impl View {
    pub fn read_only_txn(&self, txn: &TxnRequest) -> Result<TxnResponse, StoreError> {
        self.read_only_txn_up_to(txn, READ_BYTES_MAX)?.ok_or(ApiError::ResponseTooLarge.into())
    }

    /// Answers a read-only transaction, or returns `None` rather than read more than `bytes_max`.
    pub fn read_only_txn_up_to(&self, txn: &TxnRequest, bytes_max: u64) -> Result<Option<TxnResponse>, StoreError> {
        let path = Path::choose(self, txn, &mut 0)?;
        path.check_revisions(self)?;
        let mut budget = Budget::of(bytes_max.min(READ_BYTES_MAX));
        let response = path.run(&mut |request| match request {
            Request::RequestRange(range) => self.range_within(range, &mut budget),
            _ => Err(ApiError::Invalid("a write in a read-only transaction").into()),
        })?;
        Ok((!budget.exceeded).then(|| TxnResponse { header: self.header(), ..response }))
    }

    /// About how many keys the transaction's comparisons and reads could visit, counting both branches.
    pub fn keys_visited_by_txn(&self, txn: &TxnRequest) -> usize {
        let compared =
            txn.compare.iter().map(|compare| self.keys_alive(KeyRange::new(&compare.key, &compare.range_end)));
        let read = txn.success.iter().chain(&txn.failure).map(|operation| match &operation.request {
            Some(Request::RequestRange(range)) => self.keys_visited(range),
            Some(Request::RequestTxn(nested)) => self.keys_visited_by_txn(nested),
            _ => 0,
        });
        compared.chain(read).sum()
    }

    /// Makes one read of a transaction. Returns `None` if it would exceed the budget, or an earlier read has.
    pub(super) fn range_within(
        &self,
        range: &RangeRequest,
        budget: &mut Budget,
    ) -> Result<Option<Response>, StoreError> {
        budget.keys_visited += self.keys_visited(range);
        budget.exceeded |= budget.keys_visited > KEYS_VISITED_MAX;
        let response = (!budget.exceeded).then(|| self.range_up_to(range, budget.bytes_left));
        let Some(response) = response.transpose()?.flatten() else {
            budget.exceeded = true;
            return Ok(None);
        };
        budget.bytes_left = budget.bytes_left.saturating_sub(response.kvs.iter().map(super::size_of).sum());
        Ok(Some(Response::ResponseRange(response)))
    }

    /// Whether a comparison holds for every key in its range. If there is no key, numbers count as zero.
    fn holds(&self, compare: &Compare, visited: &mut usize) -> Result<bool, StoreError> {
        let mut alive = self.alive_in(KeyRange::new(&compare.key, &compare.range_end)).peekable();
        if alive.peek().is_none() {
            let of_value = compare.target == CompareTarget::Value as i32;
            return Ok(!of_value && self.holds_for(compare, Version::default(), visited)?);
        }
        for entry in alive {
            *visited += 1;
            if *visited > KEYS_VISITED_MAX {
                return Err(ApiError::ComparesTooMuch.into());
            } else if !self.holds_for(compare, entry.value, visited)? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Whether a comparison holds for one version of a key. An operand of the wrong kind counts as zero, and unknown
    /// enum values are treated as etcd treats them.
    fn holds_for(&self, compare: &Compare, version: Version, visited: &mut usize) -> Result<bool, Damage> {
        use CompareTarget as Target;
        use TargetUnion as Operand;
        let mut value = || {
            let value = self.history.get(version.change)?.value;
            *visited += value.len() / VALUE_BYTES_PER_VISIT;
            Ok::<_, Damage>(value)
        };
        let order = match (Target::try_from(compare.target), &compare.target_union) {
            (Ok(Target::Version), Some(Operand::Version(operand))) => version.count.cmp(operand),
            (Ok(Target::Version), _) => version.count.cmp(&0),
            (Ok(Target::Create), Some(Operand::CreateRevision(operand))) => version.create_revision.0.cmp(operand),
            (Ok(Target::Create), _) => version.create_revision.0.cmp(&0),
            (Ok(Target::Mod), Some(Operand::ModRevision(operand))) => version.mod_revision.0.cmp(operand),
            (Ok(Target::Mod), _) => version.mod_revision.0.cmp(&0),
            (Ok(Target::Lease), Some(Operand::Lease(operand))) => version.lease.0.cmp(operand),
            (Ok(Target::Lease), _) => version.lease.0.cmp(&0),
            (Ok(Target::Value), Some(Operand::Value(operand))) => value()?.cmp(&operand[..]),
            (Ok(Target::Value), _) => value()?.len().cmp(&0),
            (Err(_), _) => Ordering::Equal,
        };
        Ok(match CompareResult::try_from(compare.result) {
            Ok(CompareResult::Equal) => order.is_eq(),
            Ok(CompareResult::Greater) => order.is_gt(),
            Ok(CompareResult::Less) => order.is_lt(),
            Ok(CompareResult::NotEqual) => order.is_ne(),
            Err(_) => true,
        })
    }
}

impl Keys {
    /// Applies a transaction. Members that have no client to answer skip its reads.
    pub(super) fn txn(
        &mut self,
        txn: &TxnRequest,
        has_waiting_client: bool,
        leases: &mut Leases,
    ) -> Result<TxnResponse, StoreError> {
        let path = Path::choose(&self.view, txn, &mut 0)?;
        self.check_puts(&path, leases)?;
        path.check_revisions(&self.view)?;
        let (revision, mut budget) = (self.view.revision + 1, Budget::of(READ_BYTES_MAX));
        let response = path.run(&mut |request| {
            let response = match request {
                Request::RequestRange(range) if has_waiting_client => match &mut self.postponing {
                    Some(postponing) => postponing.read(&self.view, range)?.map(Response::ResponseRange),
                    None => self.view.range_within(range, &mut budget)?,
                },
                Request::RequestPut(put) => {
                    Some(Response::ResponsePut(self.put(put, revision, has_waiting_client, leases)?))
                }
                Request::RequestDeleteRange(delete) => Some(Response::ResponseDeleteRange(self.delete_range(
                    delete,
                    revision,
                    has_waiting_client,
                    leases,
                )?)),
                Request::RequestRange(_) | Request::RequestTxn(_) => None,
            };
            self.postponing.iter_mut().for_each(|postponing| postponing.position += 1);
            Ok(response)
        })?;
        if budget.exceeded {
            return Err(ApiError::ResponseLost.into());
        }
        Ok(TxnResponse { header: self.view.header(), ..response })
    }

    fn check_puts(&self, path: &Path, leases: &Leases) -> Result<(), ApiError> {
        let mut deleted = RangeSet::default();
        path.check(&mut |request| match request {
            Request::RequestDeleteRange(delete) => {
                deleted.insert(KeyRange::new(&delete.key, &delete.range_end));
                Ok(())
            }
            Request::RequestPut(put) if put.keeps_value_or_lease() && deleted.contains(&put.key) => {
                Err(ApiError::KeyNotFound)
            }
            Request::RequestPut(put) => self.check_kept_key_exists(put).and_then(|()| leases.check_exists(put.lease())),
            _ => Ok(()),
        })
    }
}
