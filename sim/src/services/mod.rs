//! The services workload: production agents on fake machines, and an operator who keeps changing the services.

pub mod check;
pub(crate) mod direct;
mod hosts;
mod machine;
mod operator;
mod tree;

use std::collections::BTreeSet;
use std::time::Duration;

use futures_util::FutureExt;
use quorate_remote::OwnedTask;
use quorate_rt::task::within;
use quorate_state::proto::mvcc::KeyValue;
use tokio::sync::oneshot;

use self::check::{ExpectedService, HOSTS, Record};
use self::hosts::run_host_with_faults;
use self::operator::{LONG_DEADLINE_SECONDS, SERVICES, SHORT_DEADLINE_SECONDS, ServiceOperator};
use crate::cluster::Clients;
use crate::cluster::program_link::{FaultsEnded, rest};
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};
use crate::probes::{RECOVERY_MAX, all_keys};
use crate::workload::Workload;

/// How long the services must stay converged, without any write.
const STEADY_TIME: Duration = Duration::from_millis(1500);

fn record<T>(action: impl FnOnce(&mut Record) -> T) -> T {
    journal::with(|journal| action(&mut journal.services))
}

/// The running agents and their operator. Dropping this stops them.
pub struct ServicesWorkload {
    faults_ended: FaultsEnded,
    /// Resolves once the operator has finished its random calls.
    has_finished: oneshot::Receiver<()>,
    _tasks: Vec<OwnedTask>,
}

impl ServicesWorkload {
    pub fn start() -> Self {
        let faults_ended = FaultsEnded::default();
        let mut tasks = Vec::from_iter(
            (0..HOSTS).map(|host| OwnedTask::spawn::<Sim>(run_host_with_faults(faults_ended.clone(), host))),
        );
        let (owner, (calling, has_finished)) = (ServiceOperator::new(&faults_ended), oneshot::channel::<()>());
        tasks.push(OwnedTask::spawn::<Sim>(owner.make_random_calls().map(|()| drop(calling))));
        tasks.push(OwnedTask::spawn::<Sim>(ServiceOperator::new(&faults_ended).keep_waiting()));
        tasks.push(OwnedTask::spawn::<Sim>(crash_processes(faults_ended.clone())));
        Self { faults_ended, has_finished, _tasks: tasks }
    }

    pub fn end_faults(&self) {
        self.faults_ended.update(|have_ended| *have_ended = true);
    }

    pub async fn converge(&mut self, workload: &Workload<Clients>) {
        let (owner, mut complaint) =
            (ServiceOperator::new(&self.faults_ended), "the owner's calls did not get through".to_owned());
        let scenario = async {
            (&mut self.has_finished).await.ok();
            // A call that the operator gave up on may still be in flight in a member.
            pause_for(Duration::from_secs(1)).await;
            let wanted = owner.declare_final_state().await;
            settle(workload, &wanted, &mut complaint).await;
            for service in SERVICES {
                complaint = format!("the wait for {service} does not succeed");
                while owner.wait(service, RECOVERY_MAX).await != Some(true) {
                    pause_for(STEADY_TIME).await;
                }
            }
            record(|record| record.steady_from = Some(elapsed()));
            match dice(|dice| dice.below(10)) {
                0..3 => crash_under_the_lock(&owner).await,
                3 | 4 => restart(&owner, &mut complaint).await,
                5 => deploy_a_failure(&owner, &wanted[0], "late", LONG_DEADLINE_SECONDS, &mut complaint).await,
                6 => deploy_a_failure(&owner, &wanted[0], "sick", SHORT_DEADLINE_SECONDS, &mut complaint).await,
                7 => pause_and_resume(&owner, &wanted[0], &mut complaint).await,
                8 => set_a_variable(&owner, &wanted[0], &mut complaint).await,
                _ if wanted[0].instances < 3 => drain_a_host(&owner, wanted[0].service, &mut complaint).await,
                _ => return,
            }
            settle(workload, &wanted, &mut complaint).await;
        };
        match within::<Sim, _>(8 * RECOVERY_MAX, scenario).await {
            Some(()) => journal::reach(Path::ServicesConverged),
            None => journal::violate("services converge", complaint),
        }
    }
}

async fn crash_under_the_lock(owner: &ServiceOperator) {
    owner.set_lock(true).await;
    pause_for(Duration::from_secs(1)).await;
    let from = elapsed();
    crash_one();
    pause_for(Duration::from_secs(2)).await;
    record(|record| record.known_lock = Some(from..elapsed()));
    owner.set_lock(false).await;
}

