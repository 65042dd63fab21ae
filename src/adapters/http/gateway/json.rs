//! Turns JSON into gRPC messages and back, guided by the schema at run time.

use std::sync::LazyLock;

use bytes::{Buf, BufMut, Bytes};
use prost::Message;
use prost_reflect::{DescriptorPool, DeserializeOptions, DynamicMessage, MessageDescriptor, SerializeOptions};
use tonic::Status;
use tonic::codec::{DecodeBuf, Decoder};

use crate::adapters::runtime::Tokio;
use crate::engine::env::Runtime;

/// A larger message is converted away from the tasks that keep the cluster going.
const INLINE_BYTES_MAX: usize = 64 << 10;

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    let encoded = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));
    DescriptorPool::decode(encoded.as_slice()).expect("the build has checked the schema")
});

pub fn descriptor(full_name: &str) -> MessageDescriptor {
    SCHEMA.get_message_by_name(full_name).expect("every message type was generated from the schema")
}

/// For scripts: with every field, and with numbers as numbers.
pub fn to_json<M: prost::Name>(message: &M) -> serde_json::Value {
    let dynamic = DynamicMessage::decode(descriptor(&M::full_name()), &message.encode_to_vec()[..]);
    let options =
        SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false).stringify_64_bit_integers(false);
    let json =
        dynamic.ok().and_then(|dynamic| dynamic.serialize_with_options(serde_json::value::Serializer, &options).ok());
    json.unwrap_or_default()
}

/// Returns the message with gRPC's framing.
pub async fn parse(kind: MessageDescriptor, json: Bytes) -> Result<Bytes, Status> {
    convert(json, move |json| {
        let options = DeserializeOptions::new().deny_unknown_fields(false);
        let mut reader = serde_json::Deserializer::from_slice(&json);
        let message = DynamicMessage::deserialize_with_options(kind.clone(), &mut reader, &options)
            .map_err(|error| Status::invalid_argument(format!("quorate: not a valid {}: {error}", kind.name())))?;
        let length = message.encoded_len();
        let mut framed = Vec::with_capacity(5 + length);
        framed.put_u8(0);
        framed.put_u32(u32::try_from(length).unwrap_or(u32::MAX));
        message.encode_raw(&mut framed);
        Ok(framed.into())
    })
    .await
}

/// Returns the JSON, with the two halves of `envelope` around it.
pub async fn render(kind: MessageDescriptor, encoded: Bytes, envelope: [&'static str; 2]) -> Result<Bytes, Status> {
    convert(encoded, move |encoded| {
        let failed = |error: &dyn std::error::Error| Status::internal(format!("quorate: cannot write JSON: {error}"));
        let message = DynamicMessage::decode(kind, encoded).map_err(|error| failed(&error))?;
        let mut json = Vec::from(envelope[0]);
        let options = SerializeOptions::new().use_proto_field_name(true);
        let written = message.serialize_with_options(&mut serde_json::Serializer::new(&mut json), &options);
        written.map_err(|error| failed(&error))?;
        json.extend(envelope[1].as_bytes());
        Ok(json.into())
    })
    .await
}

async fn convert(
    input: Bytes,
    work: impl FnOnce(Bytes) -> Result<Bytes, Status> + Send + 'static,
) -> Result<Bytes, Status> {
    if input.len() <= INLINE_BYTES_MAX { work(input) } else { Tokio::blocking(move || work(input)).await }
}

/// Takes gRPC's framing off, and leaves each message encoded.
pub struct Unframe;

impl Decoder for Unframe {
    type Item = Bytes;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<Bytes>, Status> {
        Ok(Some(buffer.copy_to_bytes(buffer.remaining())))
    }
}
