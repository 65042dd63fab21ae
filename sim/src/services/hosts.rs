//! Faults on the agents' hosts: agents are killed, machines reboot or are wiped, cloned or moved, and unrelated
//! programs take ports.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join3;
use quorate_remote::OwnedTask;
use quorate_remote::services::agent::Agent;
use quorate_rt::task::{unless, within};
use quorate_state::services::records::Host;
use quorate_state::services::spec::Resources;

use super::check::{HOST_MILLICORES, TTL};
use super::machine::FakeMachine;
use crate::cluster::program_link::{FaultsEnded, ProgramLink, rest};
use crate::env::runtime::{Sim, dice, pause_for};
use crate::journal::{self, Path};

const USUAL_DATACENTER: &str = "dc1";

pub async fn run_host_with_faults(faults_ended: FaultsEnded, number: usize) {
    let (mut machine, mut subnet, mut datacenter) = (Arc::new(FakeMachine::new(number)), 0, USUAL_DATACENTER);
    let mut clones = Vec::new();
    loop {
        if dice(|dice| dice.percent(15)) && !faults_ended.get() {
            clones.push(OwnedTask::spawn::<Sim>(run_clone(faults_ended.clone(), machine.clone())));
        }
        // Once faults have ended, every host returns to one datacenter, so that all wanted instances fit there.
        let must_change_datacenter =
            faults_ended.wait_until(|&have_ended| have_ended && datacenter != USUAL_DATACENTER);
        run_agent(
            &faults_ended,
            &machine,
            &mut subnet,
            datacenter,
            unless(must_change_datacenter, rest(&faults_ended, 12_000)),
        )
        .await;
        let next = match dice(|dice| dice.below(6)) {
            _ if faults_ended.get() => None,
            0 => Some(FakeMachine::new(number)),
            1 | 2 => Some(machine.copy()),
            _ => None,
        };
        let absence = dice(|dice| if dice.percent(50) { dice.millis(50..1000) } else { dice.millis(1000..9000) });
        // Let the agent's tasks end, which they do when they are next scheduled.
        pause_for(Duration::from_millis(10)).await;
        if let Some(next) = next {
            std::mem::replace(&mut machine, Arc::new(next)).lose_power();
        }
        within::<Sim, _>(absence, faults_ended.wait_until(|&have_ended| have_ended)).await;
        datacenter = if dice(|dice| dice.percent(15)) && !faults_ended.get() { "dc2" } else { USUAL_DATACENTER };
        subnet += u8::from(dice(|dice| dice.percent(15)));
    }
}

async fn run_clone(faults_ended: FaultsEnded, original: Arc<FakeMachine>) {
    rest(&faults_ended, 4000).await;
    let clone = Arc::new(original.copy());
    let life =
        within::<Sim, _>(dice(|dice| dice.millis(3000..20_000)), faults_ended.wait_until(|&have_ended| have_ended));
    run_agent(&faults_ended, &clone, &mut 200, USUAL_DATACENTER, life).await;
    pause_for(Duration::from_millis(10)).await;
    clone.lose_power();
}

async fn run_agent(
    faults_ended: &FaultsEnded,
    machine: &Arc<FakeMachine>,
    subnet: &mut u8,
    datacenter: &str,
    end: impl Future,
) {
    let address = |subnet| [10, 0, subnet, machine.number as u8].into();
    let host = Host {
        agent: machine.id.clone(),
        key: None,
        datacenter: datacenter.to_owned(),
        address: address(*subnet),
        capacity: Resources { millicores: HOST_MILLICORES, memory_bytes: 1 << 30 },
        labels: [("disk".to_owned(), if machine.number == 0 { "hdd" } else { "ssd" }.to_owned())].into(),
        ttl_seconds: TTL.as_secs() as u32,
        unenforced: None,
        refusal: None,
    };
    let program_link = ProgramLink::open(faults_ended);
    let agent = Agent::new(
        program_link.client.clone(),
        format!("h{}", machine.number).into(),
        host,
        machine.key(),
        machine.clone(),
    );
    let moving = async {
        loop {
            rest(faults_ended, 60_000).await;
            *subnet += 1;
            agent.set_address(address(*subnet));
            journal::reach(Path::HostChanged);
        }
    };
    let killing_runners = async {
        loop {
            rest(faults_ended, 20_000).await;
            machine.kill_a_runner();
        }
    };
    if let Some(Some(_)) = unless(
        end,
        unless(join3(moving, occupy_port_now_and_then(faults_ended, machine), killing_runners), agent.run()),
    )
    .await
    {
        journal::reach(Path::CloneRefused);
    }
    machine.set_port_occupied(false);
    program_link.cut_for_good();
}

async fn occupy_port_now_and_then(faults_ended: &FaultsEnded, machine: &FakeMachine) {
    loop {
        rest(faults_ended, 20_000).await;
        machine.set_port_occupied(true);
        within::<Sim, _>(dice(|dice| dice.millis(500..12_000)), faults_ended.wait_until(|&have_ended| have_ended))
            .await;
        machine.set_port_occupied(false);
    }
}
