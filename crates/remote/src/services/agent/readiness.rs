//! What a process that has just been started has to show before it counts as healthy.

use std::net::SocketAddr;
use std::time::Duration;

use quorate_state::services::spec::{DEADLINE_MIN, Spec};

/// By how much it has to outlive its last crash.
const CRASH_MARGIN: Duration = Duration::from_secs(1);

/// What a process that has just been started has to show.
#[derive(Clone, Copy)]
pub(super) struct Readiness {
    pub min_healthy: Duration,
    pub has_to_listen: bool,
}

impl Readiness {
    /// One that has crashed soon after its start proves nothing until it has got further than that.
    pub fn new(spec: &Spec, last_life: Option<Duration>, has_to_listen: bool) -> Self {
        let further = last_life.map(|life| life + CRASH_MARGIN).unwrap_or_default();
        let min_healthy = further.min(spec.update.deadline.unwrap_or(DEADLINE_MIN) / 3).max(spec.update.min_healthy);
        Self { min_healthy, has_to_listen }
    }
}

pub(super) fn port_taken(address: SocketAddr) -> String {
    format!("another program listens on {address}")
}
