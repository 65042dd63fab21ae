//! Supervises one placement, from the instance's first start to its confirmed exit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::task::unless;
use quorate_state::random::RandomSource;
use quorate_state::services::keys::{PlacementId, REPORTS};
use quorate_state::services::records::{Placement, Report, State, TargetState};
use quorate_state::services::supervision::launch::InstanceRecord;
use quorate_state::services::supervision::listeners::Listener;
use quorate_state::services::supervision::restart::RestartBackoff;
use quorate_state::services::supervision::survivors::RunState;
use quorate_state::services::supervision::watchdog::Order;
use tracing::{info, warn};

use super::readiness::{Readiness, port_taken};
use super::{Agent, DesiredState};
use crate::{Backoff, RETRY_INTERVAL};

pub(super) const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// If another program holds an instance's fixed port for this long, the instance asks for another host.
pub(super) const PORT_TIMEOUT: Duration = Duration::from_secs(5);
/// The ports to assign to instances. They lie below the ephemeral range that systems use for outgoing connections.
const PORTS: Range<u16> = 12_000..22_000;
const PORT_TRIES_MAX: usize = 1000;
const WAITING: &str = "another instance on its host still has its room or its port";

/// The agent's state for one placement.
pub(super) struct Instance<R> {
    pub agent: Agent<R>,
    pub placement_id: PlacementId,
    placement: Placement,
    pub desired_state: DesiredState,
    /// The instance's stored state. `None` until its first start.
    pub run: Mutex<Option<InstanceRecord>>,
    pub report: Mutex<Report>,
    /// With `at_most_one`: when the read that last renewed the instance's TTL was sent.
    pub renewed: Mutex<Duration>,
}

impl<R: Runtime> Instance<R> {
    pub fn new(
        agent: Agent<R>,
        placement_id: PlacementId,
        placement: Placement,
        run: Option<InstanceRecord>,
        desired_state: DesiredState,
    ) -> Self {
        let host = agent.shared.host.get();
        let run = run
            .map(|run| InstanceRecord { started_at: run.started_at.or(Some((host.address, host.datacenter))), ..run });
        let (crashes, start_ms) = run.as_ref().map(|run| (run.crashes, run.start_ms)).unwrap_or_default();
        let (run, report) = (Mutex::new(run), Mutex::new(Report { crashes, start_ms, ..Report::default() }));
        // `renewed` may be too late for a process from an earlier agent, but its watchdog has the real deadline.
        Self { agent, placement_id, placement, desired_state, run, report, renewed: Mutex::new(R::now()) }
    }

    pub async fn supervise(self) {
        let shared = &self.agent.shared;
        unless(self.agent.told_to_stop(&self.desired_state), self.keep_running()).await;
        self.stop().await;
        shared.machine.forget(&self.placement_id);
        shared.reservations.modify(|reservations| reservations.remove(&self.placement_id).is_some());
        if shared.is_closing.get() {
            return std::future::pending().await;
        }
        self.report.lock().signature = self.ttl().map(|_| shared.key.sign_exit(&self.placement_id));
        self.enter(State::Stopped);
        self.desired_state.wait_until(Option::is_none).await;
        shared.published.modify(|published| {
            published.set(self.placement_id.key(REPORTS), None);
            true
        });
    }

    async fn keep_running(&self) {
        let mut restarts = RestartBackoff::default();
        loop {
            if self.run.lock().is_none() {
                // A process that is alive here has lost its record, and its runner is stopping it.
                self.await_exit().await;
            }
            // A process taken over from an earlier agent has no readiness requirements to meet.
            let started = if self.is_alive() { Ok(None) } else { self.start(restarts.short_uptime()).await.map(Some) };
            let began = R::now();
            let cause = match started {
                Ok(readiness) => {
                    // This is `None` if the TTL of an `at_most_one` instance is about to run out.
                    let exited = unless(self.renew_until_ttl_runs_out(), self.await_exit());
                    unless(self.serve(readiness), exited).await.flatten()
                }
                Err(cause) => Some(cause),
            };
            let Some(cause) = cause else {
                warn!(
                    "stopping {}: the cluster has not confirmed in time that it is still wanted here",
                    self.placement_id
                );
                self.report.lock().note = Some("it was stopped while the cluster was out of reach".to_owned());
                self.enter(State::Stopping);
                self.end_process().await;
                continue;
            };
            let pause = restarts.handle_exit(R::now() - began, &mut R::random);
            warn!("{} starts again in {pause:.1?}: {}", self.placement_id, cause.replace(char::is_control, " "));
            self.note_crash(cause);
            unless(
                self.desired_state.wait_until(|&desired_state| desired_state != Some(TargetState::Run)),
                R::sleep(pause),
            )
            .await;
        }
    }

