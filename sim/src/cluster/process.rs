//! The process on a simulated host: a Quorate member, or an engine with an embedder's state machine.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use quorate_engine::config::Config;
use quorate_engine::fault::Fault;
use quorate_engine::machine::StateMachine;
use quorate_engine::{AfterStop, Engine, Rejected};
use quorate_log::{MemberId, Term};
use quorate_node::{MemberState, Node};
use quorate_rt::{Disk, Transport};

use crate::env::runtime::{Sim, pause_for};
use crate::journal::Role;

const DRAIN_TIME: Duration = Duration::from_millis(20);

/// A member that is starting. It resolves to the running process, or to the fault that stopped it.
pub type Launched = BoxFuture<'static, Result<Arc<dyn MemberProcess>, Fault>>;
/// A function that starts a member on a simulated disk and transport.
pub type Launcher = fn(quorate_node::Config, Config, Arc<dyn Disk>, Arc<dyn Transport>) -> Launched;

pub fn launch_member(
    node: quorate_node::Config,
    config: Config,
    disk: Arc<dyn Disk>,
    transport: Arc<dyn Transport>,
) -> Launched {
    async { Ok(Arc::new(Node::<Sim>::start(node, config, disk, transport).await?) as Arc<dyn MemberProcess>) }.boxed()
}

/// What the simulated hosts and the faults need from a running member.
pub trait MemberProcess: Any + Send + Sync {
    fn receive(&self, frame: Bytes) -> BoxFuture<'_, Result<(), Rejected>>;
    fn handle_link_lost(&self, peer: MemberId, is_refused: bool);
    fn leading_term(&self) -> Option<Term>;
    fn is_removed(&self) -> bool;

    fn role(&self) -> Role;
    /// Stops the member gracefully, as SIGTERM does.
    fn stop(&self) -> BoxFuture<'_, ()>;
    fn finished(&self) -> BoxFuture<'_, AfterStop>;
}

trait HasEngine: Send + Sync + 'static {
    type Machine: StateMachine;

    fn engine(&self) -> &Engine<Sim, Self::Machine>;

    fn drain(&self) -> impl Future<Output = ()> + Send {
        async {}
    }
}

impl HasEngine for Node<Sim> {
    type Machine = MemberState;

    fn engine(&self) -> &Engine<Sim, MemberState> {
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

impl<T: HasEngine> MemberProcess for T {
    fn receive(&self, frame: Bytes) -> BoxFuture<'_, Result<(), Rejected>> {
        self.engine().receive(frame).boxed()
    }

    fn handle_link_lost(&self, peer: MemberId, is_refused: bool) {
        if is_refused {
            self.engine().note_link_refused(peer);
        }
        self.engine().handle_link_lost(peer);
    }

    fn leading_term(&self) -> Option<Term> {
        self.engine().leading_term()
    }

    fn is_removed(&self) -> bool {
        self.engine().is_removed()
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
        self.engine().shut_down(self.drain()).boxed()
    }

    fn finished(&self) -> BoxFuture<'_, AfterStop> {
        self.engine().finished(self.drain()).boxed()
    }
}
