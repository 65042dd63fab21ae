//! Whoever can write to a cluster can run commands on its hosts, so an agent first looks at who can.

use tracing::warn;

use crate::core::methods;
use crate::core::proto::etcd::{MemberListRequest, TxnRequest};
use crate::core::requests::{modified_at, one_key, write};
use crate::core::roster::is_local;
use crate::core::services::keys::{self, LOCK, SERVICES};
use crate::core::services::records::mark;
use crate::engine::env::Runtime;
use crate::remote::{Client, Error, Pace};

const OPEN: &str = "the cluster is neither on loopback nor authenticated, so whoever reaches it could run commands on this \
    host; turn on auth there and give --user or --cert, or give --allow-unauthenticated";

impl<R: Runtime> Client<R> {
    /// A cluster that would let such an agent in lets anyone in, so there is no need to ask it.
    pub fn vet_without_credentials(&self) -> Result<(), Error> {
        if self.servers().iter().all(is_local) { Ok(()) } else { Err(Error::Invalid(OPEN.to_owned())) }
    }

    /// Waits for the cluster, and returns the datacenter of the member that answers. `stranger` has no credentials.
    pub async fn vet_for_agent(&self, stranger: Option<&Self>) -> Result<String, Error> {
        let (mut pace, mut has_warned) = (Pace::default(), false);
        loop {
            match pace.after::<R, _>(self.vet(stranger)).await {
                Err(error) if error.is_passing() && std::mem::replace(&mut has_warned, true) => {}
                Err(error) if error.is_passing() => warn!("waiting for the cluster: {error}"),
                outcome => return outcome,
            }
        }
    }

    async fn vet(&self, stranger: Option<&Self>) -> Result<String, Error> {
        let members = self.read(methods::MEMBER_LIST, MemberListRequest::default()).await?.members;
        let advertised = members.iter().flat_map(|member| &member.client_ur_ls).filter_map(|url| url.parse().ok());
        let is_on_loopback = advertised.chain(self.servers()).all(|url| is_local(&url));
        self.read(methods::RANGE, one_key(LOCK.into())).await?;
        match if let Some(stranger) = stranger {
            Some(stranger.read(methods::RANGE, one_key(LOCK.into())).await)
        } else {
            None
        } {
            Some(Ok(_)) if !is_on_loopback => return Err(Error::Invalid(OPEN.to_owned())),
            Some(Err(Error::Refused { .. })) if self.may_write_specs().await => {
                warn!(
                    "this agent's user may write specs, so whoever gets its credentials can run commands on every host"
                );
            }
            // Only a port with TLS can turn a stranger away at the door.
            Some(Err(error)) if error.is_passing() && !is_on_loopback && !self.servers().iter().all(|url| url.tls) => {
                return Err(error);
            }
            _ => {}
        }
        // With the read before, this shows that the cluster was there for the stranger to reach.
        self.read(methods::RANGE, one_key(LOCK.into())).await?;
        self.datacenter().await
    }

    /// Rights are checked for the branch that is not taken too.
    async fn may_write_specs(&self) -> bool {
        let success = vec![write(keys::named(SERVICES, "any"), Some(mark()), 0)];
        let txn = TxnRequest { compare: vec![modified_at(LOCK.into(), -1)], success, failure: Vec::new() };
        self.write(methods::TXN, txn).await.is_ok()
    }
}