async fn restart(owner: &ServiceOperator, complaint: &mut String) {
    let layout = || {
        let is_live = |each: &&check::Process| each.ends > elapsed();
        record(|record| {
            BTreeSet::from_iter(
                record.processes.iter().filter(is_live).map(|each| (each.service.clone(), each.id, each.host)),
            )
        })
    };
    let (before, service, asked) = (layout(), dice(|dice| dice.pick(&SERVICES)), elapsed());
    owner.control(service, "restart").await;
    *complaint = format!("the restart of {service} does not end");
    while owner.wait(service, RECOVERY_MAX).await != Some(true) {
        pause_for(STEADY_TIME).await;
    }
    if layout() != before {
        journal::violate("replacements stay", format!("a restart has moved {before:?} to {:?}", layout()));
    } else if is_any_running(service, |process| process.began < asked) {
        journal::violate("true commands", format!("a process of {service} has outlived its restart"));
    }
}

fn is_any_running(service: &str, is_such: impl Fn(&check::Process) -> bool) -> bool {
    record(|record| record.processes.iter().any(|it| it.service == service && it.ends > elapsed() && is_such(it)))
}

/// The two other hosts have room for one instance of `service` each.
async fn drain_a_host(owner: &ServiceOperator, service: &str, complaint: &mut String) {
    let Some(host) = (0..HOSTS).find(|&host| is_any_running(service, |process| process.host == host)) else { return };
    owner.set_drain(host, true).await;
    *complaint = format!("{service} does not leave the drained host h{host}");
    while is_any_running(service, |process| process.host == host) {
        pause_for(STEADY_TIME).await;
    }
    owner.set_drain(host, false).await;
}

async fn set_a_variable(owner: &ServiceOperator, wanted: &ExpectedService, complaint: &mut String) {
    owner.declare(std::slice::from_ref(wanted), LONG_DEADLINE_SECONDS, "env.STAGE = 'next'").await;
    *complaint = format!("a new variable of {} is not rolled out", wanted.service);
    while owner.wait(wanted.service, RECOVERY_MAX).await != Some(true) {
        pause_for(STEADY_TIME).await;
    }
    if is_any_running(wanted.service, |process| process.stage.as_deref() != Some("next")) {
        journal::violate("true commands", complaint.clone());
    }
}

async fn pause_and_resume(owner: &ServiceOperator, wanted: &ExpectedService, complaint: &mut String) {
    let is_paused = |each: &&check::Process| each.service == wanted.service && each.ends > elapsed() && each.is_frozen;
    owner.control(wanted.service, "pause").await;
    *complaint = format!("{} is not paused", wanted.service);
    while record(|record| record.processes.iter().filter(is_paused).count()) as i64 != wanted.instances {
        pause_for(STEADY_TIME).await;
    }
    owner.control(wanted.service, "start").await;
}

async fn deploy_a_failure(
    owner: &ServiceOperator,
    good: &ExpectedService,
    command: &str,
    deadline_seconds: u64,
    complaint: &mut String,
) {
    owner.declare(&[ExpectedService { command: command.to_owned(), ..good.clone() }], deadline_seconds, "").await;
    *complaint = format!("the version that runs {command:?} is not reverted");
    while owner.wait(good.service, RECOVERY_MAX).await != Some(false) {
        pause_for(STEADY_TIME).await;
    }
}

async fn settle(workload: &Workload<Clients>, wanted: &[ExpectedService], complaint: &mut String) {
    let mut before = None;
    loop {
        if let Some(mut state) = all_keys(workload).await {
            state.retain(|kv: &KeyValue| kv.key.starts_with(b"/quorate/"));
            let running = record(|record| {
                record.processes.iter().filter(|each| each.ends > elapsed()).cloned().collect::<Vec<_>>()
            });
            match check::converged(&state, &running, wanted) {
                Ok(()) if before.as_ref() == Some(&state) => {
                    return record(|record| record.converged = Some((state, running, wanted.to_vec())));
                }
                Ok(()) => (before, *complaint) = (Some(state), "steady instances go on causing writes".to_owned()),
                Err(disagreement) => *complaint = disagreement,
            }
        }
        pause_for(STEADY_TIME).await;
    }
}

async fn crash_processes(faults_ended: FaultsEnded) {
    loop {
        rest(&faults_ended, 4000).await;
        crash_one();
    }
}

fn crash_one() {
    let (now, pick) = (elapsed(), dice(|dice| dice.roll()) as usize);
    record(|record| {
        let mut alive = Vec::from_iter(record.processes.iter_mut().filter(|each| each.ends > now));
        let count = alive.len().max(1);
        alive.get_mut(pick % count).into_iter().for_each(|victim| (victim.ends, victim.finishes) = (now, now));
    });
}
