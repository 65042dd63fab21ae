//! The metrics follow what really happens, member by member.

use quorate_state::methods::PUT;

use crate::support::cluster::{Cluster, Member};
use crate::support::requests::{WatchStream, pair, put};
use crate::support::wait::eventually;

/// The sum of the samples of metric `name` that carry all the labels. Panics if there is none.
async fn metric(member: &Member, name: &str, labels: &[&str]) -> f64 {
    let page = member.get("/metrics").await.text;
    let samples = page.lines().filter(|line| line.split(['{', ' ']).next() == Some(name));
    let chosen = samples.filter(|line| labels.iter().all(|label| line.contains(label)));
    let values = chosen.map(|line| line.rsplit(' ').next().unwrap().parse::<f64>().unwrap());
    values.reduce(|sum, value| sum + value).unwrap_or_else(|| panic!("no {name} with {labels:?}"))
}

async fn reaches(member: &Member, name: &str, labels: &[&str], holds: impl Fn(f64) -> bool) {
    eventually(name, async || holds(metric(member, name, labels).await).then_some(())).await;
}

#[tokio::test]
async fn calls_keys_watches_and_syncs_are_counted() {
    let member = Member::start_sole(&["--quota-backend-bytes=123456789"]).await;
    let client = member.client().await;
    let watch = WatchStream::of_prefix(&client, "k").await.unwrap();
    let syncs_before = metric(&member, "etcd_disk_wal_fsync_duration_seconds_count", &[]).await;
    for key in ["k1", "k2", "k2"] {
        put(&client, key, [0; 1000]).await;
    }
    client.call(PUT, pair("", "")).await.unwrap_err();
    assert_eq!(member.post("/v3/kv/deleterange", r#"{"key": "azE="}"#).await.status, 200);

    let puts = r#"grpc_method="Put",grpc_service="etcdserverpb.KV",grpc_type="unary""#;
    for (name, labels, expected) in [
        ("grpc_server_started_total", &[puts][..], 4),
        ("grpc_server_handled_total", &[puts, r#"grpc_code="OK""#], 3),
        ("grpc_server_handled_total", &[puts, r#"grpc_code="InvalidArgument""#], 1),
        ("grpc_server_handled_total", &[r#""DeleteRange""#, r#"grpc_code="OK""#], 1),
        ("grpc_server_handling_seconds_bucket", &[puts, r#"le="+Inf""#], 4),
        ("etcd_mvcc_put_total", &[], 3),
        ("etcd_mvcc_delete_total", &[], 1),
        ("etcd_debugging_mvcc_keys_total", &[], 1),
        ("etcd_debugging_mvcc_current_revision", &[], 5),
        ("etcd_debugging_mvcc_watcher_total", &[], 1),
        ("etcd_server_proposals_pending", &[], 0),
        ("etcd_server_quota_backend_bytes", &[], 123_456_789),
    ] {
        assert_eq!(metric(&member, name, labels).await, f64::from(expected), "{name} {labels:?}");
    }
    assert!(metric(&member, "etcd_disk_wal_fsync_duration_seconds_count", &[]).await >= syncs_before + 4.0);
    assert!(metric(&member, "etcd_network_client_grpc_received_bytes_total", &[]).await > 3000.0);
    reaches(&member, "etcd_network_client_grpc_sent_bytes_total", &[], |bytes| bytes > 3000.0).await;

    drop(watch);
    reaches(&member, "grpc_server_handled_total", &[r#""Watch""#, r#""Canceled""#], |calls| calls == 1.0).await;
    reaches(&member, "etcd_debugging_mvcc_watcher_total", &[], |watches| watches == 0.0).await;
}

#[tokio::test]
async fn leaders_peers_snapshots_and_failed_writes_are_counted() {
    let mut cluster = Cluster::start(3, &["--snapshot-count=1"]).await;
    let leader = cluster.leader().await;
    let [survivor, other] = [1, 2].map(|step| (leader + step) % 3);
    let client = cluster[survivor].client().await;
    put(&client, "k", [0; 50_000]).await;
    for name in ["etcd_network_peer_sent_bytes_total", "etcd_network_peer_received_bytes_total"] {
        assert!(metric(&cluster[survivor], name, &[]).await > 50_000.0, "{name}");
    }
    reaches(&cluster[survivor], "etcd_disk_backend_commit_duration_seconds_count", &[], |pieces| pieces > 0.0).await;

    let changes = metric(&cluster[survivor], "etcd_server_leader_changes_seen_total", &[]).await;
    cluster[leader].kill().await;
    reaches(&cluster[survivor], "etcd_server_leader_changes_seen_total", &[], |now| now > changes).await;
    reaches(&cluster[survivor], "etcd_server_has_leader", &[], |has| has == 1.0).await;
    cluster[other].kill().await;
    client.call(PUT, pair("k", "")).await.unwrap_err();
    assert_eq!(metric(&cluster[survivor], "etcd_server_proposals_failed_total", &[]).await, 1.0);
    reaches(&cluster[survivor], "etcd_server_has_leader", &[], |has| has == 0.0).await;
}

/// Regression: only a full queue counted as a failure, so etcd's alert on members that are down never fired. Its alert
/// on slow peers had no metric at all.
#[tokio::test]
async fn a_dead_peer_keeps_failing_and_a_live_one_has_round_trips() {
    const FAILURES: &str = "etcd_network_peer_sent_failures_total";
    let mut cluster = Cluster::start(3, &["--election-timeout=3000"]).await;
    let leader = cluster.leader().await;
    let [dead, alive] = [1, 2].map(|step| (leader + step) % 3);
    let label = async |member: &Member| format!("To=\"{:x}\"", member.status().await.header.unwrap().member_id);
    let (to_dead, to_alive) = (label(&cluster[dead]).await, label(&cluster[alive]).await);
    cluster[dead].kill().await;
    let leader = &cluster[leader];
    let before = [metric(leader, FAILURES, &[&to_dead]).await, metric(leader, FAILURES, &[&to_alive]).await];
    reaches(leader, FAILURES, &[&to_dead], |failures| failures >= before[0] + 10.0).await;
    assert_eq!(metric(leader, FAILURES, &[&to_alive]).await, before[1]);
    reaches(leader, "etcd_network_peer_round_trip_time_seconds_count", &[&to_alive], |trips| trips >= 5.0).await;
}
