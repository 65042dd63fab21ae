//! A host whose processes are entries in the record. Each says when it ends, whether or not an agent is looking.

use std::collections::BTreeMap;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use quorate::core::proto::own::{LogOrder, LogPiece};
use quorate::core::services::host_key::HostKey;
use quorate::core::services::keys::Place;
use quorate::core::services::launch::{Launch, Run};
use quorate::core::services::listeners::{Listener, Socket, listener_at};
use quorate::core::url::Url;
use quorate::engine::env::Runtime;
use quorate::remote::agent::machine::{Machine, Order, Probe, Sighting};

use super::{record, tree};
use crate::check::services::{FIXED_PORT, Process};
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};

/// Long enough for an update to be over.
const LATE_CRASH_TIME: Duration = Duration::from_secs(4);

/// One boot of one machine.
pub struct FakeMachine {
    /// Of its agent's folder.
    pub id: Arc<str>,
    pub number: usize,
    boot: u64,
    /// Each with the position of its latest process in the record.
    runs: Mutex<BTreeMap<Place, (Run, Option<usize>)>>,
    /// How much longer than its agent means it, by a slow clock, its watchdogs take.
    slowness: f64,
    /// Another program listens on the fixed port.
    has_stranger: Mutex<bool>,
}

impl FakeMachine {
    pub fn new(number: usize) -> Self {
        let (id, boot, slowness) =
            dice(|dice| (format!("{:x}", dice.roll()).into(), dice.roll(), dice.pick(&[1.0, 1.1])));
        Self { id, number, boot, runs: Mutex::default(), slowness, has_stranger: Mutex::default() }
    }

    /// Another boot on a copy of its folder: its own after a power cut, or a clone's.
    pub fn copy(&self) -> Self {
        let runs = self.runs.lock().iter().map(|(place, (run, at))| (place.clone(), (run.clone(), *at))).collect();
        Self { id: self.id.clone(), runs: Mutex::new(runs), ..Self::new(self.number) }
    }

    pub fn key(&self) -> HostKey {
        HostKey::derive(&self.id, &self.boot.to_string())
    }

    pub fn lose_power(&self) {
        self.for_each_live(|process| (process.ends, process.finishes) = (elapsed(), elapsed()));
    }

    /// It gets the port unless a process listens there already.
    pub fn set_stranger(&self, is_there: bool) {
        let mut is_free = true;
        self.for_each_live(|process| is_free &= process.port != FIXED_PORT || process.listens_from > elapsed());
        *self.has_stranger.lock() = is_there && is_free;
        if is_there && is_free {
            self.for_each_live(|process| {
                if process.port == FIXED_PORT {
                    lose_the_port(process);
                }
            });
        }
    }

    fn for_each_live(&self, mut action: impl FnMut(&mut Process)) {
        let places = Vec::from_iter(self.runs.lock().keys().cloned());
        places.iter().for_each(|place| _ = self.with_live(place, &mut action));
    }

    fn is_taken(&self, port: u16) -> bool {
        i64::from(port) == FIXED_PORT && *self.has_stranger.lock()
    }

    fn with_live<T>(&self, place: &Place, action: impl FnOnce(&mut Process) -> T) -> Option<T> {
        let at = self.runs.lock().get(place)?.1?;
        record(|record| {
            record
                .processes
                .get_mut(at)
                .filter(|process| process.boot == self.boot && process.ends > elapsed())
                .map(action)
        })
    }

    fn true_time(&self, time: Duration) -> Duration {
        elapsed() + time.saturating_sub(Sim::now()).min(Duration::from_secs(1 << 20)).mul_f64(self.slowness)
    }
}

/// It goes on for a while as if nothing were wrong.
fn lose_the_port(process: &mut Process) {
    process.listens_from = Duration::MAX;
    process.finishes = process.finishes.min(elapsed() + Duration::from_secs(8));
    process.ends = process.ends.min(process.finishes);
}

impl Machine for FakeMachine {
    fn remembered(&self) -> Vec<Run> {
        let runs = Vec::from_iter(self.runs.lock().values().map(|(run, _)| run.clone()));
        runs.iter().for_each(|run| {
            self.with_live(&run.place, |_| ()).into_iter().for_each(|()| journal::reach(Path::InstanceFound))
        });
        runs
    }

