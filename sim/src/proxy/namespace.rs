//! Checks that a proxy moves every key and name of a call into its namespace and back, and changes nothing else.

use bytes::Bytes;
use prost::Message;
use quorate_state::error::ApiError;
use quorate_state::methods::*;
use quorate_state::proto::election::*;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::response_op::Response;
use quorate_state::proto::etcd::*;
use quorate_state::proto::lock::*;
use quorate_state::proto::mvcc::{Event, KeyValue};
use quorate_state::proxy::namespace::{OUTSIDE, passes};
use quorate_state::proxy::rewrite::Rewrite;

use crate::check::expect::require;
use crate::dice::Dice;

/// Each namespace, with the end of the range that holds it.
const NAMESPACES: [(&[u8], &[u8]); 4] = [(b"", b"\0"), (b"t/", b"t0"), (b"t\xff", b"u"), (b"\xff", b"\0")];

/// One side of a proxy. With the same dice, both sides draw the same message, each in its own form.
#[derive(Clone)]
struct Side {
    dice: Dice,
    prefix: &'static [u8],
    end: &'static [u8],
    allows_serializable: bool,
}

pub(crate) fn check(seed: u64) -> Result<(), String> {
    let mut dice = Dice::new(seed);
    for (prefix, end) in NAMESPACES {
        let rewrite = Rewrite { namespace: prefix.into(), orders_reads: dice.percent(50) };
        let inside = Side { dice: Dice::new(dice.roll()), prefix: b"", end: b"\0", allows_serializable: true };
        let outside = Side { prefix, end, allows_serializable: !rewrite.orders_reads, ..inside.clone() };
        let mut proxy = Proxy { rewrite, inside, outside };
        let outcome =
            proxy.check_calls().and_then(|()| proxy.check_watch()).and_then(|()| proxy.check_bounds(&mut dice));
        outcome.map_err(|problem| format!("{problem}, with {:?}", proxy.rewrite))?;
    }
    Ok(())
}

struct Proxy {
    rewrite: Rewrite,
    inside: Side,
    outside: Side,
}

fn encoded(message: impl Message) -> Bytes {
    message.encode_to_vec().into()
}

impl Proxy {
    fn check_call<In: Message, Out: Message>(
        &mut self,
        Method { path, .. }: Method<In, Out>,
        request: fn(&mut Side) -> In,
        response: fn(&mut Side) -> Out,
    ) -> Result<(), String> {
        require!(passes(path), "{path} is not passed on");
        let sent = self.rewrite.request(path, encoded(request(&mut self.inside)));
        require!(sent == Ok(encoded(request(&mut self.outside))), "a request of {path} became {sent:?}");
        let returned = self.rewrite.response(path, encoded(response(&mut self.outside)));
        require!(returned == Ok(encoded(response(&mut self.inside))), "a response of {path} became {returned:?}");
        Ok(())
    }

    fn check_calls(&mut self) -> Result<(), String> {
        let ask_leader = |side: &mut Side| LeaderRequest { name: side.key() };
        let leader = |side: &mut Side| LeaderResponse { header: None, kv: side.kvs().pop() };
        self.check_call(RANGE, Side::range, Side::found)?;
        self.check_call(RANGE_STREAM, Side::range, |side| RangeStreamResponse { range_response: Some(side.found()) })?;
        self.check_call(PUT, Side::put, Side::replaced)?;
        self.check_call(DELETE_RANGE, Side::delete, Side::deleted)?;
        self.check_call(TXN, Side::txn, Side::txn_response)?;
        self.check_call(
            LOCK,
            |side| LockRequest { name: side.key(), lease: 5 },
            |side| LockResponse { header: None, key: side.key() },
        )?;
        self.check_call(UNLOCK, |side| UnlockRequest { key: side.key() }, |_| UnlockResponse::default())?;
        self.check_call(
            CAMPAIGN,
            |side| CampaignRequest { name: side.key(), lease: 5, value: "t/v".into() },
            |side| CampaignResponse { header: None, leader: side.leader() },
        )?;
        self.check_call(
            PROCLAIM,
            |side| ProclaimRequest { leader: side.leader(), value: "t/v".into() },
            |_| ProclaimResponse::default(),
        )?;
        self.check_call(RESIGN, |side| ResignRequest { leader: side.leader() }, |_| ResignResponse::default())?;
        self.check_call(LEADER, ask_leader, leader)?;
        self.check_call(OBSERVE, ask_leader, leader)?;
        self.check_call(LEASE_TIME_TO_LIVE, |_| LeaseTimeToLiveRequest { id: 5, keys: true }, Side::lease)
    }

    fn check_watch(&mut self) -> Result<(), String> {
        let [mut create, expected] = [&mut self.inside, &mut self.outside].map(|side| WatchCreateRequest {
            key: side.key(),
            range_end: side.range_end(),
            ..Default::default()
        });
        // An empty key stands for the lowest one.
        if create.key == [0][..] {
            create.key.clear();
        }
        self.rewrite.watch(&mut create);
        require!(create == expected, "a watch became {create:?}");
        let [expected, mut response] = [&mut self.inside, &mut self.outside].map(|side| {
            let event = Event { kv: side.kvs().pop(), prev_kv: side.kvs().pop(), ..Event::default() };
            WatchResponse { events: vec![event], ..WatchResponse::default() }
        });
        self.rewrite.events(&mut response);
        require!(response == expected, "events became {response:?}");
        Ok(())
    }

