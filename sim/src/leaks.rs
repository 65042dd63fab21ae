//! Checks that members let go of what they held for clients, once all clients have gone.

use std::sync::Arc;

use quorate_rt::Dial;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::cluster::direct_calls::persist;
use crate::cluster::link::client_url;
use crate::env::Host;
use crate::probes::should_serve;
use crate::zookeeper::SimDial;
use crate::{cluster, journal};

pub async fn await_nothing_held() {
    for host in cluster::hosts() {
        let mut held = None;
        let is_clean = persist(async || {
            held = if should_serve(host) { held_by(host).await } else { Some(Vec::new()) };
            held.as_ref()?.is_empty().then_some(())
        });
        if is_clean.await.is_none() {
            journal::violate("no leak", format!("all clients have gone, and member {host} holds {held:?}"));
        }
    }
}

/// What the member still holds, by its own metrics.
async fn held_by(host: Host) -> Option<Vec<(&'static str, usize)>> {
    let (mut socket, mut measures) = (Arc::new(SimDial).dial(client_url(host)).await.ok()?, String::new());
    socket.write_all(b"mntr").await.ok()?;
    socket.read_to_string(&mut measures).await.ok()?;
    let measure = |name: &str| measures.lines().find_map(|line| line.strip_prefix(name)?.trim().parse().ok());

    let node = cluster::node(host)?;
    let stats = node.meters.stats().await.ok()?;
    // A leader's scheduler has a watch of its own.
    let own_streams = usize::from(node.engine().leading_term().is_some());
    let held = [
        ("watch streams", stats.watch_streams.saturating_sub(own_streams)),
        ("watches that are behind", stats.watches_behind),
        ("bytes of proposals", node.engine().backlog_bytes()),
        ("ZooKeeper connections", measure("zk_num_alive_connections")?),
        ("watches on znodes", measure("zk_watch_count")?),
    ];
    Some(held.into_iter().filter(|&(_, count)| count > 0).collect())
}
