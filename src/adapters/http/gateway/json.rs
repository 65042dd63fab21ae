//! Turns JSON into gRPC messages and back, guided by the schema at run time.

use bytes::Bytes;
use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor, SerializeOptions};
use tokio::sync::Semaphore;
use tonic::Status;

use crate::adapters::grpc::framing::framed;
use crate::adapters::runtime::Tokio;
use crate::engine::env::Runtime;

/// A larger message is converted away from the tasks that keep the cluster going.
const INLINE_BYTES_MAX: usize = 64 << 10;
/// Converting takes many times a message's size, so only a few large ones have their turn at once.
static TURNS: Semaphore = Semaphore::const_new(4);

/// Returns the message with gRPC's framing.
pub async fn parse(kind: MessageDescriptor, json: Bytes) -> Result<Bytes, Status> {
    convert(json, move |json| {
        let options = DeserializeOptions::new().deny_unknown_fields(false);
        let mut reader = serde_json::Deserializer::from_slice(&json);
        let message = DynamicMessage::deserialize_with_options(kind.clone(), &mut reader, &options)
            .map_err(|error| Status::invalid_argument(format!("quorate: not a valid {}: {error}", kind.name())))?;
        Ok(framed(&message))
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
    if input.len() <= INLINE_BYTES_MAX {
        return work(input);
    }
    // The turn goes with the work, which a client that leaves does not stop.
    let turn = TURNS.acquire().await;
    Tokio::blocking(move || (work(input), drop(turn)).0).await
}
