//! Tests of the wire format: any input is decoded or refused without a panic, and what is decoded round-trips.

use bytes::{Bytes, BytesMut};
use proptest::prelude::*;

use crate::testing::cases;
use crate::zookeeper::Code;
use crate::zookeeper::wire::{Event, Hello, Malformed, Reply, Request, take_frame, xid};

/// Random frame bodies, mostly of small numbers, which pass for lengths, flags and opcodes.
fn words() -> impl Strategy<Value = Vec<u8>> {
    let word = prop_oneof![8 => (-1..3_i32).prop_map(|n| n.to_be_bytes().to_vec()), 2 => Just(vec![0]), 1 => any::<[u8; 4]>().prop_map(Vec::from)];
    prop::collection::vec(word, 0..24).prop_map(|words| words.concat())
}

proptest! {
    #![proptest_config(cases(3000))]

    #[test]
    fn requests_and_replies_survive_the_round_trip(op in prop_oneof![0..23_i32, 100..109_i32], body in words()) {
        let frame = Bytes::from([&7_i32.to_be_bytes()[..], &op.to_be_bytes(), &body].concat());
        drop((Hello::decode(frame.clone()), Event::decode(frame.clone())));
        if let Ok((7, request)) = Request::decode(frame) {
            let mut encoded = Vec::new();
            request.encode(7, &mut encoded);
            let again = take_frame(&mut BytesMut::from(&encoded[..]), 1 << 20).unwrap().unwrap();
            let (_, again) = Request::decode(again).unwrap();
            prop_assert!(again == request || again.op() != op, "{again:?} was {request:?}");
        }
        if let Ok(reply) = Reply::decode(op, body.into()) {
            let mut encoded = Vec::new();
            Reply::encode(&Ok(reply.clone()), 7, 0, &mut encoded);
            prop_assert_eq!(Reply::decode(op, Bytes::from(encoded).slice(20..)), Ok(reply));
        }
    }
}

#[test]
fn a_frame_waits_for_all_its_bytes_and_claims_no_memory() {
    let mut buffer = BytesMut::from(&b"\0\0\0\x01a\0\x0f\xff\xffb"[..]);
    assert_eq!(take_frame(&mut buffer, 1 << 20), Ok(Some("a".into())));
    assert_eq!(take_frame(&mut buffer, 1 << 20), Ok(None));
    assert!(buffer.capacity() < 100);
    assert_eq!(take_frame(&mut buffer, 1000), Err(Malformed::Length(0xf_ffff)));
}

#[test]
fn reserved_xids_are_zookeepers_and_a_code_shows_its_meaning() {
    assert_eq!([xid::EVENT, xid::PING, xid::AUTH, xid::SET_WATCHES], [-1, -2, -4, -8]);
    assert_eq!(format!("{:?}, {}", Code::NO_NODE, Code(-999)), "-101 (there is no such znode), error -999");
}
