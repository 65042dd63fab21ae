//! Checks whether a running instance is healthy, and whether it listens at its address.

use std::collections::BTreeSet;
use std::net::SocketAddr;
use std::time::Duration;

use quorate_rt::Runtime;
use quorate_rt::task::within;
use quorate_state::services::records::{InstanceHealth, State};
use quorate_state::services::spec::Health;
use quorate_state::services::supervision::launch::InstanceRecord;
use quorate_state::services::supervision::listeners::Listener;

use super::instance::{Instance, POLL_INTERVAL, PORT_TIMEOUT};
use super::machine::Probe;
use super::readiness::{Readiness, port_taken};

/// An instance with no health check is healthy once it has run for this long.
const SETTLING_TIME: Duration = Duration::from_millis(500);
/// How often an instance is checked at first, until it is in the registry. The interval grows with its age.
const EAGER_INTERVAL: Duration = Duration::from_millis(200);
const INTERVAL_WITHOUT_CHECK: Duration = Duration::from_secs(2);
const FAILURES_TO_BE_UNHEALTHY: u32 = 2;
const CAUSES_TOLD_MAX: usize = 4;
/// The longest start-up time to record. An instance that listens later was waiting for something, as a standby does.
const START_TIME_MAX: Duration = Duration::from_secs(1800);
const FAILING: &str = "its check fails: ";
const UNLISTED: &str = "it is not in the registry: ";

/// What one round of checking has found.
struct Observation {
    outcome: Result<(), String>,
    /// Why the instance must stay out of the registry even if it is healthy.
    unlisted: Option<String>,
    has_foreign_listener: bool,
}

impl<R: Runtime> Instance<R> {
    /// Runs the health check once, and then sees who listens at the address.
    async fn probe(&self, run: &InstanceRecord, address: SocketAddr) -> (Result<(), String>, Listener) {
        let machine = &self.agent.shared.machine;
        let mut outcome = Ok(());
        if let Some(health) = &run.spec.health {
            let probe = match health {
                Health { http: Some(path), .. } => {
                    Probe::Http(address, run.fill_in(path, &self.agent.shared.host.borrow()))
                }
                Health { command: Some(command), .. } => self.auxiliary_command(run, command),
                _ => Probe::Tcp(address),
            };
            outcome = machine.probe(run, probe, health.timeout).await;
        }
        (outcome, machine.listener(&self.placement_id, address).await)
    }

    async fn observe(&self, run: &InstanceRecord, has_to_listen: bool) -> Observation {
        let address = self.address(run);
        let asks_port =
            run.spec.health.as_ref().is_some_and(|health| health.http.is_some() || health.command.is_none());
        let (outcome, listener) = match self.probe(run, address).await {
            (Ok(()), listener) if asks_port && !matches!(listener, Listener::Own | Listener::Foreign) => {
                // The answer may have come from another program, which has left the port since.
                self.probe(run, address).await
            }
            seen => seen,
        };
        let absence = match listener {
            Listener::Own => None,
            Listener::Foreign => Some(port_taken(address)),
            Listener::OwnElsewhere(other) => {
                Some(format!("it listens on {other}, not {}; bind it to ${{QUORATE_ADDRESS}}", address.ip()))
            }
            Listener::ForeignElsewhere | Listener::Nobody => Some("it does not listen on its PORT".to_owned()),
        };
        let has_foreign_listener = listener == Listener::Foreign && (asks_port || run.spec.port.is_some());
        let outcome = match (outcome, &absence) {
            (_, Some(absence)) if has_foreign_listener => Err(absence.clone()),
            (Err(cause), Some(absence)) if asks_port && matches!(listener, Listener::OwnElsewhere(_)) => {
                Err(format!("{FAILING}{cause}; {absence}"))
            }
            (Ok(()), Some(absence)) if has_to_listen && !asks_port => {
                Err(format!("the last version was in the registry, but {absence}"))
            }
            (outcome, _) => outcome.map_err(|cause| format!("{FAILING}{cause}")),
        };
        // If an HTTP or TCP check passes although no socket listens, the kernel forwards the port,
        // so list the instance.
        Observation { outcome, unlisted: absence.filter(|_| !asks_port), has_foreign_listener }
    }

