//! Drives a hub between slow clients and a member whose calls are slow, and often lost.

use std::collections::BTreeSet;
use std::sync::Arc;

use prost::Message;
use quorate_state::error::ApiError;
use quorate_state::proto::etcd::{ResponseHeader, WatchCreateRequest, WatchResponse};
use quorate_state::proxy::hub::{Effect, FeedId, Hub, STALE_TOKEN};
use quorate_state::watch::{Limits, StreamId};

use super::feeds::{CLUSTER_ID, Cluster, Feed, topic_of};
use crate::check::expect::require;
use crate::dice::Dice;
use crate::watch::direct::client::Client;
use crate::watch::direct::history::revision_of;
use crate::watch::direct::requests;

const STEPS: usize = 300;
const STREAMS: usize = 3;
const ROUNDS_MAX: usize = 100_000;
/// An outbox that the progress of all its watches cannot fill.
const ROOMY_BYTES: usize = 4096;

struct Stream {
    id: StreamId,
    token: Option<Arc<str>>,
    needs_leader: bool,
    client: Client,
}

struct Proxy {
    dice: Dice,
    limits: Limits,
    hub: Hub,
    cluster: Cluster,
    streams: Vec<Stream>,
    /// There are few topics, so that watches often share one.
    topics: [WatchCreateRequest; 3],
}

pub fn check(mut dice: Dice) -> Result<(), String> {
    let limits = Limits {
        outbox_bytes: dice.pick(&[256, 1024, ROOMY_BYTES]),
        response_bytes: dice.pick(&[64, 256, 1024]),
        watches_per_stream: dice.pick(&[2, 4, 6]),
        all_watches_bytes: dice.pick(&[64 << 10, 128 << 10, 1 << 30]),
        ..Limits::default()
    };
    let (cluster, topics) = (Cluster::new(&mut dice), [(); 3].map(|()| requests::topic(&mut dice)));
    let mut proxy = Proxy { dice, limits, hub: Hub::new(limits), cluster, streams: Vec::new(), topics };
    proxy.streams = (0..STREAMS).map(|_| proxy.connect()).collect();
    let outcome = (0..STEPS).try_for_each(|_| proxy.step()).and_then(|()| proxy.check_progress());
    outcome.map_err(|problem| format!("{problem}, with {limits:?}"))
}

impl Proxy {
    fn step(&mut self) -> Result<(), String> {
        let at = self.dice.below(STREAMS);
        let feed = self.cluster.feeds.keys().nth(self.dice.below(self.cluster.feeds.len().max(1))).copied();
        match (self.dice.below(100), feed) {
            (0..14, _) => self.cluster.write(&mut self.dice),
            (14..34, _) => self.request(at)?,
            (34..54, _) => (0..self.dice.pick(&[1, 3, 20])).try_for_each(|_| self.read(at).map(drop))?,
            (54, _) => self.reconnect(at),
            (55, _) => self.check_progress()?,
            (56..58, _) => self.cluster.fire_progress_timers(),
            (58, _) => self.fail_to_reopen()?,
            (59, _) => self.settle()?,
            (60..64, Some(feed)) => self.cluster.lose(feed, &mut self.hub),
            (64..66, _) => {
                // A watch that starts just at the compaction point must outlive the others on its feed.
                let starts = self.streams[at].client.active().map(|(_, watch)| watch.start);
                self.cluster.compact_and_restart(starts.max().unwrap_or(0), &mut self.hub);
            }
            (_, Some(feed)) => (0..self.dice.pick(&[1, 1, 2, 6])).try_for_each(|_| self.serve(feed).map(drop))?,
            (_, None) => {}
        }
        self.carry_out_effects(false)
    }

    fn connect(&mut self) -> Stream {
        let (token, needs_leader) = (self.dice.pick(&[Some("ann"), Some("ann"), None]), self.dice.percent(50));
        Stream {
            id: self.hub.open(needs_leader),
            token: token.map(Arc::from),
            needs_leader,
            client: Client::of_proxy(),
        }
    }

    fn reconnect(&mut self, at: usize) {
        self.hub.close(self.streams[at].id);
        self.streams[at] = self.connect();
    }

    /// With `only_merges`, no watch has left its feed, so a feed that closes has been merged into another.
    fn carry_out_effects(&mut self, only_merges: bool) -> Result<(), String> {
        for effect in self.hub.take_effects() {
            match effect {
                Effect::Open(id) => {
                    let (token, request) = self.hub.request_for(id).ok_or("a new feed has no request")?;
                    let feed = Feed { topic: topic_of(&token, &request), next: request.start_revision, call: None };
                    require!(self.cluster.feeds.insert(id, feed).is_none(), "feed {id} was opened twice");
                }
                Effect::Close(id) => {
                    require!(self.cluster.feeds.contains_key(&id), "feed {id} was closed twice");
                    if only_merges {
                        self.cluster.check_redundant(id)?;
                    }
                    self.cluster.hang_up(id);
                    self.cluster.feeds.remove(&id);
                }
                Effect::AskProgress(id) => self.cluster.ask_progress(id),
                Effect::Wake(id) => self.streams.iter_mut().for_each(|each| each.client.is_asleep &= each.id != id),
            }
        }
        Ok(())
    }