    fn remember(&self, run: &Run) -> Result<(), String> {
        self.runs.lock().entry(run.place.clone()).or_insert_with(|| (run.clone(), None)).0 = run.clone();
        Ok(())
    }

    fn forget(&self, place: &Place) {
        self.runs.lock().remove(place);
    }

    fn is_free(&self, _: SocketAddr) -> bool {
        true
    }

    fn listener(&self, place: &Place, address: SocketAddr) -> BoxFuture<'static, Listener> {
        let own = self.with_live(place, |process| process.listens_from <= elapsed()).filter(|&listens| listens);
        let stranger = self.is_taken(address.port()).then_some(false).inspect(|_| journal::reach(Path::PortBlocked));
        let sockets =
            own.into_iter().chain(stranger).map(|is_own| Socket { address: [0; 4].into(), is_tcp: true, is_own });
        std::future::ready(listener_at(address.ip(), &Vec::from_iter(sockets))).boxed()
    }

    fn is_served_by_another_user(&self, _: &Url) -> bool {
        false
    }

    fn start(&self, run: &Run, launch: Launch, live_until: Duration) -> Result<(), String> {
        let (began, number) = (elapsed(), |name: &str| launch.variables[name].parse::<i64>().expect("it is a number"));
        let lives = [("crash", Duration::from_millis(50)), ("late", LATE_CRASH_TIME)];
        let life = lives.into_iter().find(|(kind, _)| launch.words[0].starts_with(kind));
        let finishes = life.map_or(Duration::MAX, |(_, life)| began + life);
        let (left_behind, others_hit) = tree::draw_and_signal();
        let mut runs = self.runs.lock();
        let latest = &mut runs.get_mut(&run.place).expect("it has been remembered").1;
        let mut process = Process {
            host: self.number,
            boot: self.boot,
            address: launch.variables["QUORATE_ADDRESS"].clone(),
            datacenter: launch.variables["QUORATE_DATACENTER"].clone(),
            listens_from: began + dice(|dice| dice.millis(0..400)),
            left_behind,
            others_hit,
            service: launch.variables["QUORATE_SERVICE"].clone(),
            id: number("QUORATE_INSTANCE"),
            token: number("QUORATE_FENCING_TOKEN"),
            port: number("PORT"),
            command: launch.words[0].clone(),
            millicores: run.spec.resources.millicores,
            is_first: latest.is_none(),
            began,
            ends: self.true_time(live_until).min(finishes),
            finishes,
            is_frozen: false,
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

    fn look(&self, place: &Place) -> Sighting {
        self.with_live(place, |_| Sighting::Alive { pid: None })
            .unwrap_or_else(|| Sighting::Ended("it has ended".to_owned()))
    }

    fn order(&self, place: &Place, order: Order) {
        let obeys_after = dice(|dice| if dice.percent(70) { dice.millis(0..200) } else { Duration::from_secs(3600) });
        self.with_live(place, |process| match order {
            Order::LiveUntil(time) => process.ends = self.true_time(time).min(process.finishes),
            Order::StopBy(time) => {
                process.finishes = process.finishes.min(self.true_time(time)).min(elapsed() + obeys_after);
                process.ends = process.ends.min(process.finishes);
            }
            Order::Freeze | Order::Thaw => process.is_frozen = order == Order::Freeze,
        });
    }

    fn probe(&self, run: &Run, _: Probe, _: Duration) -> BoxFuture<'static, Result<(), String>> {
        let answers = |process: &mut Process| {
            !process.command.starts_with("sick") && !process.is_frozen && process.listens_from <= elapsed()
        };
        let is_well = self.is_taken(run.port) || self.with_live(&run.place, answers) == Some(true);
        pause_for(Duration::from_millis(5))
            .map(move |()| if is_well { Ok(()) } else { Err("it is sick".to_owned()) })
            .boxed()
    }

    fn read_log(&self, _: &LogOrder) -> LogPiece {
        LogPiece::default()
    }
}
