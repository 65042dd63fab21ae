//! A simulated operator who applies, scales, stops, drains and locks at random, and sometimes edits the keys directly.

use std::time::Duration;

use futures_util::future::join;
use prost::Message;
use quorate_remote::services::waiting::WaitOutcome;
use quorate_remote::{Error, RETRY_INTERVAL};
use quorate_rt::task::unless;
use quorate_state::keys::requests::one_key;
use quorate_state::methods;
use quorate_state::methods::Method;
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{DeleteRangeRequest, LeaseRevokeRequest, PutRequest};
use quorate_state::proto::own::{
    ApplyRequest, ChangesResponse, ControlRequest, DrainRequest, SetLockRequest, SpecFile, WaitRequest,
};

use super::check::commands::{Command, DRY_RUN_COMMAND, Done};
use super::check::waits::Verdict;
use super::check::{ExpectedService, HOSTS};
use super::record;
use crate::cluster::program_link::{FaultsEnded, ProgramLink, rest};
use crate::env::runtime::{dice, elapsed, pause_for};
use crate::faults::operator;
use crate::journal;
use crate::journal::Path;

pub const SERVICES: [&str; 2] = ["web", "solo"];
pub const SHORT_DEADLINE_SECONDS: u64 = 3;
/// An `update.deadline` that a good version meets once faults have ended.
pub const LONG_DEADLINE_SECONDS: u64 = 40;

pub struct ServiceOperator {
    program_link: ProgramLink,
    faults_ended: FaultsEnded,
}

/// A spec line that makes instances stop sooner. A cluster with members of protocol version 1 refuses it.
const SHORT_DELAY: &str = "shutdown_delay = 0.3\n";

fn spec(
    ExpectedService { service, command, instances }: &ExpectedService,
    deadline_seconds: u64,
    rest: &str,
) -> SpecFile {
    let (policy, restarts_all, has_check, parallel) = dice(|dice| {
        let policy = dice.pick(&["balance", "pack", "prefer-separate", "require-separate"]);
        (policy, dice.percent(30), command.starts_with("sick") || dice.percent(50), dice.within(1..3))
    });
    let own =
        if *service == "solo" { "at_most_one = true\nresources.cpu = 0.5\nport = 80" } else { "resources.cpu = 1" };
    let check = if has_check { "health = { tcp = true, interval = 1 }" } else { "" };
    let text = format!(
        "name = '{service}'\ncommand = ['{command}']\ninstances = {instances}\n{own}\n{check}\n{rest}\n\
         restart_all_on_instance_change = {restarts_all}\nplacement.policy = '{policy}'\n\
         update = {{ parallel = {parallel}, min_healthy = 0.3, deadline = {deadline_seconds} }}"
    );
    SpecFile { file: String::new(), text }
}

/// Spec lines for the fault phase only, since they can keep a service from converging soon or at all.
fn draw_demands(service: &str) -> String {
    let constraints = [
        "placement.labels.disk = 'ssd'",
        "placement.datacenter = 'dc1'",
        "placement.datacenter = 'dc2'\nplacement.fallback = ['dc1']",
    ];
    dice(|dice| {
        // With 12 s, a process that ignores SIGTERM would still run when its replacement starts, but for its TTL.
        let stop_timeout = if service == "solo" && dice.percent(40) { 12 } else { 2 };
        let memory = if dice.percent(20) { "resources.memory = '600MiB'" } else { "" };
        let constraint = if dice.percent(25) { dice.pick(&constraints) } else { "" };
        format!("stop_timeout = {stop_timeout}\n{memory}\n{constraint}")
    })
}

fn control(service: &str, action: &str) -> ControlRequest {
    let instances = (action == "scale").then(|| dice(|dice| dice.within(0..7)) as u32);
    ControlRequest { name: service.to_owned(), action: action.to_owned(), instances }
}

fn record_done(command: Command, response: &ChangesResponse) {
    let revision = response.header.expect("every response has a header").revision;
    let has_changed = response.changes.iter().any(|it| ["created", "updated", "removed"].contains(&&it.change[..]));
    record(|record| record.commands.push(Done { command, revision, has_changed }));
}

impl ServiceOperator {
    pub fn new(faults_ended: &FaultsEnded) -> Self {
        Self { program_link: ProgramLink::open(faults_ended), faults_ended: faults_ended.clone() }
    }

