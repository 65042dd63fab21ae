//! What the planning of a request needs to know of the member and its cluster.

use std::sync::OnceLock;

use quorate_log::url::{Location, Url};
use quorate_rt::Runtime;
use quorate_state::consul::api::{Query, Server, Surroundings, uuid};
use quorate_state::proto::consul::Node;
use quorate_state::proto::consul::node::Origin;

use super::ConsulService;
use crate::member::Member;

/// The node that took a request, and the datacenter that the request is for.
pub(super) struct Place<'a, R: Runtime> {
    service: &'a ConsulService<R>,
    /// The agent, or else the member's own node, which most requests never need.
    node: OnceLock<Node>,
    /// The datacenter in `?dc=`, unless it is the node's own.
    other_datacenter: Option<String>,
    /// The datacenters that can be named, the nearest first. Requests for keys leave it empty.
    pub datacenters: Vec<String>,
    /// Whether the request is for a linked cluster's datacenter.
    pub is_linked: bool,
}

impl<'a, R: Runtime> Place<'a, R> {
    pub fn new(service: &'a ConsulService<R>, agent: Option<Node>, query: &Query) -> Self {
        let node = agent.map(OnceLock::from).unwrap_or_default();
        let place = Self { service, node, other_datacenter: None, datacenters: Vec::new(), is_linked: false };
        let named = query.filled("dc").map(str::to_lowercase);
        Self { other_datacenter: named.filter(|named| named != place.own_datacenter()), ..place }
    }

    pub fn own_datacenter(&self) -> &str {
        self.node.get().map_or(&self.service.member.engine().config().datacenter, |node| &node.datacenter)
    }

    /// Whether the request is for the datacenter of the node that took it.
    pub fn is_local(&self) -> bool {
        self.other_datacenter.is_none()
    }
}

impl<R: Runtime> Surroundings for Place<'_, R> {
    fn node(&self) -> &Node {
        self.node.get_or_init(|| own_node(&self.service.member).0)
    }

    fn datacenter(&self) -> &str {
        self.other_datacenter.as_deref().unwrap_or_else(|| self.own_datacenter())
    }

    fn datacenters(&self) -> Vec<String> {
        self.datacenters.clone()
    }

    fn servers(&self) -> Vec<Server> {
        let member = &self.service.member;
        let leader = member.engine().status().borrow().leader;
        let servers = member.members().map(|(info, profile)| {
            let ((host, port), is_leader) = (peer_address(&info.peer_urls), leader == Some(info.id()));
            Server {
                name: profile.name,
                datacenter: profile.datacenter,
                host,
                port,
                is_voter: !info.learner,
                is_leader,
            }
        });
        servers.collect()
    }

    fn random(&self) -> u64 {
        R::random()
    }

    fn response_bytes_max(&self) -> usize {
        self.service.response_bytes_max
    }
}

/// The member as a node of the catalog, and the port of its peer URL.
pub(super) fn own_node<R: Runtime>(member: &Member<R>) -> (Node, u16) {
    let (engine, config) = (member.engine(), member.engine().config());
    let own = member.members().find(|(info, _)| info.id() == engine.id());
    let (address, port) = peer_address(&own.map(|(info, _)| info.peer_urls).unwrap_or_default());
    let (datacenter, name, id) =
        (config.datacenter.clone(), config.name.clone(), uuid([engine.cluster_id(), engine.id().0]));
    (Node { datacenter, name, id, address, origin: Origin::Member.into(), ..Node::default() }, port)
}

/// The host and port of the first peer URL that has them. A member with only Unix sockets is on this machine.
fn peer_address(urls: &[String]) -> (String, u16) {
    let address = urls.iter().find_map(|url| match url.parse::<Url>().ok()?.location {
        Location::Tcp { host, port } => Some((host.trim_matches(['[', ']']).to_owned(), port)),
        Location::Unix(_) => None,
    });
    address.unwrap_or_else(|| ("127.0.0.1".to_owned(), 0))
}
