//! Turns JSON into gRPC messages and back, guided by the schema at run time.

use bytes::Bytes;
use prost_reflect::{DeserializeOptions, DynamicMessage, MessageDescriptor, SerializeOptions};
use quorate_host::grpc::framing::framed;
use quorate_host::runtime::Tokio;
use quorate_node::Node;
use quorate_rt::Runtime;
use quorate_rt::reservation::{Direction, UNCOUNTED_BYTES};
use tokio::sync::Semaphore;
use tonic::Status;

use super::objects::count_values;
use crate::grpc::server::items;
use crate::grpc::status_of;

/// Larger messages are converted on a blocking thread, away from the tasks that keep the cluster going.
const INLINE_BYTES_MAX: usize = 64 << 10;
/// Shares of the memory for conversions, which take many times a message's size. Each large conversion holds permits in
/// proportion to its need, and at least a quarter of them.
static PERMITS: Semaphore = Semaphore::const_new(PERMIT_COUNT);
const PERMIT_COUNT: usize = 64;
/// Roughly the memory that converting one JSON value of a request takes. `ITEM_BYTES` is that for one list item of a
/// response.
const VALUE_BYTES: usize = 256;
const ITEM_BYTES: usize = 1024;
/// The memory that rendering takes for each byte of a response: base64, in a buffer that grows by doubling.
const RENDERED_BYTES_PER_BYTE: usize = 4;
/// The least average size of a JSON value in a meaningful request.
const JSON_VALUE_BYTES_MIN: usize = 6;

/// Converts a JSON request to a protobuf message with gRPC's framing.
pub async fn parse(node: &Node<Tokio>, kind: MessageDescriptor, json: Bytes) -> Result<Bytes, Status> {
    let mut reservation = node.reservation(Direction::Arriving);
    if json.len() > UNCOUNTED_BYTES {
        let values_max = json.len() / JSON_VALUE_BYTES_MIN + UNCOUNTED_BYTES;
        let list_max = if items::is_txn(&kind) { node.config().txn_operations_max } else { usize::MAX };
        let values =
            count_values(&json, values_max, list_max).ok_or_else(|| items::too_many(&kind)).map_err(status_of)?;
        reservation.grow_to(values * VALUE_BYTES).map_err(status_of)?;
    }
    convert(json, 0, move |json| {
        let _reservation = reservation;
        refuse_signed_count(&kind, &json)?;
        let options = DeserializeOptions::new().deny_unknown_fields(false);
        let mut reader = serde_json::Deserializer::from_slice(&json);
        let message = DynamicMessage::deserialize_with_options(kind.clone(), &mut reader, &options)
            .map_err(|error| Status::invalid_argument(format!("quorate: not a valid {}: {error}", kind.name())))?;
        Ok(framed(&message))
    })
    .await
}

/// Refuses a count of instances with a plus sign. A number may come as a string, and `"+1"` would be read as 1.
fn refuse_signed_count(kind: &MessageDescriptor, json: &[u8]) -> Result<(), Status> {
    let request = (kind.name() == "ControlRequest").then(|| serde_json::from_slice::<serde_json::Value>(json).ok());
    match request.flatten().as_ref().and_then(|request| request["instances"].as_str()) {
        Some(count) if count.starts_with('+') => {
            Err(Status::invalid_argument("quorate: give the number of instances that there are to be, with no sign"))
        }
        _ => Ok(()),
    }
}

/// Converts an encoded response to JSON, with the two halves of `envelope` around it.
pub async fn render(
    node: &Node<Tokio>,
    kind: MessageDescriptor,
    encoded: Bytes,
    envelope: [&'static str; 2],
) -> Result<Bytes, Status> {
    let mut parts = 0;
    if encoded.len() > INLINE_BYTES_MAX {
        let (kind, counted, _turn) =
            (kind.clone(), encoded.clone(), PERMITS.acquire_many(PERMIT_COUNT as u32 / 4).await);
        let items = Tokio::blocking(move || items::count(&kind, &counted)).await;
        let bytes = encoded.len() * RENDERED_BYTES_PER_BYTE + items * ITEM_BYTES;
        parts = bytes.div_ceil(node.config().conversion_bytes_max / PERMIT_COUNT);
    }
    if parts > PERMIT_COUNT {
        return Err(too_large_to_render());
    }
    convert(encoded, parts, move |encoded| {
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

pub fn too_large_to_render() -> Status {
    Status::unknown(
        "quorate: the request was carried out, but its response is too large for JSON; use a limit, or gRPC",
    )
}

async fn convert(
    input: Bytes,
    parts: usize,
    work: impl FnOnce(Bytes) -> Result<Bytes, Status> + Send + 'static,
) -> Result<Bytes, Status> {
    if input.len() <= INLINE_BYTES_MAX {
        return work(input);
    }
    // The closure holds the permits, because it keeps running even if the client leaves.
    let turn = PERMITS.acquire_many(parts.max(PERMIT_COUNT / 4) as u32).await;
    Tokio::blocking(move || (work(input), drop(turn)).0).await
}
