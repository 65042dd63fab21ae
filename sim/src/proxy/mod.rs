//! The scenarios that drive the proxy's logic directly.

mod feeds;
mod hub;
mod memory;
pub(crate) mod namespace;

use crate::dice::Dice;

pub(crate) fn check_watches(seed: u64) -> Result<(), String> {
    let mut dice = Dice::new(seed);
    (0..2).try_for_each(|_| hub::check(Dice::new(dice.roll())).and_then(|()| memory::check(Dice::new(dice.roll()))))
}
