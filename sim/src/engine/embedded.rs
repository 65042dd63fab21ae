//! Runs an embedded state machine under the faults of a whole run, as an embedder would.

use std::error::Error;
use std::time::Duration;

use quorate_engine::machine::embedded::StateMachine;

use super::Report;
use crate::check::Violation;
use crate::run::plan::FAULT_PHASE_DURATION;
use crate::{Dice, Simulation};

/// All commands so far, joined.
#[derive(Debug, Default, PartialEq)]
struct Concatenation(Vec<u8>);

impl StateMachine for Concatenation {
    const NAME: &'static str = "concatenation";

    type Output = usize;

    fn apply(&mut self, command: &[u8]) -> usize {
        self.0.extend(command);
        self.0.len()
    }

    fn snapshot(&self) -> Vec<u8> {
        self.0.clone()
    }

    fn restore(snapshot: &[u8]) -> Result<Self, Box<dyn Error + Send + Sync>> {
        Ok(Self(snapshot.to_vec()))
    }
}

pub fn run(dice: &mut Dice) -> Report {
    let seed = dice.within(0..1 << 32);
    let failure = Simulation::<Concatenation>::new(|dice| dice.roll().to_le_bytes().into()).run(seed..seed + 1).err();
    let violation =
        |message| Violation { checker: "embedded machine", message, at: Duration::ZERO, operations: Vec::new() };
    Report {
        violations: Vec::from_iter(failure.map(|failure| violation(failure.message))),
        simulated: FAULT_PHASE_DURATION,
    }
}
