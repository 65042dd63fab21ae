//! The messages generated from `proto/`.

#![allow(clippy::all)]

pub mod peer {
    include!(concat!(env!("OUT_DIR"), "/quorate.peer.rs"));
}

pub mod raft {
    include!(concat!(env!("OUT_DIR"), "/quorate.raft.rs"));
}
