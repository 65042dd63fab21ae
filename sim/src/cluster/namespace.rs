//! Sends drawn requests through a proxy whose namespace is their common prefix.
//!
//! The prefix is taken off each request and put back on each response, so the checkers judge the call like any other.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use prost::Message;
use quorate_remote::link::{self, CallMetadata};
use quorate_remote::proxy::{Config, Proxy};
use quorate_remote::{Client, Settings};
use quorate_state::methods::{self, Method};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::{RequestOp, TxnRequest};
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proxy::rewrite::Rewrite;

use super::link::{SimLink, client_url};
use crate::env::Host;
use crate::env::runtime::Sim;
use crate::journal::{self, Path};
use crate::workload::{Answer, Call, DRAWN_PREFIX, Failure};

/// The request as a client inside the namespace would make it, if such a client can.
pub fn seen_from_inside(call: &Call) -> Option<Request> {
    let mut request = match call.clone() {
        Call::Range(range) => Request::RequestRange(range),
        Call::Put(put) => Request::RequestPut(put),
        Call::Delete(delete) => Request::RequestDeleteRange(delete),
        Call::Txn(txn) => Request::RequestTxn(txn),
        _ => return None,
    };
    strip_request(&mut request).map(|()| request)
}

fn strip_request(request: &mut Request) -> Option<()> {
    match request {
        Request::RequestRange(range) => strip_span(&mut range.key, &mut range.range_end),
        Request::RequestPut(put) => strip_key(&mut put.key),
        Request::RequestDeleteRange(delete) => strip_span(&mut delete.key, &mut delete.range_end),
        Request::RequestTxn(TxnRequest { compare, success, failure }) => {
            compare.iter_mut().try_for_each(|compare| strip_span(&mut compare.key, &mut compare.range_end))?;
            success.iter_mut().chain(failure).flat_map(|RequestOp { request }| request).try_for_each(strip_request)
        }
    }
}

pub(super) fn strip_span(key: &mut Bytes, range_end: &mut Bytes) -> Option<()> {
    match range_end[..] {
        [] => {}
        // Inside, a range to the end of the namespace is open-ended.
        [end] if end == DRAWN_PREFIX[0] + 1 => *range_end = vec![0].into(),
        _ => strip_key(range_end)?,
    }
    strip_key(key)
}

fn strip_key(key: &mut Bytes) -> Option<()> {
    *key = key.slice_ref(key.strip_prefix(DRAWN_PREFIX).filter(|rest| !rest.is_empty())?);
    Some(())
}

/// Makes the call through a new proxy in front of that one member.
pub async fn call(host: Host, token: Option<Arc<str>>, request: Request) -> Result<Answer, Failure> {
    let mut response = match request {
        Request::RequestRange(range) => Response::ResponseRange(pass(host, token, methods::RANGE, range).await?),
        Request::RequestPut(put) => Response::ResponsePut(pass(host, token, methods::PUT, put).await?),
        Request::RequestDeleteRange(delete) => {
            Response::ResponseDeleteRange(pass(host, token, methods::DELETE_RANGE, delete).await?)
        }
        Request::RequestTxn(txn) => Response::ResponseTxn(pass(host, token, methods::TXN, txn).await?),
    };
    journal::reach(Path::CalledInNamespace);
    add_prefix(&mut response);
    Ok(match response {
        Response::ResponseRange(range) => Answer::Range(range),
        Response::ResponsePut(put) => Answer::Put(put),
        Response::ResponseDeleteRange(delete) => Answer::Delete(delete),
        Response::ResponseTxn(txn) => Answer::Txn(txn),
    })
}

pub(super) fn add_prefix_to_key(kv: &mut KeyValue) {
    kv.key = [DRAWN_PREFIX, &kv.key].concat().into();
}

fn add_prefix(response: &mut Response) {
    match response {
        Response::ResponseRange(range) => range.kvs.iter_mut().for_each(add_prefix_to_key),
        Response::ResponsePut(put) => put.prev_kv.iter_mut().for_each(add_prefix_to_key),
        Response::ResponseDeleteRange(delete) => delete.prev_kvs.iter_mut().for_each(add_prefix_to_key),
        Response::ResponseTxn(txn) => txn.responses.iter_mut().flat_map(|each| &mut each.response).for_each(add_prefix),
    }
}

async fn pass<In: Message, Out: Message + Default>(
    host: Host,
    token: Option<Arc<str>>,
    method: Method<In, Out>,
    request: In,
) -> Result<Out, Failure> {
    let settings = Settings { learns_members: false, ..Settings::default() };
    let client = Client::<Sim>::new(Arc::new(SimLink), vec![client_url(host)], settings).expect("there is a host");
    let rewrite = Rewrite { namespace: DRAWN_PREFIX.into(), ..Rewrite::default() };
    let head = CallMetadata { path: method.path, token, needs_leader: false };
    let proxy = Proxy::new(client, Config { rewrite, ..Config::default() });
    let mut responses = proxy.call(head, stream::iter([request.encode_to_vec().into()]).boxed());
    match responses.next().await.expect("a call has a response or an error") {
        Ok(encoded) => Ok(Out::decode(encoded).expect("the proxy sends sound messages")),
        Err(link::Failure::Status { code, message }) => Err(Failure::from_status(code, message)),
        Err(link::Failure::NotSent(_)) => Err(Failure::Refused("connection refused".to_owned())),
        Err(link::Failure::Broken(reason)) => Err(Failure::Unknown(reason)),
    }
}
