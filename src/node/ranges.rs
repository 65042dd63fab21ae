//! Ranges. A large one is read from a frozen view piece by piece, as its client takes it.

use futures_util::stream::BoxStream;
use futures_util::{FutureExt, StreamExt, TryStreamExt};
use prost::Message;

use super::{Caller, Node};
use crate::core::error::{ApiError, StoreError};
use crate::core::proto::etcd::{RangeRequest, RangeResponse, RangeStreamResponse, ResponseHeader};
use crate::core::proto::store::Identity;
use crate::core::store::auth::Right;
use crate::core::store::{RangePieces, View, validate};
use crate::engine::env::Runtime;

/// A read of more keys than this works on a frozen view, on another thread, so that no write waits for it.
pub(super) const INLINE_KEYS_MAX: usize = 1024;
/// A range of up to so many pieces is read in one go.
const WHOLE_PIECES_MAX: u64 = 4;
/// gRPC's clients take no more in one message.
const RESPONSE_BYTES_MAX: usize = i32::MAX as usize;

pub type Pieces = BoxStream<'static, Result<RangeResponse, ApiError>>;

pub enum Ranged {
    Whole(RangeResponse),
    /// One after another, the pieces' encodings are that of the whole response.
    InPieces {
        encoded_bytes: usize,
        pieces: Pieces,
    },
}

impl Ranged {
    async fn whole(self) -> Result<RangeResponse, ApiError> {
        let join = |mut whole: RangeResponse, mut piece: RangeResponse| {
            whole.kvs.append(&mut piece.kvs);
            std::future::ready(Ok(RangeResponse { kvs: whole.kvs, ..piece }))
        };
        match self {
            Self::Whole(response) => Ok(response),
            Self::InPieces { pieces, .. } => pieces.try_fold(RangeResponse::default(), join).await,
        }
    }
}

impl<R: Runtime> Node<R> {
    pub async fn range(&self, caller: &Caller, request: RangeRequest) -> Result<RangeResponse, ApiError> {
        self.range_to_send(caller, request).await?.whole().await
    }

    pub async fn range_to_send(&self, caller: &Caller, request: RangeRequest) -> Result<Ranged, ApiError> {
        if request.serializable { self.admit_on_learner(caller) } else { self.admit(caller) }?;
        self.look_up(&self.identify(caller).await?, request).await
    }

    pub(super) async fn range_as(&self, identity: &Identity, request: RangeRequest) -> Result<RangeResponse, ApiError> {
        self.look_up(identity, request).await?.whole().await
    }

    pub async fn range_stream(
        &self,
        caller: &Caller,
        request: RangeRequest,
    ) -> Result<BoxStream<'static, Result<RangeStreamResponse, ApiError>>, ApiError> {
        let view = self.read_range(&self.admit_and_identify(caller).await?, &request, |view| Ok(view.clone())).await?;
        let (header, piece_bytes) = (self.complete_header(view.header()), self.config().range_piece_bytes);
        let pieces = self.in_bulk(move || RangePieces::new(view, request, piece_bytes)).await?;
        Ok(self.stream_of(pieces, header)?.map_ok(|piece| RangeStreamResponse { range_response: Some(piece) }).boxed())
    }

    async fn look_up(&self, identity: &Identity, request: RangeRequest) -> Result<Ranged, ApiError> {
        let attempt = self.read_range(identity, &request, |view| {
            let is_quick = view.keys_visited(&request) <= INLINE_KEYS_MAX;
            let whole = is_quick.then(|| view.range_up_to(&request, self.whole_bytes_max())).transpose()?;
            Ok(whole.flatten().ok_or_else(|| view.clone()))
        });
        match attempt.await? {
            Ok(response) => {
                Ok(Ranged::Whole(RangeResponse { header: self.complete_header(response.header), ..response }))
            }
            Err(view) => Box::pin(self.look_up_in_bulk(view, request)).await,
        }
    }

    async fn look_up_in_bulk(&self, view: View, request: RangeRequest) -> Result<Ranged, ApiError> {
        let (header, whole_bytes_max, piece_bytes) =
            (self.complete_header(view.header()), self.whole_bytes_max(), self.config().range_piece_bytes);
        let found = self.in_bulk(move || {
            if let Some(response) = view.range_up_to(&request, whole_bytes_max)? {
                return Ok(Ok(RangeResponse { header, ..response }));
            }
            let pieces = RangePieces::new(view, request, piece_bytes)?;
            Ok::<_, StoreError>(Err((encoded_bytes(pieces.clone(), header)?, pieces)))
        });
        Ok(match found.await? {
            Ok(response) => Ranged::Whole(response),
            Err((encoded_bytes, pieces)) => Ranged::InPieces { encoded_bytes, pieces: self.stream_of(pieces, header)? },
        })
    }

    /// The rights are checked against the very state that is read.
    async fn read_range<T>(
        &self,
        identity: &Identity,
        request: &RangeRequest,
        read: impl FnOnce(&View) -> Result<T, StoreError>,
    ) -> Result<T, ApiError> {
        validate::range(request)?;
        self.catch_up(request.serializable).await?;
        self.read_keys(|store| {
            store.access(identity)?.check_keys(Right::Read, request.keys())?;
            read(store.view())
        })
        .await
    }

    pub(super) fn whole_bytes_max(&self) -> u64 {
        WHOLE_PIECES_MAX * self.config().range_piece_bytes as u64
    }

    fn stream_of(&self, pieces: RangePieces, header: Option<ResponseHeader>) -> Result<Pieces, ApiError> {
        let reservation = self.reserve_to_send(pieces.memory_bytes())?;
        let stream = futures_util::stream::try_unfold(
            (self.clone(), pieces, reservation),
            move |(node, mut pieces, reservation)| async move {
                let (piece, pieces) = node.in_bulk(move || pieces.next_piece().map(|piece| (piece, pieces))).await?;
                Ok(piece.map(|piece| (signed(piece, header), (node, pieces, reservation))))
            },
        );
        Ok(stream.boxed())
    }

    /// Runs long reading on another thread. Only a few run at once, which bounds their memory and leaves CPU for writes.
    pub(super) fn in_bulk<T: Send + 'static, E: Into<StoreError> + Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, E> + Send + 'static,
    ) -> impl Future<Output = Result<T, ApiError>> + Send {
        async move {
            // The turn goes with the work, which a client that leaves does not stop.
            let turn = self.0.bulk_turns.clone().acquire_owned().await;
            self.verdict(R::blocking(move || (work(), drop(turn)).0).await)
        }
        .boxed()
    }
}

/// Only the last piece has a header.
fn signed(piece: RangeResponse, header: Option<ResponseHeader>) -> RangeResponse {
    RangeResponse { header: piece.header.and(header), ..piece }
}

fn encoded_bytes(mut pieces: RangePieces, header: Option<ResponseHeader>) -> Result<usize, StoreError> {
    let mut bytes = 0;
    while let Some(piece) = pieces.next_piece()? {
        bytes += signed(piece, header).encoded_len();
        if bytes > RESPONSE_BYTES_MAX {
            return Err(ApiError::RangeTooLarge.into());
        }
    }
    Ok(bytes)
}
