//! Checks the copies that clusters hold of each other, and the answers that they give from them.

use std::collections::BTreeMap;
use std::time::Duration;

use quorate_state::discovery::registry::PREFIX;
use quorate_state::keys::requests::with_prefix;
use quorate_state::proto::etcd::RangeRequest;

use super::hosts::{self, Site};
use super::registry::{Records, history};
use crate::cluster::direct_calls::{persist, root};
use crate::journal::{self, Path};

pub const CONVERGENCE: &str = "copies converge";
pub const TRUE_COPIES: &str = "true copies";
pub const TRUE_AGE: &str = "true age";
pub const LOCAL_WORK: &str = "local work";
pub const FIRST_HAND: &str = "no copy of a copy";

/// East and north are each linked to west, and not to each other.
pub const LINKS: [(Site, Site); 2] = [(Site::East, Site::West), (Site::North, Site::West)];
/// The most by which a host's clock is slow or fast.
pub const DRIFT_PPM: u64 = 20_000;

pub fn linked_to(site: Site) -> Vec<Site> {
    let both_ways = LINKS.into_iter().flat_map(|(one, other)| [(one, other), (other, one)]);
    both_ways.filter(|&(from, _)| from == site).map(|(_, to)| to).collect()
}

/// The site's registry by datacenter, at `revision` or now if that is zero, with its current revision.
pub async fn registry_at(site: Site, revision: i64) -> Option<(BTreeMap<String, Records>, i64)> {
    let listed = persist(async || {
        let request = RangeRequest { revision, ..with_prefix(PREFIX) };
        hosts::run_on(site.any_host(), |node| async move { node.kv.range(&root(), request).await }).await.ok()?.ok()
    });
    let (listed, mut all) = (listed.await?, BTreeMap::<_, Records>::new());
    for kv in listed.kvs {
        let datacenter = String::from_utf8_lossy(&kv.key).split('/').nth(4)?.to_owned();
        all.entry(datacenter).or_default().insert(kv.key, kv.value);
    }
    Some((all, listed.header?.revision))
}

/// Whether the site has the latest state of each site that it is linked to.
pub async fn has_converged(site: Site) -> bool {
    let Some((held, _)) = registry_at(site, 0).await else { return false };
    linked_to(site).into_iter().all(|other| history(other, |all| all.states.last() == held.get(other.name())))
}

/// Checks every revision of a site: each datacenter's records are a state that its own cluster had, and never an
/// earlier one than before.
pub async fn check_revisions(site: Site) -> Result<(), (&'static str, String)> {
    let unread = || ("liveness", format!("the registry of {site:?} cannot be read"));
    let mut reached = BTreeMap::new();
    for revision in 1..=registry_at(site, 0).await.ok_or_else(unread)?.1 {
        for (name, records) in registry_at(site, revision).await.ok_or_else(unread)?.0 {
            let place = format!("at revision {revision}, {site:?}'s records of {name}");
            let Some(source) = linked_to(site).into_iter().chain([site]).find(|source| source.name() == name) else {
                return Err((FIRST_HAND, format!("{place} exist, though the two are not linked")));
            };
            let Some(number) = history(source, |all| all.states.iter().position(|state| *state == records)) else {
                return Err((TRUE_COPIES, format!("{place} are no state that it had: {records:?}")));
            };
            if let Some(earlier) = reached.insert(source, number).filter(|&earlier| earlier > number) {
                return Err((TRUE_COPIES, format!("{place} go back from state {earlier} to {number}")));
            }
        }
    }
    Ok(())
}

/// What a member has answered when asked for the counter of a linked site.
#[derive(Debug)]
pub struct Answer {
    pub source: Site,
    pub asked_at: Duration,
    /// The number of the state, or `None` if the answer lists no instance.
    pub number: Option<usize>,
    /// The most that the answer admits to being old.
    pub age: Duration,
}

/// Checks that an answer has every change that was acknowledged longer ago than its stated age, or than `stale_max`.
pub fn check_answer(answer: &Answer, stale_max: Duration) {
    let Some(number) = answer.number else {
        return journal::violate(TRUE_AGE, format!("{answer:?} lists no instance, and there has always been one"));
    };
    let allowed = answer.age.min(stale_max).div_f64(1.0 - DRIFT_PPM as f64 / 1e6);
    let outdated_at = history(answer.source, |all| all.acknowledged_at.get(number + 1).copied());
    let outdated_for = outdated_at.map(|at| answer.asked_at.saturating_sub(at)).unwrap_or_default();
    if outdated_for > allowed {
        journal::violate(
            TRUE_AGE,
            format!("{answer:?} had been outdated for {outdated_for:?}, and the limit is {stale_max:?}"),
        );
    } else if outdated_for > quorate_state::datacenters::UP_AGE_MAX {
        journal::reach(Path::StaleCopyAnswered);
    }
}
