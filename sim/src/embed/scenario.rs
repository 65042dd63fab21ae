//! The scenario for an embedder's state machine: clients propose and read during the fault phase and the recovery.

use std::cell::{Cell, RefCell};
use std::error::Error;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::{join, join_all};
use quorate_engine::Engine;
use quorate_engine::config::Config;
use quorate_engine::machine::embedded::{Embedded, StateMachine};
use quorate_rt::task::within;
use quorate_rt::{Disk, Transport};
use tokio::sync::oneshot;

use super::Commands;
use crate::cluster::{Launched, MemberProcess};
use crate::env::Host;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::faults::damage;
use crate::faults::kinds::CrashKind;
use crate::probes::RECOVERY_MAX;
use crate::run::plan::{FAULT_PHASE_DURATION, Plan};
use crate::run::recovery::heal_everything;
use crate::{cluster, journal};

const CLIENTS: usize = 4;
const TIMEOUT: Duration = Duration::from_secs(3);
/// The size of the number that precedes each command, and the state in a snapshot.
pub const NUMBER_BYTES: usize = 8;

/// Wraps the embedder's state machine. Commands may be equal, so each carries a unique number, which this strips. It
/// also counts the commands applied, which identifies the state that a read saw.
#[derive(Default)]
pub struct Counted<M> {
    applied: u64,
    machine: M,
}

impl<M: StateMachine> StateMachine for Counted<M> {
    const NAME: &'static str = M::NAME;

    type Output = M::Output;

    fn apply(&mut self, command: &[u8]) -> M::Output {
        self.applied += 1;
        self.machine.apply(&command[NUMBER_BYTES..])
    }

    fn snapshot(&self) -> Vec<u8> {
        [&self.applied.to_le_bytes()[..], &self.machine.snapshot()].concat()
    }

    fn restore(snapshot: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        let (applied, state) = snapshot.split_first_chunk().ok_or("the snapshot is cut short")?;
        Ok(Self { applied: u64::from_le_bytes(*applied), machine: M::restore(state)? })
    }
}

type Running<M> = Engine<Sim, Embedded<Counted<M>>>;

pub fn launch<M: StateMachine>(
    _: quorate_node::Config,
    config: Config,
    disk: Arc<dyn Disk>,
    transport: Arc<dyn Transport>,
) -> Launched {
    async {
        Ok(Arc::new(Running::<M>::start(config, disk, transport, Embedded::default()).await?) as Arc<dyn MemberProcess>)
    }
    .boxed()
}

/// The state that one linearizable read saw on a replica.
pub struct Observation {
    pub host: Host,
    pub asked_at: Duration,
    pub applied: u64,
    pub snapshot: Vec<u8>,
}

/// The outputs and states that the clients saw during a run.
pub struct Record<M: StateMachine> {
    commands: Cell<u64>,
    /// The output of each acknowledged command, with the command's number and the host that answered.
    pub outputs: RefCell<Vec<(u64, Host, M::Output)>>,
    pub observations: RefCell<Vec<Observation>>,
}

impl<M: StateMachine> Default for Record<M> {
    fn default() -> Self {
        Self { commands: Cell::default(), outputs: RefCell::default(), observations: RefCell::default() }
    }
}

pub async fn run_scenario<M: StateMachine>(plan: &Plan, commands: &Commands, record: &Record<M>) {
    let injections = plan.faults.iter().map(async |(_, fault)| {
        pause_for(fault.at.saturating_sub(elapsed())).await;
        fault.inject().await;
    });
    let clients = (0..CLIENTS).map(async |_| {
        loop {
            pause_for(dice(|dice| dice.millis(0..400))).await;
            let host = dice(|dice| dice.below(cluster::hosts().len()));
            if dice(|dice| dice.percent(80)) {
                record.propose(host, commands).await
            } else {
                record.read(host).await
            };
        }
    });
    within::<Sim, _>(FAULT_PHASE_DURATION, join(join_all(injections), join_all(clients))).await;

    // Without a quorum of undamaged disks or a copy of everything, only safety is checked.
    let sound = cluster::hosts().filter(|&host| !cluster::is_damaged(host)).count();
    heal_everything();
    if sound > cluster::hosts().len() / 2 || damage::copies_are_left() {
        record.await_service(commands).await;
        cluster::hosts().for_each(|host| cluster::kill(host, CrashKind::PowerCut, Duration::ZERO));
        record.await_service(commands).await;
    }
}

/// Runs `query` on the host's replica. Returns `None` if the replica is down, dies or takes too long.
async fn ask<M: StateMachine, T: Send + 'static, F>(host: Host, query: impl FnOnce(Running<M>) -> F) -> Option<T>
where
    F: Future<Output = Option<T>> + Send + 'static,
{
    let (asking, (answer, answered)) = (query(cluster::running(host)?), oneshot::channel());
    cluster::spawn_in(host, |_| async { drop(answer.send(asking.await)) });
    within::<Sim, _>(TIMEOUT, answered).await?.ok()?
}

impl<M: StateMachine> Record<M> {
    async fn propose(&self, host: Host, commands: &Commands) -> Option<()> {
        let number = self.commands.replace(self.commands.get() + 1);
        let command = [&number.to_le_bytes()[..], &commands(&mut crate::Dice::new(dice(|dice| dice.roll())))].concat();
        let output = ask(host, |engine: Running<M>| async move { engine.execute(command.into()).await.ok() }).await?;
        self.outputs.borrow_mut().push((number, host, output));
        Some(())
    }

    async fn read(&self, host: Host) -> Option<()> {
        let (asked_at, look) = (elapsed(), |state: &Counted<M>| (state.applied, state.machine.snapshot()));
        let (applied, snapshot) =
            ask(host, |engine: Running<M>| async move { engine.query(true, look).await.ok() }).await?;
        self.observations.borrow_mut().push(Observation { host, asked_at, applied, snapshot });
        Some(())
    }

    async fn await_service(&self, commands: &Commands) {
        let kept = cluster::hosts().filter(|&host| !cluster::machine(host, |machine| machine.wiped));
        let served = kept.map(async |host| {
            let is_whole = || cluster::running(host).is_some_and(|engine: Running<M>| !engine.is_repairing());
            while self.propose(host, commands).await.is_none() || self.read(host).await.is_none() || !is_whole() {
                pause_for(Duration::from_millis(100)).await;
            }
        });
        if within::<Sim, _>(RECOVERY_MAX, join_all(served)).await.is_none() {
            journal::violate(
                "liveness",
                format!("with no fault in force, a replica did not serve within {RECOVERY_MAX:?}"),
            );
        }
    }
}
