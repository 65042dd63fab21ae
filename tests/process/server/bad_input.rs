//! Nothing that arrives on a port may crash a member, and what is refused changes nothing.

use bytes::{Buf, BufMut};
use prost::encoding::{DecodeContext, WireType};
use prost::{DecodeError, Message};
use quorate_log::proto::peer::refusal::Reason;
use quorate_log::proto::peer::{Done, Frame, Packet};
use quorate_state::methods;
use quorate_state::methods::{HASH_KV, Method, PUT, RANGE, TXN};
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{HashKvRequest, PutRequest, RangeRequest, RequestOp, TxnRequest};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::ports::Port;
use crate::support::requests::{assert_fails, key, pair, put};
use crate::support::wait::in_time;

/// Bytes that are sent as they are, in place of a message.
#[derive(Debug)]
struct Raw(Vec<u8>);

impl Message for Raw {
    fn encode_raw(&self, buffer: &mut impl BufMut) {
        buffer.put_slice(&self.0);
    }

    fn merge_field(&mut self, _: u32, _: WireType, _: &mut impl Buf, _: DecodeContext) -> Result<(), DecodeError> {
        unreachable!("it is only ever sent")
    }

    fn encoded_len(&self) -> usize {
        self.0.len()
    }

    fn clear(&mut self) {
        self.0.clear();
    }
}

/// Runs `abuse` on a new member, which must then have the same keys and term as before, and accept writes.
async fn assert_unharmed_by(abuse: impl AsyncFnOnce(&Member, &Connection)) {
    let mut member = Member::start_sole(&[]).await;
    let client = member.client().await;
    let revision = put(&client, "k", "v").await;
    let before = client.call(HASH_KV, HashKvRequest::default()).await.unwrap();
    abuse(&member, &client).await;
    assert_eq!(client.call(HASH_KV, HashKvRequest::default()).await.unwrap(), before);
    assert_eq!(put(&client, "k", "w").await, revision + 1);
    member.stop().await;
}

fn txn(requests: impl IntoIterator<Item = Request>) -> TxnRequest {
    let success = requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
    TxnRequest { success, ..TxnRequest::default() }
}

fn noise(random: &mut StdRng, length_max: usize) -> Vec<u8> {
    (0..random.random_range(1..length_max)).map(|_| random.random()).collect()
}

#[tokio::test]
async fn invalid_and_oversized_requests_get_etcds_errors() {
    assert_unharmed_by(async |_, client| {
        let invalid = |outcome: Result<(), _>, message| assert_fails(outcome, Code::InvalidArgument, message);
        let put = async |request| client.call(PUT, request).await.map(drop);
        invalid(put(pair("", "v")).await, "etcdserver: key is not provided");
        invalid(put(PutRequest { ignore_value: true, ..pair("k", "v") }).await, "etcdserver: value is provided");
        invalid(put(pair("k", vec![0; 1600 << 10])).await, "etcdserver: request is too large");
        let huge = pair("k", vec![0; 3 << 20]);
        let message = format!("grpc: received message larger than max ({} vs. 2097152)", huge.encoded_len());
        assert_fails(put(huge).await, Code::ResourceExhausted, &message);
        let unknown_target = RangeRequest { sort_target: 9, sort_order: 1, ..key("k") };
        invalid(client.call(RANGE, unknown_target).await.map(drop), "etcdserver: invalid sort option");

        let commit = async |request| client.call(TXN, request).await.map(drop);
        let write = |key: &str| Request::RequestPut(pair(key, ""));
        let nested = |depth| (0..depth).fold(txn([write("k")]), |inner, _| txn([Request::RequestTxn(inner)]));
        let too_many = "etcdserver: too many operations in txn request";
        invalid(commit(txn([write("k"), write("k")])).await, "etcdserver: duplicate key given in txn request");
        invalid(commit(txn((0..129).map(|number| write(&number.to_string())))).await, too_many);
        invalid(commit(nested(40)).await, too_many);
        assert_eq!(commit(nested(200)).await.unwrap_err().code(), Code::Internal);
        // The first write is valid, and must not survive the refusal of the second.
        let half_sound = txn([write("k"), Request::RequestPut(PutRequest { lease: 404, ..pair("other", "") })]);
        assert_fails(commit(half_sound).await, Code::NotFound, "etcdserver: requested lease not found");
    })
    .await;
}