    fn serve(&mut self, feed: FeedId) -> Result<bool, String> {
        let before = self.hub.stats();
        let was_busy = self.cluster.serve(feed, &mut self.hub)?;
        let after = self.hub.stats();
        self.carry_out_effects((before.watches, before.parked) == (after.watches, after.parked))?;
        Ok(was_busy)
    }

    fn request(&mut self, at: usize) -> Result<(), String> {
        // The model learns that a compaction has ended a watch, and so freed its id and memory, only by reading.
        if self.hub.stats().watches != self.streams.iter().map(|stream| stream.client.held.len()).sum::<usize>() {
            self.read_all()?;
        }
        while !self.hub.has_room(self.streams[at].id) {
            require!(self.read(at)?, "a stream with no room for requests has nothing to send");
        }
        let Stream { id, client, .. } = &mut self.streams[at];
        match self.dice.below(10) {
            0..6 => return self.create(at),
            6..8 => {
                let watch_id = self.dice.pick(&Vec::from_iter(client.held.keys().copied().chain([2])));
                client.cancel(watch_id, "", self.cluster.history.revision);
                self.hub.handle_cancel(*id, watch_id);
            }
            _ => {
                client.ask_progress(&self.cluster.history);
                self.hub.handle_progress_request(*id);
            }
        }
        Ok(())
    }

    fn create(&mut self, at: usize) -> Result<(), String> {
        let topic = self.topics[self.dice.pick(&[0, 0, 0, 1, 1, 2])].clone();
        let mut request = requests::create(topic, &self.cluster.history, &mut self.dice);
        let cost = |request: &WatchCreateRequest| 3 * (request.key.len() + request.range_end.len()) + 512;
        let used = |stream: &Stream| stream.client.active().map(|(_, watch)| cost(&watch.request)).sum::<usize>();
        let all_used = self.streams.iter().map(used).sum::<usize>() + (STREAMS + self.cluster.feeds.len()) * (8 << 10);
        let Limits { all_watches_bytes, watches_per_stream, .. } = self.limits;
        let room = (all_watches_bytes / 4 - used(&self.streams[at])).min(all_watches_bytes.saturating_sub(all_used));
        if (cost(&request)..1 << 16).contains(&room) && self.dice.percent(15) {
            let padding = (room - cost(&request)) / 3 + self.dice.below(2);
            requests::pad(&mut request, padding);
        }
        let Stream { id, token, client, .. } = &mut self.streams[at];
        let is_full = client.held.len() >= watches_per_stream || cost(&request) > room;
        client.create(&request, is_full.then_some("too many watches"), &self.cluster.history);
        let shareable = WatchCreateRequest { watch_id: 0, fragment: true, progress_notify: true, ..request.clone() };
        match self.cluster.call(shareable) {
            Err(reason) => self.hub.refuse(*id, reason),
            Ok((call @ (stream, revision), header)) => {
                let next = if request.start_revision == 0 { revision + 1 } else { request.start_revision };
                let feed = Feed { topic: topic_of(token, &request), next, call: Some(call) };
                match self.hub.handle_created(*id, token.clone(), &request, header) {
                    Some(id) => require!(self.cluster.feeds.insert(id, feed).is_none(), "feed {id} was opened twice"),
                    None => self.cluster.watches.close(stream),
                }
            }
        }
        self.carry_out_effects(true)
    }

    /// Polls a stream once, and returns whether it had anything to send.
    fn read(&mut self, at: usize) -> Result<bool, String> {
        let Stream { id, client, .. } = &mut self.streams[at];
        let piece = self.hub.poll(*id).transpose().map_err(|error| format!("a stream ended with {error:?}"))?;
        let was_busy = piece.is_some();
        if let Some(response) = piece.map_or(Ok(None), |piece| client.receive(piece, &self.cluster.history))? {
            check_form(&response, client, self.limits.response_bytes)?;
        }
        client.is_asleep = !was_busy;
        self.carry_out_effects(false)?;
        Ok(was_busy)
    }

    fn read_all(&mut self) -> Result<(), String> {
        for at in 0..STREAMS {
            while self.read(at)? {}
        }
        Ok(())
    }

