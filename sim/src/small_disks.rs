//! A scenario in which clients fill small disks again and again, while members are killed or miss whole snapshots.

use std::time::Duration;

use quorate_state::proto::etcd::{CompactionRequest, DeleteRangeRequest, PutRequest, RangeRequest};

use crate::cluster::direct_calls::persist;
use crate::cluster::{self, Clients};
use crate::dice::Dice;
use crate::env::Host;
use crate::env::runtime::{dice, pause_for};
use crate::faults::kinds::CrashKind;
use crate::journal::{self, Path};
use crate::probes::client_of;
use crate::run::plan::{Plan, Setup};
use crate::run::recovery::{every_member_serves, heal_everything};
use crate::run::{Outcome, simulate};
use crate::workload::{Call, Failure, Workload};

const MEMBERS: usize = 3;
const KEY: &str = "large";
const RESERVE_BYTES: u64 = 256 << 10;
/// Members measure their disks and announce the quota at intervals, and a removed file frees its space late.
const SETTLING_TIME: Duration = Duration::from_secs(4);

pub fn fill_and_empty(seed: u64) -> Outcome {
    let (mut setup, dice) = (Setup::plain(MEMBERS), &mut Dice::new(seed));
    (setup.limits.reserve_bytes, setup.limits.snapshot_piece_bytes) =
        (RESERVE_BYTES, dice.pick(&[16 << 10, 256 << 10]));
    (setup.limits.catch_up_entries, setup.sync_latencies[0]) = (dice.pick(&[0, 5000]), dice.millis(2..20));
    let (capacity, value_bytes) = (dice.within(2 << 20..3 << 20), dice.pick(&[3000, 6000, 12_000]));
    let small_hosts = if dice.percent(50) { 0..MEMBERS } else { 0..1 };
    setup.largest_item_bytes = 16 << 10;
    simulate(Plan::bare(seed, setup), async |_, workload| {
        let is_outgrown = small_hosts.len() == 1;
        small_hosts.for_each(|host| cluster::disk(host).condition(|condition| condition.capacity = Some(capacity)));
        for is_outgrown in [false, is_outgrown] {
            if let Err(problem) = fill_and_empty_once(&workload, capacity, value_bytes, is_outgrown).await {
                return journal::violate("disk quota", problem);
            }
        }
        every_member_serves(&workload).await;
        journal::reach(Path::SmallDiskRefilled);
    })
}

/// Checks that the data may take a little under half of the smallest disk, and that all of that can be freed again.
async fn fill_and_empty_once(
    workload: &Workload<Clients>,
    capacity: u64,
    value_bytes: usize,
    is_outgrown: bool,
) -> Result<(), String> {
    every_member_serves(workload).await;
    pause_for(SETTLING_TIME).await;
    // Host 0 stays up, since the disk of a voter that is down does not count.
    let absent = dice(|dice| dice.percent(50).then(|| 1 + dice.below(MEMBERS - 1)));
    absent.inspect(|&host| cluster::kill(host, CrashKind::Killed, Duration::from_secs(3600)));
    let taken = put_until_refused(workload, 0, value_bytes, capacity).await?;
    if !(capacity / 3..capacity / 2).contains(&taken) {
        return Err(format!("a disk of {capacity} bytes took {taken} before NOSPACE"));
    }
    heal_everything();
    cluster::kill(dice(|dice| dice.below(MEMBERS)), CrashKind::PowerCut, Duration::ZERO);
    for host in cluster::hosts() {
        let read = Call::Range(RangeRequest { key: KEY.into(), ..RangeRequest::default() });
        call_until_done(workload, host, read).await?;
    }
    if is_outgrown {
        outgrow_the_small_disk(workload, capacity, value_bytes).await?;
    }
    let (host, delete) =
        (usize::from(is_outgrown), DeleteRangeRequest { key: KEY.into(), prev_kv: true, ..Default::default() });
    let revision = call_until_done(workload, host, Call::Delete(delete)).await?;
    call_until_done(workload, host, Call::Compact(CompactionRequest { revision, physical: false })).await.map(drop)
}

/// Writes more than host 0's disk can hold while that host is down. It then has to refuse the leader's snapshot again
/// and again without stopping, even while it writes one of its own.
async fn outgrow_the_small_disk(workload: &Workload<Clients>, capacity: u64, value_bytes: usize) -> Result<(), String> {
    cluster::kill(0, CrashKind::Killed, Duration::from_secs(3600));
    pause_for(2 * SETTLING_TIME).await;
    if put_until_refused(workload, 1, value_bytes, capacity / 2).await? < capacity / 2 {
        return Err("the disk of a member that is down limits the data".to_owned());
    }
    cluster::hosts().filter_map(cluster::node).for_each(|node| node.engine().request_snapshot());
    pause_for(Duration::from_secs(1)).await;
    heal_everything();
    for _ in 0..30 {
        cluster::node(0).inspect(|node| node.engine().request_snapshot());
        pause_for(Duration::from_millis(100)).await;
    }
    Ok(())
}

/// Returns the bytes of the values that were taken.
async fn put_until_refused(
    workload: &Workload<Clients>,
    host: Host,
    value_bytes: usize,
    bytes_max: u64,
) -> Result<u64, String> {
    let mut client = client_of(workload, host);
    for taken in (0..bytes_max).step_by(value_bytes) {
        let mut value = client.fresh_value().to_vec();
        value.resize(value_bytes, b'_');
        match client.call(Call::Put(PutRequest { key: KEY.into(), value: value.into(), ..PutRequest::default() })).await
        {
            // A put can time out while a slow disk frees space, and is applied all the same.
            Ok(_) | Err(Failure::Unknown(_)) => {}
            Err(Failure::Refused(reason)) if reason.ends_with("space exceeded") => return Ok(taken),
            Err(failure) => return Err(format!("after {taken} bytes, a put gave {failure:?}")),
        }
    }
    Ok(bytes_max)
}

async fn call_until_done(workload: &Workload<Clients>, host: Host, call: Call) -> Result<crate::Revision, String> {
    let answer = persist(async || client_of(workload, host).call(call.clone()).await.ok()).await;
    answer.map(|answer| answer.header().revision).ok_or_else(|| format!("member {host} is full, and fails {call:?}"))
}
