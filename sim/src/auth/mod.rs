//! Users whose rights change while they read, write and watch.

pub mod check;
pub mod model;
pub mod outsiders;
pub mod workload;
