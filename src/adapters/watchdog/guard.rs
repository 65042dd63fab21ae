//! The watchdog's side.

use std::io::{self, Read};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;

use super::{read_order, signal_group, since_boot, succeeded};
use crate::remote::agent::machine::Order;

/// Timers stand still while a machine is suspended, so the clock is read this often while there is a deadline.
const GLANCE: Duration = Duration::from_millis(50);
const NO_DEADLINE: Duration = Duration::from_nanos(u64::MAX);

enum News {
    Order(Order),
    CommandEnded(ExitStatus),
    AllEnded,
}

/// The first order is the deadline, and the end of the orders kills the command. `started` is given its process group.
/// Returns once that whole group has ended.
pub fn guard(
    mut orders: impl Read + Send + 'static,
    mut command: Command,
    started: impl FnOnce(u32),
) -> io::Result<ExitStatus> {
    let mut deadline = match read_order(&mut orders)? {
        Some(Order::LiveUntil(deadline)) if since_boot() < deadline => deadline,
        _ => return Err(io::Error::other("its time had passed before it could start")),
    };
    // SAFETY: both calls take numbers only, and the closure neither allocates nor locks.
    unsafe {
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
        command.pre_exec(|| succeeded(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong)));
    }
    let group = command.process_group(0).spawn()?.id();
    drop(command);
    started(group);

    let (sender, news) = mpsc::channel();
    let other_sender = sender.clone();
    std::thread::Builder::new().spawn(move || reap(group as libc::pid_t, &other_sender))?;
    std::thread::Builder::new().spawn(move || {
        let orders =
            std::iter::from_fn(|| read_order(&mut orders).ok()).flatten().chain([Order::LiveUntil(Duration::ZERO)]);
        orders.for_each(|order| _ = sender.send(News::Order(order)));
    })?;
    let (mut status, mut is_stopping) = (ExitStatus::from_raw(libc::SIGKILL), false);
    loop {
        let left = deadline.saturating_sub(since_boot());
        if left.is_zero() {
            signal_group(group, libc::SIGKILL);
        }
        let patience = if deadline == NO_DEADLINE {
            left
        } else if left.is_zero() {
            GLANCE
        } else {
            left.min(GLANCE)
        };
        match news.recv_timeout(patience) {
            Ok(News::Order(Order::LiveUntil(time))) if !is_stopping && since_boot() < deadline => deadline = time,
            Ok(News::Order(Order::LiveUntil(time))) => deadline = deadline.min(time),
            Ok(News::Order(Order::StopBy(time))) => {
                deadline = deadline.min(time);
                if !std::mem::replace(&mut is_stopping, true) {
                    [libc::SIGTERM, libc::SIGCONT].into_iter().for_each(|signal| signal_group(group, signal));
                }
            }
            Ok(News::Order(Order::Freeze)) if !is_stopping => signal_group(group, libc::SIGSTOP),
            Ok(News::Order(Order::Thaw)) => signal_group(group, libc::SIGCONT),
            // What it has left behind has the rest of the time only if it has been asked to stop.
            Ok(News::CommandEnded(ended)) if is_stopping => status = ended,
            Ok(News::CommandEnded(ended)) => (status, deadline) = (ended, Duration::ZERO),
            Ok(News::AllEnded) => return Ok(status),
            Ok(News::Order(Order::Freeze)) | Err(_) => {}
        }
    }
}

/// As a subreaper, this process inherits whatever the command's processes leave behind, in any group.
fn reap(group: libc::pid_t, news: &mpsc::Sender<News>) {
    // A process that leaves the group wakes no waiter, so once the command has ended the group is looked at in turns.
    let mut flags = 0;
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a live number.
        match unsafe { libc::waitpid(if flags == 0 { -1 } else { -group }, &mut status, flags) } {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            -1 => return news.send(News::AllEnded).unwrap_or(()),
            0 => std::thread::sleep(GLANCE / 5),
            ended if ended == group => {
                flags = libc::WNOHANG;
                news.send(News::CommandEnded(ExitStatus::from_raw(status))).ok();
            }
            _ => {}
        }
    }
}
