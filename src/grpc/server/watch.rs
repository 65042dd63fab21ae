//! The body of a Watch call. tonic would encode each response whole, and one can hold a million events.

use std::pin::Pin;
use std::task::{Context, Poll};

use bytes::Bytes;
use futures_util::stream::BoxStream;
use futures_util::{Stream, StreamExt};
use http_body::Frame;
use prost::Message;
use quorate_host::grpc::framing::prefix;
use quorate_state::watch::{PIECE_BYTES, ResponsePiece};
use tonic::Status;
use tonic::body::Body;

pub(crate) fn body(pieces: impl Stream<Item = Result<ResponsePiece, Status>> + Send + 'static) -> Body {
    Body::new(Pieces { pieces: Some(pieces.boxed()), is_inside_a_response: false, end: None })
}

struct Pieces {
    pieces: Option<BoxStream<'static, Result<ResponsePiece, Status>>>,
    is_inside_a_response: bool,
    end: Option<Status>,
}

/// Appends a piece to `chunk`, and returns whether more of the same response is to come.
fn append(chunk: &mut Vec<u8>, piece: ResponsePiece) -> Result<bool, Status> {
    if let Some(head) = piece.head {
        let length = i32::try_from(head.encoded_len() + piece.events.len() + piece.bytes_to_come).map_err(|_| {
            Status::resource_exhausted("quorate: a revision is too large for one response; ask for fragments")
        })?;
        chunk.extend(prefix(length as u32));
        head.encode_raw(chunk);
    }
    chunk.extend(piece.events);
    Ok(piece.bytes_to_come > 0)
}

impl http_body::Body for Pieces {
    type Data = Bytes;
    type Error = Status;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Status>>> {
        let (this, mut chunk) = (self.get_mut(), Vec::new());
        while chunk.len() < PIECE_BYTES
            && let Some(Poll::Ready(piece)) = this.pieces.as_mut().map(|pieces| pieces.poll_next_unpin(context))
        {
            let piece = piece.unwrap_or_else(|| Err(Status::ok("")));
            match piece.and_then(|piece| append(&mut chunk, piece)) {
                Ok(has_more) => this.is_inside_a_response = has_more,
                Err(end) => (this.pieces, this.end) = (None, Some(end)),
            }
        }
        if !chunk.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(chunk.into()))));
        } else if this.pieces.is_some() {
            return Poll::Pending;
        }
        // A failure in the middle of a message can only reset the stream. Clients resume after that too.
        Poll::Ready(this.end.take().map(|end| {
            if this.is_inside_a_response {
                return Err(end);
            }
            let mut trailers = http::HeaderMap::new();
            end.add_header(&mut trailers).map(|()| Frame::trailers(trailers))
        }))
    }
}
