//! A lease's remaining time is cluster state, and does not depend on any one leader.

use std::time::Duration;

use quorate_sim::env::Host;
use quorate_sim::env::runtime::elapsed;
use quorate_sim::faults::kinds::{CrashKind, Cut, Kind};
use quorate_sim::leases::workload::key_of;
use quorate_sim::run::plan::Setup;
use quorate_sim::workload::{Answer, Call};
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseKeepAliveRequest, PutRequest};

use crate::support::{TestCluster, inject, run_scenario, wait};

const LEASE: i64 = 7;

async fn hold(sim: &TestCluster, ttl: i64) {
    sim.call(sim.leader, Call::Grant(LeaseGrantRequest { id: LEASE, ttl })).await.unwrap();
    let put = PutRequest { key: key_of(LEASE), value: "held".into(), lease: LEASE, ..PutRequest::default() };
    sim.call(sim.leader, Call::Put(put)).await.unwrap();
}

async fn is_held(sim: &TestCluster, host: Host, serializable: bool) -> bool {
    sim.read(host, key_of(LEASE), serializable).await.unwrap().is_some()
}

#[test]
fn a_new_leader_does_not_start_the_time_afresh() {
    run_scenario(Setup::plain(3), async |sim| {
        let granted_at = elapsed();
        hold(&sim, 10).await;
        wait(8000).await;
        inject(&[sim.leader], Kind::crash(CrashKind::PowerCut)).await;
        while is_held(&sim, sim.followers[0], false).await {
            wait(100).await;
        }
        assert!((10_000..14_000).contains(&(elapsed() - granted_at).as_millis()));
    });
}

#[test]
fn time_without_a_leader_does_not_count() {
    run_scenario(Setup::plain(3), async |sim| {
        hold(&sim, 5).await;
        inject(&sim.followers, Kind::crash(CrashKind::PowerCut)).await;
        wait(60_000).await;
        assert!(is_held(&sim, sim.leader, true).await);
        sim.heal().await;
        wait(2000).await;
        assert!(is_held(&sim, sim.leader, false).await);
    });
}

#[test]
fn a_deposed_leader_ends_no_lease_that_its_successor_renews() {
    for fault in [Kind::Pause, Kind::Partition(Cut::Both)] {
        run_scenario(Setup::plain(3), |sim| async move {
            hold(&sim, 3).await;
            inject(&[sim.leader], fault).await;
            for _ in 0..8 {
                let renewed = sim.call(sim.followers[0], Call::Renew(LeaseKeepAliveRequest { id: LEASE })).await;
                assert!(matches!(renewed, Ok(Answer::Renew(renewed)) if renewed.ttl == 3));
                wait(1000).await;
            }
            sim.heal().await;
            assert!(is_held(&sim, sim.leader, false).await);
        });
    }
}

#[test]
fn a_clock_that_jumps_takes_one_step_off_a_lease_at_most() {
    run_scenario(Setup::plain(1), async |sim| {
        hold(&sim, 3).await;
        wait(600).await;
        inject(&[0], Kind::ClockJump(Duration::from_secs(3600))).await;
        wait(1500).await;
        assert!(is_held(&sim, 0, false).await);
        wait(2000).await;
        assert!(!is_held(&sim, 0, false).await);
    });
}
