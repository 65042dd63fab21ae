//! Draws reads, writes and transactions of Consul's keys.

use std::collections::BTreeMap;

use quorate_state::proto::consul::KeyOperation;
use quorate_state::proto::consul::key_operation::Verb;
use serde_json::Value;

use super::client::Client;
use super::requests::{self, Mode, Subject};
use crate::dice::Dice;
use crate::env::runtime::dice;

const KEYS: [&str; 6] = ["a", "ab", "p/1", "p/2", "p/q/1", "p/q/2"];
/// No deletion of these trees reaches a lock.
pub const PREFIXES: [&str; 4] = ["a", "p/", "p/q/", "p/q/"];

pub fn draw_mode(dice: &mut Dice) -> Mode {
    dice.pick(&[Mode::Default, Mode::Default, Mode::Consistent, Mode::Stale])
}

pub fn draw_subject(dice: &mut Dice) -> Subject {
    match dice.below(7) {
        0..3 => Subject::Key(dice.pick(&KEYS).to_owned()),
        3 | 4 => Subject::Tree(dice.pick(&PREFIXES).to_owned()),
        5 => Subject::Names(dice.pick(&["", "p/", "p/q/"]).to_owned()),
        _ => Subject::Tree(dice.pick(&["", "lock/"]).to_owned()),
    }
}

/// The `ModifyIndex` with which a client last saw each key.
#[derive(Default)]
pub struct KnownIndexes(BTreeMap<String, u64>);

impl KnownIndexes {
    pub async fn call_at_random(&mut self, client: &Client) {
        use Verb::*;
        const WRITES: [Verb; 9] = [Set, Set, Set, Set, Cas, Cas, Delete, DeleteCas, DeleteTree];
        const READS: [Verb; 6] = [Get, GetOrEmpty, GetOrEmpty, GetTree, CheckIndex, CheckNotExists];
        let request = dice(|dice| match dice.below(10) {
            0..4 => requests::read(draw_subject(dice), draw_mode(dice), None),
            4..8 => requests::write(self.draw_operation(dice, &WRITES)),
            _ => {
                let operations =
                    (0..1 + dice.below(3)).map(|_| self.draw_operation(dice, &[&WRITES[..], &READS].concat()));
                requests::txn(operations.collect())
            }
        });
        for entry in client.call(request).await.success().and_then(Value::as_array).into_iter().flatten() {
            self.0.extend(entry["Key"].as_str().map(str::to_owned).zip(entry["ModifyIndex"].as_u64()));
        }
    }

    fn draw_operation(&self, dice: &mut Dice, verbs: &[Verb]) -> KeyOperation {
        let verb = dice.pick(verbs);
        let key = dice.pick(if matches!(verb, Verb::GetTree | Verb::DeleteTree) { &PREFIXES[..] } else { &KEYS });
        let mut operation = KeyOperation { verb: verb.into(), key: key.to_owned(), ..KeyOperation::default() };
        // The others write an empty value, which often changes nothing.
        if matches!(verb, Verb::Set | Verb::Cas) && dice.percent(80) {
            (operation.value, operation.flags) = (dice.roll().to_string().into(), dice.pick(&[0, 0, 7, u64::MAX]));
        }
        if matches!(verb, Verb::Cas | Verb::DeleteCas | Verb::CheckIndex) && dice.percent(80) {
            operation.index = self.0.get(key).copied().unwrap_or(0);
        }
        operation
    }
}
