//! The scenarios that drive sans-IO code directly, with no cluster. A step costs so little that every seed runs them all.

use std::time::Duration;

use super::{catch_panic, on_fresh_thread};
use crate::check::Violation;

/// Draws its input from the seed, and says what went wrong.
type Scenario = fn(u64) -> Result<(), String>;

/// Each scenario, with the name of its checker.
const SCENARIOS: &[(&str, Scenario)] = &[
    ("sound recovery", crate::log::damaged_wal::check),
    ("sound snapshots", crate::log::snapshots::check),
    ("space budget", crate::log::space::check),
    ("true batches", crate::log::proposals::check),
    ("election times", crate::log::elections::check),
    ("waiting reads", crate::log::reads::check),
    ("memory budgets", crate::log::budgets::check),
    ("peer messages", crate::log::frames::check),
    ("peer messages", crate::log::peer_keys::check),
    ("member lists", crate::log::urls::check),
    ("member lists", crate::log::founders::check),
    ("member lists", crate::log::srv_records::check),
    ("member lists", crate::log::membership::check),
    ("repair rules", crate::log::member_records::check),
    ("repair rules", crate::log::older_copies::check),
    ("repair rules", crate::log::repair::check),
    ("exact schedule", crate::services::direct::scheduling::check),
    ("spec files", crate::services::direct::spec_files::check),
    ("supervision", crate::services::direct::supervision::check),
    ("timers", crate::timers::check),
    ("exact connections", crate::zookeeper::direct::check_connections),
    ("znode bounds", crate::zookeeper::direct::check_bounds),
    ("exact copies", crate::zookeeper::direct::check_copies),
    ("znode formats", crate::zookeeper::direct::check_formats),
    ("election queues", crate::locks::direct::check),
    ("watch streams", crate::watch::direct::check),
    ("shared watches", crate::proxy::check_watches),
    ("namespace", crate::proxy::namespace::check),
    ("exact DNS", crate::discovery::direct::dns::check),
    ("registry records", crate::discovery::direct::records::check),
    ("server order", crate::discovery::direct::check_server_order),
    ("exact findings", crate::status::direct::check),
    ("true store", crate::store::check),
    ("true restore", crate::backup::files::check),
    ("true etcd import", crate::backup::etcd_import::check),
    ("retention", crate::keys::retention::check),
    ("token expiry", crate::auth::tokens::check),
    ("true histogram", crate::engine::histogram::check),
];

pub(super) fn run_all(seed: u64) -> Vec<Violation> {
    let run = |&(checker, scenario): &(&'static str, Scenario)| {
        let (checker, message) = match catch_panic(|| scenario(seed)) {
            Ok(verdict) => (checker, verdict.err()?),
            Err(panic) => ("no panic", panic),
        };
        Some(Violation { checker, message, at: Duration::ZERO, operations: Vec::new() })
    };
    on_fresh_thread(|| SCENARIOS.iter().filter_map(run).collect())
}
