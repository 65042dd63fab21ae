//! Applies drawn commands directly to the store and to the model, and writes and loads snapshots in between.

pub mod commands;
pub mod contents;
mod reads;
mod run;
pub mod snapshots;
pub mod totals;
mod writes;

pub use self::run::Run;
use crate::auth::direct::check_size_limit;
use crate::dice::Dice;

pub fn check(seed: u64) -> Result<(), String> {
    let mut dice = Dice::new(seed);
    // Many keys make an index of three levels. Very many, or very long ones, take several blocks of a snapshot.
    let (keys, padding_bytes, snapshots, steps) = match dice.below(100) {
        0..55 => (8 + dice.below(24), 0, 4, 90),
        55..80 => (60 + dice.below(200), 0, 3, 50),
        80..88 => (1100, 0, 2, 45),
        88..94 => (4200, 0, 1, 4),
        _ => (36, 32 << 10, 1, 4),
    };
    let mut run = Run::new(dice, keys, padding_bytes, true)?;
    run.check_sorting()?;
    for round in 0..snapshots {
        if round == 1 && keys >= 60 {
            run.delete_most_keys()?;
        }
        run.play(steps)?;
        let file = run.take_snapshot()?;
        if keys < 32 {
            snapshots::check_inconsistent_index(&mut run.commands.dice, &file)?;
        }
    }
    let dice = &mut Dice::new(run.commands.dice.roll());
    if run.commands.changes_auth && padding_bytes == 0 && dice.percent(20) {
        check_size_limit(dice, &run.commands.keys, run.store(), &run.model.state.rights)?;
    }
    Ok(())
}
