//! `Simulation` finds the bugs in an embedder's state machine.

use std::sync::atomic::{AtomicU64, Ordering};

use quorate_engine::machine::embedded::StateMachine;
use quorate_sim::Simulation;

const SOUND: u8 = 0;
const INCOMPLETE_SNAPSHOT: u8 = 1;
const NOT_DETERMINISTIC: u8 = 2;
const PANICS: u8 = 3;

#[derive(Debug, Default, PartialEq)]
struct Sum<const FLAW: u8>(u64);

impl<const FLAW: u8> StateMachine for Sum<FLAW> {
    const NAME: &'static str = "sum";

    type Output = u64;

    fn apply(&mut self, command: &[u8]) -> u64 {
        static CALLS: AtomicU64 = AtomicU64::new(0);
        assert!(FLAW != PANICS || self.0 < 50, "the sum is too large");
        self.0 +=
            u64::from(command[0]) + if FLAW == NOT_DETERMINISTIC { CALLS.fetch_add(1, Ordering::Relaxed) } else { 0 };
        self.0
    }

    fn snapshot(&self) -> Vec<u8> {
        (if FLAW == INCOMPLETE_SNAPSHOT { self.0 % 256 } else { self.0 }).to_string().into()
    }

    fn restore(snapshot: &[u8]) -> Result<Self, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Self(str::from_utf8(snapshot)?.parse()?))
    }
}

fn simulation<const FLAW: u8>() -> Simulation<Sum<FLAW>> {
    Simulation::new(|dice| vec![dice.below(10) as u8])
}

#[test]
fn a_sound_machine_passes_and_each_flaw_is_named() {
    simulation::<SOUND>().run(0..6).unwrap();
    for (failure, cause) in [
        (simulation::<INCOMPLETE_SNAPSHOT>().run(0..3), "a snapshot has lost something"),
        (simulation::<NOT_DETERMINISTIC>().run(0..3), "not deterministic"),
        (simulation::<PANICS>().run(0..3), "the sum is too large"),
        (simulation::<SOUND>().invariant("small", |sum| sum.0 < 100).run(0..3), "\"small\" fails"),
    ] {
        assert!(failure.as_ref().is_err_and(|failure| failure.message.contains(cause)), "{failure:?}");
    }
}
