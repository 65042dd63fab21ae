//! An instance while its process is alive: pausing and resuming it, and publishing its report and registry entry.

use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::discovery::registry;
use quorate_state::services::keys::REPORTS;
use quorate_state::services::records::{InstanceHealth, Record, State, TargetState};
use quorate_state::services::supervision::launch::InstanceRecord;
use quorate_state::services::supervision::survivors::RunState;
use quorate_state::services::supervision::watchdog::Order;
use quorate_state::services::variables::PID_VARIABLE;
use tracing::warn;

use super::instance::Instance;
use super::machine::Probe;
use super::readiness::Readiness;
use crate::Backoff;

const LEAVING_TIMEOUT: Duration = Duration::from_secs(3);
const PAUSE_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const NOTE_CHARACTERS_MAX: usize = 300;

impl<R: Runtime> Instance<R> {
    pub(super) fn current(&self) -> InstanceRecord {
        self.run.lock().clone().expect("what has a process has a run")
    }

    pub(super) fn address(&self, run: &InstanceRecord) -> SocketAddr {
        (self.agent.address(), run.port).into()
    }

    fn listing(&self) -> registry::Instance {
        let (placement_id, run) = (&self.placement_id, self.run.lock().clone());
        let address = run.as_ref().map(|run| self.address(run).to_string()).unwrap_or_default();
        let mut listing = registry::Instance::new(&*placement_id.service, address)
            .with_id(format!("{}@{}", placement_id.id, placement_id.host));
        if let Some(run) = run {
            listing = listing
                .with_metadata("instance", placement_id.id.to_string())
                .with_metadata("version", &*run.placement.edition)
                .with_metadata("host", &*placement_id.host);
            listing.tags = run.spec.tags.clone();
        }
        listing.in_datacenter(&self.agent.shared.host.borrow().datacenter)
    }

    pub(super) fn enter(&self, state: State) {
        self.publish(state, InstanceHealth::Unhealthy, false);
    }

    /// Queues the instance's report, and adds or removes its registry entry. Returns the entry's key.
    pub(super) fn publish(&self, state: State, fitness: InstanceHealth, is_listed: bool) -> Bytes {
        let (listing, run, mut report) = (self.listing(), self.run.lock().clone(), self.report.lock());
        report.needs_restart = false;
        if let RunState::Alive { pid } = self.agent.shared.machine.run_state(&self.placement_id) {
            report.pid = pid.or(report.pid);
            report.needs_restart = run.iter().any(|run| run.has_outdated_location(&self.agent.shared.host.borrow()));
        }
        report.note = report.note.as_ref().map(|note| note.chars().take(NOTE_CHARACTERS_MAX).collect());
        (report.state, report.fitness, report.is_listed) = (state, fitness, is_listed);
        report.address = Some(listing.address.clone()).filter(|address| !address.is_empty());
        let key = registry::key_of(&listing);
        // If the host's datacenter has changed, remove the entry that an earlier agent made under the old one.
        let earlier = run.and_then(|run| run.started_at).filter(|(_, datacenter)| *datacenter != listing.datacenter);
        self.agent.shared.published.modify(|published| {
            if let Some((_, datacenter)) = earlier {
                published.set(registry::key_of(&listing.clone().in_datacenter(datacenter)), None);
            }
            published.set(key.clone(), is_listed.then(|| registry::value_of(&listing)));
            published.set(self.placement_id.key(REPORTS), Some(report.encode()));
            true
        });
        key
    }

    /// Removes the instance from the registry, and waits `shutdown_delay` for clients to notice. If the cluster is
    /// unreachable, it continues after `LEAVING_TIMEOUT`.
    pub(super) async fn withdraw(&self, state: State) {
        let (key, shared) = (self.publish(state, InstanceHealth::Unhealthy, false), &self.agent.shared);
        within::<R, _>(LEAVING_TIMEOUT, shared.published.wait_until(|published| published.has_sent(&key))).await;
        let delay = self.run.lock().as_ref().filter(|run| run.was_listed).map(|run| run.spec.shutdown_delay());
        if let Some(delay) = delay {
            within::<R, _>(delay, shared.is_closing.wait_until(|&is_closing| is_closing)).await;
            self.change_run(|run| run.was_listed = false);
        }
    }

    /// Pauses and resumes the process to follow its desired state, and checks its health while it runs. Never returns.
    pub(super) async fn serve(&self, mut readiness: Option<Readiness>) {
        loop {
            let desired_state = self.desired_state.get();
            if desired_state == Some(TargetState::Pause) {
                let is_new = self.desired_state.wait_until(|&now| now != desired_state);
                if !self.current().is_paused && unless(is_new, self.withdraw(State::Running)).await.is_none() {
                    continue;
                }
                self.set_paused(true).await;
                self.enter(State::Paused);
                self.desired_state.wait_until(|&now| now != desired_state).await;
            } else {
                self.set_paused(false).await;
                unless(
                    self.desired_state.wait_until(|&now| now == Some(TargetState::Pause)),
                    self.watch_health(readiness),
                )
                .await;
            }
            readiness = None;
        }
    }

    /// Pauses or resumes the instance. It is stored as paused for as long as it might be, so after an agent's restart
    /// the pause or resume command can run one extra time.
    async fn set_paused(&self, is_paused: bool) {
        let (run, machine, mut backoff) = (self.current(), &self.agent.shared.machine, Backoff::default());
        if !is_paused && !run.is_paused {
            return;
        }
        self.change_run(|run| run.is_paused = true);
        match if is_paused { &run.spec.pause_command } else { &run.spec.resume_command } {
            None => machine.order(&self.placement_id, if is_paused { Order::Freeze } else { Order::Thaw }),
            Some(command) => {
                while let Err(cause) = backoff
                    .after::<R, _>(machine.probe(&run, self.auxiliary_command(&run, command), PAUSE_COMMAND_TIMEOUT))
                    .await
                {
                    let note =
                        format!("its {} command has failed: {cause}", if is_paused { "pause" } else { "resume" });
                    if self.report.lock().note.replace(note.clone()).as_ref() != Some(&note) {
                        warn!("{}: {}", self.placement_id, note.escape_debug());
                        self.enter(if is_paused { State::Running } else { State::Paused });
                    }
                    if is_paused && self.desired_state.get() != Some(TargetState::Pause) {
                        return;
                    }
                }
            }
        }
        self.change_run(|run| run.is_paused = is_paused);
    }

    pub(super) fn auxiliary_command(&self, run: &InstanceRecord, command: &[String]) -> Probe {
        let mut launch = run.launch(command, &self.agent.shared.host.borrow());
        if let RunState::Alive { pid: Some(pid) } = self.agent.shared.machine.run_state(&self.placement_id) {
            launch.variables.insert(PID_VARIABLE.to_owned(), pid.to_string());
        }
        Probe::Command(launch)
    }
}
