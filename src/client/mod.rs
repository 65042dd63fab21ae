//! A client for keys, watches, leases, locks, elections and service discovery. It works with etcd too.
//!
//! It learns the members from the first one that answers, and fails over among them. A read is repeated until it
//! succeeds or times out. A write is repeated only when it provably had no effect, and otherwise ends in
//! [`Error::OutcomeUnknown`]. Everything here needs a tokio runtime.
//!
//! ```no_run
//! use quorate::client::{Client, Error, Keys};
//!
//! # async fn example() -> Result<(), Error> {
//! let client = Client::connect(["127.0.0.1:2379"]).await?;
//! let mut watch = client.watch(Keys::prefix("pets/")).await?;
//! client.put("pets/cat", "meow").await?;
//! assert_eq!(watch.next().await?[0].kv.value, "meow");
//! # Ok(())
//! # }
//! ```

#![warn(missing_docs)]

mod builder;
mod detector;
mod keys;
mod leases;
mod mesos;
mod resolver;
mod txn;

use quorate_host::runtime::Tokio;
#[doc(inline)]
pub use quorate_remote::Error;
#[doc(inline)]
pub use quorate_state::discovery::registry::Instance;
#[doc(inline)]
pub use quorate_state::locks::detector::Contender;
#[doc(inline)]
pub use quorate_state::locks::detector::Standing;
#[doc(inline)]
pub use quorate_state::zookeeper::master::Master;

pub use self::builder::ClientBuilder;
pub use self::detector::{Detector, Listener};
pub use self::keys::{Event, KeyValue, Keys, Listing, Query, Watch};
pub use self::leases::{Lease, Registration, Tenure};
pub use self::mesos::MesosBuilder;
pub use self::resolver::{Resolver, ResolverBuilder, Subscription};
pub use self::txn::{Condition, Operation, Txn, TxnOutcome};
#[doc(inline)]
pub use crate::grpc::client::channel::Channel;
#[doc(inline)]
pub use crate::grpc::client::channel::ResponseBody;

/// A handle to a cluster. Clones share its connections.
#[derive(Clone)]
pub struct Client(#[doc(hidden)] pub quorate_remote::Client<Tokio>);

impl Client {
    #[doc(hidden)]
    pub fn into_remote(self) -> quorate_remote::Client<Tokio> {
        self.0
    }

    /// Connects without TLS or a login. An endpoint is a URL, or `host:port`.
    pub async fn connect(endpoints: impl IntoIterator<Item: Into<String>>) -> Result<Self, Error> {
        Self::builder(endpoints).connect().await
    }

    /// Returns a builder, for a client that needs TLS, a login or other timeouts.
    pub fn builder(endpoints: impl IntoIterator<Item: Into<String>>) -> ClientBuilder {
        ClientBuilder::new(endpoints.into_iter().map(Into::into).collect())
    }

    /// Returns the given endpoints and those learnt from the cluster, in the order in which they would be tried.
    pub fn endpoints(&self) -> Vec<String> {
        self.0.servers().iter().map(ToString::to_string).collect()
    }

    /// Returns the datacenter of the member that answers. etcd has no datacenters, and counts as `dc1`.
    pub async fn datacenter(&self) -> Result<String, Error> {
        self.0.datacenter().await
    }
}

macro_rules! opaque_debug {
    ($($name:ident),*) => {$(
        impl std::fmt::Debug for $name {
            fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                formatter.debug_struct(stringify!($name)).finish_non_exhaustive()
            }
        }
    )*};
}
opaque_debug!(Client, ClientBuilder, Watch, Lease, Tenure, Registration, Detector, Listener, MesosBuilder);
opaque_debug!(Resolver, ResolverBuilder, Subscription, Channel, ResponseBody);
