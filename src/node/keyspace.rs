//! The store, with its watches, its ZooKeeper connections and the tokens of its logins, as the engine's state machine.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::task::Waker;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;

use super::Config;
use super::audit::Suspects;
use super::summary::Summary;
use super::zookeeper::ConnectionTable;
use crate::core::damage::Damage;
use crate::core::error::{ApiError, StoreError};
use crate::core::proto::etcd::{WatchRequest, watch_request::RequestUnion};
use crate::core::proto::store::{Command, Identity, command::Action};
use crate::core::proto::znode::command::Kind;
use crate::core::snapshot::{SnapshotFile, SnapshotWriter};
use crate::core::store::auth::Right;
use crate::core::store::{ImageWriter, Postponed, ReadAllowance, Response, Store};
use crate::core::tokens::Tokens;
use crate::core::watch::{StreamId, Watches};
use crate::core::znode::clients::Clients;
use crate::core::znode::image::Image;
use crate::engine::fault::Fault;
use crate::engine::machine::{Frozen, StateMachine};
use crate::engine::signal::Signal;

/// Less than this is not worth a snapshot.
const FREED_BYTES_MIN: u64 = 1 << 20;
/// Any write might match them all.
const QUICK_WATCHES_MAX: usize = 2048;

pub type Outcome = Result<(Response, Postponed), ApiError>;

pub struct Keyspace {
    store: Store,
    pub(super) summary: Arc<Mutex<Summary>>,
    read_allowance: ReadAllowance,
    /// Reached only through the state, so it has always seen exactly what the store has.
    watching: Mutex<Watching>,
    /// Reached only through the state, so a reply never overtakes an event.
    connection_table: Mutex<ConnectionTable>,
    pub(super) tokens: Arc<Mutex<Tokens>>,
    /// The znodes and sessions as of the last mark for a comparison.
    marked: Mutex<Option<(u64, Image)>>,
    pub(super) suspects: Arc<Signal<Suspects>>,
    freed_bytes_at_snapshot: u64,
    /// The newest version whose commands it knows.
    protocol: u32,
}

pub struct Watching {
    pub watches: Watches,
    /// The streams that wait for events.
    pub idle: BTreeMap<StreamId, Waker>,
    owners: BTreeMap<StreamId, Identity>,
    /// The edition of the rights that every watch has been held against.
    reviewed: (u64, bool),
}

impl Watching {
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

    /// Cancels the watches that have lost their right. It comes before they are shown any newer state.
    fn review(&mut self, store: &Store) {
        if std::mem::replace(&mut self.reviewed, store.auth().edition()) == self.reviewed {
            return;
        }
        for (&id, owner) in &self.owners {
            let access = store.access(owner);
            if self
                .watches
                .review(id, store.view(), |keys| access.as_ref().map_err(Clone::clone)?.check_keys(Right::Read, keys))
            {
                self.idle.remove(&id).into_iter().for_each(Waker::wake);
            }
        }
    }
}

impl Keyspace {
    pub(super) fn new(config: &Config, protocol: u32) -> Self {
        let store = Store::default();
        let (watches, reviewed) = (Watches::new(config.watch, store.view()), store.auth().edition());
        let watching = Watching { watches, idle: BTreeMap::new(), owners: BTreeMap::new(), reviewed };
        let (mut connection_table, tokens, marked): (Mutex<ConnectionTable>, _, _) = Default::default();
        connection_table.get_mut().clients = Clients::new(config.znode_clients);
        Self {
            summary: Arc::new(Mutex::new(Summary::of(&store))),
            store,
            read_allowance: ReadAllowance::default(),
            watching: Mutex::new(watching),
            connection_table,
            tokens,
            marked,
            suspects: Arc::default(),
            freed_bytes_at_snapshot: 0,
            protocol,
        }
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub(super) fn freed_bytes_since_snapshot(&self) -> u64 {
        self.store.freed_bytes().saturating_sub(self.freed_bytes_at_snapshot)
    }

    pub fn watching(&self) -> MutexGuard<'_, Watching> {
        self.watching.lock()
    }

    pub(super) fn connection_table(&self) -> MutexGuard<'_, ConnectionTable> {
        self.connection_table.lock()
    }

    pub(super) fn take_marked(&self, mark: u64) -> Option<Image> {
        self.marked.lock().take_if(|(held, _)| *held == mark).map(|(_, image)| image)
    }

    pub fn tokens(&self) -> MutexGuard<'_, Tokens> {
        self.tokens.lock()
    }
}

impl StateMachine for Keyspace {
    type Outcome = Outcome;
    type Frozen = ImageWriter;
    type Loaded = Store;

