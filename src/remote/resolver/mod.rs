//! Keeps a directory of servers up to date, and wakes its subscribers.

mod feed;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;

use self::feed::Feed;
use super::{Client, Error, Owned};
use crate::core::registry::{self, Change, Instance, names};
use crate::core::resolver::{Directory, SubscriberId};
use crate::engine::env::Runtime;
use crate::engine::signal::Signal;
use crate::engine::task::within;

#[derive(Clone, Debug)]
pub struct Policy {
    /// The datacenters to use, in this order, while a subscriber's own has no healthy server.
    pub fallback: Vec<String>,
    /// The least time between rebalancings, if there are to be any.
    pub rebalance_interval: Option<Duration>,
    /// How many clients share the servers.
    pub cluster_size: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self { fallback: Vec::new(), rebalance_interval: Some(Duration::from_secs(120)), cluster_size: 0 }
    }
}

#[derive(Clone)]
pub struct Resolver<R> {
    /// Without one, only the caller feeds it.
    client: Option<Client<R>>,
    policy: Arc<Policy>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    directory: Directory,
    /// Each counts a subscriber's changes.
    bells: BTreeMap<SubscriberId, Arc<Signal<u64>>>,
    /// A service is followed while it has subscribers.
    feeds: BTreeMap<String, Feed>,
    timer: Option<Owned>,
}

impl State {
    fn change(&mut self, change: impl FnOnce(&mut Directory) -> Vec<SubscriberId>) {
        let told = change(&mut self.directory);
        told.iter().filter_map(|id| self.bells.get(id)).for_each(|bell| _ = bell.update(|rings| *rings += 1));
    }

    fn apply<R: Runtime>(&mut self, changes: Vec<Change>) {
        self.change(|directory| directory.handle_changes(changes, &mut R::random));
    }
}

impl<R: Runtime> Resolver<R> {
    pub fn new(client: Option<Client<R>>, policy: Policy) -> Result<Self, Error> {
        policy.fallback.iter().try_for_each(|name| names::datacenter(name))?;
        if policy.rebalance_interval == Some(Duration::ZERO) {
            return Err(Error::Invalid("the rebalance interval cannot be zero".to_owned()));
        }
        Ok(Self { client, policy: Arc::new(policy), state: Arc::default() })
    }

    pub fn add(&self, instance: Instance) -> Result<(), Error> {
        registry::check(&instance)?;
        self.state.lock().apply::<R>(vec![Change::Put(instance)]);
        Ok(())
    }

    pub fn remove(&self, Instance { service, datacenter, id, .. }: Instance) {
        self.state.lock().apply::<R>(vec![Change::Remove { service, datacenter, id }]);
    }

    pub fn rebalance(&self, datacenter: &str) {
        self.state.lock().change(|directory| directory.rebalance(Some(datacenter), &mut R::random));
    }

    pub fn at_address(&self, service: &str, datacenter: &str, address: &str) -> Option<Arc<Instance>> {
        self.state.lock().directory.at_address(service, datacenter, address).cloned()
    }

    pub fn instances(&self, service: &str) -> Vec<Arc<Instance>> {
        self.state.lock().directory.instances(service).cloned().collect()
    }

    pub fn subscribe(&self, service: &str, datacenter: &str) -> Result<Subscription<R>, Error> {
        names::service(service)?;
        names::datacenter(datacenter)?;
        let datacenters = [&[datacenter.to_owned()], &self.policy.fallback[..]].concat();
        let (bell, state) = (Arc::<Signal<u64>>::default(), &mut *self.state.lock());
        let id = state.directory.subscribe(service, &datacenters, &mut R::random);
        state.bells.insert(id, bell.clone());
        let listing = self.client.as_ref().map(|client| {
            let start = || Feed::start(client.clone(), service, Arc::downgrade(&self.state));
            state.feeds.entry(service.to_owned()).or_insert_with(start).join()
        });
        if let Some(least) = self.policy.rebalance_interval {
            let timer = rebalance_for_ever::<R>(Arc::downgrade(&self.state), least, self.policy.cluster_size);
            state.timer.get_or_insert_with(|| Owned::spawn::<R>(timer));
        }
        let (service, datacenter) = (service.to_owned(), datacenter.to_owned());
        Ok(Subscription { resolver: self.clone(), service, datacenter, id, bell, rings_heard: 0, listing })
    }
}

