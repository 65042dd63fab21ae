//! An operator who asks for the cluster's status while faults strike, and expects a clean one when they have ended.

use quorate_node::Node;
use quorate_node::cluster::health::{LIVENESS, READINESS};
use quorate_remote::OwnedTask;
use quorate_state::proto::own::{OverviewRequest, OverviewResponse};

use super::check::{self, CHECKER, Report};
use crate::cluster::direct_calls::{ask, ask_until_served, persist, rest, root};
use crate::cluster::{self, member_hosts};
use crate::env::runtime::{Sim, elapsed};
use crate::journal::{self, Path};
use crate::probes::should_serve;

/// Starts the operator. It stops when the task is dropped.
pub fn start() -> OwnedTask {
    OwnedTask::spawn::<Sim>(async {
        loop {
            rest(3000).await;
            ask_for_overview().await;
        }
    })
}

async fn ask_for_overview() -> Option<OverviewResponse> {
    let down = || {
        let id = |host| cluster::machine(host, |machine| machine.member_id.0);
        Vec::from_iter(cluster::hosts().filter_map(|host| Some((id(host), cluster::down_since_incarnation(host)?))))
    };
    let down_before = down();
    let overview =
        ask(|node| async move { node.overview.overview(&root(), OverviewRequest::default()).await }).await.ok()?;
    let down_throughout = down().into_iter().filter(|each| down_before.contains(each)).map(|(id, _)| id).collect();
    if !overview.has_quorum && !overview.members.is_empty() {
        journal::reach(Path::StatusWithoutQuorum);
    }
    let report = Report { at: elapsed(), overview: overview.clone(), down_throughout };
    journal::with(|journal| journal.status_reports.push(report));
    Some(overview)
}

/// Checks that the status comes to show a healthy cluster and that every probe passes, now that faults have ended.
pub async fn await_clean_status() {
    let mut problem = "no member gave one".to_owned();
    let is_clean = persist(async || {
        let overview = ask_for_overview().await?;
        let serving = cluster::hosts().filter(|&host| should_serve(host)).filter_map(member_hosts::member_on);
        let serving = Vec::from_iter(serving.map(|member| member.id));
        check::shows_health(&overview, &member_hosts::membership(), &serving).map_err(|found| problem = found).ok()
    });
    if is_clean.await.is_none() {
        journal::violate(CHECKER, format!("with no fault in force, the status is not clean: {problem}"));
    }
    let probe = async |node: Node<Sim>| {
        for &(_, check) in LIVENESS.iter().chain(READINESS) {
            node.health.check(check).await.ok()?;
        }
        Some(())
    };
    for host in cluster::hosts().filter(|&host| should_serve(host)) {
        if ask_until_served(host, probe).await.is_none() && should_serve(host) {
            journal::violate(CHECKER, format!("with no fault in force, member {host} fails a probe"));
        }
    }
}
