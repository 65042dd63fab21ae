//! A real store that takes drawn writes, and a model of the events that they cause.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;
use quorate_log::proto::raft::SnapshotMeta;
use quorate_log::storage::snapshot::{Frozen, SnapshotFile, SnapshotWriter};
use quorate_state::Store;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{CompactionRequest, DeleteRangeRequest, PutRequest, RequestOp, TxnRequest};
use quorate_state::proto::mvcc::event::EventType;
use quorate_state::proto::mvcc::{Event, KeyValue};
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;

use crate::Revision;
use crate::check::applied_changes::covers;
use crate::dice::Dice;

pub const KEYS: usize = 12;

pub fn key(number: usize) -> Bytes {
    vec![b'k', b'a' + number as u8].into()
}

pub fn revision_of(event: &Event) -> Revision {
    event.kv.as_ref().map_or(0, |kv| kv.mod_revision)
}

pub struct History {
    pub store: Store,
    /// Every event so far, with its previous value.
    pub events: Vec<Event>,
    pub revision: Revision,
    pub compacted: Revision,
    /// The revisions that each compaction has removed, or each skip has passed over.
    pub lost: Vec<Range<Revision>>,
    alive: BTreeMap<Bytes, KeyValue>,
    /// The sizes that a key and its value may have together.
    sizes: &'static [usize],
    /// The bytes from which values are cut. They vary, so that a piece which is out of place shows.
    filler: Bytes,
}

impl History {
    pub fn new(sizes: &'static [usize]) -> Self {
        let filler = (0..sizes.iter().max().map_or(0, |size| size + 100)).map(|at| (at % 251) as u8).collect();
        let (store, events, lost, alive) = Default::default();
        Self { store, events, revision: 1, compacted: 0, lost, alive, sizes, filler }
    }

    /// The first revision from which history has no gap.
    pub fn whole_since(&self) -> Revision {
        self.lost.iter().map(|lost| lost.end).max().unwrap_or(1)
    }

    /// Applies a write, or now and then a compaction or the skip that follows a restore.
    pub fn change(&mut self, dice: &mut Dice) {
        match dice.below(100) {
            0 => {
                let wall_clock_ms = self.revision / 1000 + 2;
                self.lost.push(self.revision + 1..wall_clock_ms * 1000);
                self.revision = wall_clock_ms * 1000;
                self.apply(Command::skip(wall_clock_ms as u64));
            }
            1..8 => {
                let back = dice.pick(&[0, 1, 3, 10, 30]);
                self.compact(self.events.iter().nth_back(back).map_or(0, revision_of));
            }
            8..16 => {
                let (key, range_end) = (key(dice.below(4)), key(4 + dice.below(KEYS)));
                let deleted = Vec::from_iter(self.alive.keys().filter(|each| covers(&key, &range_end, each)).cloned());
                deleted.into_iter().for_each(|key| self.record(key, None));
                self.write(vec![Request::RequestDeleteRange(DeleteRangeRequest { key, range_end, prev_kv: false })]);
            }
            kind => {
                let mut numbers = Vec::from_iter(0..KEYS);
                dice.shuffle(&mut numbers);
                numbers.truncate(if kind < 40 { 2 + dice.below(KEYS - 1) } else { 1 });
                let requests = numbers.into_iter().map(|number| self.put_or_delete(key(number), dice)).collect();
                self.write(requests);
            }
        }
    }

    /// Writes one key, whose size with its value is `bytes`.
    pub fn put(&mut self, bytes: usize) {
        let (key, value) = (key(0), self.filler.slice(key(0).len()..bytes));
        self.record(key.clone(), Some(value.clone()));
        self.write(vec![Request::RequestPut(PutRequest { key, value, ..PutRequest::default() })]);
    }

    pub fn compact(&mut self, revision: Revision) {
        if revision > self.compacted {
            self.compacted = revision;
            self.lost.push(0..revision);
            self.act(Action::Compact(CompactionRequest { revision, physical: false }));
        }
    }

    /// Takes a snapshot, which drops what has been compacted. The store then reads from it, or is loaded from it.
    pub fn snapshot(&mut self, is_loaded: bool) {
        let (mut image, mut writer) = (self.store.freeze(), SnapshotWriter::default());
        while image.write_more(&mut writer).expect("nothing is damaged") {}
        writer.finish(SnapshotMeta::default());
        let file = SnapshotFile::open("snapshot", writer.take()).expect("it has just been written");
        if is_loaded {
            self.store = Store::load(&file).expect("it has just been written");
        } else {
            self.store.rebase(image, file);
        }
    }

    fn put_or_delete(&mut self, key: Bytes, dice: &mut Dice) -> Request {
        if self.alive.contains_key(&key) && dice.percent(12) {
            self.record(key.clone(), None);
            return Request::RequestDeleteRange(DeleteRangeRequest { key, ..DeleteRangeRequest::default() });
        }
        let value = self.filler.slice(dice.below(100)..).slice(..dice.pick(self.sizes) - key.len());
        self.record(key.clone(), Some(value.clone()));
        Request::RequestPut(PutRequest { key, value, ..PutRequest::default() })
    }

    /// Adds a put, or without a value a deletion, to the next revision of the model.
    fn record(&mut self, key: Bytes, value: Option<Bytes>) {
        let (prev_kv, mod_revision) = (self.alive.remove(&key), self.revision + 1);
        let (mut kv, mut kind) = (KeyValue { key, mod_revision, ..KeyValue::default() }, EventType::Delete);
        if let Some(value) = value {
            (kv.create_revision, kv.version) =
                prev_kv.as_ref().map_or((mod_revision, 1), |old| (old.create_revision, old.version + 1));
            (kv.value, kind) = (value, EventType::Put);
            self.alive.insert(kv.key.clone(), kv.clone());
        }
        self.events.push(Event { r#type: kind.into(), kv: Some(kv), prev_kv });
    }

    fn write(&mut self, requests: Vec<Request>) {
        self.revision = self.revision.max(self.events.last().map_or(0, revision_of));
        let success = requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
        self.act(Action::Txn(TxnRequest { success, ..TxnRequest::default() }));
    }

    fn act(&mut self, action: Action) {
        self.apply(Command { action: Some(action), ..Command::default() });
    }

    fn apply(&mut self, command: Command) {
        self.store.apply(&Command { quota_bytes: u64::MAX, ..command }, false).expect("the command is valid");
    }
}
