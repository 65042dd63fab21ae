//! A deleted file keeps its disk space for as long as the member has it memory-mapped.

use std::fs;

use quorate_state::methods::{DELETE_RANGE, LEASE_GRANT, LOCK, RANGE};
use quorate_state::proto::etcd::{DeleteRangeRequest, LeaseGrantRequest};
use quorate_state::proto::lock::LockRequest;

use crate::support::cluster::Member;
use crate::support::requests::{bytes, get, prefix, put};
use crate::support::wait::{eventually, until};

/// Each change borrows its bytes from a mapped WAL segment. Regression: changes already in a snapshot kept their
/// segment mapped until 128 had accumulated, and so did the keys of clients that waited for a lock.
#[tokio::test]
async fn rare_puts_and_long_waits_keep_no_deleted_file() {
    let mut member = Member::start_sole(&["--snapshot-count=1", "--snapshot-catchup-entries=1"]).await;
    let client = member.client().await;
    let mut waiters = Vec::new();
    for lease in 1..=4 {
        put(&client, &format!("rare{lease}"), "small").await;
        client.call(LEASE_GRANT, LeaseGrantRequest { id: lease, ttl: 600 }).await.unwrap();
        let waiter = client.clone();
        waiters.push(tokio::spawn(async move { waiter.call(LOCK, LockRequest { name: bytes("lock"), lease }).await }));
        let has_joined = async || (client.call(RANGE, prefix("lock")).await.unwrap().count == lease).then_some(());
        eventually("a contender", has_joined).await;
        for _ in 0..4 {
            let nothing = DeleteRangeRequest { key: vec![1; 1 << 20].into(), ..DeleteRangeRequest::default() };
            client.call(DELETE_RANGE, nothing).await.unwrap();
        }
    }
    let first_segment = member.data_dir.join("wal/0000000000000001.wal");
    until("the log to be purged", || !first_segment.exists()).await;
    let (maps, folder) = (format!("/proc/{}/maps", member.process().id()), member.data_dir.to_string_lossy());
    let is_deleted = |line: &str| line.contains(&*folder) && line.ends_with("(deleted)");
    until("deleted files to be unmapped", || !fs::read_to_string(&maps).unwrap().lines().any(is_deleted)).await;
    assert_eq!(get(&client, "rare1").await.unwrap(), "small");
    assert_eq!(waiters.iter().filter(|waiter| !waiter.is_finished()).count(), 3);
}
