//! One watch stream as its client sees it. Every response is checked against the model's history.

use std::collections::{BTreeMap, VecDeque};

use crate::proto::etcd::watch_create_request::FilterType;
use crate::proto::etcd::{WatchCreateRequest, WatchResponse};
use crate::proto::mvcc::event::EventType;
use crate::proto::mvcc::{Event, KeyValue};
use crate::testing::model::{Model, weight};
use crate::testing::requests::names;
use crate::watch::{Limits, WatchId};

/// A watch that the client has asked for.
pub struct Open {
    request: WatchCreateRequest,
    pub start: i64,
    /// Whether the watch's start was already compacted away when it was asked for.
    too_late: bool,
    /// How many of the model's changes the watch has got past.
    passed: usize,
}

impl Open {
    fn owed<'a>(&'a self, model: &'a Model) -> impl Iterator<Item = (usize, &'a KeyValue)> {
        model.changes.iter().enumerate().skip(self.passed).filter(|(_, kv)| {
            let filter = if kv.version == 0 { FilterType::Nodelete } else { FilterType::Noput };
            kv.mod_revision >= self.start
                && names(&self.request.key, &self.request.range_end, &kv.key)
                && !self.request.filters.contains(&filter.into())
        })
    }

    fn next_owed(&self, model: &Model) -> Option<i64> {
        self.owed(model).next().map(|(_, kv)| kv.mod_revision)
    }

    fn check_progress(&self, revision: i64, model: &Model) {
        assert!(self.next_owed(model).is_none_or(|next| next > revision), "progress overtook an event");
        assert!(self.start <= revision + 1, "a client that resumes from this progress would go back");
    }

    fn check_event(&mut self, event: &Event, model: &Model) {
        let (at, kv) = self.owed(model).next().expect("an event that is not owed");
        assert_eq!(event.kv.as_ref(), Some(kv));
        assert_eq!(event.r#type() == EventType::Delete, kv.version == 0);
        let wanted = self.request.prev_kv && kv.version != 1;
        let previous = model.at(kv.mod_revision - 1).get(&kv.key).filter(|_| wanted);
        if event.prev_kv.is_some() || kv.mod_revision > model.compacted {
            assert_eq!(event.prev_kv.as_ref(), previous);
        }
        self.passed = at + 1;
    }
}

/// The client of one stream, which panics on any response that breaks a guarantee.
#[derive(Default)]
pub struct Client {
    /// The watches that have been asked for and not yet answered.
    creating: VecDeque<Open>,
    pub open: BTreeMap<WatchId, Open>,
    /// The watches that a compaction has ended, and the client has not yet cancelled.
    compacted: Vec<WatchId>,
    pub cancelling: Vec<WatchId>,
    pub awaits_fragment_of: Option<WatchId>,
    /// The revision of the latest progress response for the whole stream.
    pub progress: Option<i64>,
}

impl Client {
    pub fn note_create(&mut self, request: &WatchCreateRequest, model: &Model) {
        let start = if request.start_revision == 0 { model.revision() + 1 } else { request.start_revision };
        self.creating.push_back(Open { request: request.clone(), start, too_late: start < model.compacted, passed: 0 });
    }

    pub fn receive(&mut self, response: &WatchResponse, model: &Model, limits: &Limits) {
        let (id, revision) = (response.watch_id, response.header.unwrap().revision);
        assert!(revision <= model.revision());
        if let Some(fragmented) = self.awaits_fragment_of.take() {
            assert!(id == fragmented && !response.events.is_empty(), "something came between two fragments");
        }
        let is_about_one = response.created || response.canceled || (!response.events.is_empty() && !response.fragment);
        let after = |watch: &Open| watch.owed(model).nth(response.events.len()).map(|(_, kv)| kv.mod_revision);
        let watch = if response.created { self.creating.front() } else { self.open.get(&id) };
        if let Some(next) = watch.filter(|_| is_about_one && id != -1).and_then(after) {
            assert!(revision < next, "a client that resumes from this header would miss revision {next}");
        }
        if response.created {
            self.receive_created(response, limits);
        } else if response.compact_revision != 0 {
            let watch = self.open.remove(&id).unwrap();
            assert!(response.canceled && response.compact_revision <= model.compacted);
            assert!(watch.start < response.compact_revision, "its whole history is still there");
            self.compacted.push(id);
        } else if response.canceled {
            assert!(self.cancelling.contains(&id), "a watch ended unasked");
            assert!(self.open.remove(&id).is_some() || self.compacted.contains(&id));
            self.compacted.retain(|&other| other != id);
        } else if !response.events.is_empty() {
            self.receive_events(response, model, limits);
        } else if id == -1 {
            self.open.values().for_each(|watch| watch.check_progress(revision, model));
            assert!(self.progress.replace(revision) <= Some(revision));
        } else {
            assert!(self.open[&id].request.progress_notify);
            self.open[&id].check_progress(revision, model);
        }
    }

    pub fn assert_owed_nothing(&self, model: &Model) {
        assert!(self.creating.is_empty() && self.awaits_fragment_of.is_none());
        for watch in self.open.values() {
            assert_eq!(watch.next_owed(model), None, "an event never came");
            assert!(!watch.too_late, "a watch was not told of the compaction");
        }
    }

    fn receive_created(&mut self, response: &WatchResponse, limits: &Limits) {
        let watch = self.creating.pop_front().unwrap();
        let WatchCreateRequest { ref key, ref range_end, watch_id: chosen, .. } = watch.request;
        let taken = |id| self.open.contains_key(&id) || self.compacted.contains(&id);
        let refused = watch.start < 0
            || !names(key, range_end, key)
            || self.open.len() + self.compacted.len() >= limits.watches_per_stream
            || chosen == -1
            || (chosen != 0 && taken(chosen));
        assert_eq!((response.canceled, !response.cancel_reason.is_empty()), (refused, refused));
        if refused {
            return assert_eq!(response.watch_id, -1);
        }
        assert!(!taken(response.watch_id) && (chosen == 0 || chosen == response.watch_id));
        self.open.insert(response.watch_id, watch);
    }

    fn receive_events(&mut self, response: &WatchResponse, model: &Model, limits: &Limits) {
        let watch = self.open.get_mut(&response.watch_id).expect("events for a watch that is not open");
        assert!(!watch.too_late);
        response.events.iter().for_each(|event| watch.check_event(event, model));
        let revision_of = |event: Option<&Event>| event.unwrap().kv.as_ref().unwrap().mod_revision;
        let (first, last) = (revision_of(response.events.first()), revision_of(response.events.last()));
        assert!(last <= response.header.unwrap().revision);
        assert!(!response.fragment || (first, response.header.unwrap().revision) == (last, last));

        assert_eq!(response.fragment, watch.next_owed(model) == Some(last), "a revision was split, or said to be");
        assert!(watch.request.fragment || !response.fragment);
        self.awaits_fragment_of = response.fragment.then_some(response.watch_id);

        let bytes: usize =
            response.events.iter().flat_map(|event| event.kv.iter().chain(&event.prev_kv)).map(weight).sum();
        let indivisible = if watch.request.fragment { response.events.len() == 1 } else { first == last };
        assert!(bytes <= limits.response_bytes || indivisible);
    }
}
