//! The drawn steps on a member's watches: requests, reads, timers, writes and snapshots.

use std::collections::BTreeSet;

use quorate_state::error::ApiError;
use quorate_state::keys::key_range::KeyRange;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{WatchCancelRequest, WatchCreateRequest, WatchProgressRequest, WatchRequest};
use quorate_state::watch::{Limits, Polled, WatchId, Watches};

use super::backlog::{self, REPLY_BYTES, Stream};
use super::history::{History, KEYS, key};
use super::requests;
use crate::Revision;
use crate::check::applied_changes::covers;
use crate::check::expect::require;
use crate::dice::Dice;

const STREAMS_MAX: usize = 4;
const POLLS_MAX: usize = 100_000;
const DENIED: &str = "rpc error: code = PermissionDenied desc = etcdserver: permission denied";

pub struct Member {
    pub history: History,
    dice: Dice,
    limits: Limits,
    watches: Watches,
    streams: Vec<Stream>,
    /// The revision at the end of each publish.
    published: BTreeSet<Revision>,
}

impl Member {
    pub fn new(dice: Dice, limits: Limits, history: History) -> Self {
        let watches = Watches::new(limits, history.store.view());
        Self { history, dice, limits, watches, streams: Vec::new(), published: BTreeSet::new() }
    }

    pub fn run(&mut self, steps: usize) -> Result<(), String> {
        for _ in 0..steps {
            while self.streams.len() < 2 {
                self.open();
            }
            let at = self.dice.below(self.streams.len());
            match self.dice.below(100) {
                0..27 => self.write(at)?,
                27..55 => self.request(at, None)?,
                55..73 => (0..self.dice.pick(&[1, 1, 2, 5, 12])).try_for_each(|_| self.poll(at).map(drop))?,
                73..85 => self.drain(at)?,
                85..93 => self.fire_timer(at)?,
                93 => self.replace_history(),
                94 => {
                    self.history.compact(self.history.revision);
                    self.replace_history();
                }
                95 => self.watches.close(self.streams.remove(at).id),
                _ if self.streams.len() < STREAMS_MAX => self.open(),
                _ => {}
            }
            self.check_figures()?;
        }
        (0..self.streams.len()).try_for_each(|at| self.drain(at))
    }

    /// Opens streams one after another, and reads none. The first fill shares that shrink as the others open.
    pub fn stall(&mut self) -> Result<(), String> {
        self.streams.drain(..).for_each(|stream| self.watches.close(stream.id));
        for at in 0..3 {
            self.open();
            let create = WatchCreateRequest { range_end: vec![0].into(), ..WatchCreateRequest::default() };
            self.streams[at].client.create(&create, None, &self.history);
            let request = WatchRequest { request_union: Some(RequestUnion::CreateRequest(create)) };
            self.watches.handle_request(self.streams[at].id, request, self.history.store.view());
            for _ in 0..20 {
                let first = self.history.events.len();
                self.history.put(1984);
                let events = &self.history.events[first..];
                backlog::publish(&mut self.watches, &mut self.streams, events, &self.limits, &self.history)?;
                self.check_figures()?;
            }
        }
        Ok(())
    }

    fn open(&mut self) {
        self.streams.push(Stream { id: self.watches.open(), ..Stream::default() });
    }

    fn share(&self) -> usize {
        backlog::share(&self.limits, self.streams.len())
    }

    fn waiting_bytes(&self, at: usize) -> usize {
        self.watches.outbox_bytes(self.streams[at].id)
    }

    fn replace_history(&mut self) {
        self.history.snapshot(false);
        self.streams.iter_mut().for_each(|stream| stream.may_break = true);
    }

    /// Applies a few commands, or installs a snapshot in their place. They may take rights from the stream's owner.
    fn write(&mut self, at: usize) -> Result<(), String> {
        let revokes = self.dice.percent(10);
        // A watch that a compaction has ended is not cancelled again, so the model has to know which those are.
        if revokes && self.streams[at].client.active().any(|(_, watch)| watch.start < self.history.whole_since()) {
            self.drain(at)?;
        }
        let (first, revision) = (self.history.events.len(), self.history.revision);
        (0..self.dice.pick(&[1, 1, 1, 2, 4])).for_each(|_| self.history.change(&mut self.dice));
        self.published.insert(self.history.revision);
        if revokes {
            self.revoke(at, revision)?;
        }
        if self.dice.percent(96) {
            let events = &self.history.events[first..];
            return backlog::publish(&mut self.watches, &mut self.streams, events, &self.limits, &self.history);
        }
        self.history.snapshot(true);
        self.watches.handle_restore(self.history.store.view());
        self.streams.iter_mut().for_each(|stream| (stream.may_break, stream.client.is_asleep) = (true, false));
        Ok(())
    }

