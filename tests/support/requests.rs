//! Short ways to make common requests.

use bytes::Bytes;
use quorate_state::keys::key_range::prefix_end;
use quorate_state::methods::{Method, PUT, RANGE, WATCH};
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::etcd::{PutRequest, RangeRequest, WatchCreateRequest, WatchRequest, WatchResponse};
use quorate_state::proto::mvcc::KeyValue;
use tokio::sync::mpsc;
use tonic::{Code, Status, Streaming};

use super::connection::Connection;
use super::wait::in_time;

pub fn bytes(text: impl AsRef<[u8]>) -> Bytes {
    Bytes::copy_from_slice(text.as_ref())
}

pub fn key(key: &str) -> RangeRequest {
    RangeRequest { key: bytes(key), ..RangeRequest::default() }
}

pub fn prefix(prefix: &str) -> RangeRequest {
    RangeRequest { range_end: prefix_end(prefix.as_bytes()).into(), ..key(prefix) }
}

pub fn pair(key: &str, value: impl AsRef<[u8]>) -> PutRequest {
    PutRequest { key: bytes(key), value: bytes(value), ..PutRequest::default() }
}

/// Puts a key, and returns the revision of the write.
pub async fn put(client: &Connection, key: &str, value: impl AsRef<[u8]>) -> i64 {
    client.call(PUT, pair(key, value)).await.unwrap().header.unwrap().revision
}

pub async fn get(client: &Connection, name: &str) -> Option<Bytes> {
    client.call(RANGE, key(name)).await.unwrap().kvs.pop().map(|kv| kv.value)
}

#[track_caller]
pub fn assert_fails<T>(outcome: Result<T, Status>, code: Code, message: &str) {
    let Err(status) = outcome else { panic!("expected {message:?}, but the call succeeded") };
    assert_eq!((status.code(), status.message()), (code, message));
}

/// A call that streams both ways.
pub struct Duplex<In, Out> {
    requests: mpsc::UnboundedSender<In>,
    responses: Streaming<Out>,
}

impl<In: prost::Message + 'static, Out: prost::Message + Default + 'static> Duplex<In, Out> {
    /// Opens the call with a first request, since etcd sends no headers before its first response.
    pub async fn open(client: &Connection, method: Method<In, Out>, first: In) -> Result<Self, Status> {
        let (requests, mut queue) = mpsc::unbounded_channel();
        requests.send(first).unwrap();
        let queue = futures_util::stream::poll_fn(move |context| queue.poll_recv(context));
        Ok(Self { requests, responses: in_time("a stream to open", client.stream(method, queue)).await? })
    }

    pub fn send(&self, request: In) {
        self.requests.send(request).expect("the stream is open");
    }

    pub async fn next(&mut self) -> Result<Out, Status> {
        Ok(in_time("a response", self.responses.message()).await?.expect("the stream ends only with an error"))
    }
}

pub type WatchStream = Duplex<WatchRequest, WatchResponse>;

impl WatchStream {
    /// Watches the prefix `start`, and returns once the watch has been created.
    pub async fn of_prefix(client: &Connection, start: &str) -> Result<Self, Status> {
        let RangeRequest { key, range_end, .. } = prefix(start);
        let create = RequestUnion::CreateRequest(WatchCreateRequest { key, range_end, ..Default::default() });
        let mut stream = Self::open(client, WATCH, WatchRequest { request_union: Some(create) }).await?;
        let response = stream.next().await?;
        assert!(response.created && !response.canceled, "{response:?}");
        Ok(stream)
    }

    pub async fn changes_through(&mut self, revision: i64) -> Vec<KeyValue> {
        let mut changes = Vec::<KeyValue>::new();
        while changes.last().is_none_or(|last| last.mod_revision < revision) {
            let response = self.next().await.unwrap();
            assert!(!response.canceled, "{response:?}");
            changes.extend(response.events.into_iter().map(|event| event.kv.unwrap()));
        }
        changes
    }
}
