//! Sends requests of Consul's API to a member or through the agent, and records them.

use std::collections::VecDeque;
use std::time::Duration;

use quorate_node::Node;
use quorate_remote::consul::AgentNode;
use quorate_rt::Runtime;
use quorate_rt::task::{unless, within};
use quorate_state::proto::consul::HttpRequest;
use tokio::sync::oneshot;

use super::model::section::{NodeName, node_name};
use super::record::{Exchange, Reply};
use super::requests::{Meaning, Mode, Read, Request};
use crate::cluster::direct_calls::root;
use crate::cluster::{self, cross};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, elapsed};
use crate::journal;

/// The agent's node. The services' workload has a host of this name too, so the two share a node of the catalog.
pub const AGENT: (&str, &str) = ("dc1", "h0");
const LOOK_INTERVAL: Duration = Duration::from_millis(400);
/// A blocked query is overdue if its member had the change at this many looks in a row.
const LOOKS: usize = 3;

pub fn node_of(member: Option<Host>) -> NodeName {
    match member {
        Some(host) => (cluster::datacenter(host).to_owned(), format!("member{host}")),
        None => node_name(AGENT.0, AGENT.1),
    }
}

/// A client of one member, or of the agent.
#[derive(Clone)]
pub struct Client {
    member: Host,
    agent: Option<AgentNode<Sim>>,
    /// Without a token, the client has the rights of root's certificate. The agent lends it no such rights.
    pub token: Option<String>,
    /// How long the client waits for a reply, beside the wait of a blocking query.
    pub time_limit: Duration,
}

impl Client {
    pub fn of(member: Host) -> Self {
        Self { member, agent: None, token: None, time_limit: Duration::from_secs(8) }
    }

    pub fn through(agent: AgentNode<Sim>) -> Self {
        Self { agent: Some(agent), token: Some(String::new()), ..Self::of(0) }
    }

    fn member(&self) -> Option<Host> {
        self.agent.is_none().then_some(self.member)
    }

    /// The node that takes the client's requests.
    pub fn node(&self) -> NodeName {
        node_of(self.member())
    }

    pub(super) fn switch_member(&mut self) {
        let hosts = cluster::hosts().len();
        self.member = dice(|dice| dice.below(hosts));
        self.time_limit = Duration::from_millis(dice(|dice| dice.pick(&[700, 2500, 8000])));
    }

    /// Makes a request. It is recorded at its start, so if the client is stopped first, its outcome is unknown.
    pub async fn call(&self, request: Request) -> Reply {
        let Request { method, path, query, body, meaning } = request.clone();
        let (token, as_caller) = (self.token.clone().unwrap_or_default(), self.token.is_none());
        let sent = HttpRequest { method: method.to_owned(), path, query, body, token, as_caller, agent: None };
        let blocking = match meaning {
            Meaning::Read(Read { mode, blocking: Some((_, wait)), .. }) => Some((mode, wait)),
            _ => None,
        };
        let (member, token, began) = (self.member(), self.token.clone(), elapsed());
        let reply = Reply::Unknown("the client was stopped".to_owned());
        let at = journal::with(|journal| {
            journal.consul.exchanges.push(Exchange {
                member,
                token,
                request,
                began,
                ended: began,
                reply,
                waited_past: None,
            });
            journal.consul.exchanges.len() - 1
        });
        let reply = within::<Sim, _>(self.time_limit + blocking.map_or(Duration::ZERO, |(_, wait)| wait), async {
            match &self.agent {
                Some(agent) => Box::pin(agent.forward(sent)).await.into(),
                None => call_member(self.member, sent, blocking, at).await,
            }
        });
        let (reply, ended) =
            (reply.await.unwrap_or_else(|| Reply::Unknown("the client gave up".to_owned())), elapsed());
        journal::trace((member, reply.answer().map(|answer| (answer.status, answer.index))));
        journal::with(|journal| {
            let exchange = &mut journal.consul.exchanges[at];
            (exchange.reply, exchange.ended) = (reply.clone(), ended);
        });
        reply
    }
}

/// Calls the method `CONSUL_CALL`. A client that gives up disconnects, which cancels the call.
async fn call_member(host: Host, request: HttpRequest, blocking: Option<(Mode, Duration)>, exchange: usize) -> Reply {
    cross(End::Clients, End::Member(host)).await;
    let (mut reply, replied) = oneshot::channel();
    let is_up = cluster::spawn_on(host, |node| async move {
        let (caller, observing) = (root(), observe_wait(&node, blocking, exchange));
        let served = unless(observing, Box::pin(node.consul.call(&caller, request)));
        if let Some(Some(response)) = unless(reply.closed(), served).await {
            reply.send(response).ok();
        }
    });
    if !is_up {
        return Reply::Unserved("connection refused".to_owned());
    }
    let response = replied.await;
    cross(End::Member(host), End::Clients).await;
    match response {
        Ok(Ok(response)) => response.into(),
        Ok(Err(error)) => Reply::Unserved(error.to_string()),
        Err(_) => Reply::Unknown("connection reset".to_owned()),
    }
}

/// Notes how far the member has got while a query is blocked. Never resolves.
///
/// A look counts only if the member could answer a read of the same mode, and has no proposal that the query may be
/// waiting for. So no fault explains why a query outlasts several.
async fn observe_wait(node: &Node<Sim>, blocking: Option<(Mode, Duration)>, exchange: usize) {
    let (mut looks, began) = (VecDeque::new(), Sim::now());
    while let Some((mode, wait)) = blocking {
        Sim::sleep(LOOK_INTERVAL).await;
        let is_idle = node.engine().backlog_bytes() == 0;
        if node.member.catch_up(mode == Mode::Stale).await.is_err() || !is_idle {
            looks.clear();
        } else if Sim::now() < began + wait {
            let applied = node.engine().applied().last.unwrap_or_default().index as usize;
            journal::with(|journal| {
                looks.extend(journal.consensus.applied.get(applied).map(|&(_, at)| at));
                if looks.len() == LOOKS {
                    journal.consul.exchanges[exchange].waited_past = looks.pop_front();
                }
            });
        }
    }
    std::future::pending().await
}
