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
use crate::run::scenario::{every_member_serves, heal_everything};
use crate::run::{Outcome, simulate};
use crate::workload::{Call, Failure, Workload};

const MEMBERS: usize = 3;
const KEY: &str = "large";
const RESERVE_BYTES: u64 = 256 << 10;
/// Members measure their disks and announce the quota at intervals, and a removed file frees its space late.
const SETTLING_TIME: Duration = Duration::from_secs(4);

pub fn fill_and_empty(seed: u64) -> Outcome {
    let (mut setup, dice) = (Setup::plain(MEMBERS), &mut Dice::new(seed));
    (setup.limits.reserve_bytes, setup.limits.snapshot_piece_bytes) = (RESERVE_BYTES, 16 << 10);
    let (capacity, value_bytes) = (dice.within(2 << 20..3 << 20), dice.pick(&[3000, 6000, 12_000]));
    let small_hosts = if dice.percent(50) { 0..MEMBERS } else { 0..1 };
    setup.largest_item_bytes = 16 << 10;
    simulate(Plan::bare(seed, setup), async |_, workload| {
        small_hosts.for_each(|host| cluster::disk(host).condition(|condition| condition.capacity = Some(capacity)));
        for _ in 0..2 {
            if let Err(problem) = fill_and_empty_once(&workload, capacity, value_bytes).await {
                return journal::violate("disk quota", problem);
            }
        }
        journal::reach(Path::SmallDiskRefilled);
    })
}

/// Checks that the data may take a little under half of the smallest disk, and that all of that can be freed again.
async fn fill_and_empty_once(workload: &Workload<Clients>, capacity: u64, value_bytes: usize) -> Result<(), String> {
    every_member_serves(workload).await;
    pause_for(SETTLING_TIME).await;
    // Host 0 stays up, since the disk of a voter that is down does not count.
    let absent = dice(|dice| dice.percent(50).then(|| 1 + dice.below(MEMBERS - 1)));
    absent.inspect(|&host| cluster::kill(host, CrashKind::Killed, Duration::from_secs(3600)));
    let taken = put_until_refused(workload, value_bytes, capacity).await?;
    if !(capacity / 3..capacity / 2).contains(&taken) {
        return Err(format!("a disk of {capacity} bytes took {taken} before NOSPACE"));
    }
    heal_everything();
    cluster::kill(dice(|dice| dice.below(MEMBERS)), CrashKind::PowerCut, Duration::ZERO);
    for host in cluster::hosts() {
        let read = Call::Range(RangeRequest { key: KEY.into(), ..RangeRequest::default() });
        call_until_done(workload, host, read).await?;
    }
    let delete = DeleteRangeRequest { key: KEY.into(), prev_kv: true, ..DeleteRangeRequest::default() };
    let revision = call_until_done(workload, 0, Call::Delete(delete)).await?;
    call_until_done(workload, 0, Call::Compact(CompactionRequest { revision, physical: false })).await.map(drop)
}

/// Returns the bytes of the values that were taken.
async fn put_until_refused(workload: &Workload<Clients>, value_bytes: usize, capacity: u64) -> Result<u64, String> {
    let mut client = client_of(workload, 0);
    for taken in (0..capacity).step_by(value_bytes) {
        let mut value = client.fresh_value().to_vec();
        value.resize(value_bytes, b'_');
        match client.call(Call::Put(PutRequest { key: KEY.into(), value: value.into(), ..PutRequest::default() })).await
        {
            Ok(_) => {}
            Err(Failure::Refused(reason)) if reason.ends_with("space exceeded") => return Ok(taken),
            Err(failure) => return Err(format!("after {taken} bytes, a put gave {failure:?}")),
        }
    }
    Ok(capacity)
}

async fn call_until_done(workload: &Workload<Clients>, host: Host, call: Call) -> Result<crate::Revision, String> {
    let answer = persist(async || client_of(workload, host).call(call.clone()).await.ok()).await;
    answer.map(|answer| answer.header().revision).ok_or_else(|| format!("member {host} is full, and fails {call:?}"))
}
