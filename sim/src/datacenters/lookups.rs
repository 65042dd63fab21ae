//! Asks a member for the counter of a linked site, through DNS or Consul's API.

use std::net::Ipv4Addr;
use std::time::Duration;

use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::opt::{EdnsCode, EdnsOption};
use hickory_proto::rr::{Name, RecordType};
use quorate_node::Node;
use quorate_rt::task::within;
use quorate_state::datacenters::UP_AGE_MAX;
use quorate_state::discovery::dns::Protocol;
use quorate_state::proto::consul::HttpRequest;
use serde_json::Value;

use super::check::Answer;
use super::hosts::{self, Site};
use super::registry::{COUNTER, number_of};
use crate::env::Host;
use crate::env::runtime::{Sim, dice, elapsed};

const EXTENDED_ERROR: u16 = 15;

/// Returns `None` if the member refuses, or does not answer.
pub async fn look_up(host: Host, source: Site) -> Option<Answer> {
    let (asked_at, uses_dns, is_stale) = dice(|dice| (elapsed(), dice.percent(40), dice.percent(50)));
    let asking = hosts::run_on(host, |node| async move {
        if uses_dns { through_dns(node, source).await } else { through_consul(node, source, is_stale).await }
    });
    let (number, age) = within::<Sim, _>(Duration::from_secs(2), asking).await?.ok()??;
    Some(Answer { source, asked_at, number, age })
}

async fn through_dns(node: Node<Sim>, source: Site) -> Option<(Option<usize>, Duration)> {
    let mut query = Message::new(7, MessageType::Query, OpCode::Query);
    query.add_query(Query::query(
        Name::from_ascii(format!("{COUNTER}.service.{}.sim.", source.name())).ok()?,
        RecordType::A,
    ));
    query.edns = Some(Edns::new());
    let packet = node.dns.as_ref()?.answer(&query.to_vec().ok()?, Protocol::Udp, Ipv4Addr::LOCALHOST.into()).await?;
    let reply =
        Message::from_vec(&packet).ok().filter(|reply| reply.metadata.response_code != ResponseCode::ServFail)?;
    // The note gives whole seconds. An answer without one claims that the link is up.
    let age = match reply.edns.as_ref()?.option(EdnsCode::from(EXTENDED_ERROR)) {
        Some(EdnsOption::Unknown(_, note)) => {
            Duration::from_secs(1 + str::from_utf8(&note[2..]).ok()?.strip_suffix(" s old")?.parse::<u64>().ok()?)
        }
        _ => UP_AGE_MAX,
    };
    Some((reply.answers.first().and_then(|record| number_of(&record.data.to_string())), age))
}

async fn through_consul(node: Node<Sim>, source: Site, is_stale: bool) -> Option<(Option<usize>, Duration)> {
    let query = format!("dc={}{}", source.name(), if is_stale { "&stale" } else { "" });
    let request = HttpRequest {
        method: "GET".into(),
        path: format!("/v1/health/service/{COUNTER}"),
        query,
        ..HttpRequest::default()
    };
    let response = Some(node.consul.call_on_port(request).await).filter(|response| response.status != 500)?;
    let instances: Value = serde_json::from_slice(&response.body).unwrap_or_default();
    Some((
        instances[0]["Service"]["Address"].as_str().and_then(number_of),
        Duration::from_millis(response.last_contact_ms),
    ))
}
