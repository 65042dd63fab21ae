//! Generates a random process tree for an instance, to test which processes the watchdog's signals reach.

use quorate_state::services::supervision::process_tree::{Pid, Process, Target, descendants, targets};

use crate::env::runtime::dice;
use crate::journal::{self, Path};

const WATCHDOG: Pid = 10;
const COMMAND: Pid = 11;

/// Generates a process tree and picks the watchdog's signal targets. Returns how many of the command's processes they
/// miss, and how many unrelated processes they hit.
pub fn count_signal_errors() -> (usize, usize) {
    let others = [(1, 0, 1), (5, 1, WATCHDOG), (WATCHDOG, 5, WATCHDOG), (99, 1, 99)];
    let others = others.map(|(pid, parent, group)| Process { pid, parent, group });
    let mut own = vec![Process { pid: COMMAND, parent: WATCHDOG, group: COMMAND }];
    for pid in COMMAND + 1..=COMMAND + dice(|dice| dice.below(4)) as Pid {
        own.push(dice(|dice| {
            let forker = dice.pick(&own);
            // An orphan becomes the watchdog's child.
            Process {
                pid,
                parent: dice.pick(&[forker.pid, WATCHDOG]),
                group: dice.pick(&[forker.group, pid, WATCHDOG]),
            }
        }));
    }
    if own.iter().any(|process| process.group != COMMAND) {
        journal::reach(Path::GroupLeft);
    }
    let table = [&others[..], &own].concat();
    let chosen = targets(&table, &descendants(&table, &[WATCHDOG]));
    let is_hit =
        |each: &&Process| chosen.contains(&Target::Process(each.pid)) || chosen.contains(&Target::Group(each.group));
    (own.len() - own.iter().filter(is_hit).count(), others.iter().filter(is_hit).count())
}