    fn apply(&mut self, command: Bytes, answered: bool) -> Result<Self::Outcome, Fault> {
        let command = Command::decode(command).unwrap_or_default();
        if !command.is_known_to(self.protocol) {
            return Err(Fault::UnknownCommand);
        }
        let (outcome, reads) = self.store.apply_within(&command, answered, &mut self.read_allowance);
        match (&command.action, &outcome) {
            (Some(Action::Login(login)), Ok(_)) => self.tokens.lock().insert(login),
            (Some(Action::Alarm(_)), _) => {
                self.suspects.update(|suspects| suspects.follow(&self.store));
                if self.store.alarms().stops_all() {
                    self.connection_table.get_mut().clients.close_all();
                }
            }
            (Some(Action::MemberDiffers(differs)), _) => {
                self.suspects.update(|suspects| {
                    suspects.follow(&self.store);
                    suspects.processes.insert(differs.member, differs.process);
                });
            }
            // It is refused while CORRUPT stops all members, and that is when a comparison is needed most.
            (Some(Action::Znodes(znodes)), _) if let Some(Kind::AuditMark(mark)) = znodes.kind => {
                *self.marked.get_mut() = Some((mark, self.store.znodes().freeze()));
            }
            _ => {}
        }
        self.connection_table.get_mut().clients.handle_news(self.store.take_znode_news(), self.store.znodes());
        match outcome {
            Ok(response) => Ok(Ok((response, reads))),
            Err(StoreError::Refused(refusal)) => Ok(Err(refusal)),
            Err(StoreError::Damaged(damage)) => Err(damage.into()),
        }
    }

    fn skip_command(wall_clock_ms: u64) -> Option<Bytes> {
        Some(Command::skip(wall_clock_ms).encode_to_vec().into())
    }

    fn is_quick(&self, command: Bytes) -> bool {
        let touches_one_key_at_a_time = match Command::decode(command).unwrap_or_default().action {
            Some(Action::Put(_) | Action::LeaseRenew(_)) => true,
            Some(Action::DeleteRange(delete)) => delete.range_end.is_empty(),
            Some(Action::Txn(txn)) => txn.names_single_keys(),
            Some(Action::Znodes(znodes)) => self
                .connection_table
                .try_lock()
                .is_some_and(|connection_table| connection_table.clients.is_quick(&znodes)),
            _ => false,
        };
        touches_one_key_at_a_time
            && self.watching.try_lock().is_some_and(|watching| watching.watches.live_count() <= QUICK_WATCHES_MAX)
    }

    fn is_watched(&self) -> bool {
        self.watching.try_lock().is_none_or(|watching| !watching.owners.is_empty())
            || self
                .connection_table
                .try_lock()
                .is_none_or(|connection_table| !connection_table.clients.connections().is_empty())
    }

    fn finish_applying(&mut self) -> Result<(), Damage> {
        (*self.summary.lock(), self.read_allowance) = (Summary::of(&self.store), ReadAllowance::default());
        self.connection_table.get_mut().wake_due();
        self.watching.get_mut().review(&self.store);
        let Watching { watches, idle, .. } = self.watching.get_mut();
        watches.publish(self.store.view())?.iter().filter_map(|stream| idle.remove(stream)).for_each(Waker::wake);
        Ok(())
    }

    /// Compaction has freed half of the data.
    fn wants_snapshot(&self) -> bool {
        self.freed_bytes_since_snapshot() >= self.store.size_bytes().max(FREED_BYTES_MIN)
    }

    fn snapshot_bytes(&self) -> Option<u64> {
        Some(self.store.snapshot_bytes())
    }

    fn freeze(&mut self) -> ImageWriter {
        self.freed_bytes_at_snapshot = self.store.freed_bytes();
        self.store.freeze()
    }

    fn snapshot_written(&mut self, frozen: ImageWriter, file: SnapshotFile) -> impl Send + 'static + use<> {
        let (archive, frozen_view) = frozen.into_archive(file);
        (self.store.rebase(archive), frozen_view)
    }

    fn load(file: &SnapshotFile) -> Result<Store, Fault> {
        Ok(Store::load(file)?)
    }

    fn restore(&mut self, loaded: Store) -> impl Send + 'static + use<> {
        self.connection_table.get_mut().clients.close_all();
        self.connection_table.get_mut().wake_due();
        self.watching.get_mut().review(&loaded);
        let Watching { watches, idle, .. } = self.watching.get_mut();
        watches.handle_restore(loaded.view());
        std::mem::take(idle).into_values().for_each(Waker::wake);
        *self.summary.lock() = Summary::of(&loaded);
        self.suspects.update(|suspects| suspects.follow(&loaded));
        self.freed_bytes_at_snapshot = loaded.freed_bytes();
        std::mem::replace(&mut self.store, loaded)
    }
}

impl Frozen for ImageWriter {
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        ImageWriter::write_more(self, out)
    }
}
