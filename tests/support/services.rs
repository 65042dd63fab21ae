//! Agents, and the commands that manage services.

use std::fs::{self, OpenOptions};
use std::io::Write;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use quorate::services::watchdog::encode;
use quorate_state::services::supervision::watchdog::Order;
use serde_json::Value;
use tempfile::TempDir;

use super::cluster::Member;
use super::process::{Process, output_of, quorate};
use super::wait::eventually;

/// Runs `quorate` commands as a user at a terminal would, with a folder for service specs.
pub struct Terminal {
    endpoints: String,
    pub folder: TempDir,
    pub user: Option<String>,
}

impl Terminal {
    pub fn at(members: &[&Member]) -> Self {
        Self::for_endpoints(Vec::from_iter(members.iter().map(|member| member.client_port.url().to_string())).join(","))
    }

    pub fn for_endpoints(endpoints: String) -> Self {
        Self { endpoints, folder: TempDir::new().unwrap(), user: None }
    }

    pub fn command(&self, words: &str) -> Command {
        let mut command = quorate();
        command.env("QUORATE_ENDPOINTS", &self.endpoints).envs(self.user.iter().map(|user| ("QUORATE_USER", user)));
        command.args(words.split(' ')).current_dir(&self.folder);
        command
    }

    pub async fn run(&self, words: &str) -> String {
        output_of(&mut self.command(words)).await
    }

    pub async fn refusal(&self, words: &str) -> String {
        Process::spawn(&mut self.command(words)).failure().await
    }

    pub fn write(&self, file: &str, text: &str) {
        fs::write(self.folder.path().join(file), text).unwrap();
    }

    pub async fn apply(&self, text: &str) {
        self.write("web.toml", text);
        self.run("service apply web.toml").await;
    }

    pub async fn status(&self) -> Value {
        self.run("service status web --json").await.parse().unwrap()
    }

    pub async fn await_status(&self, what: &str, holds: impl Fn(&Value) -> bool) -> Value {
        eventually(what, async || Some(self.status().await).filter(&holds)).await
    }

    pub async fn await_state(&self, state: &str) -> Value {
        self.await_status(state, |status| status["state"] == state).await
    }

    pub fn agent(&self, name: &str, flags: &str) -> Agent {
        self.agent_in(TempDir::new().unwrap(), name, flags)
    }

    pub fn agent_in(&self, folder: TempDir, name: &str, flags: &str) -> Agent {
        fs::set_permissions(&folder, fs::Permissions::from_mode(0o755)).unwrap();
        let mut command = self.command(format!("agent --name {name} {flags}").trim_end());
        command.arg("--data-dir").arg(folder.path()).env("PATH", "/usr/bin:/bin");
        Agent { process: Process::spawn(&mut command), command, folder }
    }
}

/// A running agent. Dropping it kills the agent and its instances.
pub struct Agent {
    pub process: Process,
    pub command: Command,
    pub folder: TempDir,
}

impl Agent {
    pub async fn kill(&mut self) {
        self.process.signal(libc::SIGKILL);
        self.process.exit().await;
    }

    pub fn start_again(&mut self) {
        self.process = Process::spawn(&mut self.command);
    }

    pub fn runs(&self) -> Vec<PathBuf> {
        fs::read_dir(self.folder.path().join("runs"))
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| entry.path())
            .collect()
    }

    pub fn kill_instances(&self) {
        for run in self.runs() {
            let orders = OpenOptions::new().write(true).custom_flags(libc::O_NONBLOCK).open(run.join("orders"));
            orders.and_then(|mut orders| orders.write_all(&encode(Order::LiveUntil(Duration::ZERO)))).ok();
        }
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        self.process.end();
        self.kill_instances();
    }
}

pub fn pid_of(status: &Value, instance: usize) -> libc::pid_t {
    status["instances"][instance]["pid"].as_i64().filter(|&pid| pid > 1).expect("it has a process") as libc::pid_t
}

/// A field of `/proc/<pid>/stat`, counted from 0 after the process name. It is empty once the process has gone.
pub fn stat(pid: libc::pid_t, field: usize) -> String {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat")).unwrap_or_default();
    stat.rsplit(") ").next().and_then(|fields| fields.split(' ').nth(field)).unwrap_or_default().to_owned()
}

pub fn is_alive(pid: libc::pid_t) -> bool {
    !["", "Z"].contains(&&stat(pid, 0)[..])
}

/// Sends SIGKILL. Use it only on a process that one of the test's agents has just reported.
pub fn kill(pid: libc::pid_t) {
    // SAFETY: no memory is involved.
    assert_eq!(unsafe { libc::kill(pid, libc::SIGKILL) }, 0);
}
