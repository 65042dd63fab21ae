//! The engine's state machine: the store, with its watches, ZooKeeper connections and login tokens.

use std::sync::Arc;

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use prost::Message;
use quorate_engine::fault::Fault;
use quorate_engine::machine::StateMachine;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::SnapshotFile;
use quorate_log::{LogIndex, MemberId};
use quorate_rt::signal::Signal;
use quorate_state::auth::tokens::Tokens;
use quorate_state::command::Response;
use quorate_state::error::{ApiError, StoreError};
use quorate_state::keys::{PostponedReads, ReadAllowance};
use quorate_state::proto::store::Command;
use quorate_state::proto::store::command::Action;
use quorate_state::store::{FrozenSections, ImageWriter};
use quorate_state::zookeeper::clients;
use quorate_state::{Store, watch};

use super::summary::Summary;
use crate::cluster::suspects::DivergedMembers;
use crate::consul::blocked::{BlockedQueries, DueQueries};
use crate::watch::table::WatchTable;
use crate::zookeeper::connection_table::ConnectionTable;

/// Compaction must free at least this much to make a snapshot worthwhile.
const FREED_BYTES_MIN: u64 = 512 << 10;
/// With more live watches than this, no write counts as quick to apply, since it might match them all.
const QUICK_WATCHES_MAX: usize = 2048;

/// The result of applying a command: its response, and the reads left to do after applying.
pub type Outcome = Result<(Response, PostponedReads), ApiError>;

/// The state machine that a member's engine replicates.
pub struct MemberState {
    store: Store,
    published: Published,
    read_allowance: ReadAllowance,
    /// The watches. They are reached only through the state, so they have always seen exactly what the store has.
    watch_table: Mutex<WatchTable>,
    /// The ZooKeeper connections. They are reached only through the state, so a reply never overtakes an event.
    connection_table: Mutex<ConnectionTable>,
    /// The blocked queries that the commands being applied have concerned.
    due_queries: DueQueries,
    /// The last mark for a comparison of members, and the store's sections as they were frozen at that mark.
    marked: Mutex<Option<(u64, FrozenSections)>>,
    freed_bytes_at_snapshot: u64,
    small_tree_bytes_max: u64,
    /// The newest protocol version whose commands this member knows.
    protocol: u32,
}

/// Data that the state machine keeps up to date for calls that must not wait for a command to be applied.
#[derive(Clone)]
pub struct Published {
    pub summary: Arc<Mutex<Summary>>,
    pub tokens: Arc<Mutex<Tokens>>,
    pub suspects: Arc<Signal<DivergedMembers>>,
    pub(crate) blocked_queries: BlockedQueries,
}

impl MemberState {
    pub(crate) fn new(
        watches: watch::Limits,
        znode_clients: clients::Limits,
        small_tree_bytes_max: u64,
        protocol: u32,
    ) -> (Self, Published) {
        let store = Store::default();
        let summary = Arc::new(Mutex::new(Summary::of(&store)));
        let (tokens, suspects, blocked_queries) = Default::default();
        let published = Published { summary, tokens, suspects, blocked_queries };
        let state = Self {
            published: published.clone(),
            read_allowance: ReadAllowance::default(),
            watch_table: Mutex::new(WatchTable::new(watches, &store)),
            connection_table: Mutex::new(ConnectionTable::new(znode_clients)),
            due_queries: DueQueries::default(),
            marked: Mutex::default(),
            store,
            freed_bytes_at_snapshot: 0,
            small_tree_bytes_max,
            protocol,
        };
        (state, published)
    }

    pub fn store(&self) -> &Store {
        &self.store
    }

    pub(crate) fn freed_bytes_since_snapshot(&self) -> u64 {
        self.store.keys().freed_bytes().saturating_sub(self.freed_bytes_at_snapshot)
    }

    pub fn watch_table(&self) -> MutexGuard<'_, WatchTable> {
        self.watch_table.lock()
    }

    pub(crate) fn connection_table(&self) -> MutexGuard<'_, ConnectionTable> {
        self.connection_table.lock()
    }

    pub(crate) fn take_marked(&self, mark: u64) -> Option<FrozenSections> {
        self.marked.lock().take_if(|(held, _)| *held == mark).map(|(_, image)| image)
    }

    pub fn tokens(&self) -> MutexGuard<'_, Tokens> {
        self.published.tokens.lock()
    }
}

