//! A member's watch streams, each with its owner's identity and its waker.

use std::collections::BTreeMap;
use std::task::Waker;

use quorate_log::storage::damage::Damage;
use quorate_state::Store;
use quorate_state::auth::Right;
use quorate_state::proto::etcd::WatchRequest;
use quorate_state::proto::etcd::watch_request::RequestUnion;
use quorate_state::proto::store::Identity;
use quorate_state::watch::{Limits, StreamId, Watches};

pub struct WatchTable {
    pub watches: Watches,
    /// The wakers of the streams that wait for events.
    pub idle: BTreeMap<StreamId, Waker>,
    owners: BTreeMap<StreamId, Identity>,
    /// The auth state, as `Auth::change_stamp` gives it, against which all watches were last checked.
    reviewed: (u64, bool),
}

impl WatchTable {
    pub fn new(limits: Limits, store: &Store) -> Self {
        let (watches, reviewed) = (Watches::new(limits, store.view()), store.auth().change_stamp());
        Self { watches, idle: BTreeMap::new(), owners: BTreeMap::new(), reviewed }
    }

    pub fn has_streams(&self) -> bool {
        !self.owners.is_empty()
    }

    /// Pushes what has just been applied to the live watches.
    pub fn publish(&mut self, store: &Store) -> Result<(), Damage> {
        self.cancel_unauthorized(store);
        self.watches.publish(store.view())?.iter().filter_map(|stream| self.idle.remove(stream)).for_each(Waker::wake);
        Ok(())
    }

    /// Prepares the watches for `loaded`, the snapshot that is about to replace the state.
    pub fn handle_restore(&mut self, loaded: &Store) {
        self.cancel_unauthorized(loaded);
        self.watches.handle_restore(loaded.view());
        std::mem::take(&mut self.idle).into_values().for_each(Waker::wake);
    }

    pub fn open(&mut self, owner: Identity) -> StreamId {
        let id = self.watches.open();
        self.owners.insert(id, owner);
        id
    }

    pub fn close(&mut self, id: StreamId) -> Option<Waker> {
        self.watches.close(id);
        self.owners.remove(&id);
        self.idle.remove(&id)
    }

    pub fn handle_request(&mut self, id: StreamId, request: WatchRequest, store: &Store) {
        let Some(owner) = self.owners.get(&id) else { return };
        if let Some(RequestUnion::CreateRequest(create)) = &request.request_union
            && let Err(refusal) = store.access(owner).and_then(|access| access.check_keys(Right::Read, create.keys()))
        {
            return self.watches.refuse(id, &refusal, store.view());
        }
        self.watches.handle_request(id, request, store.view());
    }

    /// Cancels the watches whose owners have lost permission. It must run before they are shown any newer state.
    fn cancel_unauthorized(&mut self, store: &Store) {
        if std::mem::replace(&mut self.reviewed, store.auth().change_stamp()) == self.reviewed {
            return;
        }
        for (&id, owner) in &self.owners {
            let access = store.access(owner);
            if self.watches.cancel_unauthorized(id, store.view(), |keys| {
                access.as_ref().map_err(Clone::clone)?.check_keys(Right::Read, keys)
            }) {
                self.idle.remove(&id).into_iter().for_each(Waker::wake);
            }
        }
    }
}
