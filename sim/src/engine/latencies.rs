//! The speed of the network and the disks in the scenario that counts messages.

use std::time::Duration;

use super::control::ms;

pub const LATENCY: Duration = ms(2);
/// The simulated network takes up to half as long again as its latency.
pub const ROUND_TRIP_MAX: Duration = ms(6).saturating_add(Duration::from_micros(200));
pub const SYNC_TIME: Duration = Duration::from_micros(400);
