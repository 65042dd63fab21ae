//! The watchdog's side.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;

use super::{read_order, since_boot, succeeded};
use crate::adapters::processes::{Reaped, become_subreaper, reap, signal_descendants};
use crate::core::process_tree::Pid;
use crate::remote::agent::machine::Order;

/// Timers stand still while a machine is suspended, so the clock is read this often while there is a deadline.
const GLANCE: Duration = Duration::from_millis(50);
const NO_DEADLINE: Duration = Duration::from_nanos(u64::MAX);

enum News {
    Order(Order),
    CommandEnded(ExitStatus),
    /// With the command's end, if that has not been told.
    AllEnded(Option<ExitStatus>),
}

/// The first order is the deadline, and the end of the orders kills the command. `started` is given its process's id.
/// Returns once all that it has started has ended, in whatever group or session. This process may have no other child.
pub fn guard(
    mut orders: impl Read + Send + 'static,
    mut command: Command,
    started: impl FnOnce(Pid),
) -> io::Result<ExitStatus> {
    let mut live_until = match read_order(&mut orders)? {
        Some(Order::LiveUntil(deadline)) if since_boot() < deadline => deadline,
        _ => return Err(io::Error::other("its time had passed before it could start")),
    };
    become_subreaper();
    // SAFETY: the closure makes one system call with numbers only, and neither allocates nor locks.
    unsafe { command.pre_exec(|| succeeded(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong))) };
    let pid = command.process_group(0).spawn()?.id();
    drop(command);
    started(pid);

    let (sender, news) = mpsc::channel();
    let other_sender = sender.clone();
    std::thread::Builder::new().spawn(move || reap_all(pid, &other_sender))?;
    std::thread::Builder::new().spawn(move || {
        let orders =
            std::iter::from_fn(|| read_order(&mut orders).ok()).flatten().chain([Order::LiveUntil(Duration::ZERO)]);
        orders.for_each(|order| _ = sender.send(News::Order(order)));
    })?;
    let (mut status, mut stop_by) = (ExitStatus::from_raw(libc::SIGKILL), None);
    loop {
        let deadline = live_until.min(stop_by.unwrap_or(NO_DEADLINE));
        let left = deadline.saturating_sub(since_boot());
        if left.is_zero() {
            signal_descendants(&[libc::SIGKILL]);
        }
        let patience = if deadline == NO_DEADLINE {
            left
        } else if left.is_zero() {
            GLANCE
        } else {
            left.min(GLANCE)
        };
        match news.recv_timeout(patience) {
            Ok(News::Order(Order::LiveUntil(time))) if since_boot() < live_until => live_until = time,
            Ok(News::Order(Order::StopBy(time))) => {
                if stop_by.replace(time.min(stop_by.unwrap_or(NO_DEADLINE))).is_none() {
                    signal_descendants(&[libc::SIGTERM, libc::SIGCONT]);
                }
            }
            // The second round reaches what was being forked during the first.
            Ok(News::Order(Order::Freeze)) if stop_by.is_none() => {
                (0..2).for_each(|_| signal_descendants(&[libc::SIGSTOP]))
            }
            Ok(News::Order(Order::Thaw)) => signal_descendants(&[libc::SIGCONT]),
            // What it has left behind has the rest of the time only if it has been asked to stop.
            Ok(News::CommandEnded(ended)) => (status, stop_by) = (ended, stop_by.or(Some(Duration::ZERO))),
            Ok(News::AllEnded(ended)) => return Ok(ended.unwrap_or(status)),
            Ok(News::Order(Order::Freeze | Order::LiveUntil(_))) | Err(_) => {}
        }
    }
}

fn reap_all(command: Pid, news: &mpsc::Sender<News>) {
    // The command's end is held back for one look, since most leave nothing behind that would have to be searched for.
    let mut untold = None;
    loop {
        match reap(untold.is_none()) {
            Reaped::NoneIsLeft => return news.send(News::AllEnded(untold)).unwrap_or(()),
            Reaped::Child(pid, status) if pid == command => untold = Some(status),
            _ => untold.take().into_iter().for_each(|status| _ = news.send(News::CommandEnded(status))),
        }
    }
}
