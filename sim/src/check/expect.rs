//! The assertions of checkers that return what went wrong as text.

use std::fmt::{Debug, Display};

/// A value may hold thousands of keys, so a message shows only this many characters of it.
const SHOWN_MAX: usize = 1500;

pub fn same<T: PartialEq + Debug>(what: impl Debug, found: T, expected: T) -> Result<(), String> {
    if found == expected {
        Ok(())
    } else {
        Err(format!("{}: found {}, expected {}", brief(what).trim_matches('"'), brief(found), brief(expected)))
    }
}

pub fn ensure(holds: bool, otherwise: impl Display) -> Result<(), String> {
    if holds { Ok(()) } else { Err(otherwise.to_string()) }
}

/// Returns an error unless the condition holds. The message's arguments are evaluated only then.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        match $holds {
            true => {}
            false => return Err(format!($($message)+)),
        }
    };
}
pub(crate) use require;

pub fn brief(value: impl Debug) -> String {
    format!("{value:?}").chars().take(SHOWN_MAX).collect()
}
