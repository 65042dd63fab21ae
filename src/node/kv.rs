//! The KV service's writes and transactions.

use super::ranges::INLINE_KEYS_MAX;
use super::{Caller, Config, Node, propose};
use crate::core::error::ApiError;
use crate::core::proto::etcd::{
    CompactionRequest, CompactionResponse, DeleteRangeRequest, DeleteRangeResponse, PutRequest, PutResponse,
    TxnRequest, TxnResponse,
};
use crate::core::proto::store::{Identity, command::Action};
use crate::core::store::{Postponed, Response, validate};
use crate::engine::env::Runtime;

impl<R: Runtime> Node<R> {
    pub async fn put(&self, caller: &Caller, request: PutRequest) -> Result<PutResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        validate::put(&request)?;
        propose!(self, identity, Put(request) -> Put)
    }

    pub async fn delete_range(
        &self,
        caller: &Caller,
        request: DeleteRangeRequest,
    ) -> Result<DeleteRangeResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        validate::delete_range(&request)?;
        propose!(self, identity, DeleteRange(request) -> DeleteRange)
    }

    pub async fn txn(&self, caller: &Caller, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        self.txn_as(identity, request).await
    }

    pub(super) async fn txn_as(&self, identity: Identity, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        validate::txn(&request, self.config().txn_operations_max)?;
        if !request.is_read_only() {
            return propose!(self, identity, Txn(request) -> Txn);
        }
        self.catch_up(request.is_serializable()).await?;
        let attempt = self.read_keys(|store| {
            store.access(&identity)?.check_txn(&request)?;
            let view = store.view();
            let is_quick = view.keys_visited_by_txn(&request) <= INLINE_KEYS_MAX;
            let whole = is_quick.then(|| view.read_only_txn_up_to(&request, self.whole_bytes_max())).transpose()?;
            Ok(whole.flatten().ok_or_else(|| view.clone()))
        });
        let mut response = match attempt.await? {
            Ok(response) => response,
            Err(view) => {
                let bytes_max = self.config().txn_read_bytes_max as u64;
                let reading = self.in_bulk(move || view.read_only_txn_up_to(&request, bytes_max));
                reading.await?.ok_or(ApiError::ResponseTooLarge)?
            }
        };
        response.header = self.complete_header(response.header);
        Ok(response)
    }

    /// Makes the reads that applying has left for later.
    pub(super) async fn complete(&self, response: Response, reads: Postponed) -> Result<Response, ApiError> {
        let Config { txn_read_bytes_max, unsent_bytes_max, .. } = *self.config();
        let bytes_max = if matches!(response, Response::Txn(_)) { txn_read_bytes_max } else { unsent_bytes_max };
        self.in_bulk(move || reads.complete(response, bytes_max as u64)).await
    }

    pub async fn compact(&self, caller: &Caller, request: CompactionRequest) -> Result<CompactionResponse, ApiError> {
        let identity = self.admit_and_identify(caller).await?;
        propose!(self, identity, Compact(request) -> Compact)
    }
}
