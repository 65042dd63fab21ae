//! The caller of a request, before and after it is identified.

use std::sync::Arc;

use quorate_rt::connection::Connection;
use quorate_rt::reservation::Usage;
use quorate_state::proto::store::Identity;

/// What came with a request: its metadata, and its connection.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// Whether the caller would rather fail at once than wait on a member that has no leader.
    pub needs_leader: bool,
    pub token: Option<Secret>,
    /// The common name of the client's certificate, if the listener has verified one.
    pub common_name: Option<Arc<str>>,
    pub connection: Option<Arc<Connection>>,
}

/// An auth token, which `Debug` does not print.
#[derive(Clone)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// A caller whose token or certificate has been checked. The store decides what it may do.
#[derive(Clone)]
pub struct Requester {
    pub identity: Identity,
    pub connection: Option<Arc<Connection>>,
}

impl Requester {
    /// The member itself as a requester, with every permission.
    pub fn member() -> Self {
        Self { identity: Identity::member(), connection: None }
    }

    /// The memory that the requester's connection has reserved.
    pub fn usage(&self) -> Option<&Usage> {
        self.connection.as_ref().map(|connection| &connection.usage)
    }
}
