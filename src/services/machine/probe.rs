//! Runs a health check's or a hook's command under its own watchdog, so that no process of it outlives the command or
//! the agent.

use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::process::Stdio;
use std::time::Duration;

use quorate_host::runtime::Tokio;
use quorate_rt::Runtime;
use quorate_state::services::supervision::watchdog::Order;
use tokio::io::AsyncWriteExt;

use super::command::{CommandSpec, inherited};
use super::leftovers::{MARKER_VARIABLE, kill_marked};
use super::runner::describe;
use crate::services::watchdog::{encode, guard, own_program};

/// The hidden subcommand that calls [`guard_probe`].
pub const SUBCOMMAND: &str = "probe";
/// The time added to a command's timeout, for the watchdog to start and to kill what is left.
const WATCHDOG_ALLOWANCE: Duration = Duration::from_secs(10);

/// Runs the command, and fails with the reason if it does. Dropping the future closes the watchdog's input, which kills
/// the command.
pub(super) async fn run(mut command_spec: CommandSpec, timeout: Duration) -> Result<(), String> {
    let marker = format!("probe-{:016x}", rand::random::<u64>());
    command_spec.launch.variables.insert(MARKER_VARIABLE.to_owned(), marker.clone());
    let running = async {
        let mut watchdog = tokio::process::Command::from(own_program(SUBCOMMAND));
        watchdog.env_clear().envs(inherited()).process_group(0);
        let mut watchdog = watchdog.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let mut input = watchdog.stdin.take().ok_or(io::ErrorKind::BrokenPipe)?;
        input.write_all(&[&serde_json::to_vec(&(command_spec, timeout))?[..], b"\n"].concat()).await?;
        watchdog.wait_with_output().await
    };
    match tokio::time::timeout(timeout.saturating_add(WATCHDOG_ALLOWANCE), running).await {
        Ok(Ok(output)) if output.status.success() && output.stdout.is_empty() => Ok(()),
        Ok(Ok(output)) if output.status.success() => Err(String::from_utf8_lossy(&output.stdout).into_owned()),
        Ok(Ok(_)) => {
            while kill_marked(&marker) {
                tokio::time::sleep(Duration::from_millis(50)).await;
            }
            Err("its watchdog was killed".to_owned())
        }
        Ok(Err(error)) => Err(format!("it cannot be run: {error}")),
        Err(_) => Err(timed_out(timeout)),
    }
}

fn timed_out(timeout: Duration) -> String {
    format!("it did not end within {timeout:?}")
}

/// Runs a probe's command inside the watchdog process. Returns why the command failed, if it did.
pub fn guard_probe() -> io::Result<Option<String>> {
    let (mut input, mut line) = (BufReader::new(io::stdin()), String::new());
    input.read_line(&mut line)?;
    let (command_spec, timeout): (CommandSpec, Duration) = serde_json::from_str(&line)?;
    let began = Tokio::now();
    let orders = Cursor::new(encode(Order::LiveUntil(began.saturating_add(timeout)))).chain(input);
    let status = command_spec.command().and_then(|mut command| {
        command.stdout(Stdio::null()).stderr(Stdio::null());
        guard(orders, command, drop)
    });
    Ok(match status {
        Ok(status) if status.success() => None,
        Ok(status) if status.code().is_none() && Tokio::now() - began >= timeout => Some(timed_out(timeout)),
        Ok(status) => Some(describe(status)),
        Err(error) => Some(format!("it cannot be run: {error}")),
    })
}
