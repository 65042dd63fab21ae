//! The service discovery workload. Its programs use the production client: registrants, resolvers, election contenders,
//! leader detectors, and a writer with its watcher.

pub mod check;
pub(crate) mod direct;
pub mod dns;
mod elections;
mod keys;
mod registry;

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_remote::OwnedTask;
use quorate_rt::Runtime;
use quorate_rt::task::unless;

use self::check::{Record, Views, Voter};
use self::registry::Subscriber;
use crate::cluster::link::client_url;
use crate::cluster::program_link::FaultsEnded;
use crate::cluster::{self, Clients, member_hosts};
use crate::env::runtime::{Sim, elapsed, pause_for};
use crate::journal::{self, Path};
use crate::probes::{RECOVERY_MAX, all_keys, should_serve};
use crate::workload::Workload;

const LOOK_INTERVAL: Duration = Duration::from_millis(500);

/// The running service discovery programs. Dropping this stops them all.
pub struct DiscoveryWorkload {
    shared: Arc<Shared>,
    _tasks: Vec<OwnedTask>,
}

#[derive(Default)]
struct Shared {
    faults_ended: FaultsEnded,
    /// The instance that each registrant wants in the registry, if any.
    desired_instances: Mutex<[Option<check::DesiredInstance>; registry::REGISTRANTS]>,
    subscribers: Mutex<Vec<Subscriber>>,
}

fn record<T>(action: impl FnOnce(&mut Record) -> T) -> T {
    journal::with(|journal| action(&mut journal.discovery))
}

impl DiscoveryWorkload {
    pub fn start() -> Self {
        let shared = Arc::<Shared>::default();
        let mut tasks = vec![
            OwnedTask::spawn::<Sim>(keys::write(shared.clone())),
            OwnedTask::spawn::<Sim>(keys::watch(shared.clone())),
        ];
        tasks.extend(
            (0..registry::REGISTRANTS).map(|slot| OwnedTask::spawn::<Sim>(registry::register(shared.clone(), slot))),
        );
        tasks.extend((0..2).map(|_| OwnedTask::spawn::<Sim>(registry::resolve(shared.clone()))));
        tasks.extend((0..3).map(|number| OwnedTask::spawn::<Sim>(elections::contend(shared.clone(), number))));
        tasks.extend((0..2).map(|_| OwnedTask::spawn::<Sim>(elections::detect(shared.clone()))));
        Self { shared, _tasks: tasks }
    }

    pub fn end_faults(&self) {
        self.shared.faults_ended.update(|have_ended| *have_ended = true);
    }

    /// Waits until every program's view agrees with a read of all keys, or reports a violation.
    pub async fn converge(self, workload: &Workload<Clients>) {
        let mut complaint = "no member could be read".to_owned();
        let agreement = async {
            loop {
                if let Some(state) = all_keys(workload).await {
                    let views = self.views();
                    match check::converged(&state, &views) {
                        Ok(()) => return record(|record| record.converged = Some((state, views))),
                        Err(disagreement) => complaint = disagreement,
                    }
                }
                pause_for(LOOK_INTERVAL).await;
            }
        };
        match unless(Sim::sleep(RECOVERY_MAX), agreement).await {
            Some(()) => journal::reach(Path::ProgramsConverged),
            None => journal::violate("convergence", format!("after {RECOVERY_MAX:?} without faults, {complaint}")),
        }
    }

    fn views(&self) -> Views {
        let voter = |host| Voter {
            address: client_url(host).location.to_string(),
            datacenter: cluster::datacenter(host),
            serves: should_serve(host),
        };
        let voters = member_hosts::voters().into_iter().map(voter).collect();
        record(|record| Views {
            voters,
            desired_instances: self.shared.desired_instances.lock().iter().flatten().cloned().collect(),
            subscribers: self.shared.subscribers.lock().iter().map(Subscriber::view).collect(),
            listeners: record.listeners.clone(),
            running: record.terms.iter().filter(|term| term.ends > elapsed()).map(|term| term.token).collect(),
            watch: record.watches.last().cloned().unwrap_or_default(),
        })
    }
}
