//! A host whose processes are entries in the record. Each says when it ends, whether or not an agent is looking.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use quorate::core::proto::own::{LogOrder, LogPiece};
use quorate::core::services::keys::Place;
use quorate::core::services::launch::{Launch, Run};
use quorate::remote::agent::machine::{Machine, Order, Probe, Sighting};

use super::record;
use crate::check::services::Process;
use crate::env::runtime::{Sim, dice, elapsed, pause_for};
use crate::journal::{self, Path};
use quorate::engine::env::Runtime;

pub struct FakeMachine {
    pub id: Arc<str>,
    number: usize,
    /// Each with the position of its latest process in the record.
    runs: Mutex<BTreeMap<Place, (Run, Option<usize>)>>,
    /// How much longer than its agent means it, by a slow clock, its watchdogs take.
    slowness: f64,
}

impl FakeMachine {
    pub fn new(number: usize) -> Self {
        let (id, slowness) = dice(|dice| (format!("{:x}", dice.roll()).into(), dice.pick(&[1.0, 1.1])));
        Self { id, number, runs: Mutex::default(), slowness }
    }

    pub fn lose_power(&self) {
        let places = Vec::from_iter(self.runs.lock().keys().cloned());
        places.iter().for_each(|place| {
            _ = self.with_live(place, |process| (process.ends, process.finishes) = (elapsed(), elapsed()))
        });
    }

    pub fn wiped(&self) -> Self {
        self.lose_power();
        Self::new(self.number)
    }

    fn with_live<T>(&self, place: &Place, action: impl FnOnce(&mut Process) -> T) -> Option<T> {
        let at = self.runs.lock().get(place)?.1?;
        record(|record| record.processes.get_mut(at).filter(|process| process.ends > elapsed()).map(action))
    }

    fn true_time(&self, time: Duration) -> Duration {
        elapsed() + time.saturating_sub(Sim::now()).min(Duration::from_secs(1 << 20)).mul_f64(self.slowness)
    }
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

    fn is_free(&self, _: u16) -> bool {
        true
    }

    fn start(&self, run: &Run, launch: Launch, live_until: Duration) -> Result<(), String> {
        let (began, number) = (elapsed(), |name: &str| launch.variables[name].parse::<i64>().expect("it is a number"));
        let finishes =
            if launch.words[0].starts_with("crash") { began + Duration::from_millis(50) } else { Duration::MAX };
        let mut runs = self.runs.lock();
        let latest = &mut runs.get_mut(&run.place).expect("it has been remembered").1;
        let process = Process {
            host: self.number,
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
                process.ends = process.ends.min(self.true_time(time)).min(elapsed() + obeys_after);
                process.finishes = process.ends;
            }
            Order::Freeze | Order::Thaw => process.is_frozen = order == Order::Freeze,
        });
    }

    fn probe(&self, run: &Run, _: Probe, _: Duration) -> BoxFuture<'static, Result<(), String>> {
        let is_well = self.with_live(&run.place, |process| process.command.starts_with("good") && !process.is_frozen);
        pause_for(Duration::from_millis(5))
            .map(move |()| if is_well == Some(true) { Ok(()) } else { Err("it is sick".to_owned()) })
            .boxed()
    }

    fn read_log(&self, _: &LogOrder) -> LogPiece {
        LogPiece::default()
    }
}
