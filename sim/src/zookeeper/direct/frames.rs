//! Checks the wire format against a second encoder, and with frames that arrive in pieces, are cut short or too long.

use bytes::{Bytes, BytesMut};
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Acl, Create};
use quorate_state::zookeeper::wire::{
    ConnectResponse, Event, Hello, Malformed, Read, Reply, Request, flags, take_frame,
};

use super::{Verdict, same};
use crate::dice::Dice;
use crate::zookeeper::check::requests::is_malformed;
use crate::zookeeper::grammar::Grammar;
use crate::zookeeper::limits::FRAME_BYTES_MAX;

const REQUESTS: usize = 120;

/// An encoder of ZooKeeper's records that shares nothing with the members'.
#[derive(Default)]
struct Fields {
    bytes: Vec<u8>,
    /// The length to write for an empty string or list. Some clients write -1, which is null.
    empty: i32,
}

impl Fields {
    fn raw(mut self, bytes: &[u8]) -> Self {
        self.bytes.extend(bytes);
        self
    }

    fn int(self, number: i32) -> Self {
        self.raw(&number.to_be_bytes())
    }

    fn long(self, number: i64) -> Self {
        self.raw(&number.to_be_bytes())
    }

    fn flag(self, flag: bool) -> Self {
        self.raw(&[flag.into()])
    }

    fn buffer(self, bytes: Option<&[u8]>) -> Self {
        self.int(bytes.map_or(-1, |bytes| bytes.len() as i32)).raw(bytes.unwrap_or_default())
    }

    fn length(self, length: usize) -> Self {
        let written = if length == 0 { self.empty } else { length as i32 };
        self.int(written)
    }

    fn text(self, text: &str) -> Self {
        self.length(text.len()).raw(text.as_bytes())
    }

    fn acl(self, acl: &[Acl]) -> Self {
        acl.iter().fold(self.length(acl.len()), |out, it| out.int(it.permissions).text(&it.scheme).text(&it.id))
    }

    fn multi<T>(self, items: &[T], op: fn(&T) -> i32, body: fn(Self, &T) -> Self) -> Self {
        let out = items.iter().fold(self, |out, item| body(out.int(op(item)).flag(false).int(-1), item));
        out.int(-1).flag(true).int(-1)
    }

    fn step(self, step: &Kind) -> Self {
        match step {
            Kind::Create(Create { path, data, acl, flags, ttl_ms }) => {
                ttl_ms.iter().copied().fold(self.text(path).buffer(data.as_deref()).acl(acl).int(*flags), Self::long)
            }
            Kind::Delete(it) | Kind::Check(it) => self.text(&it.path).int(it.version),
            Kind::SetData(it) => self.text(&it.path).buffer(it.data.as_deref()).int(it.version),
            Kind::SetAcl(it) => self.text(&it.path).acl(&it.acl).int(it.version),
        }
    }

    fn read(self, read: &Read) -> Self {
        match read {
            Read::Exists(path, watch) | Read::Data(path, watch) | Read::Children { path, watch, .. } => {
                self.text(path).flag(*watch)
            }
            Read::Acl(path) | Read::CountDescendants(path) | Read::Ephemerals(path) => self.text(path),
            Read::AddWatch { path, mode } => self.text(path).int(*mode),
            Read::CheckWatches { path, kind } | Read::RemoveWatches { path, kind } => self.text(path).int(*kind),
            Read::Multi(reads) => self.multi(reads, Read::op, Self::read),
            Read::SetWatches(old) => {
                let lists = [&old.data, &old.exists, &old.children, &old.persistent, &old.recursive];
                let lists = &lists[..if old.persistent.len() + old.recursive.len() == 0 { 3 } else { 5 }];
                let put = |out: Self, paths: &&Vec<String>| {
                    paths.iter().fold(out.length(paths.len()), |out, it| out.text(it))
                };
                lists.iter().fold(self.long(old.seen), put)
            }
            Read::Reconfig => self.buffer(None).buffer(None).buffer(None).long(-1),
            Read::WhoAmI | Read::Ping => self,
        }
    }

    fn request(self, xid: i32, request: &Request) -> Self {
        let out = self.int(xid).int(if *request == Request::CloseSession { -11 } else { request.op() });
        match request {
            Request::Read(read) => out.read(read),
            Request::Step(step) => out.step(step),
            Request::CreateWithStat(create) => out.step(&Kind::Create(create.clone())),
            Request::Multi(steps) => out.multi(steps, |step| step.op(), |out, step| out.step(&step.kind)),
            Request::Sync(path) => out.text(path),
            Request::Auth { scheme, secret } => out.int(0).text(scheme).buffer(Some(secret)),
            Request::Sasl => out.buffer(Some(&[])),
            Request::CloseSession | Request::Unknown(_) => out,
        }
    }

    fn frame(self) -> Vec<u8> {
        Self::default().buffer(Some(&self.bytes)).bytes
    }
}

pub fn event_frame(event: &Event) -> Vec<u8> {
    Fields::default().int(-1).long(-1).int(0).int(event.kind as i32).int(3).text(&event.path).frame()
}

pub fn split_frames(output: &[u8]) -> Vec<Bytes> {
    let mut buffer = BytesMut::from(output);
    std::iter::from_fn(|| take_frame(&mut buffer, usize::MAX).ok()?).collect()
}

