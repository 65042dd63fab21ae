//! Runs the command of `quorate leader run` under a watchdog. Orders travel over a socket, so the command dies with the
//! process that started it.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitStatus, Stdio};
use std::time::Duration;

use quorate_remote::locks::candidacy::Job;
use quorate_state::services::supervision::watchdog::Order;

use super::{encode, guard, own_program, succeeded};
use crate::services::processes::{become_subreaper, end_descendants};

/// The hidden subcommand that calls [`guard_job`].
pub const SUBCOMMAND: &str = "watchdog";

/// Returns the exit code as a shell reports it: 128 plus the signal, for a command that was killed.
fn code_of(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}

/// A handle to a command that runs under a watchdog process.
pub struct WatchedJob {
    watchdog: tokio::process::Child,
    orders: UnixStream,
}

impl WatchedJob {
    /// Starts `command` under a watchdog that kills it at `deadline`. This process must have no other child.
    pub fn start(command: &[OsString], variables: &[(&str, String)], deadline: Duration) -> io::Result<Self> {
        become_subreaper();
        let (mut orders, theirs) = UnixStream::pair()?;
        orders.set_nonblocking(true)?;
        orders.write_all(&encode(Order::LiveUntil(deadline)))?;
        let (mut watchdog, descriptor) = (tokio::process::Command::from(own_program(SUBCOMMAND)), theirs.as_raw_fd());
        watchdog.args([&descriptor.to_string(), "--"]).args(command);
        // The watchdog gets its own process group, so that Ctrl-Z does not stop it. Such a group cannot read the
        // terminal.
        watchdog.envs(variables.iter().cloned()).process_group(0);
        if io::stdin().is_terminal() {
            watchdog.stdin(Stdio::null());
        }
        // SAFETY: the closure makes one system call on an open descriptor, and neither allocates nor locks.
        unsafe { watchdog.pre_exec(move || succeeded(libc::fcntl(descriptor, libc::F_SETFD, 0))) };
        Ok(Self { watchdog: watchdog.spawn()?, orders })
    }
}

/// An order that cannot be sent leaves the last deadline in force.
impl Job for WatchedJob {
    type Exit = u8;

    fn set_deadline(&mut self, deadline: Duration) {
        self.orders.write_all(&encode(Order::LiveUntil(deadline))).ok();
    }

    fn ask_to_stop(&mut self) {
        self.orders.write_all(&encode(Order::StopBy(Duration::MAX))).ok();
    }

    async fn ended(&mut self) -> u8 {
        let status = self.watchdog.wait().await;
        // A watchdog that is killed takes only the command's first process with it.
        end_descendants();
        status.map_or(1, code_of)
    }
}

/// Runs the command inside the watchdog process, with orders from `descriptor`. Returns the command's exit code.
pub fn guard_job(descriptor: RawFd, program: &OsString, arguments: &[OsString]) -> io::Result<u8> {
    // SAFETY: the call takes numbers only, and fails for a descriptor that is not open.
    let copy = unsafe { libc::fcntl(descriptor, libc::F_DUPFD_CLOEXEC, 0) };
    succeeded(copy)?;
    // SAFETY: the copy has just been made, so nothing else owns it. The other call takes numbers only.
    let socket = unsafe {
        libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC);
        UnixStream::from_raw_fd(copy)
    };
    let mut command = Command::new(program);
    command.args(arguments);
    guard(socket, command, drop).map(code_of)
}
