//! `/metrics`: the metrics of one member, under the names that etcd's dashboards and alerts query.

pub mod calls;
pub mod page;
pub mod process;

use http::StatusCode;
use quorate_host::listener::Response;
use quorate_host::runtime::Tokio;
use quorate_node::cluster::meters::Stats;
use quorate_node::{ETCD_VERSION, Node};
use quorate_rt::Runtime;

use self::page::Page;
use super::reply;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

pub async fn page(node: Node<Tokio>) -> Response {
    let stats = node.meters.stats().await;
    let text = Tokio::blocking(move || {
        let mut page = Page::default();
        write_server(&mut page, &node);
        write_disk_and_peers(&mut page, &node);
        stats.iter().for_each(|stats| write_data(&mut page, stats));
        calls::write(&mut page, node.meters.call_meters());
        process::write(&mut page);
        page.text
    });
    reply::whole(StatusCode::OK, CONTENT_TYPE, text.await)
}

fn write_server(page: &mut Page, node: &Node<Tokio>) {
    let engine = node.engine();
    let (status, meters) = (engine.status().get(), engine.meters());
    let applied = engine.applied().last.unwrap_or_default().index();
    page.gauge("etcd_server_version", "The level of etcd's API on offer.")
        .labelled(&format!("server_version=\"{ETCD_VERSION}\""), 1);
    page.gauge("quorate_version", "Quorate's own version.")
        .labelled(concat!("version=\"", env!("CARGO_PKG_VERSION"), "\""), 1);
    page.gauge("etcd_server_id", "This member's id.").labelled(&format!("server_id=\"{:x}\"", engine.id()), 1);
    for (name, help, holds) in [
        ("etcd_server_has_leader", "1 if this member knows a leader.", status.leader.is_some()),
        ("etcd_server_is_leader", "1 if this member leads.", status.leader == Some(engine.id())),
        ("etcd_server_is_learner", "1 if this member is a learner.", node.member.is_learner()),
        ("quorate_repairing", "1 while this member repairs damaged data, and does not vote.", engine.is_repairing()),
    ] {
        page.gauge(name, help).value(u8::from(holds));
    }
    page.counter("etcd_server_leader_changes_seen_total", "Terms whose leader this member has known.")
        .value(meters.leader_changes.get());
    page.gauge("etcd_server_proposals_committed_total", "The last log index known to be committed.")
        .value(engine.committed().max(applied));
    page.gauge("etcd_server_proposals_applied_total", "The last log index applied.").value(applied);
    page.gauge("etcd_server_proposals_pending", "Writes that wait on this member.").value(meters.proposals_pending());
    page.counter("etcd_server_proposals_failed_total", "Writes that timed out, or met overload or a stop.")
        .value(meters.proposals_failed.get());
    page.gauge("etcd_server_quota_backend_bytes", "The quota on the data's size.").value(node.config().quota_bytes);
}

fn write_disk_and_peers(page: &mut Page, node: &Node<Tokio>) {
    let engine = node.engine();
    page.histogram("etcd_disk_wal_fsync_duration_seconds", "Time to write and sync one batch of the WAL.")
        .times("", engine.wal_write_times());
    page.histogram("etcd_disk_backend_commit_duration_seconds", "Time to write and sync one piece of a snapshot.")
        .times("", engine.snapshot_write_times());

    let peers = engine.peer_traffic();
    page.counter("etcd_network_peer_sent_bytes_total", "Bytes queued for each peer.");
    peers.iter().for_each(|(id, peer)| page.labelled(&format!("To=\"{id:x}\""), peer.sent_bytes));
    page.counter(
        "etcd_network_peer_sent_failures_total",
        "Failed or broken connections, and frames that met a full queue.",
    );
    peers.iter().for_each(|(id, peer)| page.labelled(&format!("To=\"{id:x}\""), peer.send_failures));
    page.histogram("etcd_network_peer_round_trip_time_seconds", "Time until a peer answered this leader's heartbeat.");
    peers.iter().for_each(|(id, peer)| page.times(&format!("To=\"{id:x}\""), &peer.round_trips));
    page.counter("etcd_network_peer_received_bytes_total", "Bytes received from each peer.");
    peers.iter().for_each(|(id, peer)| page.labelled(&format!("From=\"{id:x}\""), peer.received_bytes));
}

fn write_data(page: &mut Page, stats: &Stats) {
    page.gauge("etcd_mvcc_db_total_size_in_bytes", "The size held against the quota.").value(stats.size_bytes);
    page.gauge("etcd_mvcc_db_total_size_in_use_in_bytes", "The same, since nothing waits for a defragmentation.")
        .value(stats.size_bytes);
    page.counter("etcd_mvcc_put_total", "Keys written.").value(stats.puts);
    page.counter("etcd_mvcc_delete_total", "Keys deleted.").value(stats.deletes);
    page.gauge("etcd_debugging_mvcc_keys_total", "Keys that exist now.").value(stats.keys);
    page.gauge("etcd_debugging_mvcc_current_revision", "The current revision.").value(stats.revision);
    page.gauge("etcd_debugging_mvcc_compact_revision", "The revision of the last compaction.").value(stats.compacted);
    page.gauge("etcd_debugging_mvcc_watch_stream_total", "Open watch streams.").value(stats.watch_streams);
    page.gauge("etcd_debugging_mvcc_watcher_total", "Open watches.").value(stats.watches);
    page.gauge("etcd_debugging_mvcc_slow_watcher_total", "Watches that are catching up.").value(stats.watches_behind);
    page.gauge("quorate_leases", "Leases that exist now.").value(stats.leases);
    page.gauge("quorate_znodes", "Znodes that exist now.").value(stats.znodes);
    page.gauge("quorate_zookeeper_sessions", "Sessions of ZooKeeper's clients, on any member.").value(stats.sessions);
}
