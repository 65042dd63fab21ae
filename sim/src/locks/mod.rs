//! Clients of the Lock and Election services, which contend for one name. They give up on calls, try again elsewhere
//! with the same lease, and let leases expire.

pub mod check;
pub mod direct;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::future::{join, join_all};
use quorate_remote::OwnedTask;
use quorate_state::Store;
use quorate_state::error::ApiError;
use quorate_state::proto::election::{CampaignRequest, LeaderKey, LeaderRequest, ProclaimRequest, ResignRequest};
use quorate_state::proto::etcd::{LeaseGrantRequest, LeaseRevokeRequest, ResponseHeader};
use quorate_state::proto::lock::{LockRequest, UnlockRequest};

use self::check::{Hold, NAME, Proclamation, Record, Sighting};
use crate::cluster::direct_calls::{ask, rest, root};
use crate::env::runtime::{Sim, dice, elapsed};
use crate::journal::{self, Path};
use crate::{LeaseId, Revision, call, call_until_answered};

const CONTENDERS: i64 = 3;
/// A TTL, in seconds, that outlasts a run.
const LONG_TTL: i64 = 600;
/// No other client's leases have ids in this range.
const FIRST_LEASE: LeaseId = 1 << 40;

fn record<T>(action: impl FnOnce(&mut Record) -> T) -> T {
    journal::with(|journal| action(&mut journal.locks))
}

fn revision(header: Option<ResponseHeader>) -> Revision {
    header.expect("every response has a header").revision
}

/// Starts the clients. They stop when the task is dropped.
pub fn start() -> OwnedTask {
    OwnedTask::spawn::<Sim>(async { _ = join(join_all((0..CONTENDERS).map(contend)), observe()).await })
}

/// Takes and releases the lock repeatedly. Each round has its own lease, so a late release cannot end a later hold.
async fn contend(contender: i64) {
    for id in FIRST_LEASE + contender * 10_000.. {
        let ttl = dice(|dice| dice.pick(&[LONG_TTL, LONG_TTL, 2]));
        call_until_answered!(root(), leases.lease_grant(LeaseGrantRequest { id, ttl })).ok();
        match acquire(id).await {
            Ok((leader, granted_at)) => {
                let has_resigned = hold(leader.clone(), granted_at, ttl == LONG_TTL).await && leader.rev > 0;
                if has_resigned && ttl == LONG_TTL && dice(|dice| dice.percent(40)) {
                    lead_again(leader).await;
                }
            }
            Err(ApiError::SessionExpired | ApiError::LeaseNotFound | ApiError::NoSpace) => {}
            Err(error) => journal::violate(check::CHECKER, format!("a contender was refused: {error}")),
        }
        call_until_answered!(root(), leases.lease_revoke(LeaseRevokeRequest { id })).ok();
        rest(1500).await;
    }
}

/// Wins a second term on the same lease, and then repeats the resignation of the first.
async fn lead_again(earlier: LeaderKey) -> Option<()> {
    let (leader, granted_at) = acquire(earlier.lease).await.ok()?;
    if let Ok(response) = call!(root(), locks.resign(ResignRequest { leader: Some(earlier) })).await {
        record(|record| record.late_resignations.push((leader.clone(), revision(response.header))));
    }
    hold(leader, granted_at, true).await.then_some(())
}

fn campaign_value(lease: LeaseId) -> Bytes {
    format!("campaign {lease}").into()
}

async fn acquire(lease: LeaseId) -> Result<(LeaderKey, Revision), ApiError> {
    if lease % 2 == 0 {
        let response = call_until_answered!(root(), locks.lock(LockRequest { name: NAME.into(), lease }))?;
        return Ok((LeaderKey { key: response.key, ..LeaderKey::default() }, revision(response.header)));
    }
    let request = || CampaignRequest { name: NAME.into(), lease, value: campaign_value(lease) };
    let response = call_until_answered!(root(), locks.campaign(request()))?;
    Ok((response.leader.expect("a campaign that ends has won"), revision(response.header)))
}

/// Holds the lock for a while. Returns whether its release was confirmed.
async fn hold(leader: LeaderKey, granted_at: Revision, outlasts_the_run: bool) -> bool {
    let (since, is_elected) = (elapsed(), leader.rev > 0);
    journal::reach(Path::LockGranted);
    rest(1200).await;
    if is_elected {
        proclaim(dice(|dice| dice.percent(90)).then(|| leader.clone())).await;
    }
    let held = outlasts_the_run.then(|| (since, elapsed()));
    let value = if is_elected { campaign_value(leader.lease) } else { Bytes::new() };
    let mut hold = Hold { key: leader.key.clone(), granted_at, value, held, released_at: None };
    let released = match is_elected {
        true => call!(root(), locks.resign(ResignRequest { leader: Some(leader.clone()) })).await.map(|it| it.header),
        false => call!(root(), locks.unlock(UnlockRequest { key: leader.key.clone() })).await.map(|it| it.header),
    };
    hold.released_at = released.ok().map(revision);
    let is_released = hold.released_at.is_some();
    record(|record| record.holds.push(hold));
    if is_elected && dice(|dice| dice.percent(30)) {
        proclaim(Some(leader)).await;
    }
    is_released
}

async fn proclaim(leader: Option<LeaderKey>) {
    let value = Bytes::from(format!("proclaimed {}", dice(|dice| dice.roll())));
    let outcome = call!(root(), locks.proclaim(ProclaimRequest { leader: leader.clone(), value: value.clone() })).await;
    let (leader, outcome) = (leader.unwrap_or_default(), outcome.map(|response| revision(response.header)));
    record(|record| record.proclamations.push(Proclamation { leader, value, outcome }));
}

/// Asks who leads, or follows that for as long as the call lasts.
async fn observe() {
    let note = |header, leader, since| {
        record(|record| record.sightings.push(Sighting { revision: revision(header), leader, since }));
    };
    loop {
        rest(1500).await;
        let request = LeaderRequest { name: NAME.into() };
        if dice(|dice| dice.percent(50)) {
            call!(root(), locks.leader(request)).await.map(|response| note(response.header, response.kv, None)).ok();
            continue;
        }
        let following = ask(move |node| async move {
            let mut responses = std::pin::pin!(node.locks.observe(&root(), request).await?);
            let mut previous = None;
            while let Some(response) = responses.next().await.transpose()? {
                journal::reach(Path::LockHolderObserved);
                // A compaction or a change to auth may cancel the member's watch, which then skips to the present.
                let may_skip =
                    |store: &Store| Some(store.view().compacted().0) > previous || store.auth().revision() > 1;
                let may_have_skipped = node.engine().read(|state| may_skip(state.store())).await?;
                note(response.header, response.kv, previous.filter(|_| !may_have_skipped));
                previous = Some(revision(response.header));
            }
            Ok(())
        });
        following.await.ok();
    }
}
