//! The KV service.

use futures_util::Stream;

use super::{Caller, Node, propose};
use crate::core::error::{ApiError, StoreError};
use crate::core::proto::etcd::{
    CompactionRequest, CompactionResponse, DeleteRangeRequest, DeleteRangeResponse, PutRequest, PutResponse,
    RangeRequest, RangeResponse, RangeStreamResponse, TxnRequest, TxnResponse,
};
use crate::core::proto::store::{Identity, command::Action};
use crate::core::store::auth::Right;
use crate::core::store::{RangePieces, Response, Store, View, validate};
use crate::engine::env::Runtime;

/// A read of more keys than this works on a frozen view, away from the tasks that keep the cluster going.
const INLINE_KEYS_MAX: usize = 1024;

impl<R: Runtime> Node<R> {
    pub async fn range(&self, caller: &Caller, request: RangeRequest) -> Result<RangeResponse, ApiError> {
        if request.serializable { self.admit_on_learner(caller) } else { self.admit(caller) }?;
        self.range_as(&self.identify(caller).await?, request).await
    }

    pub(super) async fn range_as(&self, identity: &Identity, request: RangeRequest) -> Result<RangeResponse, ApiError> {
        validate::range(&request)?;
        self.catch_up(request.serializable).await?;
        let check =
            |store: &Store, request: &RangeRequest| store.access(identity)?.check_keys(Right::Read, request.keys());
        let mut response = self.query(request, check, View::keys_visited, View::range).await?;
        response.header = self.sign(response.header);
        Ok(response)
    }

    pub async fn range_stream(
        &self,
        caller: &Caller,
        request: RangeRequest,
    ) -> Result<impl Stream<Item = Result<RangeStreamResponse, ApiError>> + Send + use<R>, ApiError> {
        let identity = self.check_in(caller).await?;
        validate::range(&request)?;
        self.catch_up(request.serializable).await?;
        let view = self
            .read_keys(|store| {
                store.access(&identity)?.check_keys(Right::Read, request.keys())?;
                Ok(store.view().clone())
            })
            .await?;
        let piece_bytes = self.config().range_piece_bytes;
        let pieces = self.verdict(R::blocking(move || RangePieces::new(view, request, piece_bytes)).await)?;
        Ok(futures_util::stream::try_unfold((self.clone(), pieces), |(node, mut pieces)| async move {
            let (piece, pieces) = R::blocking(move || (pieces.next_piece(), pieces)).await;
            let Some(mut piece) = node.verdict(piece)? else { return Ok(None) };
            piece.header = node.sign(piece.header);
            Ok(Some((RangeStreamResponse { range_response: Some(piece) }, (node, pieces))))
        }))
    }

    pub async fn put(&self, caller: &Caller, request: PutRequest) -> Result<PutResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        validate::put(&request)?;
        propose!(self, identity, Put(request) -> Put)
    }

    pub async fn delete_range(
        &self,
        caller: &Caller,
        request: DeleteRangeRequest,
    ) -> Result<DeleteRangeResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        validate::delete_range(&request)?;
        propose!(self, identity, DeleteRange(request) -> DeleteRange)
    }

    pub async fn txn(&self, caller: &Caller, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        self.txn_as(identity, request).await
    }

    pub(super) async fn txn_as(&self, identity: Identity, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        validate::txn(&request, self.config().txn_operations_max)?;
        if !request.is_read_only() {
            return propose!(self, identity, Txn(request) -> Txn);
        }
        self.catch_up(request.is_serializable()).await?;
        let check = |store: &Store, request: &TxnRequest| store.access(&identity)?.check_txn(request);
        let mut response = self.query(request, check, View::keys_visited_by_txn, View::read_only_txn).await?;
        response.header = self.sign(response.header);
        Ok(response)
    }

    pub async fn compact(&self, caller: &Caller, request: CompactionRequest) -> Result<CompactionResponse, ApiError> {
        let identity = self.check_in(caller).await?;
        propose!(self, identity, Compact(request) -> Compact)
    }

    /// The rights are checked against the very state that is read.
    async fn query<Q: Send + Sync + 'static, T: Send + 'static>(
        &self,
        request: Q,
        check_rights: impl FnOnce(&Store, &Q) -> Result<(), ApiError>,
        keys_visited: fn(&View, &Q) -> usize,
        answer: fn(&View, &Q) -> Result<T, StoreError>,
    ) -> Result<T, ApiError> {
        let answer_or_view = self
            .read_keys(|store| {
                check_rights(store, &request)?;
                match store.view() {
                    view if keys_visited(view, &request) <= INLINE_KEYS_MAX => answer(view, &request).map(Ok),
                    view => Ok(Err(view.clone())),
                }
            })
            .await?;
        match answer_or_view {
            Ok(answer) => Ok(answer),
            Err(view) => self.verdict(Box::pin(R::blocking(move || answer(&view, &request))).await),
        }
    }
}