pub fn check(dice: &mut Dice) -> Verdict {
    let (mut grammar, mut bodies) = (Grammar::new(0, 50), Vec::new());
    for _ in 0..REQUESTS {
        let (xid, request, mut encoded) = (dice.roll() as i32, grammar.request(dice, 99), Vec::new());
        request.encode(xid, &mut encoded);
        same("the encoding", &encoded, &Fields::default().request(xid, &request).frame())?;
        let body = Bytes::from(encoded).slice(4..);
        check_request(dice, xid, &request, &body).map_err(|problem| format!("{problem}, for {request:?}"))?;
        bodies.push(body);
    }
    check_stream(dice, &bodies)?;
    check_handshake(dice)
}

fn check_request(dice: &mut Dice, xid: i32, request: &Request, body: &Bytes) -> Verdict {
    let decoded = Request::decode(body.clone());
    same("malformed", decoded.is_err() || body.len() > FRAME_BYTES_MAX, is_malformed(request))?;
    let with_empty = |empty| Fields { empty, ..Fields::default() }.request(xid, request).bytes;
    same("with nulls", &Request::decode(with_empty(-1).into()), &decoded)?;
    if with_empty(-2) != *body {
        same("a negative length is refused", Request::decode(with_empty(-2).into()).is_err(), true)?;
    }
    // The fields of a request that is always refused are not read.
    if decoded.is_ok() && !matches!(request, Request::Sasl | Request::Read(Read::Reconfig)) {
        same("cut short", Request::decode(body.slice(..dice.below(body.len()))), Err(Malformed::Short))?;
    }
    if let Request::CreateWithStat(create) = request {
        // As in ZooKeeper, the oldest create, with opcode 1, knows no containers.
        let plain = Fields::default().int(xid).int(1).step(&Kind::Create(create.clone())).bytes;
        let flags = if create.flags == flags::CONTAINER { flags::PERSISTENT } else { create.flags };
        let expected = Request::Step(Kind::Create(Create { flags, ..create.clone() }));
        same("as a plain create", Request::decode(plain.into()), Ok((xid, expected)))?;
    }
    // No decoder may panic on a damaged frame.
    let (mut damaged, at) = (body.to_vec(), dice.below(body.len() - 3));
    damaged[at..at + 4].copy_from_slice(&dice.pick(&[i32::MIN, -2, -1, 0, 1, 200, i32::MAX]).to_be_bytes());
    let damaged = Bytes::from(damaged);
    drop((Reply::decode(request.op(), damaged.slice(8..)), Event::decode(damaged.clone())));
    drop((Hello::decode(damaged.clone()), Request::decode(damaged)));
    Ok(())
}

/// A frame is taken as soon as it is whole. One beyond the limit is refused as soon as its length has arrived.
fn check_stream(dice: &mut Dice, bodies: &[Bytes]) -> Verdict {
    let (mut buffer, mut arrived) = (BytesMut::new(), 0);
    let stream = bodies.iter().fold(Fields::default(), |out, body| out.buffer(Some(body))).bytes;
    let mut start = 0;
    for body in bodies {
        let end = start + 4 + body.len();
        loop {
            let refusal = (arrived >= start + 4).then_some(Malformed::Length(body.len() as u32));
            same("the refusal of a long frame", take_frame(&mut buffer, body.len() - 1).err(), refusal)?;
            same("the frame taken", take_frame(&mut buffer, body.len()), Ok((arrived >= end).then(|| body.clone())))?;
            if arrived >= end {
                break;
            }
            let next = dice.pick(&[arrived + 1, arrived + 30, end - 1, end]).min(stream.len());
            buffer.extend(&stream[arrived..next]);
            arrived = next;
        }
        start = end;
    }
    Ok(())
}

fn check_handshake(dice: &mut Dice) -> Verdict {
    let (last_zxid_seen, timeout_ms, session) = (dice.roll() as i64, dice.roll() as i32, dice.roll() as i64);
    let (password, flag) = (Bytes::from(dice.roll().to_string()), dice.pick(&[None, Some(false), Some(true)]));
    let rest =
        |out: Fields| flag.into_iter().fold(out.int(timeout_ms).long(session).buffer(Some(&password)), Fields::flag);
    let (asked, answered) = (rest(Fields::default().int(0).long(last_zxid_seen)), rest(Fields::default().int(0)));
    let hello = Hello { last_zxid_seen, timeout_ms, session, password: password.clone(), accepts_read_only: flag };
    let welcome = ConnectResponse { timeout_ms, session, password: password.clone(), is_read_only: flag };
    same("a hello is decoded", Hello::decode(asked.bytes.clone().into()) == Ok(hello.clone()), true)?;
    same("its answer is decoded", ConnectResponse::decode(answered.bytes.clone().into()) == Ok(welcome.clone()), true)?;
    let refusal = Fields::default().int(0).int(0).long(0).buffer(Some(&[0; 16]));
    let (refusal, mut encoded) = (flag.into_iter().fold(refusal, |out, _| out.flag(false)), Vec::new());
    hello.encode(&mut encoded);
    [welcome, hello.refusal()].iter().for_each(|response| response.encode(&mut encoded));
    same("the frames of a handshake", encoded, [asked, answered, refusal].map(Fields::frame).concat())
}
