//! The process between an agent and one instance. It keeps the instance's log, and is its watchdog.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::mpsc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::command::Recipe;
use super::logs::LogWriter;
use super::replace_file;
use crate::adapters::watchdog::{guard, succeeded};

/// The hidden subcommand that calls [`run`].
pub const SUBCOMMAND: &str = "runner";
/// The files that it leaves for the agent: the command's process group, and at last how it ended.
pub(super) const GROUP: &str = "group";
pub(super) const EXIT: &str = "exit";
const BRIEF: &str = "brief.json";
/// A process that has left the group may hold the log's pipe for ever.
const LAST_WORDS_PATIENCE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
pub(super) struct Brief {
    pub recipe: Recipe,
    pub logs: PathBuf,
    pub cgroup: Option<PathBuf>,
}

impl Brief {
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(BRIEF), serde_json::to_vec(self)?)
    }
}

/// Its orders come on standard input.
pub fn run(folder: &Path) -> io::Result<()> {
    let brief: Brief = serde_json::from_slice(&fs::read(folder.join(BRIEF))?)?;
    let cause = match supervise(&brief, folder) {
        Ok(status) => describe(status),
        Err(error) => format!("cannot run {:?}: {error}", brief.recipe.launch.words.first().map_or("", String::as_str)),
    };
    replace_file(&folder.join(EXIT), cause)
}

pub(super) fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("it exited with code {code}"),
        (None, signal) => format!("it was killed by signal {}", signal.unwrap_or(0)),
    }
}

fn supervise(brief: &Brief, folder: &Path) -> io::Result<ExitStatus> {
    let (mut command, (mut output, input)) = (brief.recipe.command()?, io::pipe()?);
    command.stdout(input.try_clone()?).stderr(input);
    // Opened here, since by the time the child writes to it, that may be another user.
    if let Some(members) =
        brief.cgroup.as_ref().map(|cgroup| File::options().write(true).open(cgroup.join("cgroup.procs"))).transpose()?
    {
        // SAFETY: the closure makes one system call on a file that it owns, and neither allocates nor locks.
        unsafe {
            command
                .pre_exec(move || succeeded(libc::write(members.as_raw_fd(), c"0".as_ptr().cast(), 1) as libc::c_int))
        };
    }
    let (mut log, (done, finished)) = (LogWriter::open(&brief.logs)?, mpsc::channel::<()>());
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        // A full disk costs lines, and does not hold the instance up.
        while let Ok(length @ 1..) = output.read(&mut buffer) {
            log.write_all(&buffer[..length]).ok();
        }
        drop(done);
    })?;
    let orders = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let status = guard(orders, command, |group| _ = replace_file(&folder.join(GROUP), group.to_string()));
    brief.cgroup.iter().for_each(|cgroup| _ = fs::write(cgroup.join("cgroup.kill"), "1"));
    finished.recv_timeout(LAST_WORDS_PATIENCE).ok();
    status
}
