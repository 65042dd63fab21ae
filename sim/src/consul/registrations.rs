//! Draws changes of the catalog and of the registry's keys, and reads of both.

use quorate_state::proto::consul::{Check, Probe, Service, Status};
use quorate_state::proto::etcd::{DeleteRangeRequest, PutRequest, RangeRequest};
use serde_json::json;

use super::client::{AGENT, Client};
use super::keys::draw_mode;
use super::model::rights::{REGISTRY, end_of};
use super::nodes::TARGETS;
use super::record::{RegistryRead, SERVICES, WRITTEN_SERVICE};
use super::requests::{self, Request, Subject};
use crate::cluster::direct_calls::root;
use crate::dice::Dice;
use crate::discovery::dns::lookup::TAGS;
use crate::env::runtime::{dice, elapsed};
use crate::{call, journal};

/// A check of a whole node, with a TTL.
pub const NODE_CHECK: &str = "disk";
/// The ids of services. The last one's check is probed, and is named after its target.
const IDS: [&str; 2] = ["timed", "probed"];
const EXTERNAL_NODE: &str = "far";

fn draw_status(dice: &mut Dice) -> Status {
    dice.pick(&[Status::Critical, Status::Warning, Status::Passing, Status::Passing, Status::Passing])
}

/// A service of this workload, or one that other workloads have in the registry.
pub fn draw_subject(dice: &mut Dice) -> Subject {
    let service = dice.pick(&["api", "api", "API", "db", "no.label", "consul", WRITTEN_SERVICE, "web", "web", "solo"]);
    let datacenter = dice.pick(&["east", "east", "west", AGENT.0]).to_owned();
    Subject::Health { datacenter, service: service.to_owned(), only_passing: dice.percent(30) }
}

fn draw_service(dice: &mut Dice, id: &str) -> (Service, Check) {
    let (name, tags) = (dice.pick(&SERVICES).to_owned(), vec![dice.pick(&TAGS).to_owned()]);
    let (address, port) = (format!("10.9.0.{}", 1 + dice.below(3)), dice.pick(&[80, 80, 81]));
    let (service_id, status) = (id.to_owned(), draw_status(dice).into());
    let check = Check { id: format!("service:{id}"), name: id.to_owned(), service_id, status, ..Check::default() };
    (Service { id: id.to_owned(), name, tags, address, port, ..Service::default() }, check)
}

/// A request under `/v1/agent`, or a read.
pub fn draw_request(client: &Client) -> Request {
    let node = client.node();
    dice(|dice| match (dice.below(20), dice.pick(&IDS)) {
        (0..5, id) => {
            let (service, mut check) = draw_service(dice, id);
            if id == IDS[0] {
                check.ttl_ms = dice.pick(&[1500, 4000]);
            } else {
                check.name = dice.pick(&TARGETS).to_owned();
                check.probe = Some(Probe { target: check.name.clone(), ..Probe::default() });
            }
            requests::register_service(node, service, check)
        }
        (5..7, _) => {
            let (id, name, status) = (NODE_CHECK.to_owned(), NODE_CHECK.to_owned(), Status::Passing.into());
            requests::register_node_check(node, Check { id, name, status, ttl_ms: 6000, ..Check::default() })
        }
        (7..10, _) => requests::update_check(node, NODE_CHECK, draw_status(dice)),
        (10..13, _) => requests::update_check(node, &format!("service:{}", IDS[0]), draw_status(dice)),
        (13, id) => requests::update_check(node, &format!("service:{id}"), Status::Passing),
        (14, id) => requests::deregister_service(node, id),
        (15 | 16, _) if client.token.is_none() => requests::read(Subject::NodeChecks(node), draw_mode(dice), None),
        _ => requests::read(draw_subject(dice), draw_mode(dice), None),
    })
}

/// Does one thing that needs no agent: through `/v1/catalog`, or through etcd's API on the registry's keys.
pub async fn act_from_outside(client: &Client) {
    let (datacenter, node) = client.node();
    let external = (datacenter.clone(), EXTERNAL_NODE.to_owned());
    let (host, id, is_healthy) =
        dice(|dice| (dice.pick(&[&node[..], EXTERNAL_NODE]), dice.pick(&IDS), dice.percent(70)));
    // If the second is a registered service's, the catalog has to write it again.
    let keys = [format!("{WRITTEN_SERVICE}/{datacenter}/1@{host}"), format!("api/{datacenter}/consul:{id}@{host}")];
    let key = format!("{REGISTRY}{}", dice(|dice| dice.pick(&keys))).into();
    match dice(|dice| dice.below(10)) {
        0 | 1 => {
            let (service, check) = dice(|dice| draw_service(dice, id));
            client.call(requests::register_external(external, service, check)).await;
        }
        2 => {
            let node = if host == EXTERNAL_NODE { external } else { client.node() };
            client.call(requests::deregister_node(node)).await;
        }
        3 | 4 => {
            let value = json!({ "version": 1, "address": "10.9.3.1:80", "healthy": is_healthy, "tags": [TAGS[0]] });
            let put = PutRequest { key, value: value.to_string().into(), ..PutRequest::default() };
            call!(root(), kv.put(put)).await.ok();
        }
        5 | 6 => {
            call!(root(), kv.delete_range(DeleteRangeRequest { key, ..DeleteRangeRequest::default() })).await.ok();
        }
        _ => {
            let all =
                RangeRequest { key: REGISTRY.into(), range_end: end_of(REGISTRY).into(), ..RangeRequest::default() };
            let began = elapsed();
            if let Ok(mut range) = call!(root(), kv.range(all)).await {
                // A later bit flip in the member's mapped files must not change the record.
                range
                    .kvs
                    .iter_mut()
                    .for_each(|kv| (kv.key, kv.value) = (kv.key.to_vec().into(), kv.value.to_vec().into()));
                let read = RegistryRead { began, ended: elapsed(), kvs: range.kvs };
                journal::with(|journal| journal.consul.registry_reads.push(read));
            }
        }
    }
}
