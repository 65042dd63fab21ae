//! Keeps a directory of servers up to date, and wakes its subscribers.

mod feed;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_state::discovery::registry;
use quorate_state::discovery::registry::{Change, Instance, names};
use quorate_state::discovery::resolver::blame::CallOutcome;
use quorate_state::discovery::resolver::{Directory, SubscriberId};

use self::feed::Feed;
use crate::link::Failure;
use crate::{Client, Error, OwnedTask};

/// How long a call waits for a service that has no healthy instance.
const NO_INSTANCE_WAIT: Duration = Duration::from_secs(5);
/// How long a call that has found no instance asks whether a link is the cause.
const LINK_QUERY_TIMEOUT: Duration = Duration::from_secs(1);

/// A resolver's settings for fallback and rebalancing.
#[derive(Clone, Debug)]
pub struct Policy {
    /// The datacenters to use, in this order, while a subscriber's own has no healthy server.
    pub fallback: Vec<String>,
    /// The minimum time between rebalances, or `None` to never rebalance.
    pub rebalance_interval: Option<Duration>,
    /// How many clients share the servers. More clients lengthen the time between rebalances.
    pub cluster_size: u64,
}

impl Default for Policy {
    fn default() -> Self {
        Self { fallback: Vec::new(), rebalance_interval: Some(Duration::from_secs(120)), cluster_size: 0 }
    }
}

/// Resolves service names to their healthy instances, and keeps the answers up to date.
#[derive(Clone)]
pub struct Resolver<R> {
    /// The client that reads the registry. With `None`, the resolver knows only the instances passed to `add`.
    client: Option<Client<R>>,
    policy: Arc<Policy>,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    directory: Directory,
    /// For each subscriber, a count of the changes to its order of servers.
    change_signals: BTreeMap<SubscriberId, Arc<Signal<u64>>>,
    /// The feed of each service that has subscribers.
    feeds: BTreeMap<String, Feed>,
    timer: Option<OwnedTask>,
}

impl State {
    fn change(&mut self, change: impl FnOnce(&mut Directory) -> Vec<SubscriberId>) {
        let told = change(&mut self.directory);
        told.iter()
            .filter_map(|id| self.change_signals.get(id))
            .for_each(|changes| _ = changes.update(|change_count| *change_count += 1));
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
        let (changes, state) = (Arc::<Signal<u64>>::default(), &mut *self.state.lock());
        let id = state.directory.subscribe(service, &datacenters, &mut R::random);
        state.change_signals.insert(id, changes.clone());
        let listing = self.client.as_ref().map(|client| {
            let start = || Feed::start(client.clone(), service, Arc::downgrade(&self.state));
            state.feeds.entry(service.to_owned()).or_insert_with(start).join()
        });
        if let Some(least) = self.policy.rebalance_interval {
            let timer = rebalance_for_ever::<R>(Arc::downgrade(&self.state), least, self.policy.cluster_size);
            state.timer.get_or_insert_with(|| OwnedTask::spawn::<R>(timer));
        }
        let (service, datacenter) = (service.to_owned(), datacenter.to_owned());
        Ok(Subscription { resolver: self.clone(), service, datacenter, id, changes, changes_seen: 0, listing })
    }
}

async fn rebalance_for_ever<R: Runtime>(state: Weak<Mutex<State>>, least: Duration, clients: u64) {
    let interval = |state: Arc<Mutex<State>>| state.lock().directory.rebalance_interval(least, clients, &mut R::random);
    while let Some(interval) = state.upgrade().map(interval) {
        R::sleep(interval).await;
        state.upgrade().inspect(|state| state.lock().change(|directory| directory.rebalance(None, &mut R::random)));
    }
}

/// A subscription to one service. Each subscription has its own order of the servers.
pub struct Subscription<R: Runtime> {
    resolver: Resolver<R>,
    service: String,
    datacenter: String,
    id: SubscriberId,
    changes: Arc<Signal<u64>>,
    changes_seen: u64,
    listing: Option<feed::Listing>,
}

