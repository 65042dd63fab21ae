//! Draws what a connection sends at once: requests of the grammar, or ones that are sized to meet a limit.

use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Acl, Create, Principal, SetData, Versioned};
use quorate_state::zookeeper::wire::{Read, Request, flags, watch};
use quorate_state::zookeeper::{Zxid, acl};

use super::expected::{LOGIN_OVERHEAD_BYTES, LOGINS_BYTES_MAX, READS_BETWEEN_WRITES_MAX, SHARE_BYTES};
use crate::dice::Dice;
use crate::zookeeper::check::requests::is_malformed;
use crate::zookeeper::grammar::{Grammar, log_in};
use crate::zookeeper::identities::{ALICE, SUBJECT};

/// The size of the frame of a reply to getData, beside the data.
pub const DATA_REPLY_BYTES: usize = 92;
/// The size of the frame of an event, beside the path.
const EVENT_BYTES: usize = 32;

pub fn create(path: &str, flags: i32, data_bytes: usize) -> Kind {
    let (data, acl) = (Some(vec![0; data_bytes].into()), vec![Acl::for_anyone(acl::ALL)]);
    Kind::Create(Create { path: path.to_owned(), data, acl, flags, ttl_ms: None })
}

fn delete(path: &str) -> Kind {
    Kind::Delete(Versioned { path: path.to_owned(), version: -1 })
}

pub fn draw_burst(dice: &mut Dice, grammar: &mut Grammar, seen: Zxid) -> Vec<Request> {
    match dice.below(100) {
        0..5 => {
            let data = Some(vec![0; dice.pick(&[1, SHARE_BYTES / 4 - DATA_REPLY_BYTES])].into());
            let write = Request::Step(Kind::SetData(SetData { path: "/".to_owned(), data, version: -1 }));
            let count = dice.pick(&[4, 5, 9, READS_BETWEEN_WRITES_MAX, READS_BETWEEN_WRITES_MAX + 1]);
            let read = if count < 10 { Read::Data("/".to_owned(), false) } else { Read::Ping };
            [vec![write.clone()], vec![read.into(); count], vec![write]].concat()
        }
        5..8 => {
            let length = dice.pick(&[SHARE_BYTES / 2, SHARE_BYTES / 2, SHARE_BYTES, SHARE_BYTES + 1]) - EVENT_BYTES;
            let path = "/".to_owned() + &"l".repeat(length - 1);
            vec![Request::Multi(vec![create(&path, flags::PERSISTENT, 0).into(), delete(&path).into()])]
        }
        8..12 => vec![Read::AddWatch { path: "/".to_owned(), mode: watch::MODE_RECURSIVE }.into()],
        12..14 => vec![log_in(ALICE)],
        // The grammar seldom leaves a container empty for long enough.
        14 | 15 => {
            let steps = [create("/box", flags::CONTAINER, 0), create("/box/x", flags::EPHEMERAL, 0), delete("/box/x")];
            steps.into_iter().take(2 + dice.below(2)).map(Request::Step).collect()
        }
        _ => {
            (0..dice.pick(&[1, 2, 4, 8])).map(|_| grammar.request(dice, seen)).filter(|it| !is_malformed(it)).collect()
        }
    }
}

/// The subject of a client's certificate, if it has one. A long one just leaves room for one login, or just does not.
pub fn draw_subject(dice: &mut Dice, others: &[Principal]) -> Option<Principal> {
    let ids = others.iter().map(|own| own.id.as_str()).chain([ALICE.id, SUBJECT]);
    let room = LOGINS_BYTES_MAX - ids.map(|id| id.len() + LOGIN_OVERHEAD_BYTES).sum::<usize>();
    let padding = dice.pick(&[None, None, None, None, Some(0), Some(0), Some(room), Some(room + 1)])?;
    Some(Principal::new("x509", SUBJECT.to_owned() + &"o".repeat(padding)))
}
