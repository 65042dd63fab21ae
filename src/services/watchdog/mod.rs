//! Runs a command under a watchdog process, which kills it at a deadline even if its starter has frozen or died.

mod guard;
mod job;

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::Duration;

use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_state::services::supervision::watchdog::Order;

pub use self::guard::guard;
pub use self::job::{SUBCOMMAND, WatchedJob, guard_job};

/// Returns the time since boot. Unlike `Instant`, it is the same for all processes, and counts time spent suspended.
fn since_boot() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the pointer is to a live value of the type that the call fills in.
    let outcome = unsafe { libc::clock_gettime(libc::CLOCK_BOOTTIME, &mut time) };
    assert_eq!(outcome, 0, "Linux has this clock");
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Encodes an order as a letter and a time in nanoseconds since boot. The format must never change, since a watchdog
/// can be from an older release than the sender.
pub fn encode(order: Order) -> [u8; 9] {
    let (letter, time) = match order {
        Order::LiveUntil(time) => (b'L', time),
        Order::StopBy(time) => (b'S', time),
        Order::Freeze => (b'F', Duration::ZERO),
        Order::Thaw => (b'T', Duration::ZERO),
    };
    // A pause between the two clock readings only makes the deadline earlier.
    let time = since_boot().saturating_add(time.saturating_sub(Tokio::now()));
    let mut bytes = [letter; 9];
    bytes[1..].copy_from_slice(&u64::try_from(time.as_nanos()).unwrap_or(u64::MAX).to_le_bytes());
    bytes
}

/// Reads one order, whose time counts from boot. Returns `None` for an unknown letter.
fn read_order(orders: &mut impl Read) -> io::Result<Option<Order>> {
    let mut bytes = [0; 9];
    orders.read_exact(&mut bytes)?;
    let [letter, nanos @ ..] = bytes;
    let time = Duration::from_nanos(u64::from_le_bytes(nanos));
    let known =
        [(b'L', Order::LiveUntil(time)), (b'S', Order::StopBy(time)), (b'F', Order::Freeze), (b'T', Order::Thaw)];
    Ok(known.into_iter().find_map(|(known, order)| (known == letter).then_some(order)))
}

/// Returns a command that runs this program, by a path that works even after an upgrade has replaced the file.
pub fn own_program(subcommand: &str) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("quorate").arg(subcommand);
    command
}

pub fn succeeded(outcome: libc::c_int) -> io::Result<()> {
    if outcome == -1 { Err(io::Error::last_os_error()) } else { Ok(()) }
}
