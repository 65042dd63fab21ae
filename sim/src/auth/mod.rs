//! The checker of permissions. Its clients are in `sim/tests/sim/auth.rs`.

pub mod check;
