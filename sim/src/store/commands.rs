//! Draws requests and commands for a store with any number of keys.
//!
//! Requests come from the clients' grammar. Its few keys are replaced, in order, by some of the store's.

use std::collections::BTreeSet;

use bytes::Bytes;
use prost::Message;
use quorate_state::keys::requests::write;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::*;
use quorate_state::proto::store::command::Action;
use quorate_state::proto::store::{ClockStep, Command, Identity, Login, MemberDiffers, Skip};
use quorate_state::services::keys::PLACEMENTS;

use crate::auth::direct::{action_of, draw_caller, draw_change};
use crate::check::model::{Model, State, TTL_SECONDS_MAX};
use crate::dice::Dice;
use crate::workload::grammar::{Grammar, KEYS};
use crate::{LeaseId, Revision};

/// Few distinct bytes make keys that share long prefixes, and that differ only in trailing zeros.
const KEY_BYTES: [u8; 5] = [0, 1, b'a', b'b', 0xff];
pub const BULK_KEYS_MAX: usize = 128;
const WINDOW_KEYS: usize = KEYS.len() + 1;

pub struct Commands {
    pub dice: Dice,
    /// The keys that requests name, in order.
    pub keys: Vec<Bytes>,
    pub changes_auth: bool,
    pub skips: bool,
}

/// Draws `count` keys, each of which ends in `padding_bytes` of filler.
pub fn draw_keys(dice: &mut Dice, count: usize, padding_bytes: usize) -> Vec<Bytes> {
    let text =
        |dice: &mut Dice, lengths: &[usize]| Vec::from_iter((0..dice.pick(lengths)).map(|_| dice.pick(&KEY_BYTES)));
    let prefixes = [(); 3].map(|()| text(dice, &[0, 1, 3, 9, 40]));
    let mut keys = BTreeSet::from([Bytes::from(format!("{PLACEMENTS}a"))]);
    while keys.len() < count {
        keys.insert(
            [dice.pick(&prefixes), text(dice, &[1, 2, 3, 4, 5, 6, 8]), vec![b'.'; padding_bytes]].concat().into(),
        );
    }
    keys.into_iter().collect()
}

/// A revision that is retained, or lies next to the latest one, the compaction point or a skip.
pub fn draw_revision(dice: &mut Dice, state: &State) -> Revision {
    let mut edges = vec![state.compacted, state.revision];
    edges.extend(state.skipped.iter().flat_map(|skipped| [skipped.start, skipped.end]));
    match dice.below(3) {
        0 => dice.pick(&edges) + dice.pick(&[-1, 0, 0, 1]),
        _ => (state.revision - dice.below(40) as Revision).max(state.compacted + 1).min(state.revision),
    }
}

fn nested(txn: TxnRequest) -> TxnRequest {
    TxnRequest { success: vec![RequestOp { request: Some(Request::RequestTxn(txn)) }], ..TxnRequest::default() }
}

impl Commands {
    /// Draws a request about keys, which may be invalid.
    pub fn request(&mut self, state: &State) -> Request {
        let kind = self.dice.below(100);
        let mut grammar = Grammar { dice: &mut self.dice, latest: state.revision };
        let mut request = match kind {
            0..22 => Request::RequestPut(grammar.put()),
            22..30 => Request::RequestDeleteRange(grammar.delete()),
            30..55 => Request::RequestRange(grammar.range()),
            55 => {
                let depth = grammar.dice.within(30..33);
                Request::RequestTxn((0..depth).fold(grammar.txn(0, true), |txn, _| nested(txn)))
            }
            _ => Request::RequestTxn(grammar.txn(2, kind < 88)),
        };
        let stride = self.dice.pick(&[1, 1, 5, 50, usize::MAX]).min(self.keys.len() / WINDOW_KEYS);
        let first = self.dice.below(self.keys.len() - stride * WINDOW_KEYS + 1);
        let window = std::array::from_fn(|at| self.keys[first + at * stride + self.dice.below(stride)].clone());
        self.adapt(&mut request, &window, state);
        request
    }

    /// Moves a request to the keys of `window`, and gives it a few values that the grammar lacks.
    fn adapt(&mut self, request: &mut Request, window: &[Bytes; WINDOW_KEYS], state: &State) {
        let replace = |key: &mut Bytes| {
            if key.len() > 1 || key.first().is_some_and(|&byte| byte > 0) {
                *key = window[KEYS.partition_point(|known| **known < **key)].clone();
            }
        };
        match request {
            Request::RequestPut(put) => replace(&mut put.key),
            Request::RequestDeleteRange(delete) => {
                [&mut delete.key, &mut delete.range_end].into_iter().for_each(replace)
            }
            Request::RequestRange(range) => {
                [&mut range.key, &mut range.range_end].into_iter().for_each(replace);
                match self.dice.below(200) {
                    0 => range.sort_target = 5,
                    _ if range.revision > 0 => range.revision = draw_revision(&mut self.dice, state),
                    _ => {}
                }
            }
            Request::RequestTxn(txn) => {
                for compare in &mut txn.compare {
                    [&mut compare.key, &mut compare.range_end].into_iter().for_each(replace);
                    match self.dice.below(40) {
                        0 => compare.target = 5,
                        1 => compare.result = 4,
                        _ => {}
                    }
                }
                let steps = txn.success.iter_mut().chain(&mut txn.failure).flat_map(|step| &mut step.request);
                steps.for_each(|step| self.adapt(step, window, state));
            }
        }
    }

