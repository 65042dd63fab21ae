//! Scenarios in which members run two different releases.

use std::time::Duration;

use quorate_sim::cluster;
use quorate_sim::cluster::releases;
use quorate_sim::run::plan::Setup;

use crate::support::{run_scenario, until};

#[test]
fn the_cluster_moves_on_only_with_its_last_member() {
    run_scenario(Setup { old_releases: 0b111, ..Setup::plain(3) }, async |test| {
        let version = |host| cluster::node(host).map(|node| node.engine().cluster_version());
        for (step, host) in [0, 1, 0, 2, 0].into_iter().enumerate() {
            assert_eq!([0, 1, 2].map(version), [Some(1); 3]);
            releases::switch(host, Duration::ZERO);
            test.heal().await;
            test.put(host, "key", format!("step {step}")).await.unwrap();
        }
        until("all have moved on", || [0, 1, 2].map(version) == [Some(2); 3]).await;
        test.assert_everywhere("key", "step 4").await;
    });
}
