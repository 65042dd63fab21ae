//! `quorate service` and `quorate host`.

pub(crate) mod agent;
mod logs;
mod specs;
mod tables;

use std::io::IsTerminal;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use quorate::flags::{Failure, seconds};
use quorate::grpc::schema::to_json;
use quorate_host::runtime::Tokio;
use quorate_remote::Error;
use quorate_remote::services::waiting::WaitOutcome;
use quorate_state::error::Code;
use quorate_state::methods;
use quorate_state::proto::own::*;

use super::connection::endpoints::Endpoints;
use super::output::Output;

type Client = quorate_remote::Client<Tokio>;

const PRUNING_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Service {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Subcommand)]
enum Action {
    /// Create or change services from their specs
    Apply {
        /// In TOML; - for standard input
        #[arg(required = true)]
        files: Vec<PathBuf>,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Apply every .toml file in a folder, all or none
    Sync {
        folder: PathBuf,
        /// Stop and remove the services that it lacks
        #[arg(long)]
        prune: bool,
        /// Only say what would change
        #[arg(long)]
        dry_run: bool,
    },
    /// Print a line for each service
    List,
    /// Print a service's instances, and what holds it up
    Status { name: Option<String> },
    /// Run a service that is stopped or paused
    Start { name: String },
    /// Stop all its instances
    Stop { name: String },
    /// Freeze them, or run its pause command
    Pause { name: String },
    /// Replace them, a few at a time
    Restart { name: String },
    /// Change how many there are
    Scale {
        name: String,
        /// How many there are to be
        #[arg(value_parser = count, allow_negative_numbers = true)]
        instances: u32,
    },
    /// Forget a service that has no instances left
    Remove { name: String },
    /// Print what its instances have written
    Logs {
        name: String,
        /// Only this one's, with no prefix
        #[arg(long, value_name = "ID")]
        instance: Option<u32>,
        /// Go on as they write more
        #[arg(short, long)]
        follow: bool,
    },
    /// Wait until the applied version runs everywhere, none is left, or all are paused
    Wait {
        name: String,
        #[arg(long = "for", value_name = "STATE", default_value = "running", value_parser = ["running", "stopped", "paused"])]
        state: String,
        /// Fail after this long [default: never]
        #[arg(long, value_name = "SECONDS", value_parser = seconds)]
        timeout: Option<Duration>,
        /// The one that has to run, as `apply --json` gives it [default: the last that was applied]
        #[arg(long, value_name = "ID")]
        version: Option<String>,
    },
    /// Let nothing start, in the whole cluster
    Lock,
    /// Let all that the lock has held back go on
    Unlock,
}

fn count(text: &str) -> Result<u32, &'static str> {
    if text.trim().starts_with(['+', '-']) {
        return Err("give the number that there are to be, with no sign, and not a change");
    }
    text.trim().parse().map_err(|_| "it is not a whole number")
}

impl Service {
    pub async fn run(self) -> Result<(), Failure> {
        let (client, output) = (self.endpoints.client().await?.0, self.output);
        let control = |name, action: &str, instances| ControlRequest { name, action: action.to_owned(), instances };
        let request = match self.action {
            Action::Apply { files, dry_run } => {
                return apply(
                    &client,
                    output,
                    ApplyRequest { specs: specs::from_files(&files)?, prune: false, dry_run },
                )
                .await;
            }
            Action::Sync { folder, prune, dry_run } => {
                return apply(
                    &client,
                    output,
                    ApplyRequest { specs: specs::from_folder(&folder, prune)?, prune, dry_run },
                )
                .await;
            }
            Action::List => return show(&client, output, None).await,
            Action::Status { name } => return show(&client, output, name).await,
            Action::Logs { name, instance, follow } => {
                return logs::print(&client, output, LogsRequest { name, instance, follow }).await;
            }
            Action::Wait { name, state, timeout, version } => {
                let service = wait(&client, &name, &state, version, timeout).await.map_err(plain)??;
                service
                    .notes
                    .iter()
                    .for_each(|note| eprintln!("note on {name}: {}", note.replace(char::is_control, " ")));
                return Ok(output.print(|| to_json(&service), [format!("{name} is {state}")])?);
            }
            action @ (Action::Lock | Action::Unlock) => {
                let request = SetLockRequest { unlock: matches!(action, Action::Unlock) };
                return tell(output, &client.write(methods::SET_LOCK, request).await.map_err(plain)?, "");
            }
            Action::Start { name } => control(name, "start", None),
            Action::Stop { name } => control(name, "stop", None),
            Action::Pause { name } => control(name, "pause", None),
            Action::Restart { name } => control(name, "restart", None),
            Action::Scale { name, instances } => control(name, "scale", Some(instances)),
            Action::Remove { name } => control(name, "remove", None),
        };
        tell(output, &client.write(methods::CONTROL, request).await.map_err(plain)?, "")
    }
}

