//! The runner: two processes between an agent and one instance. The inner one writes the instance's log, and is its
//! watchdog. The outer one only waits, so that if either is killed, the other still has the whole instance below it.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::mpsc;
use std::time::Duration;

use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_state::services::supervision::watchdog::Order;
use serde::{Deserialize, Serialize};

use super::command::CommandSpec;
use super::logs::LogWriter;
use super::{cgroup, replace_file};
use crate::services::processes::{become_subreaper, end_descendants};
use crate::services::watchdog::{encode, guard, own_program, succeeded};

/// The hidden subcommand that calls [`run`].
pub const SUBCOMMAND: &str = "runner";
/// The file in which the runner leaves the id of the command's process and group. `EXIT` later says how it ended.
pub(super) const GROUP: &str = "group";
pub(super) const EXIT: &str = "exit";
pub(super) const ORDERS: &str = "orders";
const CONFIG_FILE: &str = "brief.json";
/// How long to wait for the last output after the instance ends. It may have passed the log's pipe to another program.
const FINAL_OUTPUT_TIMEOUT: Duration = Duration::from_millis(500);
const ORDERS_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
pub(super) struct RunnerConfig {
    pub command_spec: CommandSpec,
    pub logs: PathBuf,
    pub cgroup: Option<PathBuf>,
    pub stop_timeout: Duration,
}

impl RunnerConfig {
    pub fn save(&self, folder: &Path) -> io::Result<()> {
        fs::write(folder.join(CONFIG_FILE), serde_json::to_vec(self)?)
    }

    fn load(folder: &Path) -> io::Result<Self> {
        Ok(serde_json::from_slice(&fs::read(folder.join(CONFIG_FILE))?)?)
    }
}

/// Runs the runner's outer process.
pub fn run(folder: &Path) -> io::Result<()> {
    RunnerConfig::load(folder)?.cgroup.iter().for_each(|instance| cgroup::move_runner_to_leaf(instance));
    become_subreaper();
    let status = own_program(SUBCOMMAND).arg("--watchdog").arg(folder).status()?;
    end_descendants();
    if status.success() { Ok(()) } else { replace_file(&folder.join(EXIT), "its runner was killed") }
}

/// Runs the runner's inner process, which reads its orders from standard input.
pub fn run_watchdog(folder: &Path) -> io::Result<()> {
    let config = RunnerConfig::load(folder)?;
    let out_of_memory_kills = || config.cgroup.as_deref().map(cgroup::out_of_memory_kills);
    let kills_before = out_of_memory_kills();
    let cause = match supervise(&config, folder) {
        Ok(_) if out_of_memory_kills() > kills_before => {
            "it was killed for lack of memory; see resources.memory".to_owned()
        }
        Ok(status) if status.success() => format!("{}; a command has to stay in the foreground", describe(status)),
        Ok(status) => describe(status),
        Err(error) => {
            format!("cannot run {:?}: {error}", config.command_spec.launch.words.first().map_or("", String::as_str))
        }
    };
    replace_file(&folder.join(EXIT), cause)
}

pub(super) fn describe(status: ExitStatus) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("it exited with code {code}"),
        (None, signal) => format!("it was killed by signal {}", signal.unwrap_or(0)),
    }
}

fn supervise(config: &RunnerConfig, folder: &Path) -> io::Result<ExitStatus> {
    let (mut command, (mut output, input)) = (config.command_spec.command()?, io::pipe()?);
    command.stdout(input.try_clone()?).stderr(input);
    // Open the file before forking, since the child may be another user by the time it writes.
    if let Some(members) = config
        .cgroup
        .as_ref()
        .map(|cgroup| File::options().write(true).open(cgroup.join("cgroup.procs")))
        .transpose()?
    {
        // SAFETY: the closure makes one system call on a file that it owns, and neither allocates nor locks.
        unsafe {
            command
                .pre_exec(move || succeeded(libc::write(members.as_raw_fd(), c"0".as_ptr().cast(), 1) as libc::c_int))
        };
    }
    let (mut log, (done, finished)) = (LogWriter::open(&config.logs)?, mpsc::channel::<()>());
    std::thread::Builder::new().spawn(move || {
        let mut buffer = vec![0; 64 << 10];
        // Ignore write errors: a full disk loses lines, but does not block the instance.
        while let Ok(length @ 1..) = output.read(&mut buffer) {
            log.write_all(&buffer[..length]).ok();
        }
        drop(done);
    })?;
    let orders = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    let (own, path, stop_timeout) = (orders.try_clone()?, folder.join(ORDERS), config.stop_timeout);
    std::thread::Builder::new().spawn(move || stop_when_fifo_is_gone(own, &path, stop_timeout))?;
    let status = guard(orders, command, |group| _ = replace_file(&folder.join(GROUP), group.to_string()));
    finished.recv_timeout(FINAL_OUTPUT_TIMEOUT).ok();
    status
}

/// Stops the instance once its FIFO is deleted or moved. No agent could stop it then, and one would start a second.
fn stop_when_fifo_is_gone(mut orders: File, path: &Path, stop_timeout: Duration) -> io::Result<()> {
    let identity = |file: fs::Metadata| (file.dev(), file.ino());
    let own = identity(orders.metadata()?);
    let is_within_reach = || match fs::metadata(path) {
        Ok(file) => identity(file) == own,
        Err(error) => error.kind() != io::ErrorKind::NotFound,
    };
    while is_within_reach() {
        std::thread::sleep(ORDERS_POLL_INTERVAL);
    }
    orders.write_all(&encode(Order::StopBy(Tokio::now().saturating_add(stop_timeout))))
}