    /// Checks that nothing reaches beyond the namespace, or shows a client the way around the proxy.
    fn check_bounds(&self, dice: &mut Dice) -> Result<(), String> {
        let (rewrite, is_confined) = (&self.rewrite, !self.rewrite.namespace.is_empty());
        let path =
            dice.pick(&[COMPACT.path, SNAPSHOT.path, LEASE_LEASES.path, HASH_KV.path, USER_ADD.path, APPLY.path]);
        require!(!passes(path), "{path} is passed on");
        let action = dice.below(4) as i32;
        let alarm = encoded(AlarmRequest { action, member_id: 1, alarm: 1 });
        let expected = if is_confined && action != 0 { Err(OUTSIDE) } else { Ok(alarm.clone()) };
        require!(rewrite.request(ALARM.path, alarm) == expected, "action {action} on an alarm is misjudged");
        let list = |member_id| {
            let header = Some(ResponseHeader { member_id, ..ResponseHeader::default() });
            encoded(MemberListResponse { header, members: vec![Member { id: 3, ..Member::default() }] })
        };
        let expected = list(if is_confined { 0 } else { 3 });
        require!(rewrite.response(MEMBER_LIST.path, list(3)) == Ok(expected), "a member list names the wrong sender");
        let path = dice.pick(&[RANGE.path, PUT.path, DELETE_RANGE.path, UNLOCK.path]);
        let is_refused = rewrite.request(path, Bytes::new()) == Err(ApiError::EmptyKey);
        require!(is_refused || !is_confined, "an empty key of {path} is taken for the namespace itself");
        Ok(())
    }
}

impl Side {
    fn key(&mut self) -> Bytes {
        [self.prefix, self.dice.pick(&[&b"\0"[..], b"a", b"t/a", b"\xff"])].concat().into()
    }

    fn range_end(&mut self) -> Bytes {
        self.dice.pick(&[Vec::new(), self.end.to_vec(), [self.prefix, b"z"].concat()]).into()
    }

    fn some<T>(&mut self, draw: impl Fn(&mut Self) -> T) -> Vec<T> {
        (0..self.dice.below(3)).map(|_| draw(self)).collect()
    }

    fn kvs(&mut self) -> Vec<KeyValue> {
        self.some(|side| KeyValue { key: side.key(), value: "t/v".into(), ..KeyValue::default() })
    }

    fn leader(&mut self) -> Option<LeaderKey> {
        Some(LeaderKey { name: self.key(), key: self.key(), rev: 4, lease: 5 })
    }

    fn lease(&mut self) -> LeaseTimeToLiveResponse {
        let of_another_tenant = (!self.prefix.is_empty()).then(|| "other".into());
        let keys = of_another_tenant.into_iter().chain(self.some(Self::key)).collect();
        LeaseTimeToLiveResponse { id: 5, keys, ..LeaseTimeToLiveResponse::default() }
    }

    fn range(&mut self) -> RangeRequest {
        let serializable = self.dice.percent(50) && self.allows_serializable;
        RangeRequest { key: self.key(), range_end: self.range_end(), serializable, ..RangeRequest::default() }
    }

    fn put(&mut self) -> PutRequest {
        PutRequest { key: self.key(), value: "t/v".into(), ..PutRequest::default() }
    }

    fn delete(&mut self) -> DeleteRangeRequest {
        DeleteRangeRequest { key: self.key(), range_end: self.range_end(), prev_kv: true }
    }

    fn txn(&mut self) -> TxnRequest {
        let operation = |side: &mut Self| RequestOp {
            request: Some(match side.dice.below(4) {
                0 => Request::RequestRange(side.range()),
                1 => Request::RequestPut(side.put()),
                2 => Request::RequestDeleteRange(side.delete()),
                _ => Request::RequestTxn(side.txn()),
            }),
        };
        let compare = self.some(|side| Compare { key: side.key(), range_end: side.range_end(), ..Compare::default() });
        TxnRequest { compare, success: self.some(operation), failure: self.some(operation) }
    }

    fn found(&mut self) -> RangeResponse {
        RangeResponse { kvs: self.kvs(), ..RangeResponse::default() }
    }

    fn replaced(&mut self) -> PutResponse {
        PutResponse { header: None, prev_kv: self.kvs().pop() }
    }

    fn deleted(&mut self) -> DeleteRangeResponse {
        DeleteRangeResponse { prev_kvs: self.kvs(), ..DeleteRangeResponse::default() }
    }

    fn txn_response(&mut self) -> TxnResponse {
        let responses = self.some(|side| ResponseOp {
            response: Some(match side.dice.below(4) {
                0 => Response::ResponseRange(side.found()),
                1 => Response::ResponsePut(side.replaced()),
                2 => Response::ResponseDeleteRange(side.deleted()),
                _ => Response::ResponseTxn(side.txn_response()),
            }),
        });
        TxnResponse { responses, ..TxnResponse::default() }
    }
}
