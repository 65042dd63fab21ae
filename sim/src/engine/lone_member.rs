//! A member that runs outside the simulated cluster, so that a scenario can play all its peers.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use prost::Message;
use quorate_engine::config::Config;
use quorate_engine::fault::Fault;
use quorate_engine::{AfterStop, Rejected};
use quorate_log::peers::keys::{SecretKey, file as key_file};
use quorate_log::proto::peer::frame::Body;
use quorate_log::proto::peer::{Frame, Request, TermCheck, reply, request};
use quorate_log::proto::raft::{MemberInfo, MemberRecord};
use quorate_log::storage::member_record;
use quorate_rt::{Lane, Transport};

use super::Verdict;
use super::control::{self, ms, until};
use super::machine::{SizedEngine, SizedState};
use crate::env::Host;
use crate::env::disk::SimDisk;
use crate::env::network::reply_in;
use crate::env::runtime::{dice, elapsed, on_host};
use crate::{cluster, journal};

/// A frame that the member has sent.
pub struct Outgoing {
    pub at: Duration,
    pub to: MemberInfo,
    pub frame: Frame,
}

/// Keeps the frames that the member sends.
#[derive(Default)]
struct Outbox(Mutex<Vec<Outgoing>>);

impl Transport for Outbox {
    fn send(&self, to: &MemberInfo, _: Lane, frame: Bytes) -> bool {
        let frame = Frame::decode(frame).expect("members send sound frames");
        self.0.lock().push(Outgoing { at: elapsed(), to: to.clone(), frame });
        true
    }
}

pub struct LoneMember {
    pub engine: SizedEngine,
    host: Host,
    outbox: Arc<Outbox>,
}

pub fn config_of(host: Host) -> Config {
    cluster::machine(host, |machine| machine.config.clone())
}

pub fn edit_record(disk: &SimDisk, edit: impl FnOnce(&mut MemberRecord)) {
    let mut record = disk.stored_record().unwrap_or_default();
    edit(&mut record);
    member_record::COPIES.into_iter().for_each(|path| disk.put_file(path, &member_record::encode(&record)));
}

pub fn key_of(host: Host) -> SecretKey {
    cluster::disk(host).stored_key().expect("the member has started")
}

/// The folder of the host's member as a founder that has met its peers, and has neither a vote nor a log. The disk is
/// so fast that the member handles a frame long before its next heartbeat.
pub fn founders_disk(host: Host, edit: impl FnOnce(&mut MemberRecord)) -> SimDisk {
    let disk = SimDisk::new(Duration::from_micros(20));
    key_file::COPIES.into_iter().for_each(|path| disk.put_file(path, &key_file::encode(&key_of(host))));
    let MemberRecord { cluster_id, member_id, folder_id, name, machine, membership, peer_folders, peer_keys, .. } =
        control::record_of(host);
    edit_record(&disk, |record| {
        let ids = MemberRecord { cluster_id, member_id, folder_id, name, machine, ..MemberRecord::default() };
        *record = MemberRecord { is_founder: true, membership, peer_folders, peer_keys, ..ids };
        edit(record);
    });
    disk
}

impl LoneMember {
    /// Starts a member on the host's clock. The host's own member has to be down.
    pub async fn start(host: Host, config: Config, disk: &SimDisk) -> Result<Self, Fault> {
        journal::with(|journal| journal.consensus.handle_start(host));
        let outbox = Arc::<Outbox>::default();
        let started = SizedEngine::start(config, Arc::new(disk.clone()), outbox.clone(), SizedState::default());
        Ok(Self { engine: on_host(Some(host), started).await?, host, outbox })
    }

    /// Starts a member on a folder that has nothing wrong with it.
    pub async fn start_on(host: Host, disk: &SimDisk) -> Verdict<Self> {
        Self::start(host, config_of(host), disk).await.map_err(|fault| format!("a member cannot start: {fault}"))
    }

    pub async fn receive(&self, encoded: impl Into<Bytes>) -> Result<(), Rejected> {
        on_host(Some(self.host), self.engine.receive(encoded.into())).await
    }

    /// The frames that the member has sent since the last call.
    pub fn take_outgoing(&self) -> Vec<Outgoing> {
        std::mem::take(&mut self.outbox.0.lock())
    }

    pub fn take_sent(&self) -> Vec<Frame> {
        self.take_outgoing().into_iter().map(|sent| sent.frame).collect()
    }

    /// Sends a request as the member on `from`, and returns the reply, if there is one before the member halts.
    pub async fn ask(&self, from: Host, kind: request::Kind) -> Verdict<Option<reply::Kind>> {
        let frame = Frame { body: Some(Body::Request(Request { kind: Some(kind) })), ..heading(from, self.host) };
        self.receive(control::sign(&frame, from, self.host)).await.map_err(|error| error.to_string())?;
        let reply =
            || self.outbox.0.lock().iter().map(|sent| &sent.frame).find(|sent| sent.call == frame.call).cloned();
        until("a request is answered", ms(500), || reply().is_some() || self.fault().is_some()).await?;
        Ok(reply().as_ref().and_then(reply_in).cloned())
    }

    pub fn fault(&self) -> Option<Fault> {
        self.engine.halt().reason()?.err()
    }

    pub async fn stop(self) -> AfterStop {
        self.engine.halt().request(Ok(()));
        on_host(Some(self.host), self.engine.finished(async {})).await
    }
}

/// A frame with no body, from one of the cluster's members to another.
pub fn heading(from: Host, to: Host) -> Frame {
    let MemberRecord { cluster_id, member_id, folder_id, .. } = control::record_of(from);
    let (protocol, to, call) = (config_of(from).protocol, control::id_of(to).0, dice(|dice| dice.roll()));
    Frame { protocol, cluster_id, from: member_id, to, folder_id, call, ..Frame::default() }
}

pub fn term_check() -> Option<Body> {
    Some(Body::Request(Request { kind: Some(request::Kind::TermCheck(TermCheck {})) }))
}
