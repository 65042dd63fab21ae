//! Range reads. A large range is read from a frozen view piece by piece, as the client consumes it.

use futures_util::stream::BoxStream;
use futures_util::{StreamExt, TryStreamExt};
use prost::Message;
use quorate_rt::Runtime;
use quorate_state::auth::Right;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::keys::{EncodedRange, RangePieces, View, validate};
use quorate_state::proto::etcd::{RangeRequest, RangeResponse, RangeStreamResponse, ResponseHeader};

use super::KvService;
use crate::member::{Caller, INLINE_KEYS_MAX, Requester};

/// A range of up to this many pieces is read in one go.
const WHOLE_PIECES_MAX: u64 = 4;
/// The largest message that gRPC clients accept.
const RESPONSE_BYTES_MAX: usize = i32::MAX as usize;

/// The pieces of a large range response.
pub type Pieces = BoxStream<'static, Result<RangeResponse, ApiError>>;

/// The response to a range request, whole or in pieces.
pub enum RangeResult {
    Whole(EncodedRange),
    /// A large response. The pieces' encodings, concatenated, are the encoding of the whole response.
    InPieces {
        encoded_bytes: usize,
        pieces: Pieces,
    },
}

impl RangeResult {
    async fn whole(self) -> Result<RangeResponse, ApiError> {
        let join = |mut whole: RangeResponse, mut piece: RangeResponse| {
            whole.kvs.append(&mut piece.kvs);
            std::future::ready(Ok(RangeResponse { kvs: whole.kvs, ..piece }))
        };
        match self {
            Self::Whole(response) => Ok(response.decode()),
            Self::InPieces { pieces, .. } => pieces.try_fold(RangeResponse::default(), join).await,
        }
    }
}

impl<R: Runtime> KvService<R> {
    pub async fn range(&self, caller: &Caller, request: RangeRequest) -> Result<RangeResponse, ApiError> {
        self.range_to_send(caller, request).await?.whole().await
    }

    pub async fn range_to_send(&self, caller: &Caller, request: RangeRequest) -> Result<RangeResult, ApiError> {
        if request.serializable { self.member.admit_even_on_learner(caller) } else { self.member.admit(caller) }?;
        self.look_up(&self.logins.identify(caller).await?, request).await
    }

    pub(crate) async fn range_as(
        &self,
        requester: &Requester,
        request: RangeRequest,
    ) -> Result<RangeResponse, ApiError> {
        self.look_up(requester, request).await?.whole().await
    }

    pub async fn range_stream(
        &self,
        caller: &Caller,
        request: RangeRequest,
    ) -> Result<BoxStream<'static, Result<RangeStreamResponse, ApiError>>, ApiError> {
        let requester = &self.logins.admit_and_identify(caller).await?;
        let view = self.read_range(requester, &request, |view| Ok(view.clone())).await?;
        let (header, piece_bytes) = (self.member.complete_header(view.header()), self.range_piece_bytes);
        let pieces = self.member.run_bulk_read(move || RangePieces::new(view, request, piece_bytes)).await?;
        Ok(self
            .stream_of(pieces, header, requester)?
            .map_ok(|piece| RangeStreamResponse { range_response: Some(piece) })
            .boxed())
    }

    async fn look_up(&self, requester: &Requester, request: RangeRequest) -> Result<RangeResult, ApiError> {
        let attempt = self.read_range(requester, &request, |view| {
            let is_quick = view.keys_visited(&request) <= INLINE_KEYS_MAX;
            let whole = is_quick.then(|| view.encoded_range_up_to(&request, self.whole_bytes_max())).transpose()?;
            Ok(whole.flatten().ok_or_else(|| view.clone()))
        });
        match attempt.await? {
            Ok(mut response) => {
                response.rest.header = self.member.complete_header(response.rest.header);
                Ok(RangeResult::Whole(response))
            }
            Err(view) => Box::pin(self.look_up_on_frozen_view(view, request, requester)).await,
        }
    }

    async fn look_up_on_frozen_view(
        &self,
        view: View,
        request: RangeRequest,
        requester: &Requester,
    ) -> Result<RangeResult, ApiError> {
        let (header, whole_bytes_max, piece_bytes) =
            (self.member.complete_header(view.header()), self.whole_bytes_max(), self.range_piece_bytes);
        let found = self.member.run_bulk_read(move || {
            if let Some(mut response) = view.encoded_range_up_to(&request, whole_bytes_max)? {
                response.rest.header = header;
                return Ok(Ok(response));
            }
            let pieces = RangePieces::new(view, request, piece_bytes)?;
            Ok::<_, StoreError>(Err((encoded_bytes(pieces.clone(), header)?, pieces)))
        });
        Ok(match found.await? {
            Ok(response) => RangeResult::Whole(response),
            Err((encoded_bytes, pieces)) => {
                RangeResult::InPieces { encoded_bytes, pieces: self.stream_of(pieces, header, requester)? }
            }
        })
    }

    /// Validates a range request and runs `read`. Permissions are checked against the same state that is read.
    async fn read_range<T>(
        &self,
        requester: &Requester,
        request: &RangeRequest,
        read: impl FnOnce(&View) -> Result<T, StoreError>,
    ) -> Result<T, ApiError> {
        validate::range(request)?;
        self.member.catch_up(request.serializable).await?;
        self.member
            .read_data(|store| {
                store.access(&requester.identity)?.check_keys(Right::Read, request.keys())?;
                read(store.view())
            })
            .await
    }

    pub(crate) fn whole_bytes_max(&self) -> u64 {
        WHOLE_PIECES_MAX * self.range_piece_bytes as u64
    }

    fn stream_of(
        &self,
        pieces: RangePieces,
        header: Option<ResponseHeader>,
        requester: &Requester,
    ) -> Result<Pieces, ApiError> {
        let reservation = self.reservations.reserve_to_send(pieces.memory_bytes(), requester.usage())?;
        let stream = futures_util::stream::try_unfold(
            (self.member.clone(), pieces, reservation),
            move |(member, mut pieces, reservation)| async move {
                let (piece, pieces) =
                    member.run_bulk_read(move || pieces.next_piece().map(|piece| (piece, pieces))).await?;
                Ok(piece.map(|piece| (with_header(piece, header), (member, pieces, reservation))))
            },
        );
        Ok(stream.boxed())
    }
}

/// Sets `header` on a piece that has one, which only the last piece does.
fn with_header(piece: RangeResponse, header: Option<ResponseHeader>) -> RangeResponse {
    RangeResponse { header: piece.header.and(header), ..piece }
}

fn encoded_bytes(mut pieces: RangePieces, header: Option<ResponseHeader>) -> Result<usize, StoreError> {
    let mut bytes = 0;
    while let Some(piece) = pieces.next_piece()? {
        bytes += with_header(piece, header).encoded_len();
        if bytes > RESPONSE_BYTES_MAX {
            return Err(ApiError::RangeTooLarge.into());
        }
    }
    Ok(bytes)
}
