//! What an agent needs of its host. `quorate::services::machine` has real processes, and the simulator has fake ones.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use quorate_log::url::Url;
use quorate_state::proto::own::{LogOrder, LogPiece};
use quorate_state::services::keys::Place;
use quorate_state::services::supervision::launch::{Launch, Run};
use quorate_state::services::supervision::listeners::Listener;
use quorate_state::services::supervision::survivors::RunState;
use quorate_state::services::supervision::watchdog::Order;

pub enum Probe {
    Http(SocketAddr, String),
    Tcp(SocketAddr),
    Command(Launch),
}

/// Instances outlive the agent, and so does what it has had remembered.
pub trait Machine: Send + Sync {
    fn remembered(&self) -> Vec<Run>;
    fn remember(&self, run: &Run) -> Result<(), String>;
    fn forget(&self, place: &Place);

    fn is_free(&self, address: SocketAddr) -> bool;
    /// As of some time after the call.
    fn listener(&self, place: &Place, address: SocketAddr) -> BoxFuture<'static, Listener>;
    /// Whether a user of this machine other than root and the agent's serves there. It blocks.
    fn is_served_by_another_user(&self, url: &Url) -> bool;
    /// The run has been remembered, and nothing of it is alive.
    fn start(&self, run: &Run, launch: Launch, live_until: Duration) -> Result<(), String>;
    fn look(&self, place: &Place) -> RunState;
    /// Its times are by the runtime's clock.
    fn order(&self, place: &Place, order: Order);

    /// Fails with the reason.
    fn probe(&self, run: &Run, probe: Probe, timeout: Duration) -> BoxFuture<'static, Result<(), String>>;
    fn read_log(&self, order: &LogOrder) -> LogPiece;
}
