//! The workload of Consul's API, with its model and its checkers.

pub mod model;
