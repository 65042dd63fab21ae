//! The machine's processes, from `/proc`, and signals to whole trees of them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::Duration;
use std::{fs, io};

use quorate_state::services::supervision::process_tree::{Pid, Process, Target, descendants, targets};

const KILL_INTERVAL: Duration = Duration::from_millis(10);

fn pids() -> impl Iterator<Item = Pid> {
    fs::read_dir("/proc").into_iter().flatten().flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Returns the fields of `/proc/<pid>/stat` from the state on. They follow the program's name, which is in parentheses
/// and can hold anything.
pub fn stat_fields(pid: Pid) -> Vec<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let fields = stat.rsplit(|&byte| byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(fields).split_whitespace().map(str::to_owned).collect()
}

pub fn table() -> Vec<Process> {
    let read = |pid| match &stat_fields(pid)[..] {
        [_, parent, group, ..] => Some(Process { pid, parent: parent.parse().ok()?, group: group.parse().ok()? }),
        _ => None,
    };
    pids().filter_map(read).collect()
}

/// Returns each process that was started with the environment variable `name`, and the variable's value.
pub fn with_variable(name: &str) -> Vec<(Pid, String)> {
    let value = |pid| {
        let environment = fs::read(format!("/proc/{pid}/environ")).ok()?;
        let mut pairs = environment.split(|&byte| byte == 0);
        let value = pairs.find_map(|pair| pair.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some((pid, String::from_utf8_lossy(value).into_owned()))
    };
    pids().filter_map(value).collect()
}

pub fn signal(target: Target, signal: libc::c_int) {
    let (Target::Group(id) | Target::Process(id)) = target;
    // `kill` would take lower ids to mean every process, or this process's own group.
    if let Ok(id @ 2..) = libc::pid_t::try_from(id) {
        // SAFETY: no memory is involved.
        unsafe { libc::kill(if matches!(target, Target::Group(_)) { -id } else { id }, signal) };
    }
}

pub fn signal_descendants(signals: &[libc::c_int]) {
    let table = table();
    for target in targets(&table, &descendants(&table, &[std::process::id()])) {
        signals.iter().for_each(|&each| signal(target, each));
    }
}

/// Kills the processes in `roots`, and all their descendants.
pub fn kill_trees(roots: &[Pid]) {
    let below = descendants(&table(), roots).into_iter().map(|process| process.pid);
    below.chain(roots.iter().copied()).for_each(|pid| signal(Target::Process(pid), libc::SIGKILL));
}

/// Makes this process a subreaper: an orphaned descendant becomes its child, and so cannot leave its tree.
pub fn become_subreaper() {
    // SAFETY: the call takes numbers only.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) };
}

/// The outcome of one attempt to reap a child process.
pub enum Reaped {
    Child(Pid, ExitStatus),
    NoneHasEnded,
    NoneIsLeft,
}

pub fn reap(waits: bool) -> Reaped {
    let mut status = 0;
    // SAFETY: the pointer is to a live number.
    match unsafe { libc::waitpid(-1, &mut status, if waits { 0 } else { libc::WNOHANG }) } {
        -1 if io::Error::last_os_error().kind() != io::ErrorKind::Interrupted => Reaped::NoneIsLeft,
        -1 | 0 => Reaped::NoneHasEnded,
        pid => Reaped::Child(pid as Pid, ExitStatus::from_raw(status)),
    }
}

/// Reaps the child `pid` without waiting, and returns whether it had ended.
pub fn reap_child(pid: Pid) -> bool {
    // SAFETY: the call accepts a null pointer for the status.
    unsafe { libc::waitpid(pid as libc::pid_t, std::ptr::null_mut(), libc::WNOHANG) > 0 }
}

/// Kills and reaps all descendants, and returns once none is left. This process must be a subreaper.
pub fn end_descendants() {
    loop {
        match reap(false) {
            Reaped::NoneIsLeft => return,
            Reaped::Child(..) => {}
            Reaped::NoneHasEnded => {
                signal_descendants(&[libc::SIGKILL]);
                std::thread::sleep(KILL_INTERVAL);
            }
        }
    }
}
