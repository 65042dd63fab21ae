//! Keeps a resolver supplied with one service's instances, from the registry or from the member list.

use std::sync::{Arc, Weak};
use std::time::Duration;

use parking_lot::Mutex;
use quorate_log::membership::DEFAULT_DATACENTER;
use quorate_rt::Runtime;
use quorate_rt::signal::Signal;
use quorate_state::discovery::registry;
use quorate_state::discovery::registry::{Catalog, Change, Instance, MEMBERS_SERVICE};
use quorate_state::error::Code;
use quorate_state::methods;
use quorate_state::proto::mvcc::KeyValue;
use quorate_state::proto::own::MembersRequest;
use tracing::warn;

use super::State;
use crate::watch::mirror::Update;
use crate::{Client, Error, OwnedTask};

/// How often the member list is polled, since it has no key to watch.
const MEMBERS_INTERVAL: Duration = Duration::from_secs(2);

/// The outcome of first listing a service.
/// Once `Ok` it stays so, since the last known instances are used while the cluster is unreachable.
pub type Listing = Arc<Signal<Option<Result<(), Error>>>>;

/// Follows one service's instances for as long as the service has subscribers.
pub struct Feed {
    catalog: Catalog,
    listing: Listing,
    subscribers: usize,
    _following: OwnedTask,
}

impl Feed {
    pub fn start<R: Runtime>(client: Client<R>, service: &str, state: Weak<Mutex<State>>) -> Self {
        let listing = Listing::default();
        let mut sink = Sink { state, service: service.to_owned(), listing: listing.clone(), is_lost: false };
        let following = OwnedTask::spawn::<R>(async move {
            while sink.service == MEMBERS_SERVICE {
                let members = client.read(methods::MEMBERS, MembersRequest::default()).await;
                let instances =
                    members.map(|list| list.members.iter().filter_map(registry::instance_of).map(stored).collect());
                sink.take::<R>(instances.map_or_else(Update::Lost, Update::Listed));
                R::sleep(MEMBERS_INTERVAL).await;
            }
            let (key, range_end) = registry::keys_of(&sink.service);
            let mut mirror = client.mirror(key, range_end);
            loop {
                sink.take::<R>(mirror.next().await);
            }
        });
        Self { catalog: Catalog::default(), listing, subscribers: 0, _following: following }
    }

    pub fn join(&mut self) -> Listing {
        self.subscribers += 1;
        self.listing.clone()
    }

    /// Removes a subscriber. For the last one, returns the changes that remove all of the feed's instances.
    pub fn leave(&mut self) -> Option<Vec<Change>> {
        self.subscribers -= 1;
        (self.subscribers == 0).then(|| self.catalog.handle_list(&[]).0)
    }
}

fn stored(instance: Instance) -> KeyValue {
    KeyValue { key: registry::key_of(&instance), value: registry::value_of(&instance), ..KeyValue::default() }
}

struct Sink {
    state: Weak<Mutex<State>>,
    service: String,
    listing: Listing,
    is_lost: bool,
}

impl Sink {
    fn take<R: Runtime>(&mut self, update: Update) {
        let Some(state) = self.state.upgrade() else { return };
        let state = &mut *state.lock();
        // Another thread may have just replaced this feed.
        let is_ours = |feed: &&mut Feed| Arc::ptr_eq(&feed.listing, &self.listing);
        let Some(Feed { catalog, listing, .. }) = state.feeds.get_mut(&self.service).filter(is_ours) else { return };
        let was_lost = std::mem::replace(&mut self.is_lost, matches!(update, Update::Lost(_)));
        let (changes, unreadable) = match update {
            Update::Listed(kvs) => catalog.handle_list(&kvs),
            Update::Changed(kvs) => catalog.handle_changes(&kvs),
            Update::Lost(error) if listing.get() != Some(Ok(())) => {
                listing.update(|first| *first = Some(Err(error)));
                return;
            }
            Update::Lost(_) if was_lost => return,
            Update::Lost(error) => return warn!("keeping the last known instances of {}: {error}", self.service),
        };
        unreadable.iter().for_each(|record| warn!("{record}"));
        state.apply::<R>(changes);
        self.listing.update(|listing| *listing = Some(Ok(())));
    }
}

impl<R: Runtime> Client<R> {
    /// The datacenter of the member that answers. etcd has no datacenters, so it gets the default.
    pub async fn datacenter(&self) -> Result<String, Error> {
        let list = match self.read(methods::MEMBERS, MembersRequest { serializable: true }).await {
            Err(Error::Refused { code, .. }) if code == Code::Unimplemented as i32 => Default::default(),
            outcome => outcome?,
        };
        let answering = list.members.into_iter().find(|member| member.id == list.header.unwrap_or_default().member_id);
        Ok(answering.map_or_else(|| DEFAULT_DATACENTER.to_owned(), |member| member.datacenter))
    }
}
