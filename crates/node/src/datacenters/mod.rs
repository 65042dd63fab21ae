//! Links to other clusters: adding and removing them, and the two ends of the stream that carries a registry.

mod ages;
mod feed;
mod follower;
mod leading;
mod management;
mod transport;

use std::sync::Arc;

use parking_lot::Mutex;
use quorate_rt::Runtime;
use quorate_state::datacenters::contacts::Contacts;
use quorate_state::datacenters::links;
use quorate_state::proto::own::ClusterDescription;

pub use self::transport::{LinkResponses, LinkTransport};
use crate::auth::logins::Logins;
use crate::member::Member;
use crate::member::proposer::Proposer;
use crate::watch::WatchService;

/// The calls behind `quorate datacenter`, and those between linked clusters.
#[derive(Clone)]
pub struct Datacenters<R: Runtime> {
    pub(crate) member: Arc<Member<R>>,
    pub(crate) logins: Arc<Logins<R>>,
    pub(crate) proposer: Arc<Proposer<R>>,
    pub(crate) watches: WatchService<R>,
    pub(crate) transport: Option<Arc<dyn LinkTransport>>,
    pub(crate) contacts: Arc<Mutex<Contacts>>,
}

impl<R: Runtime> Datacenters<R> {
    /// Starts the background tasks, if this member can reach other clusters.
    pub(crate) fn start_tasks(&self) {
        if let Some(transport) = &self.transport {
            let halt = self.member.engine().halt();
            halt.spawn::<R>(leading::run(self.clone(), transport.clone()));
            halt.spawn::<R>(self.clone().keep_asking_leader());
        }
    }

    /// This cluster's datacenters and client URLs.
    pub(crate) fn description(&self) -> ClusterDescription {
        links::describe(&self.member.members_with_datacenters())
    }
}