async fn rebalance_for_ever<R: Runtime>(state: Weak<Mutex<State>>, least: Duration, clients: u64) {
    let interval = |state: Arc<Mutex<State>>| state.lock().directory.rebalance_interval(least, clients, &mut R::random);
    while let Some(interval) = state.upgrade().map(interval) {
        R::sleep(interval).await;
        state.upgrade().inspect(|state| state.lock().change(|directory| directory.rebalance(None, &mut R::random)));
    }
}

/// Has an order of the servers all to itself.
pub struct Subscription<R: Runtime> {
    resolver: Resolver<R>,
    service: String,
    datacenter: String,
    id: SubscriberId,
    bell: Arc<Signal<u64>>,
    rings_heard: u64,
    listing: Option<feed::Listing>,
}

impl<R: Runtime> Subscription<R> {
    /// The preferred one comes first.
    pub fn servers(&self) -> Vec<Arc<Instance>> {
        self.resolver.state.lock().directory.order(self.id).to_vec()
    }

    pub fn preferred(&self) -> Option<Arc<Instance>> {
        self.resolver.state.lock().directory.order(self.id).first().cloned()
    }

    /// Waits until the registry has been read once, or the first try has failed.
    pub async fn ready(&mut self) -> Result<(), Error> {
        if let Some(listing) = &self.listing {
            listing.wait_for(Option::clone).await?;
        }
        self.rings_heard = self.bell.get();
        Ok(())
    }

    /// Changes that come together count as one.
    pub async fn changed(&mut self) {
        let heard = self.rings_heard;
        self.rings_heard = self.bell.wait_for(|&rings| (rings != heard).then_some(rings)).await;
    }

    pub fn report_failure(&self, server: &Instance) {
        self.resolver.state.lock().change(|directory| directory.handle_failure(self.id, server));
    }

    /// Tries each server once, in order. `call` fails with the reason if its server cannot have seen the call.
    /// If there is no server at all, it waits for one for up to `patience`.
    pub async fn fail_over<T, F: Future<Output = Result<T, String>>>(
        &self,
        patience: Duration,
        mut call: impl FnMut(Arc<Instance>) -> F,
    ) -> Result<T, Error> {
        let mut setbacks = Vec::<(Arc<Instance>, String)>::new();
        loop {
            let (rings, is_untried) =
                (self.bell.get(), |server: &&Arc<Instance>| setbacks.iter().all(|tried| tried.0 != **server));
            let next = self.resolver.state.lock().directory.order(self.id).iter().find(is_untried).cloned();
            match next {
                Some(server) => match call(server.clone()).await {
                    Ok(answer) => return Ok(answer),
                    Err(reason) => {
                        self.report_failure(&server);
                        setbacks.push((server, reason));
                    }
                },
                None if !setbacks.is_empty() => break,
                None if within::<R, _>(patience, self.bell.wait_until(|&now| now != rings)).await.is_some() => {}
                None => {
                    let Self { service, datacenter, .. } = self;
                    return Err(Error::Unavailable(format!("{service} has no healthy instance in {datacenter}")));
                }
            }
        }
        let setbacks: Vec<_> =
            setbacks.iter().map(|(server, reason)| format!("{}: {reason}", server.address)).collect();
        Err(Error::Unavailable(format!("cannot reach {} at {}", self.service, setbacks.join(", "))))
    }
}

impl<R: Runtime> Drop for Subscription<R> {
    fn drop(&mut self) {
        let state = &mut *self.resolver.state.lock();
        state.directory.unsubscribe(self.id);
        state.bells.remove(&self.id);
        if let Some(forgotten) = state.feeds.get_mut(&self.service).and_then(Feed::leave) {
            state.feeds.remove(&self.service);
            state.apply::<R>(forgotten);
        }
    }
}