    /// A transaction that puts or deletes all of `keys`.
    pub fn write_all(&mut self, keys: &[Bytes], puts: bool, lease: LeaseId) -> Action {
        let success = keys.iter().map(|key| {
            let value = puts.then(|| Bytes::from_static(&b"0123456789"[self.dice.below(10)..]));
            write(key.clone(), value, quorate_state::LeaseId(lease))
        });
        Action::Txn(TxnRequest { success: success.collect(), ..TxnRequest::default() })
    }

    /// Draws an action that is no single request about keys.
    pub fn other_action(&mut self, model: &Model) -> Action {
        let (dice, state) = (&mut self.dice, &model.state);
        let (id, member) = (Grammar { dice, latest: 0 }.lease(), dice.within(0..3));
        let alarms = state.alarms(AlarmType::None);
        match dice.below(100) {
            // An alarm that stayed raised would refuse most of what follows.
            _ if !alarms.is_empty() && dice.percent(50) => {
                let AlarmMember { member_id, alarm } = dice.pick(&alarms);
                Action::Alarm(AlarmRequest { action: 2, member_id, alarm })
            }
            _ if self.changes_auth && dice.percent(30) => action_of(draw_change(dice, &self.keys, &state.rights)),
            0..18 => {
                let ttl = dice.pick(&[-1, 0, 1, 2, 3, 4, TTL_SECONDS_MAX, TTL_SECONDS_MAX + 1]);
                Action::LeaseGrant(LeaseGrantRequest { id, ttl })
            }
            18..22 => Action::LeaseRevoke(LeaseRevokeRequest { id }),
            22..28 => Action::LeaseRenew(LeaseKeepAliveRequest { id }),
            28..52 => Action::ClockStep(ClockStep {
                elapsed_ms: dice.pick(&[0, 1, 250, 499, 500, 500, 900]),
                renewals_seen: model.renewals.saturating_sub(dice.pick(&[0, 0, 1])),
                znode_renewals_seen: 0,
                consul_renewals_seen: 0,
            }),
            52..64 => Action::Compact(CompactionRequest { revision: draw_revision(dice, state), physical: false }),
            64..73 => Action::Alarm(AlarmRequest {
                action: dice.pick(&[0, 1, 1, 2]),
                member_id: member,
                alarm: dice.below(3) as i32,
            }),
            73..75 => Action::MemberDiffers(MemberDiffers { member, process: 1 }),
            75 => Action::ComparisonMark(member),
            76 => Action::Login(Login::default()),
            77..81 if self.skips => {
                let about_equal = state.revision as u64 / 1000;
                let clocks = [0, about_equal, about_equal, about_equal + 1, 1_800_000_000_000, u64::MAX];
                Action::Skip(Skip { wall_clock_ms: dice.pick(&clocks) })
            }
            _ => {
                let (puts, lease) = (dice.percent(60), if dice.percent(20) { id } else { 0 });
                let neighbours = self.keys[dice.below(self.keys.len())..].iter().take(dice.below(BULK_KEYS_MAX));
                let keys = Vec::from_iter(neighbours.filter(|_| dice.percent(85)).cloned());
                self.write_all(&keys, puts, lease)
            }
        }
    }

    /// Gives an action a caller, and sometimes a quota within a few bytes of raising or clearing NOSPACE.
    pub fn command(&mut self, action: Action, state: &State) -> Command {
        let dice = &mut self.dice;
        let caller = if dice.percent(50) { Identity::member() } else { draw_caller(dice, &state.rights) };
        let (caller, proposer) = (Some(caller).filter(|caller| *caller != Identity::default()), dice.within(1..3));
        let command = Command { action: Some(action), caller, quota_bytes: state.size_bytes, proposer, version: 0 };
        let quota_bytes = match dice.below(if state.nospace.is_empty() { 24 } else { 4 }) {
            0 => state.size_bytes + command.encoded_len() as u64 - dice.within(0..2),
            1 | 2 => state.size_bytes / 4 * 5 + dice.within(0..10),
            _ => u64::MAX,
        };
        Command { quota_bytes, ..command }
    }
}
