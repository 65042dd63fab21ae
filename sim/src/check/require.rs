//! The assertion of checkers that return what went wrong as text.

/// Returns an error with the formatted message unless the condition holds.
macro_rules! require {
    ($holds:expr, $($message:tt)+) => {
        match $holds {
            true => {}
            false => return Err(format!($($message)+)),
        }
    };
}
pub(crate) use require;
