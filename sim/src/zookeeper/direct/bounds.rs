//! Sends requests of drawn sizes on either side of the bounds on one request, and on one turn of a connection.

use std::time::Duration;

use quorate_log::memory::budgets::Budgets;
use quorate_state::Store;
use quorate_state::proto::znode::step::Kind;
use quorate_state::proto::znode::{Acl, Connect, Link, Principal, SetAcl, Versioned, command};
use quorate_state::zookeeper::clients::{Clients, Input, Limits, Output, ReceivedRequest, id_of};
use quorate_state::zookeeper::wire::{Header, Read, Reply, Request, flags};
use quorate_state::zookeeper::{Code, acl};

use super::bursts::{DATA_REPLY_BYTES, create};
use super::frames::split_frames;
use super::{UNLIMITED, Verdict, apply, same};
use crate::dice::Dice;

const LINK: Link = Link { session: 1, epoch: 1 };
const ACL_ENTRIES_MAX: usize = 1024;
const COMPARISONS_MAX: usize = 1 << 20;
const MULTI_READ_BYTES_MAX: usize = 32 << 20;
const NAME_OVERHEAD_BYTES: usize = 32;
/// A turn ends once it has this much output, or has examined `TURN_WORK` znodes and ACL entries.
const TURN_BYTES: usize = 256 << 10;
const TURN_WORK: usize = 20_000;

/// A member with one connection.
struct Member {
    store: Store,
    clients: Clients,
    logins: usize,
}

pub fn check(seed: u64) -> Verdict {
    let dice = &mut Dice::new(seed);
    let memory_bytes = dice.roll() >> dice.within(24..40);
    let limits = Limits::for_member(Budgets { memory_bytes, ..Budgets::FULL });
    let documented = [(memory_bytes / 16).min(1 << 30), (memory_bytes / 32).min(256 << 20)];
    same("the memory for watches and events", [limits.watches_bytes as u64, limits.event_bytes as u64], documented)?;

    let mut member = Member { store: Store::default(), clients: Clients::default(), logins: dice.pick(&[32, 50, 64]) };
    let connect = Connect { session: LINK.session, is_new: true, ..Connect::default() };
    apply(&mut member.store, command::Kind::Connect(connect), UNLIMITED).map_err(|error| error.to_string())?;
    let principals = (0..member.logins).map(|number| Principal::new("x509", format!("CN={number}")));
    member.clients.open(LINK, None, principals.collect(), member.store.znodes());
    member.check_turn(dice)?;
    // This one moves many megabytes.
    if dice.percent(6) {
        member.check_large_multi_read(dice)?;
    }
    member.check_long_acl(dice)
}

impl Member {
    fn turn(&mut self, requests: Vec<Request>) -> Output {
        let now = Duration::ZERO;
        let received =
            requests.into_iter().map(|request| ReceivedRequest { xid: 1, request, bytes: 0, at: now }).collect();
        let input = Input { received, has_synced: false, may_answer: true, super_digest: None, now, wall_clock: now };
        self.clients.process(id_of(LINK), input, self.store.znodes())
    }

    fn call(&mut self, request: Request) -> Result<Reply, Code> {
        let (op, mut step) = (request.op(), self.turn(vec![request]));
        if let Some(writes) = step.proposals.pop() {
            apply(&mut self.store, command::Kind::Writes(writes), UNLIMITED).expect("the write is next");
            self.clients.handle_updates(self.store.take_znode_updates(), self.store.znodes());
            step = self.turn(Vec::new());
        }
        let mut frame = bytes::Bytes::from(step.output).slice(4..);
        match Header::take(&mut frame).expect("there is a reply").code {
            0 => Ok(Reply::decode(op, frame).expect("the reply is sound")),
            code => Err(Code(code)),
        }
    }

    fn create(&mut self, path: &str, flags: i32, data_bytes: usize) -> Verdict {
        self.call(Request::Step(create(path, flags, data_bytes))).map(drop).map_err(|code| code.to_string())
    }

    /// The position of the first step of a multi that exceeds a bound.
    fn first_refused(&mut self, multi: Request) -> Result<Option<usize>, String> {
        match self.call(multi) {
            Ok(Reply::Multi(steps)) => Ok(steps.iter().position(|step| *step == Err(Code::QUOTA_EXCEEDED))),
            other => Err(format!("a multi is answered with {other:?}")),
        }
    }

