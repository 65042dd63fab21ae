//! A fake machine for an agent. Its processes are entries in the record, and each holds its own end time, so it ends
//! even if no agent is watching.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use quorate_log::url::Url;
use quorate_remote::services::agent::machine::{Machine, Probe};
use quorate_rt::Runtime;
use quorate_state::proto::own::{LogOrder, LogPiece};
use quorate_state::services::host_key::HostKey;
use quorate_state::services::keys::PlacementId;
use quorate_state::services::supervision::launch::{InstanceRecord, Launch};
use quorate_state::services::supervision::listeners::{Listener, Socket, listener_at};
use quorate_state::services::supervision::survivors::{Found, RunFiles, RunState, Survivors};
use quorate_state::services::supervision::watchdog::{Order, Signal, Watchdog};

use super::check::{FIXED_PORT, Process};
use super::{record, tree};
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};

/// How long a `late` command runs before it crashes. An update is over by then.
const LATE_CRASH_TIME: Duration = Duration::from_secs(4);
const FOR_EVER: Duration = Duration::from_secs(1 << 20);

/// One boot of one fake machine.
pub struct FakeMachine {
    /// The id in the agent's data folder.
    pub id: Arc<str>,
    pub number: usize,
    boot: u64,
    /// How many agents have started during this boot.
    agents: Mutex<u32>,
    /// The runs that the agent has remembered, each with the index of its latest process in the record.
    runs: Mutex<BTreeMap<PlacementId, (InstanceRecord, Option<usize>)>>,
    /// The watchdog of each run's latest process, on the true clock. A run whose runner has been killed has none.
    watchdogs: Mutex<BTreeMap<PlacementId, Watchdog>>,
    survivors: Mutex<Survivors>,
    /// The factor by which a slow clock makes the watchdogs take longer than the agent intends.
    slowness: f64,
    /// Whether an unrelated program listens on the fixed port.
    is_port_occupied: Mutex<bool>,
}

impl FakeMachine {
    pub fn new(number: usize) -> Self {
        let (id, boot, slowness) =
            dice(|dice| (format!("{:x}", dice.roll()).into(), dice.roll(), dice.pick(&[1.0, 1.1])));
        let (agents, runs, watchdogs, survivors, is_port_occupied) = Default::default();
        Self { id, number, boot, agents, runs, watchdogs, survivors, slowness, is_port_occupied }
    }

    /// A new boot with a copy of this machine's agent folder: the same machine after a power cut, or a clone.
    pub fn copy(&self) -> Self {
        let runs = self
            .runs
            .lock()
            .iter()
            .map(|(placement_id, (run, at))| (placement_id.clone(), (run.clone(), *at)))
            .collect();
        Self { id: self.id.clone(), runs: Mutex::new(runs), ..Self::new(self.number) }
    }

    pub fn key(&self) -> HostKey {
        HostKey::derive(&self.id, &self.boot.to_string())
    }

    pub fn lose_power(&self) {
        self.for_each_live(|process| (process.ends, process.finishes) = (elapsed(), elapsed()));
    }

    /// Makes an unrelated program take or release the fixed port. It cannot take a port that an instance listens on.
    pub fn set_port_occupied(&self, is_there: bool) {
        let mut is_free = true;
        self.for_each_live(|process| is_free &= process.port != FIXED_PORT || process.listens_from > elapsed());
        *self.is_port_occupied.lock() = is_there && is_free;
        if is_there && is_free {
            self.for_each_live(|process| {
                if process.port == FIXED_PORT {
                    lose_the_port(process);
                }
            });
        }
    }

    /// Kills the runner of one instance, which keeps running unsupervised. Only an instance without a deadline is
    /// chosen, since no guarantee about deadlines survives this.
    pub fn kill_a_runner(&self) {
        let has_no_deadline = |watchdog: &Watchdog| watchdog.deadline() > elapsed() + FOR_EVER / 2;
        let mut watchdogs = self.watchdogs.lock();
        let chosen =
            watchdogs.iter().find(|(placement_id, watchdog)| has_no_deadline(watchdog) && self.is_alive(placement_id));
        if let Some(placement_id) = chosen.map(|(placement_id, _)| placement_id.clone()) {
            watchdogs.remove(&placement_id);
            journal::reach(Path::RunnerKilled);
        }
    }

    fn is_alive(&self, placement_id: &PlacementId) -> bool {
        self.with_live(placement_id, |_| ()).is_some()
    }