impl<R: Runtime> Subscription<R> {
    /// The healthy servers in this subscription's order, the preferred one first.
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
        self.changes_seen = self.changes.get();
        Ok(())
    }

    /// How old the cluster's copy of the servers is, if they are in a linked datacenter. With no servers, this fails if
    /// the subscription's own datacenter is a linked one that has no usable copy.
    pub async fn age(&self) -> Result<Option<Duration>, Error> {
        let Some(client) = &self.resolver.client else { return Ok(None) };
        client.age_of(self.preferred().as_ref().map_or(&self.datacenter, |server| &server.datacenter)).await
    }

    /// Waits until the order of servers changes. Several changes since the last call count as one.
    pub async fn changed(&mut self) {
        let heard = self.changes_seen;
        self.changes_seen =
            self.changes.wait_for(|&change_count| (change_count != heard).then_some(change_count)).await;
    }

    pub fn report_failure(&self, server: &Instance) {
        self.resolver.state.lock().change(|directory| directory.handle_failure(self.id, server));
    }

    /// Reports how a call to `server` ended. If the server is to blame, later calls go to another instance.
    pub fn report(&self, server: &Instance, end: CallOutcome) {
        if end.blames_instance() {
            self.report_failure(server);
        }
    }

    /// Makes one call, trying each instance in turn until one may have received it. The caller [reports](Self::report)
    /// how an answered call ends.
    ///
    /// `attempt` fails at once if the call cannot be made again. If there is no instance, this waits a while for one.
    pub async fn call<T, F: Future<Output = Result<T, Failure>>>(
        &self,
        timeout: Duration,
        mut attempt: impl FnMut(Arc<Instance>) -> Result<F, String>,
    ) -> Result<(Arc<Instance>, T), CallError> {
        let (deadline, mut failures) = (R::now().saturating_add(timeout), Vec::new());
        loop {
            let server = unless(R::sleep_until(deadline), self.next_untried(&failures)).await;
            let server = server.ok_or(CallError::TimedOut)?.map_err(CallError::Unavailable)?;
            let call = attempt(server.clone()).map_err(CallError::Unavailable)?;
            let (end, reason) = match unless(R::sleep_until(deadline), call).await {
                Some(Ok(answer)) => return Ok((server, answer)),
                Some(Err(Failure::NotSent(reason))) => (CallOutcome::NotSent, reason),
                Some(Err(failure)) => (CallOutcome::Broken, failure.to_string()),
                None => (CallOutcome::TimedOut, String::new()),
            };
            self.report(&server, end);
            match end {
                _ if end.allows_another_try() => failures.push((server, reason)),
                CallOutcome::TimedOut => return Err(CallError::TimedOut),
                _ => return Err(CallError::Unavailable(format!("{}: {reason}", server.address))),
            }
        }
    }

    async fn next_untried(&self, failures: &[(Arc<Instance>, String)]) -> Result<Arc<Instance>, String> {
        let (Self { service, datacenter, .. }, is_untried) =
            (self, |server: &&Arc<Instance>| failures.iter().all(|(tried, _)| tried != *server));
        loop {
            let change_count = self.changes.get();
            if let Some(server) = self.resolver.state.lock().directory.order(self.id).iter().find(is_untried) {
                return Ok(server.clone());
            } else if !failures.is_empty() {
                let reasons =
                    Vec::from_iter(failures.iter().map(|(server, reason)| format!("{}: {reason}", server.address)));
                return Err(format!("cannot reach {service} at {}", reasons.join(", ")));
            }
            let changed = within::<R, _>(NO_INSTANCE_WAIT, self.changes.wait_until(|&now| now != change_count)).await;
            if changed.is_none() {
                return Err(match within::<R, _>(LINK_QUERY_TIMEOUT, self.age()).await {
                    Some(Err(error)) => format!("cannot find {service} in {datacenter}: {error}"),
                    _ => format!("{service} has no healthy instance in {datacenter}"),
                });
            }
        }
    }
}

#[derive(Debug)]
pub enum CallError {
    TimedOut,
    Unavailable(String),
}

impl<R: Runtime> Drop for Subscription<R> {
    fn drop(&mut self) {
        let state = &mut *self.resolver.state.lock();
        state.directory.unsubscribe(self.id);
        state.change_signals.remove(&self.id);
        if let Some(forgotten) = state.feeds.get_mut(&self.service).and_then(Feed::leave) {
            state.feeds.remove(&self.service);
            state.apply::<R>(forgotten);
        }
    }
}
