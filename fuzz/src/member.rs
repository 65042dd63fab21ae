//! A real member with an in-memory disk and a virtual clock. The fuzzer plays its two peers.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use quorate_engine::config::{Bootstrap, Config, Founding, Limits, Timing};
use quorate_log::MemberId;
use quorate_log::proto::peer::Frame;
use quorate_log::proto::raft::{MemberInfo, Membership};
use quorate_node::Node;
use quorate_rt::{Disk, Durability, File, Io, Lane, Runtime, Transport};
use tokio::time::Instant;

pub const CLUSTER_ID: u64 = 9;
pub const MEMBER: MemberId = MemberId(1);
pub const PEERS: [MemberId; 2] = [MemberId(2), MemberId(3)];

pub fn founders() -> Membership {
    Membership {
        members: [MEMBER, PEERS[0], PEERS[1]].map(|id| MemberInfo { id: id.0, ..MemberInfo::default() }).into(),
    }
}

pub fn with_member(play: impl AsyncFnOnce(Node<Paused>)) {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    runtime.block_on(async {
        ORIGIN.set(Instant::now());
        DRAWN.set(0);
        FOLDER_ID.set(0);
        let founding =
            Founding { cluster_id: CLUSTER_ID, member: founders().members.remove(0), membership: founders() };
        let config = Config {
            name: "fuzzed".into(),
            datacenter: "dc1".into(),
            peer_urls: Vec::new(),
            client_urls: Vec::new(),
            bootstrap: Bootstrap::Found(founding),
            force_new_cluster: false,
            protocol: quorate_log::versions::PROTOCOL,
            member_rules: Default::default(),
            timing: Timing::default(),
            limits: Limits { first_segment_bytes: 4096, segment_bytes: 4096, ..Limits::default() },
        };
        let node = Node::start(Default::default(), config, Arc::new(Memory::default()), Arc::new(Silence));
        play(node.await.unwrap()).await;
    });
}

/// Waits for the member's first hello message, and returns the folder id in it.
pub async fn folder_id() -> u64 {
    while FOLDER_ID.get() == 0 {
        tokio::time::sleep(Duration::from_millis(1)).await;
    }
    FOLDER_ID.get()
}

thread_local! {
    static ORIGIN: Cell<Instant> = Cell::new(Instant::now());
    static FOLDER_ID: Cell<u64> = const { Cell::new(0) };
    static DRAWN: Cell<u64> = const { Cell::new(0) };
}

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Paused;

impl Runtime for Paused {
    type Sleep = tokio::time::Sleep;

    fn now() -> Duration {
        DAY + ORIGIN.get().elapsed()
    }

    fn wall_clock() -> Duration {
        Self::now()
    }

    fn sleep_until(deadline: Duration) -> Self::Sleep {
        tokio::time::sleep_until(ORIGIN.get() + deadline.saturating_sub(DAY))
    }

    fn spawn(task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(task);
    }

    async fn blocking<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> T {
        work()
    }

    /// Returns the same sequence on every run, so that a failure can be replayed.
    fn random() -> u64 {
        DRAWN.set(DRAWN.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        DRAWN.get()
    }
}

struct Silence;

impl Transport for Silence {
    fn send(&self, _: &MemberInfo, _: Lane, frame: Bytes) -> bool {
        FOLDER_ID.set(Frame::decode(frame).unwrap().folder_id);
        true
    }
}

#[derive(Default)]
struct Memory(Mutex<BTreeMap<String, Arc<Contents>>>);

#[derive(Default)]
struct Contents(Mutex<Vec<u8>>);

fn done<'a, T: Send + 'a>(found: Option<T>) -> Io<'a, T> {
    Box::pin(std::future::ready(found.ok_or(io::ErrorKind::NotFound.into())))
}

impl Disk for Memory {
    fn list<'a>(&'a self, folder: &'a str) -> Io<'a, Vec<String>> {
        let files = self.0.lock().unwrap();
        let paths = files.keys().map(|path| path.split_once('/').unwrap_or(("", path)));
        done(Some(paths.filter(|(parent, _)| *parent == folder).map(|(_, name)| name.to_owned()).collect()))
    }

    fn create_folder<'a>(&'a self, _: &'a str) -> Io<'a, ()> {
        done(Some(()))
    }

    fn sync_folder<'a>(&'a self, _: &'a str) -> Io<'a, ()> {
        done(Some(()))
    }

    fn create<'a>(&'a self, path: &'a str) -> Io<'a, Arc<dyn File>> {
        let file = Arc::new(Contents::default());
        self.0.lock().unwrap().insert(path.to_owned(), file.clone());
        done(Some(file as _))
    }

    fn open<'a>(&'a self, path: &'a str) -> Io<'a, (Arc<dyn File>, usize)> {
        done(self.0.lock().unwrap().get(path).map(|file| (file.clone() as _, file.0.lock().unwrap().len())))
    }

    fn rename<'a>(&'a self, from: &'a str, to: &'a str) -> Io<'a, ()> {
        let mut files = self.0.lock().unwrap();
        done(files.remove(from).map(|file| drop(files.insert(to.to_owned(), file))))
    }

    fn remove<'a>(&'a self, path: &'a str) -> Io<'a, ()> {
        done(self.0.lock().unwrap().remove(path).map(drop))
    }
}

impl File for Contents {
    fn write(&self, offset: usize, data: Bytes, _: Durability) -> Io<'_, ()> {
        let mut bytes = self.0.lock().unwrap();
        let length = bytes.len().max(offset + data.len());
        bytes.resize(length, 0);
        bytes[offset..][..data.len()].copy_from_slice(&data);
        done(Some(()))
    }

    fn view(&self, range: Range<usize>) -> io::Result<Bytes> {
        Ok(Bytes::copy_from_slice(&self.0.lock().unwrap()[range]))
    }
}
