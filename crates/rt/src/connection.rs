//! What a listener knows about a client's connection.

use std::sync::{Arc, OnceLock};

use tokio::sync::Semaphore;

use crate::reservation::Usage;

/// The state that all calls of one client connection share.
#[derive(Debug, Default)]
pub struct Connection {
    pub usage: Usage,
    /// The connection's share of the turns for large writes.
    pub upload_turns: OnceLock<Arc<Semaphore>>,
    pub local_client: Option<Arc<dyn LocalClient>>,
}

/// A client that connects from this machine and has presented no certificate.
pub trait LocalClient: std::fmt::Debug + Send + Sync {
    /// Whether the client is known to run as root, or as the same user as this member. This call blocks.
    fn is_own_user(&self) -> bool;
}
