//! The frames that members send each other, and the keys that authenticate them.

pub mod frame;
pub mod keys;
