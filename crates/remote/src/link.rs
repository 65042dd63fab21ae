//! The transport to servers of the etcd API. `GrpcLink` implements it in production, and the simulator in tests.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use quorate_log::url::Url;

/// The encoded response messages of one call.
pub type Responses = BoxStream<'static, Result<Bytes, Failure>>;

/// A call's method path and metadata.
#[derive(Clone)]
pub struct CallMetadata {
    pub path: &'static str,
    pub token: Option<Arc<str>>,
    /// Whether the call should fail at once on a member that has no leader.
    pub needs_leader: bool,
}

/// Why one attempt at a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The server cannot have seen the call.
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    Broken(String),
    /// The server answered with this gRPC error.
    #[error("{}", printable(.message))]
    Status { code: i32, message: String },
}

/// A server's message, with all escaped that could act on a terminal or a log.
pub(crate) fn printable(message: &str) -> String {
    let shown = |character: char| match character {
        '"' | '\'' => character.to_string(),
        _ => character.escape_debug().to_string(),
    };
    message.chars().map(shown).collect()
}

/// A transport that carries gRPC calls to servers.
pub trait Link: Send + Sync {
    /// Makes a streaming call, which begins when first polled and is cancelled when dropped. It is never retried. If
    /// the server dies, freezes or is partitioned, the call fails with `Broken` in a bounded time.
    fn call(&self, server: &Url, head: CallMetadata, requests: BoxStream<'static, Bytes>) -> Responses;
}
