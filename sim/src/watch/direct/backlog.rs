//! One stream on a member, and the checks of how much may wait on it and how that is divided into responses.

use std::collections::BTreeSet;

use quorate_state::proto::etcd::WatchResponse;
use quorate_state::proto::mvcc::Event;
use quorate_state::watch::{Limits, StreamId, Watches};

use super::client::Client;
use super::history::{History, revision_of};
use super::requests::{is_in_range, size};
use crate::Revision;
use crate::check::expect::require;

/// What a reply counts against an outbox.
pub const REPLY_BYTES: usize = 128;
/// What an event counts while it is published, for a watch on its key that leaves it out.
const UNWANTED_BYTES: usize = 64;
const SHARE_BYTES_MIN: usize = 8 << 10;

#[derive(Default)]
pub struct Stream {
    pub id: StreamId,
    pub client: Client,
    /// Whether a watch has been behind since the stream was last idle. If not, the model knows all that waits on it.
    pub has_lagged: bool,
    /// Whether a snapshot has replaced the history since the stream was last idle.
    pub may_break: bool,
    /// Whether responses were waiting when the progress timer last fired.
    pub was_busy_at_timer: bool,
    /// The size of the events that have been published to the stream since it was last polled.
    pub unread_bytes: usize,
}

/// The documented capacity of each outbox.
pub fn share(limits: &Limits, streams: usize) -> usize {
    (limits.all_outboxes_bytes / streams).max(SHARE_BYTES_MIN).min(limits.outbox_bytes)
}

impl Stream {
    /// What the events count if all watches are live: those that are wanted, and those that are left out.
    fn bytes_for(&self, events: &[Event]) -> (usize, usize) {
        let (mut wanted, mut unwanted) = (0, 0);
        for (_, watch) in self.client.active() {
            for event in events.iter().filter(|event| is_in_range(&watch.request, event)) {
                if watch.wants(event) { wanted += size(&watch.request, event) } else { unwanted += UNWANTED_BYTES }
            }
        }
        (wanted, unwanted)
    }

    /// Checks that a response with events is no larger than it may be, and was not cut short. `published` has the
    /// revision at the end of each publish.
    pub fn check_size(
        &self,
        response: &WatchResponse,
        follows_fragment: bool,
        bytes_max: usize,
        published: &BTreeSet<Revision>,
        history: &History,
    ) -> Result<(), String> {
        let Some(last) = response.events.last().map(revision_of) else { return Ok(()) };
        let watch = &self.client.watches[self.client.open[&response.watch_id]];
        let size = |event| size(&watch.request, event);
        let bytes: usize = response.events.iter().map(size).sum();
        let is_one_revision = revision_of(&response.events[0]) == last;
        let is_indivisible = if watch.request.fragment { response.events.len() == 1 } else { is_one_revision };
        require!(bytes <= bytes_max || is_indivisible, "the response that ends in {last} has {bytes} bytes");
        require!(is_one_revision || !follows_fragment, "a last fragment goes on to revision {last}");

        let published_at = published.range(last..).next().copied();
        let next = watch.owed(history).next().map(revision_of).filter(|&next| Some(next) <= published_at);
        let next_revision = watch.owed(history).take_while(|event| Some(revision_of(event)) == next);
        let next_bytes: usize = match next {
            _ if response.fragment => next_revision.take(1).map(size).sum(),
            _ if self.has_lagged || follows_fragment => return Ok(()),
            Some(_) => next_revision.map(size).sum(),
            None => {
                let named = response.header.map(|header| header.revision);
                require!(named == published_at, "events that were published at {published_at:?} name {named:?}");
                return Ok(());
            }
        };
        require!(bytes + next_bytes > bytes_max, "the response that ends in {last} had room for more");
        Ok(())
    }
}

/// Publishes `events`. Checks that watches fall behind when the limits say so, and only then.
pub fn publish(
    watches: &mut Watches,
    streams: &mut [Stream],
    events: &[Event],
    limits: &Limits,
    history: &History,
) -> Result<(), String> {
    // The member lists its streams in this order.
    streams.sort_by_key(|stream| stream.id);
    let share = share(limits, streams.len());
    let before = Vec::from_iter(streams.iter().map(|each| (watches.outbox_bytes(each.id), each.bytes_for(events))));
    let read_ahead_max = streams.iter().filter(|stream| stream.has_lagged).count() * limits.response_bytes;
    let all_bytes_max = read_ahead_max + before.iter().map(|(own, (wanted, _))| own + wanted).sum::<usize>();
    let unread_bytes: usize = streams.iter().map(|stream| stream.unread_bytes).sum();
    let mut added_beyond_minimum = 0;

    let woken = watches.publish(history.store.view()).expect("nothing is damaged");
    for ((stream, (own, (wanted, unwanted))), (_, behind)) in streams.iter_mut().zip(before).zip(watches.stats()) {
        let (after, needed) = (watches.outbox_bytes(stream.id), own + wanted + unwanted);
        require!(after <= share.max(own), "a publish filled an outbox to {after} bytes of {share}");
        added_beyond_minimum += if after > SHARE_BYTES_MIN { after - own } else { 0 };
        stream.unread_bytes += after - own;
        stream.client.is_asleep &= !woken.contains(&stream.id);
        if stream.has_lagged {
            continue;
        }
        let fits_share = needed <= share || needed == own;
        let fits_all = needed <= SHARE_BYTES_MIN || all_bytes_max + unwanted <= limits.all_outboxes_bytes;
        if behind == 0 {
            require!(fits_share && after == own + wanted, "{own} + {wanted} + {unwanted} bytes left {after} waiting");
            require!(wanted > 0 || !woken.contains(&stream.id), "a stream was woken for nothing");
        } else {
            require!(needed > own && !(fits_share && fits_all), "a watch fell behind, though {needed} bytes fit");
        }
    }
    let all_bytes = unread_bytes + added_beyond_minimum;
    require!(added_beyond_minimum == 0 || all_bytes <= limits.all_outboxes_bytes, "outboxes hold {all_bytes} bytes");
    Ok(())
}
