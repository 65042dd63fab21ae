//! What an agent needs of its host. `adapters` has real processes, and the simulator has fake ones.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;

use crate::core::proto::own::{LogOrder, LogPiece};
use crate::core::services::keys::Place;
use crate::core::services::launch::{Launch, Run};
use crate::core::services::listeners::Listener;
use crate::core::url::Url;

/// Times are by the runtime's clock. An order is carried out even if the agent dies after giving it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Order {
    /// It is killed at this time. Once that has passed, no order gives it longer.
    LiveUntil(Duration),
    /// SIGTERM now, and SIGKILL at that time at the latest.
    StopBy(Duration),
    Freeze,
    Thaw,
}

pub enum Sighting {
    Alive {
        pid: Option<u32>,
    },
    /// Every process that it started has gone, for this reason.
    Ended(String),
}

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
    fn look(&self, place: &Place) -> Sighting;
    fn order(&self, place: &Place, order: Order);

    /// Fails with the reason.
    fn probe(&self, run: &Run, probe: Probe, timeout: Duration) -> BoxFuture<'static, Result<(), String>>;
    fn read_log(&self, order: &LogOrder) -> LogPiece;
}
