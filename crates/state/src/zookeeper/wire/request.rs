//! What a client sends after the handshake.

use bytes::Bytes;

use super::jute::{Jute, Malformed, get, put, put_frame, record};
use super::{flags, op};
use crate::proto::znode::step::Kind;
use crate::proto::znode::{Create, SetAcl, SetData, Step, Versioned};
use crate::zookeeper::Zxid;

/// A request that a member answers locally. A `bool` beside a path says whether to set a watch.
#[derive(Clone, Debug, PartialEq)]
pub enum Read {
    Exists(String, bool),
    Data(String, bool),
    Children {
        path: String,
        watch: bool,
        with_stat: bool,
    },
    Acl(String),
    CountDescendants(String),
    /// Lists the session's ephemerals whose paths begin with this prefix.
    Ephemerals(String),
    WhoAmI,
    /// A multi-read, which can hold only `Data` and `Children` reads.
    Multi(Vec<Read>),
    Ping,
    SetWatches(Box<SetWatches>),
    AddWatch {
        path: String,
        mode: i32,
    },
    CheckWatches {
        path: String,
        kind: i32,
    },
    RemoveWatches {
        path: String,
        kind: i32,
    },
    Reconfig,
}

/// The watches that a client had on its last connection.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct SetWatches {
    pub seen: Zxid,
    pub data: Vec<String>,
    pub exists: Vec<String>,
    pub children: Vec<String>,
    pub persistent: Vec<String>,
    pub recursive: Vec<String>,
}

