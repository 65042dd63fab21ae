//! Starts, renews and cancels the timers of leases and sessions, and compares each clock step with a plain list.

use std::collections::BTreeMap;

use quorate_state::section::StepNeeded;
use quorate_state::timers::{Timer, Timers};

use crate::dice::Dice;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let (mut timers, mut model) = (Timers::default(), BTreeMap::<usize, Timer>::new());
    let (mut clock_ms, mut renewals) = (0, 0);
    // Some seeds begin with more timers than one step may end.
    let (burst, steps) = if dice.percent(15) { (1100, 15) } else { (0, 200) };
    for step in 0..burst + steps {
        let key = if step < burst { step } else { dice.below(5) };
        match if step < burst { 0 } else { dice.below(10) } {
            0..3 => {
                let duration_ms = if step < burst { 0 } else { dice.pick(&[0, 1, 2, 500, 1000]) };
                renewals += 1;
                timers.start(key, duration_ms);
                model.insert(key, Timer { duration_ms, deadline_ms: 0, renewal: renewals });
            }
            3 => {
                timers.cancel(&key);
                model.remove(&key);
            }
            // A snapshot is loaded.
            4 => {
                timers = Timers::at(clock_ms, renewals);
                model.iter().for_each(|(&key, &timer)| timers.insert(key, timer));
            }
            _ => {
                let (elapsed_ms, seen) =
                    (dice.pick(&[0, 1, 1, 499, 500, 9000]), renewals.saturating_sub(dice.within(0..3)));
                clock_ms += elapsed_ms.min(500);
                for timer in model.values_mut().filter(|timer| timer.deadline_ms == 0 && timer.renewal <= seen) {
                    timer.deadline_ms = clock_ms + timer.duration_ms.max(1);
                }
                let mut due = overdue(&model, clock_ms);
                due.truncate(1000);
                let ended = timers.step(elapsed_ms, seen);
                if ended != due {
                    return Err(format!("at {clock_ms} ms the timers {ended:?} run out, in place of {due:?}"));
                }
                for key in ended.iter().filter(|_| dice.percent(80)) {
                    timers.cancel(key);
                    model.remove(key);
                }
            }
        }
        if step >= burst {
            let idle = if model.is_empty() { StepNeeded::No } else { StepNeeded::AtInterval };
            let needed = if overdue(&model, clock_ms).is_empty() { idle } else { StepNeeded::Now };
            let found =
                (timers.step_needed(), timers.clock_ms(), timers.renewals(), timers.is_empty(), timers.get(&key));
            let expected = (needed, clock_ms, renewals, model.is_empty(), model.get(&key).copied());
            if found != expected || !timers.iter().eq(model.iter().map(|(key, &timer)| (key, timer))) {
                return Err(format!("the timers show {found:?}, and should show {expected:?} and hold {model:?}"));
            }
        }
    }
    Ok(())
}

/// The keys whose deadlines are strictly past, the earliest first.
fn overdue(model: &BTreeMap<usize, Timer>, clock_ms: u64) -> Vec<usize> {
    let mut due = Vec::from_iter(model.iter().filter(|(_, timer)| (1..clock_ms).contains(&timer.deadline_ms)));
    due.sort_by_key(|(_, timer)| timer.deadline_ms);
    due.into_iter().map(|(&key, _)| key).collect()
}
