//! Reading, writing and watching keys.

use bytes::Bytes;
use futures_util::StreamExt;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::methods;
use quorate_state::proto::etcd::{DeleteRangeRequest, PutRequest, RangeRequest, RangeResponse, WatchCreateRequest};
use quorate_state::proto::mvcc;

use super::{Client, Error, Lease};

pub(super) fn owned(bytes: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(bytes.as_ref())
}

/// One key or a range of keys. A string or a byte slice converts into the single key.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Keys {
    key: Bytes,
    range_end: Bytes,
}

impl Keys {
    /// Every key that begins with `prefix`.
    pub fn prefix(prefix: impl AsRef<[u8]>) -> Self {
        match prefix.as_ref() {
            [] => Self { key: owned([0]), range_end: owned([0]) },
            prefix => Self { key: owned(prefix), range_end: prefix_end(prefix).into() },
        }
    }

    /// Every key from `start` up to, but not including, `end`.
    pub fn between(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> Self {
        let key = if start.as_ref().is_empty() { owned([0]) } else { owned(start) };
        // On the wire, the ends `""` and `"\0"` mean "one key" and "no end". Here they make the range empty.
        Self { range_end: if matches!(end.as_ref(), [] | [0]) { key.clone() } else { owned(end) }, key }.guarded()
    }

    /// Moves an empty range off the lowest key, where the server would read it as "all keys".
    fn guarded(self) -> Self {
        if self.range_end == [0][..] { Self { key: owned([1]), range_end: owned([1]) } } else { self }
    }

    pub(super) fn deletion(self) -> DeleteRangeRequest {
        DeleteRangeRequest { key: self.key, range_end: self.range_end, prev_kv: false }
    }
}

impl<K: AsRef<[u8]>> From<K> for Keys {
    fn from(key: K) -> Self {
        Self { key: owned(key), range_end: Bytes::new() }
    }
}

/// A linearizable read of some keys, which returns them in key order.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query(pub(super) RangeRequest);

impl Query {
    /// Creates a query for all of `keys` at the current revision.
    pub fn new(keys: impl Into<Keys>) -> Self {
        let Keys { key, range_end } = keys.into();
        Self(RangeRequest { key, range_end, ..RangeRequest::default() })
    }

    /// Reads the keys as they were at `revision`.
    pub fn at(self, revision: i64) -> Self {
        Self(RangeRequest { revision, ..self.0 })
    }

    /// Returns at most the first `count` keys. Zero means no limit.
    pub fn limit(self, count: u32) -> Self {
        Self(RangeRequest { limit: count.into(), ..self.0 })
    }

    /// Returns only the keys, and leaves their values empty.
    pub fn keys_only(self) -> Self {
        Self(RangeRequest { keys_only: true, ..self.0 })
    }
}

impl From<Keys> for Query {
    fn from(keys: Keys) -> Self {
        Self::new(keys)
    }
}

/// A stored key with its value and metadata.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyValue {
    /// The key, which is never empty.
    pub key: Bytes,
    /// The value, which can be any bytes.
    pub value: Bytes,
    /// The revision at which the key was created.
    pub create_revision: i64,
    /// The revision at which the key last changed.
    pub mod_revision: i64,
    /// The number of writes to the key since it was created, starting at 1.
    pub version: i64,
    /// The id of the lease that the key is attached to, or zero if there is none.
    pub lease: i64,
}

fn key_value(mvcc::KeyValue { key, value, create_revision, mod_revision, version, lease }: mvcc::KeyValue) -> KeyValue {
    KeyValue { key, value, create_revision, mod_revision, version, lease }
}

/// The answer to a [`Query`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The cluster's revision at the time of the read. To follow the keys, watch from the next revision.
    pub revision: i64,
    /// The keys that were found, in key order.
    pub kvs: Vec<KeyValue>,
    /// The number of keys in the range, regardless of the query's limit.
    pub count: i64,
}

pub(super) fn listing(response: RangeResponse) -> Listing {
    let revision = response.header.unwrap_or_default().revision;
    Listing { revision, count: response.count, kvs: response.kvs.into_iter().map(key_value).collect() }
}