    /// Lets everyone catch up. Each client must then have all that it is due, from one feed for each topic.
    fn settle(&mut self) -> Result<(), String> {
        self.carry_out_effects(false)?;
        for round in 0.. {
            require!(round < ROUNDS_MAX, "the hub never catches up");
            self.read_all()?;
            let feeds = Vec::from_iter(self.cluster.feeds.keys().copied());
            if !feeds.into_iter().try_fold(false, |was_busy, feed| self.serve(feed).map(|is| is || was_busy))? {
                break;
            }
        }
        let (mut topics, mut watches) = (BTreeSet::new(), 0);
        for Stream { token, client, .. } in &mut self.streams {
            client.check_complete(&self.cluster.history)?;
            topics.extend(client.active().map(|(_, watch)| topic_of(token, &watch.request)));
            watches += client.held.len();
        }
        let (stats, feeds) = (self.hub.stats(), &self.cluster.feeds);
        let is_shared = feeds.len() == topics.len() && topics.iter().all(|it| feeds.values().any(|of| of.topic == *it));
        let is_counted =
            (stats.streams, stats.watches, stats.parked, stats.feeds) == (STREAMS, watches, 0, feeds.len());
        require!(is_shared && is_counted, "{watches} watches on {} topics have left {stats:?}", topics.len());
        Ok(())
    }

    /// Checks the progress that a quiet cluster gives by itself, and when it is asked.
    fn check_progress(&mut self) -> Result<(), String> {
        self.settle()?;
        self.streams.iter_mut().flat_map(|each| &mut each.client.watches).for_each(|watch| watch.had_progress = false);
        (0..2).for_each(|_| self.cluster.fire_progress_timers());
        self.settle()?;
        for at in 0..STREAMS {
            let (Stream { id, client, .. }, history) = (&mut self.streams[at], &self.cluster.history);
            let mut begun = client.active().filter(|(_, watch)| watch.start <= history.revision + 1);
            let are_told = begun.all(|(_, watch)| watch.had_progress || !watch.request.progress_notify);
            require!(are_told || self.limits.outbox_bytes < ROOMY_BYTES, "a quiet watch got no progress");
            drop(begun);
            client.had_progress = false;
            let is_due = client.ask_progress(history);
            self.hub.handle_progress_request(*id);
            self.settle()?;
            require!(self.streams[at].client.had_progress == is_due, "progress for a whole stream is due: {is_due}");
        }
        Ok(())
    }

    /// Loses a feed whose watches the model knows, and meets one of the obstacles to opening it again.
    fn fail_to_reopen(&mut self) -> Result<(), String> {
        self.settle()?;
        let Some((id, topic)) = self.cluster.feeds.iter().next().map(|(&id, feed)| (id, feed.topic.clone())) else {
            return Ok(());
        };
        self.cluster.lose(id, &mut self.hub);
        let obstacle = self.dice.pick(&[Ok("denied"), Ok("restored"), Err(STALE_TOKEN), Err(ApiError::NoLeader)]);
        match obstacle {
            Ok("restored") => self.hub.handle_opened(id, ResponseHeader { cluster_id: 1, ..Default::default() }),
            Ok(reason) => self.hub.handle_refusal(id, reason),
            Err(ApiError::NoLeader) => self.hub.handle_outage(id),
            Err(_) => self.hub.handle_stale_token(id),
        }
        self.carry_out_effects(false)?;
        for at in 0..STREAMS {
            let Stream { id, token, needs_leader, client } = &mut self.streams[at];
            let served = client.active().filter(|(_, watch)| topic_of(token, &watch.request) == topic);
            let served = Vec::from_iter(served.map(|(id, _)| id));
            match &obstacle {
                Ok(reason) => served.into_iter().for_each(|id| _ = client.cancel(id, reason, 0)),
                Err(error) if !served.is_empty() && (*needs_leader || *error == STALE_TOKEN) => {
                    let end = self.hub.poll(*id).and_then(Result::err);
                    require!(!client.is_asleep && end.as_ref() == Some(error), "a stream was not told of {error:?}");
                    self.reconnect(at);
                }
                Err(_) => {}
            }
        }
        Ok(())
    }
}

/// Checks that a response names the cluster, and that at most its last event or its only revision makes it too long.
fn check_form(response: &WatchResponse, client: &Client, bytes_max: usize) -> Result<(), String> {
    let is_refusal = response.created && response.canceled;
    require!(is_refusal || response.header.unwrap_or_default().cluster_id == CLUSTER_ID, "a header names no cluster");
    if let [others @ .., last] = &response.events[..] {
        let takes_fragments = client.watches[client.open[&response.watch_id]].request.fragment;
        let is_indivisible = !takes_fragments && revision_of(&response.events[0]) == revision_of(last);
        let bytes: usize = others.iter().map(Message::encoded_len).sum();
        require!(bytes <= bytes_max || is_indivisible, "a response has over {bytes} bytes");
    }
    Ok(())
}
