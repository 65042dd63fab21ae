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

/// One key or a range of them. Text and bytes convert to the one key.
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

    /// From `start` up to, but not including, `end`.
    pub fn between(start: impl AsRef<[u8]>, end: impl AsRef<[u8]>) -> Self {
        let key = if start.as_ref().is_empty() { owned([0]) } else { owned(start) };
        // On the wire these two ends mean "one key" and "no end". Here nothing lies before them.
        Self { range_end: if matches!(end.as_ref(), [] | [0]) { key.clone() } else { owned(end) }, key }.guarded()
    }

    /// An empty range from the lowest key would read as "all keys".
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

/// A read of some keys. It is linearizable, and in the order of the keys.
#[derive(Clone, Debug)]
#[must_use]
pub struct Query(pub(super) RangeRequest);

impl Query {
    /// All of `keys`, as they are now.
    pub fn new(keys: impl Into<Keys>) -> Self {
        let Keys { key, range_end } = keys.into();
        Self(RangeRequest { key, range_end, ..RangeRequest::default() })
    }

    /// As they were at `revision`.
    pub fn at(self, revision: i64) -> Self {
        Self(RangeRequest { revision, ..self.0 })
    }

    /// No more than the first `count`. Zero means all.
    pub fn limit(self, count: u32) -> Self {
        Self(RangeRequest { limit: count.into(), ..self.0 })
    }

    /// With empty values.
    pub fn keys_only(self) -> Self {
        Self(RangeRequest { keys_only: true, ..self.0 })
    }
}

impl From<Keys> for Query {
    fn from(keys: Keys) -> Self {
        Self::new(keys)
    }
}

/// A key as it is stored.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyValue {
    /// Never empty.
    pub key: Bytes,
    /// Any bytes.
    pub value: Bytes,
    /// When it was made.
    pub create_revision: i64,
    /// When it last changed.
    pub mod_revision: i64,
    /// Counts its writes since it was made.
    pub version: i64,
    /// The lease with which it will end, or zero.
    pub lease: i64,
}

fn key_value(mvcc::KeyValue { key, value, create_revision, mod_revision, version, lease }: mvcc::KeyValue) -> KeyValue {
    KeyValue { key, value, create_revision, mod_revision, version, lease }
}

/// The answer to a [`Query`].
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Listing {
    /// The cluster's revision when it was read. To follow the keys, watch from the next one.
    pub revision: i64,
    /// What was found.
    pub kvs: Vec<KeyValue>,
    /// How many keys there are, whatever the limit.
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
    /// The key after the change. Of a deleted one, only `key` and `mod_revision` are set.
    pub kv: KeyValue,
    /// Whether it was deleted, or its lease ended.
    pub deleted: bool,
}

/// Gives every change once and in order. When a member fails it goes on with another, however long that takes.
pub struct Watch {
    responses: quorate_remote::watch::Watch,
    failure: Option<Error>,
}

impl Watch {
    /// The changes of one or more whole revisions. Nothing is missed if the call is dropped. An error is final.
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
    /// One key, if it is there.
    pub async fn get(&self, key: impl AsRef<[u8]>) -> Result<Option<KeyValue>, Error> {
        Ok(self.list(Query::new(key)).await?.kvs.pop())
    }

    /// Takes [`Keys`] or a [`Query`].
    pub async fn list(&self, query: impl Into<Query>) -> Result<Listing, Error> {
        self.0.read(methods::RANGE, query.into().0).await.map(listing)
    }

    /// Returns the revision of the write.
    pub async fn put(&self, key: impl AsRef<[u8]>, value: impl AsRef<[u8]>) -> Result<i64, Error> {
        self.store(put(key, value, None)).await
    }

    /// Like [`put`](Self::put), for a key that ends with `lease`.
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

    /// Returns how many keys there were.
    pub async fn delete(&self, keys: impl Into<Keys>) -> Result<i64, Error> {
        Ok(self.0.write(methods::DELETE_RANGE, keys.into().deletion()).await?.deleted)
    }

    /// It sees every change that is made after it has returned, and may see some from just before.
    pub async fn watch(&self, keys: impl Into<Keys>) -> Result<Watch, Error> {
        self.watch_from(keys, 0).await
    }

    /// It begins with the changes of `revision`.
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
