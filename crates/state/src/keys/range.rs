//! Answers range requests, whole or in pieces.

use bytes::Bytes;
use prost::Message;
use quorate_log::storage::damage::Damage;

use super::index::{Entry, Version};
use super::key_range::KeyRange;
use super::view::View;
use super::{CHANGE_OVERHEAD_BYTES, StoredChange};
use crate::Revision;
use crate::btree::StoredKey;
use crate::error::StoreError;
use crate::proto::etcd::range_request::{SortOrder, SortTarget};
use crate::proto::etcd::{RangeRequest, RangeResponse};

impl RangeRequest {
    pub fn keys(&self) -> KeyRange<'_> {
        KeyRange::new(&self.key, &self.range_end)
    }

    fn limit(&self) -> usize {
        usize::try_from(self.limit).ok().filter(|&limit| limit > 0).unwrap_or(usize::MAX - 1)
    }

    fn in_key_order(&self) -> bool {
        self.sort_target() == SortTarget::Key && self.sort_order() != SortOrder::Descend
    }

    fn has_filter(&self) -> bool {
        [self.min_mod_revision, self.max_mod_revision, self.min_create_revision, self.max_create_revision] != [0; 4]
    }

    fn admits(&self, version: &Version) -> bool {
        let within = |revision, min, max| (min == 0 || revision >= min) && (max == 0 || revision <= max);
        within(version.mod_revision, self.min_mod_revision, self.max_mod_revision)
            && within(version.create_revision, self.min_create_revision, self.max_create_revision)
    }

    fn bytes_returned(&self, (key, version): &(StoredKey, Version)) -> usize {
        key.length() + if self.keys_only { 0 } else { version.value_bytes as usize }
    }

    /// How many keys are collected before sorting. With no sort order and no filter, etcd sorts only the first keys,
    /// and clients can see the difference.
    fn candidates_max(&self) -> usize {
        let first_keys_only = self.in_key_order() || (self.sort_order() == SortOrder::None && !self.has_filter());
        if first_keys_only { self.limit() + 1 } else { usize::MAX }
    }
}

const SORTED_KEYS_MIN: usize = if cfg!(test) { 2 } else { 4096 };

/// The field of `RangeResponse` that holds the keys.
const KVS_FIELD: u32 = 2;
/// About what a key's numbers take in a response.
const ENCODED_OVERHEAD_BYTES: usize = 32;

/// A range response whose keys are encoded already, which copies them out of their files only once.
pub struct EncodedRange {
    /// The encoding of a response that has the keys and nothing else.
    pub kvs: Vec<u8>,
    /// All other fields.
    pub rest: RangeResponse,
}

impl EncodedRange {
    pub fn decode(mut self) -> RangeResponse {
        self.rest.merge(Bytes::from(self.kvs)).expect("the keys were just encoded");
        self.rest
    }
}

type Found<'a> = Vec<(StoredKey<'a>, Version)>;

impl View {
    pub fn range(&self, request: &RangeRequest) -> Result<RangeResponse, StoreError> {
        Ok(self.range_up_to(request, u64::MAX)?.expect("no range is that large"))
    }

    /// Answers a range request, or returns `None` without fetching the values if the result would exceed `bytes_max`.
    pub fn range_up_to(&self, request: &RangeRequest, bytes_max: u64) -> Result<Option<RangeResponse>, StoreError> {
        let Some((found, mut response)) = self.select(request, bytes_max)? else { return Ok(None) };
        response.kvs.reserve_exact(found.len());
        for found in found {
            response.kvs.push(self.fetch(request, found, &mut Vec::new())?.to_key_value());
        }
        Ok(Some(response))
    }

    /// Like [`range_up_to`](Self::range_up_to), for a response that is to be sent.
    pub fn encoded_range_up_to(
        &self,
        request: &RangeRequest,
        bytes_max: u64,
    ) -> Result<Option<EncodedRange>, StoreError> {
        let Some((found, rest)) = self.select(request, bytes_max)? else { return Ok(None) };
        let bytes = found.iter().map(|found| request.bytes_returned(found) + ENCODED_OVERHEAD_BYTES);
        let (mut kvs, mut key_buffer) = (Vec::with_capacity(bytes.sum()), Vec::new());
        for found in found {
            self.fetch(request, found, &mut key_buffer)?.encode_key_value(KVS_FIELD, &mut kvs);
        }
        Ok(Some(EncodedRange { kvs, rest }))
    }

