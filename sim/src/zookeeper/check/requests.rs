//! What a request means apart from the tree: the write that it logs, the form of its reply, and whether it is refused.

use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Create, Principal, Write};
use quorate_state::zookeeper::Code;
use quorate_state::zookeeper::wire::{Read, Reply, Request, flags, op};

use super::model::Verdict;
use crate::zookeeper::limits::FRAME_BYTES_MAX;

pub fn write_of(request: &Request) -> Option<Write> {
    let steps = match request {
        Request::Step(step) => vec![step.clone()],
        Request::CreateWithStat(create) => vec![Kind::Create(create.clone())],
        Request::Multi(steps) => steps.iter().map(|step| step.kind.clone()).collect(),
        Request::CloseSession => Vec::new(),
        _ => return None,
    };
    Some(Write {
        steps: steps.into_iter().map(Into::into).collect(),
        closes_session: *request == Request::CloseSession,
    })
}

/// Whether the request is too long, or a multi with a step that does not belong. The member closes without a reply.
pub fn is_malformed(request: &Request) -> bool {
    match request {
        Request::Step(Kind::SetData(set)) => set.data.as_ref().is_some_and(|data| data.len() >= FRAME_BYTES_MAX),
        Request::Multi(steps) => steps.iter().any(|step| matches!(step.kind, Kind::SetAcl(_))),
        Request::Read(Read::Multi(reads)) => {
            !reads.iter().all(|read| matches!(read, Read::Data(..) | Read::Children { with_stat: false, .. }))
        }
        _ => false,
    }
}

/// The error that the member must send for this request before it closes the connection, if any.
pub fn refusal_of(request: &Request, principals: &[Principal]) -> Option<Code> {
    match request {
        Request::Auth { scheme, .. } if scheme == "digest" || scheme == "ip" => None,
        Request::Auth { scheme, .. } if scheme == "x509" && principals.iter().any(|own| own.scheme == "x509") => None,
        Request::Auth { .. } | Request::Sasl => Some(Code::AUTH_FAILED),
        Request::Unknown(_) => Some(Code::UNIMPLEMENTED),
        _ => None,
    }
}

pub fn reply_to_write(request: &Request, verdict: Verdict) -> Result<Reply, Code> {
    match (request, verdict) {
        (Request::Multi(steps), Ok(replies)) => {
            let shown = steps.iter().zip(replies).map(|(step, reply)| as_asked(&step.kind, step.asks_for_stat, reply));
            Ok(Reply::Multi(shown.map(Ok).collect()))
        }
        (Request::Multi(steps), Err((culprit, _))) if lacks_its_ttl(&steps[culprit].kind) => Err(Code::MARSHALLING),
        (Request::Multi(steps), Err((culprit, code))) => {
            let mut codes = vec![Err(Code::ROLLED_BACK); culprit];
            codes.push(Err(code));
            codes.resize(steps.len(), Err(Code::NOT_TRIED));
            Ok(Reply::Multi(codes))
        }
        (Request::Step(step), Ok(mut replies)) => Ok(as_asked(step, false, replies.remove(0)).1),
        (Request::CreateWithStat(_), Ok(mut replies)) => Ok(replies.remove(0).1),
        (_, Ok(_)) => Ok(Reply::Empty),
        (_, Err((_, code))) => Err(code),
    }
}

/// ZooKeeper fails to read the TTL of such a step, and so fails the multi as a whole.
fn lacks_its_ttl(step: &Kind) -> bool {
    matches!(step, Kind::Create(Create { flags: flags::TTL | flags::TTL_SEQUENTIAL, ttl_ms: None, .. }))
}

/// Drops the Stat from a create's reply, unless the request asked for it or the znode is a container or has a TTL.
fn as_asked(step: &Kind, asks_for_stat: bool, reply: (i32, Reply)) -> (i32, Reply) {
    match (step, reply) {
        (Kind::Create(create), (_, Reply::Created(path, _)))
            if !asks_for_stat && create.flags != flags::CONTAINER && create.ttl_ms.is_none() =>
        {
            (op::CREATE, Reply::Path(path))
        }
        (_, reply) => reply,
    }
}