    async fn attempt<In: Message, Out: Message + Default>(&self, method: Method<In, Out>, request: In) {
        self.program_link.client.write(method, request).await.ok();
    }

    /// Sends a command once, and records it if it succeeds.
    async fn send(&self, command: Command) -> bool {
        let client = &self.program_link.client;
        let outcome = match command.clone() {
            Command::Control(request) => client.write(methods::CONTROL, request).await,
            Command::Drain(request) => client.write(methods::DRAIN, request).await,
            Command::SetLock(request) => client.write(methods::SET_LOCK, request).await,
            Command::Apply { .. } => unreachable!("specs are sent by `send_specs`"),
        };
        outcome.map(|response| record_done(command, &response)).is_ok()
    }

    async fn send_until_answered(&self, command: Command) {
        while !self.send(command.clone()).await {
            self.prepare_to_retry().await;
        }
    }

    async fn call_until_answered<In: Message + Clone, Out: Message + Default>(
        &self,
        method: Method<In, Out>,
        request: In,
    ) {
        while self.program_link.client.write(Method::<In, Out>::at(method.path), request.clone()).await.is_err() {
            self.prepare_to_retry().await;
        }
    }

    /// Disarms the membership operator's alarm, and no other, then waits before a retry. That operator's last alarm can
    /// take effect after the fault phase has ended.
    async fn prepare_to_retry(&self) {
        self.attempt(methods::ALARM, operator::alarm_request(AlarmAction::Deactivate)).await;
        pause_for(RETRY_INTERVAL).await;
    }

    /// Makes random calls. Returns once faults have ended and the last call has finished.
    pub async fn make_random_calls(self) {
        for service in SERVICES {
            self.apply(service, "good").await;
        }
        while unless(self.faults_ended.wait_until(|&have_ended| have_ended), rest(&self.faults_ended, 1200))
            .await
            .is_some()
        {
            let (service, host) = dice(|dice| (dice.pick(&SERVICES), format!("h{}", dice.below(HOSTS))));
            let (key, is_off) = (format!("/quorate/services/{service}").into(), dice(|dice| dice.percent(65)));
            match dice(|dice| dice.below(24)) {
                0..5 => self.apply(service, dice(|dice| dice.pick(&["good", "good", "sick", "crash", "late"]))).await,
                5..12 => {
                    let action = dice(|dice| {
                        dice.pick(&["start", "start", "start", "stop", "pause", "restart", "scale", "scale", "remove"])
                    });
                    self.send(Command::Control(control(service, action))).await;
                }
                12..15 => _ = self.send(Command::SetLock(SetLockRequest { unlock: true })).await,
                // Set the lock together with a scale, so that it lands while the scheduler is at work.
                15 | 16 => {
                    let lock = async {
                        pause_for(dice(|dice| dice.millis(0..40))).await;
                        self.send(Command::SetLock(SetLockRequest { unlock: false })).await;
                    };
                    join(self.send(Command::Control(control(service, "scale"))), lock).await;
                }
                17..20 => _ = self.send(Command::Drain(DrainRequest { name: host, undrain: is_off })).await,
                20 | 21 => self.revoke(&host).await,
                22 => {
                    self.attempt(methods::PUT, PutRequest { key, value: "garbage".into(), ..Default::default() }).await
                }
                _ => self.attempt(methods::DELETE_RANGE, DeleteRangeRequest { key, ..Default::default() }).await,
            }
        }
    }

    async fn apply(&self, service: &'static str, kind: &str) {
        let (command, instances) =
            dice(|dice| (format!("{kind}{}", dice.below(1000)), dice.within(1..if service == "solo" { 3 } else { 6 })));
        let (prune, dry_run) = dice(|dice| (dice.percent(6), dice.percent(10)));
        let wanted = ExpectedService { service, command, instances: instances as i64 };
        if dry_run {
            let specs = vec![spec(&ExpectedService { command: DRY_RUN_COMMAND.to_owned(), ..wanted.clone() }, 9, "")];
            self.attempt(methods::APPLY, ApplyRequest { specs, prune: true, dry_run }).await;
        }
        self.send_specs(&[wanted], SHORT_DEADLINE_SECONDS, &draw_demands(service), prune).await;
    }

