//! ZooKeeper's client protocol, in both directions.

mod handshake;
mod jute;
mod reply;
mod request;

pub use self::handshake::{ConnectResponse, Hello, PASSWORD_BYTES};
pub use self::jute::{Malformed, take_frame};
pub use self::reply::{Event, EventKind, Header, Reply, Stat};
pub use self::request::{MultiStep, Read, Request, SetWatches};

/// The opcodes of requests.
pub mod op {
    pub const CREATE: i32 = 1;
    pub const DELETE: i32 = 2;
    pub const EXISTS: i32 = 3;
    pub const GET_DATA: i32 = 4;
    pub const SET_DATA: i32 = 5;
    pub const GET_ACL: i32 = 6;
    pub const SET_ACL: i32 = 7;
    pub const GET_CHILDREN: i32 = 8;
    pub const SYNC: i32 = 9;
    pub const PING: i32 = 11;
    pub const GET_CHILDREN_WITH_STAT: i32 = 12;
    pub const CHECK: i32 = 13;
    pub const MULTI: i32 = 14;
    pub const CREATE_WITH_STAT: i32 = 15;
    pub const RECONFIG: i32 = 16;
    pub const CHECK_WATCHES: i32 = 17;
    pub const REMOVE_WATCHES: i32 = 18;
    pub const CREATE_CONTAINER: i32 = 19;
    pub const CREATE_TTL: i32 = 21;
    pub const MULTI_READ: i32 = 22;
    pub const AUTH: i32 = 100;
    pub const SET_WATCHES: i32 = 101;
    pub const SASL: i32 = 102;
    pub const GET_EPHEMERALS: i32 = 103;
    pub const COUNT_DESCENDANTS: i32 = 104;
    pub const SET_ALL_WATCHES: i32 = 105;
    pub const ADD_WATCH: i32 = 106;
    pub const WHO_AM_I: i32 = 107;
    pub const CLOSE_SESSION: i32 = -11;
    /// In a multi, marks a failed step or the end of the list.
    pub const ERROR: i32 = -1;
}

/// The reserved xids, which are outside the sequence of a client's requests.
pub mod xid {
    pub const EVENT: i32 = -1;
    pub const PING: i32 = -2;
    pub const AUTH: i32 = -4;
    pub const SET_WATCHES: i32 = -8;
}

/// The kinds of znode that can be created.
pub mod flags {
    pub const PERSISTENT: i32 = 0;
    pub const EPHEMERAL: i32 = 1;
    pub const SEQUENTIAL: i32 = 2;
    pub const EPHEMERAL_SEQUENTIAL: i32 = 3;
    pub const CONTAINER: i32 = 4;
    pub const TTL: i32 = 5;
    pub const TTL_SEQUENTIAL: i32 = 6;

    pub fn is_sequential(flags: i32) -> bool {
        [SEQUENTIAL, EPHEMERAL_SEQUENTIAL, TTL_SEQUENTIAL].contains(&flags)
    }
}

/// The modes of addWatch, and the watch kinds of checkWatches and removeWatches.
pub mod watch {
    pub const MODE_PERSISTENT: i32 = 0;
    pub const MODE_RECURSIVE: i32 = 1;

    pub const KIND_CHILDREN: i32 = 1;
    pub const KIND_DATA: i32 = 2;
    pub const KIND_ANY: i32 = 3;
    pub const KIND_PERSISTENT: i32 = 4;
    pub const KIND_RECURSIVE: i32 = 5;
}
