//! Helpers for scripted scenarios.

use std::time::Duration;

use bytes::Bytes;
use quorate_rt::task::within;
use quorate_sim::cluster::{Clients, member_hosts};
use quorate_sim::env::Host;
use quorate_sim::env::runtime::{Sim, elapsed, pause_for};
use quorate_sim::faults::kinds::{Fault, Kind, Victims};
use quorate_sim::probes::client_of;
use quorate_sim::run::plan::Setup;
use quorate_sim::run::recovery::{every_member_serves, heal_everything};
use quorate_sim::workload::{Answer, Call, Failure, Workload};
use quorate_sim::{Plan, cluster, simulate};
use quorate_state::proto::etcd::{PutRequest, RangeRequest};

pub const REST_OF_RUN: Duration = Duration::from_secs(3600);

pub struct TestCluster {
    pub workload: Workload<Clients>,
    /// The leader when the scenario began. `followers` holds the other voters at that time.
    pub leader: Host,
    pub followers: Vec<Host>,
}

/// Runs the scenario under several seeds, on a cluster that already serves. All the checkers run too.
pub fn run_scenario<F: Future<Output = ()>>(setup: Setup, scenario: impl Fn(TestCluster) -> F + Sync) {
    for seed in 0..5 {
        let script = async |_, workload: Workload<Clients>| {
            every_member_serves(&workload).await;
            let leader = cluster::leader().expect("a cluster that serves has a leader");
            let followers = member_hosts::voters().into_iter().filter(|&host| host != leader).collect();
            scenario(TestCluster { workload, leader, followers }).await;
        };
        simulate(Plan::bare(seed, setup.clone()), script).assert_clean();
    }
}

pub async fn wait(millis: u64) {
    pause_for(Duration::from_millis(millis)).await;
}

pub async fn until(what: &str, holds: impl Fn() -> bool) {
    let deadline = elapsed() + Duration::from_secs(30);
    while !holds() {
        assert!(elapsed() < deadline, "waited in vain until {what}");
        wait(5).await;
    }
}

/// Injects a fault on `hosts`, which stays in force until the scenario heals it.
pub async fn inject(hosts: &[Host], kind: Kind) {
    let victims = Victims::Hosts(hosts.iter().map(|host| 1 << host).sum());
    within::<Sim, _>(Duration::ZERO, Fault { at: elapsed(), lasts: REST_OF_RUN, victims, kind }.inject()).await;
}

pub fn is_timeout<T>(result: &Result<T, Failure>) -> bool {
    result.as_ref().is_err_and(|failure| {
        matches!(failure, Failure::Unknown(text) if text == "etcdserver: request timed out")
            || *failure == Failure::Refused("etcdserver: no leader".into())
    })
}

impl TestCluster {
    pub async fn call(&self, host: Host, call: Call) -> Result<Answer, Failure> {
        client_of(&self.workload, host).call(call).await
    }

    /// Puts a key through `host`. A scenario may put each value only once, since the checkers identify writes by value.
    pub async fn put(&self, host: Host, key: &'static str, value: impl Into<Bytes>) -> Result<Answer, Failure> {
        self.call(host, Call::Put(PutRequest { key: key.into(), value: value.into(), ..PutRequest::default() })).await
    }

    pub async fn read(&self, host: Host, key: impl Into<Bytes>, serializable: bool) -> Result<Option<Bytes>, Failure> {
        match self.call(host, Call::Range(RangeRequest { key: key.into(), serializable, ..Default::default() })).await?
        {
            Answer::Range(range) => Ok(range.kvs.first().map(|kv| kv.value.clone())),
            other => panic!("a range was answered with {other:?}"),
        }
    }

    pub async fn heal(&self) {
        cluster::with(|cluster| cluster.network.drops = None);
        heal_everything();
        every_member_serves(&self.workload).await;
    }

    pub async fn assert_everywhere(&self, key: &'static str, value: &'static str) {
        for host in member_hosts::voters().into_iter().filter(|&host| !cluster::machine(host, |machine| machine.wiped))
        {
            assert_eq!(self.read(host, key, false).await, Ok(Some(value.into())), "on member {host}");
        }
    }
}
