//! Pushes changes to the live watches. This runs between commands, so applying waits for it.
//!
//! Each match uses up some of its stream's capacity. A watch whose stream has none left falls behind and is not matched
//! again. So the work grows with the changes and with the watches, and never with their product.

use std::collections::BTreeSet;
use std::sync::Arc;

use quorate_log::storage::damage::Damage;

use super::interest::event;
use super::stream::Phase;
use super::{Delivery, EventBatch, EventBatches, StreamId, Watches, end_of};
use crate::keys::View;

/// The bytes that a match counts against its stream if the watch's filters or start revision leave the event out.
const UNWANTED_BYTES: usize = 64;

impl Watches {
    /// Pushes the changes made since the last call. Returns the streams that have something new.
    pub fn publish(&mut self, view: &View) -> Result<BTreeSet<StreamId>, Damage> {
        let ((first_change, _), (end, _)) = (self.unpublished, end_of(view));
        self.unpublished = end_of(view);
        let (mut matched, mut charged_streams, mut watches_with_events) = (Vec::new(), Vec::new(), Vec::new());
        let (mut woken, mut pending_bytes) = (BTreeSet::new(), 0);
        for number in first_change..end {
            if self.live.is_empty() {
                break;
            }
            let change = view.history().get(number)?;
            self.live.find(change.key, &mut matched);
            // The event without the previous value, and with it. Each is made once, for all the watches that want it.
            let mut encoded_events: [Option<Arc<EventBatch>>; 2] = [None, None];
            for (stream_id, id) in matched.drain(..) {
                let stream = self.streams.get_mut(&stream_id).expect("a live watch has a stream");
                let watch = stream.watches.get_mut(&id).expect("a live watch exists");
                let with_previous = watch.interest.with_previous;
                let slot = &mut encoded_events[usize::from(with_previous)];
                if slot.is_none() && watch.wants(&change) {
                    *slot = Some(Arc::new(EventBatch::new(&event(view, change, with_previous)?)));
                }
                let batch = slot.as_ref().filter(|_| watch.wants(&change));
                let bytes = batch.map_or(UNWANTED_BYTES, |batch| batch.bytes);
                let own_bytes = stream.outbox.bytes() + stream.pending_bytes;
                if bytes > self.limits.capacity(own_bytes, self.event_bytes + pending_bytes) {
                    let first =
                        std::mem::take(&mut watch.pending).first().map_or(change.mod_revision, |first| first.revision);
                    (watch.phase, watch.next) = (Phase::Behind, watch.next.max(first));
                    stream.behind.push_back(id);
                    self.live.remove(&watch.interest.range, (stream_id, id));
                    woken.insert(stream_id);
                    continue;
                }
                charged_streams.extend((stream.pending_bytes == 0).then_some(stream_id));
                stream.pending_bytes += bytes;
                if let Some(batch) = batch {
                    watches_with_events.extend(watch.pending.is_empty().then_some((stream_id, id)));
                    watch.pending.push(batch.clone());
                    pending_bytes += bytes;
                }
            }
        }
        for stream_id in charged_streams {
            self.streams.get_mut(&stream_id).expect("a live watch has a stream").pending_bytes = 0;
        }
        watches_with_events.sort_unstable();
        for (stream_id, id) in watches_with_events {
            let stream = self.streams.get_mut(&stream_id).expect("a live watch has a stream");
            let watch = stream.watches.get_mut(&id).expect("a live watch exists");
            let batches = EventBatches::from(std::mem::take(&mut watch.pending));
            self.event_bytes += batches.bytes;
            stream.outbox.deliver(Delivery::new(id, watch.interest.fragment, batches, view.revision()));
            watch.quiet = false;
            woken.insert(stream_id);
        }
        Ok(woken)
    }
}