    /// Checks the instance's health for ever. It publishes a report only when the result or its cause changes.
    pub(super) async fn watch_health(&self, readiness: Option<Readiness>) {
        let (run, began, host) = (self.current(), R::now(), &self.agent.shared.host);
        let Readiness { min_healthy, has_to_listen } = readiness.unwrap_or(Readiness::new(&run.spec, None, false));
        if readiness.is_some() {
            R::sleep(POLL_INTERVAL).await;
            self.enter(State::Running);
            R::sleep(if run.spec.health.is_none() { SETTLING_TIME } else { Duration::ZERO }).await;
        }
        let (mut healthy_since, mut foreign_listener_since, mut failures) = (None::<Duration>, None, 0);
        let (mut told, mut causes, mut last_note, mut is_timed) =
            (None::<(InstanceHealth, _, _, _)>, BTreeSet::new(), None, readiness.is_some());
        loop {
            let address = self.agent.address();
            let Observation { outcome, unlisted, has_foreign_listener } = self.observe(&run, has_to_listen).await;
            let now = R::now();
            failures = if outcome.is_ok() { 0 } else { FAILURES_TO_BE_UNHEALTHY.min(failures + 1) };
            if healthy_since.take_if(|_| failures == FAILURES_TO_BE_UNHEALTHY || has_foreign_listener).is_some() {
                self.report.lock().lapses += 1;
            }
            healthy_since = healthy_since.or(outcome.is_ok().then_some(now));
            foreign_listener_since = foreign_listener_since.or(Some(now)).filter(|_| has_foreign_listener);
            let proven_at = healthy_since.map(|since| since.saturating_add(min_healthy));
            let was_proven = matches!(told, Some((InstanceHealth::Proven, ..)));
            let fitness = match proven_at {
                None => InstanceHealth::Unhealthy,
                Some(at) if now >= at && (outcome.is_ok() || was_proven) => InstanceHealth::Proven,
                Some(_) => InstanceHealth::Healthy,
            };
            let (is_healthy, is_blocked) =
                (healthy_since.is_some(), foreign_listener_since.is_some_and(|since| now - since >= PORT_TIMEOUT));
            let (is_listed, is_blocked) = (is_healthy && unlisted.is_none(), is_blocked && run.spec.port.is_some());
            if is_healthy && std::mem::take(&mut is_timed) {
                self.note_start_time(now - began);
            }
            if is_listed && !self.current().was_listed {
                // The next version must listen before it is healthy, so the time until listening is the start-up time.
                if readiness.is_some() && now - began <= START_TIME_MAX {
                    self.note_start_time(now - began);
                }
                self.change_run(|run| run.was_listed = true);
            }
            // Report several causes: a server first refuses connections, and only later shows what is wrong with it.
            let cause = outcome.err().filter(|_| !is_healthy);
            let is_new_cause = cause.is_some() && causes.len() < CAUSES_TOLD_MAX && causes.insert(cause.clone());
            let verdict = (fitness, unlisted.clone(), is_blocked, address);
            if told.replace(verdict.clone()) != Some(verdict) || is_new_cause {
                let mut report = self.report.lock();
                let crash =
                    report.note.take().filter(|note| Some(note) != last_note.as_ref() && !note.starts_with(UNLISTED));
                let crash = crash.filter(|note| !note.starts_with(FAILING));
                report.note = cause.clone().or(crash).or(unlisted.map(|reason| format!("{UNLISTED}{reason}")));
                (report.is_blocked, last_note) = (is_blocked, cause);
                drop(report);
                self.publish(State::Running, fitness, is_listed);
            }
            let usual = run.spec.health.as_ref().map_or(INTERVAL_WITHOUT_CHECK, |health| health.interval);
            // Once the health check passes, it runs no more often than the spec says.
            let is_eager = !is_listed && (!is_healthy || run.spec.health.is_none());
            let interval = if is_eager { usual.min(EAGER_INTERVAL.max((now - began) / 10)) } else { usual };
            let until_proven = proven_at.filter(|&at| at > now).map_or(Duration::MAX, |at| at - now);
            within::<R, _>(interval.min(until_proven), host.wait_until(|host| host.address != address)).await;
        }
    }

    fn note_start_time(&self, time: Duration) {
        let start_ms = Some(time.as_millis() as u64);
        self.report.lock().start_ms = start_ms;
        self.change_run(|run| run.start_ms = start_ms);
    }
}
