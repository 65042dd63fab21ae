//! What a member knows of its state without waiting for the command that is being applied.

use super::Node;
use crate::core::error::{ApiError, Code};
use crate::core::proto::etcd::request_op::Request;
use crate::core::proto::etcd::{AlarmMember, AlarmType, ResponseHeader};
use crate::core::proto::store::command::Action;
use crate::core::store::Store;
use crate::core::store::auth::Logins;
use crate::engine::env::Runtime;

/// As of the last entry that was applied.
pub struct Summary {
    pub header: Option<ResponseHeader>,
    pub alarms: Vec<AlarmMember>,
    pub logins: Logins,
    pub size_bytes: u64,
    memory_bytes: u64,
}

impl Summary {
    pub fn of(store: &Store) -> Self {
        Self {
            header: store.view().header(),
            alarms: store.alarms().list(AlarmType::None),
            logins: Logins::of(store.auth()),
            size_bytes: store.size_bytes(),
            memory_bytes: store.memory_bytes(),
        }
    }
}

impl<R: Runtime> Node<R> {
    pub(super) fn store_fills_memory(&self) -> bool {
        let (summary, config) = (self.0.summary.lock(), self.config());
        // The index takes address space on the heap, and again in each snapshot.
        let mapped_bytes = summary.size_bytes + 2 * summary.memory_bytes;
        summary.memory_bytes > config.state_memory_bytes_max || mapped_bytes > config.mapped_state_bytes_max
    }

    /// Refuses what adds to a store that already fills its share of this member's memory.
    pub(super) fn check_memory(&self, action: &Action) -> Result<(), ApiError> {
        let grows = || match action {
            Action::Put(_) | Action::LeaseGrant(_) => true,
            Action::Txn(txn) => txn.any_operation(&|request| matches!(request, Request::RequestPut(_))),
            Action::Znodes(znodes) => znodes.grows(),
            _ => false,
        };
        if self.store_fills_memory() && grows() {
            let cause = "the store fills this member's memory; delete keys and compact, or give it more";
            return Err(ApiError::explained(Code::ResourceExhausted, cause));
        }
        Ok(())
    }
}
