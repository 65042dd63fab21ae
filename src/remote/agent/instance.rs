//! One place from its first start to its confirmed exit.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tracing::{info, warn};

use super::machine::{Order, Sighting};
use super::{Agent, Wish};
use crate::core::chance::Chance;
use crate::core::methods;
use crate::core::proto::etcd::TxnRequest;
use crate::core::proto::etcd::request_op::Request;
use crate::core::proto::etcd::response_op::Response;
use crate::core::requests::{one_key, operations};
use crate::core::services::keys::{self, LOCK, PLACEMENTS, Place, REPORTS, ROLLOUTS, SKIP};
use crate::core::services::launch::{Run, backoff};
use crate::core::services::records::{Placement, Record, Report, Rollout, State, Want};
use crate::core::services::spec::Spec;
use crate::engine::env::Runtime;
use crate::engine::task::unless;
use crate::remote::{Error, Pace, Repeat};

pub(super) const GLANCE: Duration = Duration::from_millis(100);
/// No start comes later than this after the read that allowed it was sent.
pub const PERMIT_TIME: Duration = Duration::from_secs(2);
/// After running for this long, it starts again as quickly as after its first crash.
const STEADY_TIME: Duration = Duration::from_secs(30);
/// Below the range from which systems give ports to outgoing connections.
const PORTS: Range<u16> = 12_000..22_000;
const PORT_TRIES_MAX: usize = 1000;
const WAITING: &str = "another instance on its host still has its room or its port";
const RENEWALS_PER_TERM: u32 = 5;

pub(super) struct Instance<R> {
    pub agent: Agent<R>,
    pub place: Place,
    placement: Placement,
    pub wish: Wish,
    /// From its first start on.
    pub run: Mutex<Option<Run>>,
    pub report: Mutex<Report>,
}

/// What the cluster says at one moment, which is after `sent`.
struct Word {
    sent: Duration,
    want: Option<Want>,
    is_locked: bool,
    rollout: Option<Rollout>,
    /// The place is from before a restore, so a higher token may have been in use since.
    has_old_token: bool,
}

impl<R: Runtime> Instance<R> {
    pub fn new(agent: Agent<R>, place: Place, placement: Placement, run: Option<Run>, wish: Wish) -> Self {
        let report = Report { crashes: run.as_ref().map_or(0, |run| run.crashes), ..Report::default() };
        Self { agent, place, placement, wish, run: Mutex::new(run), report: Mutex::new(report) }
    }

    pub async fn tend(self) {
        let shared = &self.agent.shared;
        unless(self.agent.told_to_stop(&self.wish), self.keep_running()).await;
        self.stop().await;
        shared.machine.forget(&self.place);
        shared.seats.modify(|seats| seats.remove(&self.place).is_some());
        if shared.is_closing.get() {
            return std::future::pending().await;
        }
        self.enter(State::Stopped);
        self.wish.wait_until(Option::is_none).await;
        shared.board.modify(|board| {
            board.set(self.place.key(REPORTS), None);
            true
        });
    }

    async fn keep_running(&self) {
        let mut crashes_in_a_row = 0;
        loop {
            let is_survivor = self.is_alive();
            // A survivor's watchdog knows its real deadline.
            let permitted_at = if is_survivor { Ok(R::now()) } else { self.start().await };
            let began = R::now();
            let cause = match permitted_at {
                Ok(at) => unless(self.serve(is_survivor), unless(self.doubt(at), self.exit())).await.flatten(),
                Err(cause) => Some(cause),
            };
            let Some(cause) = cause else {
                warn!("stopping {}: the cluster has not confirmed in time that it is still wanted here", self.place);
                self.report.lock().note = Some("it was stopped while the cluster was out of reach".to_owned());
                self.enter(State::Stopping);
                self.end_process().await;
                continue;
            };
            crashes_in_a_row = if R::now() - began >= STEADY_TIME { 1 } else { crashes_in_a_row + 1 };
            let pause = backoff(crashes_in_a_row, &mut R::random);
            warn!("{} starts again in {pause:.1?}: {}", self.place, cause.escape_debug());
            self.note_crash(cause);
            unless(self.wish.wait_until(|&wish| wish != Some(Want::Run)), R::sleep(pause)).await;
        }
    }

