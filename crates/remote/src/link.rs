//! The way to servers of the etcd API. `adapters` provides it in production, and the simulator in tests.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::stream::BoxStream;
use quorate_log::url::Url;

pub type Responses = BoxStream<'static, Result<Bytes, Failure>>;

/// What goes with a call beside its messages.
#[derive(Clone)]
pub struct Head {
    pub path: &'static str,
    pub token: Option<Arc<str>>,
    /// The call ends at once on a member that has no leader.
    pub needs_leader: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// The server cannot have seen the call.
    #[error("{0}")]
    NotSent(String),
    #[error("{0}")]
    Broken(String),
    /// The server's own answer.
    #[error("{}", .message.escape_debug())]
    Status { code: i32, message: String },
}

pub trait Link: Send + Sync {
    /// Begins when it is first polled, and is cancelled when dropped. It never repeats a call.
    /// If the server dies, freezes or is cut off, the call ends as broken in a bounded time.
    fn call(&self, server: &Url, head: Head, requests: BoxStream<'static, Bytes>) -> Responses;
}
