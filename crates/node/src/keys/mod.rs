//! The KV service's writes and transactions.

pub(crate) mod compactor;
pub mod ranges;

use std::sync::Arc;

use quorate_rt::Runtime;
use quorate_rt::reservation::Reservations;
use quorate_state::command::Response;
use quorate_state::error::ApiError;
use quorate_state::keys::validate;
use quorate_state::proto::etcd::{
    CompactionRequest, CompactionResponse, DeleteRangeRequest, DeleteRangeResponse, PutRequest, PutResponse,
    TxnRequest, TxnResponse,
};
use quorate_state::proto::store::command::Action;

use crate::auth::logins::Logins;
use crate::member::proposer::{Proposer, propose};
use crate::member::{Caller, INLINE_KEYS_MAX, Member, Requester};

/// etcd's KV service.
#[derive(Clone)]
pub struct KvService<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) reservations: Reservations,
    pub(crate) txn_operations_max: usize,
    pub(crate) txn_read_bytes_max: usize,
    pub(crate) range_piece_bytes: usize,
}

impl<R: Runtime> KvService<R> {
    pub async fn put(&self, caller: &Caller, request: PutRequest) -> Result<PutResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        validate::put(&request)?;
        propose!(self, requester, Put(request) -> Put)
    }

    pub async fn delete_range(
        &self,
        caller: &Caller,
        request: DeleteRangeRequest,
    ) -> Result<DeleteRangeResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        validate::delete_range(&request)?;
        propose!(self, requester, DeleteRange(request) -> DeleteRange)
    }

    pub async fn txn(&self, caller: &Caller, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        self.txn_as(requester, request).await
    }

    pub(crate) async fn txn_as(&self, requester: Requester, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        validate::txn(&request, self.txn_operations_max)?;
        if !request.is_read_only() {
            return propose!(self, requester, Txn(request) -> Txn);
        }
        self.member.catch_up(request.is_serializable()).await?;
        let attempt = self.member.read_data(|store| {
            store.access(&requester.identity)?.check_txn(&request)?;
            let view = store.view();
            let is_quick = view.keys_visited_by_txn(&request) <= INLINE_KEYS_MAX;
            let whole = is_quick.then(|| view.read_only_txn_up_to(&request, self.whole_bytes_max())).transpose()?;
            Ok(whole.flatten().ok_or_else(|| view.clone()))
        });
        let mut response = match attempt.await? {
            Ok(response) => response,
            Err(view) => {
                let bytes_max = self.txn_read_bytes_max as u64;
                let reading = self.member.run_large_read(move || view.read_only_txn_up_to(&request, bytes_max));
                reading.await?.ok_or(ApiError::ResponseTooLarge)?
            }
        };
        response.header = self.member.complete_header(response.header);
        Ok(response)
    }

    pub async fn compact(&self, caller: &Caller, request: CompactionRequest) -> Result<CompactionResponse, ApiError> {
        let requester = self.logins.admit_and_identify(caller).await?;
        propose!(self, requester, Compact(request) -> Compact)
    }
}
