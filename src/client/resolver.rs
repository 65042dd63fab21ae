//! Finding the instances of services.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use quorate_host::runtime::Tokio;
use quorate_host::tls::{ClientTlsSettings, Connector, KeyPair, Trust};
use quorate_remote::discovery::resolver;
use quorate_remote::discovery::resolver::Policy;
use quorate_state::discovery::resolver::target;
use quorate_state::discovery::resolver::target::DEFAULT_SCHEME;

use super::{Channel, Client, Error, Instance};

/// The settings of a [`Resolver`].
#[derive(Clone)]
#[must_use]
pub struct ResolverBuilder {
    client: Option<Client>,
    policy: Policy,
    scheme: String,
    tls: Option<ClientTlsSettings>,
}

impl ResolverBuilder {
    /// Feeds the resolver from this cluster's registry. While the cluster is unreachable, it keeps the last answer.
    pub fn registry(self, client: &Client) -> Self {
        Self { client: Some(client.clone()), ..self }
    }

    /// Sets the datacenters to use, in this order, while a subscriber's own has no healthy instance.
    pub fn fallback(mut self, datacenters: impl IntoIterator<Item: Into<String>>) -> Self {
        self.policy.fallback = datacenters.into_iter().map(Into::into).collect();
        self
    }

    /// Sets the least time between rebalancings; the actual time is up to 50% longer. The default is 2 minutes, and
    /// `None` means never.
    pub fn rebalance_interval(mut self, least: Option<Duration>) -> Self {
        self.policy.rebalance_interval = least;
        self
    }

    /// Sets how many clients share the servers. Rebalancing slows so that at most 64 a second move to each server.
    pub fn cluster_size(mut self, clients: u64) -> Self {
        self.policy.cluster_size = clients;
        self
    }

    /// Sets the URL scheme of channel targets, which is `quorate` by default.
    pub fn scheme(self, scheme: impl Into<String>) -> Self {
        Self { scheme: scheme.into(), ..self }
    }

    /// Makes channels use TLS, and verify each instance's TLS name against the system's CAs.
    pub fn tls(mut self) -> Self {
        self.tls.get_or_insert_default();
        self
    }

    /// Makes channels use TLS, and verify each instance's TLS name against the CAs in this PEM file.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.tls.get_or_insert_default().trust = Trust::CaFile(path.into());
        self
    }

    /// Makes channels use TLS, and present this client certificate and key.
    pub fn identity(mut self, cert_file: impl Into<PathBuf>, key_file: impl Into<PathBuf>) -> Self {
        self.tls.get_or_insert_default().identity =
            Some(KeyPair { cert_file: cert_file.into(), key_file: key_file.into() });
        self
    }

    /// Builds the resolver. It does nothing until the first subscription.
    pub fn build(self) -> Result<Resolver, Error> {
        Ok(Resolver {
            inner: resolver::Resolver::new(self.client.map(|client| client.0), self.policy)?,
            tls: self.tls.map(Connector::new).transpose().map_err(|bad| Error::Invalid(bad.to_string()))?,
            scheme: self.scheme,
        })
    }
}

/// Resolves services to their instances. It knows the registered instances of the services that have subscribers, and
/// any that are [added](Self::add) directly. Clones share this state.
#[derive(Clone)]
pub struct Resolver {
    inner: resolver::Resolver<Tokio>,
    scheme: String,
    tls: Option<Arc<Connector>>,
}

impl Client {
    /// Returns a resolver with the default settings, fed by this cluster's registry.
    pub fn resolver(&self) -> Resolver {
        Resolver::builder().registry(self).build().expect("the defaults are sound")
    }
}

impl Resolver {
    /// Returns a builder. Without a [`registry`](ResolverBuilder::registry), the resolver knows only the instances that
    /// are [added](Self::add).
    pub fn builder() -> ResolverBuilder {
        ResolverBuilder { client: None, policy: Policy::default(), scheme: DEFAULT_SCHEME.to_owned(), tls: None }
    }

    /// Adds an instance to this resolver, replacing any with the same service, datacenter and id.
    pub fn add(&self, instance: Instance) -> Result<(), Error> {
        self.inner.add(instance)
    }

    /// Removes the instance with the same service, datacenter and id from this resolver.
    pub fn remove(&self, instance: &Instance) {
        self.inner.remove(instance.clone());
    }

    /// Returns the known instances of `service` in all datacenters, healthy or not.
    pub fn instances(&self, service: &str) -> Vec<Arc<Instance>> {
        self.inner.instances(service)
    }

    /// Returns the instance of `service` at `address` in `datacenter`, healthy or not.
    pub fn lookup(&self, service: &str, datacenter: &str, address: &str) -> Option<Arc<Instance>> {
        self.inner.at_address(service, datacenter, address)
    }

    /// Gives a new random order to each subscription and channel that uses this datacenter.
    pub fn rebalance(&self, datacenter: &str) {
        self.inner.rebalance(datacenter);
    }

    /// Subscribes to the healthy instances of a service, and returns once the registry has been read. A service that
    /// has no instance yet is not an error. A linked datacenter that has no usable copy is, unless a fallback has an
    /// instance.
    pub async fn subscribe(&self, service: &str, datacenter: &str) -> Result<Subscription, Error> {
        let mut subscription = self.inner.subscribe(service, datacenter)?;
        subscription.ready().await?;
        if subscription.preferred().is_none() {
            subscription.age().await?;
        }
        Ok(Subscription(subscription))
    }

    /// Returns a channel for a tonic client. `target` has the form `quorate://service.datacenter`.
    pub async fn channel(&self, target: &str) -> Result<Channel, Error> {
        let (service, datacenter) = target::parse(target, &self.scheme)?;
        Ok(Channel::new(self.subscribe(service, datacenter).await?.0, self.tls.clone()))
    }
}

/// The healthy instances of one service in one datacenter. Each subscription has its own order of preference.
pub struct Subscription(resolver::Subscription<Tokio>);

impl Subscription {
    /// Returns the instance to use. It stays the same until it fails or leaves, or the datacenter is rebalanced.
    pub fn preferred(&self) -> Option<Arc<Instance>> {
        self.0.preferred()
    }

    /// Returns the preferred instance, followed by those to fail over to.
    pub fn servers(&self) -> Vec<Arc<Instance>> {
        self.0.servers()
    }

    /// Resolves when [`servers`](Self::servers) has changed since this method last resolved.
    pub async fn changed(&mut self) {
        self.0.changed().await;
    }

    /// Asks the cluster how old its copy of these servers is. It is `None` unless they are in a linked datacenter. If
    /// there are no servers because the link has been down for too long, this fails with [`Error::Unavailable`].
    pub async fn age(&self) -> Result<Option<Duration>, Error> {
        self.0.age().await
    }

    /// Reports that `server` has failed, which moves it to the back of this subscription's order.
    pub fn report_failure(&self, server: &Instance) {
        self.0.report_failure(server);
    }
}
