//! What a listener knows about a client's connection.

use std::sync::Arc;

use crate::reservation::Usage;

/// What all calls of one connection share.
#[derive(Debug, Default)]
pub struct Connection {
    pub usage: Usage,
    pub local_client: Option<Arc<dyn LocalClient>>,
}

/// A client on this machine that has shown no certificate.
pub trait LocalClient: std::fmt::Debug + Send + Sync {
    /// Whether it is known to run as root, or as this member's user. It blocks.
    fn is_own_user(&self) -> bool;
}