    fn revoke(&mut self, at: usize, published: Revision) -> Result<(), String> {
        let (secret, Stream { id, client, .. }) = (key(self.dice.below(KEYS)), &mut self.streams[at]);
        let denied = client.active().filter(|(_, watch)| covers(&watch.request.key, &watch.request.range_end, &secret));
        let denied = Vec::from_iter(denied.map(|(id, _)| id));
        denied.iter().for_each(|&id| _ = client.cancel(id, DENIED, published));
        let check = |keys: KeyRange| if keys.contains(&secret) { Err(ApiError::PermissionDenied) } else { Ok(()) };
        let has_cancelled = self.watches.cancel_unauthorized(*id, self.history.store.view(), check);
        require!(has_cancelled != denied.is_empty(), "watches {denied:?} lost their right, against what was returned");
        client.is_asleep &= !has_cancelled;
        Ok(())
    }

    /// Sends a drawn request, or with `reused_id` one for a watch with that id.
    fn request(&mut self, at: usize, reused_id: Option<WatchId>) -> Result<(), String> {
        while !self.watches.has_room(self.streams[at].id) {
            require!(self.poll(at)?, "a stream with no room for requests has nothing to send");
        }
        let (before, revision) = (self.waiting_bytes(at), self.history.revision);
        self.streams[at].client.is_asleep = false;
        let mut cancelled = None;
        let (request, is_answered) = match reused_id.map_or(self.dice.below(20), |_| 0) {
            0..8 => (RequestUnion::CreateRequest(self.create(at, reused_id)), true),
            8..15 => {
                let client = &mut self.streams[at].client;
                let watch_id = self.dice.pick(&Vec::from_iter(client.held.keys().copied().chain([2])));
                cancelled = Some(watch_id);
                (RequestUnion::CancelRequest(WatchCancelRequest { watch_id }), client.cancel(watch_id, "", revision))
            }
            15..19 => {
                let is_answered = self.streams[at].client.ask_progress(&self.history);
                (RequestUnion::ProgressRequest(WatchProgressRequest {}), is_answered)
            }
            _ => {
                self.streams[at].client.refuse(DENIED, Some(revision));
                self.watches.refuse(self.streams[at].id, &ApiError::PermissionDenied, self.history.store.view());
                return Ok(());
            }
        };
        let request = WatchRequest { request_union: Some(request) };
        self.watches.handle_request(self.streams[at].id, request, self.history.store.view());
        let added = self.waiting_bytes(at) - before;
        let is_right = added == usize::from(is_answered) * REPLY_BYTES;
        require!(is_right || self.streams[at].has_lagged, "a request queued {added} bytes of replies");
        // Nothing that was prepared for a cancelled watch may go to the next one with its id.
        if cancelled.is_some() && self.dice.percent(60) { self.request(at, cancelled) } else { Ok(()) }
    }

    fn create(&mut self, at: usize, id: Option<WatchId>) -> WatchCreateRequest {
        let mut request = requests::create(requests::topic(&mut self.dice), &self.history, &mut self.dice);
        request.watch_id = id.unwrap_or(request.watch_id);
        let cost = |request: &WatchCreateRequest| requests::key_bytes(request) + 256;
        let used = |Stream { client, .. }: &Stream| -> usize {
            client.held.values().map(|&watch| cost(&client.watches[watch].request)).sum()
        };
        let all_used: usize = self.streams.iter().map(|stream| used(stream) + (8 << 10)).sum();
        let Limits { all_watches_bytes, watches_per_stream, .. } = self.limits;
        let room = (all_watches_bytes / 4 - used(&self.streams[at])).min(all_watches_bytes.saturating_sub(all_used));
        if (cost(&request)..1 << 16).contains(&room) && self.dice.percent(12) {
            let padding = room - cost(&request) + self.dice.pick(&[0, 1, 1, 200]);
            requests::pad(&mut request, padding);
        }
        let client = &mut self.streams[at].client;
        let too_many = (client.held.len() >= watches_per_stream).then_some("too many watches");
        client.create(&request, too_many.or((cost(&request) > room).then_some("too much of")), &self.history);
        request
    }

