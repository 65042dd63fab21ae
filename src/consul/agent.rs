//! Consul's API on an agent.

use std::sync::Arc;

use quorate_host::listener::{Budget, ListenerSettings, Listeners, Port};
use quorate_host::memory;
use quorate_host::runtime::Tokio;
use quorate_host::tls::{Acceptor, ServerTlsSettings};
use quorate_host::workers::Spawner;
use quorate_log::url::Url;
use quorate_remote::consul::{AgentNode, PROBES_MAX, run_node};
use quorate_rt::connection::Connection;
use quorate_rt::reservation::{Direction, Reservation, Reservations};
use quorate_rt::task::unless;
use quorate_state::consul::api::{BODY_BYTES_MAX, uuid};
use quorate_state::proto::consul::{HttpRequest, HttpResponse, Node};
use tracing::info;

use super::port::{self, Backend};
use super::probes::NetworkProber;
use crate::flags::Failure;
use crate::http::Settings;
use crate::services::agent::LocalAgent;

/// An agent's bound ports for Consul's API.
pub struct AgentPorts {
    urls: Vec<Url>,
    ports: Vec<Port>,
    listeners: Listeners,
    settings: Arc<Settings>,
}

struct Forwarder {
    node: AgentNode<Tokio>,
    reservations: Reservations,
}

impl AgentPorts {
    pub fn bind(urls: Vec<Url>, tls: Option<ServerTlsSettings>, settings: Settings) -> Result<Self, Failure> {
        let (tls, budget) = (tls.map(Acceptor::new).transpose()?, Budget::of_this_process()?.keeping(PROBES_MAX));
        let listeners = Listeners::new(ListenerSettings::default(), tls, budget.clients, Spawner::here());
        Ok(Self { ports: Port::bind_all(&urls, false)?, urls, listeners, settings: Arc::new(settings) })
    }

    /// Serves the ports, and runs the node's reports and probes. Returns only if a port fails.
    pub async fn serve(self, name: String, LocalAgent { agent, client, id, datacenter, .. }: LocalAgent) -> Failure {
        // An agent whose name is in use must not change the node of the one that has it.
        agent.holds_name().await;
        let hash = u128::from_le_bytes(*blake3::hash(id.as_bytes()).as_bytes().first_chunk().expect("it has 32 bytes"));
        let node = Node { datacenter, name, id: uuid([(hash >> 64) as u64, hash as u64]), ..Node::default() };
        let node = AgentNode::new(client, move || Node { address: agent.address().to_string(), ..node.clone() });
        let budgets = memory::budgets();
        let reservations = Reservations {
            arriving_bytes_max: budgets.arriving_bytes(BODY_BYTES_MAX),
            unsent_bytes_max: budgets.unsent_bytes(),
            usage: Default::default(),
        };
        let forwarder = Arc::new(Forwarder { node: node.clone(), reservations });
        for each in &self.ports {
            let forwarder = forwarder.clone();
            let backend_for = move |connection| (forwarder.clone(), connection);
            if let Err(error) = port::serve(&self.listeners, each, self.settings.clone(), backend_for) {
                return error.into();
            }
        }
        info!("serving Consul's API at {}", Vec::from_iter(self.urls.iter().map(Url::to_string)).join(", "));
        let failed = unless(run_node::<Tokio>(node, NetworkProber::new()), self.listeners.failed()).await;
        failed.expect("the node's loop has no end").into()
    }
}

impl Backend for (Arc<Forwarder>, Arc<Connection>) {
    fn reservation(&self, direction: Direction) -> Reservation {
        self.0.reservations.open(direction, Some(&self.1.usage))
    }

    fn call(&self, request: HttpRequest) -> impl Future<Output = HttpResponse> + Send {
        self.0.node.forward(request)
    }
}
