//! Clients that aim linearizable reads at the moments when a stale answer is likeliest.

use std::time::Duration;

use futures_util::future::join;
use quorate_remote::OwnedTask;
use quorate_state::proto::etcd::{PutRequest, RangeRequest};

use crate::cluster::{self, Clients, member_hosts};
use crate::env::Host;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::journal::{self, Path};
use crate::probes::client_of;
use crate::workload::{Call, Workload};

const KEY: &str = "race";

async fn read(workload: Workload<Clients>, host: Host) {
    client_of(&workload, host)
        .call(Call::Range(RangeRequest { key: KEY.into(), ..RangeRequest::default() }))
        .await
        .ok();
}

async fn write(workload: &Workload<Clients>, host: Host) -> bool {
    let mut client = client_of(workload, host);
    let put = PutRequest { key: KEY.into(), value: client.fresh_value(), ..PutRequest::default() };
    client.call(Call::Put(put)).await.is_ok()
}

/// Writes through the leader, and reads from one member both during the write and just after it. The first read keeps a
/// round of ReadIndex open, which is too old for the second. Never returns.
pub async fn read_after_writes(workload: &Workload<Clients>) {
    loop {
        let (reader, leader) = (dice(|dice| dice.pick(&member_hosts::voters())), cluster::leader().unwrap_or(0));
        let write_and_read = async {
            pause_for(dice(|dice| dice.millis(0..100))).await;
            if write(workload, leader).await {
                read(workload.clone(), reader).await;
            }
        };
        join(read(workload.clone(), reader), write_and_read).await;
        pause_for(dice(|dice| dice.millis(20..200))).await;
    }
}

/// Reads from a leader that has been cut off, without waiting for answers, while others write through its successor.
/// Never returns.
pub async fn read_from_old_leader(workload: &Workload<Clients>) {
    let Some(old) = cluster::leader() else { return std::future::pending().await };
    let mut calls = Vec::new();
    loop {
        pause_for(dice(|dice| dice.around(Duration::from_millis(100)))).await;
        let still_leads = cluster::member_process(old).is_some_and(|member| member.leading_term().is_some());
        if let Some(new) = cluster::leader().filter(|&new| new != old && still_leads) {
            let workload = workload.clone();
            calls.push(OwnedTask::spawn::<Sim>(async move {
                if write(&workload, new).await {
                    journal::reach(Path::OldLeaderRead);
                    read(workload, old).await;
                }
            }));
        }
    }
}
