//! Checks what agents start, how soon they start it again, and when they call it healthy.

use std::time::Duration;

use quorate_remote::services::agent::PERMIT_TIME;

use super::history::Run;
use super::{Problem, Process};

const FIRST_DELAY: Duration = Duration::from_millis(500);
const DELAY_MAX: Duration = Duration::from_secs(40);
/// A crash after 30 s counts as a first one. This is less, since the agent notices an exit late.
const STEADY_TIME: Duration = Duration::from_secs(29);
/// How long an agent may take to notice that a process has ended.
const NOTICE_TIME: Duration = Duration::from_millis(150);

/// Finds a process that does not match its placement, or that is the first of a placement that had been stopped.
pub fn is_not_as_placed(Run { life, processes }: &Run) -> Problem {
    let process = processes.iter().find(|process| {
        let is_late = process.is_first && life.stopped_at.is_some_and(|at| at + PERMIT_TIME < process.began);
        is_late
            || process.command != life.spec.command[0]
            || process.instance_count != i64::from(life.placement.instances)
            || life.spec.port.is_some_and(|port| process.port != i64::from(port))
    })?;
    let (command, placement, stopped_at) = (&life.spec.command, &life.placement, life.stopped_at);
    Some((process.began, format!("{process:?} started for {command:?} {placement:?}, stopped at {stopped_at:?}")))
}

/// Finds a restart that came sooner than the crashes in a row allow. A new agent counts from the start. A pause ends
/// the wait, and an `at_most_one` instance also ends without a crash, so neither is judged.
pub fn restarts_too_soon(Run { life, processes }: &Run) -> Problem {
    if life.was_paused || life.spec.at_most_one {
        return None;
    }
    processes.iter().enumerate().find_map(|(at, new)| {
        let earlier = || processes[..at].iter().filter(|old| (old.boot, old.agent) == (new.boot, new.agent));
        let next_delay = |delay: Duration, old: &&Process| match old.ends.saturating_sub(old.began) {
            uptime if uptime >= STEADY_TIME => FIRST_DELAY,
            _ => (delay * 2).clamp(FIRST_DELAY, DELAY_MAX),
        };
        let (last, delay) = (earlier().next_back()?, earlier().fold(Duration::ZERO, next_delay));
        (new.began.saturating_sub(last.ends) < delay)
            .then(|| (new.began, format!("{new:?} started less than {delay:?} after {last:?}")))
    })
}

/// Finds a placement that was reported as healthy for `min_healthy` before any of its processes had been.
pub fn is_proven_too_soon(Run { life, processes }: &Run) -> Problem {
    let (reported, spec) = (life.proven_at?, &life.spec);
    let has_earned_it = |process: &&Process| {
        let well_from = if spec.health.is_some() { process.listens_from } else { process.began };
        let well_until = reported.min(process.ends.saturating_add(NOTICE_TIME));
        !process.command.starts_with("sick") && well_from.saturating_add(spec.update.min_healthy) <= well_until
    };
    (!processes.iter().any(has_earned_it))
        .then(|| (reported, format!("none of {processes:?} has been healthy for {:?}", spec.update.min_healthy)))
}
