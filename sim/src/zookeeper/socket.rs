//! Connections to the simulated members' ZooKeeper ports.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use quorate_log::url::Url;
use quorate_node::zookeeper::{ClientInfo, CloseReason};
use quorate_rt::{Dial, Io, Runtime, Socket};
use tokio::io::{AsyncReadExt, AsyncWriteExt, DuplexStream, ReadHalf, WriteHalf, duplex, split};

use crate::cluster::link::client_url;
use crate::cluster::{hosts, machine, spawn_on, with};
use crate::env::Host;
use crate::env::network::End;
use crate::env::runtime::{Sim, dice, pause_for};
use crate::journal;

/// How soon lost bytes are sent again.
const RETRANSMISSION: Duration = Duration::from_millis(300);
const WINDOW_BYTES: usize = 2048;

/// Dials the simulated members' ZooKeeper ports.
pub struct SimDial;

impl Dial for SimDial {
    fn dial(self: Arc<Self>, server: Url) -> Io<'static, Socket> {
        let host = hosts().find(|&host| client_url(host) == server).expect("clients know only of hosts");
        Box::pin(dial(host, ClientInfo::default(), Arc::default()))
    }
}

/// Connects to `host`. A client sets `has_misbehaved` before it sends a malformed request.
pub async fn dial(host: Host, client_info: ClientInfo, has_misbehaved: Arc<AtomicBool>) -> io::Result<Socket> {
    cross(End::Clients, End::Member(host)).await;
    let ((client, near), (far, member)) = (duplex(WINDOW_BYTES), duplex(WINDOW_BYTES));
    let is_up = spawn_on(host, |node| async move {
        match node.zookeeper.serve(Box::new(member), client_info).await {
            Ok(()) => {}
            Err(CloseReason::Malformed(_)) if has_misbehaved.load(Ordering::Relaxed) => {}
            Err(close_reason) => journal::violate(
                "no dismissal without cause",
                format!("member {host} sent a client away: {close_reason}"),
            ),
        }
    });
    if !is_up {
        return Err(io::ErrorKind::ConnectionRefused.into());
    }
    let ((from_client, to_client), (from_member, to_member)) = (split(near), split(far));
    Sim::spawn(carry(from_client, to_member, host, [End::Clients, End::Member(host)]));
    Sim::spawn(carry(from_member, to_client, host, [End::Member(host), End::Clients]));
    Ok(Box::new(client))
}

async fn cross(from: End, to: End) {
    loop {
        match with(|cluster| cluster.network.client_delay(from, to)) {
            Some(delay) => return pause_for(delay).await,
            None => pause_for(RETRANSMISSION).await,
        }
    }
}

/// Carries one direction of a connection. Bytes arrive in order, delayed, and split at any point.
async fn carry(
    mut source: ReadHalf<DuplexStream>,
    mut sink: WriteHalf<DuplexStream>,
    host: Host,
    [from, to]: [End; 2],
) {
    let mut buffer = vec![0; WINDOW_BYTES];
    loop {
        let wanted = dice(|dice| if dice.percent(5) { 1 + dice.below(40) } else { WINDOW_BYTES });
        let length = source.read(&mut buffer[..wanted]).await.unwrap_or(0);
        cross(from, to).await;
        // A machine without power sends nothing, not even a connection reset.
        while machine(host, |machine| machine.is_powered_off()) {
            pause_for(RETRANSMISSION).await;
        }
        if length == 0 || sink.write_all(&buffer[..length]).await.is_err() {
            return drop(sink.shutdown().await);
        }
    }
}
