//! Long reads inside a write command, which are postponed until after it has been applied.
//!
//! Only the member that answers the client makes these reads. If it made long ones while applying, it would fall behind
//! the leader, whose lease clock would run on while that member's renewals wait. So it keeps a frozen view, and reads
//! from that later.

use super::txn::Budget;
use super::{Keys, View};
use crate::command::Response;
use crate::error::{ApiError, StoreError};
use crate::proto::etcd::response_op::Response as Operation;
use crate::proto::etcd::{RangeRequest, RangeResponse, TxnResponse};

/// A read of one key up to this size is never postponed, since it costs less than a frozen view would.
const SMALL_READ_BYTES: u64 = 4 << 10;

/// How many more keys and bytes the commands of one log entry may read while they are applied.
#[derive(Clone, Copy)]
pub struct ReadAllowance {
    pub keys: usize,
    pub bytes: u64,
}

impl Default for ReadAllowance {
    fn default() -> Self {
        Self { keys: 1024, bytes: 1 << 20 }
    }
}

struct Read {
    view: View,
    request: RangeRequest,
    /// How many of the transaction's operations come before this read.
    position: usize,
}

/// The read allowance of the command being applied, and the reads that it has postponed so far.
pub(super) struct ReadPostponer {
    allowance: ReadAllowance,
    reads: Vec<Read>,
    pub position: usize,
}

/// The postponed reads that a response still lacks.
pub struct PostponedReads(Vec<Read>);

impl ReadPostponer {
    /// Makes the read now if the allowance covers it. Otherwise postpones it and returns `None`.
    pub fn read(&mut self, view: &View, request: &RangeRequest) -> Result<Option<RangeResponse>, StoreError> {
        let (keys, allowance) = (view.keys_visited(request), &mut self.allowance);
        if keys <= allowance.keys.max(1) {
            allowance.keys = allowance.keys.saturating_sub(keys);
            if let Some(response) = view.range_up_to(request, allowance.bytes.max(SMALL_READ_BYTES))? {
                allowance.bytes = allowance.bytes.saturating_sub(response.kvs.iter().map(super::size_of).sum());
                return Ok(Some(response));
            }
        }
        self.reads.push(Read { view: view.clone(), request: request.clone(), position: self.position });
        Ok(None)
    }
}

impl Keys {
    /// Makes the next command postpone the reads that exceed `allowance`.
    pub(crate) fn postpone_reads_beyond(&mut self, allowance: ReadAllowance) {
        self.postponing = Some(ReadPostponer { allowance, reads: Vec::new(), position: 0 });
    }

    /// Returns the last command's postponed reads, and sets `allowance` to what the command has left of it.
    pub(crate) fn take_postponed(&mut self, allowance: &mut ReadAllowance) -> PostponedReads {
        let postponing = self.postponing.take().expect("applying leaves it in place");
        *allowance = postponing.allowance;
        PostponedReads(postponing.reads)
    }
}

impl PostponedReads {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Makes the postponed reads and fills them into `response`. If they exceed `bytes_max`, the error says that the
    /// write has taken effect all the same.
    pub fn complete(self, mut response: Response, bytes_max: u64) -> Result<Response, StoreError> {
        let (mut budget, mut slots) = (Budget::of(bytes_max), Vec::new());
        match &mut response {
            Response::Txn(txn) => gather_operations(txn, &mut slots),
            Response::DeleteRange(delete) => {
                for Read { view, request, .. } in self.0 {
                    delete.prev_kvs = view.range_up_to(&request, bytes_max)?.ok_or(ApiError::ResponseDropped)?.kvs;
                }
                return Ok(response);
            }
            _ => return Ok(response),
        }
        for Read { view, request, position } in self.0 {
            match (view.range_within(&request, &mut budget)?.ok_or(ApiError::ResponseLost)?, &mut *slots[position]) {
                (Operation::ResponseRange(range), Some(Operation::ResponseDeleteRange(delete))) => {
                    delete.prev_kvs = range.kvs;
                }
                (range, slot) => *slot = Some(range),
            }
        }
        Ok(response)
    }
}

fn gather_operations<'a>(txn: &'a mut TxnResponse, slots: &mut Vec<&'a mut Option<Operation>>) {
    for operation in &mut txn.responses {
        if !matches!(operation.response, Some(Operation::ResponseTxn(_))) {
            slots.push(&mut operation.response);
        } else if let Some(Operation::ResponseTxn(nested)) = &mut operation.response {
            gather_operations(nested, slots);
        }
    }
}