    fn note_crash(&self, cause: String) {
        let crashes = self.report.lock().crashes.saturating_add(1);
        self.change_run(|run| run.crashes = crashes);
        let mut report = self.report.lock();
        (report.crashes, report.note, report.pid) = (crashes, Some(cause), None);
        drop(report);
        self.enter(State::Crashed);
    }

    pub fn change_run(&self, change: impl FnOnce(&mut Run)) {
        if let Some(run) = self.run.lock().as_mut() {
            change(run);
            self.agent.shared.machine.remember(run).unwrap_or_else(|cause| warn!("{}: {cause}", self.place));
        }
    }

    fn is_alive(&self) -> bool {
        matches!(self.agent.shared.machine.look(&self.place), Sighting::Alive { .. })
    }

    async fn exit(&self) -> String {
        loop {
            match self.agent.shared.machine.look(&self.place) {
                Sighting::Alive { .. } => R::sleep(GLANCE).await,
                Sighting::Ended(cause) => return cause,
            }
        }
    }

    fn term(&self) -> Option<Duration> {
        self.placement.term_seconds.map(|seconds| Duration::from_secs(seconds.into()))
    }

    /// Returns when the read that allowed it was sent.
    async fn start(&self) -> Result<Duration, String> {
        let (shared, mut pace) = (&self.agent.shared, Pace::default());
        let (sent, spec) = loop {
            let (wish, is_locked) = (self.wish.get(), shared.is_locked.get());
            let is_new = || self.wish.wait_until(move |&now| now != wish);
            if wish != Some(Want::Run) || is_locked {
                self.enter(if wish == Some(Want::Pause) { State::Paused } else { self.idle_state() });
                unless(is_new(), shared.is_locked.wait_until(|&now| now != is_locked)).await;
                continue;
            }
            self.enter(self.idle_state());
            let permit = async {
                self.take_seat().await;
                pace.wait::<R>().await;
                self.permit().await
            };
            if let Some(Some(permit)) = unless(is_new(), permit).await {
                break permit?;
            }
        };
        let run = Run {
            place: self.place.clone(),
            placement: self.placement.clone(),
            spec,
            port: self.take_port()?,
            crashes: self.report.lock().crashes,
            is_paused: false,
        };
        *self.run.lock() = Some(run.clone());
        shared.machine.remember(&run)?;
        let live_until = self.term().map_or(Duration::MAX, |term| sent + term);
        shared.machine.start(&run, run.launch(&run.spec.command, &shared.host), live_until)?;
        info!("started {} on port {}", self.place, run.port);
        Ok(sent)
    }

    fn idle_state(&self) -> State {
        if self.report.lock().crashes > 0 { State::Crashed } else { State::Starting }
    }

    /// Processes that have lost their placements may still hold its room.
    async fn take_seat(&self) {
        let (seats, capacity) = (&self.agent.shared.seats, self.agent.shared.host.capacity);
        let fits = |seats: &BTreeMap<Place, (Placement, u16)>| {
            let is_rival = |(place, (_, port)): (&Place, &(_, u16))| {
                (&place.service, place.id) == (&self.place.service, self.place.id) || Some(*port) == self.placement.port
            };
            let used = seats.values().fold(self.placement.resources, |used, (other, _)| used.plus(other.resources));
            seats.contains_key(&self.place) || (used.is_within(capacity) && !seats.iter().any(is_rival))
        };
        loop {
            if !fits(&seats.borrow()) {
                self.report.lock().note = Some(WAITING.to_owned());
                self.enter(self.idle_state());
            }
            seats.wait_until(fits).await;
            self.report.lock().note.take_if(|note| note == WAITING);
            let seat = || (self.placement.clone(), self.placement.port.unwrap_or(0));
            if seats.modify(|seats| fits(seats).then(|| seats.entry(self.place.clone()).or_insert_with(seat)).is_some())
            {
                return;
            }
        }
    }

