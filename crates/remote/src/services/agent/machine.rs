//! What an agent needs of its host. `quorate::services::machine` has real processes, and the simulator has fake ones.

use std::net::SocketAddr;
use std::time::Duration;

use futures_util::future::BoxFuture;
use quorate_log::url::Url;
use quorate_state::proto::own::{LogOrder, LogPiece};
use quorate_state::services::keys::PlacementId;
use quorate_state::services::supervision::launch::{InstanceRecord, Launch};
use quorate_state::services::supervision::listeners::Listener;
use quorate_state::services::supervision::survivors::RunState;
use quorate_state::services::supervision::watchdog::Order;

/// A health check to run, or a pause or resume command.
pub enum Probe {
    Http(SocketAddr, String),
    Tcp(SocketAddr),
    Command(Launch),
}

/// The host's processes, sockets and files. Instances outlive the agent, and so do the runs passed to `remember`.
pub trait Machine: Send + Sync {
    fn remembered(&self) -> Vec<InstanceRecord>;
    fn remember(&self, run: &InstanceRecord) -> Result<(), String>;
    fn forget(&self, placement_id: &PlacementId);

    fn is_free(&self, address: SocketAddr) -> bool;
    /// Who listens at `address`, as observed at some time after this call.
    fn listener(&self, placement_id: &PlacementId, address: SocketAddr) -> BoxFuture<'static, Listener>;
    /// Whether a local user other than root and the agent's own serves `url`. This call blocks.
    fn is_served_by_another_user(&self, url: &Url) -> bool;
    /// Starts the instance's process. The run must have been passed to `remember`, and must have no live process.
    fn start(&self, run: &InstanceRecord, launch: Launch, live_until: Duration) -> Result<(), String>;
    fn run_state(&self, placement_id: &PlacementId) -> RunState;
    /// Sends an order to the instance's watchdog. The order's times are on the runtime's clock.
    fn order(&self, placement_id: &PlacementId, order: Order);

    /// Runs a health check, or a pause or resume command. The error says why it failed.
    fn probe(&self, run: &InstanceRecord, probe: Probe, timeout: Duration) -> BoxFuture<'static, Result<(), String>>;
    fn read_log(&self, order: &LogOrder) -> LogPiece;
}
