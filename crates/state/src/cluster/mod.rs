//! Judgements about a whole cluster, from what its members report.

pub mod comparison;
pub mod diagnosis;
pub mod known_servers;
