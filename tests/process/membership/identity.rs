//! Members that are not who they claim to be.

use quorate_state::methods::RANGE;
use quorate_state::proto::etcd::RangeRequest;
use tonic::Code;

use crate::assert_mentions;
use crate::support::cluster::Cluster;
use crate::support::files;
use crate::support::requests::{assert_fails, get, key, put};

#[tokio::test]
async fn a_member_with_another_token_is_kept_out() {
    let mut cluster = Cluster::new(3, &[]);
    cluster[2].flags.push("--initial-cluster-token=another".to_owned());
    cluster.iter_mut().for_each(|member| _ = member.start());
    put(&cluster[0].client().await, "secret", "only for this cluster").await;

    cluster[2].process().await_log("cluster ID mismatch").await;
    assert_mentions(&cluster[2].process().stderr(), &["the same --initial-cluster and --initial-cluster-token"]);
    cluster[2].process().await_log("no leader").await;
    let read = RangeRequest { serializable: true, ..key("secret") };
    let outcome = cluster[2].connect().await.needing_leader().call(RANGE, read).await;
    assert_fails(outcome, Code::Unavailable, "etcdserver: no leader");

    cluster[2].stop().await;
    let holds_secret = |file: &Vec<u8>| file.windows(6).any(|window| window == b"secret");
    assert!(!files::contents(&cluster[2].data_dir).values().any(holds_secret));
    assert_eq!(get(&cluster[1].client().await, "secret").await.unwrap(), "only for this cluster");
}

#[tokio::test]
async fn a_wiped_member_cannot_pass_for_its_old_self() {
    let mut cluster = Cluster::start(3, &[]).await;
    put(&cluster[0].client().await, "before", "the wipe").await;
    cluster[0].stop().await;
    let own_folder = cluster[0].data_dir.with_file_name("kept");
    std::fs::rename(&cluster[0].data_dir, &own_folder).unwrap();

    let reason = cluster[0].start().failure().await;
    assert_mentions(&reason, &["another data folder", "start it on its own folder, or replace it with a new member"]);

    // The remedy that the error message suggests works.
    put(&cluster[1].client().await, "after", "the wipe").await;
    cluster[0].data_dir = own_folder;
    cluster[0].start();
    assert_eq!(get(&cluster[0].client().await, "after").await.unwrap(), "the wipe");
}
