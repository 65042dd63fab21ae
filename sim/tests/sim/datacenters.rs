//! Linked clusters keep true copies of each other, under faults of the link and of their leaders.

use quorate_sim::datacenters::link_under_faults;

#[test]
fn a_seed_gives_one_run_of_linked_clusters() {
    let [first, second] = [10, 10].map(|seed| link_under_faults(seed).assert_clean().trace_hash);
    assert_eq!(first, second);
}
