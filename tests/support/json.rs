//! Converts messages to and from the JSON of the gateway.

use std::sync::LazyLock;

use prost::{Message, Name};
use prost_reflect::{DescriptorPool, DynamicMessage, MessageDescriptor, SerializeOptions};

fn descriptor<M: Name>() -> MessageDescriptor {
    static SCHEMA: LazyLock<DescriptorPool> =
        LazyLock::new(|| DescriptorPool::decode(quorate_state::proto::DESCRIPTORS).unwrap());
    SCHEMA.get_message_by_name(&M::full_name()).unwrap()
}

pub fn from_json<M: Name + Default>(json: &str) -> M {
    let message = DynamicMessage::deserialize(descriptor::<M>(), &mut serde_json::Deserializer::from_str(json));
    message.unwrap().transcode_to().unwrap()
}

pub fn to_json<M: Name + Message>(message: &M, options: &SerializeOptions) -> String {
    let message = DynamicMessage::decode(descriptor::<M>(), &message.encode_to_vec()[..]).unwrap();
    message.serialize_with_options(serde_json::value::Serializer, options).unwrap().to_string()
}
