//! The checker of rights. Its clients are in the directed tests.

pub mod check;