    async fn send_specs(&self, wanted: &[ExpectedService], deadline_seconds: u64, rest: &str, prunes: bool) -> bool {
        for delay in [SHORT_DELAY, ""] {
            let specs = wanted.iter().map(|wanted| spec(wanted, deadline_seconds, &format!("{delay}{rest}"))).collect();
            match self
                .program_link
                .client
                .write(methods::APPLY, ApplyRequest { specs, prune: prunes, dry_run: false })
                .await
            {
                Err(Error::Refused { .. }) => {}
                outcome => {
                    let command = Command::Apply { wanted: wanted.to_vec(), prunes };
                    return outcome.map(|response| record_done(command, &response)).is_ok();
                }
            }
        }
        false
    }

    pub async fn declare(&self, wanted: &[ExpectedService], deadline_seconds: u64, rest: &str) {
        let rest = format!("stop_timeout = 2\nplacement.datacenter = 'dc1'\n{rest}");
        while !self.send_specs(wanted, deadline_seconds, &rest, false).await {
            self.prepare_to_retry().await;
        }
    }

    pub async fn control(&self, service: &str, action: &str) {
        self.send_until_answered(Command::Control(control(service, action))).await;
    }

    /// Runs `service wait`, records its result, and returns whether it succeeded. `None` if it gave no result.
    pub async fn wait(&self, service: &'static str, timeout: Duration) -> Option<bool> {
        let (asked, request) = (elapsed(), WaitRequest { name: service.to_owned(), ..WaitRequest::default() });
        let outcome = match self.program_link.client.wait_for_service(request, Some(timeout), |_| {}).await {
            Ok(WaitOutcome::Reached(status)) => Ok(status.instances.iter().map(|each| each.token).collect()),
            Ok(WaitOutcome::Failed(reason)) => Err(reason),
            _ => return None,
        };
        match &outcome {
            Ok(_) => journal::reach(Path::WaitSucceeded),
            Err(reason) if reason.contains("update.probation") => journal::reach(Path::RevertedOnProbation),
            Err(reason) if reason.contains("reverted") => journal::reach(Path::WaitFailed),
            Err(_) => {}
        }
        let has_succeeded = outcome.is_ok();
        record(|record| record.verdicts.push(Verdict { service, asked, answered: elapsed(), outcome }));
        Some(has_succeeded)
    }

    pub async fn keep_waiting(self) {
        loop {
            rest(&self.faults_ended, 500).await;
            self.wait(dice(|dice| dice.pick(&SERVICES)), Duration::from_secs(2)).await;
        }
    }

    async fn revoke(&self, host: &str) {
        let read =
            self.program_link.client.read(methods::RANGE, one_key(format!("/quorate/hosts/{host}").into())).await;
        if let Some(kv) = read.ok().and_then(|mut read| read.kvs.pop()) {
            self.attempt(methods::LEASE_REVOKE, LeaseRevokeRequest { id: kv.lease }).await;
        }
    }

    pub async fn set_lock(&self, is_on: bool) {
        self.send_until_answered(Command::SetLock(SetLockRequest { unlock: !is_on })).await;
    }

    pub async fn set_drain(&self, host: usize, is_on: bool) {
        self.send_until_answered(Command::Drain(DrainRequest { name: format!("h{host}"), undrain: !is_on })).await;
    }

    /// Releases the service lock and all drains, then applies and starts the services that must run in the end.
    pub async fn declare_final_state(&self) -> Vec<ExpectedService> {
        self.set_lock(false).await;
        let drains =
            DeleteRangeRequest { key: "/quorate/drains/".into(), range_end: "/quorate/drains0".into(), prev_kv: false };
        self.call_until_answered(methods::DELETE_RANGE, drains).await;
        let wanted = SERVICES.into_iter().zip([4, 3]).map(|(service, end)| ExpectedService {
            service,
            command: "good at last".to_owned(),
            instances: dice(|dice| dice.within(1..end)) as i64,
        });
        let wanted: Vec<_> = wanted.collect();
        self.declare(&wanted, LONG_DEADLINE_SECONDS, "").await;
        for service in SERVICES {
            self.control(service, "start").await;
        }
        wanted
    }
}
