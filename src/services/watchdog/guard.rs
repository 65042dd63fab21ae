//! The watchdog's process: it reads orders, and sends the signals that the [`Watchdog`] decides on.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;

use quorate_state::services::supervision::process_tree::Pid;
use quorate_state::services::supervision::watchdog::{Order, Signal, Watchdog};

use super::{read_order, since_boot, succeeded};
use crate::services::processes::{Reaped, become_subreaper, reap, signal_descendants};

/// How often the clock is read while there is a deadline, since timers stand still while a machine is suspended.
const CLOCK_INTERVAL: Duration = Duration::from_millis(50);
const NO_DEADLINE: Duration = Duration::from_nanos(u64::MAX);

enum Event {
    Order(Order),
    CommandEnded(ExitStatus),
    /// All processes have ended. It carries the command's exit status, unless `CommandEnded` has reported that.
    AllEnded(Option<ExitStatus>),
}

/// Runs `command` under `orders`. The first order sets the deadline, and the end of the orders kills the command.
/// `started` is given its pid. Returns once all its descendants have ended, in whatever group or session. This process
/// must have no other child.
pub fn guard(
    mut orders: impl Read + Send + 'static,
    mut command: Command,
    started: impl FnOnce(Pid),
) -> io::Result<ExitStatus> {
    let watchdog = read_order(&mut orders)?.and_then(|first| Watchdog::start(first, since_boot()));
    let mut watchdog = watchdog.ok_or_else(|| io::Error::other("its time had passed before it could start"))?;
    become_subreaper();
    // SAFETY: the closure makes one system call with numbers only, and neither allocates nor locks.
    unsafe { command.pre_exec(|| succeeded(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong))) };
    let pid = command.process_group(0).spawn()?.id();
    drop(command);
    started(pid);

    let (sender, events) = mpsc::channel();
    let other_sender = sender.clone();
    std::thread::Builder::new().spawn(move || reap_all(pid, &other_sender))?;
    std::thread::Builder::new().spawn(move || {
        let orders =
            std::iter::from_fn(|| read_order(&mut orders).ok()).flatten().chain([Order::LiveUntil(Duration::ZERO)]);
        orders.for_each(|order| _ = sender.send(Event::Order(order)));
    })?;
    let mut status = ExitStatus::from_raw(libc::SIGKILL);
    loop {
        let deadline = watchdog.deadline();
        let left = deadline.saturating_sub(since_boot());
        if left.is_zero() {
            signal_descendants(&[libc::SIGKILL]);
        }
        let time_limit = if deadline == NO_DEADLINE {
            left
        } else if left.is_zero() {
            CLOCK_INTERVAL
        } else {
            left.min(CLOCK_INTERVAL)
        };
        match events.recv_timeout(time_limit) {
            Ok(Event::Order(order)) => match watchdog.handle_order(order, since_boot()) {
                Some(Signal::Terminate) => signal_descendants(&[libc::SIGTERM, libc::SIGCONT]),
                // The second round reaches processes that were being forked during the first.
                Some(Signal::Freeze) => (0..2).for_each(|_| signal_descendants(&[libc::SIGSTOP])),
                Some(Signal::Thaw) => signal_descendants(&[libc::SIGCONT]),
                None => {}
            },
            Ok(Event::CommandEnded(ended)) => {
                status = ended;
                watchdog.handle_command_ended();
            }
            Ok(Event::AllEnded(ended)) => return Ok(ended.unwrap_or(status)),
            Err(_) => {}
        }
    }
}

fn reap_all(command: Pid, events: &mpsc::Sender<Event>) {
    // Poll once more before reporting the command's end, since most commands leave no process to search for.
    let mut untold = None;
    loop {
        match reap(untold.is_none()) {
            Reaped::NoneIsLeft => return events.send(Event::AllEnded(untold)).unwrap_or(()),
            Reaped::Child(pid, status) if pid == command => untold = Some(status),
            _ => untold.take().into_iter().for_each(|status| _ = events.send(Event::CommandEnded(status))),
        }
    }
}
