//! One writer for each cluster, which takes its registry through numbered states and notes when each was acknowledged.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use quorate_rt::task::within;
use quorate_state::LeaseId;
use quorate_state::discovery::registry::{self, Instance};
use quorate_state::keys::requests::write;
use quorate_state::proto::etcd::compare::{CompareTarget, TargetUnion};
use quorate_state::proto::etcd::{Compare, TxnRequest};

use super::hosts::{self, Site};
use crate::cluster::direct_calls::{rest, root};
use crate::env::runtime::{Sim, dice, elapsed};

/// The service with one instance at each site, whose address holds the number of the registry's state.
pub const COUNTER: &str = "counter";
const SLOTS: usize = 5;

pub type Records = BTreeMap<Bytes, Bytes>;

/// The states of one cluster's own records, by number. The last may be still on its way.
#[derive(Default)]
pub struct History {
    pub states: Vec<Records>,
    pub acknowledged_at: Vec<Duration>,
}

thread_local! {
    static HISTORIES: RefCell<[History; 3]> = RefCell::default();
}

pub fn history<T>(site: Site, action: impl FnOnce(&mut History) -> T) -> T {
    HISTORIES.with_borrow_mut(|all| action(&mut all[site as usize]))
}

fn counter(site: Site, number: usize) -> Instance {
    Instance::new(COUNTER, format!("10.0.{}.{}:80", number / 256, number % 256))
        .in_datacenter(site.name())
        .with_id("only")
}

/// The number of the state in which the counter has this IP address.
pub fn number_of(host: &str) -> Option<usize> {
    let [_, _, high, low] = host.parse::<std::net::Ipv4Addr>().ok()?.octets();
    Some(usize::from(high) * 256 + usize::from(low))
}

/// Takes the site's registry to its next state in one transaction, and retries until that is acknowledged.
pub async fn advance(site: Site) {
    let (number, mut state) = history(site, |all| (all.states.len(), all.states.last().cloned().unwrap_or_default()));
    let counter = counter(site, number);
    let mut changes = BTreeMap::from([(registry::key_of(&counter), Some(registry::value_of(&counter)))]);
    for slot in (0..SLOTS).filter(|_| dice(|dice| dice.percent(40))) {
        let instance = Instance::new(["api", "web"][slot % 2], format!("10.1.0.{slot}:{}", number + 1));
        let instance = instance.in_datacenter(site.name()).with_id(slot.to_string());
        changes
            .insert(registry::key_of(&instance), dice(|dice| dice.percent(65)).then(|| registry::value_of(&instance)));
    }
    for (key, value) in changes.clone() {
        _ = if let Some(value) = value { state.insert(key, value) } else { state.remove(&key) };
    }
    history(site, |all| all.states.push(state));
    // The counter's version makes sure that a repeated transaction takes effect once.
    let (target, target_union) = (CompareTarget::Version.into(), Some(TargetUnion::Version(number as i64)));
    let txn = TxnRequest {
        compare: vec![Compare { key: registry::key_of(&counter), target, target_union, ..Compare::default() }],
        success: changes.into_iter().map(|(key, value)| write(key, value, LeaseId(0))).collect(),
        failure: Vec::new(),
    };
    loop {
        let txn = txn.clone();
        let attempt = hosts::run_on(site.any_host(), |node| async move { node.kv.txn(&root(), txn).await });
        if let Some(Ok(Ok(_))) = within::<Sim, _>(Duration::from_secs(1), attempt).await {
            return history(site, |all| all.acknowledged_at.push(elapsed()));
        }
        rest(50).await;
    }
}
