//! A client that looks services up by DNS, and the checker of its answers.

pub mod lookup;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use hickory_proto::op::{Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::{Name, RData, RecordType};
use quorate_remote::OwnedTask;
use quorate_rt::task::within;
use quorate_state::discovery::dns::Protocol::{Tcp, Udp};
use quorate_state::proto::consul::Status;
use tokio::sync::oneshot;

use self::lookup::{HERE, Lookup, STALE_MAX, TAGS};
use crate::check::applied_changes::AppliedChanges;
use crate::check::model::{Replay, State};
use crate::cluster;
use crate::cluster::direct_calls::rest;
use crate::env::Host;
use crate::env::runtime::{Sim, dice, elapsed};
use crate::journal::{self, Path};
use crate::probes::{RECOVERY_MAX, should_serve};

pub const CHECKER: &str = "true DNS";

/// Starts the client. It stops when the task is dropped.
pub fn start() -> OwnedTask {
    OwnedTask::spawn::<Sim>(async {
        loop {
            rest(600).await;
            look_up(dice(|dice| dice.below(cluster::hosts().len()))).await;
        }
    })
}

/// Checks that every member that should serve answers, now that faults have ended.
pub async fn every_member_answers() {
    for host in cluster::hosts().filter(|&host| should_serve(host)) {
        let is_silent = async || look_up(host).await.is_none() && look_up(host).await.is_none() && should_serve(host);
        if is_silent().await && (!await_late_repair(host).await || is_silent().await) {
            journal::violate("liveness", format!("with no fault in force, member {host} does not answer DNS queries"));
        }
    }
}

/// Damage can be found long after it was done, and is a fault in force until it is repaired. Returns whether the member
/// is in such a repair, and has caught up within the time that any recovery may take.
async fn await_late_repair(host: Host) -> bool {
    let is_back = || {
        cluster::node(host).is_some_and(|node| !node.engine().is_repairing() && node.engine().status().borrow().ready)
    };
    let repair = async {
        while !is_back() {
            rest(100).await;
        }
    };
    cluster::node(host).is_some_and(|node| node.engine().is_repairing())
        && within::<Sim, _>(RECOVERY_MAX, repair).await.is_some()
}

async fn look_up(host: Host) -> Option<()> {
    let (service, named, is_srv) = dice(|dice| {
        (
            dice.pick(&["web", "web", "web2", "solo", "api"]),
            dice.pick(&[None, Some("west"), Some("dc1")]),
            dice.percent(40),
        )
    });
    let (label, protocol) = dice(|dice| {
        (dice.pick(&[service.to_owned(), service.to_uppercase(), format!("_{service}._tcp")]), dice.pick(&[Udp, Tcp]))
    });
    let tag = dice(|dice| dice.percent(25).then(|| dice.pick(&TAGS)));
    let label = tag.map_or(label, |tag| format!("{tag}.{service}"));
    let name = format!("{label}.service.{}sim.", named.map(|datacenter| format!("{datacenter}.")).unwrap_or_default());
    let mut query = Message::new(7, MessageType::Query, OpCode::Query);
    query.add_query(Query::query(Name::from_ascii(name).ok()?, if is_srv { RecordType::SRV } else { RecordType::A }));
    let (packet, began, (reply, replied)) = (query.to_vec().ok()?, elapsed(), oneshot::channel());
    cluster::spawn_on(host, |node| async move {
        let dns = node.dns.as_ref().expect("the plan has set DNS up");
        reply.send(dns.answer(&packet, protocol, HERE).await).ok();
    });
    let packet = within::<Sim, _>(Duration::from_secs(3), replied).await?.ok()?;
    let Some(answer) = packet.and_then(|packet| Message::from_vec(&packet).ok()) else {
        journal::violate(CHECKER, format!("member {host} gave no sound reply"));
        return None;
    };
    if answer.metadata.response_code == ResponseCode::ServFail {
        journal::reach(Path::DnsFailed);
        return None;
    }
    let found = addresses_in(&query, &answer)
        .map_err(|problem| journal::violate(CHECKER, format!("the answer of member {host} {problem}: {answer}")))
        .ok()?;
    found.first().inspect(|_| journal::reach(Path::DnsAnswered));
    let datacenter = named.unwrap_or(cluster::datacenter(host));
    journal::with(|journal| {
        journal.dns.push(Lookup { service, datacenter, tag, began, ended: elapsed(), found, is_srv })
    });
    Some(())
}

/// The addresses that an answer lists, with their ports if it has SRV records. Fails if its form is wrong.
fn addresses_in(query: &Message, answer: &Message) -> Result<BTreeSet<String>, &'static str> {
    let (head, is_empty) = (&answer.metadata, answer.answers.is_empty());
    let has_soa = answer.authorities.iter().any(|record| record.record_type() == RecordType::SOA);
    if head.id != query.metadata.id || answer.queries != query.queries || !head.authoritative || head.truncation {
        return Err("has a wrong header");
    } else if (head.response_code == ResponseCode::NXDomain, has_soa) != (is_empty, is_empty) {
        return Err("is wrong about whether the name exists");
    }
    let address = |data: &RData| {
        let RData::SRV(srv) = data else { return Ok(data.to_string()) };
        let target = answer.additionals.iter().find(|record| record.name == srv.target);
        target.map(|record| format!("{}:{}", record.data, srv.port)).ok_or("lacks the address of a target")
    };
    answer.answers.iter().map(|record| address(&record.data)).collect()
}

/// Checks that an answer lists exactly the healthy instances of some moment, no longer ago than the member may be stale.
/// An instance is also left out while Consul's catalog has a critical check for it.
/// `drift` is by how much its clock may be slow.
pub fn judge(lookup: &Lookup, applied_changes: &AppliedChanges, replay: &Replay, drift: f64) -> Result<(), String> {
    let since = lookup.began.saturating_sub(STALE_MAX.div_f64(1.0 - drift));
    let prefix = format!("/quorate/registry/{}/{}", lookup.service, lookup.datacenter);
    let listed_at = |state: &State| -> BTreeSet<String> {
        let mut records =
            applied_changes.range(&format!("{prefix}/").into(), format!("{prefix}0").as_bytes(), state.revision);
        for (entry, service) in state.consul.services() {
            records.retain(|kv| kv.key != service.registry_key || entry.status_of(&service.id) != Status::Critical);
        }
        let part = |record: serde_json::Value| {
            let has_tag = lookup.tag.is_none_or(|tag| record["tags"][0] == tag);
            let address = record["address"].as_str().filter(|_| record["healthy"] == true && has_tag)?;
            Some(if lookup.is_srv { address } else { address.rsplit_once(':')?.0 }.to_owned())
        };
        records.iter().filter_map(|kv| part(serde_json::from_slice(&kv.value).ok()?)).collect()
    };
    let are_alike =
        |one: &State, other: &State| one.revision == other.revision && Arc::ptr_eq(&one.consul, &other.consul);
    let mut states = replay.states_during(since, lookup.ended).chunk_by(are_alike).rev();
    let is_true = states.any(|alike| listed_at(&alike[0]) == lookup.found);
    if is_true { Ok(()) } else { Err(format!("the registry never had {lookup:?}")) }
}
