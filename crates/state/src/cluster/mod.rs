//! Logic about a whole cluster, from what its members report: comparison, diagnosis and a client's list of servers.

pub mod comparison;
pub mod diagnosis;
pub mod known_servers;
