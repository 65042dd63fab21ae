//! Runs the nodes' loop on the members and on an agent, with probes of simulated targets.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use quorate_node::Node;
use quorate_remote::consul::{AgentNode, Cluster, Finding, Prober, run_node};
use quorate_rt::task::unless;
use quorate_state::proto::consul::{self, CheckResult, Probe, ProbesResponse, Status};
use tokio::sync::oneshot;

use super::client::AGENT;
use crate::cluster::program_link::ProgramLink;
use crate::env::Host;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::{cluster, journal};

pub const TARGETS: [&str; 2] = ["http://one.test/", "http://two.test/"];

/// How each of [`TARGETS`] answers a probe. With `None` it does not answer at all.
#[derive(Clone, Default)]
pub struct Targets(Arc<Mutex<[Option<Status>; TARGETS.len()]>>);

impl Targets {
    pub fn change_one(&self) {
        let statuses =
            [None, Some(Status::Critical), Some(Status::Warning), Some(Status::Passing), Some(Status::Passing)];
        dice(|dice| self.0.lock()[dice.below(TARGETS.len())] = dice.pick(&statuses));
    }

    pub fn answer_of(&self, target: &str) -> Option<Status> {
        self.0.lock()[TARGETS.iter().position(|known| *known == target).expect("the workload has no other target")]
    }
}

impl Prober for Targets {
    async fn probe(&self, probe: &Probe) -> Finding {
        pause_for(dice(|dice| dice.millis(1..300))).await;
        let Some(status) = self.answer_of(&probe.target) else { return std::future::pending().await };
        journal::with(|journal| {
            journal.consul.findings.push((probe.target.clone(), status));
            Finding { status, output: (journal.consul.findings.len() - 1).to_string() }
        })
    }
}

struct Member(Node<Sim>);

impl Cluster for Member {
    async fn report(&self, results: Vec<CheckResult>) -> Result<(), String> {
        self.0.consul.report_own(results).await.map_err(|error| error.to_string())
    }

    async fn probes(&self, index: u64) -> Result<ProbesResponse, String> {
        self.0.consul.own_probes(index).await.map_err(|error| error.to_string())
    }
}

/// Runs the loop in each process that the host's member has, until the future is dropped.
pub async fn run_on_member(host: Host, targets: Targets) {
    loop {
        let ((mut running, ended), targets) = (oneshot::channel::<()>(), targets.clone());
        cluster::spawn_on(host, |node| async move {
            unless(running.closed(), run_node::<Sim>(Member(node), targets)).await;
        });
        ended.await.ok();
        pause_for(Duration::from_millis(100)).await;
    }
}

pub fn agent_on(link: &ProgramLink) -> AgentNode<Sim> {
    let (datacenter, name, address) = (AGENT.0.to_owned(), AGENT.1.to_owned(), "10.9.1.1".to_owned());
    let node = consul::Node { datacenter, name, address, ..consul::Node::default() };
    AgentNode::new(link.client.clone(), move || node.clone())
}
