//! Fuzzes the decoding of ZooKeeper frames, in both directions. Decoded requests then pass through a connection and
//! `apply`, and the resulting tree must survive a snapshot.

#![no_main]

use std::time::Duration;

use bytes::BytesMut;
use quorate_state::proto::znode::command::Kind;
use quorate_state::proto::znode::{Command, Connect};
use quorate_state::zookeeper::Znodes;
use quorate_state::zookeeper::clients::{Clients, Input, ReceivedRequest, id_of};
use quorate_state::zookeeper::image::Loader;
use quorate_state::zookeeper::wire::{ConnectResponse, Event, Hello, Reply, Request, take_frame};

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut znodes, mut clients) = (Znodes::default(), Clients::default());
    let connect = Connect { session: 1, is_new: true, timeout_ms: 60_000, ..Connect::default() };
    let link = znodes.apply(&Command { kind: Some(Kind::Connect(connect)) }, true).unwrap().unwrap();
    clients.open(link, None, Vec::new(), &znodes);
    take_frame(&mut BytesMut::from(bytes), 1 << 20).ok();

    // Frames get a one-byte length here, which the fuzzer guesses much more easily than the real one.
    let mut rest = bytes::Bytes::copy_from_slice(bytes);
    while let Some(&length) = rest.first() {
        let frame = rest.split_to(rest.len().min(usize::from(length) + 1)).slice(1..);
        drop((Hello::decode(frame.clone()), ConnectResponse::decode(frame.clone()), Event::decode(frame.clone())));
        Reply::decode(length.into(), frame.clone()).ok();
        let Ok((xid, request)) = Request::decode(frame) else { continue };
        let received = vec![ReceivedRequest { xid, request, bytes: length.into(), at: Duration::ZERO }];
        let (now, wall_clock) = (Duration::ZERO, Duration::ZERO);
        let input = Input { received, has_synced: true, may_answer: true, super_digest: None, now, wall_clock };
        for writes in clients.process(id_of(link), input, &znodes).proposals {
            znodes.apply(&Command { kind: Some(Kind::Writes(writes)) }, true).ok();
            znodes.step(500, u64::MAX);
            clients.handle_updates(znodes.take_updates(), &znodes);
        }
    }
    let (mut image, mut loader) = (znodes.freeze(), Loader::default());
    std::iter::from_fn(|| image.next_rows()).for_each(|rows| loader.take(rows));
    let loaded = loader.finish().unwrap();
    assert_eq!((loaded.tree().hash(), loaded.size_bytes()), (znodes.tree().hash(), znodes.size_bytes()));
});