    /// Reports why the instance cannot start yet.
    pub fn report_waiting(&self, note: String) {
        self.report.lock().note = Some(note);
        self.enter(self.idle_state());
    }

    fn note_crash(&self, cause: String) {
        let crashes = self.report.lock().crashes.saturating_add(1);
        self.change_run(|run| run.crashes = crashes);
        let mut report = self.report.lock();
        (report.crashes, report.note, report.pid) = (crashes, Some(cause), None);
        drop(report);
        self.enter(State::Crashed);
    }

    pub fn change_run(&self, change: impl FnOnce(&mut InstanceRecord)) {
        if let Some(run) = self.run.lock().as_mut() {
            change(run);
            self.agent.shared.machine.remember(run).unwrap_or_else(|cause| warn!("{}: {cause}", self.placement_id));
        }
    }

    fn is_alive(&self) -> bool {
        matches!(self.agent.shared.machine.run_state(&self.placement_id), RunState::Alive { .. })
    }

    /// Waits until all of the instance's processes have ended, and returns why they did.
    pub async fn await_exit(&self) -> String {
        loop {
            match self.agent.shared.machine.run_state(&self.placement_id) {
                RunState::Alive { .. } => R::sleep(POLL_INTERVAL).await,
                RunState::Ended(cause) => return cause,
            }
        }
    }

