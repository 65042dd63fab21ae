//! One running replica.

use std::io;
use std::sync::Arc;

use bytes::Bytes;
use quorate_engine::Engine;
use quorate_engine::config::Config;
use quorate_engine::fault::Fault;
use quorate_engine::machine::embedded::{COMMAND_BYTES_MAX, Embedded};
use quorate_host::listener::Budget;
use quorate_host::runtime::Tokio;
use quorate_host::workers::Spawner;
use quorate_log::MemberId;
use quorate_log::membership::changes::{Change, checked_urls};
use quorate_log::proto::raft::MemberInfo;
use quorate_log::url::Url;
use quorate_rt::signal::Signal;
use quorate_rt::task::{unless, within};
use quorate_rt::{Disk, Runtime, Transport};
use quorate_state::error::ApiError;

use super::{Error, StateMachine};
use crate::server::{Application, Server, ServerConfig, ServerError};

type Running<M> = Engine<Tokio, Embedded<M>>;

/// The replica's current engine. A repair replaces it with a new one.
struct CurrentEngine<M: StateMachine>(Arc<Signal<Option<Running<M>>>>);

impl<M: StateMachine> Application for CurrentEngine<M> {
    type Machine = Embedded<M>;
    type Ports = ();
    type Running = Running<M>;
    type Connections = ();

    fn take_ports(&self, _: Budget) -> Result<(), ServerError> {
        Ok(())
    }

    async fn start(
        &self,
        engine: Config,
        disk: Arc<dyn Disk>,
        transport: Arc<dyn Transport>,
    ) -> Result<Running<M>, Fault> {
        Engine::start(engine, disk, transport, Embedded::default()).await
    }

    fn engine(running: &Running<M>) -> &Running<M> {
        running
    }

    fn open(&self, running: &Running<M>, (): &(), _: &Spawner) -> io::Result<()> {
        self.0.modify(|latest| {
            *latest = Some(running.clone());
            true
        });
        Ok(())
    }
}

/// One copy of the replicated state machine `M`, with its log, snapshots and connections to the other replicas. Any
/// replica accepts commands and reads. Its methods need a tokio runtime, and it stops when it is dropped.
pub struct Replica<M: StateMachine> {
    server: Server,
    latest: CurrentEngine<M>,
    time_limit: std::time::Duration,
}

/// A replica's entry in the cluster's membership.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Peer {
    /// The replica's id, which never changes and is never reused.
    pub id: u64,
    /// The replica's name, which is empty until the replica has started.
    pub name: String,
    /// The URLs at which the other replicas reach this one.
    pub urls: Vec<String>,
    /// Whether the replica votes. An added replica becomes a voter once it has caught up.
    pub is_voter: bool,
    /// Whether this replica is the leader, according to the replica that was asked.
    pub is_leader: bool,
}

impl<M: StateMachine> Replica<M> {
    pub(super) fn start(config: ServerConfig) -> Result<Self, Error> {
        let (latest, time_limit) = (CurrentEngine(Arc::new(Signal::new(None))), config.engine.timing.request());
        let server = Server::start(config, CurrentEngine(latest.0.clone())).map_err(Error::stopped)?;
        Ok(Self { server, latest, time_limit })
    }

    /// Resolves once the replica has caught up with a leader, or with the error that stopped it first.
    pub async fn ready(&self) -> Result<(), Error> {
        self.server.serving().await.map_err(Error::Stopped)
    }

    /// Replicates a command of up to 16 MiB, and returns its output once a quorum has it on disk and this replica has
    /// applied it. The command takes effect at most once, and an election only delays it.
    pub async fn propose(&self, command: impl Into<Bytes>) -> Result<M::Output, Error> {
        let command = command.into();
        if command.len() > COMMAND_BYTES_MAX {
            return Err(Error::Invalid(format!(
                "a command has {} bytes, and can have {COMMAND_BYTES_MAX}",
                command.len()
            )));
        }
        Ok(self.engine().await?.execute(command).await?)
    }

    /// Runs a linearizable read: the state has every command acknowledged anywhere before the call. No command is
    /// applied while `read` runs.
    pub async fn read<T>(&self, read: impl FnOnce(&M) -> T) -> Result<T, Error> {
        Ok(self.engine().await?.query(true, read).await?)
    }

    /// Reads this replica's state without a quorum. The state may be stale, but is never older than one that this
    /// replica has shown before.
    pub async fn read_local<T>(&self, read: impl FnOnce(&M) -> T) -> Result<T, Error> {
        Ok(self.engine().await?.query(false, read).await?)
    }

    /// Lists all replicas in the cluster, including this one.
    pub async fn peers(&self) -> Result<Vec<Peer>, Error> {
        let engine = self.engine().await?;
        engine.linearize().await?;
        let (applied, leader) = (engine.applied(), engine.status().get().leader);
        let name_of =
            |id| applied.profiles.iter().find(|profile| profile.id() == id).map(|profile| profile.name.clone());
        let members = applied.membership.iter().flat_map(|membership| membership.members.clone());
        let peer = |MemberInfo { id, peer_urls: urls, learner, .. }| Peer {
            id,
            name: name_of(id).unwrap_or_default(),
            urls,
            is_voter: !learner,
            is_leader: leader == Some(MemberId(id)),
        };
        Ok(members.map(peer).collect())
    }

    /// Adds a replica that will [`join`](super::ReplicaBuilder::join) at `url` to the membership, and returns its id.
    /// Add one at a time.
    pub async fn add_peer(&self, url: &str) -> Result<u64, Error> {
        let url = url.parse::<Url>().map_err(|bad| Error::Invalid(bad.to_string()))?;
        let peer_urls =
            checked_urls(&[url.to_string()]).ok_or_else(|| Error::Invalid(ApiError::BadMemberUrls.to_string()))?;
        let id = Tokio::random().max(1);
        self.change(Change::Add(MemberInfo { id, peer_urls, learner: true, to_promote: true })).await?;
        Ok(id)
    }

    /// Removes the replica `id` from the cluster, after which it stops. This is refused if no quorum would be left.
    pub async fn remove_peer(&self, id: u64) -> Result<(), Error> {
        self.change(Change::Remove(id)).await
    }

    /// Asks the replica to transfer its leadership and stop.
    pub fn stop(&self) {
        self.server.stop();
    }

    /// Resolves once the replica has stopped and freed its port and data folder, with any error that stopped it.
    pub async fn stopped(&self) -> Result<(), Error> {
        self.server.stopped().await.map_err(Error::stopped)
    }

    async fn change(&self, change: Change) -> Result<(), Error> {
        match self.engine().await?.change_members(change).await?.map_err(ApiError::from) {
            Err(ApiError::Timeout) => Err(Error::OutcomeUnknown),
            verdict => verdict.map_err(|refusal| {
                Error::Invalid(refusal.to_string().split_once(": ").map_or_else(String::new, |(_, why)| why.to_owned()))
            }),
        }
    }

    async fn engine(&self) -> Result<Running<M>, Error> {
        let running = self.latest.0.wait_for(|latest| latest.clone().filter(|engine| !engine.halt().is_requested()));
        match unless(self.server.stopped(), within::<Tokio, _>(self.time_limit, running)).await {
            Some(engine) => engine.ok_or(Error::OutcomeUnknown),
            None => Err(self.stopped().await.err().unwrap_or_else(|| Error::stopped("the replica has been stopped"))),
        }
    }
}

impl<M: StateMachine> Drop for Replica<M> {
    fn drop(&mut self) {
        self.stop();
    }
}

impl<M: StateMachine> std::fmt::Debug for Replica<M> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Replica").finish_non_exhaustive()
    }
}
