//! The KV service.

use futures_util::Stream;

use super::{Caller, Node, propose};
use crate::core::error::{ApiError, StoreError};
use crate::core::proto::etcd::{
    CompactionRequest, CompactionResponse, DeleteRangeRequest, DeleteRangeResponse, PutRequest, PutResponse,
    RangeRequest, RangeResponse, RangeStreamResponse, TxnRequest, TxnResponse,
};
use crate::core::proto::store::command::Action;
use crate::core::store::{RangePieces, Response, View, validate};
use crate::engine::env::Runtime;

/// A read of more keys than this works on a frozen view, away from the tasks that keep the cluster going.
const INLINE_KEYS_MAX: usize = 1024;

impl<R: Runtime> Node<R> {
    pub async fn range(&self, caller: &Caller, request: RangeRequest) -> Result<RangeResponse, ApiError> {
        if request.serializable { self.admit_on_learner(caller) } else { self.admit(caller) }?;
        validate::range(&request)?;
        self.catch_up(request.serializable).await?;
        let mut response = self.query(request, View::keys_visited, View::range).await?;
        response.header = self.sign(response.header);
        Ok(response)
    }

    pub async fn range_stream(
        &self,
        caller: &Caller,
        request: RangeRequest,
    ) -> Result<impl Stream<Item = Result<RangeStreamResponse, ApiError>> + Send + use<R>, ApiError> {
        self.admit(caller)?;
        validate::range(&request)?;
        self.catch_up(request.serializable).await?;
        let (view, piece_bytes) =
            (self.read_keys(|store| Ok(store.view().clone())).await?, self.config().range_piece_bytes);
        let pieces = self.verdict(R::blocking(move || RangePieces::new(view, request, piece_bytes)).await)?;
        Ok(futures_util::stream::try_unfold((self.clone(), pieces), |(node, mut pieces)| async move {
            let (piece, pieces) = R::blocking(move || (pieces.next_piece(), pieces)).await;
            let Some(mut piece) = node.verdict(piece)? else { return Ok(None) };
            piece.header = node.sign(piece.header);
            Ok(Some((RangeStreamResponse { range_response: Some(piece) }, (node, pieces))))
        }))
    }

    pub async fn put(&self, caller: &Caller, request: PutRequest) -> Result<PutResponse, ApiError> {
        self.admit(caller)?;
        validate::put(&request)?;
        propose!(self, Put(request) -> Put)
    }

    pub async fn delete_range(
        &self,
        caller: &Caller,
        request: DeleteRangeRequest,
    ) -> Result<DeleteRangeResponse, ApiError> {
        self.admit(caller)?;
        validate::delete_range(&request)?;
        propose!(self, DeleteRange(request) -> DeleteRange)
    }

    pub async fn txn(&self, caller: &Caller, request: TxnRequest) -> Result<TxnResponse, ApiError> {
        self.admit(caller)?;
        validate::txn(&request, self.config().txn_operations_max)?;
        if !request.is_read_only() {
            return propose!(self, Txn(request) -> Txn);
        }
        self.catch_up(request.is_serializable()).await?;
        let mut response = self.query(request, View::keys_visited_by_txn, View::read_only_txn).await?;
        response.header = self.sign(response.header);
        Ok(response)
    }

    pub async fn compact(&self, caller: &Caller, request: CompactionRequest) -> Result<CompactionResponse, ApiError> {
        self.admit(caller)?;
        propose!(self, Compact(request) -> Compact)
    }

    async fn query<Q: Send + Sync + 'static, T: Send + 'static>(
        &self,
        request: Q,
        keys_visited: fn(&View, &Q) -> usize,
        answer: fn(&View, &Q) -> Result<T, StoreError>,
    ) -> Result<T, ApiError> {
        let answer_or_view = self
            .read_keys(|store| match store.view() {
                view if keys_visited(view, &request) <= INLINE_KEYS_MAX => answer(view, &request).map(Ok),
                view => Ok(Err(view.clone())),
            })
            .await?;
        match answer_or_view {
            Ok(answer) => Ok(answer),
            Err(view) => self.verdict(Box::pin(R::blocking(move || answer(&view, &request))).await),
        }
    }
}
