//! Draws each kind of frame between members, with at most one flaw. Exactly those without a flaw are well formed.

use std::time::Duration;

use quorate_log::peers::frame::transmission_time;
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::member_change::Change;
use quorate_log::proto::peer::{
    Append, Entries, FetchBlocks, FetchEntries, Frame, Hello, Holdings, MemberChange, Reply, Request, RequestVote,
    RequestVoteReply, SnapshotChunk, SnapshotInstall, StoredSnapshot, TransferLeader, reply, request,
};
use quorate_log::proto::raft::entry::Payload;
use quorate_log::proto::raft::{Entry, LogEnd, LogId, MemberInfo, Membership, Vote};
use quorate_log::versions::{PROTOCOL, PROTOCOL_MIN};

use crate::check::expect::same;
use crate::dice::Dice;

const SENDER: u64 = 3;
const BOUND: u64 = LogId::COUNT_MAX;

struct Draft<'a> {
    dice: &'a mut Dice,
    flaw: Option<&'static str>,
}

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    for _ in 0..400 {
        let mut draft = Draft { dice, flaw: None };
        let body = draft.body();
        let frame = Frame { from: SENDER, body: draft.required(body), ..Frame::default() };
        same(("a frame is well formed", draft.flaw, &frame), frame.is_well_formed(), draft.flaw.is_none())?;
    }
    for protocol in 0..PROTOCOL + 3 {
        let protocol_min = dice.below(protocol as usize + 1) as u32;
        let mut spoken = if protocol_min == 0 { protocol..=protocol } else { protocol_min..=protocol };
        let is_shared = spoken.any(|version| (PROTOCOL_MIN..=PROTOCOL).contains(&version));
        let frame = Frame { protocol, protocol_min, ..Frame::default() };
        same(("a version is shared", protocol_min, protocol), frame.is_compatible(), is_shared)?;
    }
    let seconds = dice.below(100);
    same("the time at 64 KiB/s", transmission_time(seconds * (64 << 10)), Duration::from_secs(seconds as u64))
}

