//! What a server sends after the handshake.

use bytes::Bytes;

use super::jute::{Jute, Malformed, get, put, put_frame, record};
use super::request::{get_items, put_items};
use super::{op, xid};
use crate::proto::znode::{Acl, Principal};
use crate::zookeeper::{Code, SessionId, Zxid};

/// The session state that every event reports: SyncConnected.
const CONNECTED: i32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub czxid: Zxid,
    pub mzxid: Zxid,
    pub ctime_ms: i64,
    pub mtime_ms: i64,
    pub version: i32,
    pub child_version: i32,
    pub acl_version: i32,
    pub owner: SessionId,
    pub data_bytes: i32,
    pub children: i32,
    pub pzxid: Zxid,
}
record!(Stat: czxid, mzxid, ctime_ms, mtime_ms, version, child_version, acl_version, owner, data_bytes, children, pzxid);

/// The header of every reply and watch event.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub xid: i32,
    pub zxid: Zxid,
    pub code: i32,
}
record!(Header: xid, zxid, code);

impl Header {
    /// Reads the header off the front of `frame`, and leaves the body.
    pub fn take(frame: &mut Bytes) -> Result<Self, Malformed> {
        get(frame)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum EventKind {
    Created = 1,
    Deleted = 2,
    DataChanged = 3,
    ChildrenChanged = 4,
}

/// A watch event.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Event {
    pub kind: EventKind,
    pub path: String,
}

impl Event {
    pub fn encode(&self, out: &mut Vec<u8>) {
        let header = Header { xid: xid::EVENT, zxid: -1, code: 0 };
        put_frame(out, |out| put!(out, header, self.kind as i32, CONNECTED, self.path));
    }

    /// Decodes an event from the part of its frame after the header.
    pub fn decode(mut body: Bytes) -> Result<Self, Malformed> {
        let kinds = [EventKind::Created, EventKind::Deleted, EventKind::DataChanged, EventKind::ChildrenChanged];
        let (number, _state, path): (i32, i32, _) = (get(&mut body)?, get(&mut body)?, get(&mut body)?);
        let kind = kinds.into_iter().find(|&kind| kind as i32 == number);
        Ok(Self { kind: kind.ok_or(Malformed::Invalid("an unknown kind of event"))?, path })
    }
}

#[derive(Clone, Debug, PartialEq)]
pub enum Reply {
    Empty,
    Path(String),
    Created(String, Stat),
    Stat(Stat),
    Data(Option<Bytes>, Stat),
    /// Names of children, or whole paths of ephemerals.
    Names(Vec<String>),
    Children(Vec<String>, Stat),
    Acl(Vec<Acl>, Stat),
    Number(i32),
    Principals(Vec<Principal>),
    /// The result of each step: its opcode and reply, or its error code.
    Multi(Vec<Result<(i32, Reply), Code>>),
}

impl Reply {
    pub fn encode(outcome: &Result<Self, Code>, xid: i32, zxid: Zxid, out: &mut Vec<u8>) {
        put_frame(out, |out| {
            put!(out, Header { xid, zxid, code: outcome.as_ref().err().map_or(0, |code| code.0) });
            outcome.iter().for_each(|reply| reply.put(out));
        });
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Empty => {}
            Self::Path(path) => path.put(out),
            Self::Created(path, stat) => put!(out, *path, *stat),
            Self::Stat(stat) => stat.put(out),
            Self::Data(data, stat) => put!(out, *data, *stat),
            Self::Names(names) => names.put(out),
            Self::Children(names, stat) => put!(out, *names, *stat),
            Self::Acl(acl, stat) => put!(out, *acl, *stat),
            Self::Number(number) => number.put(out),
            Self::Principals(principals) => principals.put(out),
            Self::Multi(steps) => put_items(
                steps,
                out,
                |step| step.as_ref().map_or_else(|code| (op::ERROR, code.0), |&(op, _)| (op, 0)),
                |step, out| match step {
                    Ok((_, reply)) => reply.put(out),
                    Err(code) => code.0.put(out),
                },
            ),
        }
    }

    /// Decodes the body of a successful reply. `op` is the opcode of the request that it answers.
    pub fn decode(op: i32, mut body: Bytes) -> Result<Self, Malformed> {
        let get_step = |op, input: &mut Bytes| match op {
            op::ERROR => Ok(Err(Code(get(input)?))),
            op => Ok(Ok((op, Self::get(op, input)?))),
        };
        let reply = match op {
            op::MULTI | op::MULTI_READ => Self::Multi(get_items(&mut body, get_step)?),
            op => Self::get(op, &mut body)?,
        };
        if body.is_empty() { Ok(reply) } else { Err(Malformed::Invalid("bytes beyond its last field")) }
    }

    fn get(op: i32, input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(match op {
            op::CREATE | op::SYNC => Self::Path(get(input)?),
            op::CREATE_WITH_STAT | op::CREATE_CONTAINER | op::CREATE_TTL => Self::Created(get(input)?, get(input)?),
            op::EXISTS | op::SET_DATA | op::SET_ACL => Self::Stat(get(input)?),
            op::GET_DATA => Self::Data(get(input)?, get(input)?),
            op::GET_CHILDREN | op::GET_EPHEMERALS => Self::Names(get(input)?),
            op::GET_CHILDREN_WITH_STAT => Self::Children(get(input)?, get(input)?),
            op::GET_ACL => Self::Acl(get(input)?, get(input)?),
            op::COUNT_DESCENDANTS | op::ADD_WATCH => Self::Number(get(input)?),
            op::WHO_AM_I => Self::Principals(get(input)?),
            _ => Self::Empty,
        })
    }
}