    pub fn ttl(&self) -> Option<Duration> {
        self.placement.ttl_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    async fn start(&self, short_uptime: Option<Duration>) -> Result<Readiness, String> {
        // These retries are for a cluster that gives no permit, and have nothing to do with crashes.
        let (shared, mut permit_retries) = (&self.agent.shared, Backoff::default());
        let permit = loop {
            let (desired_state, is_locked) = (self.desired_state.get(), shared.is_locked.get());
            let is_new = || self.desired_state.wait_until(move |&now| now != desired_state);
            if desired_state != Some(TargetState::Run) || is_locked {
                self.enter(if desired_state == Some(TargetState::Pause) { State::Paused } else { self.idle_state() });
                unless(is_new(), shared.is_locked.wait_until(|&now| now != is_locked)).await;
                continue;
            }
            self.enter(self.idle_state());
            let permit = async {
                self.reserve_resources().await;
                permit_retries.wait::<R>().await;
                self.await_fixed_port().await;
                self.permit().await
            };
            if let Some(Some(permit)) = unless(is_new(), permit).await {
                break permit?;
            }
        };
        let (host, Report { crashes, start_ms, .. }) = (shared.host.get(), self.report.lock().clone());
        let run = InstanceRecord {
            placement_id: self.placement_id.clone(),
            placement: self.placement.clone(),
            spec: permit.spec,
            port: self.take_port()?,
            crashes,
            is_paused: false,
            started_at: Some((host.address, host.datacenter.clone())),
            start_ms,
            was_listed: false,
        };
        *self.run.lock() = Some(run.clone());
        shared.machine.remember(&run)?;
        let live_until = self.ttl().map_or(Duration::MAX, |ttl| permit.sent + ttl);
        shared.machine.start(&run, run.launch(&run.spec.command, &host), live_until)?;
        *self.renewed.lock() = permit.sent;
        info!("started {} on port {}", self.placement_id, run.port);
        Ok(Readiness::new(&run.spec, short_uptime, permit.has_to_listen))
    }

    async fn await_fixed_port(&self) {
        let Some(port) = self.placement.port else { return };
        let (address, began) = ((self.agent.address(), port).into(), R::now());
        let note = port_taken(address);
        let listener = loop {
            match self.agent.shared.machine.listener(&self.placement_id, address).await {
                Listener::Foreign => self.report.lock().is_blocked |= R::now() - began >= PORT_TIMEOUT,
                listener => break listener,
            }
            self.report_waiting(note.clone());
            R::sleep(RETRY_INTERVAL).await;
        };
        let mut report = self.report.lock();
        report.note.take_if(|said| *said == note);
        // A program that holds the port at one other address still blocks an instance that binds to every address.
        report.is_blocked = listener == Listener::ForeignElsewhere && report.crashes > 1 && report.start_ms.is_none();
    }

    fn idle_state(&self) -> State {
        if self.report.lock().crashes > 0 { State::Crashed } else { State::Starting }
    }

    /// Waits for capacity on the host, and reserves it. Processes whose placements are gone may still be holding it.
    async fn reserve_resources(&self) {
        let (reservations, capacity) = (&self.agent.shared.reservations, self.agent.shared.host.borrow().capacity);
        let fits = |reservations: &BTreeMap<PlacementId, (Placement, u16)>| {
            let is_rival = |(placement_id, (_, port)): (&PlacementId, &(_, u16))| {
                (&placement_id.service, placement_id.id) == (&self.placement_id.service, self.placement_id.id)
                    || Some(*port) == self.placement.port
            };
            let used =
                reservations.values().fold(self.placement.resources, |used, (other, _)| used.plus(other.resources));
            reservations.contains_key(&self.placement_id)
                || (used.is_within(capacity) && !reservations.iter().any(is_rival))
        };
        loop {
            if !fits(&reservations.borrow()) {
                self.report_waiting(WAITING.to_owned());
            }
            reservations.wait_until(fits).await;
            self.report.lock().note.take_if(|note| note == WAITING);
            let reservation = || (self.placement.clone(), self.placement.port.unwrap_or(0));
            if reservations.modify(|reservations| {
                fits(reservations)
                    .then(|| reservations.entry(self.placement_id.clone()).or_insert_with(reservation))
                    .is_some()
            }) {
                return;
            }
        }
    }

    /// Picks the instance's port: the fixed one, or else its previous one if that is still free, or else a random one.
    fn take_port(&self) -> Result<u16, String> {
        let (shared, address, mut found) = (&self.agent.shared, self.agent.address(), None);
        shared.reservations.modify(|reservations| {
            let own = reservations.get(&self.placement_id).map(|reservation| reservation.1).filter(|&port| port != 0);
            let drawn =
                std::iter::repeat_with(|| PORTS.start + R::random.below(PORTS.len()) as u16).take(PORT_TRIES_MAX);
            let mut choices = own
                .into_iter()
                .chain(drawn.filter(|&port| reservations.values().all(|reservation| reservation.1 != port)));
            found =
                self.placement.port.or_else(|| choices.find(|&port| shared.machine.is_free((address, port).into())));
            reservations
                .get_mut(&self.placement_id)
                .zip(found)
                .map(|(reservation, port)| reservation.1 = port)
                .is_some()
        });
        found.ok_or_else(|| "no port is free".to_owned())
    }

    /// Stops the instance. An `at_most_one` instance keeps renewing its TTL meanwhile, to get its full time to stop.
    async fn stop(&self) {
        if self.is_alive() {
            unless(self.renew_until_ttl_runs_out(), unless(self.await_exit(), self.withdraw(State::Stopping))).await;
            if unless(self.renew_until_ttl_runs_out(), self.end_process()).await.is_none() {
                self.await_exit().await;
            }
            self.report.lock().pid = None;
            info!("stopped {}", self.placement_id);
        }
    }

    async fn end_process(&self) {
        let time_limit = self.run.lock().as_ref().map(|run| run.spec.stop_timeout).unwrap_or_default();
        self.agent.shared.machine.order(&self.placement_id, Order::StopBy(R::now().saturating_add(time_limit)));
        self.await_exit().await;
        self.report.lock().pid = None;
    }
}
