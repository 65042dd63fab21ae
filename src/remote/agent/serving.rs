//! An instance while its process lives: its health, its pauses, and what the cluster is told of it.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use bytes::Bytes;
use tracing::warn;

use super::instance::{GLANCE, Instance};
use super::machine::{Order, Probe, Sighting};
use crate::core::registry;
use crate::core::services::keys::REPORTS;
use crate::core::services::launch::{PID_VARIABLE, Run};
use crate::core::services::records::{Fitness, Record, State, Want};
use crate::core::services::spec::Health;
use crate::engine::env::Runtime;
use crate::engine::task::{unless, within};
use crate::remote::Pace;

/// With no check, it is healthy once it has lived this long.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// Until its deadline, an instance that has yet to pass is checked often, and less so with time.
const EAGER_INTERVAL: Duration = Duration::from_millis(200);
const FAILURES_TO_BE_UNHEALTHY: u32 = 2;
/// Between leaving the registry and being stopped, so that resolvers hear of it first.
const LEAVING_TIME: Duration = Duration::from_millis(300);
const LEAVING_PATIENCE: Duration = Duration::from_secs(3);
const PAUSE_COMMAND_TIMEOUT: Duration = Duration::from_secs(30);
const CAUSES_TOLD_MAX: usize = 4;
const FAILING: &str = "its check fails: ";
const NOTE_CHARACTERS_MAX: usize = 300;

impl<R: Runtime> Instance<R> {
    fn current(&self) -> Run {
        self.run.lock().clone().expect("what has a process has a run")
    }

    fn address(&self, run: &Run) -> SocketAddr {
        (self.agent.shared.host.address, run.port).into()
    }

    fn listing(&self) -> registry::Instance {
        let (place, run) = (&self.place, self.run.lock().clone());
        let address = run.as_ref().map(|run| self.address(run).to_string()).unwrap_or_default();
        let mut listing =
            registry::Instance::new(&*place.service, address).with_id(format!("{}@{}", place.id, place.host));
        listing.tags = run.map(|run| run.spec.tags.clone()).unwrap_or_default();
        listing.in_datacenter(&self.agent.shared.host.datacenter)
    }

    pub(super) fn enter(&self, state: State) {
        self.publish(state, Fitness::Unhealthy);
    }

    /// Returns its key in the registry.
    fn publish(&self, state: State, fitness: Fitness) -> Bytes {
        let (listing, mut report) = (self.listing(), self.report.lock());
        if let Sighting::Alive { pid } = self.agent.shared.machine.look(&self.place) {
            report.pid = pid;
        }
        report.note = report.note.as_ref().map(|note| note.chars().take(NOTE_CHARACTERS_MAX).collect());
        (report.state, report.fitness) = (state, fitness);
        report.address = Some(listing.address.clone()).filter(|address| !address.is_empty());
        let key = registry::key_of(&listing);
        self.agent.shared.board.modify(|board| {
            board.set(key.clone(), (fitness >= Fitness::Healthy).then(|| registry::value_of(&listing)));
            board.set(self.place.key(REPORTS), Some(report.encode()));
            true
        });
        key
    }

    /// Leaves the registry, and gives that time to be known. With the cluster away, it goes on after a while.
    pub(super) async fn withdraw(&self, state: State) {
        let key = self.publish(state, Fitness::Unhealthy);
        within::<R, _>(LEAVING_PATIENCE, self.agent.shared.board.wait_until(|board| board.has_sent(&key))).await;
        R::sleep(LEAVING_TIME).await;
    }

    /// Never returns.
    pub(super) async fn serve(&self, mut is_settled: bool) {
        loop {
            let wish = self.wish.get();
            if wish == Some(Want::Pause) {
                if !self.current().is_paused {
                    self.withdraw(State::Running).await;
                }
                self.set_paused(true).await;
                self.enter(State::Paused);
                self.wish.wait_until(|&now| now != wish).await;
            } else {
                self.set_paused(false).await;
                unless(self.wish.wait_until(|&now| now == Some(Want::Pause)), self.watch_health(is_settled)).await;
            }
            is_settled = true;
        }
    }

