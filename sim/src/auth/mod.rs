//! Users whose rights change while they read, write and watch.

pub mod check;
pub(crate) mod direct;
pub mod model;
pub mod outsiders;
pub(crate) mod tokens;
pub mod workload;
