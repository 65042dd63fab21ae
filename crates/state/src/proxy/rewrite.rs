//! What the proxy changes in requests, and changes back in responses.

use bytes::Bytes;
use prost::Message;

use super::namespace::OUTSIDE;
use crate::error::ApiError;
use crate::keys::key_range::prefix_end;
use crate::methods;
use crate::methods::Method;
use crate::proto::election::{LeaderKey, LeaderResponse};
use crate::proto::etcd::alarm_request::AlarmAction;
use crate::proto::etcd::request_op::Request;
use crate::proto::etcd::response_op::Response;
use crate::proto::etcd::{
    DeleteRangeRequest, RangeRequest, RangeResponse, TxnRequest, TxnResponse, WatchCreateRequest, WatchResponse,
};
use crate::proto::mvcc::KeyValue;

/// The settings by which the proxy rewrites requests and responses.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Rewrite {
    /// The prefix that is added to every key.
    pub namespace: Bytes,
    /// Whether serializable reads are made linearizable, so that none goes back in time after a change of member.
    pub orders_reads: bool,
}

fn edit<M: Message + Default>(
    bytes: Bytes,
    change: impl FnOnce(&mut M) -> Result<(), ApiError>,
) -> Result<Bytes, ApiError> {
    let mut message = M::decode(bytes).or(Err(ApiError::Invalid("the proxy cannot read the message")))?;
    change(&mut message)?;
    Ok(message.encode_to_vec().into())
}

/// An encoded message, which is rewritten by whichever chained call names its method.
struct MessageRewriter<'a> {
    path: &'a str,
    outcome: Result<Bytes, ApiError>,
}

impl MessageRewriter<'_> {
    fn request<In: Message + Default, Out>(
        self,
        method: Method<In, Out>,
        change: impl FnOnce(&mut In) -> Result<(), ApiError>,
    ) -> Self {
        if self.path != method.path {
            return self;
        }
        Self { outcome: self.outcome.and_then(|bytes| edit(bytes, change)), ..self }
    }

    fn response<In, Out: Message + Default>(self, method: Method<In, Out>, change: impl FnOnce(&mut Out)) -> Self {
        self.request(Method::<Out, In>::at(method.path), |response| {
            change(response);
            Ok(())
        })
    }
}

impl Rewrite {
    pub fn request(&self, path: &str, request: Bytes) -> Result<Bytes, ApiError> {
        if *self == Self::default() {
            return Ok(request);
        }
        let name = |name: &mut Bytes| {
            *name = self.inside(name);
            Ok(())
        };
        let leader = |leader: &mut Option<LeaderKey>| {
            leader.iter_mut().try_for_each(|leader| name(&mut leader.name).and(self.key(&mut leader.key)))
        };
        MessageRewriter { path, outcome: Ok(request) }
            .request(methods::RANGE, |range| self.range(range))
            .request(methods::RANGE_STREAM, |range| self.range(range))
            .request(methods::PUT, |put| self.key(&mut put.key))
            .request(methods::DELETE_RANGE, |delete| self.delete(delete))
            .request(methods::TXN, |txn| self.txn(txn))
            .request(methods::LOCK, |lock| name(&mut lock.name))
            .request(methods::UNLOCK, |unlock| self.key(&mut unlock.key))
            .request(methods::CAMPAIGN, |campaign| name(&mut campaign.name))
            .request(methods::PROCLAIM, |proclaim| leader(&mut proclaim.leader))
            .request(methods::RESIGN, |resign| leader(&mut resign.leader))
            .request(methods::LEADER, |ask| name(&mut ask.name))
            .request(methods::OBSERVE, |ask| name(&mut ask.name))
            .request(methods::ALARM, |alarm| {
                let only_lists = alarm.action == i32::from(AlarmAction::Get);
                if only_lists || self.namespace.is_empty() { Ok(()) } else { Err(OUTSIDE) }
            })
            .outcome
    }

