//! The simulator's tests: a fixed set of seeds, directed stories about the safety rules, and proof that the checkers
//! can fail.

mod checkers;
mod direct_calls;
mod elections;
mod embedding;
mod leases;
mod locks;
mod logins;
mod members;
mod moving_in;
mod older_copies;
mod outsiders;
mod programs;
mod recovery;
mod releases;
mod repair;
mod seeds;
mod services;
mod slowness;
mod snapshots;
mod space;
mod stage;
mod writes;
mod znodes;
