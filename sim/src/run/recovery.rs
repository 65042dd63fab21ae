//! Ends all faults, and waits until the members serve again.

use std::time::Duration;

use futures_util::future::join_all;
use quorate_rt::task::{unless, within};
use quorate_state::proto::etcd::alarm_request::AlarmAction;
use quorate_state::proto::etcd::{HashKvRequest, PutRequest, RangeRequest};

use crate::cluster::{Clients, state_sample};
use crate::env::Host;
use crate::env::runtime::{Sim, pause_for};
use crate::faults::operator;
use crate::probes::{RECOVERY_MAX, client_of, everything, should_serve};
use crate::workload::{Call, Failure, Workload};
use crate::{Revision, cluster, journal};

pub(super) const RETRY_PAUSE: Duration = Duration::from_millis(100);

pub fn heal_everything() {
    cluster::with(|cluster| cluster.network.heal(|_| true));
    cluster::hosts().for_each(cluster::heal);
}

/// Has each member that still has its data folder accept a write, and show all its keys and the hash of its whole
/// state to the checkers. Returns the revision of the last write.
pub async fn every_member_serves(workload: &Workload<Clients>) -> Revision {
    let hosts: Vec<Host> = cluster::hosts().filter(|&host| should_serve(host)).collect();
    let all_served = within::<Sim, _>(RECOVERY_MAX, async {
        let served = join_all(hosts.iter().map(|&host| unless(is_excused(host), serves(workload, host)))).await;
        let revision = served.into_iter().flatten().max().unwrap_or(0);
        join_all(hosts.iter().map(|&host| unless(is_excused(host), read_all_keys_and_hash(workload, host, revision))))
            .await;
        revision
    });
    all_served.await.unwrap_or_else(|| {
        journal::violate("liveness", format!("with no fault in force, a member did not serve within {RECOVERY_MAX:?}"));
        0
    })
}

/// Resolves once the host no longer has to serve. That can happen at any time, since a removal can take effect late.
async fn is_excused(host: Host) {
    while should_serve(host) {
        pause_for(RETRY_PAUSE).await;
    }
}

/// Retries until a write and then a linearizable read succeed on `host`. Returns the write's revision.
pub async fn serves(workload: &Workload<Clients>, host: Host) -> Revision {
    let mut client = client_of(workload, host);
    loop {
        let put = PutRequest { key: "probe".into(), value: client.fresh_value(), ..PutRequest::default() };
        let read = RangeRequest { key: put.key.clone(), ..RangeRequest::default() };
        match client.call(Call::Put(put)).await {
            Ok(written) if client.call(Call::Range(read)).await.is_ok() => return written.header().revision,
            Err(Failure::Refused(reason)) if reason.ends_with("space exceeded") => {
                client.call(operator::alarm(AlarmAction::Deactivate)).await.ok();
            }
            _ => {}
        }
        pause_for(RETRY_PAUSE).await;
    }
}

async fn read_all_keys_and_hash(workload: &Workload<Clients>, host: Host, revision: Revision) {
    let mut client = client_of(workload, host);
    while client.call(Call::Range(everything())).await.is_err()
        || cluster::node(host).is_none_or(|node| node.engine().is_repairing())
    {
        pause_for(RETRY_PAUSE).await;
    }
    // The revision may have been compacted by now, and then the latest serves as well.
    while (client.call(Call::Hash(HashKvRequest { revision })).await.is_err()
        && client.call(Call::Hash(HashKvRequest::default())).await.is_err())
        || !state_sample::take(host)
    {
        pause_for(RETRY_PAUSE).await;
    }
}
