//! Who makes a call.

use std::sync::Arc;

use quorate_rt::connection::Connection;
use quorate_rt::reservation::Usage;
use quorate_state::proto::store::Identity;

/// What came with a request: its metadata, and its connection.
#[derive(Clone, Debug, Default)]
pub struct Caller {
    /// It would rather fail at once than wait on a member that has no leader.
    pub needs_leader: bool,
    pub token: Option<Secret>,
    /// From a client certificate that the listener has verified.
    pub common_name: Option<Arc<str>>,
    pub connection: Option<Arc<Connection>>,
}

/// A token. Its `Debug` does not show it.
#[derive(Clone)]
pub struct Secret(pub String);

impl std::fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("<secret>")
    }
}

/// A caller whose token or certificate has been checked. What it may do is for the store to say.
#[derive(Clone)]
pub struct Requester {
    pub identity: Identity,
    pub connection: Option<Arc<Connection>>,
}

impl Requester {
    /// The member itself, which has every right.
    pub fn member() -> Self {
        Self { identity: Identity::member(), connection: None }
    }

    /// What its connection holds of the memory budgets.
    pub fn usage(&self) -> Option<&Usage> {
        self.connection.as_ref().map(|connection| &connection.usage)
    }
}
