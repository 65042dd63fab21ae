//! Runs steps of background work beside an idle member and a busy one, and checks how much of the time they take.

use std::time::Duration;

use quorate_rt::Runtime;
use quorate_rt::task::unless;

use super::control::{engine, ms, write};
use super::machine::Command;
use super::{Report, Verdict, ensure_in, run_on};
use crate::dice::Dice;
use crate::env::runtime::{Sim, elapsed, pause_for};
use crate::run::plan::Setup;

const STEPS: u32 = 20;
const COMMAND_BYTES: u64 = 500;

pub fn run(dice: &mut Dice) -> Report {
    run_on(Setup::plain(1), dice, "background pace", async |dice| {
        let step = ms(dice.within(1..6));
        ensure_in("the mean pause on an idle member", mean_pause(step, 1 << 20).await?, ..ms(1))?;
        let beside_writes = async |step_bytes| {
            let writes = async { while write(0, &Command::new(0, COMMAND_BYTES)).await.is_ok() {} };
            unless(writes, mean_pause(step, step_bytes)).await.ok_or("a write has failed")?
        };
        let longest = ms(25).min(15 * (step + ms(1)));
        ensure_in("the mean pause beside writes", beside_writes(1 << 20).await?, longest / 8..longest + ms(2))?;
        ensure_in("the mean pause of work that the log outgrows", beside_writes(1).await?, ..ms(1))
    })
}

async fn mean_pause(step: Duration, step_bytes: usize) -> Verdict<Duration> {
    let (mut pace, mut paused) = (engine(0)?.pace(), Duration::ZERO);
    for _ in 0..STEPS {
        let began = Sim::now();
        pause_for(step).await;
        let ended = elapsed();
        pace.pause_after_step::<Sim>(began, step_bytes).await;
        paused += elapsed() - ended;
    }
    Ok(paused / STEPS)
}