impl StateMachine for MemberState {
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
            (Some(Action::Login(login)), Ok(_)) => self.published.tokens.lock().insert(login),
            (Some(Action::Alarm(_)), _) => {
                self.published.suspects.update(|suspects| suspects.follow(&self.store));
                if self.store.alarms().stops_all() {
                    self.connection_table.get_mut().clients.close_all();
                }
            }
            (Some(Action::MemberDiffers(differs)), _) => {
                self.published.suspects.update(|suspects| {
                    suspects.follow(&self.store);
                    suspects.processes.insert(MemberId(differs.member), differs.process);
                });
            }
            (Some(Action::ComparisonMark(mark)), _) => *self.marked.get_mut() = Some((*mark, self.store.mark())),
            _ => {}
        }
        self.connection_table.get_mut().clients.handle_updates(self.store.take_znode_updates(), self.store.znodes());
        self.published.blocked_queries.take_concerned(self.store.consul().changed_scopes(), &mut self.due_queries);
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
            Some(Action::Consul(consul)) => consul.is_quick(),
            Some(Action::Znodes(znodes)) => self
                .connection_table
                .try_lock()
                .is_some_and(|connection_table| connection_table.clients.is_quick(&znodes)),
            _ => false,
        };
        touches_one_key_at_a_time
            && self
                .watch_table
                .try_lock()
                .is_some_and(|watch_table| watch_table.watches.live_count() <= QUICK_WATCHES_MAX)
    }

    fn is_watched(&self) -> bool {
        self.watch_table.try_lock().is_none_or(|watch_table| watch_table.has_streams())
            || !self.published.blocked_queries.is_empty()
            || self
                .connection_table
                .try_lock()
                .is_none_or(|connection_table| !connection_table.clients.connections().is_empty())
    }

    fn begin_entry(&mut self, index: LogIndex, batch: &Bytes) {
        // Set for each entry, since loading a snapshot replaces the store.
        self.store.copy_znode_data_up_to(self.small_tree_bytes_max);
        self.store.set_entry(Some((index, batch.clone())));
    }

    fn entries_written(&mut self, entries: &[(LogIndex, Bytes)]) {
        self.store.relocate(entries);
    }

    fn spillable(&self, bytes_min: usize) -> Vec<Bytes> {
        self.store.view().history().spillable(bytes_min)
    }

    fn spilled(&mut self, pieces: &[Bytes], file: &Bytes) {
        self.store.spill(pieces, file);
    }

    fn finish_applying(&mut self) -> Result<(), Damage> {
        self.store.set_entry(None);
        (*self.published.summary.lock(), self.read_allowance) = (Summary::of(&self.store), ReadAllowance::default());
        self.connection_table.get_mut().wake_due();
        self.due_queries.wake();
        self.watch_table.get_mut().publish(&self.store)
    }

    /// Asks for a snapshot once compaction has freed half of the data.
    fn wants_snapshot(&self) -> bool {
        self.freed_bytes_since_snapshot() >= self.store.size_bytes().max(FREED_BYTES_MIN)
    }

    fn snapshot_bytes(&self) -> Option<u64> {
        Some(self.store.snapshot_bytes())
    }

    fn freeze(&mut self) -> ImageWriter {
        self.freed_bytes_at_snapshot = self.store.keys().freed_bytes();
        self.store.freeze()
    }

    fn snapshot_written(&mut self, frozen: ImageWriter, file: SnapshotFile) -> impl Send + 'static + use<> {
        self.store.rebase(frozen, file)
    }

    fn load(file: &SnapshotFile) -> Result<Store, Fault> {
        Ok(Store::load(file)?)
    }

    fn restore(&mut self, loaded: Store) -> impl Send + 'static + use<> {
        self.connection_table.get_mut().clients.close_all();
        self.connection_table.get_mut().wake_due();
        self.published.blocked_queries.wake_all();
        self.watch_table.get_mut().handle_restore(&loaded);
        *self.published.summary.lock() = Summary::of(&loaded);
        self.published.suspects.update(|suspects| suspects.follow(&loaded));
        self.freed_bytes_at_snapshot = loaded.keys().freed_bytes();
        std::mem::replace(&mut self.store, loaded)
    }
}