    /// Fires the progress timer. If the stream is idle now and was the last time, the model knows who is due.
    fn fire_timer(&mut self, at: usize) -> Result<(), String> {
        let is_idle = self.dice.percent(65);
        if is_idle {
            self.drain(at)?;
        }
        let (before, share, stream) = (self.waiting_bytes(at), self.share(), &mut self.streams[at]);
        let is_known = !std::mem::replace(&mut stream.was_busy_at_timer, !is_idle) && is_idle;
        let begun = stream.client.active().filter(|(_, watch)| watch.start <= self.history.revision + 1);
        let due = begun.filter(|(_, watch)| watch.request.progress_notify && !watch.had_events);
        let due = Vec::from_iter(due.map(|(id, _)| id).take(share.div_ceil(REPLY_BYTES)));
        stream.client.watches.iter_mut().for_each(|watch| (watch.had_events, watch.had_progress) = (false, false));
        stream.client.is_asleep = false;
        self.watches.handle_progress_timer(stream.id, self.history.store.view());
        require!(self.waiting_bytes(at) <= before.max(share + REPLY_BYTES - 1), "progress went into a full outbox");
        if is_known {
            self.drain(at)?;
            let told = self.streams[at].client.active().filter(|(_, watch)| watch.had_progress);
            let told = Vec::from_iter(told.map(|(id, _)| id));
            require!(told == due, "the timer gave progress to the watches {told:?}, and not to {due:?}");
        }
        Ok(())
    }

    fn drain(&mut self, at: usize) -> Result<(), String> {
        for _ in 0..POLLS_MAX {
            if !self.poll(at)? {
                return Ok(());
            }
        }
        Err("a stream never catches up".to_owned())
    }

    /// Polls a stream once, and returns whether it may have more to send.
    fn poll(&mut self, at: usize) -> Result<bool, String> {
        let (before, response_bytes) = (self.waiting_bytes(at), self.limits.response_bytes);
        // An outbox with any room takes one more run of history or a cancellation. Even a full one takes due progress.
        let bytes_max = before.max(2 * self.share().min(response_bytes)) + REPLY_BYTES;
        let stream = &mut self.streams[at];
        let polled = self.watches.poll_to_send(stream.id, self.history.store.view()).expect("nothing is damaged");
        let (after, follows_fragment) = (self.watches.outbox_bytes(stream.id), stream.client.fragmented.is_some());
        require!(after <= bytes_max, "catching up filled an outbox to {after} bytes");
        stream.unread_bytes = 0;
        match polled {
            Polled::Response(piece) => {
                if let Some(response) = stream.client.receive(piece, &self.history)? {
                    stream.check_size(&response, follows_fragment, response_bytes, &self.published, &self.history)?;
                }
            }
            Polled::Busy => require!(stream.has_lagged && !stream.client.is_asleep, "a stream is busy for no reason"),
            Polled::Idle => {
                require!(after == 0, "an idle stream holds {after} bytes");
                stream.client.check_complete(&self.history)?;
                (stream.has_lagged, stream.may_break, stream.client.is_asleep) = (false, false, true);
                return Ok(false);
            }
            Polled::Broken => {
                let is_in_revision = follows_fragment || stream.client.bytes_to_come > 0;
                require!(stream.may_break && is_in_revision, "a stream broke for no reason");
                self.watches.close(stream.id);
                *stream = Stream { id: self.watches.open(), ..Stream::default() };
            }
        }
        Ok(true)
    }

    /// Compares the member's figures with the model, and notes which streams have a watch that is behind.
    fn check_figures(&mut self) -> Result<(), String> {
        self.streams.sort_by_key(|stream| stream.id);
        let stats = Vec::from_iter(self.watches.stats());
        let counts = Vec::from_iter(self.streams.iter().map(|stream| stream.client.held.len()));
        require!(stats.iter().map(|stats| &stats.0).eq(&counts), "the streams have {counts:?} watches, not {stats:?}");
        self.streams.iter_mut().zip(stats).for_each(|(stream, (_, behind))| stream.has_lagged |= behind > 0);
        let waiting = Vec::from_iter((0..self.streams.len()).map(|at| self.waiting_bytes(at)));
        for (stream, &bytes) in self.streams.iter().zip(&waiting) {
            require!(self.watches.has_room(stream.id) == (bytes < self.share()), "room is misjudged at {bytes} bytes");
        }
        require!(Some(&self.watches.largest_outbox_bytes()) == waiting.iter().max(), "the largest outbox is wrong");
        let active = |stream: &Stream| stream.client.active().count();
        let live_min = self.streams.iter().filter(|stream| !stream.has_lagged).map(active).sum::<usize>();
        let live = self.watches.live_count();
        require!((live_min..=self.streams.iter().map(active).sum()).contains(&live), "{live} watches count as live");
        Ok(())
    }
}
