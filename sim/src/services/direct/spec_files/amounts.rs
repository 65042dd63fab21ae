//! Draws durations, sizes and shares of a processor, each with one of the ways to write it.

use std::time::Duration;

use quorate_state::units;

use super::super::{Verdict, same};
use crate::dice::Dice;

/// A number of whole, half or quarter units, and its text.
fn quarters(dice: &mut Dice, unit: u64) -> (u64, String) {
    let (whole, quarters) = (dice.within(1..100), if unit.is_multiple_of(4) { dice.below(4) } else { 0 });
    (whole * unit + quarters as u64 * unit / 4, format!("{whole}{}", ["", ".25", ".5", ".75"][quarters]))
}

fn duration(dice: &mut Dice, units: &[(&str, u64)]) -> (Duration, String) {
    let parts = (0..=dice.below(3)).map(|_| {
        let (name, nanos) = dice.pick(units);
        let (nanos, number) = quarters(dice, nanos);
        (Duration::from_nanos(nanos), number + name)
    });
    parts.fold(Default::default(), |(sum, text), (time, part)| (sum + time, text + &part))
}

/// A time of at least 1 ms, as a TOML value.
pub fn time(dice: &mut Dice) -> (Duration, String) {
    let (millis, seconds) = quarters(dice, 1000);
    if dice.percent(30) {
        return (Duration::from_millis(millis), seconds);
    }
    let (time, text) = duration(dice, &[("s", 1_000_000_000), ("m", 60_000_000_000), ("h", 3_600_000_000_000)]);
    let millis = dice.within(0..1000);
    (time + Duration::from_millis(millis), format!("'{text}{millis}ms'"))
}

/// A size whose unit is at least the `lowest` power of 1000 or 1024.
pub fn size(dice: &mut Dice, lowest: u64) -> (u64, String) {
    let power = dice.within(lowest..5) as usize;
    let (suffix, base) =
        dice.pick(&[("", 1024_u64), ("B", 1000), ("i", 1024), ("iB", 1024)][..if power == 0 { 2 } else { 4 }]);
    let (bytes, number) = quarters(dice, base.pow(power as u32));
    let text = format!("{number}{}{}{suffix}", dice.pick(&["", " "]), ["", "K", "M", "G", "T"][power]);
    (bytes, if dice.percent(30) { text.to_lowercase() } else { text })
}

/// A number of millicores, as a TOML value.
pub fn cpu(dice: &mut Dice) -> (u64, String) {
    let (millicores, cores) = quarters(dice, 1000);
    dice.pick(&[(millicores, cores), (millicores, format!("'{millicores}m'")), (1, "'1m'".into()), (0, "0".into())])
}

pub fn check(dice: &mut Dice) -> Verdict {
    let (time, text) =
        duration(dice, &[("ns", 1), ("us", 1000), ("µs", 1000), ("ms", 1_000_000), ("s", 1_000_000_000)]);
    same(&text, units::duration(&text), Ok(time))?;
    let hours = 290 * 365 * 24 + dice.within(0..2);
    same(hours, units::duration(&format!("{hours}h")).is_ok(), hours == 290 * 365 * 24)?;
    let tebibytes = 8191 + dice.within(0..3);
    same(tebibytes, units::size(&format!("{tebibytes}T")).ok(), (tebibytes < 8192).then_some(tebibytes << 40))?;

    let (bytes, text) = size(dice, 0);
    same(&text, units::size(&text), Ok(bytes))?;
    let shown = units::show_size(bytes);
    let number = shown.trim_end_matches(char::is_alphabetic).parse::<f64>().unwrap_or_default();
    let is_close = units::size(&shown).is_ok_and(|read| read.abs_diff(bytes) as f64 <= 0.051 * read as f64 / number);
    same((bytes, &shown), is_close && (1.0..=1024.0).contains(&number) && shown.len() <= "1023.9KiB".len(), true)
}
