//! How long an agent waits before it restarts an instance that has exited.

use std::time::Duration;

use crate::random::RandomSource;

const FIRST_DELAY: Duration = Duration::from_millis(500);
/// The delay stops doubling here. Jitter of up to half the delay comes on top.
const DOUBLED_DELAY_MAX: Duration = Duration::from_secs(40);
/// After an instance has run for this long, its next exit counts as a first crash.
const STEADY_TIME: Duration = Duration::from_secs(30);

/// The recent crashes of one instance.
#[derive(Default)]
pub struct RestartBackoff {
    crashes_in_a_row: u32,
    short_uptime: Option<Duration>,
}

impl RestartBackoff {
    /// Notes that the instance has exited after `uptime`, and returns the delay before its next start.
    pub fn handle_exit(&mut self, uptime: Duration, random: &mut impl RandomSource) -> Duration {
        self.short_uptime = (uptime < STEADY_TIME).then_some(uptime);
        self.crashes_in_a_row = if uptime < STEADY_TIME { self.crashes_in_a_row.saturating_add(1) } else { 1 };
        let delay = FIRST_DELAY.saturating_mul(2_u32.saturating_pow(self.crashes_in_a_row - 1)).min(DOUBLED_DELAY_MAX);
        delay + random.up_to(delay / 2)
    }

    /// How long the instance ran before its last exit, if that was too short to count as steady.
    pub fn short_uptime(&self) -> Option<Duration> {
        self.short_uptime
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_bound_until_the_instance_runs_steadily() {
        let mut backoff = RestartBackoff::default();
        let mut delay_ms = |uptime| backoff.handle_exit(uptime, &mut || 0).as_millis();
        let delays = [Duration::ZERO; 100].map(&mut delay_ms);
        assert_eq!([0, 1, 2, 7, 99].map(|crash| delays[crash]), [500, 1000, 2000, 40_000, 40_000]);
        assert_eq!([STEADY_TIME, Duration::ZERO].map(delay_ms), [500, 1000]);
    }
}