impl Draft<'_> {
    /// Decides whether the frame gets this flaw.
    fn has(&mut self, flaw: &'static str) -> bool {
        let is_chosen = self.flaw.is_none() && self.dice.percent(10);
        self.flaw = self.flaw.or(is_chosen.then_some(flaw));
        is_chosen
    }

    fn required<T>(&mut self, field: T) -> Option<T> {
        (!self.has("a missing field")).then_some(field)
    }

    /// A term or an index.
    fn number(&mut self) -> u64 {
        if self.has("a number beyond the bound") {
            BOUND + self.dice.within(0..2)
        } else {
            self.dice.pick(&[7, BOUND - 1])
        }
    }

    fn id(&mut self) -> LogId {
        LogId { term: self.number(), index: self.number() }
    }

    /// An entry that a member in `term` may know of, or none.
    fn id_within(&mut self, term: u64) -> Option<LogId> {
        self.dice.percent(75).then(|| {
            let term = if self.has("an entry from a later term") { term + 1 } else { term - self.dice.within(0..2) };
            LogId { term, index: self.number() }
        })
    }

    fn own_vote(&mut self, term: u64, won: bool) -> Option<Vote> {
        let member = SENDER + u64::from(self.has("another member's vote"));
        let won = won != self.has("the wrong role");
        self.required(Vote { term, member, won })
    }

    fn membership(&mut self) -> Membership {
        let second_id = if self.has("members out of order") { self.dice.within(1..3) } else { 3 };
        let members = [(2, self.has("no voter")), (second_id, true)];
        Membership { members: members.map(|(id, learner)| MemberInfo { id, learner, ..MemberInfo::default() }).into() }
    }

    /// A part of a log that goes up to `last_term` at most.
    fn entries(&mut self, last_term: u64) -> Entries {
        let (count, mut term) = (self.dice.within(0..4), last_term - self.dice.within(0..3));
        let is_too_long = self.has("a log beyond the bound");
        let mut index = if is_too_long { BOUND + 1 - count } else { self.dice.pick(&[0, 5, BOUND - count]) };
        let previous = index.checked_sub(1).map(|index| LogId { term, index });
        let mut entries = Vec::new();
        for _ in 0..count {
            let falls = index > 0 && self.has("a falling term");
            term = if falls { term - 1 } else { last_term.min(term + self.dice.within(0..2)) };
            index += u64::from(self.has("a gap"));
            let payload = self.dice.percent(20).then(|| Payload::Membership(self.membership()));
            entries.push(Entry { term, index, payload });
            index += 1;
        }
        Entries { previous, entries }
    }

    fn append(&mut self, term: u64) -> Append {
        let Entries { mut previous, mut entries } = self.entries(term);
        let last_term = entries.last_mut().map(|last| &mut last.term).or(previous.as_mut().map(|last| &mut last.term));
        if let Some(last_term) = last_term.filter(|_| self.has("a log that is ahead of its leader")) {
            *last_term = term + 1;
        }
        Append {
            vote: self.own_vote(term, true),
            previous,
            committed: self.id_within(term),
            entries,
            ..Append::default()
        }
    }

    fn body(&mut self) -> Body {
        match self.dice.below(16) {
            0..7 => {
                let kind = self.request_with_vote();
                Body::Request(Request { kind: self.required(kind) })
            }
            7..10 => Body::Request(Request { kind: Some(self.other_request()) }),
            10..15 => Body::Reply(Reply { kind: Some(self.reply()) }),
            _ => {
                let (membership, membership_index) = (self.membership(), self.number());
                Body::Hello(Hello { membership: self.required(membership), membership_index, ..Hello::default() })
            }
        }
    }

    fn request_with_vote(&mut self) -> request::Kind {
        use request::Kind;
        let term = self.number();
        match self.dice.below(7) {
            0 => {
                let (vote, last) = (self.own_vote(term, false), self.id_within(term));
                Kind::RequestVote(RequestVote { vote, last, ..Default::default() })
            }
            1 => {
                let (leader, last) = (self.own_vote(term, true), self.id_within(term));
                Kind::TransferLeader(TransferLeader { leader, last, successor: 1 })
            }
            2 => Kind::SnapshotChunk(SnapshotChunk { vote: self.own_vote(term, true), ..Default::default() }),
            3 => Kind::SnapshotInstall(SnapshotInstall { vote: self.own_vote(term, true), ..Default::default() }),
            _ => Kind::Append(self.append(term)),
        }
    }

    fn other_request(&mut self) -> request::Kind {
        use request::Kind;
        match self.dice.below(3) {
            0 => {
                let base = self.required(LogId::default());
                Kind::MemberChange(MemberChange { base, change: self.required(Change::Remove(1)) })
            }
            1 => {
                let last = self.id();
                Kind::FetchEntries(FetchEntries { last: self.required(last), first_index: 0 })
            }
            _ => Kind::FetchBlocks(FetchBlocks { snapshot: self.required(Default::default()), ..Default::default() }),
        }
    }

    fn reply(&mut self) -> reply::Kind {
        use reply::Kind;
        let (member, won) = (self.dice.within(1..5), self.dice.percent(50));
        match self.dice.below(4) {
            0 => Kind::Vote(Vote { term: self.number(), member, won }),
            1 => {
                let term = self.number();
                let (vote, last) = (self.required(Vote { term, member, won }), self.id_within(term));
                Kind::RequestVoteReply(RequestVoteReply { vote, last, granted: won })
            }
            2 => {
                let end = self.dice.percent(75).then(|| LogEnd { last: Some(self.id()) });
                let snapshots = vec![StoredSnapshot { index: self.number(), length: 1 }];
                Kind::Holdings(Holdings { end, snapshots, ..Holdings::default() })
            }
            _ => Kind::Entries(self.entries(BOUND - 1)),
        }
    }
}
