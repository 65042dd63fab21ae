//! The scenarios that drive the logic of finding servers directly.

pub(crate) mod dns;
mod dns_names;
mod gateway;
mod known_servers;
pub(crate) mod records;
mod resolver;

use crate::dice::Dice;

pub(crate) fn check_server_order(seed: u64) -> Result<(), String> {
    let dice = &mut Dice::new(seed);
    resolver::check(dice)?;
    (0..4).try_for_each(|_| gateway::check(dice).and_then(|()| known_servers::check(dice)))
}
