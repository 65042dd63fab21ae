//! Tests of limits that the few leases in the model's tests never reach.

use quorate_log::storage::snapshot::ROWS_PER_BLOCK;

use crate::Store;
use crate::proto::etcd::LeaseGrantRequest;
use crate::proto::store::ClockStep;
use crate::proto::store::command::Action;
use crate::testing::{command, reloaded};

#[test]
fn many_leases_that_run_out_together_end_over_several_steps() {
    let mut store = Store::default();
    for id in 1..=2500 {
        store.apply(&command(Action::LeaseGrant(LeaseGrantRequest { id, ttl: 1 })), false).unwrap();
    }
    let after_steps = [0, 500, 500, 1, 0, 0].map(|elapsed_ms| {
        let step = ClockStep { elapsed_ms, renewals_seen: 2500, znode_renewals_seen: 0, consul_renewals_seen: 0 };
        store.apply(&command(Action::ClockStep(step)), false).unwrap();
        (store.leases().len(), store.plan_step().1 == crate::section::StepNeeded::Now)
    });
    assert_eq!(after_steps, [(2500, false), (2500, false), (2500, false), (1500, true), (500, true), (0, false)]);
}

#[test]
fn a_snapshot_keeps_more_leases_than_fit_in_a_block() {
    let mut store = Store::default();
    for id in 1..=ROWS_PER_BLOCK as i64 + 1 {
        store.apply(&command(Action::LeaseGrant(LeaseGrantRequest { id, ttl: 1 })), false).unwrap();
    }
    assert!(reloaded(&store).leases().rows().eq(store.leases().rows()));
}
