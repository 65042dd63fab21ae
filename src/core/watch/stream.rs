//! One client's watches, and how each catches up from history.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::matcher::OwnedRange;
use super::{Delivery, Limits, NO_WATCH, Notice, Outbox, WatchId, WatchIds, response};
use crate::core::Revision;
use crate::core::damage::Damage;
use crate::core::proto::etcd::watch_create_request::FilterType;
use crate::core::proto::etcd::{WatchCreateRequest, WatchResponse};
use crate::core::proto::mvcc::KeyValue;
use crate::core::store::View;

/// Each value that catching up passes is checked, whether or not it matches.
pub(super) const SEARCHED_BYTES_MAX: usize = 8 << 20;
const WATCH_OVERHEAD_BYTES: usize = 256;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Phase {
    Live,
    Behind,
    /// Its id stays taken until the client cancels it.
    Compacted,
}

pub(super) struct Watch {
    pub range: Arc<OwnedRange>,
    pub phase: Phase,
    /// Nothing before this revision is owed to the client.
    pub next: Revision,
    skips_puts: bool,
    skips_deletes: bool,
    pub with_previous: bool,
    fragment: bool,
    pub wants_progress: bool,
    pub quiet: bool,
}

#[derive(Default)]
pub(super) struct Stream {
    pub watches: BTreeMap<WatchId, Watch>,
    ids: WatchIds,
    /// Served in turn, so that none starves.
    pub behind: VecDeque<WatchId>,
    pub progress_requested: bool,
    pub outbox: Outbox,
    pub watches_bytes: usize,
}

pub(super) fn cost(range: &OwnedRange) -> usize {
    range.bytes() + WATCH_OVERHEAD_BYTES
}

/// The previous value is the key's at the revision before, as long as history holds it.
pub(super) fn notice(view: &View, number: u64, kv: KeyValue, with_previous: bool) -> Result<Arc<Notice>, Damage> {
    let replaces = with_previous && kv.create_revision != kv.mod_revision;
    let previous = replaces.then(|| view.history().in_force_at(number, kv.mod_revision.saturating_sub(1))).flatten();
    let previous = previous.map(|number| view.history().kv(number)).transpose()?;
    Ok(Arc::new(Notice::new(kv, previous.filter(|previous| previous.version > 0))))
}

impl Stream {
    /// The reasons are etcd's, where it has one.
    pub fn create(
        &mut self,
        request: &WatchCreateRequest,
        view: &View,
        limits: &Limits,
        others_bytes: usize,
    ) -> Result<(WatchId, &Watch), &'static str> {
        let range = OwnedRange::new(request.keys().start, &request.range_end);
        if request.start_revision < 0 {
            return Err("etcdserver: mvcc: required revision has been compacted");
        }
        if range.keys().is_empty() {
            return Err("mvcc: watcher range is empty");
        }
        if self.watches.len() >= limits.watches_per_stream {
            return Err("quorate: too many watches on one stream");
        }
        let bytes = self.watches_bytes + cost(&range);
        if bytes > limits.all_watches_bytes / 4 || others_bytes + bytes > limits.all_watches_bytes {
            return Err("quorate: watches take too much of this member's memory");
        }
        let id = self.ids.assign(request.watch_id, &self.watches)?;
        self.watches_bytes = bytes;
        let next = if request.start_revision == 0 { view.revision() + 1 } else { request.start_revision };
        let phase = if next > view.revision() { Phase::Live } else { Phase::Behind };
        if phase == Phase::Behind {
            self.behind.push_back(id);
        }
        self.outbox.reply(WatchResponse { created: true, ..response(id, view.revision()) });
        let watch = Watch {
            range: Arc::new(range),
            phase,
            next,
            skips_puts: request.filters().any(|filter| filter == FilterType::Noput),
            skips_deletes: request.filters().any(|filter| filter == FilterType::Nodelete),
            with_previous: request.prev_kv,
            fragment: request.fragment,
            wants_progress: request.progress_notify,
            quiet: true,
        };
        Ok((id, self.watches.entry(id).or_insert(watch)))
    }

    pub fn refuse(&mut self, cancel_reason: String, view: &View) {
        let refusal = response(NO_WATCH, view.revision());
        self.outbox.reply(WatchResponse { created: true, canceled: true, cancel_reason, ..refusal });
    }

    /// Progress promises that all events up to its revision came before it, so it waits for watches that are
    /// behind. Clients resume from it, so there is none while a watch's start lies further ahead.
    pub fn answer_progress_request(&mut self, view: &View) {
        if self.behind.is_empty() && std::mem::take(&mut self.progress_requested) {
            let mut live = self.watches.values().filter(|watch| watch.phase == Phase::Live).peekable();
            if live.peek().is_some() && live.all(|watch| watch.has_begun(view)) {
                self.outbox.reply(response(NO_WATCH, view.revision()));
            }
        }
    }
}

impl Watch {
    pub fn has_begun(&self, view: &View) -> bool {
        self.next <= view.revision() + 1
    }

    pub fn wants(&self, kv: &KeyValue) -> bool {
        kv.mod_revision >= self.next && !if kv.version == 0 { self.skips_deletes } else { self.skips_puts }
    }

    pub fn delivery(&self, watch_id: WatchId) -> Delivery {
        Delivery { watch_id, fragment: self.fragment, notices: VecDeque::new(), bytes: 0 }
    }

    /// Reads a bounded run of whole revisions.
    pub fn catch_up(&mut self, id: WatchId, view: &View, limits: &Limits, outbox: &mut Outbox) -> Result<(), Damage> {
        if self.next < view.compacted() {
            self.phase = Phase::Compacted;
            outbox.reply(WatchResponse { canceled: true, compact_revision: view.compacted(), ..response(id, 0) });
            return Ok(());
        }
        let mut delivery = self.delivery(id);
        let mut changes = view.history().since(self.next).enumerate();
        let (mut revision, mut searched_bytes) = (0, 0);
        let stopped_at = loop {
            let Some((searched, number)) = changes.next() else { break None };
            let kv = view.history().kv(number)?;
            let enough = searched_bytes >= SEARCHED_BYTES_MAX
                || searched >= limits.catch_up_changes
                || delivery.bytes >= limits.response_bytes.min(limits.outbox_bytes);
            if std::mem::replace(&mut revision, kv.mod_revision) != kv.mod_revision && enough {
                break Some(revision);
            }
            searched_bytes += kv.value.len();
            if self.range.keys().contains(&kv.key) && self.wants(&kv) {
                delivery.push(notice(view, number, kv, self.with_previous && revision > view.compacted())?);
            }
        };
        self.quiet &= delivery.notices.is_empty();
        outbox.deliver(view.revision(), delivery);
        (self.phase, self.next) = match stopped_at {
            Some(revision) => (Phase::Behind, revision),
            None => (Phase::Live, self.next.max(view.revision() + 1)),
        };
        Ok(())
    }
}
