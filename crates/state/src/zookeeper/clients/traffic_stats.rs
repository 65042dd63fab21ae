//! The frames that a member has received and sent, and how long its replies took.

use std::time::Duration;

/// Counts the frames in a connection's output. Replies are built without a clock, so they are timed when taken.
#[derive(Default)]
pub struct Unsent {
    frames: u64,
    replies: u32,
    received_at_sum: Duration,
    /// When the first and the last of the answered requests arrived.
    received: Option<(Duration, Duration)>,
}

impl Unsent {
    /// Counts one frame. `asked_at` is when its request arrived, or `None` for a watch event.
    pub fn add(&mut self, asked_at: Option<Duration>) {
        self.frames += 1;
        if let Some(at) = asked_at {
            (self.replies, self.received_at_sum) = (self.replies + 1, self.received_at_sum + at);
            self.received.get_or_insert((at, at)).1 = at;
        }
    }
}

#[derive(Clone, Copy, Default)]
pub struct TrafficStats {
    pub received: u64,
    pub sent: u64,
    pub replies: u64,
    pub latency_min: Option<Duration>,
    pub latency_max: Duration,
    pub latency_sum: Duration,
}

impl TrafficStats {
    pub fn add(&mut self, unsent: Unsent, now: Duration) {
        self.sent += unsent.frames;
        let Some((first, last)) = unsent.received else { return };
        self.replies += u64::from(unsent.replies);
        self.latency_sum += (now * unsent.replies).saturating_sub(unsent.received_at_sum);
        self.latency_max = self.latency_max.max(now.saturating_sub(first));
        self.latency_min = Some(self.latency_min.unwrap_or(Duration::MAX).min(now.saturating_sub(last)));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replies_are_timed_from_their_requests_and_events_are_only_counted() {
        let (mut stats, ms) = (TrafficStats::default(), Duration::from_millis);
        for (asked_at, now) in [(&[Some(10), None, Some(17)][..], 20), (&[Some(25)], 30), (&[None], 90)] {
            let mut unsent = Unsent::default();
            asked_at.iter().for_each(|at| unsent.add(at.map(ms)));
            stats.add(unsent, ms(now));
        }
        assert_eq!((stats.sent, stats.replies), (5, 3));
        assert_eq!((stats.latency_min, stats.latency_max, stats.latency_sum), (Some(ms(3)), ms(10), ms(18)));
    }
}
