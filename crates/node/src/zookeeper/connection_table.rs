//! The ZooKeeper connections of one member.

use std::collections::BTreeMap;
use std::sync::Arc;

use quorate_state::zookeeper::clients::{Clients, ConnectionId, Limits};
use tokio::sync::Notify;

/// A member's ZooKeeper connections, each with the notifier that wakes its task.
pub struct ConnectionTable {
    pub clients: Clients,
    pub notifiers: BTreeMap<ConnectionId, Arc<Notify>>,
}

impl ConnectionTable {
    pub fn new(limits: Limits) -> Self {
        Self { clients: Clients::new(limits), notifiers: BTreeMap::new() }
    }

    pub fn wake_due(&mut self) {
        self.clients.take_due().iter().filter_map(|id| self.notifiers.get(id)).for_each(|notify| notify.notify_one());
    }
}
