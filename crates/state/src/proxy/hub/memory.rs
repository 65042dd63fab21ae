//! Keeps the events that the proxy holds within its memory budget.
//!
//! An outbox that is not full accepts a whole revision, whose events all the watches of a feed share. So events are
//! counted once, and when they exceed the budget, the streams that have gone unread longest are ended. Their clients
//! then resume.

use std::sync::{Arc, Weak};

use super::{FeedId, Hub};
use crate::error::ApiError;
use crate::watch::{EventBatch, EventBatches, Outbox};

const RECOUNT_LENGTH_MIN: usize = 1024;

/// Tracks the memory of events put into outboxes. The total may include events that were freed since the recount.
#[derive(Default)]
pub struct Delivered {
    all: Vec<(Weak<[Arc<EventBatch>]>, usize)>,
    bytes: usize,
    recount_at_length: usize,
}

impl Delivered {
    pub fn add(&mut self, batches: &EventBatches) {
        if self.all.len() >= self.recount_at_length {
            self.recount();
        }
        self.all.push((Arc::downgrade(&batches.all), batches.bytes));
        self.bytes += batches.bytes;
    }

    fn recount(&mut self) -> usize {
        self.all.retain(|(batches, _)| batches.strong_count() > 0);
        self.recount_at_length = (2 * self.all.len()).max(RECOUNT_LENGTH_MIN);
        self.bytes = self.all.iter().map(|(_, bytes)| bytes).sum();
        self.bytes
    }
}

impl Hub {
    /// Whether the feed may keep buffering fragments. Half of the budget is for revisions that are still arriving.
    pub(super) fn admit_fragments(&mut self, id: FeedId) -> bool {
        let (own, bytes_max) =
            (self.feeds.get(id).map_or(0, |feed| feed.fragments_bytes), self.limits.all_outboxes_bytes / 2);
        if own > bytes_max {
            self.handle_refusal(id, "quorate: a revision is too large for the proxy's memory; watch a member directly");
            return false;
        }
        let sizes = || self.feeds.iter().map(|feed| feed.fragments_bytes);
        // The feed that has buffered the most may continue, so that some revision always gets through.
        sizes().sum::<usize>() <= bytes_max / 2 || sizes().filter(|&bytes| bytes >= own).count() == 1
    }

    /// Ends unread streams until `bytes` more fit in the half of the budget that is for events in outboxes.
    pub(super) fn make_room_for(&mut self, bytes: usize) {
        let bytes_max = (self.limits.all_outboxes_bytes / 2).saturating_sub(bytes);
        if self.delivered.bytes <= bytes_max {
            return;
        }
        let holders = self.streams.iter().filter(|(_, stream)| stream.outbox.event_bytes() > 0);
        let mut holders: Vec<_> = holders.map(|(&id, stream)| (stream.read_at, id)).collect();
        holders.sort_unstable();
        let mut ended = 0;
        // Freeing well below the limit, and ending twice as many streams each round, keeps the recounts few.
        while self.delivered.recount() > bytes_max / 4 * 3 && ended < holders.len() {
            let more = &holders[ended..holders.len().min(2 * ended + 1)];
            for &(_, id) in more {
                self.change(id, |stream| stream.outbox = Outbox::default());
                self.end(id, ApiError::Unavailable("the proxy has no room for events that are not being read; resume"));
            }
            ended += more.len();
        }
    }
}
