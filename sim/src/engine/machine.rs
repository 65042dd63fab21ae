//! A state machine whose state is its last command. That command says how large the state's snapshot is.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::FutureExt;
use prost::Message;
use quorate_engine::Engine;
use quorate_engine::config::Config;
use quorate_engine::fault::Fault;
use quorate_engine::machine::{Frozen, StateMachine};
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};
use quorate_rt::{Disk, Transport};

use crate::cluster::{Launched, MemberProcess};
use crate::env::runtime::{Sim, is_blocking};

/// The padding in each block of a snapshot.
pub const BLOCK_BYTES: u64 = 1000;

pub type SizedEngine = Engine<Sim, SizedState>;

/// A command, and also a block of a snapshot.
#[derive(Clone, Message)]
pub struct Command {
    #[prost(uint64, tag = "1")]
    pub state_bytes: u64,
    #[prost(bool, tag = "2")]
    pub is_slow: bool,
    #[prost(bool, tag = "3")]
    pub wants_snapshot: bool,
    /// The machine gives no estimate of its snapshot's size.
    #[prost(bool, tag = "4")]
    pub hides_size: bool,
    #[prost(bytes = "vec", tag = "5")]
    pub padding: Vec<u8>,
}

impl Command {
    pub fn new(state_bytes: u64, padding_bytes: u64) -> Self {
        Self { state_bytes, padding: vec![1; padding_bytes as usize], ..Self::default() }
    }
}

#[derive(Default)]
pub struct SizedState {
    last: Command,
    pub is_watched: AtomicBool,
    /// How many commands were applied on the engine's own thread.
    pub applied_inline: usize,
    pub times_frozen: usize,
}

/// The size that the machine expects its snapshot to have.
pub fn estimate(state_bytes: u64) -> u64 {
    state_bytes + state_bytes / 32 + 2 * BLOCK_BYTES
}

/// The byte that fills a snapshot's block, by the number of blocks after it.
pub fn block_filler(blocks_left: u64) -> u8 {
    blocks_left as u8 | 0x80
}

pub struct FrozenState {
    last: Command,
    blocks_left: u64,
}

impl Frozen for FrozenState {
    fn write_more(&mut self, out: &mut SnapshotWriter) -> Result<bool, Damage> {
        self.blocks_left -= 1;
        self.last.padding = vec![block_filler(self.blocks_left); BLOCK_BYTES as usize];
        out.index_block(&self.last);
        Ok(self.blocks_left > 0)
    }
}

impl StateMachine for SizedState {
    const KIND: &'static str = "sized";

    type Outcome = ();
    type Frozen = FrozenState;
    type Loaded = Command;

    fn apply(&mut self, command: Bytes, _: bool) -> Result<(), Fault> {
        self.last = Command::decode(command).expect("scenarios propose sound commands");
        self.applied_inline += usize::from(!is_blocking());
        Ok(())
    }

    fn is_quick(&self, command: Bytes) -> bool {
        Command::decode(command).is_ok_and(|command| !command.is_slow)
    }

    fn is_watched(&self) -> bool {
        self.is_watched.load(Relaxed)
    }

    fn wants_snapshot(&self) -> bool {
        self.last.wants_snapshot
    }

    fn snapshot_bytes(&self) -> Option<u64> {
        (!self.last.hides_size).then(|| estimate(self.last.state_bytes))
    }

    fn freeze(&mut self) -> FrozenState {
        (self.last.wants_snapshot, self.times_frozen) = (false, self.times_frozen + 1);
        FrozenState { last: self.last.clone(), blocks_left: self.last.state_bytes / BLOCK_BYTES + 1 }
    }

    fn snapshot_written(&mut self, _: FrozenState, _: SnapshotFile) -> impl Send + 'static + use<> {}

    fn load(file: &SnapshotFile) -> Result<Command, Fault> {
        let mut last = Command::default();
        file.read_index(|block| last = block)?;
        Ok(last)
    }

    fn restore(&mut self, loaded: Command) -> impl Send + 'static + use<> {
        self.last = loaded;
    }
}

pub fn launch(_: quorate_node::Config, config: Config, disk: Arc<dyn Disk>, transport: Arc<dyn Transport>) -> Launched {
    let started = SizedEngine::start(config, disk, transport, SizedState::default());
    async { Ok(Arc::new(started.await?) as Arc<dyn MemberProcess>) }.boxed()
}
