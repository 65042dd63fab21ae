//! Runs a command under a process of its own that kills it at a deadline, even if we have frozen or died.
//!
//! Orders travel over a socket, as 8 bytes each: a deadline in nanoseconds since boot, or [`ASK_TO_STOP`]. The one
//! answer is the id of the command's process group.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::mpsc;
use std::time::Duration;

use super::runtime::Tokio;
use crate::engine::env::Runtime;
use crate::remote::office::Job;

/// The hidden subcommand that calls [`guard`].
pub const SUBCOMMAND: &str = "watchdog";
const ASK_TO_STOP: u64 = u64::MAX;
/// Timers stand still while a machine is suspended, so the clock is read this often.
const GLANCE: Duration = Duration::from_millis(50);

/// Unlike `Instant`, it is the same for all processes, and counts time spent suspended.
fn since_boot() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value of the type that the call fills in.
    let outcome = unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
    assert_eq!(outcome, 0, "Linux has this clock");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// As a shell reports it.
fn code_of(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

pub struct Guarded {
    watchdog: tokio::process::Child,
    orders: UnixStream,
}

impl Guarded {
    pub fn start(command: &[OsString], variables: &[(&str, String)], deadline: Duration) -> io::Result<Self> {
        let (mut orders, theirs) = UnixStream::pair()?;
        orders.set_nonblocking(true)?;
        orders.write_all(&order_for(deadline))?;
        // This path works even after an upgrade has replaced the file.
        let (mut watchdog, descriptor) = (tokio::process::Command::new("/proc/self/exe"), theirs.as_raw_fd());
        watchdog.arg0("quorate").args([SUBCOMMAND, &descriptor.to_string(), "--"]).args(command);
        // In a group of its own, so that Ctrl-Z does not stop it. Such a group cannot read the terminal.
        watchdog.envs(variables.iter().cloned()).process_group(0);
        if io::stdin().is_terminal() {
            watchdog.stdin(Stdio::null());
        }
        // SAFETY: the closure makes one system call on an open descriptor, and neither allocates nor locks.
        unsafe { watchdog.pre_exec(move || succeeded(libc::fcntl(descriptor, libc::F_SETFD, 0))) };
        Ok(Self { watchdog: watchdog.spawn()?, orders })
    }
}

/// A pause between the two readings only makes the deadline earlier.
fn order_for(deadline: Duration) -> [u8; 8] {
    let deadline = since_boot() + deadline.saturating_sub(Tokio::now());
    u64::try_from(deadline.as_nanos()).unwrap_or(ASK_TO_STOP - 1).to_le_bytes()
}

fn succeeded(outcome: libc::c_int) -> io::Result<()> {
    if outcome == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// An order that cannot be sent leaves the last deadline in force.
impl Job for Guarded {
    type Exit = u8;

    fn set_deadline(&mut self, deadline: Duration) {
        self.orders.write_all(&order_for(deadline)).ok();
    }

    fn ask_to_stop(&mut self) {
        self.orders.write_all(&ASK_TO_STOP.to_le_bytes()).ok();
    }

    async fn ended(&mut self) -> u8 {
        let (status, mut group) = (self.watchdog.wait().await, [0; 4]);
        // A watchdog that is killed takes only the command's first process with it.
        if status.as_ref().is_ok_and(|status| status.signal().is_some()) && self.orders.read_exact(&mut group).is_ok() {
            // SAFETY: no memory is involved. The id was the group's a moment ago, and stays so while it has a member.
            unsafe { libc::kill(-libc::pid_t::from_le_bytes(group), libc::SIGKILL) };
        }
        status.map_or(1, code_of)
    }
}

enum News {
    Order(u64),
    CommandEnded(ExitStatus),
    AllEnded,
}

/// The watchdog's side. Returns the command's exit code once its whole process group has ended.
pub fn guard(descriptor: RawFd, program: &OsString, arguments: &[OsString]) -> io::Result<u8> {
    // SAFETY: the call takes numbers only, and fails for a descriptor that is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    succeeded(copy)?;
    // SAFETY: the copy has just been made, so nothing else owns it. The other calls take numbers only.
    let mut orders = unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong);
        UnixStream::from_raw_fd(copy)
    };
    let mut answers = orders.try_clone()?;
    let mut next_order = move || {
        let mut order = [0; 8];
        orders.read_exact(&mut order).map(|()| u64::from_le_bytes(order))
    };
    let mut deadline = Duration::from_nanos(next_order()?);
    if since_boot() >= deadline {
        return Err(io::Error::other("its time had passed before it could start"));
    }
    let mut command = Command::new(program);
    // SAFETY: the closure makes one system call with numbers only, and neither allocates nor locks.
    unsafe { command.pre_exec(|| succeeded(libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong))) };
    let group = command.args(arguments).process_group(0).spawn()?.id() as libc::pid_t;
    answers.write_all(&group.to_le_bytes()).ok();

    let (sender, news) = mpsc::channel();
    let other_sender = sender.clone();
    std::thread::Builder::new().spawn(move || reap(group, &other_sender))?;
    std::thread::Builder::new().spawn(move || {
        // When the holder has died, nobody renews the lease or wants the command any more.
        let orders = std::iter::from_fn(|| next_order().ok()).chain([0]);
        orders.for_each(|order| _ = sender.send(News::Order(order)));
    })?;
    // SAFETY: no memory is involved. A group's id is not used again while it has a member.
    let signal = |signal| unsafe { libc::kill(-group, signal) };
    let (mut code, mut is_stopping) = (1, false);
    loop {
        let left = deadline.saturating_sub(since_boot());
        if left.is_zero() {
            signal(libc::SIGKILL);
        }
        match news.recv_timeout(if left.is_zero() { GLANCE } else { left.min(GLANCE) }) {
            Ok(News::Order(ASK_TO_STOP)) => (is_stopping, _) = (true, signal(libc::SIGTERM)),
            Ok(News::Order(nanos)) if !left.is_zero() => deadline = Duration::from_nanos(nanos),
            // What it has left behind has the rest of the time only if it has been asked to stop.
            Ok(News::CommandEnded(status)) if is_stopping => code = code_of(status),
            Ok(News::CommandEnded(status)) => (code, deadline) = (code_of(status), Duration::ZERO),
            Ok(News::AllEnded) => return Ok(code),
            Ok(News::Order(_)) | Err(_) => {}
        }
    }
}

/// As a subreaper, this process inherits whatever the command's processes leave behind.
fn reap(group: libc::pid_t, news: &mpsc::Sender<News>) {
    loop {
        let mut status = 0;
        // SAFETY: the pointer is to a live number.
        match unsafe { libc::waitpid(-group, &mut status, 0) } {
            -1 if io::Error::last_os_error().kind() == io::ErrorKind::Interrupted => {}
            -1 => return news.send(News::AllEnded).unwrap_or(()),
            ended if ended == group => _ = news.send(News::CommandEnded(ExitStatus::from_raw(status))),
            _ => {}
        }
    }
}
