//! Auto-compaction, and the calls that have nothing to do.

use quorate_state::methods::{DEFRAGMENT, DOWNGRADE, HASH, RANGE};
use quorate_state::proto::etcd::*;
use tonic::Code;

use crate::support::cluster::Member;
use crate::support::requests::{get, key, put};
use crate::support::wait::eventually;

#[tokio::test]
async fn old_history_is_compacted_unasked() {
    let member = Member::start_sole(&["--auto-compaction-retention=300ms"]).await;
    let client = member.client().await;
    let old = RangeRequest { revision: put(&client, "key", "old").await, ..key("key") };
    put(&client, "key", "new").await;
    let refusal = eventually("a compaction", async || client.call(RANGE, old.clone()).await.err()).await;
    assert_eq!(refusal.message(), "etcdserver: mvcc: required revision has been compacted");
    assert_eq!(get(&client, "key").await.unwrap(), "new");
}

#[tokio::test]
async fn there_is_nothing_to_defragment_or_to_downgrade_to() {
    let member = Member::start_sole(&[]).await;
    let client = member.client().await;
    let hash = async || client.call(HASH, HashRequest {}).await.unwrap().hash;
    let empty = hash().await;
    client.call(DEFRAGMENT, DefragmentRequest {}).await.unwrap();
    assert_eq!(hash().await, empty);
    put(&client, "key", "value").await;
    assert_ne!(hash().await, empty);
    assert_eq!(client.call(DOWNGRADE, DowngradeRequest::default()).await.unwrap_err().code(), Code::Unimplemented);
}
