//! Refuses a streamed request that would take too much memory once decoded.

use bytes::Buf;
use prost_reflect::MessageDescriptor;
use quorate_rt::reservation::UNCOUNTED_BYTES;
use tonic::Status;
use tonic::codec::{BufferSettings, DecodeBuf, Decoder};

use super::catalog::{self, METHODS};
use super::items;
use crate::grpc::{schema, status_of};

/// A codec wrapper that counts the items of a long request before the inner codec decodes it.
pub struct Checked<C> {
    inner: C,
    /// The method's index in `METHODS`.
    method: Option<usize>,
}

impl<C> Checked<C> {
    pub fn new(inner: C, path: &str) -> Self {
        Self { inner, method: catalog::position(path) }
    }

    fn kind(&self) -> Option<MessageDescriptor> {
        self.method.map(|position| schema::descriptor(&(METHODS[position].request)()))
    }
}

impl<C: tonic::codec::Codec> tonic::codec::Codec for Checked<C> {
    type Encode = C::Encode;
    type Decode = C::Decode;
    type Encoder = C::Encoder;
    type Decoder = Checked<C::Decoder>;

    fn encoder(&mut self) -> C::Encoder {
        self.inner.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        Checked { inner: self.inner.decoder(), method: self.method }
    }
}

impl<D: Decoder<Error = Status>> Decoder for Checked<D> {
    type Item = D::Item;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<D::Item>, Status> {
        if buffer.remaining() > UNCOUNTED_BYTES
            && let Some(kind) = self.kind()
        {
            items::check(&kind, buffer.chunk(), usize::MAX).map_err(status_of)?;
        }
        self.inner.decode(buffer)
    }

    fn buffer_settings(&self) -> BufferSettings {
        self.inner.buffer_settings()
    }
}
