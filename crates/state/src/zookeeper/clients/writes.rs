//! Converts a request into a write for the log, and the write's outcome into the reply.

use crate::proto::znode::step::Kind;
use crate::proto::znode::{Create, Write};
use crate::zookeeper::wire::{MultiStep, Reply, Request, flags, op};
use crate::zookeeper::{Code, Done, Outcome};

/// What a reply needs to know of its request.
pub struct RequestShape {
    /// The opcode of each step.
    ops: Vec<i32>,
    is_multi: bool,
}

pub fn is_write(request: &Request) -> bool {
    matches!(request, Request::Step(_) | Request::CreateWithStat(_) | Request::Multi(_) | Request::CloseSession)
}

pub fn into_write(request: Request) -> (Write, RequestShape) {
    let (op, closes_session) = (request.op(), request == Request::CloseSession);
    let (steps, shape) = match request {
        Request::Step(step) => (vec![step], None),
        Request::CreateWithStat(create) => (vec![Kind::Create(create)], None),
        Request::Multi(steps) => {
            let op_of = |step: &MultiStep| match step.kind {
                Kind::Create(Create { flags: flags::TTL | flags::TTL_SEQUENTIAL, ttl_ms: None, .. }) => op::ERROR,
                _ => step.op(),
            };
            let ops = steps.iter().map(op_of).collect();
            (steps.into_iter().map(|step| step.kind).collect(), Some(RequestShape { ops, is_multi: true }))
        }
        _ => (Vec::new(), None),
    };
    let write = Write { steps: steps.into_iter().map(Into::into).collect(), closes_session };
    (write, shape.unwrap_or_else(|| RequestShape { ops: vec![op], is_multi: false }))
}

/// The reply to one successful step, with the opcode that labels it in a multi's reply.
fn reply_to_step(op: i32, Done { key, stat }: Done) -> (i32, Reply) {
    match op {
        op::CREATE => (op, Reply::Path(key.path().to_owned())),
        op::CREATE_WITH_STAT | op::CREATE_CONTAINER | op::CREATE_TTL => {
            (op::CREATE_WITH_STAT, Reply::Created(key.path().to_owned(), stat))
        }
        op::SET_DATA | op::SET_ACL => (op, Reply::Stat(stat)),
        _ => (op, Reply::Empty),
    }
}

impl RequestShape {
    pub fn reply(self, outcome: Outcome) -> Result<Reply, Code> {
        let Self { ops, is_multi } = self;
        match outcome {
            Ok(steps) => {
                let mut replies = ops.into_iter().zip(steps).map(|(op, done)| reply_to_step(op, done));
                Ok(if is_multi {
                    Reply::Multi(replies.map(Ok).collect())
                } else {
                    replies.next().map_or(Reply::Empty, |one| one.1)
                })
            }
            // A create that lacks its TTL fails the multi as a whole, as in ZooKeeper.
            Err((culprit, _)) if ops.get(culprit) == Some(&op::ERROR) => Err(Code::MARSHALLING),
            Err((culprit, code)) if is_multi => {
                let code_of = |at: usize| match at.cmp(&culprit) {
                    std::cmp::Ordering::Less => Code::ROLLED_BACK,
                    std::cmp::Ordering::Equal => code,
                    std::cmp::Ordering::Greater => Code::NOT_TRIED,
                };
                Ok(Reply::Multi((0..ops.len()).map(|at| Err(code_of(at))).collect()))
            }
            Err((_, code)) => Err(code),
        }
    }
}
