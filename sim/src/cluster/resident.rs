//! What runs on a simulated host: a member of Quorate's own, or an engine with an embedder's state machine.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use quorate::core::{MemberId, Term};
use quorate::engine::config::Config;
use quorate::engine::env::{Disk, Transport};
use quorate::engine::fault::Fault;
use quorate::engine::machine::StateMachine;
use quorate::engine::{Engine, Rejected};
use quorate::node::{self, Keyspace, Node};

use crate::env::runtime::{Sim, pause_for};
use crate::journal::Role;

const DRAIN_TIME: Duration = Duration::from_millis(20);

pub type Launched = BoxFuture<'static, Result<Arc<dyn Resident>, Fault>>;
pub type Launcher = fn(node::Config, Config, Arc<dyn Disk>, Arc<dyn Transport>) -> Launched;

pub fn launch_member(
    node: node::Config,
    config: Config,
    disk: Arc<dyn Disk>,
    transport: Arc<dyn Transport>,
) -> Launched {
    async { Ok(Arc::new(Node::<Sim>::start(node, config, disk, transport).await?) as Arc<dyn Resident>) }.boxed()
}

/// What the hosts and the faults need of it.
pub trait Resident: Any + Send + Sync {
    fn receive(&self, frame: Bytes) -> BoxFuture<'_, Result<(), Rejected>>;
    fn handle_link_lost(&self, peer: MemberId);
    fn leading_term(&self) -> Option<Term>;
    fn role(&self) -> Role;
    /// As on SIGTERM.
    fn stop(&self) -> BoxFuture<'_, ()>;
    fn stopped(&self) -> BoxFuture<'_, Result<(), Fault>>;
}

trait HasEngine: Send + Sync + 'static {
    type Machine: StateMachine;

    fn engine(&self) -> &Engine<Sim, Self::Machine>;

    fn drain(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

impl HasEngine for Node<Sim> {
    type Machine = Keyspace;

    fn engine(&self) -> &Engine<Sim, Keyspace> {
        Node::engine(self)
    }

    async fn drain(&self) {
        Node::drain(self, pause_for(DRAIN_TIME)).await;
    }
}

impl<M: StateMachine> HasEngine for Engine<Sim, M> {
    type Machine = M;

    fn engine(&self) -> &Self {
        self
    }
}

impl<T: HasEngine> Resident for T {
    fn receive(&self, frame: Bytes) -> BoxFuture<'_, Result<(), Rejected>> {
        self.engine().receive(frame).boxed()
    }

    fn handle_link_lost(&self, peer: MemberId) {
        self.engine().handle_link_lost(peer);
    }

    fn leading_term(&self) -> Option<Term> {
        self.engine().leading_term()
    }

    fn role(&self) -> Role {
        match self.engine().status().get() {
            _ if self.engine().is_repairing() => Role::Repairing,
            _ if self.leading_term().is_some() => Role::Leader,
            status if status.leaderless => Role::Leaderless,
            status if status.ready => Role::Follower,
            _ => Role::Starting,
        }
    }

    fn stop(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.engine().hand_over().await;
            self.drain().await;
            self.engine().stop().await;
        })
    }

    fn stopped(&self) -> BoxFuture<'_, Result<(), Fault>> {
        Box::pin(async {
            let outcome = self.engine().stopped().await;
            if self.engine().is_removed() {
                // As the server does, so that a member can answer the call that removed it.
                self.drain().await;
            }
            outcome
        })
    }
}