/// A change of one key.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Event {
    /// The key after the change. For a deletion, only `key` and `mod_revision` are set.
    pub kv: KeyValue,
    /// Whether the key was deleted, either explicitly or because its lease ended.
    pub deleted: bool,
}

/// A watch on some keys, which delivers every change once and in order. When a member fails, the watch resumes on
/// another, however long that takes.
pub struct Watch {
    responses: quorate_remote::watch::Watch,
    failure: Option<Error>,
}

impl Watch {
    /// Waits for the changes of one or more whole revisions. Dropping the future loses nothing. After an error, every
    /// later call returns the same error.
    pub async fn next(&mut self) -> Result<Vec<Event>, Error> {
        let event = |event: mvcc::Event| Event {
            deleted: event.r#type() == mvcc::event::EventType::Delete,
            kv: key_value(event.kv.unwrap_or_default()),
        };
        loop {
            if let Some(failure) = &self.failure {
                return Err(failure.clone());
            }
            match self.responses.next().await.expect("a watch ends only after an error") {
                Ok(response) => return Ok(response.events.into_iter().map(event).collect()),
                Err(failure) => self.failure = Some(failure),
            }
        }
    }
}

impl Client {
    /// Reads one key. Returns `None` if it does not exist.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<KeyValue>, Error> {
        Ok(self.list(Query::new(key)).await?.kvs.pop())
    }

    /// Reads the keys that a [`Keys`] or a [`Query`] selects.
    pub async fn list(&self, query: impl Into<Query>) -> Result<Listing, Error> {
        self.0.read(methods::RANGE, query.into().0).await.map(listing)
    }

    /// Sets a key to a value, and returns the revision of the write.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<i64, Error> {
        self.store(put(key, value, None)).await
    }

    /// Like [`put`](Self::put), but attaches the key to `lease`, so that it is deleted when the lease ends.
    pub async fn put_leased(
        &self,
        key: impl AsRef<[u8]>,
        value: impl AsRef<[u8]>,
        lease: &Lease,
    ) -> Result<i64, Error> {
        self.store(put(key, value, Some(lease))).await
    }

    async fn store(&self, request: PutRequest) -> Result<i64, Error> {
        Ok(self.0.write(methods::PUT, request).await?.header.unwrap_or_default().revision)
    }

    /// Deletes a key or a range of keys, and returns how many were deleted.
    pub async fn delete(&self, keys: impl Into<Keys>) -> Result<i64, Error> {
        Ok(self.0.write(methods::DELETE_RANGE, keys.into().deletion()).await?.deleted)
    }

    /// Starts a watch on `keys`. It sees every change made after this call returns, and may see some from just before.
    pub async fn watch(&self, keys: impl Into<Keys>) -> Result<Watch, Error> {
        self.watch_from(keys, 0).await
    }

    /// Starts a watch on `keys` that begins with the changes made at `revision`.
    pub async fn watch_from(&self, keys: impl Into<Keys>, revision: i64) -> Result<Watch, Error> {
        if revision < 0 {
            return Err(Error::Invalid(format!("bad revision {revision}: it is negative")));
        }
        let Keys { key, range_end } = keys.into();
        let create = WatchCreateRequest { key, range_end, start_revision: revision, ..WatchCreateRequest::default() };
        Ok(Watch { responses: self.0.watch(create).await?.1, failure: None })
    }
}

pub(super) fn put(key: impl AsRef<[u8]>, value: impl AsRef<[u8]>, lease: Option<&Lease>) -> PutRequest {
    PutRequest { key: owned(key), value: owned(value), lease: lease.map_or(0, Lease::id), ..PutRequest::default() }
}

#[cfg(test)]
mod tests {
    use quorate_state::keys::key_range::KeyRange;

    use super::*;

    #[test]
    fn a_range_holds_what_lies_between_its_ends_whatever_the_wire_makes_of_them() {
        let all: [&[u8]; 5] = [b"", b"\0", b"\x01", b"a", b"b"];
        for (start, end) in all.into_iter().flat_map(|start| all.map(|end| (start, end))) {
            let keys = Keys::between(start, end);
            for &key in &all[1..] {
                assert_eq!(
                    KeyRange::new(&keys.key, &keys.range_end).contains(key),
                    (start..end).contains(&key),
                    "{keys:?}"
                );
            }
        }
    }
}
