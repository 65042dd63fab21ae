//! The servers that a resolver knows, and the order in which each of its subscribers tries them.

pub mod blame;
pub mod target;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use super::registry::{Change, Instance, has_port};
use crate::random::RandomSource;

pub type SubscriberId = u64;

/// How many clients may move to one server in a second.
const MOVES_PER_SERVER_SECOND: u64 = 64;
/// A service and a datacenter.
type PoolKey = (String, String);

#[derive(Default)]
struct Pool {
    by_id: BTreeMap<String, Arc<Instance>>,
    ids_by_address: BTreeSet<(String, String)>,
    healthy: usize,
    subscribers: BTreeSet<SubscriberId>,
}

impl Pool {
    /// Stores or removes an instance. Returns whether that changed the pool.
    fn set(&mut self, id: &str, instance: Option<Instance>) -> bool {
        if self.by_id.get(id).map(Arc::as_ref) == instance.as_ref() {
            return false;
        }
        if let Some(old) = self.by_id.remove(id) {
            self.ids_by_address.remove(&(old.address.clone(), old.id.clone()));
            self.healthy -= usize::from(old.healthy);
        }
        if let Some(new) = instance {
            self.ids_by_address.insert((new.address.clone(), new.id.clone()));
            self.healthy += usize::from(new.healthy);
            self.by_id.insert(new.id.clone(), Arc::new(new));
        }
        true
    }

    fn usable(&self, id: &str) -> Option<Arc<Instance>> {
        self.by_id.get(id).filter(|instance| instance.healthy).cloned()
    }
}

struct Subscriber {
    /// The pools to draw from: the subscriber's own datacenter first, and then the fallbacks.
    pool_keys: Vec<PoolKey>,
    /// The healthy servers of the first pool that has any, the preferred one first.
    order: Vec<Arc<Instance>>,
}

impl Subscriber {
    /// Updates the order after the `touched` instances have changed. Returns whether the order changed.
    fn follow(
        &mut self,
        pools: &BTreeMap<PoolKey, Pool>,
        touched: &BTreeMap<PoolKey, BTreeSet<String>>,
        chance: &mut impl RandomSource,
    ) -> bool {
        let Some((pool_key, pool)) =
            self.pool_keys.iter().map(|pool_key| (pool_key, &pools[pool_key])).find(|(_, pool)| pool.healthy > 0)
        else {
            return !std::mem::take(&mut self.order).is_empty();
        };
        if self.order.first().is_none_or(|preferred| preferred.datacenter != pool_key.1) {
            self.order = pool.by_id.values().filter(|instance| instance.healthy).cloned().collect();
            chance.shuffle(&mut self.order);
            return true;
        }
        let Some(ids) = touched.get(pool_key) else { return false };
        let mut arrivals: BTreeMap<&str, _> = ids.iter().filter_map(|id| Some((&id[..], pool.usable(id)?))).collect();
        let mut changed = !arrivals.is_empty();
        self.order.retain_mut(|server| {
            let is_touched = ids.contains(&server.id);
            changed |= is_touched;
            !is_touched || arrivals.remove(&server.id[..]).map(|latest| *server = latest).is_some()
        });
        // Insert at random: appending would make all subscribers fail over to the same server. The preferred server
        // keeps the front, if there is one.
        let first_free = usize::from(!self.order.is_empty());
        for arrival in arrivals.into_values() {
            self.order.insert(first_free + chance.below(self.order.len() + 1 - first_free), arrival);
        }
        changed
    }
}

/// The known instances, and each subscriber's order of them. Methods that change orders return whom to notify.
#[derive(Default)]
pub struct Directory {
    pools: BTreeMap<PoolKey, Pool>,
    subscribers: BTreeMap<SubscriberId, Subscriber>,
    subscribed: SubscriberId,
}

impl Directory {
    pub fn subscribe(&mut self, service: &str, datacenters: &[String], chance: &mut impl RandomSource) -> SubscriberId {
        self.subscribed += 1;
        let pool_keys: Vec<PoolKey> = datacenters.iter().map(|name| (service.to_owned(), name.clone())).collect();
        for pool_key in &pool_keys {
            self.pools.entry(pool_key.clone()).or_default().subscribers.insert(self.subscribed);
        }
        let mut subscriber = Subscriber { pool_keys, order: Vec::new() };
        subscriber.follow(&self.pools, &BTreeMap::new(), chance);
        self.subscribers.insert(self.subscribed, subscriber);
        self.subscribed
    }