    /// It keeps the one that it had, if that is still free.
    fn take_port(&self) -> Result<u16, String> {
        let (shared, mut found) = (&self.agent.shared, None);
        shared.seats.modify(|seats| {
            let own = seats.get(&self.place).map(|seat| seat.1).filter(|&port| port != 0);
            let drawn =
                std::iter::repeat_with(|| PORTS.start + R::random.below(PORTS.len()) as u16).take(PORT_TRIES_MAX);
            let mut choices = own.into_iter().chain(drawn.filter(|&port| seats.values().all(|seat| seat.1 != port)));
            found = self.placement.port.or_else(|| choices.find(|&port| shared.machine.is_free(port)));
            seats.get_mut(&self.place).zip(found).map(|(seat, port)| seat.1 = port).is_some()
        });
        found.ok_or_else(|| "no port is free".to_owned())
    }

    /// A host that is cut off restarts what it has been running, unless there may be only one.
    async fn permit(&self) -> Option<Result<(Duration, Arc<Spec>), String>> {
        let known = self.run.lock().as_ref().map(|run| run.spec.clone());
        match self.ask(PERMIT_TIME).await {
            Ok(Word { has_old_token: true, .. }) => {
                info!("giving up {}, so that it is placed again with a token from after the restore", self.place);
                self.wish.update(|wish| *wish = wish.map(|_| Want::Stop));
                None
            }
            Ok(Word { sent, want: Some(Want::Run), is_locked: false, rollout, .. }) => {
                let edition =
                    rollout.iter().flat_map(Rollout::editions).find(|edition| edition.id == self.placement.edition);
                let spec = known.or(edition.map(|edition| edition.spec.clone()));
                Some(spec.map(|spec| (sent, spec)).ok_or_else(|| "its version is no longer known".to_owned()))
            }
            Err(_) if self.term().is_none() && !self.agent.shared.is_locked.get() => Some(Ok((R::now(), known?))),
            Ok(_) | Err(_) => None,
        }
    }

    async fn ask(&self, timeout: Duration) -> Result<Word, Error> {
        let keys = [self.place.key(PLACEMENTS), LOCK.into(), keys::named(ROLLOUTS, &self.place.service), SKIP.into()];
        let txn = TxnRequest {
            success: operations(keys.map(|key| Request::RequestRange(one_key(key)))),
            ..TxnRequest::default()
        };
        let (sent, read) = (R::now(), self.agent.client.call(Repeat::Freely, timeout, methods::TXN, txn).await?);
        let kv = |at: usize| match read.responses.get(at)?.response.as_ref()? {
            Response::ResponseRange(range) => range.kvs.first(),
            _ => None,
        };
        let value = |at| kv(at).map(|kv| &kv.value[..]);
        let want = value(0).and_then(|value| Placement::decode(value).ok()).map(|placement| placement.want);
        Ok(Word {
            sent,
            want,
            is_locked: value(1).is_some(),
            rollout: value(2).and_then(|value| Rollout::decode(value).ok()),
            has_old_token: kv(3).is_some_and(|skip| self.place.token <= skip.mod_revision),
        })
    }

    /// Renews the term of an only instance, and resolves when that is about to run out.
    ///
    /// The scheduler waits a term from when it has marked the placement, and no read finds it wanted after that.
    /// So this does not rest on the host's lease, which someone may revoke.
    async fn doubt(&self, mut renewed: Duration) {
        let Some(term) = self.term() else { return std::future::pending().await };
        let interval = term / RENEWALS_PER_TERM;
        loop {
            let renewal = async {
                loop {
                    let next = R::sleep(interval / 2);
                    match self.ask(interval).await {
                        Ok(Word { sent, want: Some(Want::Run | Want::Pause), .. }) => return sent,
                        _ => next.await,
                    }
                }
            };
            let Some(sent) = unless(R::sleep_until(renewed + term - interval), renewal).await else { return };
            self.agent.shared.machine.order(&self.place, Order::LiveUntil(sent + term));
            renewed = sent;
            R::sleep_until(sent + interval).await;
        }
    }

    async fn stop(&self) {
        if self.is_alive() {
            self.withdraw(State::Stopping).await;
            self.end_process().await;
            info!("stopped {}", self.place);
        }
    }

    async fn end_process(&self) {
        let patience = self.run.lock().as_ref().map(|run| run.spec.stop_timeout).unwrap_or_default();
        self.agent.shared.machine.order(&self.place, Order::StopBy(R::now() + patience));
        self.exit().await;
        self.report.lock().pid = None;
    }
}
