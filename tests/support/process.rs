//! A child process that never outlives its test, and shows its output if the test fails.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::Duration;

use tempfile::TempDir;

use super::wait::{eventually, until};

const LINES_SHOWN_MAX: usize = 60;

/// A command with an empty environment, since the caller's could hold flags or endpoints.
pub fn command(program: impl AsRef<Path>) -> Command {
    let mut command = Command::new(program.as_ref());
    command.env_clear().stdin(Stdio::null());
    command
}

/// A command for the `quorate` binary. `QUORATE_UNDER_TEST` selects another build, to confirm that a regression test
/// fails on a build that has the bug.
pub fn quorate() -> Command {
    command(std::env::var_os("QUORATE_UNDER_TEST").unwrap_or_else(|| env!("CARGO_BIN_EXE_quorate").into()))
}

/// Runs a command that has to succeed, and returns what it printed.
pub async fn output_of(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    let status = process.exit().await;
    assert!(status.success(), "{command:?} ended with {status}");
    process.stdout()
}

pub struct Process {
    child: Child,
    description: String,
    /// The folder for the child's stdout and stderr. They go to files, since an unread pipe would stall the child.
    output: TempDir,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let output = TempDir::new().unwrap();
        let file = |name| File::create(output.path().join(name)).unwrap();
        command.stdout(file("stdout")).stderr(file("stderr"));
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        let child = command.spawn().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
        Self { child, description: format!("{command:?}"), output }
    }

    pub fn stdout(&self) -> String {
        self.read("stdout")
    }

    pub fn stderr(&self) -> String {
        self.read("stderr")
    }

    fn read(&self, name: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.output.path().join(name)).unwrap_or_default()).into_owned()
    }

    pub async fn await_log(&self, text: &str) {
        until(&format!("{text:?} in the log"), || self.stderr().contains(text)).await;
    }

    pub async fn await_output(&self, text: &str) {
        until(&format!("{text:?} in the output"), || self.stdout().contains(text)).await;
    }

    pub fn is_running(&mut self) -> bool {
        self.child.try_wait().unwrap().is_none()
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn end(&mut self) {
        self.child.kill().ok();
        self.child.wait().ok();
    }

    pub fn signal(&mut self, signal: libc::c_int) {
        assert!(self.is_running(), "{} has already ended", self.description);
        // SAFETY: no memory is involved. The child is not reaped, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as libc::pid_t, signal) }, 0);
    }

    pub async fn exit(&mut self) -> ExitStatus {
        eventually("a process to end", async || self.child.try_wait().unwrap()).await
    }

    /// Waits for the exit with a custom time limit, as another program's whole test suite needs.
    pub async fn exit_within(&mut self, time_limit: Duration) -> ExitStatus {
        let ended = async {
            while self.is_running() {
                tokio::time::sleep(Duration::from_millis(200)).await;
            }
        };
        tokio::time::timeout(time_limit, ended)
            .await
            .unwrap_or_else(|_| panic!("waited {time_limit:?} for a process to end"));
        self.exit().await
    }

    /// Waits for the process to exit with code 1, and returns the one line in which it says why.
    pub async fn failure(&mut self) -> String {
        assert_eq!(self.exit().await.code(), Some(1));
        let stderr = self.stderr();
        let reasons: Vec<_> = stderr.lines().filter(|line| line.starts_with("quorate: ")).collect();
        assert_eq!(reasons, Vec::from_iter(stderr.lines().last()), "the reason comes once, and last");
        (*reasons.first().expect("a reason is given")).to_owned()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.child.kill().ok();
        let status = self.child.wait();
        if std::thread::panicking() {
            eprintln!("---- {} ({status:?})", self.description);
            for text in [self.stdout(), self.stderr()] {
                let hidden = text.lines().count().saturating_sub(LINES_SHOWN_MAX);
                text.lines().skip(hidden).for_each(|line| eprintln!("{line:.400}"));
            }
        }
    }
}

/// Has the child killed when its parent dies. This covers a test run that is killed, and so runs no destructors.
fn die_with_parent() -> std::io::Result<()> {
    #[cfg(target_os = "linux")]
    // SAFETY: this option takes a number, and no pointer.
    if unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) } != 0 {
        return Err(std::io::Error::last_os_error());
    }
    Ok(())
}
