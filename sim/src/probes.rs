//! Helpers with which a scenario finds out which members should serve, and reads all keys.

use std::time::Duration;

use quorate_state::proto::etcd::RangeRequest;
use quorate_state::proto::mvcc::KeyValue;

use crate::cluster;
use crate::cluster::{Clients, member_hosts};
use crate::env::Host;
use crate::env::runtime::dice;
use crate::workload::{Answer, Call, Client, Workload};

/// The time within which a healthy quorum must serve. It allows for a leader with a hung disk to step down, for a few
/// split elections, and for a member to fetch a snapshot.
pub const RECOVERY_MAX: Duration = Duration::from_secs(20);

pub fn should_serve(host: Host) -> bool {
    member_hosts::member_on(host).is_some_and(|member| !member.is_plain_learner())
        && !cluster::machine(host, |machine| machine.wiped)
}

pub fn client_of(workload: &Workload<Clients>, host: Host) -> Client<Clients> {
    let mut client = workload.client(dice(|dice| dice.roll()));
    client.member = host;
    client
}

/// Reads all keys from a random member that should be serving. The other checkers verify this read like any other.
pub async fn all_keys(workload: &Workload<Clients>) -> Option<Vec<KeyValue>> {
    let servers: Vec<_> = cluster::hosts().filter(|&host| should_serve(host)).collect();
    let answer = client_of(workload, dice(|dice| dice.pick(&servers))).call(Call::Range(everything())).await;
    if let Ok(Answer::Range(state)) = answer { Some(state.kvs) } else { None }
}

pub fn everything() -> RangeRequest {
    RangeRequest { key: vec![0].into(), range_end: vec![0].into(), ..RangeRequest::default() }
}
