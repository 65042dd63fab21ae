//! The ZooKeeper workload: clients that also register as Mesos masters, and a detector that follows the masters.

pub mod check;
mod client;
pub mod direct;
mod grammar;
pub mod identities;
pub mod import;
pub mod limits;
mod session;
mod socket;
pub mod usage;

use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use quorate_remote::OwnedTask;
use quorate_remote::zookeeper::{Client, mesos};
use quorate_rt::signal::Signal;
use quorate_rt::task::within;
use quorate_state::zookeeper::ensemble::Ensemble;

use self::check::Record;
use self::client::{BUSY_REST_MS_MAX, Behavior};
use self::identities::{ALICE, BOB, SUBJECT};
pub use self::socket::SimDial;
use crate::cluster::hosts;
use crate::cluster::link::client_url;
use crate::cluster::program_link::FaultsEnded;
use crate::env::runtime::{Sim, elapsed};
use crate::journal;
use crate::probes::RECOVERY_MAX;

pub const ELECTION: &str = "/masters";
const READER: Behavior = Behavior {
    timeout_ms: 1500,
    write_percent: 0,
    rest_ms_max: BUSY_REST_MS_MAX,
    address: None,
    subject: None,
    login: None,
};
const CLIENTS: [Behavior; 4] = [
    // This client never writes, so no write ever holds it up.
    READER,
    Behavior { timeout_ms: 3000, write_percent: 50, address: Some("10.0.0.1"), login: Some(ALICE), ..READER },
    Behavior { write_percent: 70, address: Some("10.0.1.2"), subject: Some(SUBJECT), login: Some(BOB), ..READER },
    // This client stays connected while its member is cut off, and then while that member is sent a snapshot.
    Behavior { timeout_ms: 40_000, rest_ms_max: 8000, address: Some("fd00::3"), ..READER },
];

fn record<T>(action: impl FnOnce(&mut Record) -> T) -> T {
    journal::with(|journal| action(&mut journal.znodes))
}

/// The running ZooKeeper clients and their detector. Dropping this stops them all.
pub struct ZooKeeperClients {
    faults_ended: FaultsEnded,
    have_finished: Arc<Signal<bool>>,
    _tasks: [OwnedTask; 2],
}

impl ZooKeeperClients {
    pub fn start() -> Self {
        let (faults_ended, have_finished): (FaultsEnded, Arc<Signal<bool>>) = Default::default();
        let clients = join_all(
            CLIENTS.into_iter().enumerate().map(|(at, behavior)| client::run(at, behavior, faults_ended.clone())),
        );
        let finished = have_finished.clone();
        let clients = OwnedTask::spawn::<Sim>(async move {
            clients.await;
            finished.update(|finished| *finished = true);
        });
        Self { faults_ended, have_finished, _tasks: [clients, OwnedTask::spawn::<Sim>(detect())] }
    }

    pub fn end_faults(&self) {
        self.faults_ended.update(|have_ended| *have_ended = true);
    }

    pub async fn finish(&self) {
        if within::<Sim, _>(RECOVERY_MAX, self.have_finished.wait_until(|&finished| finished)).await.is_none() {
            journal::violate("liveness", format!("a client of ZooKeeper was not served within {RECOVERY_MAX:?}"));
        }
    }
}

async fn detect() {
    let ensemble =
        Ensemble { servers: hosts().map(client_url).collect(), logins: Vec::new(), path: ELECTION.to_owned() };
    let client = Client { ensemble, dial: Arc::new(SimDial), timeout: Duration::from_secs(3) };
    let mut observations = std::pin::pin!(mesos::observations::<Sim>(client));
    while let Some(observation) = observations.next().await {
        let masters =
            observation.ok().map(|standing| standing.contenders().iter().map(|each| each.value.clone()).collect());
        record(|record| record.observations.push((elapsed(), masters)));
    }
}
