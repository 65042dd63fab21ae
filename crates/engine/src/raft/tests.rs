//! openraft's own storage suite, over real files.

use std::sync::Arc;

use bytes::Bytes;
use openraft::StorageError;
use openraft::testing::log::{StoreBuilder, Suite};
use quorate_host::disk::DataFolder;
use quorate_host::runtime::Tokio;
use quorate_log::LogIndex;
use quorate_log::membership::InitialCluster;
use quorate_log::peers::keys::SecretKey;
use quorate_log::proto::raft::MemberInfo;
use quorate_log::storage::damage::Damage;
use quorate_log::storage::snapshot::{SnapshotFile, SnapshotWriter};
use quorate_rt::{Lane, Transport};
use tempfile::TempDir;

use super::applier::Applier;
use super::log_store::LogStore;
use super::types::Types;
use crate::config::{Bootstrap, Config, Founding, Limits, Timing};
use crate::fault::Fault;
use crate::halt::Halt;
use crate::machine::{Frozen, StateMachine};
use crate::shared::Shared;
use crate::storage::Storage;

/// A state machine with no state. The suite applies only blank and membership entries, which the engine handles itself.
pub(crate) struct Stateless;

impl StateMachine for Stateless {
    type Outcome = ();
    type Frozen = Self;
    type Loaded = ();

    fn apply(&mut self, _: Bytes, _: bool) -> Result<(), Fault> {
        Ok(())
    }

    fn freeze(&mut self) -> Self {
        Self
    }

    fn snapshot_written(&mut self, _: Self, _: SnapshotFile) -> impl Send + 'static + use<> {}

    fn load(_: &SnapshotFile) -> Result<(), Fault> {
        Ok(())
    }

    fn restore(&mut self, (): ()) -> impl Send + 'static + use<> {}
}

impl Frozen for Stateless {
    fn write_more(&mut self, _: &mut SnapshotWriter) -> Result<bool, Damage> {
        Ok(false)
    }
}

struct NoPeers;

impl Transport for NoPeers {
    fn send(&self, _: &MemberInfo, _: Lane, _: Bytes) -> bool {
        false
    }
}

/// A guard that halts the member's tasks before its temporary folder is deleted.
struct Running {
    halt: Halt,
    _folder: TempDir,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.halt.request(Ok(()));
    }
}

struct FreshFolder;

type Parts = (Running, LogStore<Tokio, Stateless>, Applier<Tokio, Stateless>);

impl StoreBuilder<Types<Tokio>, LogStore<Tokio, Stateless>, Applier<Tokio, Stateless>, Running> for FreshFolder {
    async fn build(&self) -> Result<Parts, StorageError<Types<Tokio>>> {
        let (folder, halt, config) = (TempDir::new().unwrap(), Halt::default(), config());
        let disk = Arc::new(DataFolder::open(folder.path()).unwrap());
        let (storage, _) = Storage::open::<Tokio, Stateless>(disk, &config, &halt).await.unwrap();
        // The suite expects an empty log, but a founding member's log begins with a membership entry.
        storage.wal.truncate(LogIndex(0));
        let secret = SecretKey::from_random([1; 4]);
        let shared = Arc::new(Shared::new(config, storage, secret, Arc::new(NoPeers), Stateless, halt.clone()));
        Ok((Running { halt, _folder: folder }, LogStore(shared.clone()), Applier(shared)))
    }
}

fn config() -> Config {
    let (name, url) = ("only".to_owned(), "http://127.0.0.1:2380".to_owned());
    let cluster = InitialCluster::new("token", [(name.clone(), url.clone())]).unwrap();
    let (cluster_id, member, membership) = (cluster.cluster_id(), cluster.member(&name).unwrap(), cluster.membership());
    Config {
        datacenter: "dc1".to_owned(),
        name,
        peer_urls: vec![url],
        client_urls: Vec::new(),
        bootstrap: Bootstrap::Found(Founding { cluster_id, member, membership }),
        force_new_cluster: false,
        protocol: quorate_log::versions::PROTOCOL,
        member_rules: Default::default(),
        timing: Timing::default(),
        // Small enough for the suite's logs to span segments.
        limits: Limits { first_segment_bytes: 4096, segment_bytes: 8192, ..Limits::default() },
    }
}

#[tokio::test]
async fn passes_openrafts_storage_suite() {
    Suite::test_all(FreshFolder).await.unwrap();
}
