//! Gives drawn input to the parts of an agent that supervise processes.

use std::net::IpAddr;
use std::time::Duration;

use quorate_state::services::supervision::listeners::{Listener, Socket, listener_at};
use quorate_state::services::supervision::restart::RestartBackoff;
use quorate_state::services::supervision::survivors::{Found, RunFiles, RunState, Survivors};
use quorate_state::services::supervision::watchdog::{Order, Signal, Watchdog};

use super::{Verdict, same};
use crate::dice::Dice;

pub fn check(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    let checks = [check_watchdog, check_restart_delays, check_listener, check_survivors];
    (0..20).try_for_each(|_| checks.iter().try_for_each(|check| check(dice)))
}

fn check_watchdog(dice: &mut Dice) -> Verdict {
    let soon = |dice: &mut Dice, now| now + Duration::from_secs(dice.within(0..5));
    let (mut now, mut live_until, mut stops) = (Duration::ZERO, soon(dice, Duration::ZERO), Vec::new());
    let started = Watchdog::start(Order::LiveUntil(live_until), now);
    same(("whether a command starts that may live until", live_until), started.is_some(), live_until > now)?;
    let Some(mut watchdog) = started else { return Ok(()) };
    for _ in 0..10 {
        now += Duration::from_secs(dice.within(0..2));
        if dice.percent(8) {
            watchdog.handle_command_ended();
            stops.extend(stops.is_empty().then_some(Duration::ZERO));
        }
        let time = soon(dice, now);
        let order = dice.pick(&[
            Order::LiveUntil(time),
            Order::LiveUntil(time),
            Order::StopBy(time),
            Order::Freeze,
            Order::Thaw,
        ]);
        let signal = match order {
            Order::LiveUntil(_) => None,
            Order::StopBy(_) => stops.is_empty().then_some(Signal::Terminate),
            Order::Freeze => stops.is_empty().then_some(Signal::Freeze),
            Order::Thaw => Some(Signal::Thaw),
        };
        same(("the signal for", order, &stops), watchdog.handle_order(order, now), signal)?;
        stops.extend((order == Order::StopBy(time)).then_some(time));
        if order == Order::LiveUntil(time) && live_until > now {
            live_until = time;
        }
        same(
            ("the deadline after", order, now),
            watchdog.deadline(),
            stops.iter().copied().fold(live_until, Ord::min),
        )?;
    }
    Ok(())
}

fn check_restart_delays(dice: &mut Dice) -> Verdict {
    let (mut backoff, mut next) = (RestartBackoff::default(), Duration::from_millis(500));
    for _ in 0..12 {
        let uptime = Duration::from_millis(if dice.percent(15) {
            dice.pick(&[30_000, 99_000])
        } else {
            dice.pick(&[0, 29_999])
        });
        let is_steady = uptime.as_secs() >= 30;
        let least = if is_steady { Duration::from_millis(500) } else { next };
        // The random number is a share of 2^20.
        let quarters = dice.within(0..4);
        let delay = backoff.handle_exit(uptime, &mut || quarters << 18);
        same(("the delay after", uptime), delay, least + least / 8 * quarters as u32)?;
        same("the short uptime", backoff.short_uptime(), (!is_steady).then_some(uptime))?;
        next = (2 * least).min(Duration::from_secs(40));
    }
    Ok(())
}

fn check_listener(dice: &mut Dice) -> Verdict {
    let [v4, any_v4, v6, any_v6] =
        ["10.0.0.1", "0.0.0.0", "fd00::1", "::"].map(|it| it.parse::<IpAddr>().expect("an address"));
    // The addresses whose sockets can get a connection, in the order in which the kernel tries them.
    let reached = dice.pick(&[vec![v4, any_v4, any_v6], vec![v6, any_v6]]);
    let draw = |dice: &mut Dice| Socket {
        address: dice.pick(&[v4, any_v4, v6, any_v6]),
        is_tcp: dice.percent(70),
        is_own: dice.percent(50),
    };
    let sockets = Vec::from_iter((0..dice.below(4)).map(|_| draw(dice)));
    let has = |address, is_tcp, is_own| {
        sockets.iter().any(|it| (it.address, it.is_tcp, it.is_own) == (address, is_tcp, is_own))
    };
    let found = listener_at(reached[0], &sockets);
    let is_right = match reached.iter().find(|&&address| has(address, true, true) || has(address, true, false)) {
        Some(&address) => found == if has(address, true, false) { Listener::Foreign } else { Listener::Own },
        None if reached.iter().any(|&address| has(address, false, true)) => found == Listener::Own,
        None if sockets.iter().any(|socket| socket.is_own) => {
            sockets.iter().any(|socket| socket.is_own && found == Listener::OwnElsewhere(socket.address))
        }
        None => found == if sockets.iter().any(|it| it.is_tcp) { Listener::ForeignElsewhere } else { Listener::Nobody },
    };
    if is_right { Ok(()) } else { Err(format!("{found:?} is said to answer at {}, of {sockets:?}", reached[0])) }
}

/// A run whose runner has left no word is alive until a search finds nothing of it.
fn check_survivors(dice: &mut Dice) -> Verdict {
    let (mut survivors, mut may_be_alive) = (Survivors::default(), dice.percent(80));
    if may_be_alive {
        survivors.expect("run".to_owned());
    }
    for _ in 0..4 {
        let files = dice.pick(&[
            RunFiles::InUse { pid: Some(7) },
            RunFiles::Exited("exit 1".into()),
            RunFiles::Abandoned,
            RunFiles::Missing,
        ]);
        let is_alive = |may_be_alive: bool| match files {
            RunFiles::InUse { .. } => Some(true),
            RunFiles::Exited(_) => Some(false),
            _ => (!may_be_alive).then_some(false),
        };
        let is_said_alive = |state| matches!(state, RunState::Alive { .. });
        same(&files, survivors.judge("run", &files).map(is_said_alive), is_alive(may_be_alive))?;
        let found = Found { runner: dice.percent(50), instance: dice.percent(50) };
        may_be_alive &= found.runner || found.instance;
        same(
            (&files, found),
            is_said_alive(survivors.handle_search("run", &files, found)),
            is_alive(may_be_alive) != Some(false),
        )?;
        same(found, found.needs_killing(), (found.runner, found.instance) == (false, true))?;
    }
    Ok(())
}
