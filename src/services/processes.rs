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

/// From the state on. They follow the program's name, which is in brackets and can hold anything.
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

/// Each process that was started with the variable, and its value.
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
    // Lower numbers would stand for every process, or for this one's group.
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

/// These, and all that they have started.
pub fn kill_trees(roots: &[Pid]) {
    let below = descendants(&table(), roots).into_iter().map(|process| process.pid);
    below.chain(roots.iter().copied()).for_each(|pid| signal(Target::Process(pid), libc::SIGKILL));
}

/// From now on, a descendant whose parent ends becomes this process's child, and so cannot leave its tree.
pub fn become_subreaper() {
    // SAFETY: the call takes numbers only.
    unsafe { libc::prctl(libc::PR_SET_CHILD_SUBREAPER, 1 as libc::c_ulong) };
}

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

/// Returns whether that child had ended.
pub fn reap_child(pid: Pid) -> bool {
    // SAFETY: the call accepts a null pointer for the status.
    unsafe { libc::waitpid(pid as libc::pid_t, std::ptr::null_mut(), libc::WNOHANG) > 0 }
}

/// For a subreaper. Returns once all have gone.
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