    /// Looks for the runner and the instance of `placement_id`. Like the real search of `/proc`, it kills an
    /// instance that has no runner.
    fn search(&self, placement_id: &PlacementId) -> Found {
        let is_alive = self.is_alive(placement_id);
        let found = Found { runner: is_alive && self.watchdogs.lock().contains_key(placement_id), instance: is_alive };
        if found.needs_killing() {
            let gone = elapsed() + dice(|dice| dice.millis(0..300));
            self.with_live(placement_id, |process| {
                (process.ends, process.finishes) = (gone.min(process.ends), gone.min(process.finishes))
            });
        }
        found
    }

    fn for_each_live(&self, mut action: impl FnMut(&mut Process)) {
        let placement_ids = Vec::from_iter(self.runs.lock().keys().cloned());
        placement_ids.iter().for_each(|placement_id| _ = self.with_live(placement_id, &mut action));
    }

    fn is_taken(&self, port: u16) -> bool {
        i64::from(port) == FIXED_PORT && *self.is_port_occupied.lock()
    }

    fn with_live<T>(&self, placement_id: &PlacementId, action: impl FnOnce(&mut Process) -> T) -> Option<T> {
        let at = self.runs.lock().get(placement_id)?.1?;
        record(|record| {
            record
                .processes
                .get_mut(at)
                .filter(|process| process.boot == self.boot && process.ends > elapsed())
                .map(action)
        })
    }

    fn true_time(&self, time: Duration) -> Duration {
        elapsed() + time.saturating_sub(Sim::now()).min(FOR_EVER).mul_f64(self.slowness)
    }
}

/// Makes a process fail to bind its port. It keeps running for a while, without ever listening.
fn lose_the_port(process: &mut Process) {
    process.listens_from = Duration::MAX;
    process.finishes = process.finishes.min(elapsed() + Duration::from_secs(8));
    process.ends = process.ends.min(process.finishes);
}

fn marker(placement_id: &PlacementId) -> String {
    format!("{}.{}.{}", placement_id.service, placement_id.id, placement_id.token)
}

impl Machine for FakeMachine {
    fn remembered(&self) -> Vec<InstanceRecord> {
        *self.agents.lock() += 1;
        let runs = Vec::from_iter(self.runs.lock().values().map(|(run, _)| run.clone()));
        let mut survivors = Survivors::default();
        for run in runs.iter().filter(|run| self.search(&run.placement_id).instance) {
            survivors.expect(marker(&run.placement_id));
            journal::reach(Path::InstanceFound);
        }
        *self.survivors.lock() = survivors;
        runs
    }

    fn remember(&self, run: &InstanceRecord) -> Result<(), String> {
        self.runs.lock().entry(run.placement_id.clone()).or_insert_with(|| (run.clone(), None)).0 = run.clone();
        Ok(())
    }

    fn forget(&self, placement_id: &PlacementId) {
        self.runs.lock().remove(placement_id);
        self.watchdogs.lock().remove(placement_id);
        self.survivors.lock().forget(&marker(placement_id));
    }

    fn is_free(&self, _: SocketAddr) -> bool {
        true
    }