/// Turns a refusal into the member's message without its `quorate: ` prefix, which is added again on printing.
pub(super) fn plain(error: Error) -> Failure {
    match error {
        Error::Refused { message, .. } => message.trim_start_matches("quorate: ").replace(char::is_control, " ").into(),
        error => error.into(),
    }
}

fn tell(output: Output, response: &ChangesResponse, remark: &str) -> Result<(), Failure> {
    for Change { name, notes, .. } in &response.changes {
        notes.iter().for_each(|note| eprintln!("note on {name}: {}", note.replace(char::is_control, " ")));
    }
    let line = |Change { name, change, .. }: &Change| format!("{name} {change}{remark}").trim_start().to_owned();
    Ok(output.print(|| to_json(response), response.changes.iter().map(line))?)
}

async fn apply(client: &Client, output: Output, request: ApplyRequest) -> Result<(), Failure> {
    let dry_run = request.dry_run;
    let response = client.write(methods::APPLY, request).await.map_err(plain)?;
    tell(output, &response, if dry_run { " (dry run)" } else { "" })?;
    for pruned in response.changes.iter().filter(|each| !dry_run && each.change == "removed") {
        match wait(client, &pruned.name, "stopped", None, Some(PRUNING_TIMEOUT)).await {
            Err(Error::Refused { code, .. }) if code == Code::NotFound as i32 => {}
            outcome => _ = outcome.map_err(plain)??,
        }
    }
    Ok(())
}

async fn show(client: &Client, output: Output, name: Option<String>) -> Result<(), Failure> {
    let request = ServicesRequest { name: name.clone().unwrap_or_default() };
    let response = client.read(methods::SERVICES, request).await.map_err(plain)?;
    Ok(match (name, &response.services[..]) {
        (Some(_), [service]) => output.print(|| to_json(service), tables::service(service)),
        _ => output.print(|| to_json(&response), tables::services(&response)),
    }?)
}

/// Waits for a service to reach `state`. The inner error says why it did not.
async fn wait(
    client: &Client,
    name: &str,
    state: &str,
    version: Option<String>,
    timeout: Option<Duration>,
) -> Result<Result<ServiceStatus, String>, Error> {
    let request = WaitRequest {
        name: name.into(),
        state: state.into(),
        version: version.unwrap_or_default(),
        ..Default::default()
    };
    let mut last = String::new();
    // Print progress only to a terminal, since only a person wants to know what is taking so long.
    let progress = |service: &ServiceStatus| {
        if std::io::stderr().is_terminal() && std::mem::replace(&mut last, tables::standing(service)) != last {
            eprintln!("waiting: {last}");
        }
    };
    let standing = match client.wait_for_service(request, timeout, progress).await? {
        WaitOutcome::Reached(service) => return Ok(Ok(service)),
        WaitOutcome::Failed(cause) => return Ok(Err(format!("{name}: {}", cause.replace(char::is_control, " ")))),
        WaitOutcome::TimedOut(service) => tables::standing(&service),
        WaitOutcome::Unanswered(cause) => cause,
    };
    Ok(Err(format!("timed out waiting for {name} to be {state}: {standing}")))
}

#[derive(Args)]
pub struct Host {
    #[command(subcommand)]
    action: HostAction,
    #[command(flatten)]
    output: Output,
    #[command(flatten)]
    endpoints: Endpoints,
}

#[derive(Subcommand)]
enum HostAction {
    /// Print a line for each host
    List,
    /// Move a host's instances away, and give it no more
    Drain { name: String },
    /// Let it have instances again
    Undrain { name: String },
    /// Take a host that is gone for good off the list
    Forget { name: String },
}

impl Host {
    pub async fn run(self) -> Result<(), Failure> {
        let client = self.endpoints.client().await?.0;
        let request = match self.action {
            HostAction::Drain { name } => DrainRequest { name, undrain: false },
            HostAction::Undrain { name } => DrainRequest { name, undrain: true },
            HostAction::Forget { name } => {
                return tell(
                    self.output,
                    &client.write(methods::FORGET, ForgetRequest { name }).await.map_err(plain)?,
                    "",
                );
            }
            HostAction::List => {
                let response = client.read(methods::HOSTS, HostsRequest {}).await.map_err(plain)?;
                return Ok(self.output.print(|| to_json(&response), tables::hosts(&response.hosts))?);
            }
        };
        tell(self.output, &client.write(methods::DRAIN, request).await.map_err(plain)?, "")
    }
}
