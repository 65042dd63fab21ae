//! Records the running thread's stack whenever the process has used another period of processor time.
//!
//! The pprof crate would do this, but its safe setting drops every sample in libc, where a member spends much of its time.

use std::collections::HashMap;
use std::io;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

pub const PERIOD: Duration = Duration::from_millis(10);
const FRAMES_MAX: usize = 128;
/// Samples that do not fit before the next collection are lost.
const INBOX_SAMPLES: usize = 1024;

/// How often each stack was seen. A stack lists code addresses, innermost first.
pub type Stacks = HashMap<Vec<usize>, i64>;

/// The timer and its signal belong to the whole process.
static RUNNING: AtomicBool = AtomicBool::new(false);
/// The standard mutex, since parking_lot's may allocate or take other locks when it is released.
static INBOX: Mutex<Vec<[usize; FRAMES_MAX]>> = Mutex::new(Vec::new());

/// Sampling goes on until this is dropped.
pub struct Sampler(());

impl Sampler {
    pub fn start() -> io::Result<Self> {
        if RUNNING.swap(true, Ordering::AcqRel) {
            return Err(io::Error::other("another profile is being taken"));
        }
        let sampler = Self(());
        drop(take_inbox());
        // The unwinder sets itself up on first use, which must not happen in a signal handler.
        backtrace::trace(|_| true);
        // The handler stays for good: without one, a signal that came late would end the process.
        // SAFETY: all zeros is a valid `sigaction`, and the handler has the signature that these flags call for.
        succeeded(unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction = on_signal as *const () as usize;
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(libc::SIGPROF, &raw const action, std::ptr::null_mut())
        })?;
        set_timer(PERIOD)?;
        Ok(sampler)
    }

    pub fn collect(&self, stacks: &mut Stacks) {
        for sample in take_inbox() {
            *stacks.entry(sample.into_iter().take_while(|&address| address != 0).collect()).or_default() += 1;
        }
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        set_timer(Duration::ZERO).ok();
        RUNNING.store(false, Ordering::Release);
    }
}

fn take_inbox() -> Vec<[usize; FRAMES_MAX]> {
    let empty = Vec::with_capacity(INBOX_SAMPLES);
    INBOX.lock().map(|mut inbox| std::mem::replace(&mut *inbox, empty)).unwrap_or_default()
}

/// It can interrupt any code, so it neither allocates nor waits for a lock.
extern "C" fn on_signal(_: libc::c_int) {
    let (mut sample, mut depth) = ([0; FRAMES_MAX], 0);
    let (mut found_handler, mut skip_next) = (false, false);
    let visit = |frame: &backtrace::Frame| {
        if !found_handler && frame.symbol_address().cast_const().cast() == on_signal as *const () {
            // The frames so far are the sampler's own, and the next is the system's return from the signal.
            (sample, depth, found_handler, skip_next) = ([0; FRAMES_MAX], 0, true, true);
        } else if !std::mem::take(&mut skip_next) {
            sample[depth] = frame.ip() as usize;
            depth += 1;
        }
        depth < FRAMES_MAX
    };
    // SAFETY: the lock that this variant leaves out is needed on Windows only; Unix unwinders are thread-safe.
    unsafe { backtrace::trace_unsynchronized(visit) };
    if let Ok(mut inbox) = INBOX.try_lock()
        && inbox.len() < inbox.capacity()
    {
        inbox.push(sample);
    }
}

/// Zero stops it.
fn set_timer(period: Duration) -> io::Result<()> {
    let period = libc::timeval { tv_sec: 0, tv_usec: period.subsec_micros() as libc::suseconds_t };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the first pointer is to a live value, and the second may be null.
    succeeded(unsafe { libc::setitimer(libc::ITIMER_PROF, &raw const timer, std::ptr::null_mut()) })
}

fn succeeded(outcome: libc::c_int) -> io::Result<()> {
    if outcome == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
