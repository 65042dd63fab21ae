//! Bounds that the model's few leases never reach.

use crate::core::proto::etcd::LeaseGrantRequest;
use crate::core::proto::store::{LeaseClockStep, command::Action};
use crate::core::store::Store;
use crate::core::testing::command;

#[test]
fn many_leases_that_run_out_together_end_over_several_steps() {
    let mut store = Store::default();
    for id in 1..=2500 {
        store.apply(&command(Action::LeaseGrant(LeaseGrantRequest { id, ttl: 1 })), false).unwrap();
    }
    let after_steps = [0, 500, 500, 1, 0, 0].map(|elapsed_ms| {
        let step = LeaseClockStep { elapsed_ms, renewals_seen: 2500, znode_renewals_seen: 0 };
        store.apply(&command(Action::LeaseClockStep(step)), false).unwrap();
        (store.leases().len(), store.leases().timers().has_overdue())
    });
    assert_eq!(after_steps, [(2500, false), (2500, false), (2500, false), (1500, true), (500, true), (0, false)]);
}
