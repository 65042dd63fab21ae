//! No request within the limits exhausts a member's memory, or holds up its other clients.

mod capped;
pub(crate) mod overload;
mod revisions;
mod waiting;

use quorate_state::methods::TXN;
use quorate_state::proto::etcd::request_op::Request;
use quorate_state::proto::etcd::{PutRequest, RequestOp, TxnRequest};

use crate::support::cluster::Member;
use crate::support::connection::Connection;
use crate::support::requests::pair;

const MIB: usize = 1 << 20;

fn peak_bytes(member: &mut Member) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", member.process().id())).unwrap();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn txn(requests: impl IntoIterator<Item = Request>) -> TxnRequest {
    let success = requests.into_iter().map(|request| RequestOp { request: Some(request) }).collect();
    TxnRequest { success, ..TxnRequest::default() }
}

/// Writes `keys` keys of `key_bytes` bytes under `k/`, each with the value `v`.
async fn fill(client: &Connection, keys: usize, key_bytes: usize, lease: i64) {
    let put = |number| PutRequest { lease, ..pair(&format!("k/{number:06}{}", "-".repeat(key_bytes - 8)), "v") };
    for first in (0..keys).step_by(128) {
        client.call(TXN, txn((first..keys.min(first + 128)).map(put).map(Request::RequestPut))).await.unwrap();
    }
}