    /// It is remembered as paused for as long as it may be, so after an agent's restart a command can run once too often.
    async fn set_paused(&self, is_paused: bool) {
        let (run, machine, mut pace) = (self.current(), &self.agent.shared.machine, Pace::default());
        if !is_paused && !run.is_paused {
            return;
        }
        self.change_run(|run| run.is_paused = true);
        match if is_paused { &run.spec.pause_command } else { &run.spec.resume_command } {
            None => machine.order(&self.place, if is_paused { Order::Freeze } else { Order::Thaw }),
            Some(command) => {
                while let Err(cause) =
                    pace.after::<R, _>(machine.probe(&run, self.beside(&run, command), PAUSE_COMMAND_TIMEOUT)).await
                {
                    let note =
                        format!("its {} command has failed: {cause}", if is_paused { "pause" } else { "resume" });
                    if self.report.lock().note.replace(note.clone()).as_ref() != Some(&note) {
                        warn!("{}: {}", self.place, note.escape_debug());
                        self.enter(if is_paused { State::Running } else { State::Paused });
                    }
                    if is_paused && self.wish.get() != Some(Want::Pause) {
                        return;
                    }
                }
            }
        }
        self.change_run(|run| run.is_paused = is_paused);
    }

    fn beside(&self, run: &Run, command: &[String]) -> Probe {
        let mut launch = run.launch(command, &self.agent.shared.host);
        if let Sighting::Alive { pid: Some(pid) } = self.agent.shared.machine.look(&self.place) {
            launch.variables.insert(PID_VARIABLE.to_owned(), pid.to_string());
        }
        Probe::Command(launch)
    }

    async fn check(&self, run: &Run, health: &Health) -> Result<(), String> {
        let probe = match health {
            Health { http: Some(path), .. } => Probe::Http(self.address(run), path.clone()),
            Health { command: Some(command), .. } => self.beside(run, command),
            _ => Probe::Tcp(self.address(run)),
        };
        self.agent.shared.machine.probe(run, probe, health.timeout).await
    }

    /// Never returns. It writes only when the verdict or its cause is new.
    async fn watch_health(&self, is_settled: bool) {
        let (run, began) = (self.current(), R::now());
        if !is_settled {
            R::sleep(GLANCE).await;
            self.enter(State::Running);
            R::sleep(if run.spec.health.is_none() { SETTLING_TIME } else { Duration::ZERO }).await;
        }
        let (mut healthy_since, mut failures, mut told, mut causes) = (None, 0, None, BTreeSet::new());
        loop {
            let outcome = if let Some(health) = &run.spec.health { self.check(&run, health).await } else { Ok(()) };
            failures = if outcome.is_ok() { 0 } else { FAILURES_TO_BE_UNHEALTHY.min(failures + 1) };
            healthy_since.take_if(|_| failures == FAILURES_TO_BE_UNHEALTHY);
            healthy_since = healthy_since.or(outcome.is_ok().then(R::now));
            let proven_at = healthy_since.map(|since| since + run.spec.update.min_healthy);
            let fitness = match proven_at {
                None => Fitness::Unhealthy,
                Some(at) if R::now() >= at && (outcome.is_ok() || told == Some(Fitness::Proven)) => Fitness::Proven,
                Some(_) => Fitness::Healthy,
            };
            let note = outcome.err().map(|cause| format!("{FAILING}{cause}"));
            // At first a server refuses connections, and only later shows what is wrong with it.
            let is_new_cause =
                fitness == Fitness::Unhealthy && causes.len() < CAUSES_TOLD_MAX && causes.insert(note.clone());
            if told.replace(fitness) != Some(fitness) || is_new_cause {
                let mut report = self.report.lock();
                report.note = note.or(report.note.take().filter(|note| !note.starts_with(FAILING)));
                drop(report);
                self.publish(State::Running, fitness);
            }
            let age = R::now() - began;
            let interval = match &run.spec.health {
                Some(health) if healthy_since.is_none() && age < run.spec.update.deadline => {
                    health.interval.min(EAGER_INTERVAL.max(age / 10))
                }
                Some(health) => health.interval,
                None if fitness == Fitness::Proven => return std::future::pending().await,
                None => run.spec.update.min_healthy,
            };
            R::sleep_until(proven_at.filter(|&at| at > R::now()).unwrap_or(Duration::MAX).min(R::now() + interval))
                .await;
        }
    }
}
