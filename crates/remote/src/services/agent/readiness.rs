//! What a newly started process must do before it counts as healthy.

use std::net::SocketAddr;
use std::time::Duration;

use quorate_state::services::spec::{DEADLINE_MIN, Spec};

/// How much longer than its last, crashed run a process must stay healthy.
const CRASH_MARGIN: Duration = Duration::from_secs(1);

/// How long a newly started process must stay healthy, and whether it must listen on its port.
#[derive(Clone, Copy)]
pub(super) struct Readiness {
    pub min_healthy: Duration,
    pub has_to_listen: bool,
}

impl Readiness {
    /// After an early crash, raises `min_healthy` beyond `short_uptime`, since only getting further proves anything.
    pub fn new(spec: &Spec, short_uptime: Option<Duration>, has_to_listen: bool) -> Self {
        let further = short_uptime.map(|life| life + CRASH_MARGIN).unwrap_or_default();
        let min_healthy = further.min(spec.update.deadline.unwrap_or(DEADLINE_MIN) / 3).max(spec.update.min_healthy);
        Self { min_healthy, has_to_listen }
    }
}

pub(super) fn port_taken(address: SocketAddr) -> String {
    format!("another program listens on {address}")
}