    fn listener(&self, placement_id: &PlacementId, address: SocketAddr) -> BoxFuture<'static, Listener> {
        let own = self.with_live(placement_id, |process| process.listens_from <= elapsed()).filter(|&listens| listens);
        let stranger = self.is_taken(address.port()).then_some(false).inspect(|_| journal::reach(Path::PortBlocked));
        let sockets =
            own.into_iter().chain(stranger).map(|is_own| Socket { address: [0; 4].into(), is_tcp: true, is_own });
        std::future::ready(listener_at(address.ip(), &Vec::from_iter(sockets))).boxed()
    }

    fn is_served_by_another_user(&self, _: &Url) -> bool {
        false
    }

    fn start(&self, run: &InstanceRecord, launch: Launch, live_until: Duration) -> Result<(), String> {
        let (began, number) = (elapsed(), |name: &str| launch.variables[name].parse::<i64>().expect("it is a number"));
        let lives = [("crash", Duration::from_millis(50)), ("late", LATE_CRASH_TIME)];
        let life = lives.into_iter().find(|(kind, _)| launch.words[0].starts_with(kind));
        let finishes = life.map_or(Duration::MAX, |(_, life)| began + life);
        let watchdog = Watchdog::start(Order::LiveUntil(self.true_time(live_until)), began);
        let watchdog = watchdog.ok_or("its time had passed before it could start")?;
        self.watchdogs.lock().insert(run.placement_id.clone(), watchdog);
        self.survivors.lock().expect(marker(&run.placement_id));
        let (left_behind, others_hit) = tree::count_signal_errors();
        let mut runs = self.runs.lock();
        let latest = &mut runs.get_mut(&run.placement_id).expect("it has been remembered").1;
        let mut process = Process {
            host: self.number,
            boot: self.boot,
            agent: *self.agents.lock(),
            address: launch.variables["QUORATE_ADDRESS"].clone(),
            datacenter: launch.variables["QUORATE_DATACENTER"].clone(),
            listens_from: began + dice(|dice| dice.millis(0..400)),
            left_behind,
            others_hit,
            service: launch.variables["QUORATE_SERVICE"].clone(),
            id: number("QUORATE_INSTANCE"),
            instance_count: number("QUORATE_INSTANCE_COUNT"),
            token: number("QUORATE_FENCING_TOKEN"),
            port: number("PORT"),
            command: launch.words[0].clone(),
            stage: launch.variables.get("STAGE").cloned(),
            millicores: run.spec.resources.millicores,
            is_first: latest.is_none(),
            began,
            ends: watchdog.deadline().min(finishes),
            finishes,
            is_frozen: false,
            frozen_at: None,
            terminated_at: None,
        };
        if self.is_taken(run.port) {
            lose_the_port(&mut process);
        }
        journal::trace((self.number, process.id, process.token));
        *latest = Some(record(|record| {
            record.processes.push(process);
            record.processes.len() - 1
        }));
        Ok(())
    }

    fn run_state(&self, placement_id: &PlacementId) -> RunState {
        let files = match (self.watchdogs.lock().contains_key(placement_id), self.is_alive(placement_id)) {
            (true, true) => RunFiles::InUse { pid: None },
            (true, false) => RunFiles::Exited("it has ended".to_owned()),
            (false, _) => RunFiles::Abandoned,
        };
        let (marker, mut survivors) = (marker(placement_id), self.survivors.lock());
        survivors
            .judge(&marker, &files)
            .unwrap_or_else(|| survivors.handle_search(&marker, &files, self.search(placement_id)))
    }

    fn order(&self, placement_id: &PlacementId, order: Order) {
        let obeys_after = dice(|dice| if dice.percent(70) { dice.millis(0..200) } else { Duration::from_secs(3600) });
        let order = match order {
            Order::LiveUntil(time) => Order::LiveUntil(self.true_time(time)),
            Order::StopBy(time) => Order::StopBy(self.true_time(time)),
            Order::Freeze | Order::Thaw => order,
        };
        let mut watchdogs = self.watchdogs.lock();
        let Some(watchdog) = watchdogs.get_mut(placement_id) else { return };
        let signal = watchdog.handle_order(order, elapsed());
        self.with_live(placement_id, |process| {
            match signal {
                Some(Signal::Terminate) => {
                    process.finishes = process.finishes.min(elapsed() + obeys_after);
                    process.terminated_at = Some(elapsed());
                }
                Some(Signal::Freeze) => process.frozen_at = Some(elapsed()),
                Some(Signal::Thaw) | None => {}
            }
            process.is_frozen = signal.map_or(process.is_frozen, |signal| signal == Signal::Freeze);
            process.ends = watchdog.deadline().min(process.finishes);
        });
    }

    fn probe(&self, run: &InstanceRecord, _: Probe, _: Duration) -> BoxFuture<'static, Result<(), String>> {
        let answers = |process: &mut Process| {
            !process.command.starts_with("sick") && !process.is_frozen && process.listens_from <= elapsed()
        };
        let is_well = self.is_taken(run.port) || self.with_live(&run.placement_id, answers) == Some(true);
        if self.is_taken(run.port) && dice(|dice| dice.percent(10)) {
            // The unrelated program answers, and exits before the agent can see whose the port is.
            self.set_port_occupied(false);
        }
        pause_for(Duration::from_millis(5))
            .map(move |()| if is_well { Ok(()) } else { Err("it is sick".to_owned()) })
            .boxed()
    }

    fn read_log(&self, _: &LogOrder) -> LogPiece {
        LogPiece::default()
    }
}