    pub fn response(&self, path: &str, response: Bytes) -> Result<Bytes, ApiError> {
        if self.namespace.is_empty() {
            return Ok(response);
        }
        let range = |range: &mut RangeResponse| self.strip_all(&mut range.kvs);
        let leader = |leader: &mut LeaderResponse| self.strip_all(&mut leader.kv);
        MessageRewriter { path, outcome: Ok(response) }
            .response(methods::RANGE, range)
            .response(methods::RANGE_STREAM, |piece| piece.range_response.iter_mut().for_each(range))
            .response(methods::PUT, |put| self.strip_all(&mut put.prev_kv))
            .response(methods::DELETE_RANGE, |delete| self.strip_all(&mut delete.prev_kvs))
            .response(methods::TXN, |txn| self.strip_txn(txn))
            .response(methods::LEASE_TIME_TO_LIVE, |lease| {
                lease.keys.retain(|key| key.starts_with(&self.namespace));
                lease.keys.iter_mut().for_each(|key| self.strip(key));
            })
            .response(methods::LOCK, |lock| self.strip(&mut lock.key))
            .response(methods::CAMPAIGN, |won| {
                let names = won.leader.iter_mut().flat_map(|leader| [&mut leader.name, &mut leader.key]);
                names.for_each(|name| self.strip(name));
            })
            .response(methods::LEADER, leader)
            .response(methods::OBSERVE, leader)
            // Quorate's client trusts a member list only from a listed member,
            // so a zero id keeps it from bypassing the proxy.
            .response(methods::MEMBER_LIST, |list| list.header.iter_mut().for_each(|header| header.member_id = 0))
            .outcome
            .or(Err(ApiError::Unavailable("the proxy cannot read the member's response")))
    }

    pub fn watch(&self, create: &mut WatchCreateRequest) {
        create.key = self.inside(create.keys().start);
        self.range_end(&mut create.range_end);
    }

    pub fn events(&self, response: &mut WatchResponse) {
        self.strip_all(response.events.iter_mut().flat_map(|event| event.kv.iter_mut().chain(&mut event.prev_kv)));
    }

    /// Prefixes `key` with the namespace. The result is always a copy, and so keeps no network buffer alive.
    pub fn inside(&self, key: &[u8]) -> Bytes {
        [&self.namespace, key].concat().into()
    }

    fn key(&self, key: &mut Bytes) -> Result<(), ApiError> {
        if key.is_empty() {
            return Err(ApiError::EmptyKey);
        }
        *key = self.inside(key);
        Ok(())
    }

    fn range_end(&self, end: &mut Bytes) {
        *end = match end[..] {
            [] => Bytes::new(),
            [0] => prefix_end(&self.namespace).into(),
            _ => self.inside(end),
        };
    }

    fn range(&self, range: &mut RangeRequest) -> Result<(), ApiError> {
        range.serializable &= !self.orders_reads;
        self.range_end(&mut range.range_end);
        self.key(&mut range.key)
    }

    fn delete(&self, delete: &mut DeleteRangeRequest) -> Result<(), ApiError> {
        self.range_end(&mut delete.range_end);
        self.key(&mut delete.key)
    }

    /// Rewrites a transaction recursively. The protobuf decoder has already limited its depth.
    fn txn(&self, txn: &mut TxnRequest) -> Result<(), ApiError> {
        for compare in &mut txn.compare {
            self.range_end(&mut compare.range_end);
            self.key(&mut compare.key)?;
        }
        let operations = txn.success.iter_mut().chain(&mut txn.failure);
        operations.filter_map(|operation| operation.request.as_mut()).try_for_each(|request| match request {
            Request::RequestRange(range) => self.range(range),
            Request::RequestPut(put) => self.key(&mut put.key),
            Request::RequestDeleteRange(delete) => self.delete(delete),
            Request::RequestTxn(txn) => self.txn(txn),
        })
    }

    fn strip(&self, key: &mut Bytes) {
        if key.starts_with(&self.namespace) {
            *key = key.slice(self.namespace.len()..);
        }
    }

    fn strip_all<'a>(&self, kvs: impl IntoIterator<Item = &'a mut KeyValue>) {
        kvs.into_iter().for_each(|kv| self.strip(&mut kv.key));
    }

    fn strip_txn(&self, txn: &mut TxnResponse) {
        for response in txn.responses.iter_mut().filter_map(|operation| operation.response.as_mut()) {
            match response {
                Response::ResponseRange(range) => self.strip_all(&mut range.kvs),
                Response::ResponsePut(put) => self.strip_all(&mut put.prev_kv),
                Response::ResponseDeleteRange(delete) => self.strip_all(&mut delete.prev_kvs),
                Response::ResponseTxn(txn) => self.strip_txn(txn),
            }
        }
    }
}