    /// Selects the keys to return, in order, and makes the rest of the response. `None` if they exceed `bytes_max`.
    fn select<'a>(
        &'a self,
        request: &'a RangeRequest,
        bytes_max: u64,
    ) -> Result<Option<(Found<'a>, RangeResponse)>, StoreError> {
        let revision = self.check_readable(request.revision())?;
        let mut response = RangeResponse { header: self.header(), ..RangeResponse::default() };
        if request.count_only {
            response.count = self.count(request.keys(), revision)?;
            return Ok(Some((Vec::new(), response)));
        }
        let size = |found: &(StoredKey, Version)| request.bytes_returned(found) as u64 + CHANGE_OVERHEAD_BYTES;
        let (mut found, mut bytes) = (Vec::new(), 0);
        for candidate in self.matches(request, request.keys(), revision).take(request.candidates_max()) {
            if bytes > bytes_max && (request.in_key_order() || request.limit <= 0) {
                return Ok(None);
            }
            // Sort and truncate on the way, so that picking a few keys out of many needs no list of them all.
            if found.len() > request.limit().saturating_mul(2).max(SORTED_KEYS_MIN) {
                self.sort(request, &mut found)?;
                found.truncate(request.limit() + 1);
            }
            found.push(candidate.inspect(|candidate| bytes += size(candidate))?);
        }
        response.more = found.len() > request.limit();
        let found_all = !response.more && !request.has_filter();
        response.count = if found_all { found.len() as i64 } else { self.count(request.keys(), revision)? };
        self.sort(request, &mut found)?;
        found.truncate(request.limit());
        Ok((found.iter().map(size).sum::<u64>() <= bytes_max).then_some((found, response)))
    }

    /// A cheap estimate of how many keys the request would visit.
    pub fn keys_visited(&self, request: &RangeRequest) -> usize {
        // What has changed since the revision asked for has to be looked up in history.
        let past = (self.compacted.max(Revision(1))..self.revision).contains(&request.revision());
        // Damage is left for the read itself to report.
        let changed_since =
            if past { self.history.since(request.revision() + 1).map_or(0, Iterator::count) } else { 0 };
        if request.count_only || request.range_end.is_empty() {
            return changed_since + 1;
        }
        let in_range = self.keys_alive(request.keys());
        changed_since + if request.has_filter() { in_range } else { in_range.min(request.candidates_max()) }
    }

    pub(super) fn keys_alive(&self, keys: KeyRange) -> usize {
        self.count(keys, self.revision).map_or(0, |count| count as usize)
    }

    fn count(&self, keys: KeyRange, revision: Revision) -> Result<i64, Damage> {
        let was_alive = |entry: Entry| self.version_at(entry, revision).map(|version| version.is_some());
        self.index.count(keys, revision, &was_alive).map(|count| count as i64)
    }

    fn matches<'a>(
        &'a self,
        request: &'a RangeRequest,
        keys: KeyRange<'a>,
        revision: Revision,
    ) -> impl Iterator<Item = Result<(StoredKey<'a>, Version), Damage>> {
        self.entries(keys, revision).filter_map(move |entry| match self.version_at(entry, revision) {
            Ok(version) => version.filter(|version| request.admits(version)).map(|version| Ok((entry.key, version))),
            Err(damage) => Some(Err(damage)),
        })
    }

    /// Sorts `found` as the request asks. Ties stay in key order.
    fn sort(&self, request: &RangeRequest, found: &mut Found) -> Result<(), Damage> {
        let descending = request.sort_order() == SortOrder::Descend;
        let directed = |order: std::cmp::Ordering| if descending { order.reverse() } else { order };
        match request.sort_target() {
            SortTarget::Key if descending => found.sort_by(|a, b| b.0.bytes().cmp(a.0.bytes())),
            SortTarget::Key => {}
            SortTarget::Version => found.sort_by(|a, b| directed(a.1.count.cmp(&b.1.count))),
            SortTarget::Create => found.sort_by(|a, b| directed(a.1.create_revision.cmp(&b.1.create_revision))),
            SortTarget::Mod => found.sort_by(|a, b| directed(a.1.mod_revision.cmp(&b.1.mod_revision))),
            SortTarget::Value => {
                let valued = found.iter().map(|&item| Ok((self.history.get(item.1.change)?.value, item)));
                let mut valued = valued.collect::<Result<Vec<_>, Damage>>()?;
                valued.sort_by(|a, b| directed(a.0.cmp(b.0)));
                *found = valued.into_iter().map(|(_, item)| item).collect();
            }
        }
        Ok(())
    }

    fn fetch<'a>(
        &'a self,
        request: &RangeRequest,
        (key, found): (StoredKey, Version),
        key_buffer: &'a mut Vec<u8>,
    ) -> Result<StoredChange<'a>, Damage> {
        if !request.keys_only {
            return self.history.get(found.change);
        }
        let Version { create_revision, mod_revision, count: version, lease, .. } = found;
        key_buffer.clear();
        key.copy_to(0..key.length(), key_buffer);
        Ok(StoredChange { key: key_buffer, create_revision, mod_revision, version, lease, ..StoredChange::default() })
    }
}