    pub fn unsubscribe(&mut self, id: SubscriberId) {
        for pool_key in self.subscribers.remove(&id).into_iter().flat_map(|subscriber| subscriber.pool_keys) {
            self.pools.entry(pool_key.clone()).or_default().subscribers.remove(&id);
            self.forget_if_unused(&pool_key);
        }
    }

    fn forget_if_unused(&mut self, pool_key: &PoolKey) {
        if self.pools.get(pool_key).is_some_and(|pool| pool.by_id.is_empty() && pool.subscribers.is_empty()) {
            self.pools.remove(pool_key);
        }
    }

    pub fn handle_changes(&mut self, changes: Vec<Change>, chance: &mut impl RandomSource) -> Vec<SubscriberId> {
        let mut touched = BTreeMap::<PoolKey, BTreeSet<String>>::new();
        for change in changes {
            let (pool_key, id, instance) = match change {
                // A client cannot connect to an instance without a port.
                Change::Put(new) => {
                    ((new.service.clone(), new.datacenter.clone()), new.id.clone(), Some(new).filter(has_port))
                }
                Change::Remove { service, datacenter, id } => ((service, datacenter), id, None),
            };
            let is_news = self.pools.entry(pool_key.clone()).or_default().set(&id, instance);
            self.forget_if_unused(&pool_key);
            if is_news {
                touched.entry(pool_key).or_default().insert(id);
            }
        }
        let pools = touched.keys().filter_map(|pool_key| self.pools.get(pool_key));
        let concerned: BTreeSet<_> = pools.flat_map(|pool| &pool.subscribers).copied().collect();
        let mut follows = |id: &SubscriberId| {
            self.subscribers.get_mut(id).is_some_and(|subscriber| subscriber.follow(&self.pools, &touched, chance))
        };
        concerned.into_iter().filter(|id| follows(id)).collect()
    }

    /// Sends the server to the back of this subscriber's order.
    pub fn handle_failure(&mut self, id: SubscriberId, failed: &Instance) -> Vec<SubscriberId> {
        let Some(Subscriber { order, .. }) = self.subscribers.get_mut(&id) else { return Vec::new() };
        let is_it = |server: &Arc<Instance>| (&server.datacenter, &server.id) == (&failed.datacenter, &failed.id);
        let position = order.iter().position(is_it).filter(|position| position + 1 < order.len());
        position.inspect(|&position| order[position..].rotate_left(1)).map(|_| id).into_iter().collect()
    }

    /// Shuffles the orders of the subscribers that use this datacenter, or of all.
    pub fn rebalance(&mut self, datacenter: Option<&str>, chance: &mut impl RandomSource) -> Vec<SubscriberId> {
        let is_meant = |server: &Arc<Instance>| datacenter.is_none_or(|name| server.datacenter == name);
        let mut moved = Vec::new();
        for (&id, Subscriber { order, .. }) in self.subscribers.iter_mut() {
            if order.first().is_some_and(is_meant) {
                let before = order.clone();
                chance.shuffle(order);
                moved.extend((*order != before).then_some(id));
            }
        }
        moved
    }

    /// The time until the next rebalance: `least`, or longer if too many clients a second would move to one server,
    /// plus up to 50% of jitter.
    pub fn rebalance_interval(&self, least: Duration, clients: u64, chance: &mut impl RandomSource) -> Duration {
        let counts = self.subscribers.values().map(|subscriber| subscriber.order.len() as u64);
        let servers = counts.filter(|&count| count > 0).min().unwrap_or(1);
        let interval = least.max(Duration::from_secs(clients / (MOVES_PER_SERVER_SECOND * servers)));
        interval.saturating_add(chance.up_to(interval / 2))
    }

    pub fn order(&self, id: SubscriberId) -> &[Arc<Instance>] {
        self.subscribers.get(&id).map_or(&[], |subscriber| &subscriber.order)
    }

    /// All known instances of a service, in every datacenter, healthy or not.
    pub fn instances<'a>(&'a self, service: &'a str) -> impl Iterator<Item = &'a Arc<Instance>> {
        let pools = self.pools.range((service.to_owned(), String::new())..);
        pools.take_while(move |(pool_key, _)| pool_key.0 == service).flat_map(|(_, pool)| pool.by_id.values())
    }

    pub fn at_address(&self, service: &str, datacenter: &str, address: &str) -> Option<&Arc<Instance>> {
        let pool = self.pools.get(&(service.to_owned(), datacenter.to_owned()))?;
        let (found, id) = pool.ids_by_address.range((address.to_owned(), String::new())..).next()?;
        pool.by_id.get(id).filter(|_| found == address)
    }
}
