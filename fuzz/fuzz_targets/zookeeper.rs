//! Fuzzes the decoding of ZooKeeper frames, in both directions. Decoded requests then pass through a connection and
//! `apply`, and the resulting tree must survive a snapshot.

#![no_main]

use std::time::Duration;

use bytes::BytesMut;
use quorate_fuzz::snapshots::write_out;
use quorate_state::Store;
use quorate_state::command::Response;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command};
use quorate_state::proto::znode::command::Kind;
use quorate_state::proto::znode::{self, Connect};
use quorate_state::zookeeper::clients::{Clients, Input, ReceivedRequest, id_of};
use quorate_state::zookeeper::wire::{ConnectResponse, Event, Hello, Reply, Request, take_frame};

fn command(action: Action) -> Command {
    Command { action: Some(action), ..Command::default() }
}

fn for_znodes(kind: Kind) -> Command {
    command(Action::Znodes(znode::Command { kind: Some(kind) }))
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (mut store, mut clients) = (Store::default(), Clients::default());
    let connect = Connect { session: 1, is_new: true, timeout_ms: 60_000, ..Connect::default() };
    let Ok(Response::SessionConnected(link)) = store.apply(&for_znodes(Kind::Connect(connect)), true) else {
        panic!("a new session was refused")
    };
    clients.open(link, None, Vec::new(), store.znodes());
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
        for writes in clients.process(id_of(link), input, store.znodes()).proposals {
            store.apply(&for_znodes(Kind::Writes(writes)), true).ok();
            store
                .apply(&command(Action::ClockStep(ClockStep { elapsed_ms: 500, ..store.plan_step().0 })), false)
                .unwrap();
            clients.handle_updates(store.take_znode_updates(), store.znodes());
        }
    }
    let loaded = Store::load(&write_out(&mut store.freeze()).unwrap()).unwrap();
    assert_eq!((loaded.hash(), loaded.size_bytes()), (store.hash(), store.size_bytes()));
});
