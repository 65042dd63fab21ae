//! Contenders lock and campaign on one name. They cancel, retry elsewhere with the same lease, and let leases expire.

use std::sync::Mutex;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use quorate_node::Caller;
use quorate_sim::check::applied_changes::AppliedChanges;
use quorate_sim::env::runtime::{dice, elapsed};
use quorate_sim::faults::kinds::Kind;
use quorate_sim::{Plan, Revision};
use quorate_state::error::ApiError;
use quorate_state::proto::election::CampaignRequest;
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseRevokeRequest};
use quorate_state::proto::lock::{LockRequest, UnlockRequest};

use crate::support::direct_calls::{call, call_until_answered, rest, run_under_faults, seeds};

const CONTENDERS: i64 = 4;
/// A lease TTL, in seconds, that outlasts the scenario.
const LONG_TTL: i64 = 600;

#[derive(Clone, Debug)]
struct LockHold {
    key: Bytes,
    granted_at: Revision,
    /// The time from the grant until the holder began to unlock. `None` if its lease was short enough to expire sooner.
    held: Option<(Duration, Duration)>,
}

#[derive(Default)]
struct Observations {
    turns: Vec<LockHold>,
    expired_in_the_queue: usize,
}

async fn acquire(lease: i64) -> Result<(Bytes, Revision), ApiError> {
    let (anyone, name) = (Caller::default(), Bytes::from_static(b"l"));
    let (key, header) = if lease % 2 == 0 {
        let response = call_until_answered!(anyone, locks.lock(LockRequest { name: name.clone(), lease }))?;
        (response.key, response.header)
    } else {
        let response = call_until_answered!(
            anyone,
            locks.campaign(CampaignRequest { name: name.clone(), lease, value: "v".into() })
        )?;
        (response.leader.expect("a campaign that ends has won").key, response.header)
    };
    Ok((key, header.expect("every response has a header").revision))
}

/// Takes and releases the lock repeatedly. Each round has its own lease, so a late release cannot end a later hold.
async fn contend(contender: i64, fills_a_disk: bool, observations: &Mutex<Observations>) {
    let anyone = Caller::default();
    for id in contender * 1000.. {
        let ttl = dice(|dice| dice.pick(&[LONG_TTL, LONG_TTL, 2]));
        call_until_answered!(anyone, leases.lease_grant(LeaseGrantRequest { id, ttl })).ok();
        match acquire(id).await {
            Ok((key, granted_at)) => {
                let since = elapsed();
                rest(1200).await;
                let held = (ttl == LONG_TTL).then(|| (since, elapsed()));
                observations.lock().unwrap().turns.push(LockHold { key: key.clone(), granted_at, held });
                call!(anyone, locks.unlock(UnlockRequest { key })).await.ok();
            }
            Err(ApiError::SessionExpired | ApiError::LeaseNotFound) => {
                observations.lock().unwrap().expired_in_the_queue += 1
            }
            Err(ApiError::NoSpace) if fills_a_disk => {}
            Err(error) => panic!("a contender was refused: {error}"),
        }
        call_until_answered!(anyone, leases.lease_revoke(LeaseRevokeRequest { id })).ok();
    }
}

fn scenario(seed: u64) -> (Observations, AppliedChanges) {
    let (plan, observations) = (Plan::from_seed(seed), Mutex::default());
    let fills_a_disk = plan.faults.iter().any(|(_, fault)| matches!(fault.kind, Kind::DiskFilledByOthers));
    let work =
        async || _ = join_all((1..=CONTENDERS).map(|contender| contend(contender, fills_a_disk, &observations))).await;
    let applied_changes = run_under_faults(plan, async || {}, work, || {}).applied_changes;
    (observations.into_inner().unwrap(), applied_changes)
}

fn judge(turns: &[LockHold], applied_changes: &AppliedChanges) -> Result<(), String> {
    for turn in turns {
        let queue = applied_changes.range(&"l/".into(), b"l0", turn.granted_at);
        if queue.iter().min_by_key(|kv| kv.create_revision).is_none_or(|head| head.key != turn.key) {
            return Err(format!("out of turn: {turn:?} in {queue:?}"));
        }
    }
    let mut held: Vec<_> = turns.iter().filter_map(|turn| Some((turn.held?, &turn.key))).collect();
    held.sort();
    match held.windows(2).find(|pair| pair[1].0.0 < pair[0].0.1) {
        Some(pair) => Err(format!("two holders: {pair:?}")),
        None => Ok(()),
    }
}

#[test]
fn a_lock_has_one_holder_at_a_time() {
    let (mut turns, mut expired) = (0, 0);
    for seed in seeds(8) {
        let (observations, applied_changes) = scenario(seed);
        assert_eq!(judge(&observations.turns, &applied_changes), Ok(()), "seed {seed}");
        turns += observations.turns.len();
        expired += observations.expired_in_the_queue;
    }
    assert!(turns > 0 && expired > 0, "{turns} turns, and {expired} expired in the queue");
}

#[test]
fn the_checker_sees_a_grant_out_of_turn_and_two_holders() {
    let enough = |(observations, _): &(Observations, AppliedChanges)| {
        observations.turns.iter().filter(|turn| turn.held.is_some()).count() > 1
    };
    let (observations, applied_changes) = seeds(8).map(scenario).find(enough).unwrap();
    let mut turns = observations.turns.into_iter().filter(|turn| turn.held.is_some());
    let (first, second) = (turns.next().unwrap(), turns.next().unwrap());
    let early = LockHold { granted_at: first.granted_at, ..second.clone() };
    assert!(judge(&[early], &applied_changes).unwrap_err().starts_with("out of turn"));
    let overlapping = LockHold { held: first.held, ..second };
    assert!(judge(&[first, overlapping], &applied_changes).unwrap_err().starts_with("two holders"));
}
