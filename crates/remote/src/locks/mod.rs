//! Holding locks and leadership, and following elections.

pub mod candidacy;
pub mod detector;
pub mod tenure;
