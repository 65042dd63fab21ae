//! The messages generated from `proto/`.

#![allow(clippy::all)]

pub use self::quorate::{peer, raft, store};
pub use self::{etcdserverpb as etcd, mvccpb as mvcc};

pub mod authpb {
    include!(concat!(env!("OUT_DIR"), "/authpb.rs"));
}

pub mod etcdserverpb {
    include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));
}

pub mod mvccpb {
    include!(concat!(env!("OUT_DIR"), "/mvccpb.rs"));
}

mod quorate {
    pub mod peer {
        include!(concat!(env!("OUT_DIR"), "/quorate.peer.rs"));
    }

    pub mod raft {
        include!(concat!(env!("OUT_DIR"), "/quorate.raft.rs"));
    }

    pub mod store {
        include!(concat!(env!("OUT_DIR"), "/quorate.store.rs"));
    }
}
