//! Real agents on fake machines, and an owner who keeps changing what they run.

mod machine;
mod owner;

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use quorate::core::proto::mvcc::KeyValue;
use quorate::core::services::records::Host;
use quorate::core::services::spec::Resources;
use quorate::engine::task::within;
use quorate::remote::Owned;
use quorate::remote::agent::Agent;
use tokio::sync::oneshot;

use self::machine::FakeMachine;
use self::owner::Owner;
use crate::check::services::{self, HOST_MILLICORES, HOSTS, Record, TTL, Wanted};
use crate::cluster::Clients;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};
use crate::line::{Calm, Line, rest};
use crate::scenario::{RECOVERY_MAX, all_keys};
use crate::workload::Workload;

/// It also has to stay so for this long, with no write.
const STEADY_TIME: Duration = Duration::from_millis(1500);

fn record<T>(action: impl FnOnce(&mut Record) -> T) -> T {
    journal::with(|journal| action(&mut journal.services))
}

/// Dropping it ends the agents and the owner.
pub struct Fleet {
    is_calm: Calm,
    /// The owner, with its random calls.
    has_finished: oneshot::Receiver<()>,
    _tasks: Vec<Owned>,
}

impl Fleet {
    pub fn start() -> Self {
        let is_calm = Calm::default();
        let mut tasks = Vec::from_iter((0..HOSTS).map(|host| Owned::spawn::<Sim>(keep_host(is_calm.clone(), host))));
        let (owner, (meddling, has_finished)) = (Owner::new(&is_calm), oneshot::channel::<()>());
        tasks.push(Owned::spawn::<Sim>(owner.meddle().map(|()| drop(meddling))));
        tasks.push(Owned::spawn::<Sim>(crash_processes(is_calm.clone())));
        Self { is_calm, has_finished, _tasks: tasks }
    }

    pub fn calm_down(&self) {
        self.is_calm.update(|calm| *calm = true);
    }

    pub async fn converge(mut self, workload: &Workload<Clients>) {
        let (owner, mut complaint) = (Owner::new(&self.is_calm), "the owner's calls did not get through".to_owned());
        let story = async {
            (&mut self.has_finished).await.ok();
            // A call that it gave up on may still be on its way through a member.
            pause_for(Duration::from_secs(1)).await;
            let wanted = owner.make_peace().await;
            settle(workload, &wanted, &mut complaint).await;
            if dice(|dice| dice.percent(30)) {
                owner.set_lock(true).await;
                pause_for(Duration::from_secs(1)).await;
                let from = elapsed();
                crash_one();
                pause_for(Duration::from_secs(2)).await;
                record(|record| record.known_lock = Some(from..elapsed()));
                owner.set_lock(false).await;
                settle(workload, &wanted, &mut complaint).await;
            }
        };
        match within::<Sim, _>(3 * RECOVERY_MAX, story).await {
            Some(()) => journal::reach(Path::ServicesConverged),
            None => journal::violate("services converge", complaint),
        }
    }
}

async fn settle(workload: &Workload<Clients>, wanted: &[Wanted], complaint: &mut String) {
    let mut before = None;
    loop {
        if let Some(mut state) = all_keys(workload).await {
            state.retain(|kv: &KeyValue| kv.key.starts_with(b"/quorate/"));
            let running = record(|record| {
                record.processes.iter().filter(|each| each.ends > elapsed()).cloned().collect::<Vec<_>>()
            });
            match services::converged(&state, &running, wanted) {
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

/// Now and then its agent is killed, or it loses power, or its disk too.
async fn keep_host(is_calm: Calm, number: usize) {
    let mut machine = Arc::new(FakeMachine::new(number));
    loop {
        let host = Host {
            agent: machine.id.clone(),
            datacenter: "dc1".to_owned(),
            address: [10, 0, 0, number as u8].into(),
            capacity: Resources { millicores: HOST_MILLICORES, memory_bytes: 1 << 30 },
            labels: Default::default(),
            ttl_seconds: TTL.as_secs() as u32,
            unenforced: None,
        };
        let line = Line::open(&is_calm);
        let agent = Agent::new(line.client.clone(), format!("h{number}").into(), host, machine.clone());
        let running = Owned::spawn::<Sim>(async move { agent.run().await });
        rest(&is_calm, 12_000).await;
        line.cut_for_good();
        drop(running);
        match dice(|dice| dice.below(6)) {
            0 => machine = Arc::new(machine.wiped()),
            1 | 2 => machine.lose_power(),
            _ => {}
        }
        let absence = dice(|dice| if dice.percent(50) { dice.millis(50..1000) } else { dice.millis(1000..9000) });
        // Its tasks end at their next turn.
        pause_for(Duration::from_millis(10)).await;
        within::<Sim, _>(absence, is_calm.wait_until(|&calm| calm)).await;
    }
}

async fn crash_processes(is_calm: Calm) {
    loop {
        rest(&is_calm, 4000).await;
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
