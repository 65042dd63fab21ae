//! Comparisons that say what differs.

use std::fmt::Debug;

/// A value may hold thousands of keys, so a message shows only this many characters of it.
const SHOWN_MAX: usize = 1500;

pub fn same<T: PartialEq + Debug>(what: &str, found: T, expected: T) -> Result<(), String> {
    if found == expected {
        Ok(())
    } else {
        Err(format!("{what}: found {}, expected {}", brief(found), brief(expected)))
    }
}

pub fn ensure(holds: bool, otherwise: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_owned()) }
}

pub fn brief(value: impl Debug) -> String {
    format!("{value:?}").chars().take(SHOWN_MAX).collect()
}