#[tokio::test]
async fn messages_that_cannot_be_decoded_are_refused() {
    assert_unharmed_by(async |_, client| {
        let whole = pair("k", "cut short").encode_to_vec();
        let paths = [PUT.path, RANGE.path, TXN.path, methods::WATCH.path, methods::LEASE_KEEP_ALIVE.path];
        for path in paths {
            for bytes in [whole[..whole.len() - 1].to_vec(), vec![0xff; 11], vec![0], vec![0x7b; 100_000]] {
                let status = client.call(Method::<Raw, ()>::at(path), Raw(bytes)).await.unwrap_err();
                assert_eq!(status.code(), Code::Internal, "{path}: {status:?}");
            }
        }
        for count in [0, 2] {
            let requests = futures_util::stream::iter(vec![pair("k", "not one request"); count]);
            assert_eq!(client.stream(PUT, requests).await.unwrap_err().code(), Code::Internal);
        }
        let unknown = client.call(Method::<(), ()>::at("/etcdserverpb.KV/Unknown"), ()).await;
        assert_eq!(unknown.unwrap_err().code(), Code::Unimplemented);
    })
    .await;
}

#[tokio::test]
async fn garbage_on_either_port_ends_only_its_connection() {
    const HTTP2_OPENING: &[u8] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0";
    const OPENINGS: [&[u8]; 4] = [b"", b"\x16\x03\x01", b"POST /etcdserverpb.KV/Put HTTP/1.1\r\n", HTTP2_OPENING];
    async fn send(port: &Port, bytes: &[u8]) {
        let mut socket = tokio::net::TcpStream::connect(port.address()).await.unwrap();
        // The member may hang up at any point.
        socket.write_all(bytes).await.ok();
        socket.shutdown().await.ok();
        in_time("the member to hang up", socket.read_to_end(&mut Vec::new())).await.ok();
    }
    assert_unharmed_by(async |member, _| {
        let mut random = StdRng::seed_from_u64(1);
        for opening in OPENINGS.iter().cycle().take(100) {
            let bytes = [opening, noise(&mut random, 2000).as_slice()].concat();
            send(&member.client_port, &bytes).await;
            send(&member.peer_port, &bytes).await;
        }
    })
    .await;
}

#[tokio::test]
async fn the_peer_port_takes_only_frames_from_peers() {
    const DELIVER: Method<Packet, Done> = Method::at("/quorate.peer.Peer/Deliver");
    assert_unharmed_by(async |member, client| {
        let peer = Connection::open(&member.peer_port.url()).await.unwrap();
        let refusal = async |frame: Vec<u8>| {
            let status = peer.call(DELIVER, Packet { frame: frame.into() }).await.unwrap_err();
            assert_eq!(status.code(), Code::FailedPrecondition, "{status:?}");
            status.message().to_owned()
        };
        let mut random = StdRng::seed_from_u64(2);
        for _ in 0..200 {
            refusal(noise(&mut random, 100)).await;
        }
        let header = member.status().await.header.unwrap();
        let addressed =
            Frame { protocol: 1, cluster_id: header.cluster_id, from: 5, to: header.member_id, ..Frame::default() };
        for (frame, reason) in [
            (Frame { protocol: 99, ..addressed.clone() }, "peer protocol 99"),
            (Frame { cluster_id: 1, ..addressed.clone() }, "cluster ID mismatch"),
            (Frame { to: 6, ..addressed.clone() }, "the frame is for member 6"),
            (addressed.clone(), "malformed"),
        ] {
            assert_mentions(&refusal(frame.encode_to_vec()).await, &[reason]);
        }
        // An unknown peer's frame is dropped, and its stream stays open so that it can introduce itself.
        let refusal = Frame { body: Some(Reason::Removed(Done {}).into()), ..addressed };
        peer.call(DELIVER, Packet { frame: refusal.encode_to_vec().into() }).await.unwrap();

        // Neither port serves the other's calls.
        assert_eq!(peer.call(PUT, pair("k", "wrong port")).await.unwrap_err().code(), Code::Unimplemented);
        assert_eq!(client.call(DELIVER, Packet::default()).await.unwrap_err().code(), Code::Unimplemented);
    })
    .await;
}
