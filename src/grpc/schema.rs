//! The protobuf schema, for reflection at run time.

use std::sync::LazyLock;

use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

static SCHEMA: LazyLock<DescriptorPool> = LazyLock::new(|| {
    DescriptorPool::decode(quorate_state::proto::DESCRIPTORS).expect("the build has checked the schema")
});

pub fn descriptor(full_name: &str) -> MessageDescriptor {
    SCHEMA.get_message_by_name(full_name).expect("every message type was generated from the schema")
}

/// Converts a message to JSON for scripts: every field is present, and 64-bit integers are numbers.
pub fn to_json<M: prost::Name>(message: &M) -> serde_json::Value {
    let dynamic = DynamicMessage::decode(descriptor(&M::full_name()), &message.encode_to_vec()[..]);
    let options =
        SerializeOptions::new().use_proto_field_name(true).skip_default_fields(false).stringify_64_bit_integers(false);
    let json =
        dynamic.ok().and_then(|dynamic| dynamic.serialize_with_options(serde_json::value::Serializer, &options).ok());
    json.unwrap_or_default()
}
