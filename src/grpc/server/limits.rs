//! The limits on a call's messages, and the errors for exceeding them.

use quorate_host::runtime::Tokio;
use quorate_node::Node;
use tonic::Status;

/// As in etcd, a message may exceed the request limit by this much before gRPC itself refuses it.
const FRAMING_ALLOWANCE_BYTES: usize = 512 << 10;

pub(crate) fn message_bytes_max(node: &Node<Tokio>) -> usize {
    node.config().request_bytes_max + FRAMING_ALLOWANCE_BYTES
}

pub(crate) fn not_one_request() -> Status {
    Status::internal("grpc: a unary call takes exactly one request")
}

/// The error for an oversized message. Clients match its text.
pub(crate) fn too_large(size: impl std::fmt::Display, limit: impl std::fmt::Display) -> Status {
    Status::resource_exhausted(format!("grpc: received message larger than max ({size} vs. {limit})"))
}
