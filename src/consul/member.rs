//! Consul's API on a member.

use std::io;
use std::sync::Arc;

use quorate_host::listener::{Listeners, Port};
use quorate_host::runtime::Tokio;
use quorate_host::workers::Spawner;
use quorate_node::Node;
use quorate_remote::consul::{Cluster, run_node};
use quorate_rt::reservation::{Direction, Reservation};
use quorate_rt::task::unless;
use quorate_state::proto::consul::{CheckResult, HttpRequest, HttpResponse, ProbesResponse};

use super::port::{self, Backend};
use super::probes::NetworkProber;
use crate::http::Settings;

struct Member(Node<Tokio>);

/// Serves the ports, if there are any, and runs the member's reports and probes until it stops.
pub fn serve(
    listeners: &Listeners,
    ports: &[Port],
    settings: &Arc<Settings>,
    node: &Node<Tokio>,
    workers: &Spawner,
) -> io::Result<()> {
    for each in ports {
        let node = node.clone();
        port::serve(listeners, each, settings.clone(), move |connection| Member(node.for_connection(connection)))?;
    }
    if !ports.is_empty() {
        let node = node.clone();
        // On a worker, so that no probe delays the engine's heartbeats.
        workers.spawn(async move {
            unless(node.member.stopping(), run_node::<Tokio>(Member(node.clone()), NetworkProber::new())).await;
        });
    }
    Ok(())
}

impl Backend for Member {
    fn reservation(&self, direction: Direction) -> Reservation {
        self.0.reservation(direction)
    }

    fn call(&self, request: HttpRequest) -> impl Future<Output = HttpResponse> + Send {
        self.0.consul.call_on_port(request)
    }
}

impl Cluster for Member {
    async fn report(&self, results: Vec<CheckResult>) -> Result<(), String> {
        self.0.consul.report_own(results).await.map_err(|error| error.to_string())
    }

    async fn probes(&self, index: u64) -> Result<ProbesResponse, String> {
        self.0.consul.own_probes(index).await.map_err(|error| error.to_string())
    }
}