    /// A long pipeline of reads is cut into turns, so that it neither holds up commands nor fills the memory.
    fn check_turn(&mut self, dice: &mut Dice) -> Verdict {
        let (children, reply_bytes) = (dice.pick(&[25, 32, 37]), dice.pick(&[4096, 5000, 70_000]));
        self.create("/p", flags::PERSISTENT, reply_bytes - DATA_REPLY_BYTES)?;
        (0..children).try_for_each(|_| self.create("/p/", flags::EPHEMERAL_SEQUENTIAL, 0))?;
        let (read, per_turn) = dice.pick(&[
            (Read::Data("/p".to_owned(), false), TURN_BYTES.div_ceil(reply_bytes)),
            (Read::Exists("/p".to_owned(), false), TURN_WORK.div_ceil(self.logins)),
            (Read::CountDescendants("/p".to_owned()), TURN_WORK.div_ceil(self.logins + children)),
            (Read::Ephemerals("/none".to_owned()), TURN_WORK.div_ceil(children)),
        ]);
        let turns = [vec![read.clone().into(); per_turn + 2], Vec::new()].map(|requests| self.turn(requests));
        let turns = turns.map(|step| (split_frames(&step.output).len(), step.has_more));
        same(format!("the turns for {read:?}"), turns, [(per_turn, true), (2, false)])
    }

    fn check_large_multi_read(&mut self, dice: &mut Dice) -> Verdict {
        let step_bytes = 16 << 10;
        self.create("/large", flags::PERSISTENT, step_bytes)?;
        self.create(&format!("/large/{}", "n".repeat(step_bytes - NAME_OVERHEAD_BYTES)), flags::PERSISTENT, 0)?;
        let (path, fitting) = ("/large".to_owned(), MULTI_READ_BYTES_MAX / step_bytes);
        let (data, names) = (Read::Data(path.clone(), false), Read::Children { path, watch: false, with_stat: false });
        let reads = (0..fitting + 2).map(|_| if dice.percent(3) { names.clone() } else { data.clone() }).collect();
        same("the first read beyond the size of a multi", self.first_refused(Read::Multi(reads).into())?, Some(fitting))
    }

    fn check_long_acl(&mut self, dice: &mut Dice) -> Verdict {
        let set = |acl| Request::Step(Kind::SetAcl(SetAcl { path: "/p".to_owned(), acl, version: -1 }));
        // Bits above the five permissions make entries differ.
        let entry = |number: usize, scheme, id| Acl::new(acl::ALL + 32 * number as i32, scheme, id);
        let expanded = |length: usize| {
            let plain = (0..length % self.logins + self.logins).map(|number| entry(number, "world", "anyone"));
            Vec::from_iter(plain.chain((1..length / self.logins).map(|number| entry(number, "auth", ""))))
        };
        let (repeated, longest) = (ACL_ENTRIES_MAX + dice.below(2), dice.pick(&[1000, ACL_ENTRIES_MAX]));
        let acls = [
            (repeated, vec![Acl::for_anyone(acl::ALL); repeated]),
            (ACL_ENTRIES_MAX + 1, expanded(ACL_ENTRIES_MAX + 1)),
            (longest, expanded(longest)),
        ];
        for (length, acl) in acls {
            let refusal = (length > ACL_ENTRIES_MAX).then_some(Code::INVALID_ACL);
            same(format!("the refusal of an ACL of {length} entries"), self.call(set(acl)).err(), refusal)?;
        }
        let fitting = COMPARISONS_MAX.div_ceil(longest * self.logins);
        let check = Kind::Check(Versioned { path: "/p".to_owned(), version: -1 });
        let read = Read::Children { path: "/p".to_owned(), watch: false, with_stat: false };
        [Request::Multi(vec![check.into(); fitting + 2]), Read::Multi(vec![read; fitting + 2]).into()]
            .into_iter()
            .try_for_each(|multi| {
                same("the first step beyond the comparisons", self.first_refused(multi)?, Some(fitting))
            })
    }
}