impl SetWatches {
    /// Whether there is no persistent watch, so that the older setWatches request, which every server knows, will do.
    fn are_all_one_shot(&self) -> bool {
        self.persistent.is_empty() && self.recursive.is_empty()
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct MultiStep {
    pub kind: Kind,
    /// Whether a plain create asks for the `Stat`, as create2 does. Container and TTL creates always get it.
    pub asks_for_stat: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Request {
    Read(Read),
    Step(Kind),
    CreateWithStat(Create),
    Multi(Vec<MultiStep>),
    CloseSession,
    Sync(String),
    Auth { scheme: String, secret: Bytes },
    Sasl,
    Unknown(i32),
}

record!(Versioned: path, version);
record!(SetData: path, data, version);
record!(SetAcl: path, acl, version);
record!(SetWatches: seen, data, exists, children, persistent, recursive);

impl From<Kind> for Step {
    fn from(kind: Kind) -> Self {
        Self { kind: Some(kind) }
    }
}

impl From<Kind> for MultiStep {
    fn from(kind: Kind) -> Self {
        Self { kind, asks_for_stat: false }
    }
}

impl MultiStep {
    pub fn op(&self) -> i32 {
        if self.asks_for_stat && self.kind.op() == op::CREATE { op::CREATE_WITH_STAT } else { self.kind.op() }
    }

    fn get(op: i32, input: &mut Bytes) -> Result<Self, Malformed> {
        let kind = Kind::get(op, input)?;
        Ok(Self { asks_for_stat: op != op::CREATE && kind.op() == op::CREATE, kind })
    }
}

impl From<Read> for Request {
    fn from(read: Read) -> Self {
        Self::Read(read)
    }
}

impl Kind {
    pub fn op(&self) -> i32 {
        match self {
            Self::Create(Create { ttl_ms: Some(_), .. }) => op::CREATE_TTL,
            Self::Create(Create { flags: flags::CONTAINER, .. }) => op::CREATE_CONTAINER,
            Self::Create(_) => op::CREATE,
            Self::Delete(_) => op::DELETE,
            Self::SetData(_) => op::SET_DATA,
            Self::SetAcl(_) => op::SET_ACL,
            Self::Check(_) => op::CHECK,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Create(create) => put_create(create, out),
            Self::Delete(versioned) | Self::Check(versioned) => versioned.put(out),
            Self::SetData(set) => set.put(out),
            Self::SetAcl(set) => set.put(out),
        }
    }

    /// Decodes one of the operations that a multi can hold.
    fn get(op: i32, input: &mut Bytes) -> Result<Self, Malformed> {
        Ok(match op {
            op::CREATE | op::CREATE_WITH_STAT | op::CREATE_CONTAINER | op::CREATE_TTL => {
                Self::Create(get_create(op, input)?)
            }
            op::DELETE => Self::Delete(get(input)?),
            op::SET_DATA => Self::SetData(get(input)?),
            op::CHECK => Self::Check(get(input)?),
            _ => return Err(Malformed::Invalid("a multi with an operation that does not belong in one")),
        })
    }
}

fn put_create(create: &Create, out: &mut Vec<u8>) {
    put!(out, create.path, create.data, create.acl, create.flags);
    create.ttl_ms.into_iter().for_each(|ttl_ms| put!(out, ttl_ms));
}

fn get_create(op: i32, input: &mut Bytes) -> Result<Create, Malformed> {
    let (path, data, acl, flags) = (get(input)?, get(input)?, get(input)?, get(input)?);
    Ok(Create { path, data, acl, flags, ttl_ms: (op == op::CREATE_TTL).then(|| get(input)).transpose()? })
}

/// Encodes a multi's items. Each follows a header of its opcode, a `done` flag and an error code. A final header with
/// `done` set ends the list.
pub(super) fn put_items<T>(
    items: &[T],
    out: &mut Vec<u8>,
    head: impl Fn(&T) -> (i32, i32),
    body: fn(&T, &mut Vec<u8>),
) {
    for item in items {
        let (op, code) = head(item);
        put!(out, op, false, code);
        body(item, out);
    }
    put!(out, op::ERROR, true, -1);
}

pub(super) fn get_items<T>(
    input: &mut Bytes,
    get_item: impl Fn(i32, &mut Bytes) -> Result<T, Malformed>,
) -> Result<Vec<T>, Malformed> {
    let mut items = Vec::new();
    loop {
        match (get(input)?, get(input)?, get::<i32>(input)?) {
            (_, true, _) => return Ok(items),
            (op, false, _) => items.push(get_item(op, input)?),
        }
    }
}

impl Read {
    pub fn op(&self) -> i32 {
        match self {
            Self::Exists(..) => op::EXISTS,
            Self::Data(..) => op::GET_DATA,
            Self::Children { with_stat: false, .. } => op::GET_CHILDREN,
            Self::Children { with_stat: true, .. } => op::GET_CHILDREN_WITH_STAT,
            Self::Acl(_) => op::GET_ACL,
            Self::CountDescendants(_) => op::COUNT_DESCENDANTS,
            Self::Ephemerals(_) => op::GET_EPHEMERALS,
            Self::WhoAmI => op::WHO_AM_I,
            Self::Multi(_) => op::MULTI_READ,
            Self::Ping => op::PING,
            Self::SetWatches(old) if old.are_all_one_shot() => op::SET_WATCHES,
            Self::SetWatches(_) => op::SET_ALL_WATCHES,
            Self::AddWatch { .. } => op::ADD_WATCH,
            Self::CheckWatches { .. } => op::CHECK_WATCHES,
            Self::RemoveWatches { .. } => op::REMOVE_WATCHES,
            Self::Reconfig => op::RECONFIG,
        }
    }

    fn put(&self, out: &mut Vec<u8>) {
        match self {
            Self::Exists(path, watch) | Self::Data(path, watch) | Self::Children { path, watch, .. } => {
                put!(out, *path, *watch);
            }
            Self::Acl(path) | Self::CountDescendants(path) | Self::Ephemerals(path) => path.put(out),
            Self::Multi(reads) => put_items(reads, out, |read| (read.op(), -1), Self::put),
            Self::SetWatches(old) if old.are_all_one_shot() => put!(out, old.seen, old.data, old.exists, old.children),
            Self::SetWatches(old) => old.put(out),
            Self::AddWatch { path, mode: number }
            | Self::CheckWatches { path, kind: number }
            | Self::RemoveWatches { path, kind: number } => put!(out, *path, *number),
            Self::Reconfig => put!(out, None::<Bytes>, None::<Bytes>, None::<Bytes>, -1_i64),
            Self::WhoAmI | Self::Ping => {}
        }
    }

    /// Decodes one step of a multi-read. As in ZooKeeper, its watch flag is ignored.
    fn get_in_multi(op: i32, input: &mut Bytes) -> Result<Self, Malformed> {
        match (op, get(input)?, get::<bool>(input)?) {
            (op::GET_DATA, path, _) => Ok(Self::Data(path, false)),
            (op::GET_CHILDREN, path, _) => Ok(Self::Children { path, watch: false, with_stat: false }),
            _ => Err(Malformed::Invalid("a multi-read with an operation that does not belong in one")),
        }
    }

    fn get(op: i32, input: &mut Bytes) -> Result<Option<Self>, Malformed> {
        Ok(Some(match op {
            op::EXISTS => Self::Exists(get(input)?, get(input)?),
            op::GET_DATA => Self::Data(get(input)?, get(input)?),
            op::GET_CHILDREN | op::GET_CHILDREN_WITH_STAT => {
                Self::Children { path: get(input)?, watch: get(input)?, with_stat: op != op::GET_CHILDREN }
            }
            op::GET_ACL => Self::Acl(get(input)?),
            op::COUNT_DESCENDANTS => Self::CountDescendants(get(input)?),
            op::GET_EPHEMERALS => Self::Ephemerals(get(input)?),
            op::WHO_AM_I => Self::WhoAmI,
            op::MULTI_READ => Self::Multi(get_items(input, Self::get_in_multi)?),
            op::PING => Self::Ping,
            op::SET_WATCHES => {
                let (seen, data, exists, children) = (get(input)?, get(input)?, get(input)?, get(input)?);
                Self::SetWatches(Box::new(SetWatches { seen, data, exists, children, ..SetWatches::default() }))
            }
            op::SET_ALL_WATCHES => Self::SetWatches(Box::new(get(input)?)),
            op::ADD_WATCH => Self::AddWatch { path: get(input)?, mode: get(input)? },
            op::CHECK_WATCHES => Self::CheckWatches { path: get(input)?, kind: get(input)? },
            op::REMOVE_WATCHES => Self::RemoveWatches { path: get(input)?, kind: get(input)? },
            op::RECONFIG => Self::Reconfig,
            _ => return Ok(None),
        }))
    }
}

impl Request {
    pub fn op(&self) -> i32 {
        match self {
            Self::Read(read) => read.op(),
            Self::Step(step) => step.op(),
            Self::CreateWithStat(_) => op::CREATE_WITH_STAT,
            Self::Multi(_) => op::MULTI,
            Self::CloseSession => op::CLOSE_SESSION,
            Self::Sync(_) => op::SYNC,
            Self::Auth { .. } => op::AUTH,
            Self::Sasl => op::SASL,
            Self::Unknown(op) => *op,
        }
    }

    pub fn encode(&self, xid: i32, out: &mut Vec<u8>) {
        put_frame(out, |out| {
            put!(out, xid, self.op());
            match self {
                Self::Read(read) => read.put(out),
                Self::Step(step) => step.put(out),
                Self::CreateWithStat(create) => put_create(create, out),
                Self::Multi(steps) => put_items(steps, out, |step| (step.op(), -1), |step, out| step.kind.put(out)),
                Self::Sync(path) => path.put(out),
                Self::Auth { scheme, secret } => put!(out, 0, *scheme, Some(secret.clone())),
                Self::Sasl => put!(out, Some(Bytes::new())),
                Self::CloseSession | Self::Unknown(_) => {}
            }
        });
    }

    /// Decodes a frame into its xid and its request.
    pub fn decode(mut frame: Bytes) -> Result<(i32, Self), Malformed> {
        let input = &mut frame;
        let (xid, op) = (get(input)?, get(input)?);
        let request = match op {
            op::CREATE | op::CREATE_TTL | op::DELETE | op::SET_DATA => Self::Step(Kind::get(op, input)?),
            op::CREATE_WITH_STAT | op::CREATE_CONTAINER => Self::CreateWithStat(get_create(op, input)?),
            op::SET_ACL => Self::Step(Kind::SetAcl(get(input)?)),
            op::MULTI => Self::Multi(get_items(input, MultiStep::get)?),
            op::CLOSE_SESSION => Self::CloseSession,
            op::SYNC => Self::Sync(get(input)?),
            op::AUTH => {
                let (_kind, scheme, secret): (i32, _, Option<_>) = (get(input)?, get(input)?, get(input)?);
                Self::Auth { scheme, secret: secret.unwrap_or_default() }
            }
            op::SASL => Self::Sasl,
            op => Read::get(op, input)?.map_or(Self::Unknown(op), Self::Read),
        };
        // As in ZooKeeper, a plain create with the container flag makes a persistent znode.
        Ok(match request {
            Self::Step(Kind::Create(create)) if op == op::CREATE && create.flags == flags::CONTAINER => {
                (xid, Self::Step(Kind::Create(Create { flags: flags::PERSISTENT, ..create })))
            }
            request => (xid, request),
        })
    }
}