/// One range response in pieces of about `piece_bytes`. Only the last piece has the header, `more` and `count`.
#[derive(Clone)]
pub struct RangePieces {
    view: View,
    request: RangeRequest,
    revision: Revision,
    piece_bytes: usize,
    rest: Rest,
}

#[derive(Clone)]
enum Rest {
    /// For a range in key order, which is read as it is sent: the next key, and how many more are wanted.
    From {
        key: Bytes,
        wanted: usize,
    },
    Sorted {
        changes: std::vec::IntoIter<u64>,
        last: RangeResponse,
    },
    Nothing,
}

impl RangePieces {
    pub fn new(view: View, request: RangeRequest, piece_bytes: usize) -> Result<Self, StoreError> {
        let revision = view.check_readable(request.revision())?;
        let rest = if request.in_key_order() && !request.count_only {
            Rest::From { key: request.key.clone(), wanted: request.limit() }
        } else {
            let (found, last) = view.select(&request, u64::MAX)?.expect("no range is that large");
            let mut changes: Vec<_> = found.into_iter().map(|(_, version)| version.change).collect();
            changes.shrink_to_fit();
            Rest::Sorted { changes: changes.into_iter(), last }
        };
        Ok(Self { view, request, revision, piece_bytes, rest })
    }

    /// About how much memory the range holds while it is being sent.
    pub fn memory_bytes(&self) -> usize {
        let order_bytes = if let Rest::Sorted { changes, .. } = &self.rest { 8 * changes.len() } else { 0 };
        2 * self.piece_bytes + order_bytes
    }

    pub fn next_piece(&mut self) -> Result<Option<RangeResponse>, Damage> {
        let (mut piece, mut bytes) = (RangeResponse::default(), 0);
        match std::mem::replace(&mut self.rest, Rest::Nothing) {
            Rest::Nothing => return Ok(None),
            Rest::Sorted { mut changes, last } => {
                while bytes < self.piece_bytes {
                    let Some(change) = changes.next() else {
                        return Ok(Some(RangeResponse { kvs: piece.kvs, ..last }));
                    };
                    let change = self.view.history.get(change)?;
                    let kv = if self.request.keys_only { StoredChange { value: &[], ..change } } else { change }
                        .to_key_value();
                    bytes += super::size_of(&kv) as usize;
                    piece.kvs.push(kv);
                }
                self.rest = Rest::Sorted { changes, last };
            }
            Rest::From { key, wanted } => {
                let keys = KeyRange { start: &key, end: self.request.keys().end };
                for found in self.view.matches(&self.request, keys, self.revision) {
                    let found = found?;
                    piece.more = piece.kvs.len() == wanted;
                    if piece.more {
                        break;
                    }
                    if bytes >= self.piece_bytes {
                        let key = Bytes::from(found.0.to_vec());
                        self.rest = Rest::From { key, wanted: wanted - piece.kvs.len() };
                        return Ok(Some(piece));
                    }
                    let kv = self.view.fetch(&self.request, found, &mut Vec::new())?.to_key_value();
                    bytes += super::size_of(&kv) as usize;
                    piece.kvs.push(kv);
                }
                piece.header = self.view.header();
                piece.count = self.view.count(self.request.keys(), self.revision)?;
            }
        }
        Ok(Some(piece))
    }
}
